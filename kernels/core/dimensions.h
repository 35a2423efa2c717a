// Names the sizes of a ProblemSpec's axes, whether the problem is ragged or not.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "attnd/kernels/problem.h"

namespace attnd {

struct Dimensions {
  int64_t batch = 0;
  int64_t q_len = 0;   // In a ragged problem, this is the longest sequence's.
  int64_t kv_len = 0;  // In a ragged problem, this is the longest sequence's.
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;

  // Returns the shape to which a bias and a mask broadcast.
  std::array<int64_t, 4> scores() const { return {batch, heads, q_len, kv_len}; }
};

inline int64_t LongestSequence(const std::vector<int64_t>& cu_seqlens) {
  int64_t longest = 0;
  for (size_t i = 1; i < cu_seqlens.size(); ++i) {
    longest = std::max(longest, cu_seqlens[i] - cu_seqlens[i - 1]);
  }
  return longest;
}

// The caller must already have checked the ranks of q, k and v, and both cu_seqlens lists.
inline Dimensions DimensionsOf(const ProblemSpec& spec) {
  const AttentionOptions& options = spec.options;
  const bool ragged = !options.cu_seqlens_q.empty();
  return {.batch = ragged ? std::ssize(options.cu_seqlens_q) - 1 : spec.q.shape[0],
          .q_len = ragged ? LongestSequence(options.cu_seqlens_q) : spec.q.shape[1],
          .kv_len = ragged ? LongestSequence(options.cu_seqlens_k) : spec.k.shape[1],
          .heads = spec.q.shape.rbegin()[1],
          .kv_heads = spec.k.shape.rbegin()[1],
          .head_dim = spec.q.shape.back(),
          .value_dim = options.value_dim != 0 ? options.value_dim : spec.v.shape.back()};
}

}  // namespace attnd
