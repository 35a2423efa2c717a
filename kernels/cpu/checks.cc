#include "kernels/cpu/checks.h"

#include "absl/strings/str_cat.h"
#include "attnd/kernels/problem.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/core/part_checks.h"

namespace attnd::cpu {

absl::Status CheckSegment(const Segment& segment) {
  const auto invalid = [](const auto&... pieces) {
    return absl::InvalidArgumentError(absl::StrCat(pieces...));
  };
  if (!IsComputed(segment.dtype)) {
    return invalid("dtype: got ", Name(segment.dtype), ", expected float32, float16 or bfloat16");
  }
  for (const int dim : {segment.head_dim, segment.value_dim}) {
    if (dim < 1 || dim > kMaxHeadDim) {
      return invalid("head dim: got ", dim, ", expected 1 to ", kMaxHeadDim);
    }
  }
  if (segment.heads < 1 || segment.kv_heads < 1 || segment.heads % segment.kv_heads != 0) {
    return invalid("kv_heads: got ", segment.kv_heads, ", expected a divisor of ", segment.heads);
  }
  return absl::OkStatus();
}

absl::Status CheckSegment(const BackwardSegment& segment) {
  ATTND_RETURN_IF_ERROR(CheckHasNoPages(segment));
  return CheckSegment(segment.forward);
}

}  // namespace attnd::cpu
