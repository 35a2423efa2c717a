#include "kernels/cuda/plan/forks.h"

#include <algorithm>
#include <compare>
#include <cstring>
#include <tuple>

#include "kernels/cuda/plan/layout.h"
#include "kernels/cuda/plan/splits.h"

namespace attnd::gpu {
namespace {

// A Candidate is a sequence that could share its first splits.
struct Candidate {
  ForkGroup::Fork fork;
  const Segment* segment;
  int32_t split_keys;
  int32_t splits;                  // It could share at most this many splits.
  std::span<const int32_t> pages;  // These pages hold those splits.

  // Returns all that two candidates must have in common, for equal page numbers to mean equal work.
  auto Kind() const {
    const Segment& s = *segment;
    const auto view = [](const InputView& v) {
      return std::tuple(v.data, v.batch_stride, v.token_stride, v.head_stride);
    };
    return std::tuple(view(s.k), view(s.v), s.page_table.pool_pages, s.heads, s.kv_heads,
                      s.head_dim, s.value_dim, s.q.head_stride, split_keys, ScoringKey(s.scoring));
  }
};

std::vector<Candidate> CandidatesIn(std::span<const Segment> segments, const Kernel& kernel) {
  std::vector<Candidate> candidates;
  for (int32_t i = 0; i < std::ssize(segments); ++i) {
    const Segment& s = segments[i];
    // A sequence that fills a block by itself has nothing to gain.
    const int64_t slots = int64_t{s.rows.size()} * (s.heads / s.kv_heads);
    if (s.page_table.host_pages == nullptr || slots >= kernel.tile_rows) continue;
    if (!ScoresRowsAlike(s)) continue;
    const Splits splits(s, kernel);
    const Range seen =
        VisitedTiles(s.scoring.band, {0, s.q_len}, s.kv_len, kernel.tile_keys).unmasked;
    const int32_t most = Min(splits.count - 1, seen.end / splits.tiles);
    if (seen.begin > 0 || most == 0) continue;
    const int32_t split_keys = splits.tiles * kernel.tile_keys;
    const size_t pages = CeilDiv(most * split_keys, kPageTokens);
    for (int32_t sequence = s.sequences.begin; sequence < s.sequences.end; ++sequence) {
      const int32_t* const row = s.page_table.host_pages + sequence * s.page_table.batch_stride;
      candidates.push_back({{i, sequence}, &s, split_keys, most, {row, pages}});
    }
  }
  return candidates;
}

// Compares the first `pages` page numbers of two candidates. Any order will do, and that of their
// bytes is the quickest.
int CompareFirst(size_t pages, const Candidate& a, const Candidate& b) {
  return std::memcmp(a.pages.data(), b.pages.data(), pages * sizeof(int32_t));
}

int32_t SharedSplits(const Candidate& a, const Candidate& b) {
  if (a.Kind() != b.Kind()) return 0;
  if (CompareFirst(std::min(a.pages.size(), b.pages.size()), a, b) == 0)
    return Min(a.splits, b.splits);
  const auto pages =
      static_cast<int32_t>(std::ranges::mismatch(a.pages, b.pages).in1 - a.pages.begin());
  return Min(Min(a.splits, b.splits), pages * kPageTokens / a.split_keys);
}

// Groups the candidates in `some`, and returns how many splits that spares from being read. They
// either form one group, or are divided where they share least. The better choice is added to
// `groups`. `shared[i]` is the number of splits that sorted[i] shares with sorted[i + 1].
int64_t Group(std::span<const Candidate> sorted, std::span<const int32_t> shared, Range some,
              std::vector<ForkGroup>& groups) {
  if (some.size() < 2) return 0;
  const int32_t least = std::ranges::min(shared.subspan(some.begin, some.size() - 1));
  const size_t earlier_groups = groups.size();
  int64_t spared_apart = 0;
  for (int32_t begin = some.begin, end = begin + 1; end <= some.end; ++end) {
    if (end < some.end && shared[end - 1] > least) continue;
    spared_apart += Group(sorted, shared, {begin, end}, groups);
    begin = end;
  }
  const int64_t spared_together = int64_t{some.size() - 1} * least;
  if (spared_together <= spared_apart) return spared_apart;
  groups.resize(earlier_groups);
  ForkGroup& group = groups.emplace_back(ForkGroup{.shared_splits = least});
  for (int32_t i = some.begin; i < some.end; ++i) group.forks.push_back(sorted[i].fork);
  return spared_together;
}

}  // namespace

std::vector<ForkGroup> FindForks(std::span<const Segment> segments, const Kernel& kernel) {
  std::vector<Candidate> sorted = CandidatesIn(segments, kernel);
  std::ranges::stable_sort(sorted, [](const Candidate& a, const Candidate& b) {
    if (const auto order = a.Kind() <=> b.Kind(); order != 0) return order < 0;
    const int order = CompareFirst(std::min(a.pages.size(), b.pages.size()), a, b);
    return order != 0 ? order < 0 : a.pages.size() < b.pages.size();
  });
  std::vector<int32_t> shared;
  for (size_t i = 1; i < sorted.size(); ++i)
    shared.push_back(SharedSplits(sorted[i - 1], sorted[i]));
  std::vector<ForkGroup> groups;
  Group(sorted, shared, {0, static_cast<int32_t>(sorted.size())}, groups);
  return groups;
}

}  // namespace attnd::gpu
