// The Hopper kernel for FP8 requests is the plain forward kernel with other tiles of q and K. They
// stay in FP8, and the FP8 tensor cores multiply them at twice the speed.
//
// P V stays in bfloat16. In FP8 a weight would keep only 4 bits, and those tensor cores truncate
// each sum to 14 bits. That does little to a sum over one head dim, but ruins one over many keys.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/forward.cuh"

namespace attnd::gpu::sm90::fp8 {

// A CodeTile holds rows of q or K. Its elements are pairs of codes, as are those of the segment
// that the kernel gets; see copy/repack.h. A factor for its rows is 1 or -1.
template <typename T, int kRows, int kPairs>
struct CodeTile : SharedTile<T, kRows, kPairs> {
  ATTND_DEVICE void ScaleRows(int row, float factor) {
    constexpr int kRowWords = CodeTile::kRowBytes / sizeof(uint32_t);
#pragma unroll 1
    for (auto& slab : this->chunks) {
      uint32_t* const words = reinterpret_cast<uint32_t*>(slab) + row * kRowWords;
#pragma unroll 1
      for (int i = Lane(); i < kFragmentRows * kRowWords; i += kWarpSize)
        words[i] ^= factor < 0 ? 0x80808080 : 0;
    }
  }
};

// Fp8Wgmma<N>::Issue() is Wgmma<N>::Issue() for a depth of 32 codes.
template <int kColumns>
struct Fp8Wgmma;

// clang-format off
#define ATTND_DEFINE_FP8_WGMMA(N, ADD, B, A)                                                       \
  template <>                                                                                      \
  struct Fp8Wgmma<N> {                                                                             \
    ATTND_DEVICE static void Issue(Accumulator<N>& d, uint64_t a, uint64_t b, bool accumulate) {   \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;\n"                                \
                   "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3"                      \
                   " {" ATTND_REGISTERS_##N "}, %" #A ", %" #B ", p, 1, 1; }"                      \
                   : ATTND_BIND_##N                                                                \
                   : "r"(int{accumulate}), "l"(b), "l"(a));                                        \
    }                                                                                              \
  };
// clang-format on

ATTND_DEFINE_FP8_WGMMA(80, 40, 41, 42)
ATTND_DEFINE_FP8_WGMMA(96, 48, 49, 50)

// Starts d = a b^T. The consumers' call finds this overload by the type of the tiles.
template <typename T, int kColumns, int kPairs>
ATTND_DEVICE void MultiplyTransposed(Accumulator<kColumns>& d,
                                     const CodeTile<T, kWarpgroupRows, kPairs>& a,
                                     const CodeTile<T, kColumns, kPairs>& b) {
  const MatrixDescriptor left(a), right(b);
#pragma unroll
  for (int block = 0; block < kPairs / 16; ++block) {
    const auto offset = [&](int slab_bytes) { return block / 4 * slab_bytes + block % 4 * 32; };
    Fp8Wgmma<kColumns>::Issue(d, left.At(offset(a.kSlabBytes)), right.At(offset(b.kSlabBytes)),
                              block > 0);
  }
}

// A ScaledItem joins the scales of its q and K to that of the scores. The softmax applies the size
// of their product, and q takes its sign.
struct ScaledItem : WorkItem {
  float q_factor;  // The consumers read this in place of the layout's.

  ATTND_DEVICE void Locate(int32_t index, int32_t most_slots) {
    WorkItem::Locate(index, most_slots);
    const auto own = [&](const InputView& scales) -> double {
      return __ldg(static_cast<const float*>(scales.data) + scales.Offset(sequence, 0, kv_head));
    };
    const float product = own(segment.q_scales()) * own(segment.k_scales()) *
                          (WorkItem::q_factor * segment.scoring.scale);
    q_factor = product < 0 ? -1 : 1;
    // The softmax needs a positive scale. Under this one, no score reaches 2^-70.
    softmax_scale = fmaxf(fabsf(product), 0x1p-100f);
  }
};

template <int kDim, int kWarpgroups, int kTileKeys, int kRingStages>
struct ScoreTiling
    : Tiling<kDim / 2, kDim, kWarpgroups, kTileKeys, kRingStages, QLocation::kShared> {
  using Item = ScaledItem;
  template <typename T, int kRows>
  using KeyTile = CodeTile<T, kRows, kDim / 2>;
};

template <typename Tiling>
Kernel MakeScoreKernel() {
  Kernel kernel = MakeKernel<__nv_bfloat16, Variant::kPlain, Tiling>();
  kernel.head_dim *= 2;
  kernel.fp8_scores = true;
  kernel.name = kernel.DefaultName();
  return kernel;
}

}  // namespace attnd::gpu::sm90::fp8
