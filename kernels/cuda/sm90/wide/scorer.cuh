// The scorer computes q k^T and the softmax of each tile, and hands the weights to the averagers.
//
// The averagers get a tile's weights only when the next q k^T is nearly complete. Their products
// then keep the tensor cores busy during the next softmax. The left one goes first, so that the
// loader gets one panel back early.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm90/wide/block.cuh"
#include "kernels/cuda/tile/dropout.cuh"
#include "kernels/cuda/tile/scores.cuh"
#include "kernels/cuda/tile/softmax.cuh"

namespace attnd::gpu::sm90::wide {

// Returns 16 bytes of device memory, or zeros unless `inside`.
ATTND_DEVICE uint4 Load16(const void* from, bool inside) {
  uint4 words = {};
  asm volatile(
      "{ .reg .pred inside; setp.ne.b32 inside, %5, 0;\n"
      "@inside ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(int{inside})
      : "memory");
  return words;
}

template <typename Block>
class Scorer {
 public:
  ATTND_DEVICE explicit Scorer(Block& block) : block_(block), slot_(WarpSlot()) {}

  ATTND_DEVICE void Run() {
    uint32_t panels = 0;
    for (uint32_t n = 0; const int steps = Uniform(block_.AwaitTask(n)); ++n) {
      const Task& task = block_.task(n);
      if (Uniform(task.fold.first)) LoadQueries(task);
      const PanelOrder order(task, steps, panels);
      panels = order.end();
      OnlineSoftmax<T> softmax(task.softmax_scale);
      weights_ = {};  // This frees the registers of the last weights for LoadQueries().
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++tile_) {
        Accumulator<kKeys> scores;
        StartScores(order, step, scores);
        weights_ = Weigh(task, order, step, scores, softmax);
        handover_ = Handover::kInRegisters;
      }
      StoreDenominators(task, softmax);
      StoreWeights();
      ServeBoth();
      block_.task_ring.Release(n);
    }
  }

 private:
  using T = typename Block::T;
  using Task = typename Block::Task;
  using Weights = Operand<T, kKeys>;
  // These are the stages through which the weights of the tile before tile_ pass.
  enum class Handover { kInRegisters, kStored, kWithLeft, kWithBoth };
  static constexpr int kHeldColumns = Block::kHeldSlabs * kSlabColumns;
  static constexpr int kChunk = 8, kQuadColumns = 4 * kChunk;
  static constexpr int kHeldChunks = kHeldColumns / kQuadColumns;
  static constexpr bool kGeneral = Block::kVariant == Variant::kGeneral;

