// Ordinary attention, one row of the score matrix at a time.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "attnd/kernels/problem.h"
#include "kernels/core/dimensions.h"

namespace attnd::reference {

class Rounder;

// One query under one head.
struct Row {
  int64_t sequence = 0;
  int64_t query = 0;  // Within its sequence.
  int64_t head = 0;
  int64_t index = 0;  // Its place in lse; times value_dim, its place in out.
};

struct RowResult {
  std::vector<double> out;
  double lse = 0;
  // The largest finite |s| of the keys that carry weight. The sink counts as a key.
  double max_score = 0;
  // A kernel may answer NaN or infinity: a score is past float32's range, or a hidden key holds a
  // value that is not finite.
  bool may_be_nan = false;
};

// What a row keeps for its gradients. The vectors have one value for each visible key.
template <typename T>
struct RowSoftmax {
  std::vector<T> weights;
  std::vector<T> tanh;  // Of each score over the cap; empty without a cap.
  T sink = 0;           // The sink's weight.
  // These are what dropout multiplies the weights by, and the products. Both are empty without it.
  std::vector<T> dropout_factors, after_dropout;

  const std::vector<T>& weights_of_v() const {
    return dropout_factors.empty() ? weights : after_dropout;
  }
};

// What the accuracy rule needs to know of a row, beside its RowResult.
struct RowSlack {
  double rounding_error = 0;  // E
  double magnitude = 0;       // A
};

// Returns the shape of a bias or a mask, with the leading axes that it leaves out.
std::array<int64_t, 4> ScoreShape(const TensorSpec& spec);

// Returns where a row of a bias or a mask starts in its dense tensor.
int64_t FirstOfScoreRow(const TensorSpec& spec, const Row& row);

// Of the whole score matrix, hidden keys included.
double MaterializedFlops(const Problem& problem, const Dimensions& dims);

// Keeps K and V of the last KV head that it saw. Not thread-safe.
class Materializer {
 public:
  Materializer(const Problem& problem, const Buffers& buffers, const Dimensions& dims);

  // The n-th row, in an order that keeps the rows of each KV head together.
  Row RowAt(int64_t n) const;

  // In float64. The result lasts until the next call.
  const RowResult& Compute(const Row& row);

  // For the row that was last computed.
  RowSlack ComputeSlack();
  double Fp8ScoreError() const;  // This is D; see AccuracyOptions::fp8_scores.
  RowSoftmax<float> ComputeRounded(Rounder& round, std::vector<float>& out);
  const RowSoftmax<double>& softmax() const { return softmax_; }
  const std::vector<int64_t>& visible_keys() const { return visible_; }
  const std::vector<float>& q() const { return q_; }

  // Compute() calls it too.
  void LoadKvHead(int64_t sequence, int64_t kv_head);
  // Reads a row of q, k or v under the KV head that is loaded. FP8 is scaled, and rounded to
  // dtype_.
  void ReadInput(const void* data, int64_t row, const std::vector<float>& scales,
                 std::span<float> to) const;
  const std::vector<float>& k() const { return k_; }
  const std::vector<float>& v() const { return v_; }

  int64_t FirstQuery(int64_t sequence) const;
  int64_t FirstKey(int64_t sequence) const;

 private:
  void LoadScoreRow(const TensorSpec& spec, const void* data, const Row& row,
                    std::vector<float>& values) const;
  void CountByPatterns(const Row& row, int64_t k_offset);
  void FindVisibleKeys(const Row& row);
  void FindDropoutFactors(const Row& row);
  template <typename T, typename Round>
  T Attend(Round&& round, RowSoftmax<T>& softmax, std::vector<T>& out);

  const ProblemSpec& spec_;
  const AttentionOptions& options_;
  const Buffers buffers_;
  const Dimensions dims_;
  const DType dtype_;  // Of out.

  // The KV head.
  int64_t sequence_ = -1;
  int64_t kv_head_ = -1;
  int64_t kv_len_ = 0;
  std::vector<float> k_, v_;
  std::vector<int64_t> unsafe_keys_;  // Their K or V holds a NaN or an infinity.

  // The row.
  std::vector<float> q_, bias_, mask_;
  std::vector<int32_t> counts_;   // One for each key.
  std::vector<int64_t> visible_;  // A key stands here as often as key_indices lists it.
  int64_t distance_to_first_key_ = 0;
  std::vector<double> dropout_factors_;  // One for each visible key, or none.
  double slope_ = 0;
  double sink_ = 0;
  RowSoftmax<double> softmax_;
  RowResult result_;
};

}  // namespace attnd::reference
