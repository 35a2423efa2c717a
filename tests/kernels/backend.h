// One face for every implementation of attention, so that one suite tests them all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/fp8.h"
#include "attnd/kernels/segment.h"
#include "kernels/cpu/amx/tile_unit.h"

namespace attnd::test {

using DeviceMemory = std::shared_ptr<std::byte>;

class Backend {
 public:
  virtual ~Backend() = default;

  virtual absl::StatusOr<KernelPlan> Plan(const Segment& segment) const = 0;
  // Returns when the results are there.
  virtual absl::Status Run(std::span<const Segment> segments) = 0;
  virtual absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const = 0;
  virtual absl::Status RunBackward(std::span<const BackwardSegment> segments) = 0;
  virtual absl::Status Quantize(std::span<const Quantization> quantizations) = 0;
  // Aligned to kScratchAlignment. On the CPU, only pages that are touched take memory.
  virtual absl::StatusOr<DeviceMemory> Allocate(int64_t bytes) = 0;
  // To or from the device.
  virtual absl::Status Copy(void* to, const void* from, int64_t bytes) = 0;
};

struct BackendKind {
  std::string name;
  // The largest head dim of the fast kernels. Slower ones go on to kMaxHeadDim.
  int64_t max_head_dim = 0;
  // How many of the costly cases to run: one in `thinning`.
  int thinning = 1;
  bool is_gpu = false;
  // Gives null where the machine has no such device.
  std::function<absl::StatusOr<std::unique_ptr<Backend>>()> create;
};

// "cpu" with the machine's best instruction set, then "cpu_avx2" and so on with each of its others.
// With AVX-512 but no AMX there is also "cpu_amx_model".
std::vector<BackendKind> CpuBackends();
std::unique_ptr<Backend> MakeCpuBackend(int threads, const cpu::TileUnit* unit = cpu::FindAmx());

// "cuda" and "cuda_portable". Only in a build with CUDA.
std::vector<BackendKind> CudaBackends();
// "cuda_portable_small" has the kernels of a GPU with little shared memory. Only its backward pass
// differs.
BackendKind SmallCudaBackend();

}  // namespace attnd::test
