#include "tests/support/case.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace attnd::test {
namespace {

std::vector<float> Zeros(const TensorSpec& spec) {
  return std::vector<float>(ByteSize(spec, "tensor").value() / SizeOf(spec.dtype));
}

template <typename T>
std::string ListText(const std::vector<T>& values) {
  constexpr size_t kMostShown = 12;
  const auto shown = std::span(values).first(std::min(values.size(), kMostShown));
  return absl::StrCat("[", absl::StrJoin(shown, ","), shown.size() < values.size() ? ",...]" : "]");
}

std::string TensorText(const TensorSpec& spec) { return Name(spec.dtype) + ListText(spec.shape); }

}  // namespace

Bytes RandomTensor(const TensorSpec& spec, Random& random) {
  std::vector<float> values = Zeros(spec);
  for (float& value : values) {
    value = spec.dtype == DType::kBool ? static_cast<float>(random.Chance(0.75)) : random.Normal();
  }
  return FromFloats(spec.dtype, values);
}

std::string TensorDifference(const char* name, DType dtype, std::span<const std::byte> a,
                             std::span<const std::byte> b, int64_t heads, int64_t columns) {
  if (a.size() != b.size()) return absl::StrCat(name, ": ", a.size(), " bytes against ", b.size());
  const auto place = std::ranges::mismatch(a, b).in1;
  if (place == a.end()) return "";
  const int size = SizeOf(dtype);
  const int64_t first = (place - a.begin()) / size;
  int64_t count = 0;
  for (size_t i = 0; i < a.size(); i += size) count += std::memcmp(&a[i], &b[i], size) != 0;
  return absl::StrFormat(
      "%s differs in %d of %d elements, first at token %d, head %d, column %d: %.9g against %.9g",
      name, count, a.size() / size, first / columns / heads, first / columns % heads,
      first % columns, ToFloats(dtype, a.subspan(first * size, size))[0],
      ToFloats(dtype, b.subspan(first * size, size))[0]);
}

Problem Case::problem() const {
  absl::StatusOr<Problem> problem = Problem::Create(spec);
  if (!problem.ok()) {
    std::cerr << Describe() << ": " << problem.status() << '\n';
    std::abort();
  }
  return *std::move(problem);
}

Buffers Case::inputs() const {
  return {.q = q.data(),
          .k = k.data(),
          .v = v.data(),
          .bias = bias.data(),
          .mask = mask.data(),
          .alibi_slopes = spec.options.alibi_slopes.data(),
          .sinks = spec.options.sinks.data(),
          .key_ranges = key_ranges.data(),
          .block_mask = block_mask.data(),
          .key_indices = key_indices.data()};
}

std::string Case::Describe() const {
  const AttentionOptions& options = spec.options;
  std::string text = absl::StrCat(name, name.empty() ? "" : ": ", "q=", TensorText(spec.q),
                                  " k=", ListText(spec.k.shape), " v=", ListText(spec.v.shape));
  const auto list = [&text](const char* label, const auto& values) {
    if (!values.empty()) absl::StrAppend(&text, " ", label, "=", ListText(values));
  };
  if (options.value_dim != 0) absl::StrAppend(&text, " value_dim=", options.value_dim);
  if (options.causal) text += " causal";
  if (options.scale) absl::StrAppend(&text, " scale=", *options.scale);
  if (options.window_left != kUnbounded || options.window_right != kUnbounded) {
    absl::StrAppend(&text, " window=(", options.window_left, ",", options.window_right, ")");
  }
  if (options.sink_tokens != 0) absl::StrAppend(&text, " sink_tokens=", options.sink_tokens);
  if (options.softcap != 0) absl::StrAppend(&text, " softcap=", options.softcap);
  if (options.dropout != 0) {
    absl::StrAppend(&text, " dropout=", options.dropout, " seed=", options.seed.value_or(0));
  }
  list("q_offset", options.q_offset);
  list("k_offset", options.k_offset);
  list("alibi_slopes", options.alibi_slopes);
  list("sinks", options.sinks);
  list("cu_seqlens_q", options.cu_seqlens_q);
  list("cu_seqlens_k", options.cu_seqlens_k);
  if (spec.bias) absl::StrAppend(&text, " bias=", TensorText(*spec.bias));
  if (spec.mask) absl::StrAppend(&text, " mask=", TensorText(*spec.mask));
  if (spec.key_ranges) text += " key_ranges";
  if (spec.block_mask) {
    absl::StrAppend(&text, " block_mask=", ListText(spec.block_mask->shape),
                    " block_size=", options.block_size, " block_offset=", options.block_offset);
  }
  if (spec.key_indices) absl::StrAppend(&text, " key_indices=", ListText(spec.key_indices->shape));
  return text;
}

