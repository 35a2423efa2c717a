// Spreads rows over threads, and applies the accuracy rule.
#include "attnd/kernels/reference.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <random>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "attnd/kernels/available_cpus.h"
#include "kernels/core/dimensions.h"
#include "kernels/core/thread_pool.h"
#include "kernels/reference/materializer.h"

namespace attnd {
namespace {

using reference::MaterializedFlops;
using reference::Materializer;
using reference::Row;
using reference::RowResult;
using reference::RowSlack;

int64_t RowCount(const Problem& problem) { return problem.bytes().lse / SizeOf(DType::kFloat32); }

// Visits `count` rows from several threads: one from each of `count` equal stretches of all rows.
void ForEachRow(const Problem& problem, const Buffers& buffers, int64_t count,
                absl::FunctionRef<void(Materializer&, const Row&)> visit) {
  constexpr double kFlopsPerThread = 4e6;
  constexpr double kBytesForKvCopies = 1 << 30;  // Each thread holds one KV head in float32.
  if (count == 0) return;
  const Dimensions dims = DimensionsOf(problem.spec());
  const int64_t total = RowCount(problem);
  const auto kv_bytes = static_cast<double>(4 * dims.kv_len * (dims.head_dim + dims.value_dim) + 1);
  const double useful =
      std::min(MaterializedFlops(problem, dims) / kFlopsPerThread, kBytesForKvCopies / kv_bytes);
  cpu::ThreadPool pool(useful < 2 ? 1
                                  : static_cast<int>(std::min<double>(useful, AvailableCpus())));

  const int64_t chunks = std::min(count, int64_t{4} * pool.threads());
  const auto stretch_start = [&](int64_t i) {
    return static_cast<int64_t>(static_cast<__int128_t>(i) * total / count);
  };
  pool.ForEach(chunks, pool.threads(), [&](int64_t chunk, int) {
    Materializer materializer(problem, buffers, dims);
    for (int64_t i = chunk * count / chunks; i < (chunk + 1) * count / chunks; ++i) {
      std::minstd_rand random(i);
      random.discard(2);  // Neighbouring seeds start alike.
      const int64_t start = stretch_start(i);
      const int64_t pick = start + static_cast<int64_t>(random()) % (stretch_start(i + 1) - start);
      visit(materializer, materializer.RowAt(i == 0 ? 0 : i == count - 1 ? total - 1 : pick));
    }
  });
}

// How far a result lies from the reference: infinitely far where one alone is not finite.
double ErrorOf(double got, double expected, bool may_be_nan) {
  if (got == expected || (std::isnan(got) && std::isnan(expected))) return 0;
  if (std::isfinite(got) && std::isfinite(expected)) return std::abs(got - expected);
  return may_be_nan && !std::isfinite(got) ? 0 : std::numeric_limits<double>::infinity();
}

// The element with the largest error so far; among equals, the first.
struct Worst {
  double error = 0;
  double got = 0;
  double expected = 0;
  Row row;
  int64_t column = -1;  // lse has none.

  void Offer(const Worst& other) {
    if (other.error > error || (other.error == error && other.row.index < row.index)) *this = other;
  }

  std::string Describe(const char* tensor, double bound) const {
    return absl::StrFormat(
        "%s at sequence %d, query %d, head %d%s: got %.9g, expected %.9g; the error %.3g is over "
        "the bound %.3g",
        tensor, row.sequence, row.query, row.head,
        column < 0 ? "" : absl::StrFormat(", column %d", column), got, expected, error, bound);
  }
};

// The maxima and sums that the rule is made of.
struct Findings {
  Worst out, lse;
  RowSlack slack;
  double max_score = 0;
  double score_error = 0;  // D
  int64_t rows = 0;
  // These sum over the finite elements of out.
  double elements = 0, squared_errors = 0, squared_values = 0;

  void Merge(const Findings& other) {
    rows += other.rows;
    elements += other.elements;
    squared_errors += other.squared_errors;
    squared_values += other.squared_values;
    out.Offer(other.out);
    lse.Offer(other.lse);
    slack.rounding_error = std::max(slack.rounding_error, other.slack.rounding_error);
    slack.magnitude = std::max(slack.magnitude, other.slack.magnitude);
    max_score = std::max(max_score, other.max_score);
    score_error = std::max(score_error, other.score_error);
  }

