// Validation: from a ProblemSpec that anyone may have written to a Problem.
#include "attnd/kernels/problem.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/core/dimensions.h"

namespace attnd {
namespace {

absl::Status Invalid(std::string_view field, const absl::AlphaNum& got,
                     const absl::AlphaNum& expected) {
  return absl::InvalidArgumentError(
      absl::StrCat(std::string(field), ": got ", got, ", expected ", expected));
}

absl::Status CheckTensors(const ProblemSpec& spec, bool ragged) {
  const TensorSpec &q = spec.q, &k = spec.k, &v = spec.v;
  const AttentionOptions& options = spec.options;
  if (!IsComputed(q.dtype) && q.dtype != DType::kFloat8E4M3)
    return Invalid("q.dtype", Name(q.dtype), "float32, float16, bfloat16 or float8_e4m3fn");
  if (k.dtype != q.dtype)
    return Invalid("k.dtype", Name(k.dtype), absl::StrCat("q's ", Name(q.dtype)));
  const bool has_v = options.value_dim == 0;
  if (!has_v && !v.shape.empty()) return Invalid("v", "a tensor", "none with value_dim");
  if (has_v && v.dtype != q.dtype)
    return Invalid("v.dtype", Name(v.dtype), absl::StrCat("q's ", Name(q.dtype)));

  const auto check_rank = [&](const char* field, const TensorSpec& tensor, const char* axes) {
    if (tensor.shape.size() == (ragged ? 3 : 4)) return absl::OkStatus();
    return Invalid(field, ShapeText(tensor.shape),
                   ragged ? absl::StrCat("[", axes, "] in a ragged request")
                          : absl::StrCat("[batch, ", axes, "]"));
  };
  ATTND_RETURN_IF_ERROR(check_rank("q.shape", q, "q_len, heads, d"));
  ATTND_RETURN_IF_ERROR(check_rank("k.shape", k, "kv_len, kv_heads, d"));
  if (has_v) ATTND_RETURN_IF_ERROR(check_rank("v.shape", v, "kv_len, kv_heads, dv"));

  if (k.shape.back() != q.shape.back() || (!ragged && k.shape[0] != q.shape[0])) {
    return Invalid(
        "k.shape", ShapeText(k.shape),
        absl::StrCat(ragged ? "the" : "the batch and", " head dim of q ", ShapeText(q.shape)));
  }
  if (!has_v) return CheckRange("value_dim", options.value_dim, 1, k.shape.back());
  if (!std::equal(k.shape.begin(), k.shape.end() - 1, v.shape.begin())) {
    return Invalid("v.shape", ShapeText(v.shape),
                   absl::StrCat("all but the last axis of k ", ShapeText(k.shape)));
  }
  return absl::OkStatus();
}

absl::Status CheckCuSeqlens(const char* field, const std::vector<int64_t>& ends, size_t entries,
                            int64_t rows) {
  if (ends.size() != entries) {
    return Invalid(field, absl::StrCat(ends.size(), " entries"),
                   absl::StrCat(entries, ", as many as the other cu_seqlens list"));
  }
  if (ends.front() != 0) return Invalid(absl::StrCat(field, "[0]"), ends.front(), 0);
  if (const auto fall = std::is_sorted_until(ends.begin(), ends.end()); fall != ends.end()) {
    return Invalid(absl::StrCat(field, "[", fall - ends.begin(), "]"), *fall,
                   absl::StrCat("at least the entry before it, ", fall[-1]));
  }
  if (ends.back() != rows) {
    return Invalid(absl::StrCat(field, "[", entries - 1, "]"), ends.back(),
                   absl::StrCat("the tensor's number of rows, ", rows));
  }
  return absl::OkStatus();
}

absl::Status CheckDimensions(const Dimensions& dims) {
  ATTND_RETURN_IF_ERROR(CheckRange("batch (q.shape)", dims.batch, 0, kMaxBatch));
  ATTND_RETURN_IF_ERROR(CheckRange("q_len (q.shape)", dims.q_len, 0, kMaxSequenceLength));
  ATTND_RETURN_IF_ERROR(CheckRange("kv_len (k.shape)", dims.kv_len, 0, kMaxSequenceLength));
  ATTND_RETURN_IF_ERROR(CheckRange("heads (q.shape)", dims.heads, 1, kMaxHeads));
  ATTND_RETURN_IF_ERROR(CheckRange("kv_heads (k.shape)", dims.kv_heads, 1, kMaxHeads));
  ATTND_RETURN_IF_ERROR(CheckRange("head dim (q.shape)", dims.head_dim, 1, kMaxHeadDim));
  ATTND_RETURN_IF_ERROR(CheckRange("head dim (v.shape)", dims.value_dim, 1, kMaxHeadDim));
  if (dims.heads % dims.kv_heads != 0) {
    return Invalid("kv_heads (k.shape)", dims.kv_heads,
                   absl::StrCat("a divisor of q's ", dims.heads,
                                " heads; the axes are [batch, length, heads, dim]"));
  }
  return absl::OkStatus();
}

absl::Status CheckOffsets(const char* field, const std::vector<int64_t>& offsets, int64_t batch) {
  if (offsets.size() > 1 && std::ssize(offsets) != batch) {
    return Invalid(field, absl::StrCat(offsets.size(), " values"),
                   absl::StrCat("one, or one for each of the ", batch, " sequences"));
  }
  for (const int64_t offset : offsets) {
    ATTND_RETURN_IF_ERROR(CheckRange(field, offset, -kMaxOffset, kMaxOffset));
  }
  return absl::OkStatus();
}

absl::Status CheckPositions(const AttentionOptions& options, int64_t batch) {
  ATTND_RETURN_IF_ERROR(CheckOffsets("q_offset", options.q_offset, batch));
  ATTND_RETURN_IF_ERROR(CheckOffsets("k_offset", options.k_offset, batch));
  constexpr const char* kWindowSide = "0 or more, or -1 for unbounded";
  if (options.window_left < kUnbounded)
    return Invalid("window.left", options.window_left, kWindowSide);
  if (options.window_right < kUnbounded)
    return Invalid("window.right", options.window_right, kWindowSide);
  if (options.sink_tokens < 0) return Invalid("sink_tokens", options.sink_tokens, "0 or more");
  return absl::OkStatus();
}

absl::Status CheckScoring(const AttentionOptions& options, const Dimensions& dims) {
  if (options.scale && !(std::abs(*options.scale) <= FLT_MAX)) {
    return Invalid("scale", *options.scale, "a value that is finite in float32");
  }
  if (options.softcap != 0 && !(FLT_MIN <= options.softcap && options.softcap <= FLT_MAX)) {
    return Invalid("softcap", options.softcap, "a positive float32, or 0 for no cap");
  }
  const int64_t slopes = std::ssize(options.alibi_slopes);
  if (slopes != 0 && slopes != dims.heads && slopes != dims.batch * dims.heads) {
    return Invalid("alibi_slopes", absl::StrCat(slopes, " values"),
                   absl::StrCat("one for each of the ", dims.heads, " heads, or [batch, heads]"));
  }
  for (const float slope : options.alibi_slopes) {
    if (!std::isfinite(slope)) return Invalid("alibi_slopes", slope, "finite values");
  }
  if (!options.sinks.empty() && std::ssize(options.sinks) != dims.heads) {
    return Invalid("sinks", absl::StrCat(options.sinks.size(), " values"),
                   absl::StrCat("one for each of the ", dims.heads, " heads"));
  }
  for (const float sink : options.sinks) {
    if (!(sink <= FLT_MAX)) return Invalid("sinks", sink, "finite values or -inf");
  }
  return absl::OkStatus();
}

absl::Status CheckDropout(const AttentionOptions& options, const Dimensions& dims) {
  if (!(0 <= options.dropout && options.dropout <= 1)) {
    return Invalid("dropout", options.dropout, "a probability from 0 to 1");
  }
  if (options.dropout > 0 && !options.seed) {
    return Invalid("seed", "nothing", "one with dropout, and the same one in both passes");
  }
  ATTND_RETURN_IF_ERROR(
      CheckRange("first_sequence", options.first_sequence, 0, kMaxBatch - dims.batch));
  return CheckRange("first_head", options.first_head, 0, kMaxHeads - dims.heads);
}

// Checks the scales of q, k and v, and returns them as Problem::scales() does.
absl::StatusOr<std::vector<float>> ExpandScales(const ProblemSpec& spec, const Dimensions& dims) {
  const AttentionOptions& options = spec.options;
  const bool fp8 = spec.q.dtype == DType::kFloat8E4M3;
  if (options.value_dim != 0 && !options.v_scale.empty())
    return Invalid("v_scale", "some", "none with value_dim, since k_scale applies");
  const std::pair<const char*, std::span<const float>> lists[] = {
      {"q_scale", options.q_scale},
      {"k_scale", options.k_scale},
      {"v_scale", options.value_dim != 0 ? options.k_scale : options.v_scale}};
  size_t each = dims.kv_heads;
  for (const auto& [name, list] : lists) {
    if (list.empty()) continue;
    if (!fp8) return Invalid(name, "some", "none unless q, k and v are float8_e4m3fn");
    if (const int64_t size = std::ssize(list);
        size != 1 && size != dims.kv_heads && size != dims.batch * dims.kv_heads) {
      return Invalid(name, absl::StrCat(size, " values"),
                     absl::StrCat("one, one for each of the ", dims.kv_heads,
                                  " KV heads, or [batch, kv_heads]"));
    }
    for (const float scale : list) {
      if (!std::isfinite(scale)) return Invalid(name, scale, "finite values");
    }
    each = std::max(each, list.size());
  }
  std::vector<float> all;
  if (!fp8) return all;
  for (size_t first = 0; first < each; first += dims.kv_heads) {
    for (const auto& [name, list] : lists) {
      for (size_t i = first; i < first + dims.kv_heads; ++i)
        all.push_back(list.empty() ? 1 : list[i % list.size()]);
    }
  }
  return all;
}

// `last_axes` names the last two axes of `full`.
absl::Status CheckBroadcast(const char* name, const TensorSpec& tensor,
                            const std::string& last_axes, const std::array<int64_t, 4>& full) {
  const auto broadcasts = [](int64_t axis, int64_t whole) { return axis == whole || axis == 1; };
  if (tensor.shape.size() <= full.size() &&
      std::equal(tensor.shape.rbegin(), tensor.shape.rend(), full.rbegin(), broadcasts)) {
    return absl::OkStatus();
  }
  return Invalid(absl::StrCat(name, ".shape"), ShapeText(tensor.shape),
                 absl::StrCat("a shape that broadcasts to [batch, heads, ", last_axes,
                              "] = ", ShapeText(full)));
}

// Checks bias or mask, and returns its size.
absl::StatusOr<int64_t> ScoreTensorBytes(const char* name, const std::optional<TensorSpec>& tensor,
                                         bool boolean, const Dimensions& dims) {
  if (!tensor) return 0;
  if ((tensor->dtype == DType::kBool) != boolean) {
    return Invalid(absl::StrCat(name, ".dtype"), Name(tensor->dtype),
                   boolean ? "bool, true where a key is visible. Convert a mask of 0s and 1s to "
                             "bool; pass an additive mask as bias"
                           : "a floating-point dtype; pass a boolean tensor as mask");
  }
  if (!boolean && !IsComputed(tensor->dtype))
    return Invalid("bias.dtype", Name(tensor->dtype), "float32, float16 or bfloat16");
  ATTND_RETURN_IF_ERROR(CheckBroadcast(name, *tensor, "q_len, kv_len", dims.scores()));
  return ByteSize(*tensor, name);
}

// Checks that key_ranges or key_indices is int32 and has a row for each query. That row's shape is
// described by `row_text`, and has `row_axes` axes, which row_fits(first of them) checks.
template <typename RowFits>
absl::StatusOr<int64_t> QueryTensorBytes(const char* name, const TensorSpec& tensor,
                                         const TensorSpec& q, size_t row_axes,
                                         const std::string& row_text, RowFits row_fits) {
  if (tensor.dtype != DType::kInt32)
    return Invalid(absl::StrCat(name, ".dtype"), Name(tensor.dtype), "int32");
  const std::span queries(q.shape.begin(), q.shape.end() - 2);
  if (tensor.shape.size() != queries.size() + row_axes ||
      !std::ranges::equal(queries, std::span(tensor.shape).first(queries.size())) ||
      !row_fits(&tensor.shape[queries.size()])) {
    return Invalid(absl::StrCat(name, ".shape"), ShapeText(tensor.shape),
                   absl::StrCat("[", absl::StrJoin(queries, ", "), ", ", row_text,
                                "], with a row for each query of q ", ShapeText(q.shape)));
  }
  return ByteSize(tensor, name);
}

absl::StatusOr<int64_t> BlockMaskBytes(const ProblemSpec& spec, const Dimensions& dims) {
  const int64_t size = spec.options.block_size, offset = spec.options.block_offset;
  ATTND_RETURN_IF_ERROR(CheckRange("block_size", size, 1, kMaxSequenceLength));
  ATTND_RETURN_IF_ERROR(CheckRange("block_offset", offset, 0, size - 1));
  if (!spec.block_mask) return 0;
  if (spec.block_mask->dtype != DType::kBool) {
    return Invalid("block_mask.dtype", Name(spec.block_mask->dtype),
                   "bool, true where a block is visible");
  }
  ATTND_RETURN_IF_ERROR(CheckBroadcast(
      "block_mask", *spec.block_mask,
      absl::StrCat("ceil(q_len / ", size, "), ceil(kv_len / ", size, ")"),
      {dims.batch, dims.heads, CeilDiv(dims.q_len, size), CeilDiv(dims.kv_len + offset, size)}));
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(*spec.block_mask, "block_mask"));
  ATTND_RETURN_IF_ERROR(CheckRange("the elements of block_mask", bytes, 0, kMaxBlockMaskBytes));
  return bytes;
}

// Checks the sparse patterns, and fills in their sizes.
absl::Status CheckPatterns(const ProblemSpec& spec, const Dimensions& dims, TensorBytes& bytes) {
  ATTND_ASSIGN_OR_RETURN(bytes.block_mask, BlockMaskBytes(spec, dims));
  if (spec.key_ranges) {
    const auto is_pair = [](const int64_t* row) { return row[0] == 2; };
    ATTND_ASSIGN_OR_RETURN(bytes.key_ranges, QueryTensorBytes("key_ranges", *spec.key_ranges,
                                                              spec.q, 1, "2", is_pair));
  }
  if (!spec.key_indices) return absl::OkStatus();
  const auto has_lists = [&](const int64_t* row) { return row[0] == 1 || row[0] == dims.kv_heads; };
  ATTND_ASSIGN_OR_RETURN(bytes.key_indices,
                         QueryTensorBytes("key_indices", *spec.key_indices, spec.q, 2,
                                          absl::StrCat(dims.kv_heads, " or 1, n"), has_lists));
  ATTND_RETURN_IF_ERROR(
      CheckRange("n (key_indices.shape)", spec.key_indices->shape.back(), 1, kMaxKeyIndices));
  if (spec.options.dropout != 0) {
    return Invalid("dropout", spec.options.dropout, "0, since key_indices has no backward pass");
  }
  if (bytes.key_indices > 0) bytes.refused_indices = dims.batch * SizeOf(DType::kInt32);
  return absl::OkStatus();
}

}  // namespace

