#include "tests/support/draw.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

int64_t DrawLength(Random& random, int64_t most) {
  if (random.Chance(0.03)) return 0;
  return random.Chance(0.35) ? random.LogUniform(most) : random.Between(1, most);
}

int64_t DrawHeadDim(Random& random, int64_t most) {
  if (random.Chance(0.4))
    return random.Chance(0.5) ? random.LogUniform(most) : random.Between(1, most);
  return std::min(most, random.OneOf<int64_t>({32, 64, 64, 80, 96, 128, 128, 192, 256}));
}

void DrawWideDims(Random& random, Shape& shape) {
  const auto any = [&](int64_t least) { return random.Between(least, kMaxHeadDim / 8) * 8; };
  std::tie(shape.head_dim, shape.value_dim) = random.OneOf<std::pair<int64_t, int64_t>>(
      {{576, 512}, {512, 512}, {320, 256}, {any(33), any(1)}, {any(1), any(33)}});
}

DType DrawDType(Random& random) {
  return random.OneOf({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
}

// In a ragged case, the shape's lengths become those of the longest sequences.
void DrawRagged(Random& random, int64_t max_length, Shape& shape, AttentionOptions& options) {
  shape.batch = random.Between(1, 5);
  std::vector<int64_t> q_lens, kv_lens;
  for (int64_t b = 0; b < shape.batch; ++b) {
    q_lens.push_back(random.Chance(0.1) ? 0 : DrawLength(random, max_length));
    kv_lens.push_back(random.Chance(0.4) ? q_lens.back() : DrawLength(random, max_length));
  }
  shape.q_len = std::ranges::max(q_lens);
  shape.kv_len = std::ranges::max(kv_lens);
  options.cu_seqlens_q = CuSeqlens(q_lens);
  options.cu_seqlens_k = CuSeqlens(kv_lens);
}

void DrawVisibility(Random& random, const Shape& shape, AttentionOptions& options) {
  const auto reach = [&] { return random.LogUniform(shape.kv_len + 2) - 1; };
  options.causal = random.Chance(0.5);
  if (random.Chance(0.4)) options.window_left = reach();
  if (random.Chance(0.25)) options.window_right = reach();
  if (random.Chance(options.window_left == kUnbounded ? 0.05 : 0.5)) options.sink_tokens = reach();

  const int64_t origin =
      random.Chance(0.75) ? 0
                          : random.OneOf<int64_t>({-7, 3, 1000, kMaxOffset / 2, -kMaxOffset / 2});
  if (origin != 0) options.k_offset = {origin};
  if (origin != 0 && random.Chance(0.3)) {
    options.k_offset.resize(shape.batch);
    for (int64_t& offset : options.k_offset) offset = origin + random.Between(-3, 3);
  }
  if (random.Chance(0.4)) {
    options.q_offset.resize(random.Chance(0.5) ? 1 : shape.batch);
    for (int64_t& offset : options.q_offset) {
      offset = origin + (random.Chance(0.3) ? 0 : random.Between(-shape.q_len / 2, shape.kv_len));
    }
  }
}

// Some axes are 1, and some leading ones are left out.
TensorSpec DrawScoreTensor(Random& random, DType dtype, const Shape& shape) {
  std::vector<int64_t> axes;
  for (const int64_t axis : {shape.batch, shape.heads, shape.q_len}) {
    axes.push_back(random.Chance(0.5) ? axis : 1);
  }
  axes.push_back(random.Chance(0.9) ? shape.kv_len : 1);
  while (!axes.empty() && axes.front() == 1 && random.Chance(0.5)) axes.erase(axes.begin());
  return {dtype, axes};
}

void DrawGeneralScoring(Random& random, const Shape& shape, ProblemSpec& spec) {
  AttentionOptions& options = spec.options;
  if (random.Chance(0.15)) options.scale = random.OneOf({0.0, -1.0}) / std::sqrt(shape.head_dim);
  if (random.Chance(0.4)) options.softcap = random.OneOf({0.5, 3.0, 50.0});
  if (random.Chance(0.4)) {
    options.alibi_slopes.resize(shape.heads * (random.Chance(0.5) ? 1 : shape.batch));
    for (float& slope : options.alibi_slopes) {
      slope = static_cast<float>(std::exp2(-2 - 7 * random.Uniform()));
    }
  }
  if (random.Chance(0.4)) spec.bias = DrawScoreTensor(random, DrawDType(random), shape);
  if (random.Chance(0.4)) spec.mask = DrawScoreTensor(random, DType::kBool, shape);
}

}  // namespace

Case DrawCase(uint64_t seed, const DrawLimits& limits) {
  Random random(seed);
  Shape shape = {.dtype = DrawDType(random), .batch = random.Between(1, 3)};
  shape.q_len = random.Chance(0.15) ? random.Between(1, 4) : DrawLength(random, limits.max_length);
  shape.kv_len = random.Chance(0.3) ? shape.q_len : DrawLength(random, limits.max_length);
  shape.kv_heads = random.Between(1, 2);
  shape.heads = shape.kv_heads * random.OneOf({1, 1, 1, 2, 3, 4, 7});
  shape.head_dim = DrawHeadDim(random, limits.max_head_dim);
  shape.value_dim = random.Chance(0.7) ? shape.head_dim : DrawHeadDim(random, limits.max_head_dim);
  if (limits.wide) DrawWideDims(random, shape);

  AttentionOptions options;
  if (random.Chance(0.25)) DrawRagged(random, limits.max_length, shape, options);
  DrawVisibility(random, shape, options);
  if (random.Chance(0.25)) options.scale = (0.2 + 3 * random.Uniform()) / std::sqrt(shape.head_dim);
  if (random.Chance(0.3)) {
    options.sinks.resize(shape.heads);
    for (float& sink : options.sinks)
      sink = random.Chance(0.1) ? kMinusInfinity : 3 * random.Normal();
  }
  ProblemSpec spec = MakeSpec(shape, std::move(options));
  if (seed % 2 == 1) DrawGeneralScoring(random, shape, spec);

  Case c = RandomCase(std::move(spec), random.Bits());
  c.name = absl::StrCat("draw ", seed);
  if (c.spec.bias && random.Chance(0.5)) {
    Edit(*c.spec.bias, c.bias,
         [&](Place, float value) { return random.Chance(0.2) ? kMinusInfinity : value; });
  }
  if (seed % 2 == 1 && random.Chance(0.3)) {
    c.spec.options.dropout = random.OneOf({0.1, 0.5, 0.9});
    c.spec.options.seed = random.Bits();
    c.spec.options.first_sequence = random.Between(0, 3);
    c.spec.options.first_head = random.Between(0, 3);
  }
  return c;
}

}  // namespace attnd::test
