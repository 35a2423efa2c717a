// FP8 pages, and v as a part of k.
#include "attnd/kernels/fp8.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "attnd/kernels/backward_problem.h"
#include "tests/kernels/conformance.h"
#include "tests/support/draw.h"
#include "tests/support/hard_cases.h"
#include "tests/support/patterns.h"

namespace attnd::test {
namespace {

constexpr DType kFp8 = DType::kFloat8E4M3;
constexpr DType kComputedTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

struct QuantizedRows {
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  Bytes widened;
};

QuantizedRows QuantizeHere(DType dtype, const Bytes& data, int64_t dim) {
  const size_t elements = data.size() / SizeOf(dtype);
  QuantizedRows rows = {std::vector<uint8_t>(elements), std::vector<float>(elements / dim), data};
  const Quantization work = {data.data(),
                             rows.codes.data(),
                             rows.scales.data(),
                             static_cast<int32_t>(rows.scales.size()),
                             static_cast<int16_t>(dim),
                             dtype};
  QuantizeOnHost(work);
  WidenOnHost(work, rows.widened.data());
  return rows;
}

// Returns 2^16 elements of every magnitude, in ascending bits or shuffled. For 16 bits, that is
// all.
Bytes EveryMagnitude(DType dtype, bool shuffled) {
  Bytes data;
  for (uint32_t i = 0; i < 1 << 16; ++i) {
    const uint32_t high = (shuffled ? i * 40503 : i) & 0xffff;
    const uint32_t bits = dtype == DType::kFloat32 ? high << 16 | (i * 25173 & 0xffff) : high;
    std::ranges::copy(std::as_bytes(std::span(&bits, 1)).first(SizeOf(dtype)),
                      std::back_inserter(data));
  }
  return data;
}

// With kForks and kUnannounced, all sequences have the pages of the first, and a case needs only
// the first's k and v. Only kForks lets the backend see that.
enum class Sharing { kNone, kForks, kUnannounced };

// Runs problems from dense tensors, or with k and v in FP8 pages that the backend has filled.
class Fp8Runner {
 public:
  explicit Fp8Runner(Backend& backend) : backend_(backend) {}

  template <typename T>
  T* Upload(const std::vector<T>& data) {
    const int64_t bytes = std::ssize(std::as_bytes(std::span(data)));
    std::byte* const place = memory_.emplace_back(backend_.Allocate(bytes + 1).value()).get();
    if (bytes > 0) {
      EXPECT_EQ(backend_.Copy(place, data.data(), bytes), absl::OkStatus());
    }
    return reinterpret_cast<T*>(place);
  }

  template <typename T>
  std::vector<T> Download(const T* from, size_t count) {
    std::vector<T> data(count);
    if (count > 0) {
      EXPECT_EQ(backend_.Copy(data.data(), from, static_cast<int64_t>(count * sizeof(T))),
                absl::OkStatus());
    }
    return data;
  }

  Result Run(const Case& c, bool fp8_pages, Sharing sharing = Sharing::kNone) {
    const Problem problem = c.problem();
    Buffers buffers = {
        .q = Upload(c.q),
        .k = Upload(c.k),
        .v = Upload(c.v),
        .bias = Upload(c.bias),
        .mask = Upload(c.mask),
        .alibi_slopes = Upload(c.spec.options.alibi_slopes),
        .sinks = Upload(c.spec.options.sinks),
        .out = Upload(Bytes(problem.bytes().out, kPoison)),
        .lse = Upload(std::vector<float>(problem.bytes().lse / sizeof(float), NAN)),
        .scales = Upload(std::vector(problem.scales().begin(), problem.scales().end())),
        .key_ranges = Upload(c.key_ranges),
        .block_mask = Upload(c.block_mask),
        .key_indices = Upload(c.key_indices),
        .refused_indices =
            Upload(std::vector(problem.bytes().refused_indices / sizeof(int32_t), kNoKey))};
    if (fp8_pages) FillPages(problem, sharing != Sharing::kNone, buffers);
    if (sharing == Sharing::kUnannounced) buffers.page_table.host_pages = nullptr;
    std::vector<Segment> segments = problem.Segments(buffers);
    for (Segment& segment : segments) {
      segment.scratch = Upload(Bytes(backend_.Plan(segment).value().scratch_bytes, kPoison));
    }
    EXPECT_EQ(backend_.Run(segments), absl::OkStatus());
    return {Download(static_cast<std::byte*>(buffers.out), problem.bytes().out),
            Download(buffers.lse, problem.bytes().lse / sizeof(float))};
  }