ProblemSpec MakeSpec(const Shape& shape, AttentionOptions options) {
  const auto tensor = [&](const std::vector<int64_t>& cu_seqlens, int64_t length, int64_t heads,
                          int64_t dim) -> TensorSpec {
    if (cu_seqlens.empty()) return {shape.dtype, {shape.batch, length, heads, dim}};
    return {shape.dtype, {cu_seqlens.back(), heads, dim}};
  };
  return {.q = tensor(options.cu_seqlens_q, shape.q_len, shape.heads, shape.head_dim),
          .k = tensor(options.cu_seqlens_k, shape.kv_len, shape.kv_heads, shape.head_dim),
          .v = tensor(options.cu_seqlens_k, shape.kv_len, shape.kv_heads, shape.value_dim),
          .options = std::move(options)};
}

Case RandomCase(ProblemSpec spec, uint64_t seed) {
  Random random(seed);
  Case c = {.spec = std::move(spec)};
  c.q = RandomTensor(c.spec.q, random);
  c.k = RandomTensor(c.spec.k, random);
  c.v = RandomTensor(c.spec.v, random);
  if (c.spec.bias) c.bias = RandomTensor(*c.spec.bias, random);
  if (c.spec.mask) c.mask = RandomTensor(*c.spec.mask, random);
  return c;
}

Case RandomCase(const Shape& shape, AttentionOptions options, uint64_t seed) {
  return RandomCase(MakeSpec(shape, std::move(options)), seed);
}

Case WithValueInKey(Case c) {
  c.spec.options.value_dim = std::min(c.spec.v.shape.back(), c.spec.k.shape.back());
  c.spec.v = {};
  c.v.clear();
  return c;
}

std::vector<int64_t> CuSeqlens(const std::vector<int64_t>& lengths) {
  std::vector<int64_t> sums(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), sums.begin() + 1);
  return sums;
}

void Edit(const TensorSpec& spec, Bytes& data, const std::function<float(Place, float)>& edit) {
  const int64_t columns = spec.shape.empty() ? 1 : spec.shape.back();
  const int64_t heads = spec.shape.size() < 2 ? 1 : spec.shape.rbegin()[1];
  std::vector<float> values = ToFloats(spec.dtype, data);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = edit({i / columns / heads, i / columns % heads, i % columns}, values[i]);
  }
  data = FromFloats(spec.dtype, values);
}

void Fill(const TensorSpec& spec, Bytes& data, float value) {
  std::vector<float> values = Zeros(spec);
  std::ranges::fill(values, value);
  data = FromFloats(spec.dtype, values);
}

std::vector<float> ToFloats(DType dtype, std::span<const std::byte> data) {
  std::vector<float> values(data.size() / SizeOf(dtype));
  ToFloat(dtype, data.data(), values);
  return values;
}

Bytes FromFloats(DType dtype, std::span<const float> values) {
  Bytes data(values.size() * SizeOf(dtype));
  FromFloat(dtype, values, data.data());
  return data;
}

std::string AccuracyFailure(const Case& c, const Result& result, const AccuracyOptions& options) {
  const Problem problem = c.problem();
  const int64_t lse_bytes = std::ssize(result.lse) * SizeOf(DType::kFloat32);
  if (std::ssize(result.out) != problem.bytes().out || lse_bytes != problem.bytes().lse) {
    return absl::StrCat(c.Describe(), "\nout and lse have ", result.out.size(), " and ", lse_bytes,
                        " bytes, not ", problem.bytes().out, " and ", problem.bytes().lse);
  }
  Buffers buffers = c.inputs();
  buffers.out = const_cast<std::byte*>(result.out.data());  // CheckAccuracy only reads them.
  buffers.lse = const_cast<float*>(result.lse.data());
  const AccuracyReport report = CheckAccuracy(problem, buffers, options);
  if (!report.ok()) {
    return absl::StrFormat("%s\n%s (lse: error %.3g, bound %.3g)", c.Describe(), report.failure,
                           report.lse_error, report.lse_bound);
  }
  if (c.max_out_error && report.out_error > *c.max_out_error) {
    return absl::StrFormat("%s\nout is off by %.3g, and this case allows %.3g; out[0] is %.9g",
                           c.Describe(), report.out_error, *c.max_out_error,
                           ToFloats(c.problem().out_spec().dtype, result.out)[0]);
  }
  return "";
}

std::string BitDifference(const Case& c, const Result& a, const Result& b) {
  const int64_t heads = c.spec.q.shape.rbegin()[1];
  std::string difference = TensorDifference("out", c.problem().out_spec().dtype, a.out, b.out,
                                            heads, c.problem().out_spec().shape.back());
  if (difference.empty()) {
    difference = TensorDifference("lse", DType::kFloat32, std::as_bytes(std::span(a.lse)),
                                  std::as_bytes(std::span(b.lse)), heads, 1);
  }
  return difference.empty() ? "" : absl::StrCat(c.Describe(), "\n", difference);
}

}  // namespace attnd::test
