// The real backends, with real workers.
#include <algorithm>
#include <thread>

#include "absl/synchronization/notification.h"
#include "server/worker/cuda_backend.h"
#include "server/worker/open_backends.h"
#include "server/worker/strided_copies.h"
#include "tests/server/support/fakes.h"
#include "tests/support/gpu.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;

class BackendTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() != "cpu" && !CudaDeviceCount().ok() && !GpuIsRequired()) {
      GTEST_SKIP() << CudaDeviceCount().status();
    }
    auto backends = OpenBackends(GetParam(), {.memory_bytes = 64 << 20, .workers = 2});
    ASSERT_TRUE(backends.ok()) << backends.status();
    backend_ = std::move(backends->front());
  }

  std::unique_ptr<Backend> backend_;
};

TEST_P(BackendTest, CopiesFromManyThreadsKeepTheirBytes) {
  constexpr int64_t kBytes = (4 << 20) + 3;  // Larger than a staging buffer, and unaligned.
  std::vector<std::thread> threads(12);
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::thread([&, i] {
      Random random(i);
      std::vector<uint64_t> sent(kBytes / 8 + 1);
      for (int64_t word = 0; word < kBytes / 8; word += 61) sent[word] = random.Bits();
      std::vector<uint64_t> back(sent.size());
      std::byte* const device = backend_->memory().data() + i * kBytes;
      EXPECT_TRUE(backend_->Upload({{{device, sent.data(), kBytes}}}).ok());
      EXPECT_TRUE(backend_->Download({{{back.data(), device, kBytes}}}).ok());
      EXPECT_TRUE(back == sent);
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const PoolUsage& pool : backend_->pools()) EXPECT_EQ(pool.used_bytes, 0);
}

TEST_P(BackendTest, StartedCopiesHaveEndedOnceWaitedForOrDestroyed) {
  constexpr int64_t kBytes = 4 << 20;
  const Mapping host = Mapping::Private(2 * kBytes, "a test").value();
  const Pin pin = backend_->PinMemory(host.span()).value();
  const std::span<std::byte> sent = host.span().first(kBytes);
  const std::span<std::byte> back = host.span().last(kBytes);
  for (int64_t i = 0; i < kBytes; i += 61) sent[i] = static_cast<std::byte>(i);
  std::byte* const device = backend_->memory().data();
  const auto upload = backend_->StartCopies(Direction::kUpload, {{{device, sent.data(), kBytes}}});
  ASSERT_EQ(upload.status(), absl::OkStatus());
  if (*upload) {
    ASSERT_EQ((*upload)->Wait(), absl::OkStatus());
  }
  // As an append from a GPU region does.
  ASSERT_EQ(backend_->Upload({{{device + kBytes, device, kBytes, /*pinned=*/true}}}),
            absl::OkStatus());
  const Copy down = {back.data(), device + kBytes, kBytes};
  ASSERT_EQ(backend_->StartCopies(Direction::kDownload, {&down, 1}).status(), absl::OkStatus());
  EXPECT_TRUE(std::ranges::equal(back, sent));
}

// A GPU starts the copies at equal distances with one call.
TEST_P(BackendTest, CopiesToPagesAndBackKeepTheirBytesAndLeaveTheGapsAlone) {
  constexpr int64_t kRun = 1000, kRuns = 40, kBytes = kRun * kRuns, kPoolBytes = 4 * kBytes;
  const Mapping host = Mapping::ForPinning(2 * kBytes, "a test").value();
  const Pin pin = backend_->PinMemory(host.span()).value();
  const std::span<std::byte> sent = host.span().first(kBytes), back = host.span().last(kBytes);
  for (int64_t i = 0; i < kBytes; ++i) sent[i] = static_cast<std::byte>(1 + i % 251);
  std::byte* const device = backend_->memory().data();
  std::vector<std::byte> expected(kPoolBytes), pool(kPoolBytes);
  ASSERT_EQ(backend_->Upload({{{device, pool.data(), kPoolBytes}}}), absl::OkStatus());
  std::vector<Copy> up, down;
  for (int64_t i = 0; i < kRuns; ++i) {
    const int64_t place = (i < 20 ? 2 * i : i < 23 ? 66 - i : 3 * i) * kRun;
    const int64_t bytes = i == kRuns - 1 ? kRun / 2 : kRun;
    up.push_back({device + place, &sent[i * kRun], bytes});
    down.push_back({&back[i * kRun], device + place, bytes});
    std::copy_n(&sent[i * kRun], bytes, &expected[place]);
  }
  const auto count = [](Direction direction, std::span<const Copy> copies, size_t first) {
    return StridedCopies::AtStartOf(direction, copies.subspan(first)).count;
  };
  EXPECT_EQ(std::tuple(count(Direction::kUpload, up, 0), count(Direction::kUpload, up, 20),
                       count(Direction::kDownload, down, 23), count(Direction::kUpload, down, 23)),
            std::tuple(20, 1, 16, 1));

  ASSERT_EQ(backend_->StartCopies(Direction::kUpload, up).status(), absl::OkStatus());
  ASSERT_EQ(backend_->Download({{{pool.data(), device, kPoolBytes}}}), absl::OkStatus());
  EXPECT_TRUE(pool == expected);
  ASSERT_EQ(backend_->StartCopies(Direction::kDownload, down).status(), absl::OkStatus());
  EXPECT_TRUE(std::ranges::equal(back.first(kBytes - kRun / 2), sent.first(kBytes - kRun / 2)));
}

TEST_P(BackendTest, ABadHandleIsRefusedAndLeavesTheDeviceUsable) {
  const bool gpu = backend_->traits().kind == DeviceKind::kCuda;
  EXPECT_EQ(backend_->traits().uuid.size(), gpu ? 16 : 0);
  for (const std::string& handle : {std::string("short"), std::string(64, '\0')}) {
    EXPECT_THAT(backend_->OpenAllocation(handle, 1).status(),
                gpu ? Fails(kInvalidArgument, "cuda.ipc_handle") : Fails(kUnimplemented, "a CPU"));
  }
  const char byte = 1;
  EXPECT_EQ(backend_->Upload({{{backend_->memory().data(), &byte, 1}}}), absl::OkStatus());
}

TEST_P(BackendTest, ACopyThatTheDriverRefusesLeavesTheDeviceUsable) {
  std::byte* const device = backend_->memory().data();
  if (backend_->traits().kind == DeviceKind::kCuda) {
    EXPECT_FALSE(backend_->Upload({{{device, nullptr, 16, /*pinned=*/true}}}).ok());
  }
  EXPECT_EQ(backend_->CheckDevice(), absl::OkStatus());
  const char byte = 1;
  EXPECT_EQ(backend_->Upload({{{device, &byte, 1}}}), absl::OkStatus());
}

TEST_P(BackendTest, ConcurrentJobsGetRightAnswers) {
  const SteadyClock clock;
  std::vector<std::unique_ptr<Worker>> workers(2);
  for (int i = 0; i < 2; ++i) workers[i] = std::make_unique<ThreadWorker>(*backend_, i);
  Device device({}, clock, std::move(backend_), std::move(workers));

  std::vector<std::thread> threads(8);
  for (int64_t i = 0; i < std::ssize(threads); ++i) {
    threads[i] = std::thread([&, i] {
      const Case c = RandomCase({.dtype = DType::kBFloat16,
                                 .q_len = 1 + 40 * i,
                                 .kv_len = 300,
                                 .heads = 2,
                                 .kv_heads = 1},
                                {.causal = true}, i);
      const auto launched = std::make_shared<absl::Notification>();
      const auto job =
          Job::Admit(device, c.problem(), {.on_progress = [=] { launched->Notify(); }}).value();
      ASSERT_TRUE(job->Write(WholeInputs(c)).ok());
      launched->WaitForNotification();
      ASSERT_TRUE(job->computed()) << job->progress().status;
      EXPECT_GT(job->stats().kernel_time, absl::ZeroDuration());
      EXPECT_EQ(AccuracyFailure(c, ReadResult(*job)), "");
    });
  }
  for (std::thread& thread : threads) thread.join();
}

INSTANTIATE_TEST_SUITE_P(, BackendTest, ::testing::Values("cpu", "cuda"),
                         [](const auto& device) { return device.param; });

TEST(OpenBackends, MakesOneDeviceForEachName) {
  EXPECT_EQ(OpenBackends("cpu,cpu,cpu", {}).value().size(), 3);
}

TEST(OpenBackends, RefusesWhatItCannotRead) {
  for (const char* text : {"", "gpu", "0", "cuda:", "cuda:-1", "cuda:0,", "cuda:0,cpu", "cpu,"}) {
    EXPECT_THAT(OpenBackends(text, {}).status(), Fails(kInvalidArgument, "--device")) << text;
  }
}

TEST(OpenBackends, FallsBackToTheCpuOnlyWhenToldAuto) {
  if (CudaDeviceCount().ok()) GTEST_SKIP() << "there is a GPU";
  EXPECT_EQ(OpenBackends("auto", {}).value().at(0)->traits().kind, DeviceKind::kCpu);
  EXPECT_THAT(OpenBackends("cuda", {}).status(), Fails(kUnavailable, "no usable GPU"));
  EXPECT_THAT(OpenBackends("cuda:0,0", {}).status(), Fails(kUnavailable, "cannot use cuda:0"));
}

}  // namespace
}  // namespace attnd::test
