#include "kernels/cuda/plan/schedule.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/cuda/plan/forks.h"

namespace attnd::gpu {
namespace {

// A Piece is some splits of some sequences. Each piece becomes one plan.
struct Piece {
  Segment segment;
  Splits splits;
  Range own;                 // The piece computes these splits.
  int32_t group_piece = -1;  // For a fork, this is the piece that computes its shared splits.
  // For a fork, this is its first row in that piece. For that piece, this is its first in q_rows.
  int32_t first_row = 0;
  bool is_group = false;

  int64_t run_items = 0;
  int32_t tiles = 0;        // The piece's last rows visit this many tiles in `own`.
  int32_t first_tiles = 0;  // Its first rows visit this many.

  bool shares() const { return is_group || group_piece >= 0; }
  // Returns how many splits a run has, if runs should have `run_tiles` tiles.
  int32_t RunLength(int32_t run_tiles) const {
    return std::clamp(run_tiles / splits.tiles, 1, kMaxSplits);
  }
  int32_t LongestRun(int32_t run_tiles) const {
    return static_cast<int32_t>(
        std::min<int64_t>(tiles, int64_t{RunLength(run_tiles)} * splits.tiles));
  }
  Runs RunsOf(int32_t run_tiles) const {
    return Runs::Covering(own, splits.count, RunLength(run_tiles));
  }
};

Piece WholePiece(const Segment& segment, const Kernel& kernel) {
  const Splits splits(segment, kernel);
  return {.segment = segment, .splits = splits, .own = {0, splits.count}};
}

// Returns a piece that treats the rows of all forks as one sequence, with only their shared keys.
Piece GroupPiece(const Segment& fork, int32_t rows, int32_t shared_splits, const Kernel& kernel) {
  Piece piece = WholePiece(fork, kernel);
  piece.is_group = true;
  piece.own.end = shared_splits;
  // With this count, each of the piece's runs is a whole node in every fork's tree.
  piece.splits.count = kMaxSplits;
  piece.segment.q_len = rows;
  piece.segment.rows = {0, rows};
  piece.segment.kv_len = shared_splits * piece.splits.tiles * kernel.tile_keys;
  piece.segment.scoring.band = {};
  return piece;
}

std::vector<Piece> CutIntoPieces(std::span<const Segment> segments,
                                 std::span<const ForkGroup> groups, const Kernel& kernel,
                                 std::vector<const void*>& q_rows) {
  std::vector<Piece> pieces;
  pieces.reserve(segments.size() + groups.size());
  std::vector<std::vector<int32_t>> forks_of(groups.empty() ? 0 : segments.size());
  const auto some_of = [&](int32_t segment, Range sequences) {
    Segment part = segments[segment];
    part.sequences = sequences;
    return part;
  };
  for (const ForkGroup& group : groups) {
    const auto first_row = static_cast<int32_t>(q_rows.size());
    const auto group_piece = static_cast<int32_t>(pieces.size() + group.forks.size());
    for (const auto [segment, sequence] : group.forks) {
      forks_of[segment].push_back(sequence);
      Piece& piece =
          pieces.emplace_back(WholePiece(some_of(segment, {sequence, sequence + 1}), kernel));
      piece.own.begin = group.shared_splits;
      piece.group_piece = group_piece;
      piece.first_row = static_cast<int32_t>(q_rows.size()) - first_row;
      const Segment& s = piece.segment;
      for (int32_t row = s.rows.begin; row < s.rows.end; ++row) {
        q_rows.push_back(static_cast<const std::byte*>(s.q.data) +
                         s.q.Offset(sequence, row, 0) * SizeOf(s.dtype));
      }
    }
    const int32_t rows = static_cast<int32_t>(q_rows.size()) - first_row;
    pieces.push_back(GroupPiece(pieces.back().segment, rows, group.shared_splits, kernel));
    pieces.back().first_row = first_row;
  }
  for (int32_t i = 0; i < std::ssize(segments); ++i) {
    int32_t begin = segments[i].sequences.begin;
    const auto add_until = [&](int32_t end) {
      if (begin < end) pieces.push_back(WholePiece(some_of(i, {begin, end}), kernel));
      begin = end + 1;
    };
    if (!groups.empty()) {
      std::ranges::sort(forks_of[i]);
      std::ranges::for_each(forks_of[i], add_until);
    }
    add_until(segments[i].sequences.end);
  }
  for (Piece& piece : pieces) {
    piece.run_items = CountItems(piece.segment, kernel);
    const Segment& s = piece.segment;
    const Range first_rows = {s.rows.begin, Min(s.rows.end, s.rows.begin + kernel.tile_rows)};
    const KeyTiles first = TilesOf(s, first_rows, kernel.tile_keys);
    const int32_t shared_tiles = piece.own.begin * piece.splits.tiles;
    piece.tiles = Max(1, LongestItem(s, kernel) - shared_tiles);
    piece.first_tiles = std::clamp(first.count() - shared_tiles, 1, piece.tiles);
  }
  return pieces;
}

int64_t RowFloats(const Kernel& kernel) { return kPartialHeaderFloats + kernel.value_dim; }

int64_t PartRows(const Segment& s) { return int64_t{s.sequences.size()} * s.rows.size() * s.heads; }

// Returns the bytes of K and V that the pieces read.
double KeyBytes(std::span<const Piece> pieces, const Kernel& kernel) {
  double bytes = 0;
  for (const Piece& piece : pieces) {
    const Segment& s = piece.segment;
    const int32_t values = kernel.wide() && ValuesLieInKeys(s) ? 0 : s.value_dim;
    // With FP8 scores, the head dim counts pairs of elements.
    const DType columns = kernel.fp8_scores ? s.dtype : s.kv_dtype();
    bytes += 1.0 * s.sequences.size() * s.kv_heads * piece.tiles * kernel.tile_keys *
             (s.head_dim + values) * static_cast<double>(SizeOf(columns));
  }
  return bytes;
}

// Returns the microseconds that one block takes for a tile on an H100.
double TileTime(const Kernel& kernel) {
  const double flops = kernel.wide_on_hopper()           ? 5e6
                       : kernel.family == Family::kSm90  ? 6e6
                       : kernel.dtype == DType::kFloat32 ? 0.25e6
                                                         : 2.5e6;
  // With smaller head dims the softmax sets the pace.
  const int32_t depth = Max(160, kernel.head_dim + kernel.value_dim);
  const double time =
      2.0 * kernel.tile_rows * kernel.tile_keys * depth * kernel.resident_blocks / flops;
  // With key indices, a block makes one trip to a busy memory for each tile, however small that is.
  constexpr double kTripTime = 3;
  return kernel.variant == Variant::kIndexed ? std::max(time, kTripTime) : time;
}

// An Estimate gives the time and the memory that a launch takes. It assumes that each run has
// `run_tiles` tiles, or as near to that as it can.
struct Estimate {
  // This is in microseconds on an H100. On another GPU, it still orders the choices well.
  double time = 0;
  int64_t partial_floats = 0;
  int32_t stack_floats = 0;  // Each block needs this many.

