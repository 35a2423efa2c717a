#include "client/cpp/cache/spec.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/wire/options.h"

namespace attnd::client {
namespace {

// `heads` is 0 where any number will do.
absl::Status CheckTokens(const char* name, const TensorRef& tensor, DType dtype, int64_t rows,
                         int heads, int dim) {
  const std::vector<int64_t>& shape = tensor.spec.shape;
  if (tensor.spec.dtype == dtype && shape.size() == 4 && shape[0] == rows &&
      (heads == 0 ? shape[2] > 0 : shape[2] == heads) && shape[3] == dim) {
    return CheckData(name, tensor);
  }
  return absl::InvalidArgumentError(
      absl::StrCat(name, ": got ", SpecText(tensor.spec), ", expected ", Name(dtype), " [", rows,
                   ", tokens, ", heads == 0 ? "heads" : absl::StrCat(heads), ", ", dim, "]"));
}

template <typename Message>
void SetShape(const LayerShape& shape, Message& message) {
  message.set_kv_heads(shape.kv_heads);
  message.set_head_dim(shape.head_dim);
  message.set_value_dim(shape.value_dim);
}

}  // namespace

LayerShape CacheOptions::ShapeOf(int layer) const {
  LayerShape shape = shapes.empty() ? LayerShape() : shapes[layer];
  if (shape.kv_heads == 0) shape.kv_heads = kv_heads;
  if (shape.head_dim == 0) shape.head_dim = head_dim;
  if (shape.value_dim == 0) shape.value_dim = value_dim == 0 ? shape.head_dim : value_dim;
  return shape;
}

absl::Status CheckOptions(const CacheOptions& options) {
  constexpr int kMaxLayers = 1024;
  ATTND_RETURN_IF_ERROR(CheckRange("layers", options.layers, 1, kMaxLayers));
  if (options.windows.size() > 1 && std::ssize(options.windows) != options.layers) {
    return absl::InvalidArgumentError(absl::StrCat("windows: got ", options.windows.size(),
                                                   ", expected 0, 1 or ", options.layers));
  }
  if (!options.shapes.empty() && std::ssize(options.shapes) != options.layers) {
    return absl::InvalidArgumentError(
        absl::StrCat("shapes: got ", options.shapes.size(), ", expected 0 or ", options.layers));
  }
  for (int i = 0; i < std::ssize(options.shapes); ++i) {
    // On the wire, 0 would be the first layer's value.
    if (const LayerShape shape = options.ShapeOf(i); shape.kv_heads == 0 || shape.head_dim == 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("shapes[", i, "]: got no kv_heads or no head_dim, expected each there or ",
                       "in the cache's options"));
    }
  }
  return CheckLease(options.lease);
}

// On the wire, 0 would be the default.
absl::Status CheckLease(absl::Duration lease) {
  if (lease >= absl::Milliseconds(100) && lease <= absl::Hours(24)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("lease: got ", absl::FormatDuration(lease), ", expected 100ms to 24h"));
}

LayerWindow WindowOf(const CacheOptions& options, int layer) {
  if (options.windows.empty()) return {};
  return options.windows[options.windows.size() == 1 ? 0 : layer];
}

v1::CreateCacheRequest ToCreateRequest(const CacheOptions& options) {
  v1::CreateCacheRequest request;
  v1::CacheSpec& spec = *request.mutable_spec();
  const LayerShape first = options.ShapeOf(0);
  for (int i = 0; i < options.layers; ++i) {
    const LayerWindow window = WindowOf(options, i);
    v1::LayerSpec& layer = *spec.add_layers();
    if (window.left != kUnbounded) layer.set_window(window.left);
    layer.set_sink_tokens(window.sink_tokens);
    // An older server refuses a layer's own shape.
    if (const LayerShape shape = options.ShapeOf(i); shape != first) SetShape(shape, layer);
  }
  SetShape(first, spec);
  spec.set_dtype(ToDataType(options.dtype));
  spec.set_rollback_tokens(options.rollback_tokens);
  // An older server refuses these two, so a plain cache leaves them out.
  if (options.kv_dtype.value_or(options.dtype) != options.dtype)
    spec.set_kv_dtype(ToDataType(options.kv_dtype.value()));
  spec.set_value_in_key(options.value_in_key);
  request.set_lease_seconds(absl::ToDoubleSeconds(options.lease));
  request.set_reserve_tokens(options.reserve_tokens);
  return request;
}

