// Lowering: from a valid Problem to the segments that kernels run.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "attnd/kernels/backward_problem.h"
#include "attnd/kernels/problem.h"
#include "kernels/core/dimensions.h"

namespace attnd {
namespace {

template <typename Void>
Void* Advance(Void* data, int64_t elements, DType dtype) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(data) + elements * SizeOf(dtype);
}

// Sequences of `length` tokens, from the token `first` of a dense [tokens, heads, dim] tensor.
template <typename Void>
TensorView<Void> DenseView(Void* data, DType dtype, int64_t first, int64_t length, int64_t heads,
                           int64_t dim) {
  return {.data = Advance(data, first * heads * dim, dtype),
          .batch_stride = length * heads * dim,
          .token_stride = heads * dim,
          .head_stride = dim};
}

ScoreView BroadcastView(const std::optional<TensorSpec>& spec, const void* data,
                        int64_t first_sequence) {
  if (!spec) return {};
  std::array<int64_t, 4> strides = {};
  int64_t dense = 1;
  auto stride = strides.rbegin();
  for (auto axis = spec->shape.rbegin(); axis != spec->shape.rend(); ++axis, ++stride) {
    *stride = *axis == 1 ? 0 : dense;
    dense *= *axis;
  }
  return {.data = Advance(data, first_sequence * strides[0], spec->dtype),
          .dtype = spec->dtype,
          .batch_stride = strides[0],
          .head_stride = strides[1],
          .row_stride = strides[2],
          .key_stride = strides[3]};
}

int64_t OffsetOf(const std::vector<int64_t>& offsets, int64_t sequence, int64_t otherwise) {
  return offsets.empty() ? otherwise : offsets[offsets.size() == 1 ? 0 : sequence];
}

// Consecutive sequences of equal lengths and offsets, and the rows of q and of k where they start.
struct Run {
  int64_t first_sequence, sequences;
  int64_t first_query, q_len;
  int64_t first_key, kv_len;
};

// Returns q_offset - k_offset. By default the last query is level with the last key.
int64_t ShiftOf(const AttentionOptions& options, const Run& run) {
  const int64_t k_offset = OffsetOf(options.k_offset, run.first_sequence, 0);
  return OffsetOf(options.q_offset, run.first_sequence, k_offset + run.kv_len - run.q_len) -
         k_offset;
}

Band MakeBand(const AttentionOptions& options, const Run& run) {
  const int64_t k_offset = OffsetOf(options.k_offset, run.first_sequence, 0);
  const int64_t shift = ShiftOf(options, run);
  // No query is this far from any key, and sums with it don't overflow.
  constexpr int64_t kFar = 4 * kMaxOffset;
  const auto reach = [](int64_t side) { return side == kUnbounded || side > kFar ? kFar : side; };
  const auto edge = [](int64_t diagonal) {
    return static_cast<int32_t>(
        std::clamp<int64_t>(diagonal, -kMaxSequenceLength, kMaxSequenceLength));
  };
  const int64_t sink_end = options.sink_tokens > 0 ? reach(options.sink_tokens) - k_offset : 0;
  return {.lower = edge(shift - reach(options.window_left)),
          .upper = edge(shift + (options.causal ? 0 : reach(options.window_right))),
          .sink_end = static_cast<int32_t>(std::clamp<int64_t>(sink_end, 0, run.kv_len))};
}

Dropout MakeDropout(const AttentionOptions& options, const Run& run) {
  if (options.dropout == 0) return {};
  const int64_t k_offset = OffsetOf(options.k_offset, run.first_sequence, 0);
  Dropout dropout = Dropout::Of(options.dropout, options.seed.value_or(0),
                                options.first_sequence + run.first_sequence, options.first_head);
  dropout.first_row = static_cast<uint32_t>(k_offset + ShiftOf(options, run));
  dropout.first_key = static_cast<uint32_t>(k_offset);
  return dropout;
}

Scoring MakeScoring(const ProblemSpec& spec, const Dimensions& dims, const Buffers& buffers,
                    const Run& run) {
  const AttentionOptions& options = spec.options;
  const int64_t alibi_stride = std::ssize(options.alibi_slopes) > dims.heads ? dims.heads : 0;
  return {.scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(dims.head_dim))),
          .softcap = static_cast<float>(options.softcap),
          .alibi_slopes = options.alibi_slopes.empty()
                              ? nullptr
                              : buffers.alibi_slopes + run.first_sequence * alibi_stride,
          .alibi_batch_stride = alibi_stride,
          .shift = ShiftOf(options, run),
          .bias = BroadcastView(spec.bias, buffers.bias, run.first_sequence),
          .mask = BroadcastView(spec.mask, buffers.mask, run.first_sequence),
          .band = MakeBand(options, run),
          .sinks = options.sinks.empty() ? nullptr : buffers.sinks,
          .dropout = MakeDropout(options, run)};
}

