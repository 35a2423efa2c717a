// A case in a backend's memory. Every byte around and between its tensors is poison, which reads as
// NaN, and so are out, lse and the scratch.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/kernels/backend.h"
#include "tests/support/case.h"

namespace attnd::test {

enum class Layout {
  kDense,      // As on the wire.
  kPadded,     // Gaps after each head, token and sequence. Rows are aligned to 16 bytes.
  kHeadMajor,  // [batch, head, token, dim]
  kUnaligned,  // Addresses and strides are aligned only to the element.
  kPaged,      // K and V in shuffled pages. Not for IsolateInputsOf().
};

// Of a [batch, tokens, heads, columns] tensor.
InputView Strides(Layout layout, int64_t tokens, int64_t heads, int64_t columns);

inline constexpr std::byte kPoison{0xff};
bool IsPoison(const std::byte* bytes, int64_t size);

// Some sequences and rows of one segment.
struct Part {
  size_t segment = 0;
  Range sequences;
  Range rows;
};

class StagedCase {
 public:
  // The backend and the case outlive the result.
  static absl::StatusOr<StagedCase> Create(Backend& backend, const Case& c, Layout layout);

  const std::vector<Segment>& segments() const { return segments_; }
  std::vector<Part> WholeSegments() const;
  Segment SegmentFor(const Part& part) const;

  // Poisons out and lse again, and every row of q, k and v that must not matter to `part`.
  absl::Status IsolateInputsOf(const Part& part);

  // Returns Buffers::refused_indices, and sets them to kNoKey again.
  absl::StatusOr<std::vector<int32_t>> TakeRefusedIndices() const;

  // Copies the parts' rows into `result`. Fails where one of their elements is still poison, or any
  // other byte has changed.
  absl::Status Collect(std::span<const Part> parts, Result& result) const;

 private:
  // One tensor of one segment.
  struct Region {
    int64_t dense_offset = 0;  // Bytes into the dense tensor.
    int64_t offset = 0;        // Bytes into the image.
    int64_t tokens = 0, heads = 0, columns = 0, element_bytes = 0;
    InputView strides;

    int64_t row_bytes() const { return columns * element_bytes; }
    // Calls visit(dense offset, image offset, token) for each row.
    template <typename Visit>
    void ForEachRow(Range sequences, Visit visit) const;
  };
  struct Regions {
    Region q, k, v, out, lse;
  };

  StagedCase(Backend& backend, const Case& c) : backend_(&backend), case_(&c) {}

  int64_t Append(int64_t bytes);
  void AppendGuard(int64_t misalignment);
  absl::Status Place(Layout layout);
  absl::Status AddScratch();

  Backend* backend_;
  const Case* case_;
  std::vector<Segment> segments_;
  std::vector<Regions> regions_;
  Bytes image_;     // The inputs and the poison.
  Bytes uploaded_;  // What the device was last given, where that is not image_.
  int64_t refused_offset_ = 0;
  DeviceMemory memory_;
  std::vector<DeviceMemory> pages_;
  DeviceMemory scratch_;
  std::vector<int64_t> scratch_guards_;
};

}  // namespace attnd::test
