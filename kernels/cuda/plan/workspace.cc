#include "kernels/cuda/plan/workspace.h"

namespace attnd::gpu {
namespace {

// With fewer keys there is hardly a tile to skip. The limit looks at one sequence alone, since a
// skipped tile also hides a NaN, and that should not depend on the batch.
constexpr int32_t kLeastKeys = 129;

Summary PlanSummary(const Segment& segment, const ScoreView& view, bool wide, Range keys,
                    Workspace& workspace, std::vector<SummaryJob>& jobs) {
  if (view.data == nullptr || view.key_stride != 1) return {};
  const auto unless_broadcast = [](Range range, int64_t stride) {
    return stride != 0 ? range : Range{range.begin, range.begin + 1};
  };
  SummaryJob job = {.view = view,
                    .wide = wide,
                    .sequences = unless_broadcast(segment.sequences, view.batch_stride),
                    .rows = unless_broadcast(segment.rows, view.row_stride),
                    .heads = view.head_stride != 0 ? segment.heads : 1,
                    .kv_len = segment.kv_len,
                    .keys = keys,
                    .band = view.row_stride != 0 ? segment.scoring.band : Band{}};
  const int32_t head_cells = job.row_cells() * job.key_cells();
  job.summary = {.cells = workspace.Take<uint8_t>(job.cells())};
  if (job.summary.cells == nullptr) return {};
  if (view.batch_stride != 0) job.summary.batch_stride = job.heads * head_cells;
  if (view.head_stride != 0) job.summary.head_stride = head_cells;
  if (view.row_stride != 0) job.summary.row_stride = job.key_cells();
  jobs.push_back(job);
  return job.summary;
}

}  // namespace

void PlanSummaries(SegmentPlan& plan, Range keys, Workspace& workspace,
                   std::vector<SummaryJob>& jobs) {
  const Segment& s = plan.segment;
  if (s.kv_len < kLeastKeys || plan.PartRows() == 0 || keys.empty()) return;
  plan.mask_summary = PlanSummary(s, s.scoring.mask, plan.wide_mask, keys, workspace, jobs);
  plan.bias_summary = PlanSummary(s, s.scoring.bias, plan.wide_bias, keys, workspace, jobs);
}

}  // namespace attnd::gpu
