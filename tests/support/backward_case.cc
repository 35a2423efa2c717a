#include "tests/support/backward_case.h"

#include <cfloat>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace attnd::test {

BackwardSpec MakeBackwardSpec(const ProblemSpec& spec) {
  const Problem problem = Problem::Create(spec).value();
  return {spec, problem.out_spec(), problem.out_spec(), problem.lse_spec()};
}

BackwardProblem BackwardCase::problem() const {
  BackwardSpec spec = MakeBackwardSpec(forward.spec);
  spec.deterministic = deterministic;
  if (!dlse.empty()) spec.dlse = spec.lse;
  spec.bias_gradient = bias_gradient;
  return BackwardProblem::Create(std::move(spec)).value();
}

BackwardBuffers BackwardCase::inputs() const {
  BackwardBuffers buffers = {.forward = forward.inputs(),
                             .dout = dout.data(),
                             .dlse = reinterpret_cast<const float*>(dlse.data())};
  buffers.forward.out = const_cast<std::byte*>(result.out.data());  // They are only read.
  buffers.forward.lse = const_cast<float*>(result.lse.data());
  return buffers;
}

BackwardCase MakeBackwardCase(Case c, Result result, uint64_t seed) {
  Random random(~seed);  // Or dout would repeat the q of a case with that seed.
  Bytes dout = RandomTensor(c.problem().out_spec(), random);
  return {std::move(c), std::move(result), std::move(dout)};
}

BackwardCase WithAllGradients(BackwardCase c) {
  Random random(c.dout.size());
  c.dlse = RandomTensor(c.forward.problem().lse_spec(), random);
  c.bias_gradient = c.forward.spec.bias.has_value();
  return c;
}

Gradients RoomForGradients(const BackwardProblem& problem, std::byte fill) {
  const BackwardBytes& bytes = problem.bytes();
  return {Bytes(bytes.dq, fill), Bytes(bytes.dk, fill), Bytes(bytes.dv, fill),
          Bytes(bytes.dsinks, fill), Bytes(bytes.dbias, fill)};
}

BackwardBuffers BuffersOf(const BackwardCase& c, const Gradients& gradients) {
  const auto data = [](const Bytes& bytes) { return const_cast<std::byte*>(bytes.data()); };
  BackwardBuffers buffers = c.inputs();
  buffers.dq = data(gradients.dq);
  buffers.dk = data(gradients.dk);
  buffers.dv = data(gradients.dv);
  buffers.dsinks = reinterpret_cast<float*>(data(gradients.dsinks));
  buffers.dbias = data(gradients.dbias);
  return buffers;
}

std::string GradientFailure(const BackwardCase& c, const Gradients& gradients,
                            const AccuracyOptions& options) {
  const BackwardProblem problem = c.problem();
  const BackwardBytes& bytes = problem.bytes();
  if (std::ssize(gradients.dq) != bytes.dq || std::ssize(gradients.dk) != bytes.dk ||
      std::ssize(gradients.dv) != bytes.dv || std::ssize(gradients.dsinks) != bytes.dsinks ||
      std::ssize(gradients.dbias) != bytes.dbias) {
    return c.forward.Describe() + "\na gradient has the wrong size";
  }
  const GradientReport report = CheckGradients(problem, BuffersOf(c, gradients), options);
  if (!report.ok()) return absl::StrCat(c.forward.Describe(), "\n", report.failure);

  const double rounding = 2 * Epsilon(c.forward.spec.q.dtype) + 0x1p-19;
  const auto loose = [&](const char* name, double PerGradient<double>::*which) -> std::string {
    const double allowed = rounding * report.magnitude.*which + FLT_TRUE_MIN;
    if (!c.forward.max_out_error || report.error.*which <= allowed) return "";
    return absl::StrFormat("\n%s is off by %.3g, and this case allows %.3g", name,
                           report.error.*which, allowed);
  };
  using G = PerGradient<double>;
  const std::string failure =
      loose("dq", &G::dq) + loose("dk", &G::dk) + loose("dv", &G::dv) + loose("dsinks", &G::dsinks);
  return failure.empty() ? "" : c.forward.Describe() + failure;
}

std::string BitDifference(const BackwardCase& c, const Gradients& a, const Gradients& b) {
  const ProblemSpec& spec = c.forward.spec;
  const auto like = [&](const char* name, const TensorSpec& tensor, Bytes Gradients::*which) {
    return TensorDifference(name, tensor.dtype, a.*which, b.*which, tensor.shape.rbegin()[1],
                            tensor.shape.back());
  };
  for (const std::string& difference :
       {like("dq", spec.q, &Gradients::dq), like("dk", spec.k, &Gradients::dk),
        like("dv", spec.options.value_dim == 0 ? spec.v : spec.k, &Gradients::dv),
        TensorDifference("dsinks", DType::kFloat32, a.dsinks, b.dsinks, spec.q.shape.rbegin()[1],
                         1),
        TensorDifference("dbias", spec.bias.value_or(spec.q).dtype, a.dbias, b.dbias, 1, 1)}) {
    if (!difference.empty()) return absl::StrCat(c.forward.Describe(), "\n", difference);
  }
  return "";
}

}  // namespace attnd::test