 private:
  // Lays the pages out as the server does, in reverse order. All else in the pool reads as NaN.
  // A page that no query sees is absent.
  void FillPages(const Problem& problem, bool forks, Buffers& buffers) {
    const ProblemSpec& spec = problem.spec();
    const std::vector<int64_t>& shape = spec.k.shape;
    std::vector<int64_t> ends = spec.options.cu_seqlens_k;
    if (ends.empty()) ends = CuSeqlens(std::vector(shape[0], shape[1]));
    const int64_t heads = shape.end()[-2], rows = kPageTokens * heads;
    const int64_t dims[] = {shape.back(), spec.v.shape.empty() ? 0 : spec.v.shape.back()};
    const int64_t page_bytes = rows * (dims[0] + dims[1] + 8);
    const int64_t width = CeilDiv<int64_t>(forks ? shape[1] : ends.back(), kPageTokens) + 1;
    table_.assign(width * (std::ssize(ends) - 1), -1);
    auto left = static_cast<int32_t>(forks ? width : width + std::ssize(ends));
    buffers.page_table = {.batch_stride = width, .pool_pages = left, .host_pages = table_.data()};
    auto* const pool = Upload(std::vector<uint8_t>(left * page_bytes, 0xff));
    const auto codes = [&](int64_t page, int part) {
      return pool + page * page_bytes + part * rows * dims[0];
    };
    const auto scales = [&](int64_t page, int part) {
      return reinterpret_cast<float*>(codes(page, 1) + rows * dims[1]) + part * rows;
    };
    std::vector<Quantization> work;
    for (size_t b = 0; b + 1 < ends.size(); ++b) {
      const Band band = problem.BandOf(static_cast<int64_t>(b));
      for (int64_t key = ends[b], place = 0; key < ends[b + 1]; key += kPageTokens, ++place) {
        if (place * kPageTokens >= band.sink_end && (place + 1) * kPageTokens <= band.lower)
          continue;
        const int32_t page = table_[b * width + place] = forks && b > 0 ? table_[place] : --left;
        for (int part = 0; part < 2 && dims[part] > 0 && !(forks && b > 0); ++part) {
          work.push_back(
              {static_cast<const std::byte*>(part == 0 ? buffers.k : buffers.v) +
                   key * heads * dims[part] * SizeOf(spec.k.dtype),
               codes(page, part), scales(page, part),
               static_cast<int32_t>(std::min<int64_t>(kPageTokens, ends[b + 1] - key) * heads),
               static_cast<int16_t>(dims[part]), spec.k.dtype});
        }
      }
    }
    EXPECT_EQ(backend_.Quantize(work), absl::OkStatus());
    buffers.page_table.pages = Upload(table_);
    buffers.page_stride_bytes = page_bytes;
    buffers.k = codes(0, 0);
    buffers.v = codes(0, 1);
    buffers.page_scales = scales(0, 0);
  }

