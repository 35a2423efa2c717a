#include "kernels/reference/materializer.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/reference/rows.h"

namespace attnd::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

int64_t ForSequence(const std::vector<int64_t>& values, int64_t sequence, int64_t otherwise) {
  return values.empty() ? otherwise : values[values.size() == 1 ? 0 : sequence];
}

// Turns scores into probabilities, and returns lse.
template <typename T>
T Softmax(std::vector<T>& scores, T sink, T& sink_probability) {
  sink_probability = std::isfinite(sink) ? 1 : 0;
  T largest = sink;
  for (const T score : scores) largest = std::max(largest, score);
  if (scores.empty()) return sink;
  T sum = std::exp(sink - largest);
  for (T& score : scores) sum += score = std::exp(score - largest);
  for (T& score : scores) score /= sum;
  sink_probability = std::exp(sink - largest) / sum;
  return largest + std::log(sum);
}

// Returns the largest finite magnitude among the scores and the sink that carry weight. An error in
// any other score, such as one that a bias of -1e9 hides, can't reach the result.
double LargestWeightyScore(const std::vector<double>& scores, double sink) {
  constexpr double kReach = 104;  // exp(-104) is 0 in float32.
  double top = sink;
  for (const double score : scores) top = std::isfinite(score) ? std::max(top, score) : top;
  const auto magnitude = [&](double score) {
    return std::isfinite(score) && score >= top - kReach ? std::abs(score) : 0;
  };
  double largest = magnitude(sink);
  for (const double score : scores) largest = std::max(largest, magnitude(score));
  return largest;
}

}  // namespace

std::array<int64_t, 4> ScoreShape(const TensorSpec& spec) {
  std::array<int64_t, 4> shape = {1, 1, 1, 1};
  std::ranges::copy_backward(spec.shape, shape.end());
  return shape;
}

int64_t FirstOfScoreRow(const TensorSpec& spec, const Row& row) {
  const std::array<int64_t, 4> shape = ScoreShape(spec);
  const std::array<int64_t, 4> place = {row.sequence, row.head, row.query, 0};
  int64_t first = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    first = first * shape[axis] + (shape[axis] == 1 ? 0 : place[axis]);
  }
  return first;
}

double MaterializedFlops(const Problem& problem, const Dimensions& dims) {
  const std::vector<int64_t>& queries = problem.spec().options.cu_seqlens_q;
  const std::vector<int64_t>& keys = problem.spec().options.cu_seqlens_k;
  const auto product = [](int64_t a, int64_t b) {
    return static_cast<double>(a) * static_cast<double>(b);
  };
  double pairs = problem.ragged() ? 0 : product(dims.batch * dims.q_len, dims.kv_len);
  for (size_t b = 1; b < queries.size(); ++b) {
    pairs += product(queries[b] - queries[b - 1], keys[b] - keys[b - 1]);
  }
  return 2 * pairs * product(dims.heads, dims.head_dim + dims.value_dim);
}

Materializer::Materializer(const Problem& problem, const Buffers& buffers, const Dimensions& dims)
    : spec_(problem.spec()),
      options_(spec_.options),
      buffers_(buffers),
      dims_(dims),
      dtype_(problem.out_spec().dtype) {}

int64_t Materializer::FirstQuery(int64_t sequence) const {
  return options_.cu_seqlens_q.empty() ? sequence * dims_.q_len : options_.cu_seqlens_q[sequence];
}

int64_t Materializer::FirstKey(int64_t sequence) const {
  return options_.cu_seqlens_k.empty() ? sequence * dims_.kv_len : options_.cu_seqlens_k[sequence];
}

Row Materializer::RowAt(int64_t n) const {
  const std::vector<int64_t>& starts = options_.cu_seqlens_q;
  const int64_t token = n / dims_.heads;
  const int64_t sequence = starts.empty()
                               ? token / dims_.q_len
                               : std::ranges::upper_bound(starts, token) - starts.begin() - 1;
  const int64_t first = FirstQuery(sequence);
  const int64_t q_len = FirstQuery(sequence + 1) - first;
  const int64_t query = (n - first * dims_.heads) % q_len;
  const int64_t head = (n - first * dims_.heads) / q_len;
  return {sequence, query, head, (first + query) * dims_.heads + head};
}

void Materializer::ReadInput(const void* data, int64_t row, const std::vector<float>& scales,
                             std::span<float> to) const {
  Read(spec_.q.dtype, data, row * std::ssize(to), to);
  if (scales.empty()) return;
  const float scale = scales[(sequence_ * dims_.kv_heads + kv_head_) % scales.size()];
  for (float& value : to) value *= scale;
  std::array<uint16_t, kMaxHeadDim> rounded;
  FromFloat(dtype_, to, rounded.data());
  ToFloat(dtype_, rounded.data(), to);
}

