#include "client/cli/tensor_io/safetensors.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"

namespace attnd::cli {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthBytes = 8;
constexpr size_t kMaxHeaderBytes = 100'000'000;  // The format's own library has this limit.
constexpr int kMaxDepth = 3;                     // A shape lies in a tensor in the header.

struct TypeName {
  const char* name;
  std::optional<DType> dtype;
  int integer_bytes = 0;
};
constexpr std::array<TypeName, 14> kTypeNames = {{{"F32", DType::kFloat32},
                                                  {"F16", DType::kFloat16},
                                                  {"BF16", DType::kBFloat16},
                                                  {"F8_E4M3", DType::kFloat8E4M3},
                                                  {"BOOL", DType::kBool},
                                                  {"F64", std::nullopt},
                                                  {"I8", std::nullopt, 1},
                                                  {"I16", std::nullopt, 2},
                                                  {"I32", std::nullopt, 4},
                                                  {"I64", std::nullopt, 8},
                                                  {"U8", std::nullopt, 1},
                                                  {"U16", std::nullopt, 2},
                                                  {"U32", std::nullopt, 4},
                                                  {"U64", std::nullopt, 8}}};

absl::StatusOr<Json> ParseHeader(std::string_view text) {
  std::set<std::string> names;
  std::string fault;
  const auto inspect = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > kMaxDepth) fault = "is nested too deeply";
    if (depth == 1 && event == Json::parse_event_t::key &&
        !names.insert(value.get<std::string>()).second) {
      fault = "repeats the name " + Quoted(value.get<std::string>());
    }
    return depth == 0;  // With a callback, keeping the entries takes quadratic time.
  };
  if (!Json::parse(text, inspect, /*allow_exceptions=*/false).is_object()) {
    fault = "is not a JSON object";
  }
  if (!fault.empty()) return absl::InvalidArgumentError("its header " + fault);
  return Json::parse(text);
}

absl::StatusOr<std::vector<int64_t>> ParseCounts(const Json& entry, const char* key) {
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    return absl::InvalidArgumentError(
        absl::StrCat(key, " is not a list of integers from 0 to 2^63 - 1"));
  }
  return list->get<std::vector<int64_t>>();
}

struct HeaderEntry {
  const Json* fields;
  std::string_view data;
};

absl::StatusOr<HeaderEntry> Locate(const Json& fields, std::string_view data) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, ParseCounts(fields, "data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return absl::InvalidArgumentError("data_offsets are not a start and an end");
  }
  if (offsets[1] > std::ssize(data)) {
    return absl::InvalidArgumentError(absl::StrCat("the file is truncated: data_offsets end at ",
                                                   offsets[1], ", and the data at ", data.size()));
  }
  return HeaderEntry{&fields, data.substr(offsets[0], offsets[1] - offsets[0])};
}

absl::StatusOr<StoredArray> ParseEntry(const HeaderEntry& entry) {
  const Json& fields = *entry.fields;
  const auto dtype = fields.find("dtype");
  if (dtype == fields.end() || !dtype->is_string()) return absl::InvalidArgumentError("no dtype");
  const auto name = dtype->get<std::string>();
  const auto* type = std::ranges::find(kTypeNames, name, &TypeName::name);
  if (type == kTypeNames.end()) {
    return absl::InvalidArgumentError("the dtype is " + Quoted(name) +
                                      ", expected F32, F16, BF16, F64, BOOL or integers");
  }
  StoredArray array{.dtype = type->dtype,
                    .integer_bytes = type->integer_bytes,
                    .type_name = name,
                    .data = entry.data};
  ATTND_ASSIGN_OR_RETURN(array.shape, ParseCounts(fields, "shape"));
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, StoredBytes(array));
  if (std::ssize(array.data) != bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("data_offsets do not span the ", bytes, " bytes that the shape implies"));
  }
  return array;
}

absl::Status CheckCoverage(const std::map<std::string, HeaderEntry>& entries,
                           std::string_view data) {
  std::vector<std::pair<int64_t, int64_t>> spans = {{std::ssize(data), 0}};  // Offset and size.
  for (const auto& [name, entry] : entries) {
    spans.emplace_back(entry.data.data() - data.data(), entry.data.size());
  }
  std::ranges::sort(spans);
  int64_t end = 0;
  for (const auto& [offset, size] : spans) {
    if (offset != end) {
      return absl::InvalidArgumentError(absl::StrCat("data_offsets ",
                                                     offset < end ? "overlap" : "leave a gap",
                                                     " at ", std::min(offset, end)));
    }
    end += size;
  }
  return absl::OkStatus();
}

}  // namespace

bool IsSafetensors(std::string_view file) {
  return file.size() > kLengthBytes && file[kLengthBytes] == '{';
}

absl::StatusOr<StoredArrays> ParseSafetensors(std::string_view file, const Picker& pick) {
  if (!IsSafetensors(file)) {
    return absl::InvalidArgumentError("it is not a .safetensors file: it starts with " +
                                      Quoted(file.substr(0, kLengthBytes + 1)));
  }
  const uint64_t header_bytes = ReadLittleEndian(file.substr(0, kLengthBytes));
  file.remove_prefix(kLengthBytes);
  if (header_bytes > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(absl::StrCat("its header claims ", header_bytes,
                                                   " bytes, expected at most ", kMaxHeaderBytes));
  }
  if (header_bytes > file.size()) {
    return absl::InvalidArgumentError(absl::StrCat("it is truncated: its header needs ",
                                                   header_bytes, " bytes, and ", file.size(),
                                                   " are left"));
  }
  ATTND_ASSIGN_OR_RETURN(const Json header, ParseHeader(file.substr(0, header_bytes)));
  const std::string_view data = file.substr(header_bytes);

  std::map<std::string, HeaderEntry> entries;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    const absl::StatusOr<HeaderEntry> entry = Locate(item.value(), data);
    if (!entry.ok()) return PrefixError("tensor " + Quoted(item.key()), entry.status());
    entries[item.key()] = *entry;
  }
  ATTND_RETURN_IF_ERROR(CheckCoverage(entries, data));
  return ReadPicked(entries, pick, ParseEntry);
}

std::string SafetensorsHeader(const NamedTensors& tensors) {
  Json header = Json::object();
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const TypeName& type = *std::ranges::find(kTypeNames, tensor.spec.dtype, &TypeName::dtype);
    header[name] = {{"dtype", type.name},
                    {"shape", tensor.spec.shape},
                    {"data_offsets", {offset, offset + tensor.data.size()}}};
    offset += tensor.data.size();
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');  // The padding aligns the data.
  return WriteLittleEndian(text.size(), kLengthBytes) + text;
}

}  // namespace attnd::cli
