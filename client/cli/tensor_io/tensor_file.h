// This file reads tensor files of any format. A TensorSource names one tensor in such a file.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cli/tensor_io/stored_array.h"

namespace attnd::cli {

// Tells .npy, .npz and .safetensors apart by their first bytes. A .npy file's array has the empty
// name. The results may point into `file`.
absl::StatusOr<StoredArrays> ParseTensorFile(std::string_view file, const Picker& pick = PickAll);

inline constexpr const char* kInputNames[] = {"q",    "k",          "v",          "bias",
                                              "mask", "key_ranges", "block_mask", "key_indices"};

// Returns one of kInputNames if a file's tensor has that name, in any case. "query", "key" and
// "value" count too. For any other name it returns "".
std::string RoleOfName(const std::string& name);

struct TensorSource {
  // Parses FILE or FILE:NAME. Both parts may hold colons, so it looks which file exists.
  static TensorSource Parse(const std::string& text);

  // Picks the tensor that was named. Without a name, it picks the file's only tensor, or else
  // the one whose name stands for `role`.
  absl::StatusOr<TensorNames> Pick(const std::string& role, const TensorNames& held) const;

  std::string path;
  std::optional<std::string> name;
};

}  // namespace attnd::cli
