#include "server/store/context_format.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "server/store/checksum.h"

namespace attnd {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

// Every version's header starts like this. Its checksum follows in hex, and covers all that comes
// after the checksum.
constexpr std::string_view kHeaderStart = R"({"__metadata__":{"checksum":")";
constexpr size_t kChecksumDigits = 16;
constexpr size_t kCheckedFrom = ContextLayout::kLengthBytes + kHeaderStart.size() + kChecksumDigits;
constexpr int64_t kMostHeaderBytes = 4 << 20;
constexpr int64_t kMostAttachmentBytes = 1 << 30;
constexpr int64_t kMostPayloadBytes = int64_t{1} << 60;
constexpr size_t kHeaderAlignment = 4096;

constexpr std::pair<DType, std::string_view> kStoredDTypes[] = {{DType::kFloat32, "F32"},
                                                                {DType::kFloat16, "F16"},
                                                                {DType::kBFloat16, "BF16"},
                                                                {DType::kFloat8E4M3, "F8_E4M3"}};

std::string_view StoredName(DType dtype) {
  return std::ranges::find(kStoredDTypes, dtype, [](const auto& row) { return row.first; })->second;
}

// A context is written in the earliest format that can hold it, so that more servers can open it.
bool NeedsFormat2(const CacheSpec& spec) {
  constexpr int64_t kMaxHeadDimOfFormat1 = 512;
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    if (std::max(spec.dims(i).head_dim, spec.dims(i).value_dim) > kMaxHeadDimOfFormat1) return true;
  }
  return spec.fp8 || spec.value_in_key;
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string TensorName(size_t layer, PagePart part) {
  constexpr const char* kNames[] = {".k", ".v", ".k_scale", ".v_scale"};
  return absl::StrCat("layers.", layer, kNames[static_cast<int>(part)]);
}

int64_t StoredTokens(const LayerState& layer) {
  return layer.length - layer.freed_tokens - layer.borrowed_tokens;
}

uint64_t HeaderChecksum(std::string_view header) {
  return Checksum(std::as_bytes(std::span(header.substr(kCheckedFrom))));
}

std::string HexOf(uint64_t checksum) { return absl::StrCat(absl::Hex(checksum, absl::kZeroPad16)); }

// Returns the header's entries for all tensors, and fills in `layout.tensors` and `layout.starts`.
Json DescribeTensors(const SavedContext& saved, ContextLayout& layout) {
  Json tensors = Json::object();
  int64_t end = 0;
  const auto add = [&](const std::string& name, std::string_view type,
                       const std::vector<int64_t>& shape, int64_t bytes) {
    tensors[name] = {{"dtype", type}, {"shape", shape}, {"data_offsets", {end, end + bytes}}};
    layout.starts.push_back(std::exchange(end, end + bytes));
  };
  for (size_t i = 0; i < saved.layers.size(); ++i) {
    const int64_t tokens = StoredTokens(saved.layers[i]);
    const PageFormat format = saved.spec->format(i);
    for (const PagePart part : kPageParts) {
      if (format.columns(part) == 0) continue;
      layout.tensors.push_back({i, part});
      add(TensorName(i, part), StoredName(format.dtype_of(part)),
          {tokens, format.kv_heads, format.columns(part)}, tokens * format.row_bytes(part));
    }
  }
  add("attachment", "U8", {saved.attachment_bytes}, saved.attachment_bytes);
  const int64_t blocks = CeilDiv(end, ContextLayout::kBlockBytes);
  add("checksums", "U8", {blocks, 8}, blocks * 8);
  return tensors;
}

