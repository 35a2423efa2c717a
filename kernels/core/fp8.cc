#include "attnd/kernels/fp8.h"

#include <algorithm>
#include <cstddef>
#include <span>

#include "attnd/kernels/problem.h"

namespace attnd {

void QuantizeOnHost(const Quantization& work) {
  float values[kMaxHeadDim];
  const std::span<float> row(values, work.dim);
  for (int64_t i = 0; i < work.rows; ++i) {
    ToFloat(work.dtype,
            static_cast<const std::byte*>(work.from) + i * work.dim * SizeOf(work.dtype), row);
    int32_t largest = 0;
    for (const float value : row) largest = Max(largest, Fp8Quantizer::Magnitude(value));
    const Fp8Quantizer quantizer(work.dtype, largest);
    work.scales[i] = quantizer.scale();
    std::ranges::transform(row, work.codes + i * work.dim,
                           [&](float value) { return quantizer.Encode(value); });
  }
}

void WidenOnHost(const Quantization& work, void* to) {
  float values[kMaxHeadDim];
  const std::span<float> row(values, work.dim);
  for (int64_t i = 0; i < work.rows; ++i) {
    ToFloat(DType::kFloat8E4M3, work.codes + i * work.dim, row);
    for (float& value : row) value *= work.scales[i];
    FromFloat(work.dtype, row, static_cast<std::byte*>(to) + i * work.dim * SizeOf(work.dtype));
  }
}

}  // namespace attnd