BlockMask MakeBlockMask(const ProblemSpec& spec, const Buffers& buffers, const Run& run) {
  const ScoreView view = BroadcastView(spec.block_mask, buffers.block_mask, run.first_sequence);
  const auto narrow = [](int64_t checked) { return static_cast<int32_t>(checked); };
  return {.data = static_cast<const uint8_t*>(view.data),
          .batch_stride = narrow(view.batch_stride),
          .head_stride = narrow(view.head_stride),
          .row_stride = narrow(view.row_stride),
          .key_stride = narrow(view.key_stride),
          .size = narrow(spec.options.block_size),
          .offset = narrow(spec.options.block_offset)};
}

Patterns MakePatterns(const ProblemSpec& spec, const Buffers& buffers, const Run& run) {
  Patterns patterns = {.block_mask = MakeBlockMask(spec, buffers, run),
                       .first_key = OffsetOf(spec.options.k_offset, run.first_sequence, 0),
                       .q_len = static_cast<int32_t>(run.q_len)};
  if (spec.key_ranges)
    patterns.key_ranges = static_cast<const int32_t*>(buffers.key_ranges) + 2 * run.first_query;
  if (spec.key_indices) {
    const int64_t lists = spec.key_indices->shape.end()[-2], count = spec.key_indices->shape.back();
    patterns.key_indices = {
        .data = static_cast<const int32_t*>(buffers.key_indices) + run.first_query * lists * count,
        .refused = buffers.refused_indices + run.first_sequence,
        .lists = static_cast<int32_t>(lists),
        .count = static_cast<int32_t>(count)};
  }
  return patterns;
}

// Returns the run's Segment::fp8 and Segment::scales.
std::pair<Fp8Inputs, const float*> Fp8Of(const Problem& problem, const Dimensions& dims,
                                         const Buffers& buffers, const Run& run) {
  using enum Fp8Inputs;
  if (buffers.page_scales != nullptr) {
    return {problem.spec().options.value_dim == 0 ? kPages : kPagesOfK, buffers.page_scales};
  }
  if (problem.scales().empty()) return {kNone, nullptr};
  const int64_t row = 3 * dims.kv_heads;
  if (std::ssize(problem.scales()) == row) return {kAll, buffers.scales};
  return {kAllBySequence, buffers.scales + run.first_sequence * row};
}

Segment MakeSegment(const Problem& problem, const Dimensions& dims, const Buffers& buffers,
                    const Run& run) {
  const ProblemSpec& spec = problem.spec();
  const DType dtype = problem.out_spec().dtype;
  const auto [fp8, scales] = Fp8Of(problem, dims, buffers, run);
  const DType kv_dtype = fp8 != Fp8Inputs::kNone ? DType::kFloat8E4M3 : dtype;
  const auto narrow = [](int64_t checked) { return static_cast<int32_t>(checked); };
  const auto keys = [&](const void* data, int64_t dim) {
    InputView view = DenseView(data, kv_dtype, run.first_key, run.kv_len, dims.kv_heads, dim);
    if (buffers.page_table.pages == nullptr) return view;
    view.data = data;
    view.batch_stride = buffers.page_stride_bytes / SizeOf(kv_dtype);
    return view;
  };
  PageTable page_table = buffers.page_table;
  page_table.pages = page_table.RowOf(narrow(run.first_sequence));
  if (page_table.host_pages != nullptr)
    page_table.host_pages += run.first_sequence * page_table.batch_stride;
  return {
      .patterns = MakePatterns(spec, buffers, run),
      .dtype = dtype,
      .fp8 = fp8,
      .batch = narrow(run.sequences),
      .q_len = narrow(run.q_len),
      .kv_len = narrow(run.kv_len),
      .heads = narrow(dims.heads),
      .kv_heads = narrow(dims.kv_heads),
      .head_dim = narrow(dims.head_dim),
      .value_dim = narrow(dims.value_dim),
      .q =
          DenseView(buffers.q, spec.q.dtype, run.first_query, run.q_len, dims.heads, dims.head_dim),
      .k = keys(buffers.k, dims.head_dim),
      .v = spec.options.value_dim != 0 ? keys(buffers.k, dims.head_dim)
                                       : keys(buffers.v, dims.value_dim),
      .page_table = page_table,
      .scales = scales,
      .out = DenseView(buffers.out, dtype, run.first_query, run.q_len, dims.heads, dims.value_dim),
      .lse =
          DenseView<void>(buffers.lse, DType::kFloat32, run.first_query, run.q_len, dims.heads, 1),
      .scoring = MakeScoring(spec, dims, buffers, run),
      .sequences = {0, narrow(run.sequences)},
      .rows = {0, narrow(run.q_len)}};
}

