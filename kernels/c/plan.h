// A Plan runs one form of call on any addresses. It is the attnd_plan of the C interface.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/c/description.h"
#include "kernels/c/device.h"

namespace attnd::c {

// It never changes, and so is thread-safe. Each method works as the function of kernels.h does.
class Plan {
 public:
  static absl::StatusOr<Plan> Create(Device& device, Description call);

  absl::StatusOr<int64_t> ScratchBytes(void* const* data) const;
  absl::Status Run(void* const* data, void* scratch, int64_t scratch_bytes, void* stream,
                   uint64_t seed) const;
  absl::Status CheckIndices(const int32_t* refused) const;
  absl::Status RunReference(void* const* data, uint64_t seed) const;

 private:
  using Addresses = std::array<void*, kRoles>;

  // A Layout divides a run's scratch memory. It starts with `lists_`, and then the sums of dbias.
  struct Layout {
    std::vector<int64_t> segments;  // Each segment's scratch starts this far in.
    int64_t loan = 0;               // What the device borrows starts this far in.
    Device::Needs needs;
    int64_t bytes = 0;  // This includes room to align the start.
  };

  Plan(Device& device, Description call);

  absl::StatusOr<Addresses> Resolve(void* const* data) const;
  bool IsUsual(const Addresses& at) const;
  absl::StatusOr<Layout> LayOut(const Addresses& at) const;
  BackwardBuffers BuffersOf(const Addresses& at, std::byte* scratch) const;

  // Returns use(segments), where those are forward or backward segments over the strided tensors.
  template <typename Use>
  absl::Status WithSegments(const Addresses& at, std::byte* scratch, uint64_t seed, Use use) const;
  void Adjust(Segment& segment, int64_t sequence, const Addresses& at, uint64_t seed) const;
  template <typename Void>
  void SetView(TensorView<Void>& view, Role role, int64_t sequence, const Addresses& at) const;

  Device& device_;
  Description call_;
  std::vector<float> lists_;  // These are the slopes, sinks and scales that came as options.
  std::vector<int64_t> first_sequences_;  // These say where each segment starts.
  Layout usual_;                          // This is the layout wherever IsUsual() holds.
};

}  // namespace attnd::c
