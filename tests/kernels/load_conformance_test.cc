// A backend shares the work out as the load suggests: it packs heads, spreads a few queries' keys
// over the device, and lets forks read their pages together. None of that changes a bit.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "tests/kernels/conformance.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

// Runs `copies` of each segment at once. They all write the same values to the same place.
Result RunUnderLoad(Backend& backend, const Case& c, int copies) {
  const StagedCase staged = StagedCase::Create(backend, c, Layout::kDense).value();
  std::vector<Segment> segments;
  for (const Segment& segment : staged.segments()) segments.insert(segments.end(), copies, segment);
  EXPECT_EQ(backend.Run(segments), absl::OkStatus());
  Result result;
  EXPECT_EQ(staged.Collect(staged.WholeSegments(), result), absl::OkStatus());
  return result;
}

void Multiply(Case& c, float gain) {
  Edit(c.spec.q, c.q, [&](Place, float x) { return gain * x; });
}

TEST_P(Conformance, AnyFewQueriesAreAccurateAndKeepTheirBitsUnderAnyLoad) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU's tasks have tests of their own";
  Random random(6);
  for (const int64_t ratio : {1, 4, 7, 64}) {
    for (const int64_t q_len : {1, 5, 17, 40, 130, 700}) {
      if (ratio * q_len > 3000) continue;
      const int64_t d = random.OneOf({32, 64, 96, 128, 128, 192, 256});
      const DType dtype = random.OneOf({DType::kBFloat16, DType::kBFloat16, DType::kFloat16});
      const Shape shape = {q_len == 5 ? DType::kFloat32 : dtype,
                           1,
                           q_len,
                           random.Between(2100, d <= 64 ? 33'000 : 12'000),
                           2 * ratio,
                           2,
                           d,
                           random.OneOf({d, d, int64_t{40}})};
      AttentionOptions options = {.causal = random.Chance(0.5),
                                  .window_left = random.OneOf({-1, -1, 2500}),
                                  .sink_tokens = random.OneOf({0, 4, 1200}),
                                  .softcap = random.OneOf({0.0, 0.0, 8.0})};
      if (random.Chance(0.3)) options.sinks.assign(shape.heads, 7);
      if (random.Chance(0.2)) options.alibi_slopes.assign(shape.heads, 0.001f);
      if (!TakeNext()) continue;
      Case c = RandomCase(shape, options, random.Bits());
      Multiply(c, random.OneOf({1.0f, 16.0f}));
      const Result alone = RunDense(c);
      ExpectAccurate(c, alone);
      ExpectSameOverPages(c);
      ExpectSameBits(c, alone, RunInParts(backend(), c, Layout::kDense, Parts::kIsolated, q_len));
      for (const int copies : {3, 8, 33, 264}) {
        SCOPED_TRACE(testing::Message() << copies << " copies");
        ExpectSameBits(c, alone, RunUnderLoad(backend(), c, copies));
      }
    }
  }
}

TEST_P(Conformance, WideHeadsKeepTheirBitsUnderAnyLoad) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU's tasks have tests of their own";
  Random random(9);
  for (const Shape& shape : {Shape{DType::kBFloat16, 1, 1, 9000, 128, 1, 576, 512},
                             {DType::kBFloat16, 1, 1, 5000, 16, 1, 576, 512},
                             {DType::kFloat16, 1, 3, 4000, 20, 1, 320, 256},
                             {DType::kBFloat16, 1, 70, 7000, 2, 2, 512, 512}}) {
    Case c = RandomCase(shape, {.causal = true, .softcap = random.OneOf({0.0, 80.0})});
    if (shape.kv_heads == 1) c = WithValueInKey(std::move(c));
    Multiply(c, 16);
    const Result alone = RunDense(c);
    ExpectAccurate(c, alone);
    ExpectSameOverPages(c);
    for (const int copies : {3, 20, 33, 264}) {
      SCOPED_TRACE(testing::Message() << copies << " copies");
      ExpectSameBits(c, alone, RunUnderLoad(backend(), c, copies));
    }
  }
}

