#include "client/cli/run/inputs.h"

#include <algorithm>
#include <array>
#include <random>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/fp8.h"
#include "attnd/kernels/status_macros.h"
#include "client/cli/run/ambiguities.h"
#include "client/cli/tensor_io/file_io.h"
#include "client/cli/tensor_io/layout.h"

namespace attnd::cli {
namespace {

using Tensors = std::map<std::string, client::Tensor>;

bool IsRagged(const AttentionOptions& options) {
  return !options.cu_seqlens_q.empty() || !options.cu_seqlens_k.empty();
}

ProblemSpec RandomSpec(const RandomShape& shape, DType dtype, const AttentionOptions& options) {
  const auto spec = [&](const std::vector<int64_t>& cu_seqlens, int64_t length, int64_t heads,
                        int64_t dim) {
    if (!IsRagged(options)) return TensorSpec{dtype, {shape.batch, length, heads, dim}};
    return TensorSpec{dtype, {cu_seqlens.empty() ? 0 : cu_seqlens.back(), heads, dim}};
  };
  const int64_t kv_len = shape.kv_len.value_or(shape.q_len);
  const int64_t kv_heads = shape.kv_heads.value_or(shape.heads);
  return {.q = spec(options.cu_seqlens_q, shape.q_len, shape.heads, shape.head_dim),
          .k = spec(options.cu_seqlens_k, kv_len, kv_heads, shape.head_dim),
          .v = options.value_dim != 0 ? TensorSpec()
                                      : spec(options.cu_seqlens_k, kv_len, kv_heads,
                                             shape.value_dim.value_or(shape.head_dim)),
          .options = options};
}

void RoundAsFp8Cache(client::Tensor& tensor) {
  const auto& [dtype, shape] = tensor.spec();
  uint8_t codes[kMaxHeadDim];
  float scale = 0;
  for (auto rest = tensor.mutable_data(); !rest.empty();
       rest = rest.subspan(shape.back() * SizeOf(dtype))) {
    const Quantization row = {rest.data(), codes, &scale, 1, static_cast<int16_t>(shape.back()),
                              dtype};
    QuantizeOnHost(row);
    WidenOnHost(row, rest.data());
  }
}

absl::Status AddRandom(const RandomShape& shape, const InputOptions& options, Tensors& tensors) {
  const ProblemSpec spec =
      RandomSpec(shape, options.dtype.value_or(DType::kBFloat16), options.attention);
  ATTND_RETURN_IF_ERROR(Problem::Create(spec).status());  // A bad shape must allocate nothing.
  std::mt19937_64 random(shape.seed);
  ATTND_ASSIGN_OR_RETURN(tensors["q"], DrawTensor(spec.q, "q", random));
  ATTND_ASSIGN_OR_RETURN(tensors["k"], DrawTensor(spec.k, "k", random));
  if (options.kv_dtype) RoundAsFp8Cache(tensors["k"]);
  if (options.attention.value_dim != 0) return absl::OkStatus();
  ATTND_ASSIGN_OR_RETURN(tensors["v"], DrawTensor(spec.v, "v", random));
  if (options.kv_dtype) RoundAsFp8Cache(tensors["v"]);
  return absl::OkStatus();
}

absl::Status AddArray(const std::string& name, const StoredArray& array, std::optional<DType> dtype,
                      Tensors& tensors) {
  if (tensors.contains(name)) return absl::InvalidArgumentError(name + " is given twice");
  ATTND_ASSIGN_OR_RETURN(tensors[name], name.ends_with("mask")     ? DecodeMask(array)
                                        : name.starts_with("key_") ? DecodePositions(array)
                                        : name == "bias" ? DecodeBias(array, dtype.has_value())
                                                         : Decode(array, dtype));
  return absl::OkStatus();
}

absl::Status AddSource(const std::string& role, const TensorSource& source,
                       std::optional<DType> dtype, Tensors& tensors) {
  const auto pick = [&](const TensorNames& held) { return source.Pick(role, held); };
  ATTND_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(source.path));
  ATTND_ASSIGN_OR_RETURN(const StoredArrays arrays, ParseTensorFile(file.bytes(), pick));
  return AddArray(role, arrays.begin()->second, dtype, tensors);
}

// Refuses any unknown name, because skipping a misnamed mask would silently give a wrong answer.
absl::StatusOr<TensorNames> PickRoles(const TensorNames& held) {
  for (const std::string& name : held) {
    if (!RoleOfName(name).empty()) continue;
    return absl::InvalidArgumentError(
        name.empty() ? "it holds an array without a name; pass it with --q, --k or --v"
                     : "it holds a tensor " + Quoted(name) +
                           ", expected only q, k, v, bias and mask, or key_ranges, block_mask and "
                           "key_indices; choose others with --q FILE:NAME and so on");
  }
  return held;
}

absl::Status AddArchive(const std::string& path, std::optional<DType> dtype, Tensors& tensors) {
  ATTND_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  ATTND_ASSIGN_OR_RETURN(const StoredArrays arrays, ParseTensorFile(file.bytes(), PickRoles));
  for (const auto& [name, array] : arrays) {
    ATTND_RETURN_IF_ERROR(
        PrefixError("tensor " + Quoted(name), AddArray(RoleOfName(name), array, dtype, tensors)));
  }
  return absl::OkStatus();
}

// Gives q, k and v the wire's layout, and returns the one that q had.
absl::StatusOr<std::string> ToWireLayout(const InputOptions& options, Tensors& tensors) {
  const bool ragged = IsRagged(options.attention);
  std::string q_layout;
  for (const std::string name : {"q", "k", "v"}) {
    if (!tensors.contains(name)) continue;
    client::Tensor& tensor = tensors[name];
    const absl::StatusOr<std::string> layout = FileLayout(tensor.spec(), options.layout, ragged);
    if (!layout.ok()) return PrefixError(name, layout.status());
    ATTND_ASSIGN_OR_RETURN(tensor, Rearrange(std::move(tensor), *layout, WireLayout(ragged)));
    if (name == "q") q_layout = *layout;
  }
  return q_layout;
}

}  // namespace

