#include "client/cpp/cache/owner/batch_rows.h"

#include <algorithm>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"

namespace attnd::client {
namespace {

// A bias or a mask that has no rows is shared by all.
bool HasRows(const Input& input, int64_t rows) {
  const std::vector<int64_t>& shape = input.spec.shape;
  return shape.size() == (AxesOf(input.role) == Axes::kRanges ? 3 : 4) && shape[0] == rows;
}

template <typename Byte>
std::span<Byte> RowsOf(std::span<Byte> all, int64_t rows, int64_t begin, int64_t end) {
  const size_t row_bytes = all.size() / rows;
  return all.subspan(begin * row_bytes, (end - begin) * row_bytes);
}

}  // namespace

RowBytes BytesOfRows(const WireRequest& whole, int64_t rows) {
  RowBytes sent = {.shared = static_cast<int64_t>(whole.header.ByteSizeLong())};
  for (const Input& input : whole.inputs) {
    const auto bytes = static_cast<int64_t>(input.data.size());
    HasRows(input, rows) ? sent.each += bytes / rows : sent.shared += bytes;
  }
  int64_t received = 0;
  for (const Output& output : whole.outputs) received += static_cast<int64_t>(output.bytes());
  return {sent.shared, std::max(sent.each, received / rows)};
}

WireRequest CutRows(const WireRequest& whole, int64_t rows, int64_t begin, int64_t end) {
  WireRequest part = whole;
  if (end - begin == rows) return part;
  for (Input& input : part.inputs) {
    if (!HasRows(input, rows)) continue;
    input.data = RowsOf(input.data.front(), rows, begin, end);
    input.spec.shape[0] = end - begin;
    SetSpec(input.spec, &InputField(part.header, input.role));
  }
  for (Output& output : part.outputs) {
    output.into = RowsOf(output.into.front(), rows, begin, end);
    output.spec.shape[0] = end - begin;
  }
  const auto& slopes = whole.header.options().alibi_slopes();
  if (const int64_t heads = whole.header.has_q() ? whole.header.q().shape(2) : 0;
      heads > 0 && slopes.size() == rows * heads) {
    part.header.mutable_options()->mutable_alibi_slopes()->Assign(slopes.begin() + begin * heads,
                                                                  slopes.begin() + end * heads);
  }
  return part;
}

absl::Status KeepOwnColumns(WireRequest& row, int64_t keys) {
  const v1::AttentionOptions& options = row.header.options();
  const int64_t block_size = options.block_size() != 0 ? options.block_size() : kDefaultBlockSize;
  for (Input& input : row.inputs) {
    if (!Broadcasts(AxesOf(input.role)) || input.spec.shape.empty()) continue;
    const bool of_blocks = AxesOf(input.role) == Axes::kBlocks;
    const int64_t columns = of_blocks ? CeilDiv(keys + options.block_offset(), block_size) : keys;
    // The server refuses one that is too narrow.
    const int64_t width = input.spec.shape.back();
    if (width == 1 || width <= columns) continue;
    const std::span<const std::byte> all = input.data.front();
    const size_t line = width * SizeOf(input.spec.dtype), kept = line / width * columns;
    const size_t skipped = of_blocks ? 0 : line - kept;
    const size_t lines = all.size() / line;
    if (lines <= 1) {
      input.data = all.subspan(lines * skipped, lines * kept);
    } else if (input.gpu) {
      return absl::UnimplementedError(absl::StrCat(
          NameOf(input.role), ": got ", width, " columns on a GPU for a cache of ", keys,
          " keys, which needs a step of its own; pass it in host memory, or use AttendMany"));
    } else {
      auto copy = std::make_shared<std::string>(lines * kept, '\0');
      const std::span<std::byte> to = std::as_writable_bytes(std::span(*copy));
      InputBytes(all.data() + skipped, lines, kept, line).CopyTo(to.data(), 0, to.size());
      input.data = std::span<const std::byte>(to);
      input.host_copy = std::move(copy);
    }
    input.spec.shape.back() = columns;
    SetSpec(input.spec, &InputField(row.header, input.role));
  }
  return absl::OkStatus();
}

}  // namespace attnd::client
