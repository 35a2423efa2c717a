#include "client/cli/tensor_io/tensor_file.h"

#include <algorithm>
#include <filesystem>
#include <iterator>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "client/cli/tensor_io/npy.h"
#include "client/cli/tensor_io/npz.h"
#include "client/cli/tensor_io/safetensors.h"

namespace attnd::cli {
namespace {

std::string ListNames(const TensorNames& names) {
  constexpr size_t kMostNames = 8;
  if (names.empty()) return "no tensor";
  if (names == TensorNames{""}) return "one array without a name";
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kMostNames); ++i) {
    absl::StrAppend(&text, i > 0 ? ", " : "", Quoted(names[i]));
  }
  if (names.size() > kMostNames)
    absl::StrAppend(&text, " and ", names.size() - kMostNames, " more");
  return text;
}

}  // namespace

absl::StatusOr<StoredArrays> ParseTensorFile(std::string_view file, const Picker& pick) {
  if (IsNpy(file)) {
    ATTND_RETURN_IF_ERROR(pick({""}).status());
    ATTND_ASSIGN_OR_RETURN(StoredArray array, ParseNpy(file));
    return StoredArrays{{"", std::move(array)}};
  }
  // A safetensors file starts with a length, which may look like a zip file or a pickle.
  if (IsSafetensors(file)) return ParseSafetensors(file, pick);
  if (file.starts_with("PK")) return ParseNpz(file, pick);
  if (file.size() > 1 && file[0] == '\x80' && file[1] >= 2 && file[1] <= 5) return PickleError();
  return absl::InvalidArgumentError("it is not a .npy, .npz or .safetensors file: it starts with " +
                                    Quoted(file));
}

std::string RoleOfName(const std::string& name) {
  std::string lower = absl::AsciiStrToLower(name);
  if (lower == "query" || lower == "key" || lower == "value") lower.resize(1);
  return std::ranges::count(kInputNames, lower) > 0 ? lower : "";
}

TensorSource TensorSource::Parse(const std::string& text) {
  std::error_code ignored;
  if (std::filesystem::exists(text, ignored)) return {text};
  for (size_t colon = 0; (colon = text.find(':', colon + 1)) != std::string::npos;) {
    std::string path = text.substr(0, colon);
    if (std::filesystem::is_regular_file(path, ignored)) return {path, text.substr(colon + 1)};
  }
  return {text};
}

absl::StatusOr<TensorNames> TensorSource::Pick(const std::string& role,
                                               const TensorNames& held) const {
  if (!name && held.size() == 1) return held;
  const std::string wanted = name.value_or(role);
  if (std::ranges::find(held, wanted) != held.end()) return TensorNames{wanted};
  TensorNames alike;
  std::ranges::copy_if(held, std::back_inserter(alike),
                       [&](const std::string& each) { return RoleOfName(each) == role; });
  if (!name && alike.size() == 1) return alike;
  return absl::InvalidArgumentError(
      absl::StrCat("it holds ", ListNames(held), ", expected a tensor ", Quoted(wanted),
                   name || held.empty() ? "" : "; choose one with --" + role + " FILE:NAME"));
}

}  // namespace attnd::cli