Json DescribeContext(const SavedContext& saved) {
  Json layers = Json::array();
  for (size_t i = 0; i < saved.layers.size(); ++i) {
    const LayerState& state = saved.layers[i];
    layers.push_back({{"window", saved.spec->layers[i].window},
                      {"sink_tokens", saved.spec->layers[i].sink_tokens},
                      {"length", state.length},
                      {"freed_tokens", state.freed_tokens},
                      {"borrowed_tokens", state.borrowed_tokens},
                      {"append_id", state.append_id},
                      {"append_tokens", state.append_tokens},
                      {"sequence", state.sequence}});
    if (saved.spec->value_in_key) layers.back()["value_dim"] = saved.spec->dims(i).value_dim;
  }
  const LastSave& save = saved.history.last_save;
  const bool expires = saved.expires_at != absl::InfiniteFuture();
  Json context = {{"name", saved.name},
                  {"tenant", saved.tenant},
                  {"version", saved.version},
                  {"metadata", saved.metadata},
                  {"saved_at_ms", absl::ToUnixMillis(saved.saved_at)},
                  {"expires_at_ms", expires ? absl::ToUnixMillis(saved.expires_at) : 0},
                  {"lease_ms", absl::ToInt64Milliseconds(saved.lease)},
                  {"base", saved.base},
                  {"applied_sequence", saved.history.applied_sequence},
                  {"last_save",
                   {{"sequence", save.sequence},
                    {"folder", save.folder},
                    {"version", save.version},
                    {"saved_at_ms", absl::ToUnixMillis(save.saved_at)}}},
                  {"rollback_tokens", saved.spec->rollback_tokens},
                  {"layers", std::move(layers)}};
  if (NeedsFormat2(*saved.spec)) {
    context["dtype"] = StoredName(saved.spec->dtype);
    context["value_in_key"] = saved.spec->value_in_key;
  }
  return context;
}

absl::Status Nonsense(std::string_view why) {
  return absl::DataLossError(absl::StrCat("its header makes no sense: ", std::string(why)));
}

// Thrown by Integer(), and caught with the exceptions of the JSON library.
struct BadInteger {};

int64_t Integer(const Json& json, int64_t least = 0, int64_t most = INT64_MAX) {
  if (!json.is_number_integer()) throw BadInteger();
  const auto value = json.get<int64_t>();
  if (value < least || value > most) throw BadInteger();
  return value;
}

uint64_t Unsigned(const Json& json) {
  if (!json.is_number_unsigned()) throw BadInteger();
  return json.get<uint64_t>();
}

LayerState ParseLayer(const Json& json, const LayerSpec& spec) {
  LayerState state = {.append_id = Unsigned(json.at("append_id")),
                      .sequence = Unsigned(json.at("sequence"))};
  const auto tokens = [&](const char* name, int64_t most) {
    return static_cast<int32_t>(Integer(json.at(name), 0, most));
  };
  const bool slides = spec.slides();
  state.length = tokens("length", kMaxSequenceLength);
  // A window keeps itself, the last token and the sink tokens.
  const int64_t freeable = state.length - 1 - spec.window - spec.sink_tokens;
  state.freed_tokens = tokens("freed_tokens", slides ? std::max<int64_t>(freeable, 0) : 0);
  state.borrowed_tokens = tokens("borrowed_tokens", slides ? 0 : state.length);
  state.append_tokens = tokens("append_tokens", state.length);
  if (state.borrowed_tokens % kPageTokens != 0) throw BadInteger();
  return state;
}

absl::Status ParseContext(const Json& header, bool format_2, SavedContext& saved) {
  const Json context = Json::parse(header.at("__metadata__").at("context").get<std::string>());
  const Json& kv_dtype = header.at(TensorName(0, PagePart::kK)).at("dtype");
  const auto* const dtype = std::ranges::find(
      kStoredDTypes, (format_2 ? context.at("dtype") : kv_dtype).get<std::string>(),
      [](const auto& row) { return row.second; });
  if (dtype == std::end(kStoredDTypes)) return Nonsense("an unknown dtype");
  CacheSpec spec = {.dtype = dtype->first,
                    .rollback_tokens = Integer(context.at("rollback_tokens")),
                    .fp8 = kv_dtype.get<std::string>() == StoredName(DType::kFloat8E4M3),
                    .value_in_key = format_2 && context.at("value_in_key").get<bool>()};
  const auto& layers = context.at("layers").get_ref<const Json::array_t&>();
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto axis = [&](PagePart part, int index) {
      return Integer(header.at(TensorName(i, part)).at("shape").at(index));
    };
    spec.AddLayer(Integer(layers[i].at("window"), kUnbounded), Integer(layers[i].at("sink_tokens")),
                  {axis(PagePart::kK, 1), axis(PagePart::kK, 2),
                   spec.value_in_key ? Integer(layers[i].at("value_dim")) : axis(PagePart::kV, 2)});
  }
  if (const absl::Status valid = spec.Validate(kMaxHeadDim); !valid.ok()) {
    return Nonsense(std::string(valid.message()));
  }
  saved.layers.clear();
  int64_t bytes = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    saved.layers.push_back(ParseLayer(layers[i], spec.layers[i]));
    bytes += saved.layers.back().length * spec.format(i).token_bytes();
    if (bytes > kMostPayloadBytes) return Nonsense("its tensors are too large");
  }
  saved.spec = std::make_shared<CacheSpec>(std::move(spec));
  context.at("name").get_to(saved.name);
  context.at("tenant").get_to(saved.tenant);
  context.at("version").get_to(saved.version);
  context.at("metadata").get_to(saved.metadata);
  context.at("base").get_to(saved.base);
  const Json& save = context.at("last_save");
  saved.history = {Unsigned(context.at("applied_sequence")),
                   {Unsigned(save.at("sequence")), save.at("folder").get<std::string>(),
                    save.at("version").get<std::string>(),
                    absl::FromUnixMillis(Integer(save.at("saved_at_ms")))}};
  saved.saved_at = absl::FromUnixMillis(Integer(context.at("saved_at_ms")));
  const int64_t expiry = Integer(context.at("expires_at_ms"));
  saved.expires_at = expiry == 0 ? absl::InfiniteFuture() : absl::FromUnixMillis(expiry);
  saved.lease = absl::Milliseconds(Integer(context.at("lease_ms")));
  saved.attachment_bytes =
      Integer(header.at("attachment").at("shape").at(0), 0, kMostAttachmentBytes);
  return absl::OkStatus();
}

