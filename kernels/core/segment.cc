// Counting a segment's work.
#include "attnd/kernels/segment.h"

#include <algorithm>

#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/band.h"

namespace attnd {
namespace {

// The sum of min(x, cap) over x = 1, ..., n.
int64_t CappedSum(int64_t n, int64_t cap) {
  if (n <= 0) return 0;
  const int64_t rising = std::min(n, cap);
  return rising * (rising + 1) / 2 + (n - rising) * cap;
}

// The pairs of a row in `rows` and a key in [0, keys) with key <= row + diagonal.
int64_t PairsUpTo(int64_t diagonal, Range rows, int64_t keys) {
  return CappedSum(rows.end + diagonal, keys) - CappedSum(rows.begin + diagonal, keys);
}

}  // namespace

int64_t VisiblePairs(const Band& band, Range rows, int32_t kv_len) {
  const int64_t behind = std::min(band.upper, band.lower - 1);
  const int64_t hidden =
      PairsUpTo(behind, rows, kv_len) - PairsUpTo(behind, rows, std::min(band.sink_end, kv_len));
  return PairsUpTo(band.upper, rows, kv_len) - hidden;
}

int64_t MostPairs(const Segment& segment, Range rows) {
  if (segment.patterns.indexed()) return int64_t{rows.size()} * segment.patterns.key_indices.count;
  return VisiblePairs(segment.scoring.band, rows, segment.kv_len);
}

double Flops(const Segment& segment) {
  const int64_t pairs = MostPairs(segment, segment.rows);
  return 2.0 * (segment.head_dim + segment.value_dim) * segment.heads * segment.sequences.size() *
         static_cast<double>(pairs);
}

double Flops(const BackwardSegment& segment) {
  const Segment& forward = segment.forward;
  const auto pairs_before = [&](int32_t key) {
    return VisiblePairs(forward.scoring.band, {0, forward.q_len}, key);
  };
  const int64_t pairs = pairs_before(segment.keys.end) - pairs_before(segment.keys.begin);
  return 2.0 * (3 * forward.head_dim + 2 * forward.value_dim) * forward.heads *
         segment.sequences.size() * static_cast<double>(pairs);
}

}  // namespace attnd
