#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/ascii.h"
#include "attnd/kernels/cpu.h"
#include "attnd/kernels/problem.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/targets.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/cpu/amx_model.h"
// Only after targets.h:
#include "hwy/targets.h"

namespace attnd::test {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, const cpu::TileUnit* unit)
      : cpu_(cpu::CreateEngine({.threads = threads}, unit).value()) {}

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return cpu_->Plan(segment);
  }

  absl::Status Run(std::span<const Segment> segments) override { return cpu_->Run(segments); }

  absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const override {
    return cpu_->PlanBackward(segment);
  }

  absl::Status RunBackward(std::span<const BackwardSegment> segments) override {
    return cpu_->RunBackward(segments);
  }

  absl::Status Quantize(std::span<const Quantization> quantizations) override {
    cpu_->Quantize(quantizations);
    return absl::OkStatus();
  }

  absl::StatusOr<DeviceMemory> Allocate(int64_t bytes) override {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return absl::ResourceExhaustedError("mmap failed");
    madvise(memory, bytes, MADV_NOHUGEPAGE);  // Or each touched row would take 2 MiB.
    return DeviceMemory(static_cast<std::byte*>(memory), [bytes](void* p) { munmap(p, bytes); });
  }

  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

 private:
  const std::unique_ptr<CpuAttention> cpu_;
};

BackendKind CpuKind(std::string name, int thinning, int64_t target, const cpu::TileUnit* unit) {
  return {.name = std::move(name),
          .max_head_dim = kMaxHeadDim,
          .thinning = thinning,
          .create = [target, unit] {
            hwy::SetSupportedTargetsForTest(target);
            auto backend = std::make_unique<CpuBackend>(std::max(3, AvailableCpus()), unit);
            hwy::SetSupportedTargetsForTest(0);
            return std::unique_ptr<Backend>(std::move(backend));
          }};
}

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend(int threads, const cpu::TileUnit* unit) {
  return std::make_unique<CpuBackend>(threads, unit);
}

std::vector<BackendKind> CpuBackends() {
  constexpr int kLesser = 7;
  const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();  // The best is first.
  const cpu::TileUnit* const amx = cpu::FindAmx();
  std::vector<BackendKind> kinds = {CpuKind("cpu", 1, targets[0], amx)};
  if (amx == nullptr && targets[0] == HWY_AVX3) {
    kinds.push_back(CpuKind("cpu_amx_model", kLesser, HWY_AVX3, AmxModel()));
  }
  for (const int64_t target : std::span(targets).subspan(amx != nullptr ? 0 : 1)) {
    kinds.push_back(
        CpuKind("cpu_" + absl::AsciiStrToLower(hwy::TargetName(target)), kLesser, target, nullptr));
  }
  return kinds;
}

}  // namespace attnd::test
