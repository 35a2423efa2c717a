#include "server/scheduler/blocks.h"

#include <algorithm>

namespace attnd {
namespace {

// Below these sizes a kernel gets no faster.
constexpr int32_t kLeastChargedHeadDim = 32;
constexpr int32_t kLeastChargedTokens = 16;

int32_t ChargedDim(int32_t dim) { return Max(dim, kLeastChargedHeadDim); }

// Returns the cost of `pairs` query-key pairs in each head, where `tokens` may share a tile.
double CostOfPairs(const Segment& segment, int32_t dims, int64_t pairs, int32_t tokens) {
  const double padding = std::max(1.0, 1.0 * kLeastChargedTokens / Max(1, tokens));
  return 2.0 * dims * segment.heads * padding * static_cast<double>(pairs);
}

}  // namespace

Tiling TilingOf(const Segment& segment, const KernelPlan& kernel) {
  return {segment.q_len, kernel.tile_rows, segment.heads};
}

Tiling TilingOf(const BackwardSegment& segment, const KernelPlan& kernel) {
  return {segment.forward.kv_len, kernel.tile_keys, segment.forward.kv_heads};
}

double CostOfFirst(const Segment& segment, const KernelPlan& kernel, int32_t tokens) {
  const int64_t pairs = std::max(MostPairs(segment, {0, tokens}),
                                 int64_t{tokens} * std::clamp(segment.kv_len, 1, kernel.tile_keys));
  const int32_t dims = ChargedDim(segment.head_dim) + ChargedDim(segment.value_dim);
  // With key indices, no two rows share a tile, so only the heads of a group fill it.
  const int32_t sharing =
      segment.patterns.indexed() ? segment.heads / segment.kv_heads : segment.q_len;
  return CostOfPairs(segment, dims, pairs, sharing);
}

double CostOfFirst(const BackwardSegment& segment, const KernelPlan& kernel, int32_t tokens) {
  const Segment& forward = segment.forward;
  const int32_t least_rows = Max(kLeastChargedTokens, Min(forward.q_len, kernel.tile_rows));
  // Without keys there is still a piece of work for each head, and a dq to write.
  const int64_t least_pairs =
      forward.kv_len == 0 ? Max(least_rows, forward.q_len) : int64_t{tokens} * least_rows;
  const int64_t pairs =
      std::max(VisiblePairs(forward.scoring.band, {0, forward.q_len}, tokens), least_pairs);
  const int32_t again = segment.bias_sums.all != nullptr ? 1 : 0;  // dbias repeats two products.
  const int32_t dims =
      (3 + again) * ChargedDim(forward.head_dim) + (2 + again) * ChargedDim(forward.value_dim);
  return CostOfPairs(forward, dims, pairs, forward.kv_len);
}

Rows RowsRead(const Segment& segment, const KernelPlan& kernel, Range tokens) {
  const KeyTiles tiles =
      VisitedTiles(segment.scoring.band, tokens, segment.kv_len, kernel.tile_keys);
  return {.queries = tokens.end, .keys = Min(segment.kv_len, tiles.window.end * kernel.tile_keys)};
}

Rows RowsRead(const BackwardSegment& segment, const KernelPlan& /*kernel*/, Range /*tokens*/) {
  return {.queries = segment.forward.q_len, .keys = segment.forward.kv_len};
}

void AddPart(const Segment& segment, Range sequences, Range tokens, LaunchWork& to) {
  Segment& part = to.segments.emplace_back(segment);
  part.sequences = sequences;
  part.rows = tokens;
}

void AddPart(const BackwardSegment& segment, Range sequences, Range tokens, LaunchWork& to) {
  BackwardSegment& part = to.backward_segments.emplace_back(segment);
  part.sequences = sequences;
  part.keys = tokens;
}

}  // namespace attnd
