// This file holds the arithmetic on partial results. A partial result is one row's attention over
// some of its keys. The attention kernels and the merge kernel must get the same bits from this
// code, so every rounding is spelled out.
//
// In memory a partial result is kPartialHeaderFloats floats that begin with its Denominator, then
// its numerator in chunks of four floats. Chunk 4 n + l holds the values 4 n to 4 n + 3 of lane l
// of a quad.
#pragma once

#include <cmath>

#include "kernels/cuda/plan/splits.h"
#include "kernels/cuda/tile/fragment.cuh"
#include "kernels/cuda/tile/softmax.cuh"

namespace attnd::gpu {

// A Fold joins two partial results, of which `left` has the earlier keys.
class Fold {
 public:
  ATTND_DEVICE Fold(Denominator left, Denominator right)
      : reference_(fmaxf(left.reference, right.reference)),
        left_factor_(Exp2((left.reference - OrZero(reference_)) * kLog2E)),
        right_factor_(Exp2((right.reference - OrZero(reference_)) * kLog2E)),
        sum_(Mix(left.sum, right.sum)) {}

  ATTND_DEVICE Denominator denominator() const { return {reference_, sum_}; }

  ATTND_DEVICE float Mix(float left, float right) const {
    return fmaf(left, left_factor_, __fmul_rn(right, right_factor_));
  }
  ATTND_DEVICE float4 Mix(float4 left, float4 right) const {
    return {Mix(left.x, right.x), Mix(left.y, right.y), Mix(left.z, right.z), Mix(left.w, right.w)};
  }

 private:
  float reference_, left_factor_, right_factor_, sum_;
};

struct Normalization {
  float factor;  // This turns the numerator into the output.
  float lse;
};

// Returns the factor and the lse of a row that has seen all its keys. `sink` is a logit that joins
// the denominator, or -inf.
ATTND_DEVICE Normalization Normalize(Denominator row, float sink) {
  constexpr float kLn2 = 0.6931471805599453f;
  const float top = OrZero(fmaxf(row.reference, sink));
  const float shrink = Exp2((row.reference - top) * kLog2E);
  const float total = fmaf(row.sum, shrink, Exp2((sink - top) * kLog2E));
  float log2;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log2) : "f"(total));
  return {total == 0 ? 0 : __fmul_rn(shrink, Reciprocal(total)), fmaf(log2, kLn2, top)};
}

// A wide row's columns are cut into kParts equal parts, and adjacent warpgroups hold one each.
// Returns the part that this thread holds.
template <int kParts>
ATTND_DEVICE int OwnPart() {
  return threadIdx.x / (4 * kWarpSize) % kParts;
}

// Stores to device memory, with a hint that the L2 cache should evict the line last.
ATTND_DEVICE void StoreToKeep(float4* to, float4 values) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to),
               "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "l"(policy)
               : "memory");
}

// A LanePartial is a lane's share of the n-th of the partial results from `first`. Each lane of a
// quad keeps a copy of the denominator, so that a thread only ever reads back what it wrote itself.
//
// kInterleaved adjacent results lie together: their headers, and then four chunks of each in turn.
// A stack interleaves a warp's eight rows, so that each access moves whole lines. With half lines,
// the L1 cache has room for only half the loads in flight.
//
// Where a row has several parts of kColumns each, the parts divide the four copies among them.
template <int kColumns, int kInterleaved = 1, int kParts = 1>
class LanePartial {
 public:
  static constexpr int kRowFloats = kPartialHeaderFloats + kParts * kColumns;

  ATTND_DEVICE LanePartial(float* first, uint32_t n) {
    float* const group = first + n / kInterleaved * kInterleaved * kRowFloats;
    const int lane = n % kInterleaved * 4 + Lane() % 4;
    denominator_ = reinterpret_cast<Denominator*>(group) + lane;
    chunks_ = reinterpret_cast<float4*>(group + kInterleaved * kPartialHeaderFloats) + lane;
    if constexpr (kParts > 1) {
      const int part = OwnPart<kParts>();
      denominator_ += part - Lane() % kParts;
      chunks_ += part * kColumns / 4 * kInterleaved;
    }
  }

