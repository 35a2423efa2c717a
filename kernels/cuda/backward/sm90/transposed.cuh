// These functions serve the wide consumers, which keep P and dS transposed in shared memory, and dk
// and dv transposed in registers.
#pragma once

#include <cstdint>

#include "kernels/cuda/plan/work.h"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"

namespace attnd::gpu::backward {

// Returns a lane's address for moving the 16 x 16 block at (16 * block, column), transposed.
template <typename Tile>
ATTND_DEVICE uint32_t TransposedAddress(const Tile& tile, int block, int column) {
  return tile.Address(16 * block, 0, Lane() / 16 * 8 + Lane() % 8, column / 8 + Lane() / 8 % 2);
}

// One warp stores its 16 rows as the tile's columns from `column`.
template <typename T, int kKeys>
ATTND_DEVICE void StoreTransposed(SharedTile<T, kKeys, 64>& tile, int column,
                                  const Operand<T, kKeys>& from) {
#pragma unroll
  for (int block = 0; block < kKeys / 16; ++block) {
    const uint32_t* const x = &from.x[4 * block];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     TransposedAddress(tile, block, column)),
                 "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
  }
}

template <typename T, int kKeys>
ATTND_DEVICE void LoadTransposed(const SharedTile<T, kKeys, 64>& tile, int column,
                                 Operand<T, kKeys>& to) {
#pragma unroll
  for (int block = 0; block < kKeys / 16; ++block)
    LoadMatricesTransposed(TransposedAddress(tile, block, column), &to.x[4 * block]);
}

// Starts d = a^T b^T, or d += a^T b^T, for one slab of `a`.
template <typename T, int kKeys, int kColumns>
ATTND_DEVICE void MultiplyBothTransposed(Accumulator<kKeys>& d,
                                         const SharedTile<T, 64, kColumns>& a, int a_slab,
                                         const SharedTile<T, kKeys, 64>& b, bool accumulate) {
  const sm90::MatrixDescriptor left(a, 0, a_slab), right(b);
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    sm90::Wgmma<kKeys>::template Issue<T, false, true>(
        d, left.At(block * 16 * a.kRowBytes), right.At(block * 32), accumulate || block > 0);
  }
}

// The warp holds an 8 x 8 matrix of a 16-bit type, two values in each lane. Returns its transpose.
ATTND_DEVICE uint32_t TransposeMatrix(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// Does what StoreKeyGradient() does, for a warp that holds all keys of the 16 columns from `column`
// in each slab of 64.
template <typename T, int kKeys, int kSlabs>
ATTND_DEVICE void StoreTransposedGradient(const OutputRows rows, bool partial, int column,
                                          const Accumulator<kKeys> (&sums)[kSlabs], float factor) {
  if (partial) {
#pragma unroll
    for (int i = 0; i < sums[0].kPerRow; ++i) {
      const int key = LaneColumn() + sums[0].Column(i);
      const int columns = rows.OutputColumns(key) - column;
      float* const to = rows.Output<float>(key) + column + LaneRow(0);
#pragma unroll
      for (int n = 0; n < 2 * kSlabs; ++n) {
        const int at = n / 2 * 64 + n % 2 * 8;
        if (at < columns) __stcg(to + at, sums[n / 2].at(n % 2, i) * factor);
      }
    }
    return;
  }
  // Of each 16 x 16 block, a lane ends up with eight adjacent columns of one key.
  const int own_column = column + Lane() % 2 * 8;
#pragma unroll
  for (int block = 0; block < kKeys / 16; ++block) {
    const int key = 16 * block + LaneRow(Lane() / 2 % 2);
    const int columns = rows.OutputColumns(key) - own_column;
    T* const to = rows.Output<T>(key) + own_column;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const auto pair = [&](int n) {
        const float* const x = &sums[slab].x[8 * block + 2 * n];
        return TransposeMatrix(Pack<T>(x[0] * factor, x[1] * factor));
      };
      const uint4 chunk = TransposeQuad({pair(0), pair(1), pair(2), pair(3)});
      if (64 * slab < columns) __stcs(reinterpret_cast<uint4*>(to + 64 * slab), chunk);
    }
  }
}

}  // namespace attnd::gpu::backward