// The odd rows make the softmax and the softcap take their slower paths.
TEST_P(Conformance, ARowKeepsItsBitsBesideRowsWithPeakedScores) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const double softcap : {0, 200}) {
      for (const float gain : {16.0f, 100.0f, 3000.0f}) {
        if (!TakeNext()) continue;
        Case calm = RandomCase({dtype, 1, 40, 1500}, {.softcap = softcap});
        Multiply(calm, gain == 100 ? 8 : 1);
        Case mixed = calm;
        Edit(mixed.spec.q, mixed.q, [&](Place at, float x) { return at.token % 2 ? gain * x : x; });
        const Result expected = RunDense(calm);
        Result got = RunDense(mixed);
        if (!ExpectAccurate(mixed, got)) continue;
        const int64_t row_bytes = 64 * SizeOf(dtype);
        for (int64_t odd = 1; odd < 40; odd += 2) {
          std::copy_n(&expected.out[odd * row_bytes], row_bytes, &got.out[odd * row_bytes]);
          got.lse[odd] = expected.lse[odd];
        }
        ExpectSameBits(mixed, expected, got);
      }
    }
  }
}

// Steps on caches that lie in one pool of pages.
class ForkedCaches {
 public:
  // `page` gives the dtype, the heads and the head dims. A v that is narrower than k lies in k.
  ForkedCaches(Backend& backend, const Shape& page, int32_t pool_pages)
      : backend_(backend), shape_(page), pool_pages_(pool_pages) {
    shape_.batch = pool_pages;
    shape_.kv_len = kPageTokens;
    pool_ = RandomCase(shape_);
    k_ = Upload(pool_.k.data(), pool_.k.size());
    v_ = Upload(pool_.v.data(), pool_.v.size());
  }

  // Each sequence's first `shared_pages` are the pool's first, and the others are random ones.
  void AddStep(int64_t batch, int64_t q_len, int32_t shared_pages, int32_t own_keys,
               const AttentionOptions& options) {
    Shape shape = shape_;
    shape.batch = batch;
    shape.q_len = q_len;
    shape.kv_len = shared_pages * kPageTokens + own_keys;
    Step& step = steps_.emplace_back(Step{.dense = {.spec = MakeSpec(shape, options)}});
    Case& c = step.dense;
    const bool latent = shape.value_dim < shape.head_dim;
    if (latent) c = WithValueInKey(std::move(c));
    c.q = RandomTensor(c.spec.q, random_);
    const auto pages = static_cast<int32_t>(CeilDiv<int64_t>(shape.kv_len, kPageTokens));
    const int64_t page_bytes = std::ssize(pool_.k) / pool_pages_;
    for (int32_t i = 0; i < batch * pages; ++i) {
      const int32_t n = i % pages;
      step.pages.push_back(
          n < shared_pages ? n : static_cast<int32_t>(random_.Between(0, pool_pages_ - 1)));
      const int64_t bytes =
          std::min<int64_t>(kPageTokens, shape.kv_len - int64_t{n} * kPageTokens) * page_bytes /
          kPageTokens;
      std::copy_n(&pool_.k[step.pages[i] * page_bytes], bytes, std::back_inserter(c.k));
      if (!latent)
        std::copy_n(&pool_.v[step.pages[i] * page_bytes], bytes, std::back_inserter(c.v));
    }
    const Problem problem = c.problem();
    const auto* table =
        static_cast<const int32_t*>(Upload(step.pages.data(), 4 * step.pages.size()));
    step.segment = problem.Segments(
        {.q = Upload(c.q.data(), c.q.size()),
         .k = k_,
         .v = v_,
         .sinks = static_cast<const float*>(Upload(options.sinks.data(), 4 * options.sinks.size())),
         .out = Allocate(problem.bytes().out),
         .lse = static_cast<float*>(Allocate(problem.bytes().lse)),
         .page_table = {table, pages, pool_pages_, step.pages.data()},
         .page_stride_bytes = page_bytes})[0];
    step.segment.scratch = Allocate(backend_.Plan(step.segment)->scratch_bytes);
  }

  size_t size() const { return steps_.size(); }
  const Case& DenseCase(size_t step) const { return steps_[step].dense; }

