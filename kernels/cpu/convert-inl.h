// Moves rows between tensors and float32 tiles. Nothing outside a row is read or written.
#if defined(ATTND_CPU_CONVERT_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)  // Once for each Highway target.
#ifdef ATTND_CPU_CONVERT_INL_H_
#undef ATTND_CPU_CONVERT_INL_H_
#else
#define ATTND_CPU_CONVERT_INL_H_
#endif

#include <cstddef>
#include <cstdint>
#include <span>

#include "attnd/kernels/dtype.h"
#include "attnd/kernels/fp8.h"
#include "hwy/highway.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

using Words = hn::RebindToUnsigned<Floats>;
using HalfWords = hn::Rebind<uint16_t, Floats>;
using Halves = hn::Rebind<hwy::float16_t, Floats>;

// Elsewhere Highway emulates the conversion, and loses infinities and NaN.
inline constexpr bool kHasFloat16Conversion = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 ||
                                              (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64);

HWY_INLINE const std::byte* ElementAt(const void* data, DType dtype, int64_t index) {
  return static_cast<const std::byte*>(data) + index * SizeOf(dtype);
}

// to[i] = data[first + i], for i in [0, size).
HWY_INLINE void ReadRow(DType dtype, const void* data, int64_t first, int size, float* to) {
  int i = 0;
  if (dtype == DType::kFloat32) {
    const float* from = static_cast<const float*>(data) + first;
    for (; i + kLanes <= size; i += kLanes) Write(Read(from + i), to + i);
  } else if (dtype == DType::kBFloat16) {
    const uint16_t* from = static_cast<const uint16_t*>(data) + first;
    for (; i + kLanes <= size; i += kLanes) {
      const auto words = hn::PromoteTo(Words(), hn::LoadU(HalfWords(), from + i));
      Write(hn::BitCast(Floats(), hn::ShiftLeft<16>(words)), to + i);
    }
  } else if (dtype == DType::kBool) {
    const uint8_t* from = static_cast<const uint8_t*>(data) + first;
    for (; i + kLanes <= size; i += kLanes) {
      const auto bytes = hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<uint8_t, Floats>(), from + i));
      Write(hn::ConvertTo(Floats(), hn::Min(bytes, hn::Set(Ints(), 1))), to + i);
    }
  } else if constexpr (kHasFloat16Conversion) {
    const uint16_t* from = static_cast<const uint16_t*>(data) + first;
    for (; i + kLanes <= size; i += kLanes) {
      const auto halves = hn::BitCast(Halves(), hn::LoadU(HalfWords(), from + i));
      Write(hn::PromoteTo(Floats(), halves), to + i);
    }
  }
  if (i < size) ToFloat(dtype, ElementAt(data, dtype, first + i), std::span(to + i, size - i));
}

// to[i] = scale * (the value of the FP8 code codes[i]), for i in [0, size).
HWY_INLINE void WidenRow(const std::byte* codes, float scale, int size, float* to) {
  const auto* const from = reinterpret_cast<const uint8_t*>(codes);
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const auto code = hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<uint8_t, Floats>(), from + i));
    const auto magnitude = hn::And(code, hn::Set(Ints(), 0x7f));
    const Vector subnormal = hn::Mul(hn::ConvertTo(Floats(), magnitude), Splat(0x1p-9f));
    auto bits = hn::Add(hn::ShiftLeft<20>(magnitude), hn::Set(Ints(), (127 - 7) << 23));
    bits =
        hn::IfThenElse(hn::Lt(magnitude, hn::Set(Ints(), 8)), hn::BitCast(Ints(), subnormal), bits);
    bits = hn::IfThenElse(hn::Eq(magnitude, hn::Set(Ints(), kFp8NaN)), hn::Set(Ints(), 0x7fc00000),
                          bits);
    bits = hn::Or(bits, hn::ShiftLeft<24>(hn::Xor(code, magnitude)));
    Write(hn::Mul(hn::BitCast(Floats(), bits), Splat(scale)), to + i);
  }
  for (; i < size; ++i) to[i] = Fp8ToFloat(from[i]) * scale;
}

