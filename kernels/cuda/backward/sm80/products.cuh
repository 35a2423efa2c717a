// These are the matrix products of the portable fused kernel. A warp takes several fragments at
// once, so that each load from shared memory serves several mma.sync.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm80/tensor_core_math.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"

namespace attnd::gpu::backward {

// A Window is the part of a SharedTile from one row and one column on. The column is a multiple of
// the window's width, which is a power of two.
template <typename Tile>
struct Window {
  // Each of these loads the 16 x 16 block at (r, c). The first index of a product's left operand
  // stays, and the last of its right operand. The other is summed over.
  ATTND_DEVICE void LoadLeft(int r, int c, uint32_t* to) const { LoadMatrices(Down(r, c), to); }
  ATTND_DEVICE void LoadRight(int r, int c, uint32_t* to) const {
    LoadMatricesTransposed(Down(r, c), to);
  }

  // Stores a fragment at the rows from `r`.
  template <typename T, int kColumns>
  ATTND_DEVICE void Store(int r, const Operand<T, kColumns>& from) const {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const uint32_t to = Address(r + i % 2 * 8, i / 2 * 8, Lane() / 4, 0, Lane() % 4 * 4);
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(from.x[i]) : "memory");
    }
  }

  // These return the lane's address for the four 8 x 8 matrices of the block at (r, c). The second
  // matrix lies below the first, or beside it.
  ATTND_DEVICE uint32_t Down(int r, int c) const { return Address(r, c, Lane() % 16, Lane() / 16); }
  ATTND_DEVICE uint32_t Across(int r, int c) const {
    return Address(r, c, Lane() % 8 + Lane() / 16 * 8, Lane() / 8 % 2);
  }

  // All the addresses of a product follow from one register, since `r` and `c` are constants.
  ATTND_DEVICE uint32_t Address(int r, int c, int lane_row, int lane_chunk, int byte = 0) const {
    const uint32_t first = tile.Address(row, 0, lane_row, column / 8 + lane_chunk) + byte;
    return (first ^ c % Tile::kSlabColumns * 2) + c / Tile::kSlabColumns * Tile::kSlabBytes +
           r * Tile::kRowBytes;
  }

  const Tile& tile;
  int row, column;
};

// A Transposed is the transpose of a Window.
template <typename Tile>
struct Transposed {
  ATTND_DEVICE void LoadLeft(int r, int c, uint32_t* to) const {
    LoadMatricesTransposed(window.Across(c, r), to);
  }
  ATTND_DEVICE void LoadRight(int r, int c, uint32_t* to) const {
    LoadMatrices(window.Across(c, r), to);
  }

  Window<Tile> window;
};

// An InRegisters is a left operand that the warp holds already.
template <typename Operand>
struct InRegisters {
  ATTND_DEVICE void LoadLeft(int r, int c, uint32_t* to) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = fragments[r / kFragmentRows].x[c / 4 + i];
  }

  const Operand* fragments;
};

struct DoNothing {
  ATTND_DEVICE void operator()(int) const {}
};

// Computes out += left right, where `left` has kDepth columns. It calls between(n) after the n-th
// 16 of those.
template <typename T, int kDepth, int kFragments, int kColumns, typename Left, typename Right,
          typename Between = DoNothing>
ATTND_DEVICE void AddProduct(Accumulator<kColumns> (&out)[kFragments], const Left& left,
                             const Right& right, Between between = {}) {
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    uint32_t a[kFragments][4];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) left.LoadLeft(f * kFragmentRows, k, a[f]);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t b[4];
      right.LoadRight(k, column, b);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        sm80::Mma<T>(&out[f].x[column / 2], a[f], b);
        sm80::Mma<T>(&out[f].x[column / 2 + 4], a[f], b + 2);
      }
    }
    between(k / 16);
  }
}

}  // namespace attnd::gpu::backward