  Backend& backend_;
  std::vector<DeviceMemory> memory_;
  std::vector<int32_t> table_;
};

// Returns the case with the k and v that FP8 pages keep of it.
Case AsStored(Case c) {
  c.k = QuantizeHere(c.spec.k.dtype, c.k, c.spec.k.shape.back()).widened;
  if (!c.v.empty()) c.v = QuantizeHere(c.spec.v.dtype, c.v, c.spec.v.shape.back()).widened;
  return c;
}

TEST(Fp8, EveryCodeHasItsValueAndTiesGoToEven) {
  for (uint8_t code = 0; code < kFp8NaN; ++code) {
    const float value = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
    ASSERT_EQ(Fp8ToFloat(code), value);
    ASSERT_EQ(Fp8ToFloat(code | 0x80), -value);
    ASSERT_EQ(FloatToFp8(-value), code | 0x80);
    const float tie = (value + (code == 0x7e ? 480 : Fp8ToFloat(code + 1))) / 2;
    ASSERT_EQ(FloatToFp8(std::nextafter(tie, 0.0f)), code);
    ASSERT_EQ(FloatToFp8(tie), code + code % 2);
    ASSERT_EQ(FloatToFp8(std::nextafter(tie, INFINITY)), code + 1);
  }
  for (const float value : {NAN, INFINITY, -INFINITY, 1e30f})
    EXPECT_TRUE(std::isnan(Fp8ToFloat(FloatToFp8(value))));
}

TEST(Fp8, StoredValuesAreCloseExactInTheirDTypeAndFiniteJustIfTheyWere) {
  for (const DType dtype : kComputedTypes) {
    for (const int dim : {1, 16}) {
      const Bytes data = EveryMagnitude(dtype, /*shuffled=*/true);
      const QuantizedRows rows = QuantizeHere(dtype, data, dim);
      const std::vector<float> given = ToFloats(dtype, data), kept = ToFloats(dtype, rows.widened);
      for (size_t i = 0; i < given.size(); ++i) {
        const double scale = rows.scales[i / dim];
        ASSERT_EQ(std::exp2(std::ilogb(scale)), scale);
        ASSERT_EQ(std::isnan(kept[i]), !std::isfinite(given[i])) << given[i];
        if (std::isnan(kept[i])) continue;
        ASSERT_EQ(kept[i], Fp8ToFloat(rows.codes[i]) * scale) << given[i];
        ASSERT_LE(std::abs(kept[i] - given[i]),
                  std::max<double>(std::abs(given[i]) / 16.0, scale / 1024));
        ASSERT_TRUE(dim > 1 || scale == 0x1p-126 || std::abs(given[i]) > 224 * scale) << given[i];
      }
    }
  }
}

TEST(Fp8, BadScalesAndValueDimsAreRefused) {
  const auto refusal = [](DType dtype, AttentionOptions options, bool has_v = true) {
    ProblemSpec spec = MakeSpec({.dtype = dtype, .batch = 3, .heads = 2}, std::move(options));
    if (!has_v) spec.v = {};
    return Problem::Create(spec).status().ToString();
  };
  using testing::HasSubstr;
  EXPECT_THAT(refusal(DType::kFloat16, {.k_scale = {1}}), HasSubstr("k_scale: got some"));
  EXPECT_THAT(refusal(kFp8, {.q_scale = {1, 2, 3}}), HasSubstr("q_scale: got 3 values"));
  EXPECT_THAT(refusal(kFp8, {.v_scale = {INFINITY}}), HasSubstr("v_scale: got inf"));
  EXPECT_THAT(refusal(kFp8, {.value_dim = 8, .v_scale = {1}}, false), HasSubstr("v_scale"));
  EXPECT_THAT(refusal(kFp8, {.value_dim = 8}), HasSubstr("v: got a tensor"));
  EXPECT_THAT(refusal(kFp8, {.value_dim = 65}, false), HasSubstr("value_dim: got 65"));
  EXPECT_THAT(refusal(kFp8, {.value_dim = -1}, false), HasSubstr("value_dim: got -1"));
  EXPECT_THAT(BackwardProblem::Create({MakeSpec({.dtype = kFp8})}).status().ToString(),
              HasSubstr("q.dtype: got float8_e4m3fn"));
}

TEST_P(Conformance, Fp8QuantizationHasTheHostsBits) {
  for (const DType dtype : kComputedTypes) {
    for (const int16_t dim : {1, 7, 128, 576}) {
      Bytes data = EveryMagnitude(dtype, /*shuffled=*/dim == 7);
      data.resize(data.size() - data.size() % (size_t{1} * dim * SizeOf(dtype)));
      const QuantizedRows expected = QuantizeHere(dtype, data, dim);
      Fp8Runner runner(backend());
      const Quantization work = {runner.Upload(data),
                                 runner.Upload(std::vector<uint8_t>(expected.codes.size())),
                                 runner.Upload(std::vector<float>(expected.scales.size())),
                                 static_cast<int32_t>(expected.scales.size()),
                                 dim,
                                 dtype};
      ASSERT_EQ(backend().Quantize({&work, 1}), absl::OkStatus());
      EXPECT_TRUE(runner.Download(work.codes, expected.codes.size()) == expected.codes)
          << Name(dtype) << " " << dim;
      EXPECT_TRUE(runner.Download(work.scales, expected.scales.size()) == expected.scales)
          << Name(dtype) << " " << dim;
    }
  }
}

// With one key, out is that key's v.
TEST_P(Conformance, Fp8PagesGiveEveryStoredValue) {
  for (const DType dtype : kComputedTypes) {
    Case c = RandomCase({dtype, 1, 1, 1, 512, 512, 16, 128}, {.scale = 0});
    c.v = EveryMagnitude(dtype, /*shuffled=*/true);
    if (dtype != DType::kFloat16) {  // The accuracy rule leaves out the ends of these ranges.
      Edit(c.spec.v, c.v, [](Place, float x) {
        return std::isfinite(x) && std::abs(x) > 0x1p60f ? x * 0x1p-68f : x;
      });
    }
    const std::vector<float> expected = ToFloats(dtype, AsStored(c).v);
    const std::vector<float> got =
        ToFloats(dtype, Fp8Runner(backend()).Run(c, /*fp8_pages=*/true).out);
    EXPECT_THAT(got, testing::Pointwise(testing::NanSensitiveFloatEq(), expected)) << Name(dtype);
  }
}

TEST_P(Conformance, Fp8PagesAreAccurateOverTheirStoredValues) {
  for (uint64_t seed = 0; seed < 90; ++seed) {
    if (!TakeNext()) continue;
    Case c = DrawCase(seed, {.max_length = 300, .max_head_dim = seed % 8 == 0 ? kMaxHeadDim : 256});
    // Neighbouring rows get different scales.
    for (const auto& [spec, data] : {std::pair(&c.spec.k, &c.k), {&c.spec.v, &c.v}}) {
      Edit(*spec, *data, [](Place at, float x) {
        return std::ldexp(x, -static_cast<int>((at.token + 2 * at.head) % 5));
      });
    }
    if (seed % 3 == 0) c = WithValueInKey(c);
    const Result result = Fp8Runner(backend()).Run(c, /*fp8_pages=*/true);
    const Case stored = AsStored(c);
    ExpectAccurate(stored, result);
    if (!GetParam().is_gpu) ExpectSameBits(stored, Fp8Runner(backend()).Run(stored, false), result);
  }
}

TEST_P(Conformance, Fp8PagesOfTheHardCasesAreAccurate) {
  for (const HardCases& kind : AllHardCases()) {
    if (kind.large) continue;
    SCOPED_TRACE(kind.name);
    for (const Case& c : kind.make()) {
      Case stored = AsStored(c);
      stored.max_out_error.reset();  // Rounding undoes the ties that it rests on.
      if (TakeNext()) ExpectAccurate(stored, Fp8Runner(backend()).Run(c, /*fp8_pages=*/true));
    }
  }
}

TEST_P(Conformance, Fp8PagesThatForksShareGiveTheSameBits) {
  for (const int64_t dim : {64, 128, 256, 576}) {
    if (!TakeNext()) continue;
    const DType dtype = dim == 128 ? DType::kBFloat16 : DType::kFloat16;
    Case c = RandomCase({dtype, 3, 1, 3333, 8, 2, dim, std::min<int64_t>(dim, 512)});
    for (Bytes* data : {&c.k, &c.v}) {
      std::memcpy(data->data() + data->size() / 3, data->data(), data->size() / 3);
      std::memcpy(data->data() + data->size() / 3 * 2, data->data(), data->size() / 3);
    }
    const Result apart = Fp8Runner(backend()).Run(c, /*fp8_pages=*/true);
    ExpectAccurate(AsStored(c), apart);
    ExpectSameBits(c, apart, Fp8Runner(backend()).Run(c, /*fp8_pages=*/true, Sharing::kForks));
  }
}

// These shapes reach each Hopper kernel for FP8 pages. In the batch, a block takes many items and
// folds their splits.
TEST_P(Conformance, Fp8PagesGiveASequenceTheSameBitsAloneAndInABatch) {
  if (!GetParam().is_gpu) GTEST_SKIP() << "the CPU has the bits of widened inputs";
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int64_t dim : {48, 128, 256}) {
      for (const int64_t q_len : {1, 23}) {
        const bool windowed = (dtype == DType::kFloat16) == (q_len == 1);
        Case c = RandomCase(
            {dtype, 1, q_len, 4500, 6, 2, dim},
            {.causal = true, .window_left = windowed ? 4200 : kUnbounded, .sink_tokens = 3});
        // Some rows have scales that the quick way of widening can't take.
        Edit(c.spec.v, c.v, [&](Place at, float x) {
          return at.token % 97 != 0 ? x : std::ldexp(x, dtype == DType::kFloat16 ? -20 : 15);
        });
        const Result alone = Fp8Runner(backend()).Run(c, /*fp8_pages=*/true);
        ExpectAccurate(AsStored(c), alone);

        constexpr int kBatch = 260;
        const auto repeated = [](const auto& one) {
          auto all = one;
          for (int i = 1; i < kBatch; ++i) all.insert(all.end(), one.begin(), one.end());
          return all;
        };
        c.spec.q.shape[0] = c.spec.k.shape[0] = c.spec.v.shape[0] = kBatch;
        c.q = repeated(c.q);
        ExpectSameBits(c, {repeated(alone.out), repeated(alone.lse)},
                       Fp8Runner(backend()).Run(c, /*fp8_pages=*/true, Sharing::kUnannounced));
      }
    }
  }
}

