// The oracle: ordinary materialized attention in float64, and the rule by which a result is judged
// against it. It works from the Problem's own options and shares no masking code with the kernels.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "attnd/kernels/problem.h"

namespace attnd {

// Dense, in the shapes of Problem::out_spec() and Problem::lse_spec().
struct ReferenceResult {
  std::vector<double> out;
  std::vector<double> lse;
};

// Reads q, k, v, bias, mask and the patterns from host memory, and ignores the other buffers.
ReferenceResult ComputeReference(const Problem& problem, const Buffers& buffers);

// A row is huge if a key that carries weight has a score past this magnitude.
inline constexpr double kHugeScore = 512;

// The largest error of out may be 2 E + (eps + 2^-21 (1 + max |s|)) A, and that of lse
// 2^-18 (1 + max |s|). E is the largest error of materialized attention computed in the input dtype
// (0 where that overflows), eps is the dtype's, s are the scores of the keys that carry weight, and
// A is the largest element of P |V|. Where the reference is NaN or infinite, so must the result be.
//
// Huge rows would loosen the bounds of all rows. So the rule must hold both for all rows, and for
// the other rows by themselves. The report gives the errors and bounds of those other rows, unless
// there are none or the first check fails.
struct AccuracyReport {
  double out_error = 0;
  double out_bound = 0;
  double lse_error = 0;
  double lse_bound = 0;
  int64_t rows_checked = 0;  // Pairs of a query and a head.
  int64_t rows_total = 0;
  int64_t huge_rows = 0;  // How many of the checked rows are huge.
  std::string failure;    // Names the worst element; empty when the rule holds.

  bool ok() const { return failure.empty(); }
};

struct AccuracyOptions {
  // Past this many FLOPs, only a seeded sample of the rows is checked, the first and the last among
  // them. The bounds then come from the sample too.
  double max_flops = 2e10;
  // Set this if FP8 tensor cores computed q k^T. Each score may then be off by
  // D = 2^-13 (d + 64) S, where S is the largest sum of |scale q[i] k[i]| over a visible key. So
  // the bound of lse grows by D, and that of out by (e^(2 D) - 1) A. Since that is a worst case,
  // the root mean square of out's errors may pass the usual bound by only D / 8 times that of out.
  bool fp8_scores = false;
};

// Returns whether the kernel of this name computes q k^T on FP8 tensor cores.
inline bool HasFp8Scores(std::string_view kernel) { return kernel.ends_with("_fp8_scores"); }

// Judges buffers.out and buffers.lse, in host memory, against the reference.
AccuracyReport CheckAccuracy(const Problem& problem, const Buffers& buffers,
                             const AccuracyOptions& options = {});

}  // namespace attnd
