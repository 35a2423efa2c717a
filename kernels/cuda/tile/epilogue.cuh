// At the end of a split, a warp folds or stores its 16 rows straight from its registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/tile/fragment.cuh"
#include "kernels/cuda/tile/partial.cuh"

namespace attnd::gpu {

// Writes `out` times `factors` to the rows from `row` of a WorkItem or of OutputRows. `out` holds
// the columns from `first_column`.
//
// In a 16-bit type, each quad trades values until a lane holds eight adjacent columns. It so writes
// whole sectors without a detour through shared memory, of which the larger head dims have none to
// spare. In float32 a lane has four adjacent columns already; see sm80::FloatMath.
template <typename T, typename Rows, int kColumns>
ATTND_DEVICE void StoreOutput(const Rows& rows, int row, const Accumulator<kColumns>& out,
                              RowPair factors, int first_column = 0) {
  constexpr int kChunk = 16 / sizeof(T);
  const int lane_column = first_column + Lane() % 4 * kChunk;
  // Both rows are looked up before a store can make the compiler read `rows` again.
  const int widths[] = {rows.OutputColumns(row + LaneRow(0)), rows.OutputColumns(row + LaneRow(1))};
  T* const starts[] = {rows.template Output<T>(row + LaneRow(0)),
                       rows.template Output<T>(row + LaneRow(1))};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int columns = widths[half] - lane_column;
    T* const to = starts[half] + lane_column;
#pragma unroll
    for (int column = 0; column < kColumns; column += 4 * kChunk) {
      const auto at = [&](int i) { return out.at(half, column / 4 + i) * factors[half]; };
      if constexpr (std::is_same_v<T, float>) {
        if (column < columns)
          *reinterpret_cast<float4*>(to + column) = {at(0), at(1), at(2), at(3)};
      } else {
        const auto pair = [&](int n) { return Pack<T>(at(2 * n), at(2 * n + 1)); };
        const uint4 chunk = TransposeQuad({pair(0), pair(1), pair(2), pair(3)});
        if (column < columns) __stcs(reinterpret_cast<uint4*>(to + column), chunk);
      }
    }
  }
}

// A SplitEnd ends a split for the 16 slots from `slot`, as FoldStep says. At the end of a run, the
// result goes to the segment's partial results. If the segment has none, it goes to out and lse.
// The warp holds kColumns columns, which are one of a row's kParts parts; see OwnPart().
template <typename T, int kBlockSlots, int kColumns, int kParts = 1>
class SplitEnd {
 public:
  // Does all that does not need the numerators, for which a kernel may still be waiting.
  ATTND_DEVICE void Begin(const WorkItem& item, int slot, const OnlineSoftmax<T>& softmax) {
#pragma unroll
    for (int half = 0; half < 2; ++half) rows_[half] = softmax.Finish(half, item.softmax_scale);
    if (item.splits.count == 1) StoreLse(item, slot);
  }

  template <typename Near>
  ATTND_DEVICE void Complete(const LaunchPlan& launch, const WorkItem& item, int slot,
                             Accumulator<kColumns>& out, Near& near, SpareRows spare = {}) {
    if (slot >= item.slots) return;
    if (item.splits.count > 1) {
      if (FoldOrStore(launch, item, slot, out, near, spare)) return;
      StoreLse(item, slot);
    }
    StoreOutput<T>(item, slot, out, {{rows_[0].sum, rows_[1].sum}}, OwnPart<kParts>() * kColumns);
  }

  // Does the work of both for a warp that has folded in the stack's results by itself.
  ATTND_DEVICE void Store(const LaunchPlan& launch, const WorkItem& item, int slot,
                          const Denominator (&rows)[2], Accumulator<kColumns>& out) {
    if (slot >= item.slots) return;
    rows_[0] = rows[0];
    rows_[1] = rows[1];
    NoNearPartials none;
    if (FoldOrStore</*kFolds=*/false>(launch, item, slot, out, none, {})) return;
    StoreLse(item, slot);
    StoreOutput<T>(item, slot, out, {{rows_[0].sum, rows_[1].sum}}, OwnPart<kParts>() * kColumns);
  }

  using Stacked = LanePartial<kColumns, kStackGroupRows, kParts>;

 private:
  // Writes lse, and leaves each row's factor in the place of its sum.
  ATTND_DEVICE void StoreLse(const WorkItem& item, int slot) {
    RowPair sinks = {{-INFINITY, -INFINITY}}, lse;
    if (const float* all = item.segment.scoring.sinks; all != nullptr) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        sinks[half] = __ldg(all + item.QueryOf(slot + LaneRow(half)).head);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Normalization result = Normalize(rows_[half], sinks[half]);
      rows_[half].sum = result.factor;
      lse[half] = result.lse;
    }
    const int own = slot + LaneRow(Lane() % 2);
    if (OwnPart<kParts>() > 0) return;
    if (Lane() % 4 < 2 && own < item.slots) __stcs(item.Lse(own), Lane() % 2 ? lse[1] : lse[0]);
  }

  // Folds in the stack's results as FoldStep says, and stores the outcome unless it is final.
  // Returns whether it stored it. Each level of a block's stack has kBlockSlots rows.
  template <bool kFolds = true, typename Near>
  ATTND_DEVICE bool FoldOrStore(const LaunchPlan& launch, const WorkItem& item, int slot,
                                Accumulator<kColumns>& out, Near& near, SpareRows spare) {
    constexpr bool kHasNear = !std::is_same_v<Near, NoNearPartials>;
    const FoldStep step = item.fold;
    uint32_t folds = kFolds ? step.folds : 0;
    if constexpr (kHasNear) {
      if (folds & 1) {
        near.FoldInto(rows_, out);
        --folds;
      } else if (!step.last) {
        near.Store(rows_, out);
        return true;
      }
    }
    float* const stack = launch.stacks + int64_t{launch.stack_floats} * blockIdx.x;
    // A lane without a slot reads the last one, so that all loads can be in flight together.
    const int last_slot = item.slots - 1;
    const auto entry = [&](int level, int half) {
      const int own = Min(slot + LaneRow(half), last_slot);
      const int rows = last_slot < kStackGroupRows ? kStackGroupRows : kFragmentRows;
      const int below = (level - kHasNear) * rows;
      const bool is_spare = spare.count > 0 && below + rows <= spare.count;
      return Stacked(is_spare ? spare.data : stack, (is_spare ? below : level * kBlockSlots) + own);
    };
#pragma unroll 1
    for (; folds != 0; folds &= folds - 1) {
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half)
        entry(__ffs(folds) - 1, half).FoldInto(rows_[half], out, half);
    }
    float* const partials = item.partials;
    if (step.last && partials == nullptr) return false;
    const auto store = [&](auto place_of) {
      // Both rows are looked up before a store can make the compiler read `item` again.
      const decltype(place_of(0)) places[] = {place_of(0), place_of(1)};
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (slot + LaneRow(half) <= last_slot) places[half].Store(rows_[half], out, half);
      }
    };
    if (step.last) {
      store([&](int half) {
        const int row = item.PartialRow(item.QueryOf(slot + LaneRow(half)));
        return LanePartial<kColumns, 1, kParts>(partials, row);
      });
    } else {
      store([&](int half) { return entry(step.level(), half); });
    }
    return true;
  }

  Denominator rows_[2] = {};
};

}  // namespace attnd::gpu
