// A step on each of many caches, as one request states it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels/problem.h"
#include "server/cache/step_request.h"
#include "server/scheduler/role.h"
#include "server/wire/messages.h"

namespace attnd {

// A CacheBatch is what its namesake in proto/attnd/v1/cache.proto describes. It is valid in all
// that doesn't depend on its caches.
class CacheBatch {
 public:
  static constexpr int kMostRows = 1024;

  // `whole` has the request's tensors and options, and names no cache.
  static absl::StatusOr<CacheBatch> Parse(const v1::CacheBatch& caches, StepRequest whole);

  int size() const { return static_cast<int>(rows_.size()); }
  const StepRequest& whole() const { return whole_; }

  const std::string& cache_id(int row) const { return rows_[row].cache_id; }
  // Returns the step of one row, without the bias, the mask and the block mask.
  StepRequest Row(int row) const;
  // Fails if one of those three is too narrow for a cache of `length` keys.
  absl::Status CheckWidth(int64_t length) const;

  // Returns the problem that describes the tensors of `rows`, as Operation takes it. `like` is the
  // problem of any row that has begun. It gives the dims that the request leaves to its caches.
  absl::StatusOr<Problem> TensorsOf(Range rows, const Problem& like) const;

 private:
  struct Access {
    std::string cache_id;
    int64_t position = -1;
    uint64_t append_id = 0;
    uint64_t sequence = 0;
  };

  CacheBatch() = default;

  absl::Status CheckTensors() const;
  absl::Status CheckNoCacheTwice() const;
  std::vector<float> SlopesOf(Range rows) const;

  StepRequest whole_;  // Its options lack the three lists below.
  std::vector<int64_t> q_offsets_, k_offsets_;
  std::vector<float> slopes_;
  std::vector<Access> rows_;
  int64_t width_ = 1;  // The keys that the bias and the masks have room for.
};

// Returns whether a tensor of a batch has a part for each row. If not, all rows share it.
inline bool HasRows(Role role, const TensorSpec& spec) {
  return spec.shape.size() == (role == Role::kKeyRanges ? 3 : 4) && spec.shape[0] > 1;
}

}  // namespace attnd
