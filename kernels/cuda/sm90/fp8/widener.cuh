// The widener is a warpgroup that turns pages of FP8 into tiles of K and V. A tile then holds what
// pages of the 16-bit type would give, so the consumers are the usual ones.
//
// Each thread works within one row, and so needs one scale. The widener shares its schedulers
// with the consumers, so it takes a quick way that is right for nearly every row. It does the other
// rows again.
#pragma once

#include <cstdint>
#include <iterator>

#include "kernels/cuda/sm80/fp8_copy.cuh"
#include "kernels/cuda/sm90/fp8/page_block.cuh"

namespace attnd::gpu::sm90::fp8 {

// A QuickWidening multiplies a row's codes by its scale. Widen() takes four codes, and returns two
// pairs of T. They count only if was_exact() holds afterwards.
template <typename T>
class QuickWidening;

template <>
class QuickWidening<__half> {
 public:
  ATTND_DEVICE explicit QuickWidening(float scale) : factors_(Pack<__half>(scale, scale)) {}

  ATTND_DEVICE uint2 Widen(uint32_t codes) const {
    uint32_t low, high;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(low), "=r"(high)
        : "r"(codes));
    return {MultiplyPairs<__half>(low, factors_), MultiplyPairs<__half>(high, factors_)};
  }

  // A power of two below float16's range rounds to 0.
  ATTND_DEVICE bool was_exact() const { return factors_ != 0; }

 private:
  const uint32_t factors_;
};

// No instruction converts FP8 to bfloat16. But a code's bits, moved to the places of that type,
// stand for 2^-120 times its value. That holds for subnormal codes too, and fails only for NaN.
template <>
class QuickWidening<__nv_bfloat16> {
 public:
  ATTND_DEVICE explicit QuickWidening(float scale)
      : factors_(Pack<__nv_bfloat16>(scale * 0x1p120f, scale * 0x1p120f)),
        flaws_(scale > 0 && scale <= 0x1p7f ? 0 : kTopBits) {}

  ATTND_DEVICE uint2 Widen(uint32_t codes) {
    // Only the code of NaN carries into the top bit of its byte.
    flaws_ |= codes ^ (codes + 0x01010101);
    return {WidenPair<0x9180>(codes), WidenPair<0xb3a2>(codes)};
  }

  ATTND_DEVICE bool was_exact() const { return (flaws_ & kTopBits) == 0; }

 private:
  static constexpr uint32_t kTopBits = 0x80808080;

  // The selector picks two codes, and extends the sign of each to 16 bits.
  template <uint32_t kSelector>
  ATTND_DEVICE uint32_t WidenPair(uint32_t codes) const {
    uint32_t extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "n"(kSelector));
    return MultiplyPairs<__nv_bfloat16>(extended << 4 & 0x87f087f0, factors_);
  }

  const uint32_t factors_;
  uint32_t flaws_;
};

// A RowShare is the calling thread's share of a tile: some chunks of 16 codes in one row, and their
// place once they are widened. The lanes of a warp have adjacent rows, which the swizzle spreads
// over all banks.
template <typename T, int kKeys, int kDim>
class RowShare {
 public:
  ATTND_DEVICE static int Row() { return threadIdx.x % kKeys; }

  ATTND_DEVICE RowShare(const SharedTile<uint16_t, kKeys, kDim / 2>& codes,
                        SharedTile<T, kKeys, kDim>& tile)
      : from_(codes.Address(0, 0, Row(), FirstChunk())),
        to_(tile.Address(0, 0, Row(), 2 * FirstChunk())) {}

  ATTND_DEVICE void Widen(float scale) const {
    QuickWidening<T> quick(scale);
    constexpr int kAhead = Min(kChunks, 2);  // The loads run this many chunks ahead.
    uint4 chunks[kChunks];
#pragma unroll
    for (int n = 0; n < kAhead; ++n) chunks[n] = Load(n);
#pragma unroll
    for (int n = 0; n < kChunks; ++n) {
      if (n + kAhead < kChunks) chunks[n + kAhead] = Load(n + kAhead);
      Store(n, chunks[n], [&](uint32_t codes) { return quick.Widen(codes); });
    }
    if (quick.was_exact()) return;
#pragma unroll 1
    for (int n = 0; n < kChunks; ++n) {
      Store(n, scale == 0 ? uint4{} : Load(n), [&](uint32_t codes) {
        return uint2{sm80::WidenPair<T>(codes, false, scale),
                     sm80::WidenPair<T>(codes, true, scale)};
      });
    }
  }

 private:
  static constexpr int kChunks = kKeys * kDim / 16 / kWarpgroupSize;

  ATTND_DEVICE static int FirstChunk() { return threadIdx.x % kWarpgroupSize / kKeys * kChunks; }

  ATTND_DEVICE uint4 Load(int n) const {
    uint4 chunk;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                 : "r"(from_ ^ n * 16)
                 : "memory");
    return chunk;
  }

  // Writes the two chunks of the tile that the n-th chunk of codes widens to.
  template <typename WidenFour>
  ATTND_DEVICE void Store(int n, uint4 codes, WidenFour widen) const {
    const auto store = [&](int chunk, uint2 left, uint2 right) {
      const uint32_t slab = chunk / 8 * SharedTile<T, kKeys, kDim>::kSlabBytes;
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"((to_ ^ chunk % 8 * 16) + slab),
                   "r"(left.x), "r"(left.y), "r"(right.x), "r"(right.y)
                   : "memory");
    };
    store(2 * n, widen(codes.x), widen(codes.y));
    store(2 * n + 1, widen(codes.z), widen(codes.w));
  }

  const uint32_t from_, to_;  // These are the addresses of the first chunks.
};

// Widens the waiting tile number `from` into the block's tile number `to` of K, or of V.
template <typename Block>
ATTND_DEVICE void WidenTile(Block& block, uint32_t from, bool is_k, uint32_t to) {
  using Tiling = typename Block::Tiling;
  auto& waiting = block.waiting;
  auto& ring = is_k ? block.k_ring : block.v_ring;
  const uint32_t stage = from % std::size(waiting.codes);
  const RowShare<typename Block::T, Tiling::kKeys, Tiling::kHeadDim> share(
      waiting.codes[stage], is_k ? block.k[to % Tiling::kStages] : block.v[to % Tiling::kStages]);
  waiting.ring.AwaitFull(from);
  const float scale = waiting.scales[stage][share.Row()];
  ring.AwaitEmpty(to);
  share.Widen(scale);
  __syncwarp();
  waiting.ring.Release(from);
  ptx::fence_proxy_async(ptx::space_shared);
  ring.Fill(to);
}

// Fills every task's tiles, in the order of PageBlock::TilesBefore().
template <typename Block>
ATTND_DEVICE void WidenTiles(Block& block) {
  uint32_t k = 0, v = 0;  // These count the block's tiles of K and of V.
  for (uint32_t n = 0; const int steps = Uniform(block.AwaitTask(n)); ++n) {
#pragma unroll 1
    for (const uint32_t end = k + steps; v != end;) {
      const bool is_k = k != end && k - v <= Block::kLag;
      WidenTile(block, k + v, is_k, is_k ? k : v);
      k += is_k;
      v += !is_k;
    }
  }
}

}  // namespace attnd::gpu::sm90::fp8