absl::StatusOr<CacheOptions> ToCacheOptions(const v1::CacheSpec& spec) {
  const std::optional<DType> dtype = FromDataType(spec.dtype());
  if (!dtype) {
    return absl::UnimplementedError(
        absl::StrCat("dtype: got number ", spec.dtype(), ", which needs a later client"));
  }
  CacheOptions options = {.layers = spec.layers_size(),
                          .kv_heads = spec.kv_heads(),
                          .head_dim = spec.head_dim(),
                          .value_dim = spec.value_dim(),
                          .dtype = *dtype,
                          .rollback_tokens = spec.rollback_tokens(),
                          .kv_dtype = FromDataType(spec.kv_dtype()),
                          .value_in_key = spec.value_in_key()};
  for (const v1::LayerSpec& layer : spec.layers()) {
    options.windows.push_back(
        {layer.has_window() ? layer.window() : kUnbounded, layer.sink_tokens()});
    options.shapes.push_back({layer.kv_heads(), layer.head_dim(), layer.value_dim()});
  }
  if (std::ranges::count(options.shapes, LayerShape()) == options.layers) options.shapes.clear();
  return options;
}

CacheInfo ToCacheInfo(const v1::CacheInfo& info) {
  return {.cache_id = info.cache_id(),
          .lengths = {info.lengths().begin(), info.lengths().end()},
          .resident_bytes = info.resident_bytes(),
          .lease = absl::Seconds(info.lease_seconds()),
          .device = info.device(),
          .owner_address = info.owner_address(),
          .boot_id = info.boot_id(),
          .draining = info.draining()};
}

absl::Status CheckStep(const CacheOptions& cache, int layer, const Step& step, int64_t rows) {
  ATTND_RETURN_IF_ERROR(CheckRange("layer", layer, 0, cache.layers - 1));
  if (cache.value_in_key && step.v) {
    return absl::InvalidArgumentError(
        "v: got a tensor, expected none, since this cache's v is a part of its k (value_in_key)");
  }
  if (!cache.value_in_key && step.k.has_value() != step.v.has_value()) {
    return absl::InvalidArgumentError("k and v: got one, expected both or neither");
  }
  if (!step.q && !step.k) {
    return absl::InvalidArgumentError("step: got no tensor, expected q, or k and v, or all three");
  }
  const LayerShape shape = cache.ShapeOf(layer);
  if (step.q)
    ATTND_RETURN_IF_ERROR(CheckTokens("q", *step.q, cache.dtype, rows, 0, shape.head_dim));
  if (step.k) {
    ATTND_RETURN_IF_ERROR(
        CheckTokens("k", *step.k, cache.dtype, rows, shape.kv_heads, shape.head_dim));
  }
  if (step.v) {
    ATTND_RETURN_IF_ERROR(
        CheckTokens("v", *step.v, cache.dtype, rows, shape.kv_heads, shape.value_dim));
    if (step.v->spec.shape[1] != NewTokens(step)) {
      return absl::InvalidArgumentError(absl::StrCat("v: got ", step.v->spec.shape[1],
                                                     " tokens, expected k's ", NewTokens(step)));
    }
  }
  ATTND_RETURN_IF_ERROR(CheckRange("block_size", step.options.block_size, 1, kMaxSequenceLength));
  ATTND_RETURN_IF_ERROR(
      CheckRange("block_offset", step.options.block_offset, 0, step.options.block_size - 1));
  absl::Status status;
  ForEachOptionalInput(step, [&](Role role, const TensorRef& tensor, auto) {
    status.Update(CheckData(NameOf(role), tensor));
  });
  return status;
}

WireRequest ToWireRequest(const CacheOptions& cache, int layer, const Step& step, Priority priority,
                          int64_t rows) {
  const LayerShape shape = cache.ShapeOf(layer);
  const int64_t q_len = step.q ? step.q->spec.shape[1] : 0;
  const int64_t heads = step.q ? step.q->spec.shape[2] : shape.kv_heads;
  WireRequest request = {
      .outputs = {{v1::TENSOR_ROLE_OUT,
                   {cache.dtype, {rows, q_len, heads, shape.value_dim}},
                   step.into.out},
                  {v1::TENSOR_ROLE_LSE, {DType::kFloat32, {rows, q_len, heads}}, step.into.lse}}};
  if (step.q) request.AddInput(v1::TENSOR_ROLE_Q, *step.q);
  if (step.k) request.AddInput(v1::TENSOR_ROLE_K, *step.k);
  if (step.v) request.AddInput(v1::TENSOR_ROLE_V, *step.v);
  ForEachOptionalInput(
      step, [&](Role role, const TensorRef& tensor, auto) { request.AddInput(role, tensor); });
  if (step.q) *request.header.mutable_options() = ToMessage(step.options);
  request.header.set_priority(ToPriority(priority));
  return request;
}

}  // namespace attnd::client
