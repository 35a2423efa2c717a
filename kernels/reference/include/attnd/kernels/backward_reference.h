// The oracle for gradients: materialized attention differentiated in float64, and the rule by which
// a result is judged against it. It makes its own softmax, and never reads out or lse.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "attnd/kernels/backward_problem.h"
#include "attnd/kernels/reference.h"

namespace attnd {

// One T for each gradient.
template <typename T>
struct PerGradient {
  T dq, dk, dv, dsinks, dbias;
};

// Dense, in the shapes of q, k, v, BackwardProblem::dsinks_spec() and the bias. dbias is empty
// unless the problem asks for it.
using ReferenceGradients = PerGradient<std::vector<double>>;

// Reads dout, dlse and what ComputeReference() does from host memory, and ignores the other
// buffers.
ReferenceGradients ComputeReferenceGradients(const BackwardProblem& problem,
                                             const BackwardBuffers& buffers);

// The largest error of each gradient may be 3 E + (eps + 2^-21 (1 + max |s|)) A. E, eps and s are
// as in AccuracyReport, and A is the largest element of the gradient's own formula on absolute
// values, with sums for its differences. An infinity counts as the dtype's largest value, or as
// exact where the reference lies beyond that. Where the reference is NaN, the result must not be
// finite; and it need not be anywhere in a sequence's KV head that has an input which is not.
// For dbias, eps is the larger of q's and the bias's, and any such KV head excuses all of it.
struct GradientReport {
  PerGradient<double> error = {};
  PerGradient<double> bound = {};
  PerGradient<double> magnitude = {};  // A
  int64_t kv_heads_checked = 0;        // Pairs of a sequence and a KV head.
  int64_t kv_heads_total = 0;
  std::string failure;  // Names the worst element; empty when the rule holds.

  bool ok() const { return failure.empty(); }
};

// Judges the gradients, in host memory, against the reference. Past options.max_flops it
// checks evenly spaced KV heads, the first and the last among them. dbias sums over KV heads, so
// with it all are checked.
GradientReport CheckGradients(const BackwardProblem& problem, const BackwardBuffers& buffers,
                              const AccuracyOptions& options = {});

}  // namespace attnd