absl::Status ParseHeader(std::string_view text, SavedContext& saved, ContextLayout& layout) {
  const Json header = Json::parse(text);
  const auto version = header.at("__metadata__").at("format_version").get<std::string>();
  if (version != "1" && version != "2") {
    return absl::UnimplementedError(
        "the context was stored by a later version of attnd, in a format that this one can't read");
  }
  ATTND_RETURN_IF_ERROR(ParseContext(header, version == "2", saved));
  const Json expected = DescribeTensors(saved, layout);
  for (const auto& [name, tensor] : expected.items()) {
    if (tensor != header.at(name)) return Nonsense(absl::StrCat("the entry of ", name));
  }
  return absl::OkStatus();
}

}  // namespace

ContextLayout ContextLayout::Encode(const SavedContext& saved, std::string& header) {
  ContextLayout layout;
  const std::string tensors = Dump(DescribeTensors(saved, layout));
  const std::string metadata = Dump({{"format", "attnd-context"},
                                     {"format_version", NeedsFormat2(*saved.spec) ? "2" : "1"},
                                     {"context", Dump(DescribeContext(saved))}});
  header = absl::StrCat(std::string(kLengthBytes, '\0'), std::string(kHeaderStart), HexOf(0), "\",",
                        metadata.substr(1), ",", tensors.substr(1));
  header.resize(CeilDiv(header.size(), kHeaderAlignment) * kHeaderAlignment, ' ');
  layout.header_bytes = std::ssize(header);
  layout.header_checksum = HeaderChecksum(header);
  const int64_t length = layout.header_bytes - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  header.replace(kCheckedFrom - kChecksumDigits, kChecksumDigits, HexOf(layout.header_checksum));
  return layout;
}

absl::StatusOr<int64_t> ContextLayout::HeaderBytes(std::string_view start) {
  int64_t length = 0;
  if (std::ssize(start) >= kLengthBytes) std::memcpy(&length, start.data(), kLengthBytes);
  if (length < int64_t{kCheckedFrom} || length > kMostHeaderBytes) {
    return absl::DataLossError("it does not start with the length of a header");
  }
  return kLengthBytes + length;
}

absl::StatusOr<ContextLayout> ContextLayout::Decode(std::string_view header, SavedContext& saved) {
  ContextLayout layout;
  ATTND_ASSIGN_OR_RETURN(layout.header_bytes, HeaderBytes(header));
  if (std::ssize(header) != layout.header_bytes)
    return absl::DataLossError("its header is cut off");
  layout.header_checksum = HeaderChecksum(header);
  const std::string_view text = header.substr(kLengthBytes);
  if (!text.starts_with(absl::StrCat(std::string(kHeaderStart), HexOf(layout.header_checksum)))) {
    return absl::DataLossError("the checksum of its header is wrong");
  }
  try {
    ATTND_RETURN_IF_ERROR(ParseHeader(text, saved, layout));
  } catch (const Json::exception&) {
    return Nonsense("a field is missing, or has the wrong type");
  } catch (const BadInteger&) {
    return Nonsense("a number is out of range");
  }
  saved.bytes = layout.file_bytes();
  return layout;
}

}  // namespace attnd
