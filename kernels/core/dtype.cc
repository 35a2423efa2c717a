#include "attnd/kernels/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "attnd/kernels/fp8.h"

namespace attnd {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are little-endian bytes");
static_assert(std::ranges::all_of(kDTypeTable, [](const DTypeInfo& row) {
  return &InfoOf(row.dtype) == &row && SizeOf(row.dtype) == row.bytes;
}));

float BFloat16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t FloatToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

float Float16ToFloat(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16;
  const uint32_t magnitude = uint32_t{bits & 0x7fffu} << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | magnitude | 0x7f800000);
  // The fields are in place, and the product moves the exponent's bias from 15 to 127.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112f;
}

uint16_t FloatToFloat16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float magnitude = std::abs(value);
  uint32_t half = 0;
  if (std::isnan(value)) {
    half = 0x7e00;
  } else if (magnitude >= 65520.0f) {  // Halfway between the largest float16 and 2^16.
    half = 0x7c00;
  } else if (magnitude < 0x1p-14f) {  // Subnormal: a count of 2^-24.
    half = static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24f));
  } else {
    const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
    half = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
  return static_cast<uint16_t>(sign | half);
}

template <typename Stored, typename Convert>
void Read(const void* from, std::span<float> to, Convert convert) {
  for (size_t i = 0; i < to.size(); ++i) {
    Stored stored;
    std::memcpy(&stored, static_cast<const char*>(from) + i * sizeof(Stored), sizeof(Stored));
    to[i] = convert(stored);
  }
}

template <typename Convert>
void Write(std::span<const float> from, void* to, Convert convert) {
  for (size_t i = 0; i < from.size(); ++i) {
    const auto stored = convert(from[i]);
    std::memcpy(static_cast<char*>(to) + i * sizeof(stored), &stored, sizeof(stored));
  }
}

}  // namespace

std::optional<DType> ParseDType(std::string_view name) {
  for (const DTypeInfo& row : kDTypeTable) {
    if (name == row.name || name == row.short_name) return row.dtype;
  }
  return std::nullopt;
}

void ToFloat(DType dtype, const void* from, std::span<float> to) {
  switch (dtype) {
    case DType::kFloat32:
      return Read<float>(from, to, [](float x) { return x; });
    case DType::kFloat16:
      return Read<uint16_t>(from, to, [](uint16_t x) { return Float16ToFloat(x); });
    case DType::kBFloat16:
      return Read<uint16_t>(from, to, [](uint16_t x) { return BFloat16ToFloat(x); });
    case DType::kBool:
      return Read<uint8_t>(from, to, [](uint8_t x) { return x != 0 ? 1.0f : 0.0f; });
    case DType::kFloat8E4M3:
      return Read<uint8_t>(from, to, [](uint8_t x) { return Fp8ToFloat(x); });
    case DType::kInt32:
      return Read<int32_t>(from, to, [](int32_t x) { return static_cast<float>(x); });
  }
}

void FromFloat(DType dtype, std::span<const float> from, void* to) {
  switch (dtype) {
    case DType::kFloat32:
      return Write(from, to, [](float x) { return x; });
    case DType::kFloat16:
      return Write(from, to, [](float x) { return FloatToFloat16(x); });
    case DType::kBFloat16:
      return Write(from, to, [](float x) { return FloatToBFloat16(x); });
    case DType::kBool:
      return Write(from, to, [](float x) { return static_cast<uint8_t>(x != 0); });
    case DType::kFloat8E4M3:
      return Write(from, to, [](float x) { return FloatToFp8(x); });
    case DType::kInt32:
      return Write(from, to, [](float x) { return static_cast<int32_t>(std::lrint(x)); });
  }
}

}  // namespace attnd
