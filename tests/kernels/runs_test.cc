// The harness itself: it must catch a backend that misbehaves.
#include "tests/kernels/runs.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace attnd::test {
namespace {

using ::testing::HasSubstr;

// The CPU backend, which runs each segment after `fault` has changed it.
class FaultyBackend final : public Backend {
 public:
  explicit FaultyBackend(void (*fault)(Segment&)) : fault_(fault) {}

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return cpu_->Plan(segment);
  }
  absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const override {
    return cpu_->PlanBackward(segment);
  }
  absl::Status RunBackward(std::span<const BackwardSegment> segments) override {
    return cpu_->RunBackward(segments);
  }
  absl::Status Quantize(std::span<const Quantization> quantizations) override {
    return cpu_->Quantize(quantizations);
  }
  absl::StatusOr<DeviceMemory> Allocate(int64_t bytes) override { return cpu_->Allocate(bytes); }
  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    return cpu_->Copy(to, from, bytes);
  }

  absl::Status Run(std::span<const Segment> segments) override {
    std::vector<Segment> changed(segments.begin(), segments.end());
    for (Segment& segment : changed) fault_(segment);
    return cpu_->Run(changed);
  }

 private:
  void (*const fault_)(Segment&);
  const std::unique_ptr<Backend> cpu_ = MakeCpuBackend(1);
};

Case Causal() { return RandomCase({.q_len = 300, .kv_len = 300, .head_dim = 8}, {.causal = true}); }

TEST(Harness, CatchesRowsThatAreNotWritten) {
  FaultyBackend backend([](Segment& s) { s.rows.end = 256; });
  EXPECT_THAT(RunAlone(backend, Causal()).status().ToString(), HasSubstr("first out at token 256"));
}

TEST(Harness, CatchesAWritePastTheEndOfARow) {
  FaultyBackend backend([](Segment& s) {
    s.v = s.k;  // Its rows are long enough.
    ++s.value_dim;
  });
  const Case c = RandomCase({.q_len = 3, .kv_len = 3, .head_dim = 16, .value_dim = 8});
  EXPECT_THAT(RunAlone(backend, c, Layout::kPadded).status().ToString(),
              HasSubstr("a write outside"));
}

TEST(Harness, CatchesAPartThatReadsATileThatItDoesNotVisit) {
  FaultyBackend backend([](Segment& s) { s.scoring.band = {}; });
  EXPECT_TRUE(RunInParts(backend, Causal(), Layout::kDense, Parts::kInOneRun, 1).ok());
  EXPECT_THAT(
      RunInParts(backend, Causal(), Layout::kDense, Parts::kIsolated, 1).status().ToString(),
      HasSubstr("poison"));
}

}  // namespace
}  // namespace attnd::test
