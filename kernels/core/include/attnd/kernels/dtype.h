// Describes the element types, and converts between them and float.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace attnd {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kBool, kFloat8E4M3, kInt32 };

struct DTypeInfo {
  DType dtype;
  const char* name;
  const char* short_name;
  int bytes;
  double epsilon;  // The distance from 1 to the next larger value.
};

// The table of dtypes has one row for each, in the order of the enum.
inline constexpr DTypeInfo kDTypeTable[] = {{DType::kFloat32, "float32", "fp32", 4, 0x1p-23},
                                            {DType::kFloat16, "float16", "fp16", 2, 0x1p-10},
                                            {DType::kBFloat16, "bfloat16", "bf16", 2, 0x1p-7},
                                            {DType::kBool, "bool", "bool", 1, 1},
                                            {DType::kFloat8E4M3, "float8_e4m3fn", "fp8", 1, 0x1p-3},
                                            {DType::kInt32, "int32", "int32", 4, 1}};

constexpr const DTypeInfo& InfoOf(DType dtype) { return kDTypeTable[static_cast<int>(dtype)]; }

// GPU code calls this too, and can't read the table. So the sizes are packed into one constant.
constexpr int SizeOf(DType dtype) {
  constexpr uint64_t kSizes = [] {
    uint64_t sizes = 0;
    for (const DTypeInfo& row : kDTypeTable) {
      sizes |= static_cast<uint64_t>(row.bytes) << 4 * static_cast<int>(row.dtype);
    }
    return sizes;
  }();
  return static_cast<int>(kSizes >> 4 * static_cast<int>(dtype) & 15);
}

constexpr const char* Name(DType dtype) { return InfoOf(dtype).name; }
constexpr double Epsilon(DType dtype) { return InfoOf(dtype).epsilon; }

// Returns whether kernels compute in this dtype: float32, float16 or bfloat16.
constexpr bool IsComputed(DType dtype) { return dtype <= DType::kBFloat16; }

// Returns the dtype that has this name or short name.
std::optional<DType> ParseDType(std::string_view name);

// Reads `to.size()` elements, exactly unless they are integers past 2^24. A bool becomes 0 or 1.
// `from` need not be aligned.
void ToFloat(DType dtype, const void* from, std::span<float> to);

// Writes `from.size()` elements, rounded to nearest even. `to` need not be aligned.
void FromFloat(DType dtype, std::span<const float> from, void* to);

}  // namespace attnd
