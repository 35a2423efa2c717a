// Loads, swizzles, descriptors, fragments and stores, on small integers that nothing rounds.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "attnd/kernels/cuda_handles.h"
#include "kernels/cuda/plan/layout.h"
#include "kernels/cuda/sm90/tensor_maps.h"
#include "tests/kernels/cuda/probes.h"
#include "tests/support/case.h"
#include "tests/support/gpu.h"

namespace attnd::gpu {
namespace {

class TilePrimitives : public testing::TestWithParam<Probe> {
 protected:
  void SetUp() override {
    int major = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
    if (major == 9) return;
    ASSERT_FALSE(major == 0 && test::GpuIsRequired()) << "no GPU was found";
    GTEST_SKIP() << "no Hopper GPU";
  }

  // Pinned, and so visible to the device. As many bytes again follow it, which read as NaN.
  std::byte* Share(const test::Bytes& data) {
    std::byte* memory = memories_.emplace_back(MakePinnedMemory(2 * data.size()).value()).get();
    std::memcpy(memory, data.data(), data.size());
    std::memset(memory + data.size(), 0xff, data.size());
    return memory;
  }

  void ExpectExactProduct(int64_t rows, int64_t keys, int64_t dim) {
    constexpr DType kType = DType::kBFloat16;
    constexpr float kScale = -0.5;
    test::Case c = test::RandomCase(
        {.dtype = kType, .q_len = rows, .kv_len = keys, .head_dim = dim}, {.scale = kScale});
    const auto sign = [](test::Place, float x) { return x < 0 ? -1.0f : 1.0f; };
    test::Edit(c.spec.q, c.q, sign);
    test::Edit(c.spec.k, c.k, sign);
    test::Edit(c.spec.v, c.v, sign);

    const std::vector<float> q = test::ToFloats(kType, c.q), k = test::ToFloats(kType, c.k),
                             v = test::ToFloats(kType, c.v);
    std::vector<float> product(rows * dim);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t key = 0; key < keys; ++key) {
        float score = 0;
        for (int64_t i = 0; i < dim; ++i) score += kScale * q[row * dim + i] * k[key * dim + i];
        for (int64_t i = 0; i < dim; ++i) product[row * dim + i] += score * v[key * dim + i];
      }
    }
    const test::Bytes expected = test::FromFloats(kType, product);

    std::byte* out = Share(test::Bytes(expected.size()));
    SegmentPlan plan = {LayOutSegment(
        c.problem().Segments({.q = Share(c.q), .k = Share(c.k), .v = Share(c.v), .out = out})[0],
        {.tile_rows = kProbeRows}, 0, {})};
    ASSERT_TRUE(sm90::EncodeTensorMaps({.tile_keys = kProbeKeys}, std::span(&plan, 1)).ok());
    ASSERT_EQ(RunProbe(GetParam(), plan), cudaSuccess);
    EXPECT_EQ(test::ToFloats(kType, {out, expected.size()}), test::ToFloats(kType, expected));
    for (const float after : test::ToFloats(kType, {out + expected.size(), expected.size()}))
      ASSERT_TRUE(std::isnan(after));
  }

 private:
  std::vector<PinnedMemory> memories_;
};

TEST_P(TilePrimitives, MultiplyWholeTilesExactly) {
  ExpectExactProduct(kProbeRows, kProbeKeys, kProbeDim);
}

TEST_P(TilePrimitives, ReadZerosAndWriteNothingOutsideTheTensor) { ExpectExactProduct(37, 43, 72); }

INSTANTIATE_TEST_SUITE_P(, TilePrimitives,
                         testing::Values(Probe::kWgmmaFromShared, Probe::kWgmmaFromRegisters,
                                         Probe::kMmaSync));

}  // namespace
}  // namespace attnd::gpu
