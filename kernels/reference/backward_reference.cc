// Spreads KV heads over threads, and applies the accuracy rule to their gradients.
#include "attnd/kernels/backward_reference.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <limits>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "attnd/kernels/available_cpus.h"
#include "kernels/core/thread_pool.h"
#include "kernels/reference/differentiator.h"
#include "kernels/reference/materializer.h"
#include "kernels/reference/rows.h"

namespace attnd {
namespace {

using reference::BiasShare;
using reference::GradientShare;
using reference::HeadGradients;

constexpr int kGradients = 5;
constexpr int kBiasGradient = 4;  // Each element of those before it belongs to one KV head.

template <typename Gradients>
auto& Nth(Gradients& all, int n) {
  return *std::array{&all.dq, &all.dk, &all.dv, &all.dsinks, &all.dbias}[n];
}

int64_t KvHeadCount(const BackwardProblem& problem) {
  const Dimensions dims = DimensionsOf(problem.forward().spec());
  return problem.bytes().outputs() == 0 ? 0 : dims.batch * dims.kv_heads;
}

// Two products to make the softmax and out, and four for the gradients.
double GradientFlops(const Problem& problem) {
  return 3 * reference::MaterializedFlops(problem, DimensionsOf(problem.spec()));
}

// Visits `count` evenly spaced KV heads, from several threads.
void ForEachKvHead(const BackwardProblem& problem, const BackwardBuffers& buffers, int64_t count,
                   bool with_slack, absl::FunctionRef<void(const HeadGradients&)> visit) {
  constexpr double kFlopsPerThread = 4e6;
  if (count == 0) return;
  const Problem& forward = problem.forward();
  const Dimensions dims = DimensionsOf(forward.spec());
  const int64_t last = KvHeadCount(problem) - 1;
  const double useful =
      std::min(GradientFlops(forward) / kFlopsPerThread, static_cast<double>(count));
  cpu::ThreadPool pool(useful < 2 ? 1
                                  : static_cast<int>(std::min<double>(useful, AvailableCpus())));
  pool.ForEach(count, pool.threads(), [&](int64_t i, int) {
    const auto head =
        static_cast<int64_t>(static_cast<__int128_t>(i) * last / std::max<int64_t>(1, count - 1));
    visit(reference::Differentiate(problem, buffers, dims, head, with_slack));
  });
}

// Sums dbias over the KV heads.
class BiasTotal {
 public:
  explicit BiasTotal(const BackwardProblem& problem) {
    const size_t elements = problem.bytes().bias_sums / sizeof(float);
    for (const auto values : kValues) (sum_.*values).resize(elements);
  }

  void Add(const BiasShare& share) {
    for (const auto values : kValues) {
      for (size_t i = 0; i < share.exact.size(); ++i)
        (sum_.*values)[share.first + i] += (share.*values)[i];
    }
  }

  const std::vector<double>& exact() const { return sum_.exact; }

  // Returns all of dbias, with its E and A.
  GradientShare WithSlack(DType dtype) const {
    GradientShare whole = {.width = std::ssize(sum_.exact), .exact = sum_.exact};
    std::vector<float> stored(sum_.rounded.begin(), sum_.rounded.end());
    reference::Rounder round(dtype);
    round(stored);
    for (size_t i = 0; i < stored.size(); ++i) {
      if (!std::isfinite(sum_.absolute[i])) continue;
      whole.magnitude = std::max(whole.magnitude, sum_.absolute[i]);
      if (round.overflowed()) continue;
      whole.rounding_error = std::max(whole.rounding_error, std::abs(stored[i] - sum_.exact[i]));
    }
    return whole;
  }

 private:
  static constexpr std::array kValues = {&BiasShare::exact, &BiasShare::absolute,
                                         &BiasShare::rounded};

  BiasShare sum_;
};

double GradientError(double got, double expected, DType dtype, bool may_be_nan) {
  constexpr double kWrong = std::numeric_limits<double>::infinity();
  if (std::isfinite(got)) return std::isfinite(expected) ? std::abs(got - expected) : kWrong;
  if (may_be_nan) return 0;
  const double largest = dtype == DType::kFloat16 ? 65504 : FLT_MAX;
  return std::isnan(got) ? kWrong : std::max(0.0, largest - (got > 0 ? expected : -expected));
}

// The maxima that the rule is made of, for one gradient.
struct GradientFindings {
  double error = 0;
  int64_t index = 0;  // Of the element with that error; among equals, the first.
  double got = 0;
  double expected = 0;
  double rounding_error = 0;
  double magnitude = 0;

