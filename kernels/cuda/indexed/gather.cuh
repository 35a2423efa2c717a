// This file copies the rows of K and V that a list of key indices names into shared memory.
#pragma once

#include <cstdint>

#include "attnd/kernels/segment.h"
#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm80/fp8_copy.cuh"
#include "kernels/cuda/tile/fragment.cuh"

namespace attnd::gpu::indexed {

// A ListedKey is one entry of a list. Lane n of each warp holds entry n of a tile.
struct ListedKey {
  int32_t key = kNoKey;  // This is kNoKey too if the band or the key range hides the key.
  int32_t page = -1;  // Without pages, this is the sequence. It is -1 if there is no row to read.
};

// A KeyList reads the list of the item's one row. Finding a key takes two loads, one after the
// other. They are two calls, so that each can start a step before its result is needed.
template <int kKeys>
class KeyList {
 public:
  ATTND_DEVICE explicit KeyList(const WorkItem& item)
      : item_(item),
        indices_(item.segment.patterns.ListOf(item.sequence, item.rows.begin, item.kv_head)),
        in_range_(
            item.segment.patterns.RangeOf(item.sequence, item.rows.begin, item.segment.kv_len)) {}

  ATTND_DEVICE int tiles() const { return CeilDiv(count(), kKeys); }

  // The load is volatile, so that the value that is checked is the value that is used.
  ATTND_DEVICE int32_t ReadIndex(int tile) const {
    const int n = tile * kKeys + Lane();
    return Lane() < kKeys && n < count() ? indices_[n] : kNoKey;
  }

  ATTND_DEVICE ListedKey Find(int32_t index) const {
    const Segment& segment = item_.segment;
    const int32_t key = segment.patterns.KeyOf(index, item_.sequence, segment.kv_len);
    if (!in_range_.contains(key) || !segment.scoring.band.Visible(item_.rows.begin, key)) return {};
    const int32_t* const pages = segment.page_table.RowOf(item_.sequence);
    return {key, pages != nullptr ? __ldg(pages + key / kPageTokens) : item_.sequence};
  }

 private:
  static_assert(kKeys <= kWarpSize);

  ATTND_DEVICE int count() const { return item_.segment.patterns.key_indices.count; }

  const WorkItem& item_;
  const volatile int32_t* const indices_;
  const Range in_range_;
};

// A Gather fills a tile of K or V with a block of kWarps warps. Each lane finds the row of its own
// key, and eight lanes then read 128 adjacent bytes of one row. An entry without a row gives zeros.
template <typename T, int kWarps>
class Gather {
 public:
  ATTND_DEVICE Gather(const WorkItem& item, ListedKey own) : item_(item), own_(own) {}

  template <typename Tile>
  ATTND_DEVICE void StartK(Tile& tile) const {
    Start(tile, item_.segment.k, item_.segment.head_dim, [&] { return item_.segment.k_scales(); });
  }
  template <typename Tile>
  ATTND_DEVICE void StartV(Tile& tile) const {
    Start(tile, item_.segment.v, item_.segment.value_dim, [&] { return item_.segment.v_scales(); });
  }

 private:
  static constexpr int kRowsAtOnce = 4 * kWarps;

  ATTND_DEVICE static int LaneRow() { return threadIdx.x / 8; }
  ATTND_DEVICE static int LaneChunk() { return threadIdx.x % 8; }

  // Returns the lane's own row of `view`, or null.
  template <typename Element>
  ATTND_DEVICE const Element* OwnRow(const InputView& view) const {
    const int token = item_.segment.page_table.pages != nullptr ? own_.key % kPageTokens : own_.key;
    if (own_.page < 0) return nullptr;
    return static_cast<const Element*>(view.data) + view.Offset(own_.page, token, item_.kv_head);
  }

  template <typename Element>
  ATTND_DEVICE static const Element* RowOfLane(const Element* own, int lane) {
    return reinterpret_cast<const Element*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), lane));
  }

  // Starts the copies as one group.
  template <typename Tile, typename Scales>
  ATTND_DEVICE void Start(Tile& tile, const InputView& view, int columns, Scales scales) const {
    if (sizeof(T) == 4 || item_.segment.fp8 == Fp8Inputs::kNone) {
      Copy(tile, OwnRow<T>(view), columns);
    } else if constexpr (sizeof(T) == 2) {
      Widen(tile, OwnRow<uint8_t>(view), OwnRow<float>(scales()), columns);
    }
    sm80::CommitCopies();
  }

  template <template <typename, int, int> typename Tile, int kRows, int kColumns>
  ATTND_DEVICE static void Copy(Tile<T, kRows, kColumns>& tile, const T* own, int columns) {
    constexpr int kChunkColumns = 16 / sizeof(T);
    static_assert(kRows % kRowsAtOnce == 0);
    const int first = LaneChunk() * kChunkColumns;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      const T* const from = RowOfLane(own, row + LaneRow());
#pragma unroll
      for (int column = 0; column < kColumns; column += 8 * kChunkColumns) {
        sm80::Copy16(
            tile.Address(row / 8 * 8, column / kChunkColumns, row % 8 + LaneRow(), LaneChunk()),
            from + first + column, from != nullptr && first + column < columns);
      }
    }
  }

  // Pages of FP8 pass through registers, so this has ended when it returns.
  template <int kRows, int kColumns>
  ATTND_DEVICE static void Widen(SharedTile<T, kRows, kColumns>& tile, const uint8_t* own,
                                 const float* own_scale, int columns) {
    constexpr int kLoads = Min(4, kRows / kRowsAtOnce), kChunkCodes = 16;
    const float scale = own_scale != nullptr ? __ldg(own_scale) : 0;
#pragma unroll 1
    for (int first_row = LaneRow(); first_row < kRows; first_row += kLoads * kRowsAtOnce) {
#pragma unroll 1
      for (int slab = 0; slab < kColumns; slab += 8 * kChunkCodes) {
        const int column = slab + LaneChunk() * kChunkCodes;
        uint4 codes[kLoads];
#pragma unroll
        for (int n = 0; n < kLoads; ++n) {
          const uint8_t* const from = RowOfLane(own, first_row + n * kRowsAtOnce);
          const bool inside = from != nullptr && column < columns;
          codes[n] = inside ? __ldcg(reinterpret_cast<const uint4*>(from + column)) : uint4{};
        }
#pragma unroll
        for (int n = 0; n < kLoads; ++n) {
          const int row = first_row + n * kRowsAtOnce;
          const float factor = __shfl_sync(kAllLanes, scale, row);
          const auto store = [&](int chunk, uint32_t low, uint32_t high) {
            tile.chunks[chunk / 8][row * 8 + (chunk ^ row) % 8] = {
                sm80::WidenPair<T>(low, false, factor), sm80::WidenPair<T>(low, true, factor),
                sm80::WidenPair<T>(high, false, factor), sm80::WidenPair<T>(high, true, factor)};
          };
          if (column >= kColumns) continue;
          store(column / 8, codes[n].x, codes[n].y);
          store(column / 8 + 1, codes[n].z, codes[n].w);
        }
      }
    }
  }

  const WorkItem& item_;
  const ListedKey own_;
};

}  // namespace attnd::gpu::indexed
