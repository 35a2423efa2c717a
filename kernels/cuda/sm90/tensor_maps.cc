#include "kernels/cuda/sm90/tensor_maps.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <array>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/cuda/copy/repack.h"

namespace attnd::gpu::sm90 {
namespace {

// One copy brings a slab of a SharedTile: 64 columns of a warpgroup's rows, or of a tile's keys.
constexpr int kBoxColumns = 64;

// Looks the driver's encoder up at run time, so that the program also starts where there is no
// driver to link with.
PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault,
                                   nullptr);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// `axes` are the lengths of the view's dim, token, head and batch axes. A box has `box_inner` steps
// along the token axis, for each of `box_outer` steps along the head axis.
absl::Status Encode(const InputView& view, std::array<int32_t, 4> axes, int box_inner,
                    CUtensorMap& map, int box_outer = 1) {
  static const auto encode = FindEncoder();
  if (encode == nullptr)
    return absl::UnavailableError("the CUDA driver lacks cuTensorMapEncodeTiled");

  const int64_t element_strides[] = {view.token_stride, view.head_stride, view.batch_stride};
  cuuint64_t lengths[4], strides[3];
  for (int i = 0; i < 4; ++i) lengths[i] = axes[i];
  // The stride of an axis of length 1 is never used, but still has to be a multiple of 16.
  for (int i = 0; i < 3; ++i)
    strides[i] = axes[i + 1] == 1 ? 16 : element_strides[i] * sizeof(uint16_t);
  const cuuint32_t box[] = {kBoxColumns, static_cast<cuuint32_t>(box_inner),
                            static_cast<cuuint32_t>(box_outer), 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(view.data), lengths,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cuTensorMapEncodeTiled failed with error ", static_cast<int>(result)));
}

absl::Status EncodeContiguousKeys(int tile_keys, SegmentPlan& plan) {
  const Segment& s = plan.segment;
  ATTND_RETURN_IF_ERROR(
      Encode(s.k, {s.head_dim, s.kv_len, s.kv_heads, s.batch}, tile_keys, plan.k_map));
  return Encode(s.v, {s.value_dim, s.kv_len, s.kv_heads, s.batch}, tile_keys, plan.v_map);
}

// Returns all that the maps of a segment's pages depend on.
auto PoolOf(const Segment& s) {
  const auto fields = [](const InputView& view) {
    return std::tuple(view.data, view.batch_stride, view.token_stride, view.head_stride);
  };
  return std::tuple(s.page_table.pages != nullptr, s.page_table.pool_pages, fields(s.k),
                    fields(s.v), s.kv_heads, s.head_dim, s.value_dim);
}

// A map of FP8 counts pairs of codes. The kernel itself clears what lies past the last key.
absl::Status EncodeFp8Pages(SegmentPlan& plan) {
  const Segment& s = plan.segment;
  const auto encode = [&](const InputView& view, int32_t dim, CUtensorMap& map) {
    return Encode(AsPairs(view), {dim / 2, kPageTokens, s.kv_heads, s.page_table.pool_pages},
                  kPageTokens, map);
  };
  ATTND_RETURN_IF_ERROR(encode(s.k, s.head_dim, plan.k_map));
  return encode(s.v, s.value_dim, plan.v_map);
}

// The steps of a batch mostly share one pool, whose maps are then copied from the plan `before`.
absl::Status EncodePlan(const Kernel& kernel, SegmentPlan& plan, const SegmentPlan* before) {
  const int tile_keys = kernel.tile_keys;
  const Segment& s = plan.segment;
  if (!plan.gathers_q()) {
    // Tokens and heads trade places here, so that a box holds the heads of one row side by side.
    InputView q = s.q;
    std::swap(q.token_stride, q.head_stride);
    ATTND_RETURN_IF_ERROR(Encode(q, {s.head_dim, s.heads, s.q_len, s.batch}, plan.pack, plan.q_map,
                                 kConsumerSlots / plan.pack));
  }
  if (s.kv_len == 0) {
    // A map cannot be empty. Only tiles past the end are asked for, so any one token will do.
    const int box_keys = kernel.fp8 ? kPageTokens : tile_keys;
    ATTND_RETURN_IF_ERROR(Encode(s.q, {s.head_dim, 1, 1, 1}, box_keys, plan.k_map));
    plan.v_map = plan.k_map;
    return absl::OkStatus();
  }
  if (s.page_table.pages != nullptr) {
    const auto encode = [&](const InputView& view, int32_t dim, int32_t tokens, CUtensorMap& map) {
      return Encode(view, {dim, tokens, s.kv_heads, s.page_table.pool_pages},
                    PagedBoxKeys(tile_keys), map);
    };
    if (before != nullptr && PoolOf(before->segment) == PoolOf(s)) {
      plan.k_map = before->k_map;
      plan.v_map = before->v_map;
    } else if (kernel.fp8) {
      ATTND_RETURN_IF_ERROR(EncodeFp8Pages(plan));
    } else {
      ATTND_RETURN_IF_ERROR(encode(s.k, s.head_dim, kPageTokens, plan.k_map));
      ATTND_RETURN_IF_ERROR(encode(s.v, s.value_dim, kPageTokens, plan.v_map));
    }
    if (kernel.fp8) return absl::OkStatus();
    // The wide kernel reads the last page's keys through this map too, if they hold the values.
    const int32_t columns = kernel.wide() && ValuesLieInKeys(s) ? s.head_dim : s.value_dim;
    return encode(s.v, columns, (s.kv_len - 1) % kPageTokens + 1, plan.last_v_map);
  }
  return EncodeContiguousKeys(tile_keys, plan);
}

absl::Status EncodePlan(const Kernel& kernel, backward::Plan& plan) {
  const Segment& s = plan.segment;
  ATTND_RETURN_IF_ERROR(
      Encode(s.q, {s.head_dim, s.q_len, s.heads, s.batch}, kernel.tile_rows, plan.q_map));
  ATTND_RETURN_IF_ERROR(
      Encode(plan.dout, {s.value_dim, s.q_len, s.heads, s.batch}, kernel.tile_rows, plan.dout_map));
  return EncodeContiguousKeys(kernel.tile_keys, plan);
}

}  // namespace

absl::Status EncodeTensorMaps(const Kernel& kernel, std::span<SegmentPlan> plans) {
  for (size_t i = 0; i < plans.size(); ++i)
    ATTND_RETURN_IF_ERROR(EncodePlan(kernel, plans[i], i > 0 ? &plans[i - 1] : nullptr));
  return absl::OkStatus();
}

absl::Status EncodeTensorMaps(const Kernel& kernel, std::span<backward::Plan> plans) {
  for (backward::Plan& plan : plans) ATTND_RETURN_IF_ERROR(EncodePlan(kernel, plan));
  return absl::OkStatus();
}

}  // namespace attnd::gpu::sm90
