// A request's work as a row of blocks, which can run in any runs of consecutive ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "server/scheduler/blocks.h"
#include "server/scheduler/operation.h"
#include "server/worker/backend.h"

namespace attnd {

// Blocks (see blocks.h) are numbered in the order of their tokens in memory, so one number says how
// far a request has come: what has arrived, what is computed, what may be sent. The kernel is
// planned once, from whole sequences, so no way of cutting changes a bit of the result.
//
// For the forward pass, only BackwardBuffers::forward counts.
class WorkPlan {
 public:
  // The blocks from `begin` up to `end`.
  struct Slice {
    int64_t begin = 0;
    int64_t end = 0;
  };

  // An upper bound on the host memory of a plan for `operation`, known before it is made.
  static int64_t HostBytes(const Operation& operation);

  // Fails where the backend can't compute the operation. Of `buffers`, which are never read, only
  // the alignment and the use of pages count.
  static absl::StatusOr<WorkPlan> Create(
      const Operation& operation, const Backend& backend,
      const BackwardBuffers& buffers = PlaceholderBackwardBuffers());

  // Says where the same operation's tensors lie, and scratch_bytes() of scratch. Comes before
  // AppendSegments().
  void Bind(const Operation& operation, const BackwardBuffers& buffers, std::byte* scratch);

  int64_t blocks() const { return totals_.blocks; }
  const std::string& kernel() const { return kernel_; }  // Several names are joined by commas.
  int64_t scratch_bytes() const { return scratch_bytes_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  double flops() const { return flops_; }
  double scores_bytes() const { return scores_bytes_; }  // Had they been materialized.

  // Stands for time. It is the FLOPs, but with tiny head dims, windows and sequences rounded up to
  // what a tiled kernel spends on them.
  double Cost(Slice slice) const { return CostBefore(slice.end) - CostBefore(slice.begin); }

  // The same at the worst, on a device of this size. A backward slice lasts as long as its longest
  // item, which visits all rows, and may first run the softmax of its whole sequences again.
  double WorstCost(Slice slice, const LaunchSize& size) const;

  // How far the outputs are final after the first `blocks` blocks.
  Rows RowsOf(int64_t blocks) const;

  // How many of the first blocks read no more than these queries and keys.
  int64_t BlocksWithin(const Rows& present) const;

  // The longest start of `slice`, which is not empty, that suits one launch. At least one block.
  Slice Cut(Slice slice, const LaunchSize& size, int64_t max_segments) const;

  // Whether `slice` may run again after a launch that failed. One that adds to the sums of an
  // earlier slice may not.
  bool CanRepeat(Slice slice) const;

  // At least as many as AppendSegments() would append.
  int64_t CountSegments(Slice slice) const;
  void AppendSegments(Slice slice, LaunchWork& to) const;

 private:
  // Sums over all the blocks before some point.
  struct Totals {
    int64_t blocks = 0;
    double cost = 0;
  };

  // What goes with each of segments_.
  struct Part {
    KernelPlan kernel;
    Tiling tiling;
    Totals before;
    Rows start;
  };

  struct Position {
    size_t part = 0;
    int32_t sequence = 0;
    Range tokens;
  };

  using Segments = std::variant<std::vector<Segment>, std::vector<BackwardSegment>>;

  static Segments Lower(const Operation& operation, const BackwardBuffers& buffers);

  WorkPlan() = default;

  template <typename AnySegment>
  absl::Status AddParts(const std::vector<AnySegment>& segments, const Backend& backend,
                        const Buffers& buffers);
  // Calls `function` with the part's segment, of either kind.
  auto Visit(size_t part, const auto& function) const {
    return std::visit([&](const auto& segments) { return function(segments[part]); }, segments_);
  }
  Position Locate(int64_t block) const;
  double CostBefore(int64_t block) const;
  // From rows within a sequence to rows within the request.
  Rows InRequest(size_t part, int32_t sequence, const Rows& within) const;

  Segments segments_;
  std::vector<Part> parts_;
  Totals totals_;
  std::string kernel_;
  int64_t scratch_bytes_ = 0;
  int64_t workspace_bytes_ = 0;
  double flops_ = 0;
  double scores_bytes_ = 0;
};

}  // namespace attnd
