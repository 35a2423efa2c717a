#include "server/scheduler/operation.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <numeric>

namespace attnd {
namespace {

// Returns the view that starts at one row of the batch, and at one of its keys.
ScoreView StartingAt(ScoreView view, int64_t row, int64_t key) {
  if (view.data == nullptr) return view;
  view.data =
      static_cast<const std::byte*>(view.data) + view.Offset(row, 0, 0, key) * SizeOf(view.dtype);
  return view;
}

}  // namespace

std::vector<Segment> Operation::Segments(const Buffers& buffers) const {
  std::vector<Segment> segments = forward_->Segments(buffers);
  if (rows_.empty() || segments.empty()) return segments;
  const Segment whole = segments.front();
  segments.clear();
  segments.reserve(rows_.size());
  Buffers own = buffers;
  for (int64_t i = 0; i < std::ssize(rows_); ++i) {
    Segment& row = segments.emplace_back(rows_[i]->Segments(own).front());
    row.scoring.bias = StartingAt(whole.scoring.bias, i, whole.kv_len - row.kv_len);
    row.scoring.mask = StartingAt(whole.scoring.mask, i, whole.kv_len - row.kv_len);
    BlockMask& blocks = row.patterns.block_mask = whole.patterns.block_mask;
    if (blocks.data != nullptr) blocks.data += i * blocks.batch_stride;

    const TensorBytes& bytes = rows_[i]->bytes();
    own.q = static_cast<const std::byte*>(own.q) + bytes.q;
    own.out = static_cast<std::byte*>(own.out) + bytes.out;
    own.key_ranges = static_cast<const std::byte*>(own.key_ranges) + bytes.key_ranges;
    own.key_indices = static_cast<const std::byte*>(own.key_indices) + bytes.key_indices;
    own.refused_indices += bytes.refused_indices / SizeOf(DType::kInt32);
    own.lse += whole.lse.batch_stride;
    own.alibi_slopes += whole.scoring.alibi_batch_stride;
    const int32_t pages = CeilDiv(row.kv_len, kPageTokens);
    own.page_table.pages += pages;
    if (own.page_table.host_pages != nullptr) own.page_table.host_pages += pages;
  }
  return segments;
}

int64_t Operation::most_segments() const {
  const AttentionOptions& options = forward_->spec().options;
  return static_cast<int64_t>(std::max({size_t{1}, rows_.size(), options.cu_seqlens_q.size(),
                                        options.q_offset.size(), options.k_offset.size()}));
}

Operation::Tensor Operation::Find(Role role) const {
  const ProblemSpec& spec = forward_->spec();
  const TensorBytes& bytes = forward_->bytes();
  const auto optional = [](const std::optional<TensorSpec>& tensor, int64_t size) {
    return Tensor{tensor ? &*tensor : nullptr, size};
  };
  switch (InfoOf(role).shaped_like) {
    case Role::kQ:
      return {&spec.q, bytes.q};
    case Role::kK:
      return {&spec.k, bytes.k};
    case Role::kV:
      return {role == Role::kDv && spec.options.value_dim != 0 ? nullptr : &spec.v, bytes.v};
    case Role::kBias:
      return optional(spec.bias, bytes.bias);
    case Role::kMask:
      return optional(spec.mask, bytes.mask);
    case Role::kKeyRanges:
      return optional(spec.key_ranges, bytes.key_ranges);
    case Role::kBlockMask:
      return optional(spec.block_mask, bytes.block_mask);
    case Role::kKeyIndices:
      return optional(spec.key_indices, bytes.key_indices);
    case Role::kOut:
      return {&forward_->out_spec(), bytes.out};
    case Role::kLse:
      return {&forward_->lse_spec(), bytes.lse};
    case Role::kDsinks:
      return {&backward_->dsinks_spec(), backward_->bytes().dsinks};
    case Role::kDlse:
      return {&forward_->lse_spec(), backward_->bytes().dlse};
    case Role::kDbias:
      return {backward_->bias_gradient() && spec.bias ? &*spec.bias : nullptr,
              backward_->bytes().dbias};
    default:
      std::abort();  // No tensor is shaped like any other role.
  }
}

int64_t Operation::row_bytes(Role role) const {
  const RoleInfo& info = InfoOf(role);
  if (info.rows == nullptr || !has(role) || spec(role).shape.empty()) return 0;
  const auto& [dtype, shape] = spec(role);
  return std::accumulate(shape.end() - info.row_axes, shape.end(), int64_t{SizeOf(dtype)},
                         std::multiplies());
}

int64_t Operation::input_bytes() const {
  if (backward_ != nullptr) return backward_->bytes().inputs();
  TensorBytes bytes = forward_->bytes();
  if (!rows_.empty()) bytes.k = bytes.v = 0;
  for (const Problem* row : rows_) {
    bytes.k += row->bytes().k;
    bytes.v += row->bytes().v;
  }
  return bytes.inputs();
}

int64_t Operation::output_bytes() const {
  return backward_ != nullptr ? backward_->bytes().outputs() : forward_->bytes().outputs();
}

}  // namespace attnd
