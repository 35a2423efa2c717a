// The fixture of the suite that every backend passes. A test's name ends in its backend's:
//
//   kernel_test --gtest_filter='*/cuda*'
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/runs.h"
#include "tests/support/case.h"

namespace attnd::test {

class Conformance : public testing::TestWithParam<BackendKind> {
 protected:
  void SetUp() override;

  Backend& backend() const { return *backend_; }

  // Whether to run the next of a long list of cases. False for most of them on a machine's lesser
  // instruction sets, and for all once enough has failed to show a pattern.
  bool TakeNext();

  // Of the case's first segment.
  KernelPlan PlanOf(const ProblemSpec& spec) const;

  // Runs the case alone and dense, which must succeed.
  Result RunDense(const Case& c) const;

  // Each returns whether it held.
  bool ExpectAccurate(const Case& c) const;
  bool ExpectAccurate(const Case& c, const absl::StatusOr<Result>& result) const;
  bool ExpectSameBits(const Case& c, const Result& expected,
                      const absl::StatusOr<Result>& got) const;
  // The same bits; or, where pages take another kernel, an accurate result.
  bool ExpectSameOverPages(const Case& c) const;

 private:
  bool Report(const Case& c, const std::string& failure) const;

  std::unique_ptr<Backend> backend_;
  int offered_ = 0;
};

std::vector<BackendKind> AllBackends();

void PrintTo(const BackendKind& kind, std::ostream* out);

}  // namespace attnd::test
