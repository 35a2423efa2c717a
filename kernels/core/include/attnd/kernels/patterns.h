// The sparse patterns say which keys a query sees, without an element for each query and key. This
// code runs in the CPU kernel and in the GPU kernels.
//
// A caller may change a pattern's memory while a kernel runs. So a value is read once, and is
// checked before it becomes part of an address.
#pragma once

#include <cstdint>

#include "attnd/kernels/band.h"

namespace attnd {

inline constexpr int32_t kNoKey = -1;

// A BlockMask is a boolean [batch, head, block of rows, block of keys] array. A broadcast axis has
// stride 0.
struct BlockMask {
  const uint8_t* data = nullptr;  // Null when there is none.
  int32_t batch_stride = 0, head_stride = 0, row_stride = 0, key_stride = 0;
  int32_t size = 1;    // A block has this many rows, and this many keys.
  int32_t offset = 0;  // The first block of keys is this many keys short.

  ATTND_HOST_DEVICE int32_t RowBlock(int32_t row) const {
    return static_cast<int32_t>(static_cast<uint32_t>(row) / size);
  }
  ATTND_HOST_DEVICE int32_t KeyBlock(int32_t key) const { return RowBlock(key + offset); }
  ATTND_HOST_DEVICE int32_t FirstKey(int32_t key_block) const { return key_block * size - offset; }

  ATTND_HOST_DEVICE bool Shows(int32_t sequence, int32_t head, int32_t row_block,
                               int32_t key_block) const {
    return data[sequence * batch_stride + head * head_stride + row_block * row_stride +
                key_block * key_stride] != 0;
  }
};

// KeyIndices is a dense [batch, row, list, count] array of the positions of keys.
struct KeyIndices {
  const int32_t* data = nullptr;  // Null when there is none.
  // This has an element for each sequence, which the caller sets to kNoKey. A kernel that meets an
  // index out of range stores it here, and takes it for kNoKey.
  int32_t* refused = nullptr;
  int32_t lists = 1;  // A row has one list, or one for each KV head.
  int32_t count = 0;
};

// Patterns holds the sparse patterns of a segment. Each narrows what the others allow. Only the
// device that runs the segment may call the functions that read them.
struct alignas(16) Patterns {
  const int32_t* key_ranges = nullptr;  // A dense [batch, row, 2] array of positions, or null.
  BlockMask block_mask;
  KeyIndices key_indices;
  int64_t first_key = 0;  // This is the position of key 0.
  int32_t q_len = 0;

  // Returns whether a pattern hides scores of a tile, as a mask does.
  ATTND_HOST_DEVICE bool masks() const {
    return key_ranges != nullptr || block_mask.data != nullptr;
  }
  ATTND_HOST_DEVICE bool indexed() const { return key_indices.data != nullptr; }
  ATTND_HOST_DEVICE bool any() const { return masks() || indexed(); }

  // Returns those of the `kv_len` keys that key_ranges shows to a row. The range may be empty.
  ATTND_HOST_DEVICE Range RangeOf(int32_t sequence, int32_t row, int32_t kv_len) const {
    if (key_ranges == nullptr) return {0, kv_len};
    const int32_t* const pair = key_ranges + 2 * (int64_t{sequence} * q_len + row);
    const auto key_at = [&](int64_t position) {
      const int64_t key = position - first_key;
      return key < 0 ? 0 : key < kv_len ? static_cast<int32_t>(key) : kv_len;
    };
    return {key_at(pair[0]), key_at(pair[1])};
  }

  // Returns the list of indices of a row under a KV head.
  ATTND_HOST_DEVICE const int32_t* ListOf(int32_t sequence, int32_t row, int32_t kv_head) const {
    const int64_t first_list = (int64_t{sequence} * q_len + row) * key_indices.lists;
    return key_indices.data +
           (first_list + (key_indices.lists > 1 ? kv_head : 0)) * key_indices.count;
  }

  // Returns which of the sequence's `kv_len` keys an index names, or kNoKey.
  ATTND_HOST_DEVICE int32_t KeyOf(int32_t index, int32_t sequence, int32_t kv_len) const {
    if (index == kNoKey) return kNoKey;
    const int64_t key = index - first_key;
    if (0 <= key && key < kv_len) return static_cast<int32_t>(key);
      // Several threads may store here, and any of their values will do.
#ifdef __CUDACC__
    *static_cast<volatile int32_t*>(key_indices.refused + sequence) = index;
#else
    __atomic_store_n(key_indices.refused + sequence, index, __ATOMIC_RELAXED);
#endif
    return kNoKey;
  }
};

}  // namespace attnd
