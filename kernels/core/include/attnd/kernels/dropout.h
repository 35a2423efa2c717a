// Says which weights dropout drops. Every kernel runs this code, and options.proto states it as
// part of the contract.
//
// Each query and each key of a head has a *code*, an odd number that is hashed from its position. A
// weight is kept if the product of its two codes, modulo 2^32, is above a threshold. So a kernel
// hashes only the edges of a tile, and spends one multiplication on each weight, whichever way
// round it holds the tile.
#pragma once

#include <cstdint>

#include "attnd/kernels/band.h"

namespace attnd {

// The finalizer of SplitMix64.
ATTND_HOST_DEVICE constexpr uint64_t Scramble64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The finalizer of MurmurHash3.
ATTND_HOST_DEVICE constexpr uint32_t Scramble32(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// DropoutCodes gives the codes of one head's rows, or of its keys.
struct DropoutCodes {
  uint32_t start;

  ATTND_HOST_DEVICE uint32_t operator[](int32_t n) const {
    return Scramble32(start + static_cast<uint32_t>(n)) | 1;
  }
};

struct HeadCodes {
  DropoutCodes rows, keys;
};

ATTND_HOST_DEVICE constexpr uint64_t HeadNumber(uint64_t sequence, uint64_t head) {
  return (sequence << 32) + head;
}

// The default drops nothing.
struct Dropout {
  uint64_t origin = 0;  // It follows from the seed, and from where sequence 0 and head 0 stand.
  uint32_t threshold = 0;
  float factor = 1;                       // Multiplies the weights that are kept.
  uint32_t first_row = 0, first_key = 0;  // The positions of row 0 and of key 0.

  // `probability` is from 0 to 1.
  static constexpr Dropout Of(double probability, uint64_t seed, int64_t first_sequence,
                              int64_t first_head) {
    return {
        .origin = Scramble64(seed + 0x9e3779b97f4a7c15) + HeadNumber(first_sequence, first_head),
        .threshold = probability < 1 ? static_cast<uint32_t>(probability * 0x1p32) : ~0u,
        .factor = probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0};
  }

  ATTND_HOST_DEVICE bool active() const { return threshold != 0; }

  ATTND_HOST_DEVICE HeadCodes CodesOf(int64_t sequence, int64_t head) const {
    const uint64_t starts = Scramble64(origin + HeadNumber(sequence, head));
    return {{static_cast<uint32_t>(starts) + first_row},
            {static_cast<uint32_t>(starts >> 32) + first_key}};
  }

  ATTND_HOST_DEVICE bool Keeps(uint32_t row_code, uint32_t key_code) const {
    return row_code * key_code > threshold;
  }
};

}  // namespace attnd
