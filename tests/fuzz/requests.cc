#include "tests/fuzz/requests.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "attnd/v1/attention.pb.h"

namespace attnd::test {
namespace {

constexpr int kRarely = 64;
constexpr int64_t kSmallBytes = 64 << 10;
constexpr double kSmallFlops = 1e6;

using Integers = google::protobuf::RepeatedField<int64_t>;

double MostlyReal(double usual, Choices& choices) {
  return choices.OneIn(kRarely) ? std::bit_cast<double>(choices.Bits()) : usual;
}

// From `least` on: mostly one of `count` values, and sometimes enough for several tiles.
int64_t DrawSize(int least, int count, Choices& choices) {
  return MostlyInteger(least + choices.Below(choices.OneIn(4) ? 256 : count), choices);
}

v1::DataType DrawFloatType(Choices& choices) {
  return static_cast<v1::DataType>(v1::DATA_TYPE_FLOAT32 + choices.Below(3));
}

void Describe(v1::DataType dtype, std::span<const int64_t> shape, Choices& choices,
              v1::Tensor& to) {
  to.set_dtype(choices.OneIn(kRarely) ? static_cast<v1::DataType>(choices.Below(8)) : dtype);
  to.mutable_shape()->Assign(shape.begin(), shape.end());
  if (!choices.OneIn(kRarely)) return;
  const int axis = choices.Below(6);
  if (axis >= to.shape_size()) to.mutable_shape()->Resize(axis + 1, 1);
  to.set_shape(axis, MostlyInteger(choices.Below(4), choices));
}

// Sets `to`, and returns the longest sequence's length.
int64_t DrawSequences(int count, Choices& choices, Integers& to) {
  int64_t longest = 0, end = 0;
  to.Add(MostlyInteger(0, choices));
  for (int i = 0; i < count; ++i) {
    const int64_t length = choices.Below(choices.OneIn(4) ? 256 : 8);
    longest = std::max(longest, length);
    to.Add(MostlyInteger(end += length, choices));
  }
  return longest;
}

// Now and then a list is not as long as `count` says it should be.
int ListLength(int64_t count, Choices& choices) {
  if (choices.OneIn(kRarely)) return choices.Below(8);
  return choices.OneIn(4) ? static_cast<int>(std::clamp<int64_t>(count, 0, 256)) : 0;
}

void DrawOptions(int64_t batch, int64_t heads, Choices& choices, v1::AttentionOptions& to) {
  to.set_causal(choices.OneIn(2));
  if (choices.OneIn(4)) to.set_scale(MostlyReal(choices.Below(16) / 8.0 - 1, choices));
  if (choices.OneIn(4)) to.set_softcap(MostlyReal(choices.Below(32), choices));
  if (choices.OneIn(4)) to.mutable_window()->set_left(DrawSize(-1, 8, choices));
  if (choices.OneIn(4)) to.mutable_window()->set_right(DrawSize(-1, 8, choices));
  if (choices.OneIn(4)) to.set_sink_tokens(DrawSize(0, 8, choices));
  for (Integers* offsets : {to.mutable_q_offset(), to.mutable_k_offset()}) {
    const int length = ListLength(choices.OneIn(2) ? batch : 1, choices);
    for (int i = 0; i < length; ++i) offsets->Add(DrawSize(-4, 16, choices));
  }
  const int64_t slopes = choices.OneIn(2) ? (batch % 256) * (heads % 256) : heads;
  for (const auto& [list, count] :
       {std::pair(to.mutable_alibi_slopes(), slopes), std::pair(to.mutable_sinks(), heads)}) {
    for (int left = ListLength(count, choices); left > 0; --left) {
      list->Add(static_cast<float>(MostlyReal(choices.Below(16) / 8.0, choices)));
    }
  }
}

void DrawScoreTensor(v1::DataType dtype, std::vector<int64_t> shape, Choices& choices,
                     v1::Tensor& to) {
  for (int64_t& axis : shape) axis = choices.OneIn(2) ? 1 : axis;
  Describe(dtype, std::span(shape).subspan(choices.Below(5)), choices, to);
}

// With dout, out and lse as the request's q and v imply them.
void DrawBackward(Choices& choices, v1::AttendRequest& request) {
  const v1::DataType dtype = request.q().dtype();
  std::vector<int64_t> shape(request.q().shape().begin(), request.q().shape().end());
  shape.back() = *request.v().shape().rbegin();
  v1::Backward& backward = *request.mutable_backward();
  Describe(dtype, shape, choices, *backward.mutable_dout());
  Describe(dtype, shape, choices, *backward.mutable_out());
  shape.pop_back();
  Describe(v1::DATA_TYPE_FLOAT32, shape, choices, *backward.mutable_lse());
  if (choices.OneIn(4)) backward.set_deterministic(choices.OneIn(2));
  if (request.has_bias()) backward.set_bias_gradient(choices.OneIn(2));
}

// `queries` holds the axes of q before its heads.
void DrawPatterns(std::vector<int64_t> scores, const std::vector<int64_t>& queries,
                  int64_t kv_heads, Choices& choices, v1::AttendRequest& request) {
  const auto describe = [&](std::vector<int64_t> row, v1::Tensor& to) {
    row.insert(row.begin(), queries.begin(), queries.end());
    Describe(v1::DATA_TYPE_INT32, row, choices, to);
  };
  if (choices.OneIn(2)) describe({2}, *request.mutable_key_ranges());
  if (choices.OneIn(2)) {
    describe({choices.OneIn(2) ? kv_heads : 1, DrawSize(1, 8, choices)},
             *request.mutable_key_indices());
  }
  if (!choices.OneIn(2)) return;
  v1::AttentionOptions& options = *request.mutable_options();
  options.set_block_size(DrawSize(0, 8, choices));
  const auto bounded = [](int64_t n) { return std::clamp<int64_t>(n, 0, kMaxSequenceLength); };
  const int64_t size = options.block_size() > 0 ? bounded(options.block_size()) : kDefaultBlockSize;
  if (choices.OneIn(4)) options.set_block_offset(MostlyInteger(choices.Below(256) % size, choices));
  scores[2] = CeilDiv(bounded(scores[2]), size);
  scores[3] = CeilDiv(bounded(scores[3]) + bounded(options.block_offset()), size);
  DrawScoreTensor(v1::DATA_TYPE_BOOL, scores, choices, *request.mutable_block_mask());
}

void MakeFp8(int64_t batch, int64_t kv_heads, Choices& choices, v1::AttendRequest& request) {
  for (v1::Tensor* tensor : {request.mutable_q(), request.mutable_k(), request.mutable_v()})
    tensor->set_dtype(v1::DATA_TYPE_FLOAT8_E4M3FN);
  v1::AttentionOptions& options = *request.mutable_options();
  for (auto* scales :
       {options.mutable_q_scale(), options.mutable_k_scale(), options.mutable_v_scale()}) {
    const int64_t counts[] = {1, kv_heads, (batch % 256) * (kv_heads % 256)};
    for (int left = ListLength(counts[choices.Below(3)], choices); left > 0; --left)
      scales->Add(static_cast<float>(MostlyReal(choices.Below(16) / 8.0, choices)));
  }
}

// The first key's position and the number of keys, for each query of a problem.
std::vector<std::pair<int64_t, int64_t>> KeysOfEachQuery(const Problem& problem) {
  std::vector<std::pair<int64_t, int64_t>> keys;
  for (const Segment& s : problem.Segments(PlaceholderBuffers()))
    keys.insert(keys.end(), int64_t{s.batch} * s.q_len, {s.patterns.first_key, s.kv_len});
  return keys;
}

// Returns positions for key_ranges or key_indices. With `stray`, a few name no key.
Bytes DrawPositions(const Problem& problem, int64_t bytes, bool stray, Random& random) {
  std::vector<int32_t> positions(bytes / sizeof(int32_t), kNoKey);
  if (positions.empty()) return {};
  const auto keys = KeysOfEachQuery(problem);
  for (size_t i = 0; i < positions.size(); ++i) {
    const auto [first, count] = keys[i / (positions.size() / keys.size())];
    const int64_t position = first + random.Between(0, count);
    if (stray && random.Chance(0.1)) {
      positions[i] = random.OneOf({INT32_MIN, INT32_MAX, -2, static_cast<int32_t>(first + count)});
    } else if (position < first + count && position == static_cast<int32_t>(position)) {
      positions[i] = static_cast<int32_t>(position);
    }
  }
  const auto data = std::as_bytes(std::span(positions));
  return {data.begin(), data.end()};
}

}  // namespace

int64_t MostlyInteger(int64_t usual, Choices& choices) {
  if (!choices.OneIn(kRarely)) return usual;
  if (choices.OneIn(4)) return static_cast<int64_t>(choices.Bits());
  // The limits are powers of two.
  const uint64_t power = uint64_t{1} << choices.Below(64);
  const uint64_t near = power + choices.Below(3) - 1;
  return static_cast<int64_t>(choices.OneIn(4) ? -near : near);
}

void DrawHeader(Choices& choices, v1::AttendStreamRequest& header) {
  v1::AttendRequest& request = *header.mutable_header();
  v1::AttentionOptions& options = *request.mutable_options();
  const v1::DataType dtype = DrawFloatType(choices);
  const int64_t kv_heads = MostlyInteger(1 + choices.Below(2), choices);
  const int64_t heads = MostlyInteger(kv_heads % (1 << 20) * (1 + choices.Below(4)), choices);
  const int64_t head_dim = DrawSize(1, 8, choices);
  const int64_t value_dim = choices.OneIn(2) ? DrawSize(1, 8, choices) : head_dim;
  const bool ragged = choices.OneIn(4);
  int64_t batch = (1 + choices.Below(4)) % 4;
  int64_t q_len = 0, kv_len = 0, q_rows = 0, kv_rows = 0;
  if (ragged) {
    q_len = DrawSequences(static_cast<int>(batch), choices, *options.mutable_cu_seqlens_q());
    kv_len = DrawSequences(static_cast<int>(batch), choices, *options.mutable_cu_seqlens_k());
    q_rows = *options.cu_seqlens_q().rbegin();
    kv_rows = *options.cu_seqlens_k().rbegin();
  } else {
    batch = MostlyInteger(batch, choices);
    q_rows = q_len = DrawSize(0, 16, choices);
    kv_rows = kv_len = DrawSize(0, 16, choices);
  }
  const auto describe = [&](std::vector<int64_t> shape, v1::Tensor& to) {
    Describe(dtype, std::span(shape).subspan(ragged ? 1 : 0), choices, to);
  };
  describe({batch, q_rows, heads, head_dim}, *request.mutable_q());
  describe({batch, kv_rows, kv_heads, head_dim}, *request.mutable_k());
  describe({batch, kv_rows, kv_heads, value_dim}, *request.mutable_v());
  const std::vector<int64_t> scores = {batch, heads, q_len, kv_len};
  if (choices.OneIn(4)) {
    DrawScoreTensor(DrawFloatType(choices), scores, choices, *request.mutable_bias());
  }
  if (choices.OneIn(4)) {
    DrawScoreTensor(v1::DATA_TYPE_BOOL, scores, choices, *request.mutable_mask());
  }
  DrawOptions(batch, heads, choices, options);
  request.set_priority(static_cast<v1::Priority>(choices.Below(choices.OneIn(kRarely) ? 6 : 4)));
  if (choices.OneIn(4)) DrawBackward(choices, request);
  if (choices.OneIn(8)) {
    options.set_dropout(MostlyReal(choices.Below(9) / 8.0, choices));
    options.set_seed(choices.Bits());
    options.set_first_head(DrawSize(0, 4, choices));
  }
  if (choices.OneIn(3)) {
    DrawPatterns(scores, ragged ? std::vector{q_rows} : std::vector{batch, q_rows}, kv_heads,
                 choices, request);
  }
  if (choices.OneIn(8)) MakeFp8(batch, kv_heads, choices, request);
  if (choices.OneIn(8)) {
    options.set_value_dim(MostlyInteger(std::min(value_dim, head_dim), choices));
    if (!choices.OneIn(kRarely)) request.clear_v();
  }
}

std::optional<Case> CaseIfSmall(const Operation& operation) {
  if (operation.input_bytes() + operation.output_bytes() > kSmallBytes) return std::nullopt;
  const Problem& problem = operation.forward();
  double flops = 0;
  for (const Segment& segment : problem.Segments(PlaceholderBuffers())) flops += Flops(segment);
  if (flops > kSmallFlops) return std::nullopt;
  Case c = RandomCase(problem.spec());
  if (c.spec.options.value_dim != 0) c.v.clear();
  const TensorBytes& bytes = problem.bytes();
  Random random(bytes.inputs());
  c.key_ranges = DrawPositions(problem, bytes.key_ranges, /*stray=*/true, random);
  c.key_indices = DrawPositions(problem, bytes.key_indices, /*stray=*/random.Chance(0.2), random);
  if (c.spec.block_mask) c.block_mask = RandomTensor(*c.spec.block_mask, random);
  return c;
}

bool HasIndexOutOfRange(const Case& c) {
  if (c.key_indices.empty()) return false;
  std::vector<int32_t> indices(c.key_indices.size() / sizeof(int32_t));
  std::memcpy(indices.data(), c.key_indices.data(), c.key_indices.size());
  const auto keys = KeysOfEachQuery(c.problem());
  for (size_t i = 0; i < indices.size(); ++i) {
    const auto [first, count] = keys[i / (indices.size() / keys.size())];
    if (indices[i] != kNoKey && (indices[i] < first || indices[i] >= first + count)) return true;
  }
  return false;
}

}  // namespace attnd::test