  // Fills in the report's errors, bounds and failure.
  void Judge(DType dtype, AccuracyReport& report) const {
    report.out_error = out.error;
    report.out_bound =
        2 * slack.rounding_error + (Epsilon(dtype) + 0x1p-21 * (1 + max_score)) * slack.magnitude;
    const auto rms = [&](double squares) { return std::sqrt(squares / std::max(elements, 1.0)); };
    const double rms_bound = report.out_bound + score_error / 8 * rms(squared_values);
    // The limit keeps the bound finite, so that a NaN still breaks it.
    report.out_bound += std::expm1(2 * std::min(score_error, 100.0)) * slack.magnitude;
    report.lse_error = lse.error;
    report.lse_bound = 0x1p-18 * (1 + max_score) + score_error;
    if (report.out_error > report.out_bound) {
      report.failure = out.Describe("out", report.out_bound);
    } else if (report.lse_error > report.lse_bound) {
      report.failure = lse.Describe("lse", report.lse_bound);
    } else if (score_error > 0 && rms(squared_errors) > rms_bound) {
      report.failure =
          absl::StrFormat("out has a root mean square error of %g, over the bound of %g",
                          rms(squared_errors), rms_bound);
    }
  }
};

Findings Examine(Materializer& materializer, const Row& row, DType dtype, const Buffers& buffers) {
  const RowResult& expected = materializer.Compute(row);
  Findings findings = {
      .slack = materializer.ComputeSlack(), .max_score = expected.max_score, .rows = 1};
  const int64_t columns = std::ssize(expected.out);
  std::vector<float> out(columns);
  ToFloat(dtype, static_cast<const std::byte*>(buffers.out) + row.index * columns * SizeOf(dtype),
          out);
  for (int64_t c = 0; c < columns; ++c) {
    // An infinity in V becomes NaN where its weight rounds to 0.
    const bool may_be_nan = expected.may_be_nan || std::isinf(expected.out[c]);
    findings.out.Offer(
        {ErrorOf(out[c], expected.out[c], may_be_nan), out[c], expected.out[c], row, c});
    if (const double error = out[c] - expected.out[c]; std::isfinite(error)) {
      findings.elements += 1;
      findings.squared_errors += error * error;
      findings.squared_values += expected.out[c] * expected.out[c];
    }
  }
  const float lse = buffers.lse[row.index];
  findings.lse = {ErrorOf(lse, expected.lse, expected.may_be_nan), lse, expected.lse, row};
  return findings;
}

}  // namespace

ReferenceResult ComputeReference(const Problem& problem, const Buffers& buffers) {
  const int64_t rows = RowCount(problem);
  const int64_t columns = problem.out_spec().shape.back();
  ReferenceResult result = {std::vector<double>(rows * columns), std::vector<double>(rows)};
  ForEachRow(problem, buffers, rows, [&](Materializer& materializer, const Row& row) {
    const RowResult& computed = materializer.Compute(row);
    std::ranges::copy(computed.out, result.out.begin() + row.index * columns);
    result.lse[row.index] = computed.lse;
  });
  return result;
}

AccuracyReport CheckAccuracy(const Problem& problem, const Buffers& buffers,
                             const AccuracyOptions& options) {
  AccuracyReport report;
  report.rows_checked = report.rows_total = RowCount(problem);
  const double flops = MaterializedFlops(problem, DimensionsOf(problem.spec()));
  if (flops > std::max(options.max_flops, 0.0) && report.rows_total > 2) {
    const double affordable = static_cast<double>(report.rows_total) * options.max_flops / flops;
    report.rows_checked = static_cast<int64_t>(std::max(2.0, affordable));
  }

  const DType dtype = problem.out_spec().dtype;
  absl::Mutex mutex;
  Findings all, ordinary;
  ForEachRow(problem, buffers, report.rows_checked,
             [&](Materializer& materializer, const Row& row) {
               Findings findings = Examine(materializer, row, dtype, buffers);
               if (options.fp8_scores) findings.score_error = materializer.Fp8ScoreError();
               const absl::MutexLock lock(&mutex);
               all.Merge(findings);
               if (findings.max_score <= kHugeScore) ordinary.Merge(findings);
             });

  report.huge_rows = all.rows - ordinary.rows;
  all.Judge(dtype, report);
  if (report.ok() && ordinary.rows > 0) ordinary.Judge(dtype, report);
  return report;
}

}  // namespace attnd
