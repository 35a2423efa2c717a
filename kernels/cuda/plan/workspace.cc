#include "kernels/cuda/plan/workspace.h"

namespace attnd::gpu {
namespace {

// With fewer keys there is hardly a tile to skip. The limit looks at one sequence alone, since a
// skipped tile also hides a NaN, and that should not depend on the batch.
constexpr int32_t kLeastKeys = 129;

Summary PlanSummary(const Segment& segment, const Patterns& patterns, const ScoreView& view,
                    bool wide, Range keys, Workspace& workspace, std::vector<SummaryJob>& jobs) {
  const BlockMask& blocks = patterns.block_mask;
  const bool ranges = patterns.key_ranges != nullptr;
  const bool by_sequence = view.batch_stride != 0 || blocks.batch_stride != 0 || ranges;
  const bool by_head = view.head_stride != 0 || blocks.head_stride != 0;
  const bool by_row = view.row_stride != 0 || blocks.row_stride != 0 || ranges;
  const auto all_or_first = [](bool all, Range range) {
    return all ? range : Range{range.begin, range.begin + 1};
  };
  SummaryJob job = {.patterns = patterns,
                    .view = view,
                    .wide = wide,
                    .sequences = all_or_first(by_sequence, segment.sequences),
                    .rows = all_or_first(by_row, segment.rows),
                    .heads = by_head ? segment.heads : 1,
                    .kv_len = segment.kv_len,
                    .keys = keys,
                    .band = by_row ? segment.scoring.band : Band{}};
  if (!job.reads_view() && !patterns.masks()) return {};
  job.summary = {.cells = workspace.Take<uint8_t>(job.cells())};
  if (job.summary.cells == nullptr) return {};
  const int32_t head_cells = job.row_cells() * job.key_cells();
  if (by_sequence) job.summary.batch_stride = job.heads * head_cells;
  if (by_head) job.summary.head_stride = head_cells;
  if (by_row) job.summary.row_stride = job.key_cells();
  jobs.push_back(job);
  return job.summary;
}

}  // namespace

void PlanSummaries(SegmentPlan& plan, Range keys, Workspace& workspace,
                   std::vector<SummaryJob>& jobs) {
  const Segment& s = plan.segment;
  if (s.kv_len < kLeastKeys || plan.PartRows() == 0 || keys.empty() || s.patterns.indexed()) return;
  plan.mask_summary =
      PlanSummary(s, s.patterns, s.scoring.mask, plan.wide_mask, keys, workspace, jobs);
  plan.bias_summary = PlanSummary(s, {}, s.scoring.bias, plan.wide_bias, keys, workspace, jobs);
}

}  // namespace attnd::gpu
