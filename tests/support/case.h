// A problem together with its inputs in host memory, and the ways to judge a result of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attnd/kernels/problem.h"
#include "attnd/kernels/reference.h"
#include "tests/support/random.h"

namespace attnd::test {

using Bytes = std::vector<std::byte>;

struct Shape {
  DType dtype = DType::kFloat32;
  int64_t batch = 1;
  int64_t q_len = 1;
  int64_t kv_len = 1;
  int64_t heads = 1;
  int64_t kv_heads = heads;
  int64_t head_dim = 64;
  int64_t value_dim = head_dim;
};

// Dense tensors, as they travel on the wire.
struct Case {
  std::string name;
  ProblemSpec spec;
  Bytes q, k, v, bias, mask;
  // Huge scores make the accuracy rule's bound huge too. Where they are built to tie exactly or to
  // lie far apart, this bounds the error of out as well.
  std::optional<double> max_out_error;
  Bytes key_ranges, block_mask, key_indices;

  // Aborts where `spec` is not valid.
  Problem problem() const;
  // Without out and lse.
  Buffers inputs() const;
  // The name, the shapes and every option that is set.
  std::string Describe() const;
};

struct Result {
  Bytes out;
  std::vector<float> lse;
};

// Where `options` has cu_seqlens, they give the batch and the lengths.
ProblemSpec MakeSpec(const Shape& shape, AttentionOptions options = {});

// Standard normal q, k, v and bias, and a mask that hides one key in four.
Bytes RandomTensor(const TensorSpec& spec, Random& random);
Case RandomCase(ProblemSpec spec, uint64_t seed = 1);
Case RandomCase(const Shape& shape, AttentionOptions options = {}, uint64_t seed = 1);

// Returns the case with the first columns of k in the place of v.
Case WithValueInKey(Case c);

// 0, then the running sums of `lengths`.
std::vector<int64_t> CuSeqlens(const std::vector<int64_t>& lengths);

// An element of a tensor. `token` counts through all sequences. A bias or a mask has its own
// last three axes in these fields.
struct Place {
  int64_t token, head, column;
};

// Replaces each element by edit(its place, its value).
void Edit(const TensorSpec& spec, Bytes& data, const std::function<float(Place, float)>& edit);
void Fill(const TensorSpec& spec, Bytes& data, float value);

std::vector<float> ToFloats(DType dtype, std::span<const std::byte> data);
Bytes FromFloats(DType dtype, std::span<const float> values);

// Why `result` breaks the accuracy rule or Case::max_out_error, with the case and the worst
// element. Empty where it does not.
std::string AccuracyFailure(const Case& c, const Result& result,
                            const AccuracyOptions& options = {});

// Where `a` and `b` first differ. They hold a row of `columns` elements for each token and head.
std::string TensorDifference(const char* name, DType dtype, std::span<const std::byte> a,
                             std::span<const std::byte> b, int64_t heads, int64_t columns);

// Where two results of `c` first differ in their bits, with the case. Empty where they do not.
std::string BitDifference(const Case& c, const Result& a, const Result& b);

}  // namespace attnd::test