  ATTND_DEVICE void Store(Denominator denominator, const Accumulator<kColumns>& out,
                          int half) const {
    *denominator_ = denominator;
#pragma unroll
    for (int i = 0; i < out.kPerRow; i += 4) {
      // The load of a wide row from the stack gives the priority up again; see
      // sm90/wide/loader.cuh.
      if constexpr (kParts > 1 && kInterleaved > 1) {
        StoreToKeep(chunks_ + i * kInterleaved, ChunkOf(out, half, i));
      } else {
        chunks_[i * kInterleaved] = ChunkOf(out, half, i);
      }
    }
  }

  // Folds the stored result, which has the earlier keys, into the one in registers.
  ATTND_DEVICE void FoldInto(Denominator& denominator, Accumulator<kColumns>& out, int half) const {
    const Fold fold(*denominator_, denominator);
    denominator = fold.denominator();
#pragma unroll
    for (int i = 0; i < out.kPerRow; i += 4) {
      const float4 mixed = fold.Mix(chunks_[i * kInterleaved], ChunkOf(out, half, i));
      out.at(half, i) = mixed.x;
      out.at(half, i + 1) = mixed.y;
      out.at(half, i + 2) = mixed.z;
      out.at(half, i + 3) = mixed.w;
    }
  }

 private:
  ATTND_DEVICE static float4 ChunkOf(const Accumulator<kColumns>& out, int half, int i) {
    return {out.at(half, i), out.at(half, i + 1), out.at(half, i + 2), out.at(half, i + 3)};
  }

  Denominator* denominator_;
  float4* chunks_;
};

// NearPartials keeps the lowest level of one warp's stack in shared memory. Every other fold then
// avoids device memory, which is slow while the tiles of K and V queue up on it.
template <int kColumns>
class NearPartials {
 public:
  using Chunks = float4[kColumns / 8][kWarpSize];

  ATTND_DEVICE explicit NearPartials(Chunks& chunks) : chunks_(chunks) {}

  ATTND_DEVICE void Store(const Denominator (&rows)[2], const Accumulator<kColumns>& out) {
    const Denominator row = Lane() & 2 ? rows[1] : rows[0];
    denominators_ = Lane() & 1 ? row.sum : row.reference;
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n)
      chunks_[n][Lane()] = {out.x[4 * n], out.x[4 * n + 1], out.x[4 * n + 2], out.x[4 * n + 3]};
  }

  // Folds the stored results, which have the earlier keys, into those in registers.
  ATTND_DEVICE void FoldInto(Denominator (&rows)[2], Accumulator<kColumns>& out) const {
    const auto stored = [&](int lane) { return __shfl_sync(kAllLanes, denominators_, lane, 4); };
    const Fold folds[] = {{{stored(0), stored(1)}, rows[0]}, {{stored(2), stored(3)}, rows[1]}};
#pragma unroll
    for (int half = 0; half < 2; ++half) rows[half] = folds[half].denominator();
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      const float4 chunk = chunks_[n][Lane()];
      const float left[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) out.x[4 * n + i] = folds[i / 2].Mix(left[i], out.x[4 * n + i]);
    }
  }

 private:
  Chunks& chunks_;
  float denominators_ = 0;  // Each lane of a quad keeps one of its four numbers.
};

// This stands in for NearPartials in kernels that have no shared memory to spare.
struct NoNearPartials {};

// SpareRows is shared memory for further levels of the stack of a block's first warp. It is laid
// out as the stack is. With as few slots as a decode step has, it holds the whole stack.
struct SpareRows {
  float* data = nullptr;
  int count = 0;
};

}  // namespace attnd::gpu
