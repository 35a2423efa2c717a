#include "client/cli/run/ambiguities.h"

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"

namespace attnd::cli {
namespace {

constexpr const char* kHeadsFirstHint =
    "if the files hold [batch, heads, length, d], pass --layout bhsd";
constexpr int64_t kMostLikelyHeads = 128;

// A bias and a mask have the same axes, so the same mistakes can be made with both.
struct ScoreTensor {
  const char* name;
  std::optional<TensorSpec> ProblemSpec::*spec;
};
constexpr ScoreTensor kScoreTensors[] = {{"bias", &ProblemSpec::bias},
                                         {"mask", &ProblemSpec::mask}};

ProblemSpec SpecOf(const client::Request& request) {
  ProblemSpec spec{
      .q = request.q.spec, .k = request.k.spec, .v = request.v.spec, .options = request.options};
  if (request.bias) spec.bias = request.bias->spec;
  if (request.mask) spec.mask = request.mask->spec;
  if (request.key_ranges) spec.key_ranges = request.key_ranges->spec;
  if (request.block_mask) spec.block_mask = request.block_mask->spec;
  if (request.key_indices) spec.key_indices = request.key_indices->spec;
  return spec;
}

bool IsValidWithHeadsFirst(ProblemSpec spec) {
  for (TensorSpec* tensor : {&spec.q, &spec.k, &spec.v}) {
    if (!tensor->shape.empty()) std::swap(tensor->shape[1], tensor->shape[2]);
  }
  return Problem::Create(std::move(spec)).ok();
}

// Frameworks save masks as [batch, kv_len] and as [batch, q_len, kv_len], but broadcasting takes
// their first axis for the queries or the heads. Returns advice if that axis could be the batch,
// and otherwise "".
std::string BatchFirstHint(ProblemSpec spec, const ScoreTensor& which) {
  std::optional<TensorSpec>& tensor = spec.*which.spec;
  if (!tensor || tensor->shape.size() < 2 || tensor->shape.size() > 3 || tensor->shape[0] < 2)
    return "";
  tensor->shape.insert(tensor->shape.begin() + 1, 4 - tensor->shape.size(), 1);
  if (!Problem::Create(spec).ok()) return "";
  return absl::StrCat("if the first axis of ", which.name, " is the batch, save it with the shape ",
                      ShapeText(tensor->shape));
}

// Returns whether a bias holds both 0s and 1s, and nothing else.
bool LooksLikeAMask(const client::TensorRef& bias) {
  bool has_zero = false;
  bool has_one = false;
  for (size_t at = 0; at < bias.data.size(); at += SizeOf(bias.spec.dtype)) {
    float value = 0;
    ToFloat(bias.spec.dtype, &bias.data[at], {&value, 1});
    if (value != 0 && value != 1) return false;
    (value == 0 ? has_zero : has_one) = true;
  }
  return has_zero && has_one;
}

}  // namespace

std::vector<std::string> Ambiguities(const client::Request& request, bool layout_is_assumed) {
  const ProblemSpec spec = SpecOf(request);
  std::vector<std::string> warnings;
  if (layout_is_assumed && IsValidWithHeadsFirst(spec)) {
    const int64_t keys = spec.k.shape[1];
    const int64_t heads = spec.k.shape[2];
    if (heads > keys || (keys > 1 && keys <= kMostLikelyHeads)) {
      warnings.push_back(absl::StrCat("k has ", heads, " heads and only ", keys, " keys; ",
                                      kHeadsFirstHint, ", and otherwise --layout bshd"));
    }
  }
  for (const ScoreTensor& which : kScoreTensors) {
    const std::string hint = BatchFirstHint(spec, which);
    if (hint.empty()) continue;
    const bool has_two_axes = (spec.*which.spec)->shape.size() == 2;
    warnings.push_back(absl::StrCat(which.name, " is read as ",
                                    has_two_axes ? "[q_len, kv_len]" : "[heads, q_len, kv_len]",
                                    "; ", hint));
  }
  if (request.bias && LooksLikeAMask(*request.bias)) {
    warnings.emplace_back(
        "bias holds only 0s and 1s, which are added to the scores and hide no key; if it is a "
        "mask, pass it with --mask");
  }
  return warnings;
}

std::string HintsFor(const client::Request& request, bool layout_is_assumed) {
  const ProblemSpec spec = SpecOf(request);
  std::string hints;
  if (layout_is_assumed && IsValidWithHeadsFirst(spec))
    absl::StrAppend(&hints, "; ", kHeadsFirstHint);
  for (const ScoreTensor& which : kScoreTensors) {
    const std::string hint = BatchFirstHint(spec, which);
    if (!hint.empty()) absl::StrAppend(&hints, "; ", hint);
  }
  return hints;
}

}  // namespace attnd::cli
