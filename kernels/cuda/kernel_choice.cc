#include "kernels/cuda/kernel_choice.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/cuda.h"
#include "kernels/cuda/backward/plan.h"

namespace attnd::gpu {
namespace {

bool IsPlain(const Segment& segment, Family family) {
  if (family == Family::kSm80 && segment.page_table.pages != nullptr) return false;
  const Scoring& scoring = segment.scoring;
  // The plain softmax multiplies the scale by log2(e), which must not overflow.
  return scoring.softcap == 0 && scoring.alibi_slopes == nullptr && scoring.bias.data == nullptr &&
         scoring.mask.data == nullptr && std::abs(scoring.scale) < 0x1p127f;
}

bool SuitsLengths(const Kernel& kernel, const Segment& segment) {
  if (kernel.family == Family::kDecode) return segment.q_len <= kernel.tile_rows;
  // The fused kernel's scratch has whole tiles of rows.
  const bool fused = kernel.stage == Stage::kBackward && kernel.persistent();
  return !fused || (segment.q_len >= backward::kBlockRows && segment.kv_len > 0);
}

}  // namespace

std::string Kernel::DefaultName() const {
  constexpr const char* kFamilies[] = {"sm80_", "sm90_", "decode_"};
  constexpr const char* kStages[] = {"", "prepare_", "backward_", "finish_"};
  return absl::StrCat(kFamilies[static_cast<int>(family)], kStages[static_cast<int>(stage)],
                      Name(dtype), "_d", head_dim,
                      value_dim != head_dim ? absl::StrCat("_dv", value_dim) : "",
                      variant == Variant::kGeneral && family != Family::kDecode ? "_general" : "");
}

std::vector<const Kernel*> KernelsFor(Family newest) {
  static const auto& lists = *new std::vector<std::vector<Kernel>>{DecodeKernels(),
                                                                   Sm90BFloat16Kernels(),
                                                                   Sm90Float16Kernels(),
                                                                   Sm80BFloat16Kernels(),
                                                                   Sm80Float16Kernels(),
                                                                   Sm80Float32Kernels(),
                                                                   Sm90BFloat16BackwardKernels(),
                                                                   Sm90Float16BackwardKernels(),
                                                                   Sm80BFloat16BackwardKernels(),
                                                                   Sm80Float16BackwardKernels(),
                                                                   Sm80Float32BackwardKernels(),
                                                                   PrepareAndFinishKernels()};
  std::vector<const Kernel*> kernels;
  for (const std::vector<Kernel>& list : lists) {
    for (const Kernel& kernel : list) {
      // Hopper's own tensor core instructions have no float32.
      const bool everywhere = kernel.family == Family::kDecode || kernel.dtype == DType::kFloat32 ||
                              kernel.stage == Stage::kPrepare || kernel.stage == Stage::kFinish;
      if (kernel.family == newest || everywhere) kernels.push_back(&kernel);
    }
  }
  return kernels;
}

absl::StatusOr<const Kernel*> ChooseKernel(const std::vector<const Kernel*>& kernels,
                                           const Segment& segment, Stage stage) {
  for (const Kernel* kernel : kernels) {
    if (kernel->stage != stage || !SuitsLengths(*kernel, segment)) continue;
    if (kernel->dtype == segment.dtype && kernel->head_dim >= segment.head_dim &&
        kernel->value_dim >= segment.value_dim &&
        (kernel->variant == Variant::kGeneral || IsPlain(segment, kernel->family))) {
      return kernel;
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("head dim (", segment.head_dim >= segment.value_dim ? "q" : "v", ".shape): got ",
                   Max(segment.head_dim, segment.value_dim), ", expected at most ",
                   CudaAttention::kMaxHeadDim, " on a GPU"));
}

}  // namespace attnd::gpu
