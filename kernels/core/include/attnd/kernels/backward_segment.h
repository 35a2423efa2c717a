// The unit of work of the backward pass. With P = exp(s - lse), recomputed tile by tile, and
// delta = dout . out - dlse for each row:
//
//   dv = (P M)^T dout    dbias = P (M dout v^T - delta)    dS = dbias times the slope of the cap
//   dk = scale dS^T q    dq = scale dS k        dsink = -(the sum of exp(sink - lse) delta)
//
// M is 0 for a weight that dropout drops, and Dropout::factor for any other.
//
// A block of work keeps some tiles of K and V with their dk and dv, visits the rows that see them,
// and adds its share of dq to float32 sums in the scratch, in ascending order of keys.
#pragma once

#include <cstdint>

#include "attnd/kernels/band.h"
#include "attnd/kernels/segment.h"

namespace attnd {

// BiasSums says where a segment adds its share of the bias's gradient. All segments of a problem
// add to the same float32 sums. Its first part clears them, and its last part rounds them to dbias.
// So its parts must be given in ascending order of sequences, and then of keys. Each element is
// summed in that order, and then in the order of heads and of rows.
struct BiasSums {
  float* all = nullptr;  // Null unless the gradient is wanted. It has the bias's shape.
  float* own = nullptr;  // This is to `all` what Scoring::bias.data is to the whole bias.
  int64_t elements = 0;
  void* dbias = nullptr;  // It has the dtype and shape of the whole bias.
  bool first_segment = false, last_segment = false;
};

// BackwardProblem::Segments() makes valid segments. Either length may be 0.
struct BackwardSegment {
  // Its out and lse are only read. Its scratch and its part are not used, and it has no pages.
  Segment forward;
  InputView dout;
  OutputView dq, dk, dv;
  float* dsinks = nullptr;  // [sequence * heads + head]; null where there are no sinks.

  // False lets a GPU add the blocks' shares of dq in any order. Its last bits then vary.
  bool deterministic = true;

  // The scratch has KernelPlan::scratch_bytes of any contents, aligned to kScratchAlignment. All
  // parts of a segment share it, and it carries a sequence's sums from one part to the next.
  void* scratch = nullptr;

  // The part to compute. `keys` starts at a multiple of KernelPlan::tile_keys, and ends at one or
  // at kv_len. A part writes dk and dv at its keys; dq and dsinks are whole after the one that ends
  // at kv_len. The parts of one sequence go to separate runs, in ascending order of keys, and each
  // may read all of that sequence's inputs. No bit depends on how the segment was cut.
  Range sequences;
  Range keys;

  InputView dlse;  // It is laid out as lse is. Null stands for zeros.
  BiasSums bias_sums;
  // If this is set, v is the first columns of k. Its gradient is then added to those columns of dk,
  // and `dv` is not used.
  bool value_in_key = false;

  bool ClearsBiasSums() const {
    return bias_sums.first_segment && sequences.begin == 0 && keys.begin == 0;
  }
  bool RoundsBiasSums() const {
    return bias_sums.last_segment && sequences.end == forward.batch && keys.end == forward.kv_len;
  }
};

// Returns the rows that see some key of `keys`, a non-empty range. Later keys never lower `begin`.
ATTND_HOST_DEVICE Range VisitingRows(const Band& band, Range keys, int32_t q_len) {
  const int32_t begin = Min(q_len, Max(0, keys.begin - band.upper));
  const int32_t end = keys.begin < band.sink_end ? q_len : Min(q_len, keys.end - band.lower);
  return {begin, Max(begin, end)};
}

// Counts 2 * (3 * head_dim + 2 * value_dim) FLOPs for each visible pair in the segment's part.
double Flops(const BackwardSegment& segment);

}  // namespace attnd
