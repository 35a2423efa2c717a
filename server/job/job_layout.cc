#include "server/job/job_layout.h"

#include <utility>

#include "server/memory/arena.h"

namespace attnd {
namespace {

static_assert(Arena::kAlignment % kScratchAlignment == 0);

BackwardBuffers ToBuffers(const PerRole<std::byte*>& at, std::byte* alibi_slopes, std::byte* sinks,
                          std::byte* scales, std::byte* page_table,
                          std::span<const PagedKeys> pages) {
  const auto floats = [](std::byte* data) { return reinterpret_cast<float*>(data); };
  BackwardBuffers buffers = {.forward = {.q = at[Role::kQ],
                                         .k = at[Role::kK],
                                         .v = at[Role::kV],
                                         .bias = at[Role::kBias],
                                         .mask = at[Role::kMask],
                                         .alibi_slopes = floats(alibi_slopes),
                                         .sinks = floats(sinks),
                                         .out = at[Role::kOut],
                                         .lse = floats(at[Role::kLse]),
                                         .scales = floats(scales),
                                         .key_ranges = at[Role::kKeyRanges],
                                         .block_mask = at[Role::kBlockMask],
                                         .key_indices = at[Role::kKeyIndices]},
                             .dout = at[Role::kDout],
                             .dq = at[Role::kDq],
                             .dk = at[Role::kDk],
                             .dv = at[Role::kDv],
                             .dsinks = floats(at[Role::kDsinks]),
                             .dlse = floats(at[Role::kDlse]),
                             .dbias = at[Role::kDbias]};
  if (!pages.empty()) pages.front().Bind(reinterpret_cast<int32_t*>(page_table), buffers.forward);
  return buffers;
}

}  // namespace

JobLayout::JobLayout(const Operation& operation, const JobInputs& inputs, int64_t scratch_bytes) {
  const auto place = [this](int64_t bytes) {
    return Extent{std::exchange(total_bytes, total_bytes + Arena::RoundUp(bytes)), bytes};
  };
  const std::span<const PagedKeys> pages = inputs.pages;
  const auto add = [&](Role role) {
    if (!pages.empty() && PagedKeys::Holds(role)) {
      const int64_t sent = std::ssize(pages) * pages.front().SentBytes(role);
      const bool waits = inputs.quantizes() && inputs.in_place[role] == nullptr;
      tensors[role] = waits ? place(sent) : Extent{.bytes = sent};
    } else if (inputs.in_place[role] != nullptr) {
      tensors[role].bytes = operation.bytes(role);
    } else {
      tensors[role] = place(operation.bytes(role));
    }
  };
  for (const Role role : InputsOf(operation.pass())) add(role);
  const TensorBytes& bytes = operation.forward().bytes();
  if (!pages.empty() && bytes.out > 0) {
    int64_t entries = 0;
    for (const PagedKeys& row : pages) entries += row.table_size();
    page_table = place(entries * int64_t{sizeof(int32_t)});
  }
  alibi_slopes = place(bytes.alibi_slopes);
  sinks = place(bytes.sinks);
  scales = place(bytes.scales);
  refused_indices = place(bytes.refused_indices);
  scratch = place(scratch_bytes);
  for (const Role role : OutputsOf(operation.pass())) add(role);
}

BackwardBuffers MakeBuffers(const PerRole<std::byte*>& tensors, const JobLayout& layout,
                            std::byte* block, std::span<const PagedKeys> pages) {
  return ToBuffers(tensors, block + layout.alibi_slopes.offset, block + layout.sinks.offset,
                   block + layout.scales.offset, block + layout.page_table.offset, pages);
}

BackwardBuffers BuffersToPlanWith(const JobInputs& inputs) {
  auto* const aligned = static_cast<std::byte*>(PlaceholderBuffers().out);
  PerRole<std::byte*> tensors = inputs.in_place;
  for (const RoleInfo& info : kRoles) {
    if (tensors[info.role] == nullptr) tensors[info.role] = aligned;
  }
  BackwardBuffers buffers = ToBuffers(tensors, aligned, aligned, aligned, aligned, inputs.pages);
  buffers.forward.refused_indices = PlaceholderBuffers().refused_indices;
  buffers.bias_sums = PlaceholderBackwardBuffers().bias_sums;
  return buffers;
}

}  // namespace attnd
