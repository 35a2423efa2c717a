// An Operation is a problem of either pass, whose tensors are looked up by role.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attnd/kernels/backward_problem.h"
#include "attnd/kernels/problem.h"
#include "server/scheduler/role.h"

namespace attnd {

// An operation only points to its problem, which must outlive it.
class Operation {
 public:
  Operation(const Problem& problem) : forward_(&problem) {}
  Operation(const BackwardProblem& problem) : forward_(&problem.forward()), backward_(&problem) {}
  // Makes the operation for a batch of caches. `rows` has the problem of each cache's step, without
  // a bias or either mask. `tensors` describes the batch's tensors, and has one segment. A row of n
  // keys uses the last n columns of its bias and its mask, and the first ones of its block mask.
  Operation(const Problem& tensors, std::span<const Problem* const> rows)
      : forward_(&tensors), rows_(rows) {}

  Pass pass() const { return backward_ != nullptr ? Pass::kBackward : Pass::kForward; }
  const Problem& forward() const { return *forward_; }
  const BackwardProblem& backward() const { return *backward_; }  // Only the backward pass has one.

  // Lowers the forward pass. The page table of a batch of caches holds one row's after another.
  std::vector<Segment> Segments(const Buffers& buffers) const;
  // Returns an upper bound on the number of segments, of either pass.
  int64_t most_segments() const;

  // In these four, the pass must use `role`. An absent tensor has 0 bytes. An absent bias,
  // mask, pattern, dv or dbias has no spec either.
  bool has(Role role) const { return Find(role).spec != nullptr; }
  const TensorSpec& spec(Role role) const { return *Find(role).spec; }
  int64_t bytes(Role role) const { return Find(role).bytes; }
  int64_t row_bytes(Role role) const;  // 0 for a tensor that is absent, or needed whole.

  int64_t input_bytes() const;  // Includes the slopes and the sinks.
  int64_t output_bytes() const;

 private:
  struct Tensor {
    const TensorSpec* spec;
    int64_t bytes;
  };
  Tensor Find(Role role) const;

  const Problem* forward_;
  const BackwardProblem* backward_ = nullptr;
  std::span<const Problem* const> rows_;
};

}  // namespace attnd
