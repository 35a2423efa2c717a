#include "kernels/core/part_checks.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"

namespace attnd {
namespace {

absl::Status CheckCut(const char* field, Range part, int32_t size, int32_t unit) {
  if (part.begin >= 0 && part.end <= size && part.begin <= part.end && part.begin % unit == 0 &&
      (part.end % unit == 0 || part.end == size)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat(field, ": got [", part.begin, ", ", part.end, "), expected a part of [0, ", size,
                   ")", unit == 1 ? "" : absl::StrCat(" that is cut at multiples of ", unit)));
}

}  // namespace

absl::Status CheckHasNoPages(const BackwardSegment& segment) {
  if (segment.forward.fp8 != Fp8Inputs::kNone)
    return absl::InvalidArgumentError("fp8: got inputs in FP8, expected none in the backward pass");
  if (segment.forward.patterns.indexed())
    return absl::InvalidArgumentError("key_indices: got some, expected none in the backward pass");
  if (segment.forward.page_table.pages == nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "page_table: got pages, expected contiguous k and v in the backward pass");
}

absl::Status CheckPart(const Segment& segment, int32_t tile_rows) {
  ATTND_RETURN_IF_ERROR(CheckCut("sequences", segment.sequences, segment.batch, 1));
  return CheckCut("rows", segment.rows, segment.q_len, tile_rows);
}

absl::Status CheckPart(const BackwardSegment& segment, int32_t tile_keys) {
  ATTND_RETURN_IF_ERROR(CheckCut("sequences", segment.sequences, segment.forward.batch, 1));
  ATTND_RETURN_IF_ERROR(CheckCut("keys", segment.keys, segment.forward.kv_len, tile_keys));
  const auto address = reinterpret_cast<uintptr_t>(segment.scratch);
  if (segment.forward.q_len > 0 && (address == 0 || address % kScratchAlignment != 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("scratch: got ", address == 0 ? "none" : "a misaligned address",
                     ", expected KernelPlan::scratch_bytes, aligned to ", kScratchAlignment));
  }
  return absl::OkStatus();
}

absl::Status CheckScratchIsNotShared(std::span<const BackwardSegment* const> parts) {
  std::vector<std::tuple<uintptr_t, int32_t, int32_t>> uses;
  for (const BackwardSegment* part : parts) {
    if (part->forward.q_len == 0) continue;
    uses.emplace_back(reinterpret_cast<uintptr_t>(part->scratch), part->sequences.begin,
                      part->sequences.end);
  }
  std::ranges::sort(uses);
  for (size_t i = 1; i < uses.size(); ++i) {
    const auto [scratch, begin, end] = uses[i];
    if (scratch == std::get<0>(uses[i - 1]) && begin < std::get<2>(uses[i - 1])) {
      return absl::InvalidArgumentError(absl::StrCat(
          "scratch: got two parts that use it for sequence ", begin, ", expected one in a run"));
    }
  }
  return absl::OkStatus();
}

}  // namespace attnd