  // The warp loads and scales its 16 rows of q. A quad reads 32 adjacent columns of a row at a
  // time.
  ATTND_DEVICE void LoadQueries(const Task& task) {
    const T* rows[2];
    int columns[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = slot_ + LaneRow(half), lane_column = Lane() % 4 * kChunk;
      rows[half] = task.template QueryRow<T>(slot) + lane_column;
      columns[half] = slot < task.slots ? task.segment.head_dim - lane_column : 0;
#pragma unroll
      for (int column = kHeldColumns; column < Block::Tiling::kHeadDim; column += kQuadColumns) {
        const int chunk = (column - kHeldColumns) / kChunk;
        sm80::Copy16(block_.q.Address(slot_ + 8 * half, chunk, LaneRow(0), Lane() % 4),
                     rows[half] + column, column < columns[half]);
      }
    }
    uint4 chunks[kHeldChunks][2];
#pragma unroll
    for (int n = 0; n < kHeldChunks; ++n) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        chunks[n][half] = Load16(rows[half] + n * kQuadColumns, n * kQuadColumns < columns[half]);
    }
    // The branch also keeps ptxas from waiting for one load before it has started them all.
    if (Uniform(slot_ < task.slots)) {
      ArrangeQueries(chunks, task.q_factor);
    } else {
      q_ = {};
    }
    Pin(q_);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    if (task.q_factor != 1) block_.q.ScaleRows(slot_, task.q_factor);
    ptx::fence_proxy_async(ptx::space_shared);
    SyncWarpgroup(0);
  }

  // Turns the chunks that the lanes have loaded into an Operand, and scales it.
  ATTND_DEVICE void ArrangeQueries(const uint4 (&chunks)[kHeldChunks][2], float factor) {
    const uint32_t factors = Pack<T>(factor, factor);
#pragma unroll
    for (int n = 0; n < kHeldChunks; ++n) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 own = TransposeQuad(chunks[n][half]);
        const uint32_t pairs[] = {own.x, own.y, own.z, own.w};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          q_.x[8 * n + 2 * i + half] = MultiplyPairs<T>(pairs[i], factors);
      }
    }
  }

  // Starts q k^T, and meanwhile hands over the weights of the tile before.
  //
  // The averagers hold panels that later loads need. So they never wait for a K that is late.
  ATTND_DEVICE void StartScores(const PanelOrder& order, int step, Accumulator<kKeys>& scores) {
    const auto& left = block_.panel(order.Keys(step, 0));
    const auto& right = block_.panel(order.Keys(step, 1));
    if (!has_keys_ && !HasArrived(tile_, 0)) {
      StoreWeights();
      ServeBoth();
      AwaitKeys(0);
    }
    BeginProducts();
#pragma unroll
    for (int slab = 0; slab < kPanelSlabs; ++slab)
      AddSlab(scores, slab, MatrixDescriptor(left, 0, slab));
    CommitProducts();
    StoreWeights();
    // The tail goes before the right panel, so that all warps are soon done with it; see Weigh().
    if (order.key_slabs() > kTailSlab) {
      BeginProducts();
      AddSlab(scores, kTailSlab, MatrixDescriptor(block_.slab(tile_)));
      CommitProducts();
    }
    if (!HasArrived(tile_, 1)) {
      ServeBoth();
      AwaitKeys(1);
    }
#pragma unroll
    for (int slab = kPanelSlabs; slab < kTailSlab; ++slab) {
      if (slab > kPanelSlabs && slab >= order.key_slabs()) break;
      BeginProducts();
      AddSlab(scores, slab, MatrixDescriptor(right, 0, slab - kPanelSlabs));
      CommitProducts();
      if (slab == kPanelSlabs + 1) ServeLeft();
      if (slab == kPanelSlabs && !order.shared()) {
        AwaitProducts<1>();
        block_.ReleasePanel(order.Keys(step, 0));
      }
    }
    ServeBoth();
  }

  // Waits for q k^T, and returns the weights. It also sets the tile's factors. All that can be done
  // before the wait is, since the tensor cores run out of work during a long softmax.
  ATTND_DEVICE Weights Weigh(const Task& task, const PanelOrder& order, int n,
                             Accumulator<kKeys>& scores, OnlineSoftmax<T>& softmax) {
    const Step step = task.list[n];
    const bool masked = Uniform(!task.unmasked_steps.contains(step.index));
    const uint32_t needs = Needs::In(step, kGeneral ? task.needs : 0, masked);
    const bool has_slots = Uniform(slot_ < task.slots);
    RowPair& factors = block_.stage(tile_).factors[LanePair()];
    if (Lane() % 4 == 0) factors = {{1, 1}};
    AwaitProducts<1>();
    SyncWarpgroup(0);  // All warps have read the tail, which the weights will replace.
    has_keys_ = HasArrived(tile_ + 1, 0);
    AwaitProducts<0>();
    Pin(scores);
    Pin(q_);
    // Unless an averager reads the right panel too, it is free now.
    if (!order.shared() || !order.HasValues(1)) block_.ReleasePanel(order.Keys(n, 1));

    Weights weights = {};
    if (!has_slots) return weights;
    if (needs != 0) {
      WithSpareRegisters(
          [&] { TileOptions<Axes::kRowsByKeys, kKeys>(task, slot_, step).Apply(needs, scores); });
    }
    if (!softmax.TryAbsorb(scores, weights)) {
      const RowPair shrinking = softmax.Absorb(scores, weights);
      if (Lane() % 4 == 0) factors = shrinking;
    }
    if (kGeneral && (needs & Needs::kDropout))
      TileDropout<kKeys>::OfSlots(task, slot_, task.KeyAt(n)).Clear(weights);
    return weights;
  }

  // Calls work() with some of q moved to local memory. Otherwise ptxas makes room for the options
  // by spilling the softmax, which slows every step.
  template <typename Work>
  ATTND_DEVICE void WithSpareRegisters(Work work) {
    if constexpr (!kGeneral) return work();
    constexpr int kCount = 24;
    uint32_t parked[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) static_cast<volatile uint32_t&>(parked[i]) = q_.x[i];
    work();
#pragma unroll
    for (int i = 0; i < kCount; ++i) q_.x[i] = static_cast<volatile uint32_t&>(parked[i]);
  }

  ATTND_DEVICE void StoreDenominators(const Task& task, const OnlineSoftmax<T>& softmax) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Denominator row = softmax.Finish(half, task.softmax_scale);
      if (Lane() % 4 == 0) block_.stage(tile_ - 1).denominators[LanePair()][half] = row;
    }
  }

  // Starts the product over one slab of q and K. The first slab overwrites the scores.
  ATTND_DEVICE void AddSlab(Accumulator<kKeys>& scores, int slab, MatrixDescriptor keys) {
#pragma unroll
    for (int block = 0; block < kSlabColumns / 16; ++block) {
      const bool add = slab > 0 || block > 0;
      const uint64_t b = keys.At(32 * block);
      if (slab < Block::kHeldSlabs) {
        Wgmma<kKeys>::Issue<T, false>(scores, &q_.x[16 * slab + 4 * block], b, add);
      } else {
        const MatrixDescriptor queries(block_.q, 0, slab - Block::kHeldSlabs);
        Wgmma<kKeys>::Issue<T, false>(scores, queries.At(32 * block), b, add);
      }
    }
  }

  ATTND_DEVICE bool HasArrived(uint32_t tile, int half) {
    return __all_sync(kAllLanes, block_.stage(tile).keys[half].IsComplete(Block::PhaseOf(tile)));
  }

  ATTND_DEVICE void AwaitKeys(int half) {
    block_.stage(tile_).keys[half].Await(Block::PhaseOf(tile_));
  }

  // Each of the next three takes the handover further, unless it has got that far already.
  ATTND_DEVICE void StoreWeights() {
    if (handover_ != Handover::kInRegisters) return;
    // SharedTile::Store() would keep four addresses in registers.
    const uint32_t address = block_.slab(tile_ - 1).Address(slot_, 0, Lane() % 16, Lane() / 16);
#pragma unroll
    for (int block = 0; block < kKeys / 16; ++block)
      StoreMatrices(address ^ 32 * block, &weights_.x[4 * block]);
    ptx::fence_proxy_async(ptx::space_shared);
    handover_ = Handover::kStored;
  }
  ATTND_DEVICE void ServeLeft() {
    if (handover_ != Handover::kStored) return;
    block_.stage(tile_ - 1).inputs[0].Arrive();
    handover_ = Handover::kWithLeft;
  }
  ATTND_DEVICE void ServeBoth() {
    ServeLeft();
    if (handover_ == Handover::kWithLeft) block_.stage(tile_ - 1).inputs[1].Arrive();
    handover_ = Handover::kWithBoth;
  }

  Block& block_;
  const int slot_;
  uint32_t tile_ = 0;  // This counts the block's tiles, over all tasks.
  Weights weights_;
  Handover handover_ = Handover::kWithBoth;
  bool has_keys_ = false;  // If set, this tile's left panel of K is known to have arrived.
  Operand<T, kHeldColumns> q_;
};

}  // namespace attnd::gpu::sm90::wide
