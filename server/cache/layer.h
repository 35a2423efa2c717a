#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/cache_spec.h"
#include "server/cache/page_pool.h"

namespace attnd {

// One layer's keys at one time: a value that never changes, is cheap to copy, and keeps its pages
// alive. So a fork is a copy, a running step holds a copy, and an append that fails is a new value
// that nobody kept.
//
// A page is written only past the length, and only by the one value that refers to it. Any other
// copies it first.
class Layer {
 public:
  Layer(const LayerSpec& spec, int64_t rollback_tokens);

  int32_t length() const { return length_; }
  bool has_window() const { return window_ < kMaxSequenceLength; }
  // The keys that the window has given up, to the token. Whole pages of them are absent.
  Range freed() const { return {sink_end_, Max(sink_end_, kept_from_)}; }
  std::span<const int32_t> table() const;
  int64_t held_pages() const { return pages_ ? pages_->held : 0; }

  // The first key, other than the layer's sink tokens, that one of `rows` queries sees among the
  // first `keys`; or kMaxSequenceLength.
  int32_t FirstKeySeen(const Band& band, int32_t rows, int32_t keys) const;

  // With room for `tokens` more, which are not yet written. Frees no key from `first_needed` on.
  // Until that value is dropped, this one may not be extended again.
  absl::StatusOr<Layer> Extended(int32_t tokens, int32_t first_needed,
                                 PagePool::Account& account) const;

  // At most `length` long. FAILED_PRECONDITION if its last token's window would hold a freed key.
  absl::StatusOr<Layer> Truncated(int64_t length, const PagePool::Account& account) const;

 private:
  // Shared between values too, since most steps change no page.
  struct Pages {
    SharedBudget::Lease host_bytes;
    std::vector<PageRef> refs;  // Null for an absent one.
    std::vector<int32_t> table;
    int64_t held = 0;
  };

  int32_t page_count() const { return CeilDiv(length_, kPageTokens); }
  Range absent_pages() const;
  bool SharesLastPage() const;
  // This value's count of pages, holding those of `earlier` that are not absent now.
  absl::StatusOr<std::shared_ptr<Pages>> Inherit(const Layer& earlier,
                                                 const PagePool::Account& account) const;
  void Adopt(std::shared_ptr<Pages> pages);

  int32_t window_;  // These three are at most kMaxSequenceLength.
  int32_t sink_end_;
  int32_t rollback_;
  int32_t length_ = 0;
  int32_t kept_from_ = 0;
  std::shared_ptr<const Pages> pages_;  // May be null while the length is 0.
};

}  // namespace attnd
