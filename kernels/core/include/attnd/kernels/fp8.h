// Defines FP8 (e4m3fn) and the scales that go with it. The CPU and the GPUs all run this code, so
// they store the same bits.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "attnd/kernels/band.h"
#include "attnd/kernels/dtype.h"

namespace attnd {

inline constexpr uint8_t kFp8NaN = 0x7f;

ATTND_HOST_DEVICE float Fp8ToFloat(uint8_t code) {
  const uint32_t magnitude = code & 0x7fu;
  const float value = magnitude == kFp8NaN ? NAN
                      : magnitude < 8      ? static_cast<float>(magnitude) * 0x1p-9f
                                      : std::bit_cast<float>((magnitude << 20) + ((127 - 7) << 23));
  return code == magnitude ? value : -value;
}

// Rounds to nearest even. A value that rounds past 448 becomes NaN, since there is no infinity.
ATTND_HOST_DEVICE uint8_t FloatToFp8(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const auto size = std::bit_cast<float>(magnitude);
  // The last place of a sum with 2^14 is 2^-9, which is the step between subnormal values.
  const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0x1p14f) & 0xff;
  const uint32_t normal = (magnitude - ((127 - 7) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const uint32_t code = size < 0x1p-6f ? subnormal : normal < kFp8NaN ? normal : kFp8NaN;
  return static_cast<uint8_t>(code | (bits >> 24 & 0x80));
}

// An Fp8Quantizer rounds one *row*, which is one head of one token. The row's scale is the least
// power of two, from 2^-126 up, that brings its finite elements within 448. Each product of a code
// and that scale is exact in the row's dtype.
class Fp8Quantizer {
 public:
  // Returns a number that grows with |value|, or 0 if the value is not finite.
  ATTND_HOST_DEVICE static int32_t Magnitude(float value) {
    const int32_t bits = std::bit_cast<int32_t>(value) & 0x7fffffff;
    return bits < 0x7f800000 ? bits : 0;
  }

  // `largest` is the row's largest Magnitude().
  ATTND_HOST_DEVICE Fp8Quantizer(DType dtype, int32_t largest)
      // 448 is 1.75 * 2^8, and the sum carries into the exponent past a mantissa of 1.75.
      : exponent_(Max(1, ((largest + 0x1fffff) >> 23) - 8)),
        // At the top of the dtype's range, 256 times the scale would be infinite.
        most_(exponent_ == 127 + (dtype == DType::kFloat16 ? 8 : 120) ? 240 : 448) {}

  ATTND_HOST_DEVICE float scale() const { return std::bit_cast<float>(exponent_ << 23); }

  ATTND_HOST_DEVICE uint8_t Encode(float value) const {
    const float scaled = value * std::bit_cast<float>((254 - exponent_) << 23);
    if (!(std::fabs(scaled) < INFINITY)) return kFp8NaN;
    return FloatToFp8(scaled > most_ ? most_ : scaled < -most_ ? -most_ : scaled);
  }

 private:
  int32_t exponent_;  // Of the scale, with float32's bias.
  float most_;
};

// A Quantization turns dense rows into dense rows of codes, and one scale for each. Its pointers
// address the memory of the device that runs it, and are aligned to their elements.
struct Quantization {
  const void* from = nullptr;
  uint8_t* codes = nullptr;
  float* scales = nullptr;
  int32_t rows = 0;
  int16_t dim = 0;  // At most kMaxHeadDim.
  DType dtype = DType::kFloat32;
};

// Runs a quantization in host memory, on the calling thread.
void QuantizeOnHost(const Quantization& work);

// Writes the values that the codes and the scales of `work` stand for, in its dtype. All of them
// lie in host memory.
void WidenOnHost(const Quantization& work, void* to);

}  // namespace attnd
