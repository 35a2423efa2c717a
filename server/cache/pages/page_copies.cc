#include "server/cache/pages/page_copies.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "attnd/kernels/status_macros.h"

namespace attnd {
namespace {

constexpr int64_t kBouncedBytes = 1 << 20;
// Another request's copy waits for at most two rounds of this size.
constexpr int64_t kRoundBytes = 4 << 20;

void AddOrExtend(const Copy& copy, std::vector<Copy>& to) {
  if (!to.empty() && to.back().Precedes(copy) &&
      static_cast<const char*>(to.back().from) + to.back().bytes == copy.from) {
    to.back().bytes += copy.bytes;
  } else {
    to.push_back(copy);
  }
}

absl::Status CopyInRounds(Device& device, Direction direction, std::span<const Copy> copies) {
  std::unique_ptr<Transfer> pending;
  std::vector<Copy> round;
  while (!copies.empty()) {
    round.clear();
    for (int64_t bytes = 0; bytes < kRoundBytes && !copies.empty(); copies = copies.subspan(1)) {
      AddOrExtend(copies.front(), round);
      bytes += copies.front().bytes;
    }
    ATTND_RETURN_IF_ERROR(device.CopyAhead(direction, round, pending));
  }
  return device.Finish(std::move(pending));
}

}  // namespace

// The bytes go through the host, since a copy within a GPU may have to wait for a running kernel.
absl::Status CopyRows(const PagePool::Account& account, size_t layer, const Page& to,
                      const Page& from, int32_t tokens) {
  Device& device = account.pool().device();
  const PageFormat format = account.terms().spec->format(layer);
  std::vector<std::byte> buffer;
  for (const PagePart part : kPageParts) {
    const int64_t start = format.Offset(0, part);
    const int64_t total = tokens * format.row_bytes(part);
    for (int64_t done = 0; done < total; done += kBouncedBytes) {
      const int64_t bytes = std::min(total - done, kBouncedBytes);
      buffer.resize(bytes);
      const Copy down = {buffer.data(), from.data() + start + done, bytes};
      const Copy up = {to.data() + start + done, buffer.data(), bytes};
      ATTND_RETURN_IF_ERROR(device.Download({&down, 1}));
      ATTND_RETURN_IF_ERROR(device.Upload({&up, 1}));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<PageRef>> CopyToOtherTier(PagePool::Account& account, size_t layer,
                                                     std::span<const PageRef> pages, int64_t full,
                                                     int64_t& copied_bytes) {
  // A page that is not full gets no twin, since a fork may be appending to it.
  std::vector<PageRef> moved(pages.size());
  std::vector<PageRef> originals;
  std::vector<int64_t> places;
  for (int64_t i = 0; i < std::ssize(pages); ++i) {
    if (i < full) moved[i] = pages[i]->twin();
    if (moved[i]) continue;
    originals.push_back(pages[i]);
    places.push_back(i);
  }
  if (originals.empty()) return moved;
  ATTND_ASSIGN_OR_RETURN(std::vector<PageRef> fresh,
                         account.TakeForCopies(layer, std::ssize(pages), originals));
  const int64_t bytes = account.terms().spec->format(layer).page_bytes();
  std::vector<Copy> copies;
  copies.reserve(fresh.size());
  for (size_t i = 0; i < fresh.size(); ++i) {
    copies.push_back({fresh[i]->data(), originals[i]->data(), bytes, /*pinned=*/true});
  }
  const bool up = fresh.front()->tier() == Tier::kDevice;
  ATTND_RETURN_IF_ERROR(CopyInRounds(account.pool().device(),
                                     up ? Direction::kUpload : Direction::kDownload, copies));
  copied_bytes += std::ssize(copies) * bytes;
  for (size_t i = 0; i < fresh.size(); ++i) {
    if (places[i] < full) Page::Pair(originals[i], fresh[i], account.DiscountTwin(layer));
    moved[places[i]] = std::move(fresh[i]);
  }
  return moved;
}

absl::Status RunPageCopies(Device& device, Tier tier, Direction direction,
                           std::span<const Copy> copies) {
  if (tier == Tier::kHost) {
    for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
    return absl::OkStatus();
  }
  if (std::ranges::all_of(copies, &Copy::pinned)) return CopyInRounds(device, direction, copies);
  return direction == Direction::kUpload ? device.Upload(copies) : device.Download(copies);
}

}  // namespace attnd