// This reaches each Hopper kernel for FP8, and is short enough for compute-sanitizer's racecheck.
TEST_P(Conformance, Fp8OverAFewTilesIsAccurate) {
  for (const int64_t dim : {64, 128, 256}) {
    if (!TakeNext()) continue;
    for (const int64_t q_len : {1, 70}) {
      const Case c = RandomCase({DType::kBFloat16, 1, q_len, 400, 1, 1, dim}, {.causal = true});
      ExpectAccurate(AsStored(c), Fp8Runner(backend()).Run(c, /*fp8_pages=*/true));
    }
    if (dim == 64) continue;
    Case request = RandomCase({kFp8, 1, 70, 400, 1, 1, dim}, {.causal = true, .k_scale = {-1}});
    const auto to_whole = [](Place, float x) { return std::round(x); };  // The scores are exact.
    Edit(request.spec.q, request.q, to_whole);
    Edit(request.spec.k, request.k, to_whole);
    ExpectAccurate(request);
  }
}

TEST_P(Conformance, ValueInKeyHasTheBitsOfASeparateV) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    if (!TakeNext()) continue;
    Case whole = seed % 7 == 0 ? RandomCase({kComputedTypes[seed % 3], 2, 3, 200, 16, 1, 576, 512})
                               : DrawCase(seed, {.max_length = 300});
    const Case c = WithValueInKey(whole);
    const int64_t size = SizeOf(c.spec.k.dtype);
    whole.spec.v.shape.back() = c.spec.options.value_dim;
    whole.v.clear();
    for (auto row = c.k.begin(); row != c.k.end(); row += c.spec.k.shape.back() * size) {
      whole.v.insert(whole.v.end(), row, row + c.spec.options.value_dim * size);
    }
    const Result result = Fp8Runner(backend()).Run(c, /*fp8_pages=*/false);
    ExpectSameBits(whole, RunDense(whole), result);
    ExpectAccurate(c, result);
  }
}

}  // namespace
}  // namespace attnd::test
