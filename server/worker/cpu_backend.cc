#include "server/worker/cpu_backend.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "attnd/kernels/cpu.h"
#include "attnd/kernels/problem.h"
#include "attnd/kernels/spinner.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/clock.h"

namespace attnd {
namespace {

constexpr double kLaunchFlopsPerThread = 1e9;       // Some tens of milliseconds.
constexpr double kMaxRequestFlopsPerThread = 1e13;  // A few minutes.
constexpr int64_t kLaunchTilesPerThread = 4;

// Returns the machine's memory, or the container's limit if that is less.
int64_t HostMemoryBytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

absl::Status CopyAll(std::span<const Copy> copies) {
  for (const Copy& copy : copies) {
    if (copy.bytes > 0) std::memcpy(copy.to, copy.from, copy.bytes);
  }
  return absl::OkStatus();
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(DeviceTraits traits, Mapping memory, Mapping cache_memory,
             std::unique_ptr<CpuAttention> attention, int threads)
      : traits_(std::move(traits)),
        memory_(std::move(memory)),
        cache_memory_(std::move(cache_memory)),
        attention_(std::move(attention)),
        threads_(threads) {}

  const DeviceTraits& traits() const override { return traits_; }
  std::span<std::byte> memory() const override { return memory_.span(); }
  std::span<std::byte> cache_memory() const override { return cache_memory_.span(); }
  std::span<std::byte> mailbox() const override { return {}; }
  absl::StatusOr<Pin> PinMemory(std::span<std::byte> /*host*/) const override { return Pin(); }
  std::vector<PoolUsage> pools() const override { return {}; }

  absl::StatusOr<std::shared_ptr<std::byte>> OpenAllocation(std::string_view /*handle*/,
                                                            int64_t /*bytes*/) const override {
    return absl::UnimplementedError("a CPU can't use a GPU's memory");
  }

  absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const override {
    return attention_->PlanBackward(segment);
  }
  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return attention_->Plan(segment);
  }

  absl::Status Upload(std::span<const Copy> copies) override { return CopyAll(copies); }
  absl::Status Download(std::span<const Copy> copies) override { return CopyAll(copies); }
  absl::StatusOr<std::unique_ptr<Transfer>> StartCopies(Direction /*direction*/,
                                                        std::span<const Copy> copies) override {
    ATTND_RETURN_IF_ERROR(CopyAll(copies));
    return nullptr;
  }

  absl::Status CheckDevice() const override { return absl::OkStatus(); }

  absl::StatusOr<absl::Duration> Run(int /*worker*/, const LaunchWork& work) override {
    const absl::Time start = clock_.Now();
    SpinBudget::OfProcess().AddComputing(threads_);
    const absl::Cleanup done = [this] { SpinBudget::OfProcess().AddComputing(-threads_); };
    ATTND_RETURN_IF_ERROR(CopyAll(work.copies));
    if (!work.quantizations.empty()) attention_->Quantize(work.quantizations);
    if (!work.segments.empty()) ATTND_RETURN_IF_ERROR(attention_->Run(work.segments));
    if (!work.backward_segments.empty()) {
      ATTND_RETURN_IF_ERROR(attention_->RunBackward(work.backward_segments));
    }
    return clock_.Now() - start;
  }

 private:
  const DeviceTraits traits_;
  const Mapping memory_;
  const Mapping cache_memory_;
  const std::unique_ptr<CpuAttention> attention_;
  const int threads_;
  const SteadyClock clock_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateCpuBackend(const BackendOptions& options) {
  const int threads = options.cpu_threads.value_or(AvailableCpus());
  ATTND_ASSIGN_OR_RETURN(auto attention, CpuAttention::Create({.threads = threads}));
  const int64_t quarter = HostMemoryBytes() / 4;
  ATTND_ASSIGN_OR_RETURN(Mapping memory,
                         Mapping::Private(options.memory_bytes.value_or(quarter), "requests"));
  ATTND_ASSIGN_OR_RETURN(
      Mapping cache_memory,
      Mapping::Private(options.cache_bytes.value_or(std::min(quarter, kMaxCacheBytes)), "caches"));
  DeviceTraits traits = {
      .name = "cpu",
      .kind = DeviceKind::kCpu,
      .description = attention->Description(),
      .max_head_dim = kMaxHeadDim,
      .workers = options.workers.value_or(1),  // One launch already uses every thread.
      .max_request_flops = options.max_request_flops.value_or(kMaxRequestFlopsPerThread * threads),
      .launch_size = {.flops = kLaunchFlopsPerThread * threads,
                      .tiles = kLaunchTilesPerThread * threads}};
  return std::make_unique<CpuBackend>(std::move(traits), std::move(memory), std::move(cache_memory),
                                      std::move(attention), threads);
}

}  // namespace attnd
