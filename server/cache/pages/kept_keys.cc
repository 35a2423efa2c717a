#include "server/cache/pages/kept_keys.h"

#include <algorithm>

#include "attnd/kernels/status_macros.h"
#include "server/cache/pages/page_copies.h"

namespace attnd {

std::vector<std::span<std::byte>> KeptKeys::Locate(PagePart part, int64_t offset,
                                                   int64_t bytes) const {
  const int64_t row = format_.row_bytes(part);
  const int64_t full = kPageTokens * row;
  const int64_t gap_at = layer_.freed().begin * row;
  const int64_t gap = layer_.freed().size() * row;
  std::vector<std::span<std::byte>> runs;
  for (const int64_t end = offset + bytes; offset < end;) {
    const bool before_gap = offset < gap_at;
    const int64_t at = before_gap ? offset : offset + gap;
    const int64_t run =
        std::min((before_gap ? std::min(end, gap_at) : end) - offset, full - at % full);
    const Page& page = layer_.PageAt(static_cast<int32_t>(at / full));
    runs.emplace_back(page.data() + format_.Offset(0, part) + at % full, run);
    offset += run;
  }
  return runs;
}

absl::Status KeptKeys::Read(PagePart part, int64_t offset, std::span<std::byte> to,
                            bool pinned) const {
  std::vector<Copy> copies;
  for (const std::span<std::byte> run : Locate(part, offset, std::ssize(to))) {
    copies.push_back({to.data(), run.data(), std::ssize(run), pinned});
    to = to.subspan(run.size());
  }
  return RunPageCopies(device_, layer_.tier(), Direction::kDownload, copies);
}

absl::Status KeptKeys::ReadValues(Role role, int64_t first_row, std::span<std::byte> to,
                                  bool pinned) const {
  const PagePart elements = ElementsOf(role);
  const int64_t offset = first_row * format_.row_bytes(elements);
  if (!format_.fp8) return Read(elements, offset, to, pinned);
  const int64_t dim = format_.dim(role);
  std::vector<uint8_t> codes(to.size() / SizeOf(format_.dtype));
  std::vector<float> scales(codes.size() / dim);
  ATTND_RETURN_IF_ERROR(
      Read(elements, offset, std::as_writable_bytes(std::span(codes)), /*pinned=*/false));
  ATTND_RETURN_IF_ERROR(Read(ScalesOf(role), first_row * format_.row_bytes(ScalesOf(role)),
                             std::as_writable_bytes(std::span(scales)), /*pinned=*/false));
  WidenOnHost({.codes = codes.data(),
               .scales = scales.data(),
               .rows = static_cast<int32_t>(scales.size()),
               .dim = static_cast<int16_t>(dim),
               .dtype = format_.dtype},
              to.data());
  return absl::OkStatus();
}

absl::Status KeptKeys::Write(PagePart part, int64_t offset, std::span<const std::byte> from,
                             bool pinned) const {
  std::vector<Copy> copies;
  for (const std::span<std::byte> run : Locate(part, offset, std::ssize(from))) {
    copies.push_back({run.data(), from.data(), std::ssize(run), pinned});
    from = from.subspan(run.size());
  }
  return RunPageCopies(device_, layer_.tier(), Direction::kUpload, copies);
}

absl::Status KeptKeys::ClearFreedRows() const {
  const Range freed = layer_.freed();
  if (freed.empty()) return absl::OkStatus();
  const int32_t first_place = freed.begin / kPageTokens;
  const int32_t last_place = (freed.end - 1) / kPageTokens;
  const std::vector<std::byte> zeros(kPageTokens * format_.token_bytes());
  std::vector<Copy> copies;
  for (const int32_t place : {first_place, last_place}) {
    if (layer_.absent_pages().contains(place)) continue;
    const int32_t first = Max(freed.begin - place * kPageTokens, 0);
    const int32_t end = Min(freed.end - place * kPageTokens, kPageTokens);
    for (const PagePart part : kPageParts) {
      const int64_t row = format_.row_bytes(part);
      if (row == 0) continue;
      copies.push_back({layer_.PageAt(place).data() + format_.Offset(0, part) + first * row,
                        zeros.data(), (end - first) * row});
    }
  }
  return RunPageCopies(device_, layer_.tier(), Direction::kUpload, copies);
}

}  // namespace attnd
