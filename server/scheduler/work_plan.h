// A WorkPlan cuts a request into a row of blocks. Any run of consecutive blocks can be one launch.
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

// Blocks (see blocks.h) are numbered in the order of their tokens in memory. So one number can say
// how much of a request has arrived, how much is computed, or how much may be sent. The kernel is
// chosen once, from whole sequences, so no way of cutting changes a bit of the result.
//
// In the forward pass, only BackwardBuffers::forward is used.
class WorkPlan {
 public:
  // The blocks from `begin` up to `end`.
  struct Slice {
    int64_t begin = 0;
    int64_t end = 0;
  };

  // Returns an upper bound on the host memory of a plan for `operation`, without making the plan.
  static int64_t HostBytes(const Operation& operation);

  // Plans `operation`, or fails if the backend can't compute it. `buffers` are never read. Only
  // their alignment matters, and whether they have pages.
  static absl::StatusOr<WorkPlan> Create(
      const Operation& operation, const Backend& backend,
      const BackwardBuffers& buffers = PlaceholderBackwardBuffers());

  // Gives a plan without blocks one that computes nothing, so that its task gets a launch. `kernel`
  // names that launch, and has static storage. `cost` is as in Cost().
  void AddEmptyBlock(const char* kernel, double cost);

  // Tells the plan where its operation's tensors lie, and gives it scratch_bytes() of scratch. Call
  // it before AppendSegments().
  void Bind(const Operation& operation, BackwardBuffers buffers, std::byte* scratch);

  int64_t blocks() const { return totals_.blocks; }
  const std::string& kernel() const { return kernel_; }  // Several names are joined by commas.
  // The plan must be that of a forward pass.
  const std::vector<Segment>& forward_segments() const { return std::get<0>(segments_); }
  int64_t scratch_bytes() const { return scratch_bytes_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  double flops() const { return flops_; }
  // The size that the score matrix would have had.
  double scores_bytes() const { return scores_bytes_; }

  // Estimates the time that `slice` takes, in FLOPs. Tiny head dims, windows and sequences are
  // rounded up to what a tiled kernel spends on them.
  double Cost(Slice slice) const { return CostBefore(slice.end) - CostBefore(slice.begin); }

  // Returns Cost() in the worst case, on a device of this size. A backward slice lasts as long as
  // its longest piece of work, which visits all rows. It may also have to compute the softmax of
  // its whole sequences again first.
  double WorstCost(Slice slice, const LaunchSize& size) const;

  // Returns how far the outputs are final after the first `blocks` blocks.
  Rows RowsOf(int64_t blocks) const;

  // Returns how many blocks, from the first on, need no more than the rows that are present.
  int64_t BlocksWithin(const Rows& present) const;

  // Returns the longest start of `slice` that suits one launch, and at least one block. `slice` is
  // not empty.
  Slice Cut(Slice slice, const LaunchSize& size, int64_t max_segments) const;

  // Returns whether `slice` may run again after a failed launch. It may not if it adds to the sums
  // of an earlier slice.
  bool CanRepeat(Slice slice) const;

  // Returns an upper bound on the number of segments that AppendSegments() would append.
  int64_t CountSegments(Slice slice) const;
  void AppendSegments(Slice slice, LaunchWork& to) const;

 private:
  // Sums over all the blocks before some point.
  struct Totals {
    int64_t blocks = 0;
    double cost = 0;
  };

  // Each segment in segments_ has one Part.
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
  // Converts rows within a sequence to rows within the request.
  Rows InRequest(size_t part, int32_t sequence, const Rows& within) const;

  Segments segments_;
  std::vector<Part> parts_;
  Totals totals_;
  std::string kernel_;
  int64_t scratch_bytes_ = 0;
  int64_t bias_sums_bytes_ = 0;  // The scratch starts with these. All segments share them.
  int64_t workspace_bytes_ = 0;
  double flops_ = 0;
  double scores_bytes_ = 0;
};

}  // namespace attnd
