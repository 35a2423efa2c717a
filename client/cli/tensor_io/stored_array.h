// A StoredArray is an array as a file holds it. Decode() turns it into a Tensor.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/client/tensor.h"
#include "attnd/kernels/status_macros.h"

namespace attnd::cli {

struct StoredArray {
  std::optional<DType> dtype;  // It is empty for float64 and integers, which attnd can't compute.
  int integer_bytes = 0;       // The size of an element, if it is an integer.
  std::string type_name;       // What the file calls the type of its elements.
  std::vector<int64_t> shape;
  bool big_endian = false;
  bool fortran_order = false;  // The first axis varies fastest.
  std::string_view data;       // It points into the file's bytes, or into `owner`.
  std::shared_ptr<const void> owner;
};

using StoredArrays = std::map<std::string, StoredArray>;
using NamedTensors = std::vector<std::pair<std::string, client::TensorRef>>;
using TensorNames = std::vector<std::string>;

// A Picker is given the names of a file's tensors, and returns those to read. The other tensors may
// have any dtype and size.
using Picker = std::function<absl::StatusOr<TensorNames>(const TensorNames& held)>;
inline absl::StatusOr<TensorNames> PickAll(const TensorNames& held) { return held; }

// Returns the size that `data` must have for the array's dtype and shape.
absl::StatusOr<int64_t> StoredBytes(const StoredArray& array);

// Returns a row-major, little-endian copy. `array.data` must have the size StoredBytes(array).
// If `dtype` is given, floating-point elements are rounded to it, and a finite value outside its
// range is an error. A float64 array needs a `dtype`, and an array of integers is refused.
absl::StatusOr<client::Tensor> Decode(const StoredArray& array, std::optional<DType> dtype = {});

// Works as Decode(), but keeps the array's dtype. Only float64 is converted, to float32, and only
// if `may_convert`. A value below float32's range then becomes its lowest: both hide a key.
absl::StatusOr<client::Tensor> DecodeBias(const StoredArray& array, bool may_convert);

// Returns a boolean tensor, from booleans or from numbers that are all 0 or 1. Floating-point zeros
// alone are refused, since they may be an additive mask.
absl::StatusOr<client::Tensor> DecodeMask(const StoredArray& array);

// Returns an int32 tensor, from integers of any size whose values fit.
absl::StatusOr<client::Tensor> DecodePositions(const StoredArray& array);

// Quotes, escapes and shortens text from a file, so that it is safe in a message.
std::string Quoted(std::string_view text);

// Puts `place` before an error's message.
absl::Status PrefixError(const std::string& place, const absl::Status& status);

// Returns the error for a file that torch.save wrote.
absl::Status PickleError();

// Calls `read` on those of a file's entries that are picked.
template <typename Entry, typename Read>
absl::StatusOr<StoredArrays> ReadPicked(const std::map<std::string, Entry>& entries,
                                        const Picker& pick, Read read) {
  TensorNames held;
  held.reserve(entries.size());
  for (const auto& [name, entry] : entries) held.push_back(name);
  ATTND_ASSIGN_OR_RETURN(const TensorNames picked, pick(held));
  StoredArrays arrays;
  for (const std::string& name : picked) {
    absl::StatusOr<StoredArray> array = read(entries.at(name));
    if (!array.ok()) return PrefixError("tensor " + Quoted(name), array.status());
    arrays[name] = *std::move(array);
  }
  return arrays;
}

// These convert an unsigned number of up to 8 bytes.
uint64_t ReadLittleEndian(std::string_view bytes);
std::string WriteLittleEndian(uint64_t value, size_t bytes);

}  // namespace attnd::cli
