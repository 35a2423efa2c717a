// This copy widens pages of FP8 on their way to shared memory. The tiles then hold what pages of
// the 16-bit type would give, so the rest of the kernel is the same.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "attnd/kernels/segment.h"
#include "kernels/cuda/tile/fragment.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"

namespace attnd::gpu::sm80 {

// Returns the products of `scale` with the lower or the upper two codes of a word, as a pair of T.
// sm_80 has no instruction for FP8.
template <typename T>
ATTND_DEVICE uint32_t WidenPair(uint32_t codes, bool upper, float scale) {
  const uint32_t spread = __byte_perm(codes, 0, upper ? 0x3424 : 0x1404);
  // As a float16, this is 2^-8 times the code's magnitude, even if that is subnormal.
  const uint32_t magnitudes = (spread & 0x7f007f00) >> 1;
  // Only the code of NaN carries into the exponent's top bit, which makes it a NaN in float16.
  const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
  constexpr uint32_t kPairOf256 = 0x5c005c00;
  const uint32_t values =
      MultiplyPairs<__half>((spread & 0x80008000) | magnitudes | nans, kPairOf256);
  return Pack<T>(Unpack<__half>(values, false) * scale, Unpack<__half>(values, true) * scale);
}

// An Fp8Source says where the codes and the scales of one KV head of one sequence lie.
struct Fp8Source {
  // `view` is the segment's k or v, with `columns` columns. `scales` are that tensor's.
  ATTND_DEVICE static Fp8Source Of(const Segment& segment, const InputView& view,
                                   const InputView& scales, int columns, int sequence,
                                   int kv_head) {
    return {.codes = static_cast<const uint8_t*>(view.data) + view.Offset(0, 0, kv_head),
            .scales = static_cast<const float*>(scales.data) + kv_head,
            .pages = segment.page_table.RowOf(sequence),
            .page_stride = view.batch_stride,
            .token_stride = view.token_stride,
            .columns = columns};
  }

  const uint8_t* codes;
  const float* scales;
  const int32_t* pages;
  int64_t page_stride, token_stride;
  int columns;
};

// An Fp8Copy is one thread's share of a tile, which waits in registers while the arithmetic runs.
template <int kThreads, int kRows, int kColumns>
class Fp8Copy {
 public:
  // Starts to load the tile from `token` on, a multiple of its rows. What lies outside the tensor
  // becomes zeros.
  ATTND_DEVICE void Start(const Segment& segment, const Fp8Source& source, int token) {
    const int page = token < segment.kv_len ? __ldg(source.pages + token / kPageTokens) : -1;
    const int present = page < 0 || LaneChunk() * 16 >= source.columns ? 0 : segment.kv_len - token;
    const int row = token % kPageTokens + LaneRow();
    const uint8_t* codes =
        source.codes + page * source.page_stride + row * source.token_stride + LaneChunk() * 16;
    const float* scales = source.scales + page * (source.page_stride / 4) + row * segment.kv_heads;
#pragma unroll
    for (int n = 0; n < kChunks; ++n) {
      // These are volatile, so that they stay ahead of the arithmetic.
      asm volatile(
          "{ .reg .pred inside; setp.ne.b32 inside, %7, 0;\n"
          "mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0; mov.b32 %4, 0;\n"
          "@inside ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%5];\n"
          "@inside ld.global.b32 %4, [%6]; }"
          : "=&r"(codes_[n][0]), "=&r"(codes_[n][1]), "=&r"(codes_[n][2]), "=&r"(codes_[n][3]),
            "=&r"(scales_[n])
          : "l"(codes), "l"(scales), "r"(int{n * kRowsAtOnce + LaneRow() < present})
          : "memory");
      codes += kRowsAtOnce * source.token_stride;
      scales += kRowsAtOnce * segment.kv_heads;
    }
  }

  // Writes the thread's share of `tile`.
  template <typename T>
  ATTND_DEVICE void Finish(SharedTile<T, kRows, kColumns>& tile) const {
#pragma unroll
    for (int n = 0; n < kChunks; ++n) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto pair = [&](int i) {
          return WidenPair<T>(codes_[n][2 * half + i / 2], i % 2 == 1, __uint_as_float(scales_[n]));
        };
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(
                         tile.Address(n * kRowsAtOnce, half, LaneRow(), 2 * LaneChunk())),
                     "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                     : "memory");
      }
    }
  }

 private:
  static constexpr int kThreadsOfRow = kColumns / 16;  // Each loads a chunk of 16 codes.
  static constexpr int kRowsAtOnce = kThreads / kThreadsOfRow;
  static constexpr int kChunks = kRows / kRowsAtOnce;
  static_assert(kThreads % kThreadsOfRow == 0 && kRowsAtOnce % 8 == 0 && kRows % kRowsAtOnce == 0);
  static_assert(kPageTokens % kRows == 0, "a tile lies in one page");

  ATTND_DEVICE static int LaneRow() { return threadIdx.x / kThreadsOfRow; }
  ATTND_DEVICE static int LaneChunk() { return threadIdx.x % kThreadsOfRow; }

  uint32_t codes_[kChunks][4];
  uint32_t scales_[kChunks];
};

}  // namespace attnd::gpu::sm80
