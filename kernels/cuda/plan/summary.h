// A summary of a mask or a bias tells a kernel which tiles it can skip, and for which tiles it need
// not read that array. The summary of a mask covers the key ranges and the block mask too. A small
// kernel writes the summary before the launch that reads it.
#pragma once

#include <cstdint>

#include "attnd/kernels/band.h"
#include "attnd/kernels/segment.h"

namespace attnd::gpu {

// A Summary has one byte of flags for each cell of kCellSize rows by kCellSize keys.
struct Summary {
  static constexpr int kCellSize = 64;
  static constexpr uint8_t kShows = 1;    // Some element is not false, or not -inf.
  static constexpr uint8_t kMatters = 2;  // Some element is not true, or not 0.

  uint8_t* cells = nullptr;  // This is null if there is no summary.
  // A broadcast axis has stride 0. The axes start at the part's first sequence and first row.
  int32_t batch_stride = 0, head_stride = 0, row_stride = 0;

  // Returns the union of the flags of all cells that the ranges touch. `sequence` and `rows` count
  // from the start of the part.
  ATTND_HOST_DEVICE uint8_t Over(int32_t sequence, Range heads, Range rows, Range keys) const {
    if (cells == nullptr) return kShows | kMatters;
    const auto span = [](int32_t first, int32_t last, int32_t stride) {
      return Range{first * stride, last * stride + 1};
    };
    const Range by_head = span(heads.begin, heads.end - 1, head_stride);
    const Range by_row = span(rows.begin / kCellSize, (rows.end - 1) / kCellSize, row_stride);
    const uint8_t* const own = cells + sequence * batch_stride;
    uint8_t flags = 0;
    for (int32_t head = by_head.begin; head < by_head.end; head += Max(1, head_stride)) {
      for (int32_t row = by_row.begin; row < by_row.end; row += Max(1, row_stride)) {
        for (int32_t cell = keys.begin / kCellSize; cell * kCellSize < keys.end; ++cell)
          flags |= own[head + row + cell];
      }
    }
    return flags;
  }
};

// A SummaryJob describes one summary to write.
struct SummaryJob {
  Patterns patterns;  // A score is shown only if both these and `view` show it.
  ScoreView view;     // It may have no data. It is read only if its keys are contiguous.
  bool wide;          // If set, the view's rows are whole, aligned chunks of 16 bytes.
  Summary summary;
  // An axis that both `view` and the patterns broadcast has length 1 here.
  Range sequences, rows;
  int32_t heads;
  int32_t kv_len;
  // A cell outside these keys, or outside the band, is not read.
  Range keys;
  Band band;

  ATTND_HOST_DEVICE int32_t key_cells() const { return CeilDiv(kv_len, Summary::kCellSize); }
  ATTND_HOST_DEVICE int32_t row_cells() const { return CeilDiv(rows.size(), Summary::kCellSize); }
  ATTND_HOST_DEVICE int64_t cells() const {
    return int64_t{sequences.size()} * heads * row_cells() * key_cells();
  }

  // Reading a cell of `view` takes a whole warp. Otherwise each lane takes a cell of the same rows.
  ATTND_HOST_DEVICE bool reads_view() const { return view.data != nullptr && view.key_stride == 1; }
  ATTND_HOST_DEVICE int32_t warp_cells() const { return reads_view() ? 1 : 32; }
  ATTND_HOST_DEVICE int32_t row_warps() const { return CeilDiv(key_cells(), warp_cells()); }
  ATTND_HOST_DEVICE int64_t warps() const {
    return int64_t{sequences.size()} * heads * row_cells() * row_warps();
  }
};

}  // namespace attnd::gpu
