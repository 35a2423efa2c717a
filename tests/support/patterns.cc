#include "tests/support/patterns.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

namespace attnd::test {
namespace {

// The lengths of each sequence of a case.
struct Lengths {
  explicit Lengths(const ProblemSpec& spec) {
    const AttentionOptions& options = spec.options;
    if (options.cu_seqlens_q.empty()) {
      q.assign(spec.q.shape[0], spec.q.shape[1]);
      kv.assign(spec.q.shape[0], spec.k.shape[1]);
    }
    for (size_t b = 1; b < options.cu_seqlens_q.size(); ++b) {
      q.push_back(options.cu_seqlens_q[b] - options.cu_seqlens_q[b - 1]);
      kv.push_back(options.cu_seqlens_k[b] - options.cu_seqlens_k[b - 1]);
    }
  }

  std::vector<int64_t> q, kv;
};

// Makes an int32 tensor with a row of shape `row` for each query. Each add(query, position of key
// 0, values) appends one row.
template <typename Add>
void SetRows(const ProblemSpec& spec, const std::vector<int64_t>& row, Add add,
             std::optional<TensorSpec>& tensor, Bytes& data) {
  const Lengths lengths(spec);
  const std::vector<int64_t>& offsets = spec.options.k_offset;
  std::vector<int32_t> values;
  for (int32_t b = 0; b < std::ssize(lengths.q); ++b) {
    const auto first = static_cast<int32_t>(offsets.empty() ? 0 : offsets[b % offsets.size()]);
    for (int32_t i = 0; i < lengths.q[b]; ++i)
      add(QueryPlace{b, i, static_cast<int32_t>(lengths.kv[b])}, first, values);
  }
  tensor = {DType::kInt32, {spec.q.shape.begin(), spec.q.shape.end() - 2}};
  tensor->shape.insert(tensor->shape.end(), row.begin(), row.end());
  const auto bytes = std::as_bytes(std::span(values));
  data.assign(bytes.begin(), bytes.end());
}

int32_t Between(Random& random, int32_t least, int32_t most) {
  return static_cast<int32_t>(random.Between(least, most));
}

}  // namespace

void SetKeyRanges(Case& c, const std::function<Range(QueryPlace)>& range_of) {
  const auto add = [&](QueryPlace query, int32_t first, std::vector<int32_t>& values) {
    const Range keys = range_of(query);
    values.insert(values.end(), {first + keys.begin, first + keys.end});
  };
  SetRows(c.spec, {2}, add, c.spec.key_ranges, c.key_ranges);
}

void SetKeyIndices(Case& c, int64_t lists, int64_t count,
                   const std::function<int32_t(QueryPlace, int32_t entry)>& key_of) {
  const auto add = [&](QueryPlace query, int32_t first, std::vector<int32_t>& values) {
    for (int32_t entry = 0; entry < lists * count; ++entry) {
      const int32_t key = key_of(query, entry);
      values.push_back(key == kNoKey ? kNoKey : first + key);
    }
  };
  SetRows(c.spec, {lists, count}, add, c.spec.key_indices, c.key_indices);
}

void SetBlockMask(Case& c, int64_t size, int broadcast, double share_shown, Random& random) {
  const Lengths lengths(c.spec);
  c.spec.options.block_size = size;
  std::vector<int64_t> shape = {
      std::ssize(lengths.q), c.spec.q.shape.rbegin()[1], CeilDiv(std::ranges::max(lengths.q), size),
      CeilDiv(std::ranges::max(lengths.kv) + c.spec.options.block_offset, size)};
  shape.erase(shape.begin(), shape.begin() + broadcast);
  c.spec.block_mask = {DType::kBool, shape};
  c.block_mask.resize(ByteSize(*c.spec.block_mask, "block_mask").value());
  // Any byte but 0 is true.
  for (std::byte& block : c.block_mask)
    block = random.Chance(share_shown) ? std::byte{6} : std::byte{};
}

void DrawKeyRanges(Case& c, Random& random) {
  const auto chunk = static_cast<int32_t>(random.LogUniform(300));
  const bool scattered = random.Chance(0.3);
  SetKeyRanges(c, [&](QueryPlace at) -> Range {
    if (scattered) return {Between(random, -9, at.kv_len), Between(random, 0, at.kv_len + 9)};
    const int32_t first = (at.row / chunk + at.sequence) * chunk % (at.kv_len + 1);
    return {first, first + chunk};
  });
}

void DrawBlockMask(Case& c, Random& random) {
  const int64_t size = random.OneOf({1, 7, 16, 64, 100, 128, 128, 256});
  if (random.Chance(0.3)) c.spec.options.block_offset = random.Between(0, size - 1);
  SetBlockMask(c, size, random.OneOf({0, 0, 1, 2, 2, 3, 4}), 0.5, random);
}

void DrawKeyIndices(Case& c, Random& random) {
  const int64_t lists = random.Chance(0.5) ? 1 : c.spec.k.shape.rbegin()[1];
  const int64_t count = random.LogUniform(c.q.size() < 20000 ? 2500 : 120);
  const double absent = random.OneOf({0.0, 0.2, 0.97});
  SetKeyIndices(c, lists, count, [&](QueryPlace at, int32_t) {
    return at.kv_len == 0 || random.Chance(absent) ? kNoKey : Between(random, 0, at.kv_len - 1);
  });
}

Case DrawSparseCase(uint64_t seed, bool indexed, const DrawLimits& limits) {
  Case c = DrawCase(seed, limits);
  AttentionOptions& options = c.spec.options;
  for (std::vector<int64_t>* offsets : {&options.q_offset, &options.k_offset}) {
    for (int64_t& offset : *offsets) {
      if (std::abs(offset) > INT32_MAX)
        offset += (1 << 30) - (offset < 0 ? -1 : 1) * kMaxOffset / 2;
    }
  }
  Random random(~seed);
  const bool ranges = random.Chance(indexed ? 0.25 : 0.6);
  if (ranges) DrawKeyRanges(c, random);
  if ((!ranges && !indexed) || random.Chance(0.25)) DrawBlockMask(c, random);
  if (indexed) {
    options.dropout = 0;
    DrawKeyIndices(c, random);
  }
  return c;
}

}  // namespace attnd::test
