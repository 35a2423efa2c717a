// A case with what its backward pass reads, and the ways to judge its gradients.
#pragma once

#include <cstdint>
#include <string>

#include "attnd/kernels/backward_problem.h"
#include "attnd/kernels/backward_reference.h"
#include "tests/support/case.h"

namespace attnd::test {

using Gradients = PerGradient<Bytes>;

struct BackwardCase {
  Case forward;
  Result result;
  Bytes dout;
  bool deterministic = true;
  Bytes dlse;  // Empty for none.
  bool bias_gradient = false;

  // Aborts where the forward case is not valid.
  BackwardProblem problem() const;
  // Without the gradients.
  BackwardBuffers inputs() const;
};

// With dout, out and lse as `spec`, which is valid, wants them.
BackwardSpec MakeBackwardSpec(const ProblemSpec& spec);

// With a standard normal dout.
BackwardCase MakeBackwardCase(Case c, Result result, uint64_t seed = 1);

// Adds a standard normal dlse, and asks for dbias if there is a bias.
BackwardCase WithAllGradients(BackwardCase c);

// Returns room for the gradients of `problem`, with `fill` in each byte.
Gradients RoomForGradients(const BackwardProblem& problem, std::byte fill = {});
// Returns the case's inputs, with the addresses of `gradients`.
BackwardBuffers BuffersOf(const BackwardCase& c, const Gradients& gradients);

// Why `gradients` break the accuracy rule, with the case and the worst element. Empty where they do
// not. In a case with Case::max_out_error, the size of the scores excuses no error here either.
std::string GradientFailure(const BackwardCase& c, const Gradients& gradients,
                            const AccuracyOptions& options = {});

// Where two results of `c` first differ in their bits, with the case. Empty where they do not.
std::string BitDifference(const BackwardCase& c, const Gradients& a, const Gradients& b);

}  // namespace attnd::test