void Materializer::LoadKvHead(int64_t sequence, int64_t kv_head) {
  if (sequence == sequence_ && kv_head == kv_head_) return;
  sequence_ = sequence;
  kv_head_ = kv_head;
  kv_len_ = FirstKey(sequence + 1) - FirstKey(sequence);
  k_.resize(kv_len_ * dims_.head_dim);
  v_.resize(kv_len_ * dims_.value_dim);
  unsafe_keys_.clear();
  for (int64_t key = 0; key < kv_len_; ++key) {
    const int64_t index = (FirstKey(sequence) + key) * dims_.kv_heads + kv_head;
    const auto k = std::span(k_).subspan(key * dims_.head_dim, dims_.head_dim);
    const auto v = std::span(v_).subspan(key * dims_.value_dim, dims_.value_dim);
    ReadInput(buffers_.k, index, options_.k_scale, k);
    if (options_.value_dim != 0) {
      std::ranges::copy(k.first(v.size()), v.begin());
    } else {
      ReadInput(buffers_.v, index, options_.v_scale, v);
    }
    if (!AllFinite(k) || !AllFinite(v)) unsafe_keys_.push_back(key);
  }
}

// One value of bias or mask for each key.
void Materializer::LoadScoreRow(const TensorSpec& spec, const void* data, const Row& row,
                                std::vector<float>& values) const {
  values.resize(std::min(ScoreShape(spec).back(), kv_len_));
  Read(spec.dtype, data, FirstOfScoreRow(spec, row), values);
  values.resize(kv_len_, values.empty() ? 0 : values.front());
}

// Finds how often the sparse patterns let each key count. An index out of range names no key.
void Materializer::CountByPatterns(const Row& row, int64_t k_offset) {
  const auto integer = [](const void* data, int64_t n) {
    int32_t value = 0;
    std::memcpy(&value, static_cast<const std::byte*>(data) + n * sizeof(value), sizeof(value));
    return int64_t{value};
  };
  const int64_t token = FirstQuery(row.sequence) + row.query;
  counts_.assign(kv_len_, spec_.key_indices ? 0 : 1);
  if (spec_.key_indices) {
    const int64_t lists = spec_.key_indices->shape.end()[-2], n = spec_.key_indices->shape.back();
    for (int64_t i = 0; i < n; ++i) {
      const int64_t j = integer(buffers_.key_indices, (token * lists + kv_head_ % lists) * n + i);
      if (j != -1 && k_offset <= j && j < k_offset + kv_len_) ++counts_[j - k_offset];
    }
  }
  if (spec_.key_ranges) {
    const int64_t first = integer(buffers_.key_ranges, 2 * token);
    const int64_t end = integer(buffers_.key_ranges, 2 * token + 1);
    for (int64_t key = 0; key < kv_len_; ++key) {
      if (k_offset + key < first || k_offset + key >= end) counts_[key] = 0;
    }
  }
  if (spec_.block_mask) {
    const int64_t size = options_.block_size, columns = ScoreShape(*spec_.block_mask).back();
    const uint8_t* const blocks =
        static_cast<const uint8_t*>(buffers_.block_mask) +
        FirstOfScoreRow(*spec_.block_mask, {row.sequence, row.query / size, row.head});
    for (int64_t key = 0; key < kv_len_; ++key) {
      if (blocks[columns == 1 ? 0 : (key + options_.block_offset) / size] == 0) counts_[key] = 0;
    }
  }
}

void Materializer::FindVisibleKeys(const Row& row) {
  const int64_t q_len = FirstQuery(row.sequence + 1) - FirstQuery(row.sequence);
  const int64_t k_offset = ForSequence(options_.k_offset, row.sequence, 0);
  const int64_t p =
      row.query + ForSequence(options_.q_offset, row.sequence, k_offset + kv_len_ - q_len);
  distance_to_first_key_ = p - k_offset;
  if (spec_.bias) LoadScoreRow(*spec_.bias, buffers_.bias, row, bias_);
  if (spec_.mask) LoadScoreRow(*spec_.mask, buffers_.mask, row, mask_);

  CountByPatterns(row, k_offset);

  visible_.clear();
  for (int64_t key = 0; key < kv_len_; ++key) {
    const int64_t j = k_offset + key;
    const bool sink_token = options_.sink_tokens > 0 && j < options_.sink_tokens;
    const bool hidden =
        (options_.causal && j > p) ||
        (options_.window_right != kUnbounded && j - p > options_.window_right) ||
        (options_.window_left != kUnbounded && p - j > options_.window_left && !sink_token) ||
        (spec_.mask && mask_[key] == 0) || (spec_.bias && bias_[key] == -kInfinity);
    if (!hidden && counts_[key] > 0) {
      visible_.insert(visible_.end(), counts_[key], key);
    } else if (std::ranges::binary_search(unsafe_keys_, key) ||
               (spec_.bias && !(bias_[key] < kInfinity))) {
      result_.may_be_nan = true;
    }
  }
  // A NaN in q meets the hidden keys too.
  if (visible_.empty() && !AllFinite(q_)) result_.may_be_nan = true;
}

