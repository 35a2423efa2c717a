#include "kernels/cpu/schedule.h"

#include <algorithm>
#include <functional>

namespace attnd::cpu {
namespace {

int64_t PartSlots(const Segment& segment) {
  return int64_t{segment.rows.size()} * GroupSize(segment);
}

int64_t PartKvHeads(const Segment& segment) {
  return int64_t{segment.sequences.size()} * segment.kv_heads;
}

// Of one KV head of one sequence.
double Cost(const Segment& segment) {
  const auto slots = static_cast<double>(PartSlots(segment));
  const double keys = static_cast<double>(MostPairs(segment, segment.rows)) / segment.rows.size();
  const double moves = kMove * (segment.patterns.indexed() ? segment.rows.size() : 1);
  return 2 * (slots + moves) * (keys + kMove) * (segment.head_dim + segment.value_dim + kMove);
}

}  // namespace

int UsefulThreads(double cost, int threads) {
  constexpr double kCostPerThread = 2e6;  // This takes about as long as it takes to wake a thread.
  return static_cast<int>(std::clamp<double>(cost / kCostPerThread, 1, threads));
}

int SplitCount(const Segment& segment) {
  constexpr int kMinTilesPerSplit = 8;
  if (segment.q_len == 0 || SlotCount(segment) > kMaxSplitSlots) return 1;
  const int tiles =
      segment.patterns.indexed()
          ? CeilDiv(segment.patterns.key_indices.count, kTileKeys)
          : VisitedTiles(segment.scoring.band, {0, segment.q_len}, segment.kv_len, kTileKeys)
                .count();
  return std::clamp(tiles / kMinTilesPerSplit, 1, kMaxSplits);
}

Schedule::Schedule(std::span<const Segment* const> segments, int threads) {
  double total = 0;
  for (const Segment* segment : segments) {
    total += Cost(*segment) * static_cast<double>(PartKvHeads(*segment));
  }
  useful_threads_ = UsefulThreads(total, threads);
  const double most = useful_threads_ == 1 ? total : total / (useful_threads_ * kTasksPerThread);

  entries_.reserve(segments.size());
  for (const Segment* segment : segments) {
    const double cost = Cost(*segment);
    const int64_t slots = PartSlots(*segment);
    const int max_slots = Workspace(segment->head_dim, segment->value_dim).max_slots;
    const int64_t wanted =
        std::max(CeilDiv<int64_t>(slots, max_slots), static_cast<int64_t>(cost / most));
    const int64_t task_slots = CeilDiv<int64_t>(slots, wanted * kTileRows) * kTileRows;
    const int64_t blocks = CeilDiv(slots, task_slots);
    const int splits = SplitCount(*segment);
    entries_.push_back({.segment = segment,
                        .splits = splits,
                        .task_slots = static_cast<int32_t>(task_slots),
                        .blocks = blocks,
                        .task_cost = cost / static_cast<double>(blocks * splits)});
  }
  std::ranges::sort(entries_, std::greater(), &Entry::task_cost);
  for (Entry& entry : entries_) {
    entry.first_task = size_;
    size_ += PartKvHeads(*entry.segment) * entry.blocks * entry.splits;
  }
}

Task Schedule::operator[](int64_t index) const {
  const Entry& entry = std::ranges::upper_bound(entries_, index, {}, &Entry::first_task)[-1];
  const Segment& segment = *entry.segment;
  int64_t rest = index - entry.first_task;
  const auto next_digit = [&rest](int64_t base) {
    const int64_t digit = rest % base;
    rest /= base;
    return digit;
  };
  const auto split = static_cast<int32_t>(next_digit(entry.splits));
  // Under a causal mask the last rows see the most keys.
  const int64_t skipped = (entry.blocks - 1 - next_digit(entry.blocks)) * entry.task_slots;
  const auto kv_head = static_cast<int32_t>(next_digit(segment.kv_heads));
  const int64_t slots = std::min<int64_t>(entry.task_slots, PartSlots(segment) - skipped);
  return {.segment = &segment,
          .sequence = segment.sequences.begin + static_cast<int32_t>(rest),
          .kv_head = kv_head,
          .first_slot = int64_t{segment.rows.begin} * GroupSize(segment) + skipped,
          .slots = static_cast<int32_t>(slots),
          .split = split,
          .splits = entry.splits};
}

}  // namespace attnd::cpu