// data[first + i] = from[i] / divisor, for i in [0, size), rounded to nearest even.
inline void WriteRow(const float* from, float divisor, int size, DType dtype, void* data,
                     int64_t first) {
  const Vector divisors = Splat(divisor);
  int i = 0;
  if (dtype == DType::kFloat32) {
    float* to = static_cast<float*>(data) + first;
    for (; i + kLanes <= size; i += kLanes) Write(hn::Div(Read(from + i), divisors), to + i);
  } else if (dtype == DType::kBFloat16) {
    uint16_t* to = static_cast<uint16_t*>(data) + first;
    for (; i + kLanes <= size; i += kLanes) {
      const Vector x = hn::Div(Read(from + i), divisors);
      const Vector quiet_nan = hn::BitCast(Floats(), hn::Set(Words(), 0x7fc00000));
      const auto bits = hn::BitCast(Words(), hn::IfThenElse(hn::Eq(x, x), x, quiet_nan));
      const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
      const auto high = hn::ShiftRight<16>(hn::Add(bits, hn::Add(odd, hn::Set(Words(), 0x7fff))));
      hn::StoreU(hn::DemoteTo(HalfWords(), hn::BitCast(Ints(), high)), HalfWords(), to + i);
    }
  } else if constexpr (kHasFloat16Conversion) {
    uint16_t* to = static_cast<uint16_t*>(data) + first;
    for (; i + kLanes <= size; i += kLanes) {
      const auto halves = hn::DemoteTo(Halves(), hn::Div(Read(from + i), divisors));
      hn::StoreU(hn::BitCast(HalfWords(), halves), HalfWords(), to + i);
    }
  }
  for (; i < size; ++i) {
    const float x = from[i] / divisor;
    FromFloat(dtype, {&x, 1}, static_cast<std::byte*>(data) + (first + i) * SizeOf(dtype));
  }
}

#if HWY_TARGET != HWY_SCALAR
// A vector whose blocks of 128 bits lie `stride` elements apart in memory.
template <typename D>
HWY_INLINE hn::Vec<D> GatherBlocks(D d, const hn::TFromD<D>* from, ptrdiff_t stride) {
  constexpr ptrdiff_t kBlocks = sizeof(hn::Vec<D>) / 16;
  if constexpr (kBlocks == 1) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, GatherBlocks(half, from + kBlocks / 2 * stride, stride),
                       GatherBlocks(half, from, stride));
  }
}

// Transposes 4 columns of as many rows as `d` has lanes.
template <typename D>
HWY_INLINE void TransposeBlock(D d, const float* from, ptrdiff_t from_stride, float* to,
                               ptrdiff_t to_stride) {
  const auto r0 = GatherBlocks(d, from, 4 * from_stride);
  const auto r1 = GatherBlocks(d, from + from_stride, 4 * from_stride);
  const auto r2 = GatherBlocks(d, from + 2 * from_stride, 4 * from_stride);
  const auto r3 = GatherBlocks(d, from + 3 * from_stride, 4 * from_stride);
  const auto even_left = hn::InterleaveLower(d, r0, r2);
  const auto odd_left = hn::InterleaveLower(d, r1, r3);
  const auto even_right = hn::InterleaveUpper(d, r0, r2);
  const auto odd_right = hn::InterleaveUpper(d, r1, r3);
  hn::StoreU(hn::InterleaveLower(d, even_left, odd_left), d, to);
  hn::StoreU(hn::InterleaveUpper(d, even_left, odd_left), d, to + to_stride);
  hn::StoreU(hn::InterleaveLower(d, even_right, odd_right), d, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(d, even_right, odd_right), d, to + 3 * to_stride);
}
#endif

// to[column][row] = from[row][column], in blocks of 4 x 4: both sizes are rounded up to that.
inline void Transpose(const float* from, ptrdiff_t from_stride, int rows, int columns, float* to,
                      ptrdiff_t to_stride) {
#if HWY_TARGET == HWY_SCALAR
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
#else
  const auto transpose_rows = [&](auto d, int row) HWY_ATTR {
    for (int column = 0; column < columns; column += 4) {
      TransposeBlock(d, from + row * from_stride + column, from_stride,
                     to + column * to_stride + row, to_stride);
    }
  };
  int row = 0;
  for (; row + kLanes <= rows; row += kLanes) transpose_rows(Floats(), row);
  for (; row < rows; row += 4) transpose_rows(hn::Full128<float>(), row);
#endif
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