std::string ShapeText(std::span<const int64_t> shape) {
  constexpr size_t kMostShown = 8;  // A status message travels in a header of limited size.
  if (shape.size() > kMostShown) return absl::StrCat("a shape of rank ", shape.size());
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

absl::Status CheckRange(std::string_view field, int64_t value, int64_t least, int64_t most) {
  if (least <= value && value <= most) return absl::OkStatus();
  return Invalid(field, value, absl::StrCat(least, " to ", most));
}

absl::Status IndexOutOfRange(int64_t index, int64_t first_key, int64_t kv_len) {
  return Invalid("key_indices", index,
                 kv_len == 0 ? "only -1 in a sequence without keys"
                             : absl::StrCat("a key's position, from ", first_key, " to ",
                                            first_key + kv_len - 1, ", or -1 for none"));
}

absl::StatusOr<int64_t> ByteSize(const TensorSpec& spec, std::string_view name) {
  const auto invalid = [&](const absl::AlphaNum& expected) {
    return Invalid(std::string(name) + ".shape", ShapeText(spec.shape), expected);
  };
  // Empty axes are left out of the product, so that an empty tensor's strides can't overflow
  // either.
  int64_t bytes = SizeOf(spec.dtype);
  bool empty = false;
  for (const int64_t axis : spec.shape) {
    if (axis < 0) return invalid("no negative axis");
    empty |= axis == 0;
    if (axis > 0 && (__builtin_mul_overflow(bytes, axis, &bytes) || bytes > kMaxTensorBytes)) {
      return invalid(absl::StrCat("at most ", kMaxTensorBytes, " bytes"));
    }
  }
  return empty ? 0 : bytes;
}

absl::StatusOr<Problem> Problem::Create(ProblemSpec unchecked) {
  Problem problem(std::move(unchecked));
  const ProblemSpec& spec = problem.spec_;
  const AttentionOptions& options = spec.options;
  TensorBytes& bytes = problem.bytes_;

  const size_t entries = std::max(options.cu_seqlens_q.size(), options.cu_seqlens_k.size());
  ATTND_RETURN_IF_ERROR(CheckTensors(spec, /*ragged=*/entries > 0));
  ATTND_ASSIGN_OR_RETURN(bytes.q, ByteSize(spec.q, "q"));
  ATTND_ASSIGN_OR_RETURN(bytes.k, ByteSize(spec.k, "k"));
  if (options.value_dim == 0) {
    ATTND_ASSIGN_OR_RETURN(bytes.v, ByteSize(spec.v, "v"));
  }
  if (entries > 0) {
    ATTND_RETURN_IF_ERROR(
        CheckCuSeqlens("cu_seqlens_q", options.cu_seqlens_q, entries, spec.q.shape[0]));
    ATTND_RETURN_IF_ERROR(
        CheckCuSeqlens("cu_seqlens_k", options.cu_seqlens_k, entries, spec.k.shape[0]));
  }

  const Dimensions dims = DimensionsOf(spec);
  ATTND_RETURN_IF_ERROR(CheckDimensions(dims));
  ATTND_RETURN_IF_ERROR(CheckPositions(options, dims.batch));
  ATTND_RETURN_IF_ERROR(CheckScoring(options, dims));
  ATTND_RETURN_IF_ERROR(CheckDropout(options, dims));
  ATTND_ASSIGN_OR_RETURN(bytes.bias, ScoreTensorBytes("bias", spec.bias, /*boolean=*/false, dims));
  ATTND_ASSIGN_OR_RETURN(bytes.mask, ScoreTensorBytes("mask", spec.mask, /*boolean=*/true, dims));
  ATTND_RETURN_IF_ERROR(CheckPatterns(spec, dims, bytes));
  bytes.alibi_slopes = std::ssize(options.alibi_slopes) * SizeOf(DType::kFloat32);
  bytes.sinks = std::ssize(options.sinks) * SizeOf(DType::kFloat32);
  ATTND_ASSIGN_OR_RETURN(problem.scales_, ExpandScales(spec, dims));
  bytes.scales = std::ssize(problem.scales_) * SizeOf(DType::kFloat32);

  problem.out_ = spec.q;
  if (spec.q.dtype == DType::kFloat8E4M3) problem.out_.dtype = DType::kBFloat16;
  problem.out_.shape.back() = dims.value_dim;
  problem.lse_ = {DType::kFloat32, {spec.q.shape.begin(), spec.q.shape.end() - 1}};
  ATTND_ASSIGN_OR_RETURN(bytes.out, ByteSize(problem.out_, "out"));
  ATTND_ASSIGN_OR_RETURN(bytes.lse, ByteSize(problem.lse_, "lse"));
  return problem;
}

}  // namespace attnd
