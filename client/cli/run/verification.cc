#include "client/cli/run/verification.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/backward_reference.h"
#include "client/cli/terminal/format.h"

namespace attnd::cli {
namespace {

constexpr AccuracyOptions kQuickCheck = {.max_flops = 3e8};  // This takes under a second.
// The reference for gradients can't check less than a sequence's KV head.
constexpr double kMostFlopsOfAKvHead = 1e10;

double ShareOf(double error, double bound) { return error == 0 ? 0 : error / bound; }

float* FloatsOf(client::Tensor& tensor) {
  return reinterpret_cast<float*>(tensor.mutable_data().data());
}

Buffers InputsOf(const client::Request& request) {
  const auto data = [](const std::optional<client::TensorRef>& tensor) {
    return tensor ? tensor->data.data() : nullptr;
  };
  return {.q = request.q.data.data(),
          .k = request.k.data.data(),
          .v = request.v.data.data(),
          .bias = data(request.bias),
          .mask = data(request.mask),
          .key_ranges = data(request.key_ranges),
          .block_mask = data(request.block_mask),
          .key_indices = data(request.key_indices)};
}

// Counts the five matrix products of one KV head, for the longest sequences.
double FlopsOfAKvHead(const ProblemSpec& spec) {
  const auto longest = [](const TensorSpec& tensor, const std::vector<int64_t>& cu_seqlens) {
    int64_t length = cu_seqlens.empty() ? tensor.shape[1] : 0;
    for (size_t i = 1; i < cu_seqlens.size(); ++i) {
      length = std::max(length, cu_seqlens[i] - cu_seqlens[i - 1]);
    }
    return static_cast<double>(length);
  };
  const int64_t group = spec.q.shape.end()[-2] / spec.k.shape.end()[-2];
  const int64_t value_dim =
      spec.options.value_dim != 0 ? spec.options.value_dim : spec.v.shape.back();
  return longest(spec.q, spec.options.cu_seqlens_q) * longest(spec.k, spec.options.cu_seqlens_k) *
         static_cast<double>(group * (6 * spec.q.shape.back() + 4 * value_dim));
}

}  // namespace

AccuracyReport CheckResult(const client::Request& request, client::Result& result,
                           const AccuracyOptions& options) {
  Buffers buffers = InputsOf(request);
  buffers.out = result.out.mutable_data().data();
  buffers.lse = FloatsOf(result.lse);
  AccuracyOptions for_kernel = options;
  for_kernel.fp8_scores = HasFp8Scores(result.stats.kernel);
  return CheckAccuracy(client::Validate(request).value(), buffers, for_kernel);
}

void Verification::Check(const client::Request& request, client::Result& result) {
  const AccuracyReport report = CheckResult(request, result, kQuickCheck);
  worst_share = std::max({worst_share, ShareOf(report.out_error, report.out_bound),
                          ShareOf(report.lse_error, report.lse_bound)});
  ++checked;
  if (!report.ok() && wrong++ == 0) failure = report.failure;
}

void Verification::Check(const client::BackwardRequest& request, client::Gradients& gradients) {
  const BackwardProblem problem = client::ValidateBackward(request).value();
  if (FlopsOfAKvHead(problem.forward().spec()) > kMostFlopsOfAKvHead) {
    ++too_large;
    return;
  }
  const GradientReport report = CheckGradients(problem,
                                               {.forward = InputsOf(request.forward),
                                                .dout = request.dout.data.data(),
                                                .dq = gradients.dq.mutable_data().data(),
                                                .dk = gradients.dk.mutable_data().data(),
                                                .dv = gradients.dv.mutable_data().data(),
                                                .dsinks = FloatsOf(gradients.dsinks_shares)},
                                               kQuickCheck);
  using Each = PerGradient<double>;
  for (const auto which : {&Each::dq, &Each::dk, &Each::dv, &Each::dsinks}) {
    worst_share = std::max(worst_share, ShareOf(report.error.*which, report.bound.*which));
  }
  ++checked;
  if (!report.ok() && wrong++ == 0) failure = report.failure;
}

std::string Verification::Summary() const {
  const std::string start = "Verification against the float64 reference ";
  if (wrong > 0)
    return absl::StrCat(start, "FAILED for ", wrong, " of ", checked, " answers: ", failure);
  return absl::StrCat(start, "passed for ", checked, checked == 1 ? " answer" : " answers",
                      ", with at most ", FormatPercent(worst_share), " of the allowed error.");
}

}  // namespace attnd::cli
