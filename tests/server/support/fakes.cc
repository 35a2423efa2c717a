#include "tests/server/support/fakes.h"

#include <utility>

#include "attnd/kernels/cpu.h"
#include "attnd/kernels/status_macros.h"
#include "server/worker/cpu_backend.h"

namespace attnd::test {
namespace {

class LateTransfer final : public Transfer {
 public:
  LateTransfer(Backend& backend, std::span<const Copy> copies)
      : backend_(backend), copies_(copies.begin(), copies.end()) {}
  ~LateTransfer() override { Wait().IgnoreError(); }

  absl::Status Wait() override {
    return copies_.empty() ? absl::OkStatus() : backend_.Upload(std::exchange(copies_, {}));
  }

 private:
  Backend& backend_;
  std::vector<Copy> copies_;
};

template <typename T>
InputChunk WholeChunk(Role role, const std::vector<T>& data) {
  return {role, 0, {reinterpret_cast<const char*>(data.data()), data.size() * sizeof(T)}};
}

}  // namespace

TestBackend::TestBackend(int64_t memory_bytes, int64_t cache_bytes)
    : cpu_(CreateCpuBackend(
               {.memory_bytes = memory_bytes, .cache_bytes = cache_bytes, .cpu_threads = 1})
               .value()) {
  device_traits = cpu_->traits();
  plan = [this](const Segment& segment) { return cpu_->Plan(segment); };
}

absl::StatusOr<std::shared_ptr<std::byte>> TestBackend::OpenAllocation(std::string_view handle,
                                                                       int64_t bytes) const {
  const auto found = allocations.find(handle);
  if (found == allocations.end()) return absl::InvalidArgumentError("cuda.ipc_handle: unknown");
  ATTND_RETURN_IF_ERROR(CheckRange("size_bytes", bytes, 1, std::ssize(found->second)));
  ++open_allocations;
  return std::shared_ptr<std::byte>(found->second.data(),
                                    [this](std::byte*) { --open_allocations; });
}

absl::StatusOr<std::unique_ptr<Transfer>> TestBackend::StartCopies(Direction /*direction*/,
                                                                   std::span<const Copy> copies) {
  return std::make_unique<LateTransfer>(*this, copies);
}

absl::Status TestBackend::Upload(std::span<const Copy> copies) {
  ATTND_RETURN_IF_ERROR(before_copy());
  for (const Copy& copy : copies) copied_bytes += copy.bytes;
  return cpu_->Upload(copies);
}

absl::Status TestBackend::Download(std::span<const Copy> copies) {
  ATTND_RETURN_IF_ERROR(before_copy());
  for (const Copy& copy : copies) copied_bytes += copy.bytes;
  return cpu_->Download(copies);
}

absl::StatusOr<absl::Duration> TestBackend::Run(int worker, const LaunchWork& work) {
  ATTND_RETURN_IF_ERROR(before_run());
  return cpu_->Run(worker, work);
}

absl::StatusOr<KernelPlan> SmallTiles(const Segment& segment) {
  return KernelPlan{.name = Name(segment.dtype), .tile_rows = 16, .tile_keys = 16};
}

void FakeWorker::Start(Launch launch) {
  EXPECT_FALSE(busy());
  launch_ = std::move(launch);
}

void FakeWorker::Finish(const absl::StatusOr<absl::Duration>& result) {
  std::exchange(launch_, std::nullopt).value().done(result);
}

Rig::Rig(const Options& options) {
  std::vector<std::unique_ptr<Device>> devices;
  for (int i = 0; i < options.devices; ++i) {
    auto backend = std::make_unique<TestBackend>(options.memory_bytes, options.cache_bytes);
    backend->mailbox_memory.resize(options.mailbox_bytes);
    backends.push_back(backend.get());
    backend->device_traits.max_request_flops = options.max_request_flops;
    backend->device_traits.launch_size = options.launch_size;
    backend->device_traits.brief_launch_size = options.brief_launch_size;
    if (options.plan) backend->plan = options.plan;
    std::vector<std::unique_ptr<Worker>> owned(options.workers);
    for (auto& worker : owned) worker.reset(workers.emplace_back(new FakeWorker));
    const Device::Options device = {
        .name = std::to_string(i),
        .plan_memory_bytes = options.plan_memory_bytes,
        .launch_timeout = kLaunchTimeout,
        .on_failure = [this](const absl::Status& why) { device_failures.push_back(why); }};
    devices.push_back(
        std::make_unique<Device>(device, clock, std::move(backend), std::move(owned)));
  }
  scheduler = std::make_unique<Scheduler>(std::move(devices));
  CacheStore::Options store;
  if (options.host_cache_bytes > 0) {
    store.host_tier = HostTier::Create(options.host_cache_bytes, NoPinning).value();
  }
  caches = std::make_unique<CacheStore>(std::move(store), *scheduler, clock);
}

void Rig::ComputeAll() {
  for (size_t i = 0; i < workers.size();) {
    if (!workers[i]->busy()) {
      ++i;
      continue;
    }
    Backend& backend = *backends[i * backends.size() / workers.size()];
    workers[i]->Finish(backend.Run(0, workers[i]->work()));
    i = 0;
  }
}

std::vector<InputChunk> WholeInputs(const Case& c) {
  return {WholeChunk(Role::kQ, c.q),
          WholeChunk(Role::kK, c.k),
          WholeChunk(Role::kV, c.v),
          WholeChunk(Role::kBias, c.bias),
          WholeChunk(Role::kMask, c.mask),
          WholeChunk(Role::kKeyRanges, c.key_ranges),
          WholeChunk(Role::kBlockMask, c.block_mask),
          WholeChunk(Role::kKeyIndices, c.key_indices)};
}

std::vector<InputChunk> WholeInputs(const BackwardCase& c) {
  std::vector<InputChunk> chunks = WholeInputs(c.forward);
  chunks.insert(chunks.end(),
                {WholeChunk(Role::kOut, c.result.out), WholeChunk(Role::kLse, c.result.lse),
                 WholeChunk(Role::kDout, c.dout), WholeChunk(Role::kDlse, c.dlse)});
  return chunks;
}

Result ReadResult(Job& job) {
  Result result = {Bytes(job.total_bytes(Role::kOut)),
                   std::vector<float>(job.total_bytes(Role::kLse) / sizeof(float))};
  const auto whole = [&](Role role, void* data) {
    return OutputChunk{role, 0, std::span(static_cast<char*>(data), job.total_bytes(role))};
  };
  const OutputChunk chunks[] = {whole(Role::kOut, result.out.data()),
                                whole(Role::kLse, result.lse.data())};
  EXPECT_TRUE(job.Read(chunks).ok());
  return result;
}

Gradients ReadGradients(Job& job) {
  const auto read = [&](Role role) {
    Bytes data(job.total_bytes(role));
    const OutputChunk chunk = {role, 0, {reinterpret_cast<char*>(data.data()), data.size()}};
    EXPECT_TRUE(job.Read({&chunk, 1}).ok());
    return data;
  };
  return {read(Role::kDq), read(Role::kDk), read(Role::kDv), read(Role::kDsinks),
          read(Role::kDbias)};
}

Result ComputeDirectly(const Case& c) {
  const Problem problem = c.problem();
  Result result = {Bytes(problem.bytes().out), std::vector<float>(problem.bytes().lse / 4)};
  Buffers buffers = c.inputs();
  buffers.out = result.out.data();
  buffers.lse = result.lse.data();
  std::vector<int32_t> refused(problem.bytes().refused_indices / sizeof(int32_t), kNoKey);
  buffers.refused_indices = refused.data();
  buffers.scales = problem.scales().data();
  EXPECT_TRUE(CpuAttention::Create({.threads = 1}).value()->Run(problem.Segments(buffers)).ok());
  return result;
}

Gradients ComputeDirectly(const BackwardCase& c) {
  const BackwardProblem problem = c.problem();
  Gradients gradients = RoomForGradients(problem);
  BackwardBuffers buffers = BuffersOf(c, gradients);
  std::vector<float> bias_sums(problem.bytes().bias_sums / sizeof(float));
  buffers.bias_sums = bias_sums.data();
  const auto attention = CpuAttention::Create({.threads = 1}).value();
  std::vector<BackwardSegment> segments = problem.Segments(buffers);
  std::vector<Mapping> scratch;
  for (BackwardSegment& segment : segments) {
    const int64_t scratch_bytes = attention->PlanBackward(segment).value().scratch_bytes;
    segment.scratch =
        scratch.emplace_back(Mapping::Private(scratch_bytes, "a test").value()).span().data();
  }
  EXPECT_TRUE(attention->RunBackward(segments).ok());
  return gradients;
}

BackwardCase BackwardOf(const Case& c) { return MakeBackwardCase(c, ComputeDirectly(c)); }

}  // namespace attnd::test
