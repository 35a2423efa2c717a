#include "kernels/reference/differentiator.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/reference/materializer.h"
#include "kernels/reference/rows.h"

namespace attnd::reference {
namespace {

struct RowInputs {
  int64_t slot;  // query * group + the head's place in its group.
  const std::vector<int64_t>& keys;
  const std::vector<float>&q, &dout, &k, &v;
  float dlse;
  int64_t bias_row, bias_key_stride;  // These say where the row lies in the KV head's run of dbias.
};

std::vector<float> Absolute(std::vector<float> values) {
  for (float& value : values) value = std::abs(value);
  return values;
}

// Adds weights[i] * row to row keys[i] of `sums`.
template <typename T>
void AddOuterProduct(const std::vector<T>& weights, const std::vector<int64_t>& keys,
                     const std::vector<T>& row, std::vector<T>& sums) {
  for (size_t i = 0; i < keys.size(); ++i) {
    const T weight = weights[i];
    T* sum = &sums[keys[i] * row.size()];
#pragma omp simd
    for (size_t c = 0; c < row.size(); ++c) sum[c] += weight * row[c];
  }
}

// The chain rule in T, over the rows of one KV head.
template <typename T>
struct Chain {
  T scale;
  T sign;  // Of each subtraction: -1, or 1 for the formula on absolute values.
  PerGradient<std::vector<T>> sums;

  // Calls `round` wherever a framework would store a tensor.
  template <typename Round>
  void AddRow(const RowInputs& in, const RowSoftmax<T>& softmax, Round&& round) {
    const std::vector<T>& p = softmax.weights;
    const std::vector<T> q(in.q.begin(), in.q.end());
    const std::vector<T> dout(in.dout.begin(), in.dout.end());
    std::vector<T> ds(p.size());
    const auto step = [&](auto next) {
      for (size_t i = 0; i < ds.size(); ++i) ds[i] = next(i);
      round(ds);
    };
    step([&](size_t i) { return Dot(dout.data(), &in.v[in.keys[i] * dout.size()], dout.size()); });
    if (const std::vector<T>& factors = softmax.dropout_factors; !factors.empty()) {
      step([&](size_t i) { return ds[i] * factors[i]; });
    }
    const T delta = std::inner_product(p.begin(), p.end(), ds.begin(), T{0}) + sign * in.dlse;
    step([&](size_t i) { return p[i] * (ds[i] + sign * delta); });
    for (size_t i = 0; i < ds.size() && !sums.dbias.empty(); ++i) {
      sums.dbias[in.bias_row + in.keys[i] * in.bias_key_stride] += ds[i];
    }
    if (const std::vector<T>& t = softmax.tanh; !t.empty()) {
      step([&](size_t i) { return ds[i] * (1 + sign * t[i] * t[i]); });
    }
    step([&](size_t i) { return ds[i] * scale; });

    WeightedSum<T>(
        ds, in.keys, in.k.data(), [](float x) { return x; },
        std::span(sums.dq).subspan(in.slot * q.size(), q.size()));
    AddOuterProduct(ds, in.keys, q, sums.dk);
    AddOuterProduct(softmax.weights_of_v(), in.keys, dout, sums.dv);
    if (!sums.dsinks.empty())
      sums.dsinks[in.slot % sums.dsinks.size()] += sign * softmax.sink * delta;
  }