BackwardSegment MakeBackwardSegment(const Problem& problem, const Dimensions& dims,
                                    const BackwardBuffers& buffers, const Run& run) {
  const ProblemSpec& spec = problem.spec();
  const Segment forward = MakeSegment(problem, dims, buffers.forward, run);
  const auto queries = [&](auto* data, int64_t dim) {
    return DenseView(data, forward.dtype, run.first_query, run.q_len, dims.heads, dim);
  };
  const auto keys = [&](void* data, int64_t dim) {
    return DenseView(data, forward.dtype, run.first_key, run.kv_len, dims.kv_heads, dim);
  };
  const bool value_in_key = spec.options.value_dim != 0;
  return {.forward = forward,
          .dout = queries(buffers.dout, dims.value_dim),
          .dq = queries(buffers.dq, dims.head_dim),
          .dk = keys(buffers.dk, dims.head_dim),
          .dv = value_in_key ? OutputView() : keys(buffers.dv, dims.value_dim),
          .dsinks = spec.options.sinks.empty() ? nullptr
                                               : buffers.dsinks + run.first_sequence * dims.heads,
          .sequences = forward.sequences,
          .keys = {0, forward.kv_len},
          .value_in_key = value_in_key};
}

// One run where the sequences share their lengths and offsets, and otherwise one for each.
template <typename Visit>
void ForEachRun(const AttentionOptions& options, const Dimensions& dims, Visit visit) {
  const bool ragged = !options.cu_seqlens_q.empty();
  if (!ragged && options.q_offset.size() <= 1 && options.k_offset.size() <= 1) {
    return visit(Run{0, dims.batch, 0, dims.q_len, 0, dims.kv_len});
  }
  const auto query = [&](int64_t b) { return ragged ? options.cu_seqlens_q[b] : b * dims.q_len; };
  const auto key = [&](int64_t b) { return ragged ? options.cu_seqlens_k[b] : b * dims.kv_len; };
  for (int64_t b = 0; b < dims.batch; ++b) {
    visit(Run{b, 1, query(b), query(b + 1) - query(b), key(b), key(b + 1) - key(b)});
  }
}

}  // namespace

std::vector<Segment> Problem::Segments(const Buffers& buffers) const {
  if (bytes_.out == 0) return {};
  const Dimensions dims = DimensionsOf(spec_);
  std::vector<Segment> segments;
  ForEachRun(spec_.options, dims, [&](const Run& run) {
    if (run.q_len > 0) segments.push_back(MakeSegment(*this, dims, buffers, run));
  });
  return segments;
}

Band Problem::BandOf(int64_t sequence) const {
  Band band;
  ForEachRun(spec_.options, DimensionsOf(spec_), [&](const Run& run) {
    if (run.first_sequence <= sequence) band = MakeBand(spec_.options, run);
  });
  return band;
}

std::vector<BackwardSegment> BackwardProblem::Segments(const BackwardBuffers& buffers) const {
  if (bytes_.outputs() == 0) return {};
  const ProblemSpec& spec = forward_.spec();
  const Dimensions dims = DimensionsOf(spec);
  std::vector<BackwardSegment> segments;
  const auto add = [&](const Run& run) {
    segments.push_back(MakeBackwardSegment(forward_, dims, buffers, run));
    BackwardSegment& segment = segments.back();
    segment.deterministic = deterministic_;
    if (bytes_.dlse > 0) {
      segment.dlse = DenseView<const void>(buffers.dlse, DType::kFloat32, run.first_query,
                                           run.q_len, dims.heads, 1);
    }
    if (bytes_.dbias > 0) {
      segment.bias_sums = {
          .all = buffers.bias_sums,
          .own = buffers.bias_sums + run.first_sequence * segment.forward.scoring.bias.batch_stride,
          .elements = bytes_.bias_sums / SizeOf(DType::kFloat32),
          .dbias = buffers.dbias,
          .first_segment = run.first_sequence == 0,
          .last_segment = run.first_sequence + run.sequences >= dims.batch};
    }
  };
  if (dims.batch > 0) {
    ForEachRun(spec.options, dims, add);
  } else {  // The only output is dbias. One empty sequence sets it to 0.
    add(Run{0, 1, 0, 0, 0, 0});
    segments.back().dsinks = nullptr;
  }
  return segments;
}

Buffers PlaceholderBuffers() {
  alignas(kScratchAlignment) static float nowhere;
  float* const p = &nowhere;
  return {.q = p,
          .k = p,
          .v = p,
          .bias = p,
          .mask = p,
          .alibi_slopes = p,
          .sinks = p,
          .out = p,
          .lse = p,
          .scales = p,
          .key_ranges = p,
          .block_mask = p,
          .key_indices = p,
          .refused_indices = reinterpret_cast<int32_t*>(p)};
}

BackwardBuffers PlaceholderBackwardBuffers() {
  const Buffers forward = PlaceholderBuffers();
  float* const p = forward.lse;
  return {.forward = forward,
          .dout = p,
          .dq = p,
          .dk = p,
          .dv = p,
          .dsinks = p,
          .dlse = p,
          .dbias = p,
          .bias_sums = p};
}

}  // namespace attnd
