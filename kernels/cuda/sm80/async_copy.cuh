// These copies from device memory to shared memory run beside the arithmetic (cp.async).
#pragma once

#include <cstdint>

#include "attnd/kernels/segment.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu::sm80 {

// Starts to copy 16 bytes. If `inside` is false, it writes 16 zero bytes instead.
ATTND_DEVICE void Copy16(uint32_t to, const void* from, bool inside) {
  asm volatile(
      "{ .reg .pred outside; setp.eq.b32 outside, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, outside; }" ::"r"(to),
      "l"(from), "r"(int{inside})
      : "memory");
}

// One warp starts to copy the rows of q of kCount slots, from `slot` on, to the rows of `tile` from
// `row` on. A slot that the item lacks arrives as zeros.
template <int kCount, template <typename, int, int> typename Tile, typename T, int kRows,
          int kColumns>
ATTND_DEVICE void StartQueryCopy(const WorkItem& item, int slot, Tile<T, kRows, kColumns>& tile,
                                 int row) {
  static_assert(kCount <= kWarpSize);
  constexpr int kChunkColumns = 16 / sizeof(T);
  // Each lane finds one row, and eight lanes then read 128 adjacent bytes of it.
  const T* const own = item.QueryRow<T>(slot + Lane());
  const int lane_row = Lane() / 8, lane_chunk = Lane() % 8;
  const int rows = item.slots - slot - lane_row;
  const int columns = item.segment.head_dim - lane_chunk * kChunkColumns;
#pragma unroll 2
  for (int n = 0; n < kCount; n += 4) {
    const auto* from = reinterpret_cast<const T*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), n + lane_row));
#pragma unroll
    for (int column = 0; column < kColumns; column += 8 * kChunkColumns) {
      Copy16(tile.Address(row + n / 8 * 8, column / kChunkColumns, n % 8 + lane_row, lane_chunk),
             from + column + lane_chunk * kChunkColumns, n < rows && column < columns);
    }
  }
}

// A TileSource copies the tokens of one head of one sequence, with a block of kThreads threads.
// Without kPages, the segment must have no page table.
template <typename T, int kThreads, bool kPages>
class TileSource {
 public:
  ATTND_DEVICE static TileSource Queries(const Segment& segment, int sequence, int head) {
    return Rows(segment, segment.q, segment.head_dim, sequence, head);
  }

  // `view` has a row of `columns` columns for each of q's.
  ATTND_DEVICE static TileSource Rows(const Segment& segment, const InputView& view, int columns,
                                      int sequence, int head) {
    return {view, sequence, head, segment.rows.end, columns, nullptr};
  }

  // `view` is the segment's k or v, with `columns` columns.
  ATTND_DEVICE static TileSource Keys(const Segment& segment, const InputView& view, int columns,
                                      int sequence, int kv_head) {
    const int32_t* pages = segment.page_table.RowOf(sequence);
    return {view, pages != nullptr ? 0 : sequence, kv_head, segment.kv_len, columns, pages};
  }

  // Returns a source for the same tokens of another head, which lies `elements` further on.
  ATTND_DEVICE TileSource Shifted(int64_t elements) const {
    TileSource shifted = *this;
    shifted.data_ += elements;
    return shifted;
  }

  // Returns a source for the columns from `column` on. There may be none.
  ATTND_DEVICE TileSource FromColumn(int column) const {
    TileSource rest = Shifted(column);
    rest.columns_ -= column;
    return rest;
  }

  // Starts to fill `tile` from `token` on, a multiple of its rows. What lies outside the tensor
  // arrives as zeros.
  template <template <typename, int, int> typename Tile, int kRows, int kColumns>
  ATTND_DEVICE void StartCopy(Tile<T, kRows, kColumns>& tile, int token) const {
    if (!kPages || pages_ == nullptr)
      return CopyRows<kRows>(tile, 0, token * token_stride_, tokens_ - token);
    constexpr int kPageRows = Min(kRows, kPageTokens);
    static_assert(kRows % kPageRows == 0 && kPageTokens % kPageRows == 0);
#pragma unroll 1
    for (int row = 0; row < kRows; row += kPageRows, token += kPageRows) {
      const int page = token < tokens_ ? __ldg(pages_ + token / kPageTokens) : -1;
      CopyRows<kPageRows>(tile, row, page * page_stride_ + token % kPageTokens * token_stride_,
                          page < 0 ? 0 : tokens_ - token);
    }
  }

 private:
  static constexpr int kChunkColumns = 16 / sizeof(T);
  static constexpr int kTokensAtOnce = kThreads / 8;  // Eight threads read 128 adjacent bytes.

  ATTND_DEVICE TileSource(const InputView& view, int sequence, int head, int tokens, int columns,
                          const int32_t* pages)
      : data_(static_cast<const T*>(view.data) + view.Offset(sequence, 0, head)),
        token_stride_(view.token_stride),
        pages_(pages),
        page_stride_(view.batch_stride),
        tokens_(tokens),
        columns_(columns) {}

  ATTND_DEVICE static int LaneToken() { return threadIdx.x / 8; }
  ATTND_DEVICE static int LaneChunk() { return threadIdx.x % 8; }

  // Fills kCount rows of the tile from `first_row` on. The first `present` of them come from
  // data_[offset] on, and the rest become zeros.
  template <int kCount, template <typename, int, int> typename Tile, int kRows, int kColumns>
  ATTND_DEVICE void CopyRows(Tile<T, kRows, kColumns>& tile, int first_row, int64_t offset,
                             int present) const {
    static_assert(kCount % kTokensAtOnce == 0);
    const T* from = data_ + offset + LaneToken() * token_stride_ + LaneChunk() * kChunkColumns;
    const int64_t stride = kTokensAtOnce * token_stride_;
    const int rows = present - LaneToken();
    const int columns = columns_ - LaneChunk() * kChunkColumns;
#pragma unroll
    for (int row = 0; row < kCount; row += kTokensAtOnce, from += stride) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 8 * kChunkColumns) {
        Copy16(tile.Address(first_row + row, column / kChunkColumns, LaneToken(), LaneChunk()),
               from + column, row < rows && column < columns);
      }
    }
  }

  const T* data_;
  int64_t token_stride_;
  const int32_t* pages_;  // This is null if the tokens are contiguous.
  int64_t page_stride_;
  int tokens_;
  int columns_;
};

// Waits for the copies of the whole block.
ATTND_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Closes a group of copies, which may be empty.
ATTND_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's groups, except for the latest kPending.
template <int kPending>
ATTND_DEVICE void AwaitOwnCopiesButLatest() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Waits for the whole block's groups, except for the latest kPending.
template <int kPending>
ATTND_DEVICE void AwaitCopiesButLatest() {
  AwaitOwnCopiesButLatest<kPending>();
  __syncthreads();
}

}  // namespace attnd::gpu::sm80
