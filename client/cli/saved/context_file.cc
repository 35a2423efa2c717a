#include "client/cli/saved/context_file.h"

#include <algorithm>
#include <climits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/tensor_io/safetensors.h"
#include "client/cli/tensor_io/tensor_file.h"

namespace attnd::cli {
namespace {

std::string TensorName(size_t layer, const char* role) {
  return absl::StrCat("layers.", layer, ".", role);
}

// Refuses any other name, because skipping a misnamed layer would silently save less. A layer has
// `each` tensors.
absl::StatusOr<TensorNames> PickLayers(const TensorNames& held, size_t each) {
  for (size_t i = 0; i < std::max<size_t>(1, CeilDiv(held.size(), each)) * each; ++i) {
    const std::string name = TensorName(i / each, i % each == 0 ? "k" : "v");
    if (std::ranges::count(held, name) > 0) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("it has no tensor ", Quoted(name), ", expected only layers.N.k",
                     each == 2 ? " and layers.N.v" : " with --value-in-key", ", from N = 0"));
  }
  return held;
}

absl::Status CheckShape(const StoredArrays& arrays, const std::string& name) {
  const auto& shape = arrays.at(name).shape;
  const auto fits = [](int64_t size) { return size >= 1 && size <= INT_MAX; };
  if (shape.size() == 4 && fits(shape[2]) && fits(shape[3])) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("tensor ", Quoted(name), ": got [",
                                                 absl::StrJoin(shape, ", "),
                                                 "], expected [1, tokens, kv_heads, d]"));
}

absl::StatusOr<std::vector<client::LayerShape>> ShapesOf(const StoredArrays& arrays,
                                                         int value_in_key) {
  std::vector<client::LayerShape> shapes;
  for (size_t layer = 0; arrays.contains(TensorName(layer, "k")); ++layer) {
    const std::string k = TensorName(layer, "k"), v = TensorName(layer, "v");
    ATTND_RETURN_IF_ERROR(CheckShape(arrays, k));
    if (value_in_key == 0) ATTND_RETURN_IF_ERROR(CheckShape(arrays, v));
    shapes.push_back(
        {.kv_heads = static_cast<int>(arrays.at(k).shape[2]),
         .head_dim = static_cast<int>(arrays.at(k).shape[3]),
         .value_dim = value_in_key > 0 ? value_in_key : static_cast<int>(arrays.at(v).shape[3])});
  }
  return shapes;
}

absl::StatusOr<client::Tensor> DecodeKeys(const StoredArrays& arrays, const std::string& name,
                                          std::optional<DType> dtype) {
  absl::StatusOr<client::Tensor> tensor = Decode(arrays.at(name), dtype);
  if (!tensor.ok()) return PrefixError("tensor " + Quoted(name), tensor.status());
  return tensor;
}

absl::StatusOr<client::Cache> Upload(const client::Client& client, std::string_view file,
                                     const SavedOptions& options) {
  const bool has_v = options.value_in_key == 0;
  const auto pick = [&](const TensorNames& held) { return PickLayers(held, has_v ? 2 : 1); };
  ATTND_ASSIGN_OR_RETURN(const StoredArrays arrays, ParseTensorFile(file, pick));
  ATTND_ASSIGN_OR_RETURN(const std::vector<client::LayerShape> shapes,
                         ShapesOf(arrays, options.value_in_key));
  const int layers = static_cast<int>(shapes.size());
  std::optional<client::Cache> cache;
  for (int layer = 0; layer < layers; ++layer) {
    ATTND_ASSIGN_OR_RETURN(const client::Tensor k,
                           DecodeKeys(arrays, TensorName(layer, "k"), options.dtype));
    ATTND_ASSIGN_OR_RETURN(
        const client::Tensor v,
        has_v ? DecodeKeys(arrays, TensorName(layer, "v"), options.dtype) : client::Tensor());
    if (!cache) {
      ATTND_ASSIGN_OR_RETURN(cache, client.CreateCache({.layers = layers,
                                                        .dtype = k.spec().dtype,
                                                        .shapes = shapes,
                                                        .kv_dtype = options.kv_dtype,
                                                        .value_in_key = !has_v}));
    }
    if (k.data().empty() && v.data().empty()) continue;
    const absl::Status appended = cache->Append(layer, k.ref(), v.ref()).status();
    if (!appended.ok()) return PrefixError(absl::StrCat("layer ", layer), appended);
  }
  if (!cache) return absl::InvalidArgumentError("it holds no layer");
  return *std::move(cache);
}

}  // namespace

absl::StatusOr<client::Cache> UploadContext(const client::Client& client,
                                            const SavedOptions& options) {
  const std::string& path = options.path;
  const absl::StatusOr<MappedFile> file = MappedFile::Open(path);
  absl::StatusOr<client::Cache> cache =
      file.ok() ? Upload(client, file->bytes(), options) : file.status();
  if (absl::IsInvalidArgument(cache.status())) return PrefixError(path, cache.status());
  return cache;
}

absl::Status WriteContext(const std::vector<client::LayerKeys>& layers, StagedFile& file) {
  NamedTensors tensors;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    tensors.emplace_back(TensorName(layer, "k"), layers[layer].k.ref());
    if (!layers[layer].v.spec().shape.empty())
      tensors.emplace_back(TensorName(layer, "v"), layers[layer].v.ref());
  }
  const std::string header = SafetensorsHeader(tensors);
  ATTND_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(header))));
  for (const auto& [name, tensor] : tensors) ATTND_RETURN_IF_ERROR(file.Append(tensor.data));
  return file.Commit();
}

}  // namespace attnd::cli
