#include "kernels/c/description.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/c/options.h"
#include "kernels/core/dimensions.h"

namespace attnd::c {
namespace {

constexpr std::array<const char*, kRoles> kRoleNames = {"q",
                                                        "k",
                                                        "v",
                                                        "out",
                                                        "lse",
                                                        "bias",
                                                        "mask",
                                                        "key_ranges",
                                                        "block_mask",
                                                        "key_indices",
                                                        "refused_indices",
                                                        "alibi_slopes",
                                                        "sinks",
                                                        "scales",
                                                        "page_table",
                                                        "host_page_table",
                                                        "page_scales",
                                                        "dout",
                                                        "dlse",
                                                        "dq",
                                                        "dk",
                                                        "dv",
                                                        "dsinks",
                                                        "dbias"};

bool TakesStrides(Role role) {
  constexpr Role kStrided[] = {kQ, kK, kV, kOut, kBias, kMask, kPageScales, kDout, kDq, kDk, kDv};
  return std::ranges::find(kStrided, role) != std::end(kStrided);
}

absl::Status Refuse(const absl::AlphaNum& field, const absl::AlphaNum& got,
                    const absl::AlphaNum& expected) {
  return absl::InvalidArgumentError(absl::StrCat(field, ": got ", got, ", expected ", expected));
}

std::string TextOf(const std::optional<TensorSpec>& spec) {
  return spec ? absl::StrCat(Name(spec->dtype), " ", ShapeText(spec->shape)) : "none";
}

// Fills in the tensor's strides, and whether they are dense.
absl::Status ReadStrides(const attnd_tensor& given, Role role, Tensor& tensor) {
  const auto refuse = [&](const char* expected) {
    return Refuse(absl::StrCat(given.name, ".strides"),
                  ShapeText({given.strides, static_cast<size_t>(given.rank)}), expected);
  };
  int64_t dense_stride = 1;
  for (int64_t axis = given.rank - 1; axis >= 0 && tensor.bytes > 0; --axis) {
    const int64_t length = given.shape[axis], stride = given.strides[axis];
    if (length == 1) continue;
    if (stride < 0 || stride > kMaxTensorBytes / SizeOf(tensor.spec.dtype) / length)
      return refuse("none that is negative, and none that spans over 2^48 bytes");
    const bool broadcasts = stride == 0 && (role == kBias || role == kMask);
    if (axis == given.rank - 1 && stride != 1 && !broadcasts) return refuse("1 for the last axis");
    tensor.strides[axis + 4 - given.rank] = stride;
    tensor.dense &= stride == dense_stride;
    dense_stride *= length;
  }
  return tensor.dense || TakesStrides(role) ? absl::OkStatus() : refuse("a dense tensor");
}

}  // namespace

const char* NameOf(Role role) { return kRoleNames[role]; }

absl::StatusOr<Description> Description::Create(std::span<const attnd_tensor> tensors,
                                                std::span<const attnd_option> given_options) {
  Description call;
  for (int64_t i = 0; i < std::ssize(tensors); ++i) ATTND_RETURN_IF_ERROR(call.Add(tensors[i], i));
  ATTND_ASSIGN_OR_RETURN(Options options, ReadOptions(given_options));
  for (const Role role : {kQ, kK, options.attention.value_dim == 0 ? kV : kK, kOut, kLse}) {
    if (call.Find(role) == nullptr) return Refuse(NameOf(role), "none", "a tensor");
  }
  const auto spec_of = [&](Role role) { return call.SpecOf(role).value_or(TensorSpec()); };
  ProblemSpec spec = {.q = spec_of(kQ),
                      .k = spec_of(kK),
                      .v = spec_of(kV),
                      .bias = call.SpecOf(kBias),
                      .mask = call.SpecOf(kMask),
                      .options = std::move(options.attention),
                      .key_ranges = call.SpecOf(kKeyRanges),
                      .block_mask = call.SpecOf(kBlockMask),
                      .key_indices = call.SpecOf(kKeyIndices)};
  ATTND_RETURN_IF_ERROR(call.TakeLists(spec));
  ATTND_RETURN_IF_ERROR(call.TakePages(std::move(options.kv_lens), spec));
  if (call.Find(kDout) == nullptr) {
    ATTND_ASSIGN_OR_RETURN(call.forward_, Problem::Create(std::move(spec)));
  } else {
    ATTND_ASSIGN_OR_RETURN(
        call.backward_, BackwardProblem::Create({.forward = std::move(spec),
                                                 .dout = spec_of(kDout),
                                                 .out = spec_of(kOut),
                                                 .lse = spec_of(kLse),
                                                 .deterministic = options.deterministic,
                                                 .dlse = call.SpecOf(kDlse),
                                                 .bias_gradient = call.Find(kDbias) != nullptr}));
  }
  ATTND_RETURN_IF_ERROR(call.CheckResults());
  return call;
}

absl::Status Description::Add(const attnd_tensor& given, int64_t position) {
  if (given.name == nullptr || given.dtype == nullptr)
    return Refuse("a tensor's name or dtype", "null", "a text");
  const auto* const name = std::ranges::find(kRoleNames, std::string_view(given.name));
  if (name == kRoleNames.end())
    return absl::UnimplementedError(absl::StrCat("the kernels have no tensor ", given.name));
  const auto role = static_cast<Role>(name - kRoleNames.begin());
  if (tensors_[role]) return Refuse(given.name, "two", "one");
  const std::optional<DType> dtype = ParseDType(given.dtype);
  if (!dtype)
    return Refuse(absl::StrCat(given.name, ".dtype"), given.dtype, "a name such as bfloat16");
  ATTND_RETURN_IF_ERROR(CheckRange(absl::StrCat(given.name, ".rank"), given.rank, 0, 4));
  Tensor& tensor = tensors_[role].emplace(
      Tensor{.position = position, .spec = {*dtype, {given.shape, given.shape + given.rank}}});
  ATTND_ASSIGN_OR_RETURN(tensor.bytes, ByteSize(tensor.spec, given.name));
  return ReadStrides(given, role, tensor);
}

// The values of these tensors lie on the device. The problem gets lists of their length.
absl::Status Description::TakeLists(ProblemSpec& spec) const {
  AttentionOptions& options = spec.options;
  const auto take = [&](Role role, std::vector<float>& list, int64_t lists = 1) {
    const Tensor* const tensor = Find(role);
    if (tensor == nullptr) return absl::OkStatus();
    const int64_t count = tensor->bytes / SizeOf(tensor->spec.dtype) / lists;
    if (tensor->spec.dtype != DType::kFloat32 || count == 0 || count > INT32_MAX)
      return Refuse(NameOf(role), TextOf(tensor->spec), "1 to 2^31 - 1 elements of float32");
    if (!list.empty()) return Refuse(NameOf(role), "a tensor and an option", "one of them");
    list.assign(count, 1);
    return absl::OkStatus();
  };
  ATTND_RETURN_IF_ERROR(take(kAlibiSlopes, options.alibi_slopes));
  ATTND_RETURN_IF_ERROR(take(kSinks, options.sinks));
  if (Find(kScales) != nullptr && !(options.k_scale.empty() && options.v_scale.empty()))
    return Refuse("scales", "a tensor and an option", "one of them");
  return take(kScales, options.q_scale, /*lists=*/3);
}

// Replaces the pools of pages in `spec` by the k and v that they stand for.
absl::Status Description::TakePages(std::vector<int64_t> kv_lens, ProblemSpec& spec) {
  ATTND_RETURN_IF_ERROR(
      Expect(kHostPageTable, Find(kHostPageTable) ? SpecOf(kPageTable) : std::nullopt));
  const Tensor* const table = Find(kPageTable);
  if (table == nullptr) {
    if (!kv_lens.empty()) return Refuse("kv_lens", "some", "none without a page_table");
    return Expect(kPageScales, std::nullopt);
  }
  if (Find(kDout) != nullptr || spec.q.shape.size() != 4)
    return Refuse("page_table", "a tensor", "none in a backward or ragged call");
  const int64_t batch = spec.q.shape[0];
  const std::vector<int64_t>& shape = table->spec.shape;
  if (table->spec.dtype != DType::kInt32 || shape.size() != 2 || shape[0] != batch)
    return Refuse("page_table", TextOf(table->spec), absl::StrCat("int32 [", batch, ", n]"));
  if (std::ssize(kv_lens) != batch)
    return Refuse("kv_lens", absl::StrCat(kv_lens.size(), " values"), "one for each sequence");
  int64_t longest = 0;
  for (const int64_t length : kv_lens) {
    ATTND_RETURN_IF_ERROR(CheckRange("kv_lens", length, 0, shape[1] * kPageTokens));
    longest = std::max(longest, length);
  }

  const TensorSpec pool = spec.k;
  const Tensor* const scales = Find(kPageScales);
  for (auto [role, own] : {std::pair(kK, &spec.k), std::pair(kV, &spec.v)}) {
    if (Find(role) == nullptr) continue;
    if (own->shape.size() != 4 || own->shape[0] != pool.shape[0] || own->shape[0] > INT32_MAX ||
        own->shape[1] != kPageTokens || Find(role)->strides[0] != Find(kK)->strides[0]) {
      return Refuse(NameOf(role), TextOf(*own),
                    "[pages, 64, kv_heads, dim], with the same pages and page stride in k and v");
    }
    if ((own->dtype == DType::kFloat8E4M3) != (scales != nullptr) || !IsComputed(spec.q.dtype))
      return Refuse("page_scales", TextOf(SpecOf(kPageScales)), "them if only k and v are FP8");
    if (scales != nullptr) own->dtype = spec.q.dtype;
    own->shape[0] = batch;
    own->shape[1] = longest;
  }
  if (scales != nullptr) {
    const int64_t kv_heads = pool.shape[2], kinds = Find(kV) != nullptr ? 2 : 1;
    ATTND_RETURN_IF_ERROR(Expect(
        kPageScales, TensorSpec{DType::kFloat32, {pool.shape[0], kinds, kPageTokens, kv_heads}}));
    if (scales->strides[0] * SizeOf(DType::kFloat32) != Find(kK)->strides[0] ||
        scales->strides[1] != (kinds - 1) * kPageTokens * kv_heads ||
        scales->strides[2] != kv_heads) {
      return Refuse("page_scales.strides", ShapeText(scales->strides),
                    "dense pages that lie as many bytes apart as those of k");
    }
  }

  if (std::ranges::count(kv_lens, longest) == batch) return absl::OkStatus();
  // With an offset for each sequence, each is a segment, whose length the plan can then set.
  AttentionOptions& options = spec.options;
  if (!options.q_offset.empty() || !options.k_offset.empty())
    return Refuse("q_offset or k_offset", "some", "none where kv_lens differ");
  for (const int64_t length : kv_lens) options.q_offset.push_back(length - spec.q.shape[1]);
  kv_lens_ = std::move(kv_lens);
  return absl::OkStatus();
}

absl::Status Description::CheckResults() const {
  const ProblemSpec& spec = forward().spec();
  const Dimensions dims = DimensionsOf(spec);
  const auto only_if = [](bool wanted, std::optional<TensorSpec> tensor) {
    return wanted ? std::move(tensor) : std::nullopt;
  };
  const bool back = backward_.has_value();
  const int64_t scale_rows = std::ssize(forward().scales()) / (3 * dims.kv_heads);
  const std::pair<Role, std::optional<TensorSpec>> expected[] = {
      {kOut, forward().out_spec()},
      {kLse, forward().lse_spec()},
      {kRefusedIndices,
       only_if(spec.key_indices.has_value(), TensorSpec{DType::kInt32, {dims.batch}})},
      {kScales,
       only_if(Find(kScales), TensorSpec{DType::kFloat32, {scale_rows, 3, dims.kv_heads}})},
      {kDlse, only_if(back, SpecOf(kDlse))},
      {kDq, only_if(back, spec.q)},
      {kDk, only_if(back, spec.k)},
      {kDv, only_if(back, SpecOf(kV))},
      {kDsinks, only_if(back && !spec.options.sinks.empty(),
                        TensorSpec{DType::kFloat32, {dims.batch, dims.heads}})},
      {kDbias, only_if(back && Find(kDbias), spec.bias)}};
  for (const auto& [role, tensor] : expected) ATTND_RETURN_IF_ERROR(Expect(role, tensor));
  if (Find(kDbias) != nullptr && !Find(kBias)->dense)
    return Refuse("bias", "a strided tensor", "a dense one with dbias");
  return absl::OkStatus();
}

absl::Status Description::Expect(Role role, const std::optional<TensorSpec>& expected) const {
  if (SpecOf(role) == expected) return absl::OkStatus();
  return Refuse(NameOf(role), TextOf(SpecOf(role)), TextOf(expected));
}

std::optional<TensorSpec> Description::SpecOf(Role role) const {
  const Tensor* const tensor = Find(role);
  return tensor != nullptr ? std::optional(tensor->spec) : std::nullopt;
}

}  // namespace attnd::c