absl::StatusOr<client::Tensor> DrawTensor(const TensorSpec& spec, const char* name,
                                          std::mt19937_64& random) {
  ATTND_ASSIGN_OR_RETURN(client::Tensor tensor, client::Tensor::Allocate(spec, name));
  std::normal_distribution<float> normal;
  std::array<float, 1024> block{};
  const size_t element_bytes = SizeOf(spec.dtype);
  for (std::span<std::byte> rest = tensor.mutable_data(); !rest.empty();) {
    const std::span values(block.data(), std::min(block.size(), rest.size() / element_bytes));
    for (float& value : values) value = normal(random);
    FromFloat(spec.dtype, values, rest.data());
    rest = rest.subspan(values.size() * element_bytes);
  }
  return tensor;
}

absl::StatusOr<Inputs> Inputs::Create(const InputOptions& options) {
  Tensors tensors;
  if (options.random) ATTND_RETURN_IF_ERROR(AddRandom(*options.random, options, tensors));
  if (const std::string& path = options.archive_path; !path.empty()) {
    ATTND_RETURN_IF_ERROR(PrefixError(path, AddArchive(path, options.dtype, tensors)));
  }
  for (const auto& [role, source] : options.sources) {
    ATTND_RETURN_IF_ERROR(
        PrefixError(source.path, AddSource(role, source, options.dtype, tensors)));
  }
  for (const std::string name : {"q", "k", "v"}) {
    if (tensors.contains(name) || (name == "v" && options.attention.value_dim != 0)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        name, " is missing: pass --q, --k and --v, an --inputs file that holds them, or --random"));
  }
  ATTND_ASSIGN_OR_RETURN(std::string q_layout, ToWireLayout(options, tensors));

  client::Request request{.q = tensors["q"].ref(),
                          .k = tensors["k"].ref(),
                          .v = tensors["v"].ref(),
                          .options = options.attention};
  if (tensors.contains("bias")) request.bias = tensors["bias"].ref();
  if (tensors.contains("mask")) request.mask = tensors["mask"].ref();
  if (tensors.contains("key_ranges")) request.key_ranges = tensors["key_ranges"].ref();
  if (tensors.contains("block_mask")) request.block_mask = tensors["block_mask"].ref();
  if (tensors.contains("key_indices")) request.key_indices = tensors["key_indices"].ref();
  const bool layout_is_assumed = !options.random && options.layout.empty() && q_layout == "bshd";
  absl::StatusOr<Problem> problem = client::Validate(request);
  if (!problem.ok()) {
    std::string message =
        absl::StrCat(problem.status().message(), HintsFor(request, layout_is_assumed));
    if (q_layout != WireLayout(IsRagged(options.attention))) {
      absl::StrAppend(&message, " (shapes are as sent, with the length before the heads)");
    }
    return absl::Status(problem.status().code(), message);
  }

  Inputs inputs(std::move(tensors), std::move(request), *std::move(problem));
  inputs.q_layout_ = std::move(q_layout);
  inputs.warnings_ = Ambiguities(inputs.request_, layout_is_assumed);
  return inputs;
}

}  // namespace attnd::cli
