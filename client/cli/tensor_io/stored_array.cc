#include "client/cli/tensor_io/stored_array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"

namespace attnd::cli {
namespace {

constexpr size_t kMaxRank = 32;

int64_t ElementBytes(const StoredArray& array) {
  if (array.integer_bytes > 0) return array.integer_bytes;
  return array.dtype ? SizeOf(*array.dtype) : int64_t{sizeof(double)};
}

// Where the element with a row-major index lies in Fortran order.
int64_t FortranIndex(const std::vector<int64_t>& shape, int64_t index) {
  int64_t stored = 0;
  for (auto axis = shape.rbegin(); axis != shape.rend(); ++axis) {
    stored = stored * *axis + index % *axis;
    index /= *axis;
  }
  return stored;
}

using Element = std::array<std::byte, sizeof(double)>;

Element ReadElement(const StoredArray& array, int64_t index) {
  const int64_t size = ElementBytes(array);
  if (array.fortran_order) index = FortranIndex(array.shape, index);
  Element element{};
  std::memcpy(element.data(), array.data.data() + index * size, size);
  if (array.big_endian) std::reverse(element.begin(), element.begin() + size);
  return element;
}

double ValueOf(std::optional<DType> dtype, const void* element) {
  if (!dtype) return std::bit_cast<double>(*static_cast<const Element*>(element));
  float value = 0;
  ToFloat(*dtype, element, {&value, 1});
  return value;
}

// Works as Decode(). It raises each finite value that it converts to at least `lowest`.
absl::StatusOr<client::Tensor> Convert(const StoredArray& array, std::optional<DType> dtype,
                                       double lowest) {
  if (array.integer_bytes > 0) {
    return absl::InvalidArgumentError("it holds integers (" + Quoted(array.type_name) +
                                      "), as only a mask may; expected floating-point numbers");
  }
  if (!dtype || array.dtype == DType::kBool) dtype = array.dtype;
  if (!dtype) {
    return absl::InvalidArgumentError(
        "it holds float64, which attnd does not compute; pass --dtype to convert it");
  }
  ATTND_ASSIGN_OR_RETURN(client::Tensor tensor, client::Tensor::Allocate({*dtype, array.shape}));
  std::byte* to = tensor.mutable_data().data();
  if (dtype == array.dtype && !array.big_endian && !array.fortran_order) {
    std::ranges::copy(std::as_bytes(std::span(array.data)), to);
    return tensor;
  }
  const int64_t count = std::ssize(array.data) / ElementBytes(array);
  for (int64_t i = 0; i < count; ++i, to += SizeOf(*dtype)) {
    const Element element = ReadElement(array, i);
    if (dtype == array.dtype) {
      std::memcpy(to, element.data(), SizeOf(*dtype));
      continue;
    }
    const double value = ValueOf(array.dtype, &element);
    const auto narrowed = static_cast<float>(std::isinf(value) ? value : std::max(value, lowest));
    FromFloat(*dtype, {&narrowed, 1}, to);
    if (std::isfinite(value) && !std::isfinite(ValueOf(dtype, to))) {
      return absl::InvalidArgumentError(
          absl::StrCat("element ", i, " is ", value, ", past the range of ", Name(*dtype)));
    }
  }
  return tensor;
}

}  // namespace

absl::StatusOr<int64_t> StoredBytes(const StoredArray& array) {
  if (array.shape.size() > kMaxRank) {
    return absl::InvalidArgumentError(
        absl::StrCat("the shape has ", array.shape.size(), " axes, expected at most ", kMaxRank));
  }
  ATTND_ASSIGN_OR_RETURN(const int64_t elements, ByteSize({DType::kBool, array.shape}, "array"));
  return elements * ElementBytes(array);
}

absl::StatusOr<client::Tensor> Decode(const StoredArray& array, std::optional<DType> dtype) {
  return Convert(array, dtype, -DBL_MAX);
}

absl::StatusOr<client::Tensor> DecodeBias(const StoredArray& array, bool may_convert) {
  return may_convert && !array.dtype ? Convert(array, DType::kFloat32, -FLT_MAX) : Decode(array);
}

absl::StatusOr<client::Tensor> DecodeMask(const StoredArray& array) {
  if (array.dtype == DType::kBool) return Decode(array);
  ATTND_ASSIGN_OR_RETURN(client::Tensor mask,
                         client::Tensor::Allocate({DType::kBool, array.shape}));
  const bool integers = array.integer_bytes > 0;
  const std::span<std::byte> visible = mask.mutable_data();
  for (int64_t i = 0; i < std::ssize(visible); ++i) {
    const Element element = ReadElement(array, i);
    const double value = integers ? static_cast<double>(std::bit_cast<uint64_t>(element))
                                  : ValueOf(array.dtype, &element);
    if (value != 0 && value != 1) {
      return absl::InvalidArgumentError(absl::StrCat(
          "element ", i, " is neither 0 nor 1, expected a mask with 1 where a key is visible",
          integers ? "" : "; pass an additive mask, such as one of 0 and -inf, with --bias"));
    }
    visible[i] = static_cast<std::byte>(value == 1);
  }
  if (!integers && !visible.empty() && std::ranges::count(visible, std::byte{1}) == 0) {
    return absl::InvalidArgumentError(
        "it holds only floating-point zeros, which hide every key as a mask, and none as an "
        "additive mask; save it as bool for the first, or pass it with --bias for the second");
  }
  return mask;
}

absl::StatusOr<client::Tensor> DecodePositions(const StoredArray& array) {
  if (array.integer_bytes == 0) {
    return absl::InvalidArgumentError("it holds " + Quoted(array.type_name) +
                                      ", expected integers, which are the positions of keys");
  }
  ATTND_ASSIGN_OR_RETURN(client::Tensor positions,
                         client::Tensor::Allocate({DType::kInt32, array.shape}));
  const bool is_signed = array.type_name.find_first_of("uU") == std::string::npos;
  const int spare_bits = is_signed ? 64 - 8 * array.integer_bytes : 0;
  for (int64_t i = 0; i < std::ssize(array.data) / array.integer_bytes; ++i) {
    const int64_t value = std::bit_cast<int64_t>(ReadElement(array, i)) << spare_bits >> spare_bits;
    if (value < (is_signed ? INT32_MIN : 0) || value > INT32_MAX) {
      return absl::InvalidArgumentError(absl::StrCat("element ", i, " is past the range of int32"));
    }
    const auto narrowed = static_cast<int32_t>(value);
    std::memcpy(&positions.mutable_data()[i * sizeof(narrowed)], &narrowed, sizeof(narrowed));
  }
  return positions;
}

std::string Quoted(std::string_view text) {
  constexpr size_t kMostShown = 40;
  return absl::StrCat("'", absl::CHexEscape(std::string(text.substr(0, kMostShown))),
                      text.size() > kMostShown ? "...'" : "'");
}

absl::Status PrefixError(const std::string& place, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(place, ": ", status.message())};
}

absl::Status PickleError() {
  return absl::InvalidArgumentError(
      "it is a Python pickle, as torch.save writes, which only Python can load; save the tensors "
      "with safetensors.torch.save_file or numpy.savez");
}

uint64_t ReadLittleEndian(std::string_view bytes) {
  uint64_t value = 0;
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

std::string WriteLittleEndian(uint64_t value, size_t bytes) {
  return {reinterpret_cast<const char*>(&value), bytes};
}

}  // namespace attnd::cli
