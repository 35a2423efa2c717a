#pragma once

#include <cstdint>

#include "attnd/kernels/segment.h"
#include "server/memory/arena.h"
#include "server/scheduler/role.h"
#include "server/worker/backend.h"

namespace attnd {

// The arrays in a page, in their order.
enum class PagePart { kK, kV, kKScales, kVScales };
inline constexpr PagePart kPageParts[] = {PagePart::kK, PagePart::kV, PagePart::kKScales,
                                          PagePart::kVScales};

// `role` is k or v.
constexpr PagePart ElementsOf(Role role) { return role == Role::kK ? PagePart::kK : PagePart::kV; }
constexpr PagePart ScalesOf(Role role) {
  return role == Role::kK ? PagePart::kKScales : PagePart::kVScales;
}

// A PageFormat says how a page is laid out. Each part of a page has a row for each of kPageTokens
// tokens, as they lie in a dense tensor. A row is one token, with all its heads. Only FP8 has
// scales, and v is empty where it is a part of k.
//
// A page's number is its offset in units of kPageUnitBytes, so pages of all sizes can share one
// pool.
struct PageFormat {
  static constexpr int64_t kPageUnitBytes = Arena::kAlignment;
  static_assert(kMaxCacheBytes / kPageUnitBytes <= INT32_MAX);

  DType dtype = DType::kFloat32;  // k and v arrive in this dtype.
  bool fp8 = false;
  int64_t kv_heads = 0;
  int64_t k_dim = 0;
  int64_t v_dim = 0;  // It is 0 where v is a part of k.

  bool operator==(const PageFormat&) const = default;

  // In these two, `role` is k or v.
  int64_t dim(Role role) const { return role == Role::kK ? k_dim : v_dim; }
  int64_t sent_row_bytes(Role role) const { return kv_heads * dim(role) * SizeOf(dtype); }

  // A part's row holds columns() elements of dtype_of() for each head.
  int64_t columns(PagePart part) const {
    if (part <= PagePart::kV) return part == PagePart::kK ? k_dim : v_dim;
    return fp8 && (part == PagePart::kKScales || v_dim > 0) ? 1 : 0;
  }
  DType dtype_of(PagePart part) const {
    return part > PagePart::kV ? DType::kFloat32 : fp8 ? DType::kFloat8E4M3 : dtype;
  }
  int64_t row_bytes(PagePart part) const {
    return kv_heads * columns(part) * SizeOf(dtype_of(part));
  }

  int64_t token_bytes() const {
    return RowsBefore(PagePart::kVScales) + row_bytes(PagePart::kVScales);
  }
  int64_t page_bytes() const { return Arena::RoundUp(kPageTokens * token_bytes()); }
  int64_t Offset(int32_t page, PagePart part) const {
    return page * kPageUnitBytes + kPageTokens * RowsBefore(part);
  }

 private:
  int64_t RowsBefore(PagePart part) const {
    int64_t bytes = 0;
    for (int i = 0; kPageParts[i] != part; ++i) bytes += row_bytes(kPageParts[i]);
    return bytes;
  }
};

}  // namespace attnd
