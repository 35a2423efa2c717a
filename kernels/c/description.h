// Checks the tensors and the options that the C interface is given, and makes a problem of them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels.h"
#include "attnd/kernels/backward_problem.h"
#include "attnd/kernels/problem.h"

namespace attnd::c {

// clang-format off
enum Role : uint8_t {
  kQ, kK, kV, kOut, kLse, kBias, kMask, kKeyRanges, kBlockMask, kKeyIndices, kRefusedIndices,
  kAlibiSlopes, kSinks, kScales, kPageTable, kHostPageTable, kPageScales,
  kDout, kDlse, kDq, kDk, kDv, kDsinks, kDbias,
  kRoles
};
// clang-format on

const char* NameOf(Role role);

struct Tensor {
  int64_t position = 0;  // This is its place among the addresses of a run.
  TensorSpec spec;
  // The last of these is the last axis's. An axis that is missing or has length 1 has stride 0.
  std::array<int64_t, 4> strides = {};
  int64_t bytes = 0;  // A dense copy would have this size.
  bool dense = true;
};

// A Description is a call that is known to be valid.
class Description {
 public:
  static absl::StatusOr<Description> Create(std::span<const attnd_tensor> tensors,
                                            std::span<const attnd_option> options);

  // Returns null for a tensor that the call lacks.
  const Tensor* Find(Role role) const { return tensors_[role] ? &*tensors_[role] : nullptr; }

  const Problem& forward() const { return backward_ ? backward_->forward() : *forward_; }
  const BackwardProblem* backward() const { return backward_ ? &*backward_ : nullptr; }

  // If sequences in pages differ in length, this has each one's. forward() then has the longest.
  const std::vector<int64_t>& kv_lens() const { return kv_lens_; }

 private:
  Description() = default;

  absl::Status Add(const attnd_tensor& given, int64_t position);
  absl::Status TakeLists(ProblemSpec& spec) const;
  absl::Status TakePages(std::vector<int64_t> kv_lens, ProblemSpec& spec);
  absl::Status CheckResults() const;

  // Checks that the call has the tensor with this spec, or lacks it if there is no spec.
  absl::Status Expect(Role role, const std::optional<TensorSpec>& expected) const;
  std::optional<TensorSpec> SpecOf(Role role) const;

  std::array<std::optional<Tensor>, kRoles> tensors_;
  std::optional<Problem> forward_;  // Exactly one of these two is set.
  std::optional<BackwardProblem> backward_;
  std::vector<int64_t> kv_lens_;
};

}  // namespace attnd::c