  // Adds each row of dv to the first columns of dk's, and leaves no dv.
  void MoveDvIntoDk(const Dimensions& dims) {
    for (int64_t i = 0; i < std::ssize(sums.dv); ++i)
      sums.dk[i / dims.value_dim * dims.head_dim + i % dims.value_dim] += sums.dv[i];
    sums.dv.clear();
  }
};

template <typename T>
PerGradient<std::vector<T>> Zeros(const PerGradient<int64_t>& sizes) {
  using Values = std::vector<T>;
  return {Values(sizes.dq), Values(sizes.dk), Values(sizes.dv), Values(sizes.dsinks),
          Values(sizes.dbias)};
}

}  // namespace

HeadGradients Differentiate(const BackwardProblem& problem, const BackwardBuffers& buffers,
                            const Dimensions& dims, int64_t head, bool with_slack) {
  const ProblemSpec& spec = problem.forward().spec();
  const int64_t sequence = head / dims.kv_heads;
  const int64_t kv_head = head % dims.kv_heads;
  const int64_t group = dims.heads / dims.kv_heads;
  const int64_t d = dims.head_dim;
  const int64_t dv = dims.value_dim;
  Materializer materializer(problem.forward(), buffers.forward, dims);
  materializer.LoadKvHead(sequence, kv_head);
  const std::vector<float>& k = materializer.k();
  const std::vector<float>& v = materializer.v();
  const int64_t first_query = materializer.FirstQuery(sequence);
  const int64_t slots = (materializer.FirstQuery(sequence + 1) - first_query) * group;
  const int64_t first_row = first_query * dims.heads + kv_head * group;
  const int64_t first_key = materializer.FirstKey(sequence) * dims.kv_heads + kv_head;

  // Without dbias, an empty tensor stands in for the bias.
  const TensorSpec bias =
      problem.bias_gradient() && spec.bias ? *spec.bias : TensorSpec{.shape = {0}};
  const auto [bias_batch, bias_heads, bias_rows, bias_keys] = ScoreShape(bias);
  const int64_t first_bias = FirstOfScoreRow(bias, {sequence, 0, kv_head * group});
  const int64_t bias_key_stride = bias_keys == 1 ? 0 : 1;

  const PerGradient<int64_t> sizes = {slots * d, std::ssize(k), std::ssize(v),
                                      spec.options.sinks.empty() ? 0 : group,
                                      std::min(bias_heads, group) * bias_rows * bias_keys};
  const double scale = spec.options.scale.value_or(1 / std::sqrt(d));
  Chain<double> exact = {scale, -1, Zeros<double>(sizes)};
  Chain<double> absolute = {std::abs(scale), 1, Zeros<double>(sizes)};
  Chain<float> rounded = {static_cast<float>(scale), -1, Zeros<float>(sizes)};
  const std::vector<float> absolute_k = Absolute(k);
  const std::vector<float> absolute_v = Absolute(v);
  const auto keep = [](std::vector<double>&) {};
  Rounder round(spec.q.dtype);

  HeadGradients result = {.may_be_nan = !AllFinite(k) || !AllFinite(v)};
  std::vector<float> dout(dv);
  std::vector<float> rounded_out;
  for (int64_t slot = 0; slot < slots; ++slot) {
    const Row row = {sequence, slot / group, kv_head * group + slot % group,
                     first_row + slot / group * dims.heads + slot % group};
    const RowResult& forward = materializer.Compute(row);
    const std::vector<int64_t>& keys = materializer.visible_keys();
    const std::vector<float>& q = materializer.q();
    Read(spec.q.dtype, buffers.dout, row.index * dv, dout);
    const float dlse = problem.bytes().dlse > 0 ? buffers.dlse[row.index] : 0;
    const int64_t bias_row = FirstOfScoreRow(bias, row) - first_bias;
    result.max_score = std::max(result.max_score, forward.max_score);
    result.may_be_nan |= forward.may_be_nan || std::isnan(forward.lse) || !AllFinite(q) ||
                         !AllFinite(dout) || !std::isfinite(dlse);

    const RowInputs inputs = {slot, keys, q, dout, k, v, dlse, bias_row, bias_key_stride};
    exact.AddRow(inputs, materializer.softmax(), keep);
    if (!with_slack) continue;
    absolute.AddRow({slot, keys, Absolute(q), Absolute(dout), absolute_k, absolute_v,
                     std::abs(dlse), bias_row, bias_key_stride},
                    materializer.softmax(), keep);
    rounded.AddRow(inputs, materializer.ComputeRounded(round, rounded_out), round);
  }
  for (std::vector<float>* sums : {&rounded.sums.dq, &rounded.sums.dk, &rounded.sums.dv})
    round(*sums);
  if (spec.options.value_dim != 0) {
    exact.MoveDvIntoDk(dims);
    absolute.MoveDvIntoDk(dims);
    rounded.MoveDvIntoDk(dims);
    round(rounded.sums.dk);
  }

  const auto share = [&](GradientShare place, std::vector<double>& values,
                         const std::vector<double>& magnitudes, const std::vector<float>& stored) {
    for (size_t i = 0; with_slack && i < values.size(); ++i) {
      if (!std::isfinite(magnitudes[i])) continue;
      place.magnitude = std::max(place.magnitude, magnitudes[i]);
      if (round.overflowed()) continue;
      place.rounding_error = std::max(place.rounding_error, std::abs(stored[i] - values[i]));
    }
    place.exact = std::move(values);
    return place;
  };
  result.shares = {share({first_row * d, dims.heads * d, group * d}, exact.sums.dq,
                         absolute.sums.dq, rounded.sums.dq),
                   share({first_key * d, dims.kv_heads * d, d}, exact.sums.dk, absolute.sums.dk,
                         rounded.sums.dk),
                   share({first_key * dv, dims.kv_heads * dv, dv}, exact.sums.dv, absolute.sums.dv,
                         rounded.sums.dv),
                   share({head * group, 0, group}, exact.sums.dsinks, absolute.sums.dsinks,
                         rounded.sums.dsinks)};
  result.bias = {first_bias,
                 std::move(exact.sums.dbias),
                 std::move(absolute.sums.dbias),
                 {rounded.sums.dbias.begin(), rounded.sums.dbias.end()}};
  return result;
}

}  // namespace attnd::reference
