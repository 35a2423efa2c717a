// These functions copy the contents of pages. Each returns when its copies have ended.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/pages/page_pool.h"

namespace attnd {

// Copies the first `tokens` rows of each part between two pages on the account's device.
absl::Status CopyRows(const PagePool::Account& account, size_t layer, const Page& to,
                      const Page& from, int32_t tokens);

// Returns pages in the other tier that hold the same as `pages`. The first `full` of them have all
// their rows written. Adds the bytes that it had to copy to `copied_bytes`.
absl::StatusOr<std::vector<PageRef>> CopyToOtherTier(PagePool::Account& account, size_t layer,
                                                     std::span<const PageRef> pages, int64_t full,
                                                     int64_t& copied_bytes);

// Runs copies between host memory and pages that lie in `tier`. kUpload writes to the pages.
absl::Status RunPageCopies(Device& device, Tier tier, Direction direction,
                           std::span<const Copy> copies);

}  // namespace attnd