  void Examine(const GradientShare& share, DType dtype, const void* data, bool may_be_nan) {
    rounding_error = std::max(rounding_error, share.rounding_error);
    magnitude = std::max(magnitude, share.magnitude);
    std::vector<float> run(share.width);
    for (int64_t i = 0; i < std::ssize(share.exact); i += share.width) {
      const int64_t first = share.DenseIndex(i);
      ToFloat(dtype, static_cast<const std::byte*>(data) + first * SizeOf(dtype), run);
      for (int64_t c = 0; c < share.width; ++c) {
        const double found = GradientError(run[c], share.exact[i + c], dtype, may_be_nan);
        if (found < error || (found == error && first + c >= index)) continue;
        error = found;
        index = first + c;
        got = run[c];
        expected = share.exact[i + c];
      }
    }
  }

  std::string Describe(const char* name, const TensorSpec& spec, double bound) const {
    std::vector<int64_t> place = spec.shape;
    int64_t rest = index;
    for (size_t axis = place.size(); axis-- > 0; rest /= spec.shape[axis]) {
      place[axis] = rest % spec.shape[axis];
    }
    return absl::StrFormat("%s%s: got %.9g, expected %.9g; the error %.3g is over the bound %.3g",
                           name, ShapeText(place), got, expected, error, bound);
  }
};

}  // namespace

ReferenceGradients ComputeReferenceGradients(const BackwardProblem& problem,
                                             const BackwardBuffers& buffers) {
  const BackwardBytes& bytes = problem.bytes();
  const int size = SizeOf(problem.forward().spec().q.dtype);
  using Values = std::vector<double>;
  ReferenceGradients result = {Values(bytes.dq / size), Values(bytes.dk / size),
                               Values(bytes.dv / size), Values(bytes.dsinks / sizeof(float))};
  absl::Mutex mutex;
  BiasTotal bias(problem);
  ForEachKvHead(problem, buffers, KvHeadCount(problem), /*with_slack=*/false,
                [&](const HeadGradients& head) {
                  for (int n = 0; n < kBiasGradient; ++n) {
                    const GradientShare& share = Nth(head.shares, n);
                    for (int64_t i = 0; i < std::ssize(share.exact); ++i) {
                      Nth(result, n)[share.DenseIndex(i)] = share.exact[i];
                    }
                  }
                  const absl::MutexLock lock(&mutex);
                  bias.Add(head.bias);
                });
  result.dbias = bias.exact();
  return result;
}

GradientReport CheckGradients(const BackwardProblem& problem, const BackwardBuffers& buffers,
                              const AccuracyOptions& options) {
  GradientReport report;
  report.kv_heads_checked = report.kv_heads_total = KvHeadCount(problem);
  const double flops = GradientFlops(problem.forward());
  if (flops > std::max(options.max_flops, 0.0) && report.kv_heads_total > 2 &&
      !problem.bias_gradient()) {
    const double affordable =
        static_cast<double>(report.kv_heads_total) * options.max_flops / flops;
    report.kv_heads_checked = static_cast<int64_t>(std::max(2.0, affordable));
  }

  const ProblemSpec& spec = problem.forward().spec();
  const std::array names = {"dq", "dk", "dv", "dsinks", "dbias"};
  const std::array specs = {&spec.q, &spec.k, &spec.v, &problem.dsinks_spec(),
                            spec.bias ? &*spec.bias : &spec.q};
  const std::array<const void*, kGradients> data = {buffers.dq, buffers.dk, buffers.dv,
                                                    buffers.dsinks, buffers.dbias};
  absl::Mutex mutex;
  std::array<GradientFindings, kGradients> findings;
  double max_score = 0;
  BiasTotal bias(problem);
  bool may_be_nan = false;
  ForEachKvHead(problem, buffers, report.kv_heads_checked, /*with_slack=*/true,
                [&](const HeadGradients& head) {
                  const absl::MutexLock lock(&mutex);
                  max_score = std::max(max_score, head.max_score);
                  may_be_nan |= head.may_be_nan;
                  bias.Add(head.bias);
                  for (int n = 0; n < kBiasGradient; ++n) {
                    findings[n].Examine(Nth(head.shares, n), specs[n]->dtype, data[n],
                                        head.may_be_nan);
                  }
                });

  const DType bias_dtype = specs[kBiasGradient]->dtype;
  findings[kBiasGradient].Examine(bias.WithSlack(bias_dtype), bias_dtype, buffers.dbias,
                                  may_be_nan);

  for (int n = 0; n < kGradients; ++n) {
    const double rounding =
        std::max(Epsilon(spec.q.dtype), Epsilon(specs[n]->dtype)) + 0x1p-21 * (1 + max_score);
    const double bound = 3 * findings[n].rounding_error + rounding * findings[n].magnitude;
    Nth(report.error, n) = findings[n].error;
    Nth(report.bound, n) = bound;
    Nth(report.magnitude, n) = findings[n].magnitude;
    if (report.ok() && findings[n].error > bound) {
      report.failure = findings[n].Describe(names[n], *specs[n], bound);
    }
  }
  return report;
}

}  // namespace attnd
