#include "kernels/cuda/kernel_choice.h"

#include "absl/strings/str_cat.h"
#include "attnd/kernels/cuda.h"
#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/plan/layout.h"

namespace attnd::gpu {
namespace {

Variant NeededVariant(const Segment& segment, Family family) {
  // The portable family's general kernels read pages, and have the smaller blocks that a few
  // queries want.
  constexpr int32_t kFewQueries = 16;
  if (family == Family::kSm80 &&
      (segment.page_table.pages != nullptr || segment.q_len <= kFewQueries))
    return Variant::kGeneral;
  return VariantFor(segment);
}

bool SuitsOptions(const Kernel& kernel, const Segment& segment) {
  if (segment.patterns.indexed()) return kernel.variant == Variant::kIndexed;
  const Variant needed = NeededVariant(segment, kernel.family);
  return kernel.variant == Variant::kGeneral || kernel.variant == needed ||
         (kernel.variant == Variant::kDropout && needed == Variant::kPlain);
}

// Returns whether a kernel with one consumer is quicker than the next larger one.
bool SuitsOneConsumer(const Kernel& kernel, const Segment& segment) {
  // The larger kernels have a size for head dim 96, which those with one consumer round up.
  const bool rounded_up = kernel.head_dim == 128 && Max(segment.head_dim, segment.value_dim) <= 96;
  const bool few_slots = segment.q_len <= kernel.tile_rows / (segment.heads / segment.kv_heads);
  if (few_slots) return !rounded_up || segment.kv_len <= 2048;
  const int32_t middle_row_keys =
      Min(segment.kv_len, segment.q_len / 2 + segment.scoring.band.upper);
  // Many rows make good use of a larger kernel, if their keys nearly fill its one tile.
  if (segment.q_len >= 512 && middle_row_keys > 96 && middle_row_keys <= 128) return false;
  return middle_row_keys <= (rounded_up ? 64 : kernel.head_dim == 128 ? 192 : 256);
}

bool SuitsLengths(const Kernel& kernel, const Segment& segment) {
  if (kernel.small()) return SuitsOneConsumer(kernel, segment);
  // The fused kernel's scratch has whole tiles of rows.
  return !kernel.fused() || (segment.q_len >= backward::kBlockRows && segment.kv_len > 0);
}

// A kernel with FP8 scores is quicker than widening, unless it pads v to twice its columns.
bool SuitsFp8(const Kernel& kernel, const Segment& segment) {
  if (kernel.variant == Variant::kIndexed) return true;  // It reads pages of either kind.
  if (!kernel.fp8_scores) return kernel.fp8 == ReadsFp8InPlace(segment);
  return segment.q_dtype() == DType::kFloat8E4M3 && 2 * segment.value_dim > kernel.value_dim;
}

}  // namespace

std::string Kernel::DefaultName() const {
  constexpr const char* kFamilies[] = {"sm80_", "sm90_"};
  constexpr const char* kStages[] = {"", "prepare_", "backward_", "finish_"};
  constexpr const char* kVariants[] = {"", "_masked", "_dropout", "_general", "_indexed"};
  return absl::StrCat(kFamilies[static_cast<int>(family)], kStages[static_cast<int>(stage)],
                      Name(dtype), "_d", head_dim,
                      value_dim != head_dim ? absl::StrCat("_dv", value_dim) : "",
                      kVariants[static_cast<int>(variant)],
                      fp8          ? "_fp8"
                      : fp8_scores ? "_fp8_scores"
                                   : "",
                      small() ? "_small" : "");
}

std::vector<const Kernel*> KernelsFor(Family newest) {
  static const auto& lists = *new std::vector<std::vector<Kernel>>{
      Sm90BFloat16Fp8Kernels(),      Sm90Float16Fp8Kernels(),      Sm90BFloat16Kernels(),
      Sm90Float16Kernels(),          Sm90BFloat16WideKernels(),    Sm90Float16WideKernels(),
      Sm80BFloat16Kernels(),         Sm80Float16Kernels(),         Sm80Float32Kernels(),
      Sm90BFloat16BackwardKernels(), Sm90Float16BackwardKernels(), Sm80BFloat16BackwardKernels(),
      Sm80Float16BackwardKernels(),  Sm80Float32BackwardKernels(), PrepareAndFinishKernels(),
      IndexedBFloat16Kernels(),      IndexedFloat16Kernels(),      IndexedFloat32Kernels()};
  std::vector<const Kernel*> kernels;
  for (const std::vector<Kernel>& list : lists) {
    for (const Kernel& kernel : list) {
      // Hopper's own tensor core instructions have no float32. Nor has it kernels for key indices,
      // for FP8 pages with every option, or for the backward pass of wide heads.
      const bool everywhere = kernel.dtype == DType::kFloat32 ||
                              (kernel.fp8 && kernel.family == Family::kSm80) ||
                              (kernel.wide() && kernel.stage == Stage::kBackward) ||
                              kernel.variant == Variant::kIndexed ||
                              kernel.stage == Stage::kPrepare || kernel.stage == Stage::kFinish;
      if (kernel.family == newest || everywhere) kernels.push_back(&kernel);
    }
  }
  return kernels;
}

bool ReadsFp8InPlace(const Segment& segment) {
  return segment.q_dtype() != segment.kv_dtype() && segment.page_table.pages != nullptr &&
         segment.dtype != DType::kFloat32 && (segment.head_dim | segment.value_dim) % 16 == 0 &&
         (segment.patterns.indexed() ||
          Max(segment.head_dim, segment.value_dim) <= kMaxTunedHeadDim);
}

absl::StatusOr<const Kernel*> ChooseKernel(const std::vector<const Kernel*>& kernels,
                                           const Segment& segment, Stage stage) {
  for (const Kernel* kernel : kernels) {
    if (kernel->stage != stage || !SuitsLengths(*kernel, segment)) continue;
    if (!SuitsFp8(*kernel, segment)) continue;
    if (kernel->dtype == segment.dtype && kernel->head_dim >= segment.head_dim &&
        (kernel->wide() ? kernel->head_dim : kernel->value_dim) >= segment.value_dim &&
        SuitsOptions(*kernel, segment)) {
      return kernel;
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("head dim (", segment.head_dim >= segment.value_dim ? "q" : "v", ".shape): got ",
                   Max(segment.head_dim, segment.value_dim), ", expected at most ",
                   CudaAttention::kMaxHeadDim, " on a GPU"));
}

}  // namespace attnd::gpu
