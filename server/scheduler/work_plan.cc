#include "server/scheduler/work_plan.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "attnd/kernels/status_macros.h"

namespace attnd {
namespace {

int64_t AlignedScratchBytes(int64_t bytes) {
  return CeilDiv(bytes, kScratchAlignment) * kScratchAlignment;
}

// Returns the row of the dense `tensor` at which `view` starts.
int64_t FirstRow(const InputView& view, DType dtype, const void* tensor) {
  const int64_t bytes =
      static_cast<const std::byte*>(view.data) - static_cast<const std::byte*>(tensor);
  return bytes / (view.token_stride * SizeOf(dtype));
}

// Returns the largest n in [least, most] for which `holds` is true, or else `least`. Once `holds`
// is false, it must be false for every larger n.
int64_t LastThat(int64_t least, int64_t most, absl::FunctionRef<bool(int64_t)> holds) {
  if (least == most || holds(most)) return most;
  while (most - least > 1) {
    const int64_t middle = least + (most - least) / 2;
    (holds(middle) ? least : most) = middle;
  }
  return least;
}

}  // namespace

int64_t WorkPlan::HostBytes(const Operation& operation) {
  const size_t segment_bytes =
      operation.pass() == Pass::kForward ? sizeof(Segment) : sizeof(BackwardSegment);
  return operation.most_segments() * static_cast<int64_t>(segment_bytes + sizeof(Part));
}

WorkPlan::Segments WorkPlan::Lower(const Operation& operation, const BackwardBuffers& buffers) {
  if (operation.pass() == Pass::kForward) return operation.Segments(buffers.forward);
  return operation.backward().Segments(buffers);
}

absl::StatusOr<WorkPlan> WorkPlan::Create(const Operation& operation, const Backend& backend,
                                          const BackwardBuffers& buffers) {
  WorkPlan plan;
  plan.segments_ = Lower(operation, buffers);
  if (operation.pass() == Pass::kBackward) {
    plan.scratch_bytes_ = plan.bias_sums_bytes_ =
        AlignedScratchBytes(operation.backward().bytes().bias_sums);
  }
  const auto add = [&](const auto& all) { return plan.AddParts(all, backend, buffers.forward); };
  ATTND_RETURN_IF_ERROR(std::visit(add, plan.segments_));
  std::set<std::string_view> names;
  for (const Part& part : plan.parts_) names.insert(part.kernel.name);
  for (const std::string_view name : names) {
    plan.kernel_.append(plan.kernel_.empty() ? "" : ",").append(name);
  }
  return plan;
}

template <typename AnySegment>
absl::Status WorkPlan::AddParts(const std::vector<AnySegment>& segments, const Backend& backend,
                                const Buffers& buffers) {
  parts_.reserve(segments.size());
  int64_t sequences = 0;
  for (const AnySegment& segment : segments) {
    ATTND_ASSIGN_OR_RETURN(const KernelPlan kernel, backend.Plan(segment));
    const Segment& forward = ForwardOf(segment);
    const Tiling tiling = TilingOf(segment, kernel);
    const Rows start = {.queries = FirstRow(forward.q, forward.q_dtype(), buffers.q),
                        .keys = FirstRow(forward.k, forward.kv_dtype(), buffers.k),
                        .sequences = sequences};
    parts_.push_back({kernel, tiling, totals_, start});
    sequences += forward.batch;
    totals_.blocks += int64_t{forward.batch} * tiling.blocks();
    totals_.cost += forward.batch * CostOfFirst(segment, kernel, tiling.tokens);
    scratch_bytes_ += AlignedScratchBytes(kernel.scratch_bytes);
    workspace_bytes_ = std::max(workspace_bytes_, kernel.workspace_bytes);
    flops_ += Flops(segment);
    scores_bytes_ += 1.0 * SizeOf(forward.dtype) * forward.batch * forward.heads * forward.q_len *
                     forward.kv_len;
  }
  return absl::OkStatus();
}

void WorkPlan::AddEmptyBlock(const char* kernel, double cost) {
  const Segment no_rows = {.batch = 1, .heads = 1, .kv_heads = 1, .head_dim = 1, .value_dim = 1};
  const KernelPlan plan = {.name = kernel, .tile_rows = 1, .tile_keys = 1};
  segments_ = std::vector{no_rows};
  parts_ = {{plan, TilingOf(no_rows, plan)}};
  totals_ = {.blocks = 1, .cost = cost};
  kernel_ = kernel;
}

void WorkPlan::Bind(const Operation& operation, BackwardBuffers buffers, std::byte* scratch) {
  if (operation.output_bytes() == 0) return;  // It has at most an empty block.
  buffers.bias_sums = reinterpret_cast<float*>(scratch);
  scratch += bias_sums_bytes_;
  segments_ = {};  // Frees the old list first, so that there are never two.
  segments_ = Lower(operation, buffers);
  const auto share_out = [&](auto& segments) {
    for (size_t i = 0; i < segments.size(); ++i) {
      segments[i].scratch = scratch;
      scratch += AlignedScratchBytes(parts_[i].kernel.scratch_bytes);
    }
  };
  std::visit(share_out, segments_);
}

double WorkPlan::WorstCost(Slice slice, const LaunchSize& size) const {
  double cost = Cost(slice);
  if (std::holds_alternative<std::vector<Segment>>(segments_)) return cost;
  const auto cost_of_first = [&](size_t part, int32_t tokens) {
    return Visit(part, [&](const auto& s) { return CostOfFirst(s, parts_[part].kernel, tokens); });
  };
  const Position last = Locate(slice.end - 1);
  for (size_t part = Locate(slice.begin).part; part <= last.part; ++part) {
    const Tiling& tiling = parts_[part].tiling;
    const double item = cost_of_first(part, Min(tiling.tile, tiling.tokens)) / tiling.items;
    cost = std::max(cost, item * static_cast<double>(size.tiles));
  }
  const Tiling& tiling = parts_[last.part].tiling;
  const bool starts_last = last.tokens.begin / tiling.tile < slice.end - slice.begin;
  return cost + (starts_last ? cost_of_first(last.part, tiling.tokens) : 0);
}

Rows WorkPlan::RowsOf(int64_t blocks) const {
  if (blocks == 0) return {};
  const Position last = Locate(blocks - 1);
  if (last.tokens.end == parts_[last.part].tiling.tokens) {
    return InRequest(last.part, last.sequence + 1, {});
  }
  const auto written = [&](const auto& segment) { return RowsWritten(segment, last.tokens.end); };
  return InRequest(last.part, last.sequence, Visit(last.part, written));
}

int64_t WorkPlan::BlocksWithin(const Rows& present) const {
  return LastThat(0, blocks(), [&](int64_t count) {
    // No block reaches further into a tensor than the one after it, so the last one decides.
    const Position last = Locate(count - 1);
    const auto read = [&](const auto& segment) {
      return RowsRead(segment, parts_[last.part].kernel, last.tokens);
    };
    const Rows needed = InRequest(last.part, last.sequence, Visit(last.part, read));
    return needed.queries <= present.queries && needed.keys <= present.keys;
  });
}

WorkPlan::Slice WorkPlan::Cut(Slice slice, const LaunchSize& size, int64_t max_segments) const {
  const int64_t blocks_to_fill_device = size.tiles / parts_.front().tiling.items;
  return {slice.begin, LastThat(slice.begin + 1, slice.end, [&](int64_t end) {
            const Slice start = {slice.begin, end};
            return CountSegments(start) <= max_segments &&
                   (end - slice.begin <= blocks_to_fill_device || Cost(start) <= size.flops);
          })};
}

bool WorkPlan::CanRepeat(Slice slice) const {
  if (bias_sums_bytes_ > 0) return slice.begin == 0;
  return std::holds_alternative<std::vector<Segment>>(segments_) ||
         Locate(slice.begin).tokens.begin == 0;
}

int64_t WorkPlan::CountSegments(Slice slice) const {
  // Either end may cut a sequence off its part.
  return static_cast<int64_t>(Locate(slice.end - 1).part - Locate(slice.begin).part) + 3;
}

void WorkPlan::AppendSegments(Slice slice, LaunchWork& to) const {
  for (int64_t block = slice.begin; block < slice.end;) {
    const Position first = Locate(block);
    const Tiling& tiling = parts_[first.part].tiling;
    const int64_t left = slice.end - block;
    Visit(first.part, [&](const auto& segment) {
      if (first.tokens.begin == 0 && left >= tiling.blocks()) {  // Whole sequences.
        const int64_t end =
            std::min<int64_t>(ForwardOf(segment).batch, first.sequence + left / tiling.blocks());
        AddPart(segment, {first.sequence, static_cast<int32_t>(end)}, {0, tiling.tokens}, to);
        block += (end - first.sequence) * tiling.blocks();
      } else {  // Some tokens of one.
        const int64_t end =
            std::min<int64_t>(tiling.tokens, first.tokens.begin + left * tiling.tile);
        const Range tokens = {first.tokens.begin, static_cast<int32_t>(end)};
        AddPart(segment, {first.sequence, first.sequence + 1}, tokens, to);
        block += CeilDiv(tokens.size(), tiling.tile);
      }
    });
  }
}

WorkPlan::Position WorkPlan::Locate(int64_t block) const {
  const auto first_block = [](const Part& part) { return part.before.blocks; };
  const auto part = std::ranges::upper_bound(parts_, block, {}, first_block) - 1;
  const Tiling& tiling = part->tiling;
  const int64_t within = block - part->before.blocks;
  const auto token = static_cast<int32_t>(within % tiling.blocks()) * tiling.tile;
  return {.part = static_cast<size_t>(part - parts_.begin()),
          .sequence = static_cast<int32_t>(within / tiling.blocks()),
          .tokens = {token, Min(token + tiling.tile, tiling.tokens)}};
}

double WorkPlan::CostBefore(int64_t block) const {
  if (block == 0) return 0;
  if (block == blocks()) return totals_.cost;
  const Position at = Locate(block);
  const Part& part = parts_[at.part];
  return Visit(at.part, [&](const auto& segment) {
    return part.before.cost + at.sequence * CostOfFirst(segment, part.kernel, part.tiling.tokens) +
           (at.tokens.begin > 0 ? CostOfFirst(segment, part.kernel, at.tokens.begin) : 0);
  });
}

Rows WorkPlan::InRequest(size_t part, int32_t sequence, const Rows& within) const {
  const Rows& start = parts_[part].start;
  return Visit(part, [&](const auto& segment) {
    const Segment& forward = ForwardOf(segment);
    return Rows{.queries = start.queries + int64_t{sequence} * forward.q_len + within.queries,
                .keys = start.keys + int64_t{sequence} * forward.kv_len + within.keys,
                .sequences = start.sequences + sequence};
  });
}

}  // namespace attnd
