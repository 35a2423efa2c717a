#include "client/cpp/wire/options.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace attnd::client {
namespace {

// Copies the options that AttentionOptions and StepOptions hold in the same form.
template <typename To, typename From>
To CommonOptions(const From& from) {
  return {.scale = from.scale,
          .causal = from.causal,
          .window_right = from.window_right,
          .sink_tokens = from.sink_tokens,
          .softcap = from.softcap,
          .alibi_slopes = from.alibi_slopes,
          .sinks = from.sinks,
          .block_size = from.block_size,
          .block_offset = from.block_offset};
}

}  // namespace

v1::AttentionOptions ToMessage(const AttentionOptions& options) {
  const auto add = [](auto* field, const auto& list) { field->Add(list.begin(), list.end()); };
  v1::AttentionOptions to;
  if (options.scale) to.set_scale(*options.scale);
  to.set_causal(options.causal);
  add(to.mutable_q_offset(), options.q_offset);
  add(to.mutable_k_offset(), options.k_offset);
  if (options.window_left != kUnbounded) to.mutable_window()->set_left(options.window_left);
  if (options.window_right != kUnbounded) to.mutable_window()->set_right(options.window_right);
  to.set_sink_tokens(options.sink_tokens);
  to.set_softcap(options.softcap);
  add(to.mutable_alibi_slopes(), options.alibi_slopes);
  add(to.mutable_sinks(), options.sinks);
  add(to.mutable_cu_seqlens_q(), options.cu_seqlens_q);
  add(to.mutable_cu_seqlens_k(), options.cu_seqlens_k);
  // An older server refuses these fields, so they travel only where they matter.
  if (options.dropout != 0) {
    to.set_dropout(options.dropout);
    if (options.seed) to.set_seed(*options.seed);
    to.set_first_sequence(options.first_sequence);
    to.set_first_head(options.first_head);
  }
  to.set_value_dim(options.value_dim);
  add(to.mutable_q_scale(), options.q_scale);
  add(to.mutable_k_scale(), options.k_scale);
  add(to.mutable_v_scale(), options.v_scale);
  if (options.block_size != kDefaultBlockSize) to.set_block_size(options.block_size);
  to.set_block_offset(options.block_offset);
  return to;
}

v1::AttentionOptions ToMessage(const StepOptions& options) {
  v1::AttentionOptions to = ToMessage(CommonOptions<AttentionOptions>(options));
  if (options.q_offset) to.add_q_offset(*options.q_offset);
  if (options.k_offset != 0) to.add_k_offset(options.k_offset);
  if (options.window_left) to.mutable_window()->set_left(*options.window_left);
  return to;
}

absl::StatusOr<StepOptions> StepOptions::From(const AttentionOptions& options) {
  if (options.q_offset.size() > 1 || options.k_offset.size() > 1 || !options.cu_seqlens_q.empty() ||
      !options.cu_seqlens_k.empty()) {
    return absl::InvalidArgumentError("options: got those of a batch, expected one sequence's");
  }
  if (options.dropout != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "dropout: got ", options.dropout, ", expected 0, since a cache has no backward pass"));
  }
  const auto given = [&](auto list) { return !(options.*list).empty(); };
  if (options.value_dim != 0 || std::ranges::any_of(kPerKvHeadOptions, given)) {
    return absl::InvalidArgumentError(
        "options: got value_dim or a scale for FP8, expected none in a step on a cache");
  }
  auto step = CommonOptions<StepOptions>(options);
  if (!options.q_offset.empty()) step.q_offset = options.q_offset[0];
  if (!options.k_offset.empty()) step.k_offset = options.k_offset[0];
  step.window_left = options.window_left;
  return step;
}

}  // namespace attnd::client