void Materializer::FindDropoutFactors(const Row& row) {
  dropout_factors_.clear();
  if (options_.dropout == 0) return;
  const Dropout dropout = Dropout::Of(options_.dropout, options_.seed.value_or(0),
                                      options_.first_sequence, options_.first_head);
  const HeadCodes codes = dropout.CodesOf(row.sequence, row.head);
  const int64_t k_offset = ForSequence(options_.k_offset, row.sequence, 0);
  const uint32_t row_code = codes.rows[static_cast<int32_t>(k_offset + distance_to_first_key_)];
  for (const int64_t key : visible_) {
    const bool kept = dropout.Keeps(row_code, codes.keys[static_cast<int32_t>(k_offset + key)]);
    dropout_factors_.push_back(kept ? 1 / (1 - options_.dropout) : 0);
  }
}

// Computes in T, and calls `round` wherever a framework would store a tensor. Returns lse.
template <typename T, typename Round>
T Materializer::Attend(Round&& round, RowSoftmax<T>& softmax, std::vector<T>& out) {
  std::vector<T>& weights = softmax.weights;
  weights.resize(visible_.size());
  const auto step = [&](auto next_score) {
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = next_score(weights[i], visible_[i]);
    round(weights);
  };
  const std::vector<T> q(q_.begin(), q_.end());
  const int64_t d = dims_.head_dim;
  const auto scale = static_cast<T>(options_.scale.value_or(1 / std::sqrt(d)));
  const auto cap = static_cast<T>(options_.softcap);
  step([&](T, int64_t key) { return Dot(q.data(), &k_[key * d], d); });
  step([&](T s, int64_t) { return scale * s; });
  if (cap != 0) {
    softmax.tanh.clear();
    step([&](T s, int64_t) { return cap * softmax.tanh.emplace_back(std::tanh(s / cap)); });
  }
  if (slope_ != 0) {
    step([&](T s, int64_t key) {
      return s - static_cast<T>(slope_) * static_cast<T>(std::abs(distance_to_first_key_ - key));
    });
  }
  if (spec_.bias) step([&](T s, int64_t key) { return s + bias_[key]; });

  if constexpr (std::is_same_v<T, double>) {
    result_.max_score = LargestWeightyScore(weights, sink_);
    for (const double score : weights) {
      if (std::abs(score) > FLT_MAX) result_.may_be_nan = true;
    }
  }
  const T lse = Softmax(weights, static_cast<T>(sink_), softmax.sink);
  round(weights);
  softmax.dropout_factors.assign(dropout_factors_.begin(), dropout_factors_.end());
  softmax.after_dropout = softmax.dropout_factors;
  for (size_t i = 0; i < dropout_factors_.size(); ++i) softmax.after_dropout[i] *= weights[i];
  round(softmax.after_dropout);
  out.resize(dims_.value_dim);
  WeightedSum<T>(
      softmax.weights_of_v(), visible_, v_.data(), [](float x) { return x; }, out);
  round(out);
  return lse;
}

const RowResult& Materializer::Compute(const Row& row) {
  LoadKvHead(row.sequence, row.head / (dims_.heads / dims_.kv_heads));
  q_.resize(dims_.head_dim);
  ReadInput(buffers_.q, row.index, options_.q_scale, q_);
  const std::vector<float>& slopes = options_.alibi_slopes;
  slope_ = slopes.empty() ? 0 : slopes[(row.sequence * dims_.heads + row.head) % slopes.size()];
  sink_ = options_.sinks.empty() ? -kInfinity : options_.sinks[row.head];

  result_.may_be_nan = false;
  FindVisibleKeys(row);
  FindDropoutFactors(row);
  result_.lse = Attend<double>([](std::vector<double>&) {}, softmax_, result_.out);
  return result_;
}

RowSoftmax<float> Materializer::ComputeRounded(Rounder& round, std::vector<float>& out) {
  RowSoftmax<float> softmax;
  Attend<float>(round, softmax, out);
  return softmax;
}

RowSlack Materializer::ComputeSlack() {
  Rounder round(dtype_);
  std::vector<float> rounded;
  ComputeRounded(round, rounded);

  std::vector<float> magnitudes(dims_.value_dim);
  const std::vector<float> weights(softmax_.weights_of_v().begin(), softmax_.weights_of_v().end());
  WeightedSum<float>(
      weights, visible_, v_.data(), [](float x) { return std::abs(x); }, magnitudes);

  RowSlack slack;
  for (int64_t c = 0; c < dims_.value_dim; ++c) {
    if (!std::isfinite(result_.out[c])) continue;
    slack.magnitude = std::max<double>(slack.magnitude, std::min(magnitudes[c], FLT_MAX));
    if (round.overflowed()) continue;
    slack.rounding_error = std::max(slack.rounding_error, std::abs(rounded[c] - result_.out[c]));
  }
  return slack;
}

double Materializer::Fp8ScoreError() const {
  const int64_t d = dims_.head_dim;
  double largest = 0;
  for (const int64_t key : visible_) {
    double sum = 0;
    for (int64_t i = 0; i < d; ++i) sum += std::abs(double{q_[i]} * k_[key * d + i]);
    if (std::isfinite(sum)) largest = std::max(largest, sum);
  }
  const double scale = std::abs(options_.scale.value_or(1 / std::sqrt(d)));
  return 0x1p-13 * static_cast<double>(d + 64) * scale * largest;
}

}  // namespace attnd::reference
