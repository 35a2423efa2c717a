// A backward case in a backend's memory, amid poison as in StagedCase.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/kernels/backend.h"
#include "tests/kernels/staged_case.h"
#include "tests/support/backward_case.h"

namespace attnd::test {

class StagedBackward {
 public:
  // The backend outlives the result. `layout` is not kPaged.
  static absl::StatusOr<StagedBackward> Create(Backend& backend, const BackwardCase& c,
                                               Layout layout);

  const std::vector<BackwardSegment>& segments() const { return segments_; }

  // Fails where an element of a gradient is still poison, or a byte has changed that belongs
  // neither to them nor to the scratch.
  absl::StatusOr<Gradients> Collect() const;

 private:
  // A [tokens, heads, columns] tensor in the image, with the tokens of all sequences.
  struct Placed {
    int64_t offset = 0;
    int64_t tokens = 0, heads = 0, row_bytes = 0, element_bytes = 0;
    InputView strides;

    int64_t RowOffset(int64_t row) const {
      return offset + strides.Offset(0, row / heads, row % heads) * element_bytes;
    }
  };

  explicit StagedBackward(Backend& backend) : backend_(&backend) {}

  // Each appends to the image, after a guard. Where `dense` is null, the tensor is poison.
  int64_t Append(const void* dense, int64_t bytes, int64_t misalignment = 0);
  Placed Place(const TensorSpec& spec, const void* dense, Layout layout);

  Backend* backend_;
  std::vector<BackwardSegment> segments_;
  PerGradient<Placed> gradients_;
  std::vector<std::pair<int64_t, int64_t>> scratch_;  // The offset and size of each piece.
  Bytes image_;
  DeviceMemory memory_;
};

}  // namespace attnd::test