  // Runs the steps from `first` to before `end` in one call. Unless `findable`, the backend can't
  // see which pages they share.
  std::vector<Result> Run(size_t first, size_t end, bool findable) {
    std::vector<Segment> segments;
    std::vector<Result> results;
    for (size_t i = first; i < end; ++i) {
      Segment& segment = segments.emplace_back(steps_[i].segment);
      if (!findable) segment.page_table.host_pages = nullptr;
      const TensorBytes bytes = steps_[i].dense.problem().bytes();
      results.push_back({Bytes(bytes.out, kPoison), std::vector<float>(bytes.lse / 4, NAN)});
      Copy(segment.out.data, results.back().out.data(), bytes.out);
      Copy(segment.lse.data, results.back().lse.data(), bytes.lse);
    }
    EXPECT_EQ(backend_.Run(segments), absl::OkStatus());
    for (size_t i = 0; i < segments.size(); ++i) {
      Copy(results[i].out.data(), segments[i].out.data, results[i].out.size());
      Copy(results[i].lse.data(), segments[i].lse.data, 4 * results[i].lse.size());
    }
    return results;
  }

 private:
  struct Step {
    Case dense;  // The same keys, contiguous.
    std::vector<int32_t> pages;
    Segment segment;
  };

  void* Allocate(size_t bytes) {
    return memories_.emplace_back(backend_.Allocate(static_cast<int64_t>(bytes) + 1).value()).get();
  }
  void Copy(void* to, const void* from, size_t bytes) {
    if (bytes > 0) {
      EXPECT_EQ(backend_.Copy(to, from, static_cast<int64_t>(bytes)), absl::OkStatus());
    }
  }
  void* Upload(const void* data, size_t bytes) {
    void* const memory = Allocate(bytes);
    Copy(memory, data, bytes);
    return memory;
  }

  Backend& backend_;
  Shape shape_;
  const int32_t pool_pages_;
  Random random_{7};
  Case pool_;
  const void *k_ = nullptr, *v_ = nullptr;
  std::vector<DeviceMemory> memories_;
  std::vector<Step> steps_;
};

TEST_P(Conformance, ForksKeepTheBitsThatTheyHaveAlone) {
  Random random(8);
  for (const Shape& page :
       {Shape{.dtype = DType::kBFloat16, .heads = 8, .kv_heads = 2, .head_dim = 128},
        {.dtype = DType::kFloat16, .heads = 7, .kv_heads = 1, .head_dim = 64},
        {.dtype = DType::kBFloat16, .heads = 1, .head_dim = 256},
        {.dtype = DType::kFloat32, .heads = 2, .kv_heads = 1, .head_dim = 32},
        {DType::kBFloat16, 1, 1, 1, /*heads=*/10, /*kv_heads=*/1, 576, 512}}) {
    const bool wide = page.head_dim > 256;
    if (!TakeNext() || (wide && !GetParam().is_gpu)) continue;
    ForkedCaches caches(backend(), page, 150);
    const double softcap = page.heads == 7 ? 10 : 0;
    for (int fork = 0; fork < (!GetParam().is_gpu ? 4 : wide ? 20 : 60); ++fork) {
      AttentionOptions options = {.causal = true, .softcap = softcap};
      if (random.Chance(0.2)) options.sinks.assign(page.heads, 6);
      if (random.Chance(0.1)) options.scale = 0.05;
      if (random.Chance(0.1)) options.window_left = 3000;
      caches.AddStep(random.OneOf({1, 1, 3}), random.OneOf({1, 1, 1, 5}),
                     random.OneOf({107, 107, 107, 140, 11}),
                     static_cast<int32_t>(random.LogUniform(3000)), options);
    }
    const std::vector<Result> all = caches.Run(0, caches.size(), /*findable=*/true);
    for (size_t i = 0; i < caches.size(); ++i) {
      const Case& c = caches.DenseCase(i);
      if (i < 4) ExpectAccurate(c, all[i]);
      ExpectSameBits(c, caches.Run(i, i + 1, /*findable=*/false)[0], all[i]);
      ExpectSameBits(c, all[i],
                     caches.Run(i, std::min(i + 2, caches.size()), /*findable=*/true)[0]);
    }
  }
}

}  // namespace
}  // namespace attnd::test