  Estimate(std::span<const Piece> pieces, int32_t run_tiles, const Kernel& kernel, int32_t blocks) {
    // Beginning and ending an item costs as much as this many tiles.
    constexpr double kItemTiles = 1;
    constexpr double kReadBytes = 3.5e6, kMergedBytes = 1.8e6;  // These are bytes per microsecond.
    constexpr double kMergeLaunchTime = 4;
    int32_t longest = 0;
    for (const Piece& piece : pieces) longest = Max(longest, piece.LongestRun(run_tiles));
    double work = 0, long_items = 0, long_tiles = 0;
    int64_t merged_rows = 0;
    for (const Piece& piece : pieces) {
      const Segment& s = piece.segment;
      const int32_t runs = piece.RunsOf(run_tiles).count, length = piece.LongestRun(run_tiles);
      const auto items = static_cast<double>(piece.run_items);
      const double mean_tiles = (piece.tiles + piece.first_tiles) / 2.0;
      work += items * (mean_tiles + runs * kItemTiles);
      // Long items run in waves, and short ones fill the gaps that those leave.
      if (2 * length > longest) {
        long_items += items * (runs > 1 ? std::round(mean_tiles / length) : 1);
        long_tiles = std::max<double>(long_tiles, runs > 1 ? length : piece.first_tiles);
      }
      if (runs > 1 || piece.shares()) merged_rows += runs * PartRows(s);
      const uint32_t splits = Min(piece.RunLength(run_tiles), piece.own.size());
      const auto depth = static_cast<int32_t>(std::bit_width(splits - 1));
      stack_floats =
          Max(stack_floats, depth * kernel.tile_rows * static_cast<int32_t>(RowFloats(kernel)));
    }
    const double waves = std::ceil(long_items / blocks) * (long_tiles + kItemTiles);
    time = std::max(KeyBytes(pieces, kernel) / kReadBytes,
                    std::max({work / blocks, waves, longest + kItemTiles}) * TileTime(kernel));
    partial_floats = merged_rows * RowFloats(kernel);
    if (merged_rows > 0)
      time += kMergeLaunchTime + static_cast<double>(partial_floats * sizeof(float)) / kMergedBytes;
    partial_floats += std::ssize(pieces) * kScratchAlignment;  // Each piece's share is aligned.
  }
};

struct RunChoice {
  int32_t tiles;
  Estimate estimate;
};

// Returns the quickest length of runs that fits the workspace, if any fits.
std::optional<RunChoice> ChooseRuns(std::span<const Piece> pieces, const Kernel& kernel,
                                    int32_t blocks, int64_t workspace_bytes) {
  int32_t shortest = kMaxSequenceLength, longest = 1;
  for (const Piece& piece : pieces) {
    if (piece.splits.count == 1) continue;
    shortest = Min(shortest, piece.splits.tiles);
    longest = Max(
        longest, piece.splits.tiles * static_cast<int32_t>(std::bit_ceil<uint32_t>(piece.own.end)));
  }
  std::optional<RunChoice> best;
  for (int32_t tiles = longest; tiles >= Min(shortest, longest); tiles /= 2) {
    const Estimate estimate(pieces, tiles, kernel, blocks);
    const int64_t floats = estimate.partial_floats + int64_t{estimate.stack_floats} * blocks;
    if (floats * int64_t{sizeof(float)} > workspace_bytes) continue;
    // The estimate is rough, and longer runs are the safer guess.
    if (!best || estimate.time < 0.97 * best->estimate.time) best = {tiles, estimate};
  }
  return best;
}

// The plan of a group of forks has nothing to merge, since each fork folds its own rows of it.
MergePlan PlanMerge(const SegmentPlan& plan, int32_t first_block) {
  MergePlan merge = {.blocks = {first_block, first_block}};
  if (plan.partials == nullptr || plan.q_rows != nullptr) return merge;
  const uint64_t starts = plan.shared.runs.starts | plan.runs.starts;
  uint32_t all_starts = kMaxSplits;
  for (uint64_t rest = starts; rest != 0; rest &= rest - 1) all_starts |= TrailingZeros(rest);
  const int32_t level = TrailingZeros(all_starts);
  for (uint64_t rest = starts; rest != 0; rest &= rest - 1)
    merge.nodes |= uint64_t{1} << (TrailingZeros(rest) >> level);
  const auto last_node = static_cast<uint32_t>(std::bit_width(merge.nodes)) - 1;
  merge.sharers_log2 = static_cast<int32_t>(std::bit_width(last_node / MergePlan::kThreadNodes));
  const int64_t threads = plan.PartRows() * MergePlan::Chunks(plan.segment.value_dim)
                          << merge.sharers_log2;
  merge.blocks.end += static_cast<int32_t>(CeilDiv<int64_t>(threads, MergePlan::kThreads));
  return merge;
}

// Returns whether a narrower block could skip a hidden tile that a wider one visits. A NaN in that
// tile of V would then show in a large batch, and not in a small one.
bool SkipsTilesByBlock(const SegmentPlan& plan, const Kernel& kernel) {
  const Segment& s = plan.segment;
  const int32_t last_split = plan.runs.end - 1;
  return plan.mask_summary.cells != nullptr || plan.bias_summary.cells != nullptr ||
         s.rows.end - 1 + s.scoring.band.lower > 0 ||
         s.rows.begin + s.scoring.band.upper < plan.splits.FirstTile(last_split) * kernel.tile_keys;
}

// A launch with few items leaves multiprocessors idle, and takes as long as one item does. This
// gives each block the fewest consumers with which all items still run at once. A consumer is
// quicker with the tensor cores to itself, and a slot's bits don't depend on its block.
void SpreadOverIdleBlocks(std::span<SegmentPlan> plans, const Kernel& kernel, int32_t blocks) {
  const auto skips = [&](const SegmentPlan& plan) { return SkipsTilesByBlock(plan, kernel); };
  if (std::ranges::any_of(plans, skips)) return;
  for (int32_t slots = kConsumerSlots; slots < kernel.tile_rows; slots += kConsumerSlots) {
    const auto slot_blocks = [&](const SegmentPlan& plan) {
      return CeilDiv<int32_t>(plan.segment.rows.size() * plan.pack, slots);
    };
    const auto count = [&](const SegmentPlan& plan) {
      return plan.items.size() / plan.slot_blocks * slot_blocks(plan);
    };
    if (std::transform_reduce(plans.begin(), plans.end(), 0, std::plus(), count) > blocks) continue;
    int32_t items = 0;
    for (SegmentPlan& plan : plans) {
      plan.items = {items, items + count(plan)};
      items = plan.items.end;
      plan.slot_blocks = slot_blocks(plan);
      plan.block_slots = static_cast<int16_t>(slots);
      plan.lead_gap = 0;
      plan.read_once &= plan.slot_blocks == 1;
    }
    return;
  }
}

int32_t ResidentBlocks(const Kernel& kernel, const GpuSize& gpu) {
  constexpr int kReservedBytes = 1024;  // CUDA keeps this much shared memory for each block.
  const int fitting = gpu.shared_bytes / (kernel.shared_bytes + kReservedBytes);
  return gpu.multiprocessors * std::clamp(fitting, 1, kernel.resident_blocks);
}

}  // namespace

std::optional<Schedule> ScheduleForward(std::span<const Segment> segments, const Kernel& kernel,
                                        ScheduleOptions options) {
  Schedule schedule;
  const std::vector<Piece> pieces = CutIntoPieces(
      segments, options.share_pages ? FindForks(segments, kernel) : std::vector<ForkGroup>(),
      kernel, schedule.q_rows);
  const int32_t resident = ResidentBlocks(kernel, options.gpu);
  const std::optional<RunChoice> choice =
      ChooseRuns(pieces, kernel, resident, options.workspace.left());
  if (!choice) return std::nullopt;
  schedule.stack_floats = choice->estimate.stack_floats;
  schedule.stacks = options.workspace.Take<float>(int64_t{schedule.stack_floats} * resident);

  std::vector<int32_t> order(pieces.size()), place(pieces.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int32_t i) { return pieces[i].LongestRun(choice->tiles); });
  schedule.plans.reserve(pieces.size());
  // In a launch that reads the L2 cache's size several times over, the hint to evict first slows
  // the reads. It then pays only where it keeps a stack of many slots in that cache.
  const bool long_stream = KeyBytes(pieces, kernel) > 5.0 * options.gpu.l2_bytes;
  int32_t items = 0;
  for (const int32_t i : order) {
    const Piece& piece = pieces[i];
    place[i] = static_cast<int32_t>(schedule.plans.size());
    SegmentPlan& plan =
        schedule.plans.emplace_back(LayOutSegment(piece.segment, kernel, items, options.gpu));
    constexpr int32_t kFewSlots = 16;
    if (long_stream && piece.segment.rows.size() * plan.pack <= kFewSlots) plan.read_once = false;
    plan.splits = piece.splits;
    plan.runs = piece.RunsOf(choice->tiles);
    plan.items.end = items += plan.items.size() * plan.runs.count;
    if (piece.is_group) plan.q_rows = options.q_rows + piece.first_row;
    if (plan.runs.count > 1 || piece.shares())
      plan.partials =
          options.workspace.Take<float>(plan.runs.count * plan.PartRows() * RowFloats(kernel));
  }
  for (size_t i = 0; i < pieces.size(); ++i) {
    SegmentPlan& plan = schedule.plans[place[i]];
    PlanSummaries(plan, {0, plan.segment.kv_len}, options.workspace, schedule.summaries);
    if (pieces[i].group_piece < 0) continue;
    const SegmentPlan& group = schedule.plans[place[pieces[i].group_piece]];
    const int64_t first = int64_t{pieces[i].first_row} * plan.segment.heads;
    plan.shared = {group.runs, group.partials + first * RowFloats(kernel), group.PartRows()};
  }
  int32_t merge_blocks = 0;
  for (SegmentPlan& plan : schedule.plans) {
    plan.merge = PlanMerge(plan, merge_blocks);
    merge_blocks = plan.merge.blocks.end;
  }
  if (kernel.persistent() && items < 2 * resident / 3) {
    // So small a launch waits for each load, and not for the memory's bandwidth.
    for (SegmentPlan& plan : schedule.plans) plan.paced = false;
    SpreadOverIdleBlocks(schedule.plans, kernel, resident);
  }
  items = schedule.plans.back().items.end;
  constexpr int32_t kShortKeys = 512;
  schedule.short_items = pieces[order[0]].tiles <= kShortKeys / kernel.tile_keys;
  schedule.blocks = kernel.persistent() || schedule.stack_floats > 0 ? Min(items, resident) : items;
  return schedule;
}

int64_t WorkspaceBytes(const Segment& segment, const Kernel& kernel, const GpuSize& gpu) {
  if (segment.sequences.empty() || segment.rows.empty()) return 0;
  std::vector<const void*> no_rows;
  const std::vector<Piece> pieces = CutIntoPieces({&segment, 1}, {}, kernel, no_rows);
  const int32_t resident = ResidentBlocks(kernel, gpu);
  const int64_t all = gpu.multiprocessors * kWorkspaceBytesPerMultiprocessor;
  const std::optional<RunChoice> choice = ChooseRuns(pieces, kernel, resident, all);
  if (!choice) return all;
  // A block touches only the slots that it has.
  const int64_t stacks = std::min(int64_t{resident} * kernel.tile_rows,
                                  PartRows(segment) * pieces[0].RunsOf(choice->tiles).count) *
                         (choice->estimate.stack_floats / kernel.tile_rows);
  return (choice->estimate.partial_floats + stacks) * int64_t{sizeof(float)};
}

}  // namespace attnd::gpu
