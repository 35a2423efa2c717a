// Gives forward requests, backward requests and steps one form: a list of inputs and a list of
// outputs. The transports know only this form.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/client/client.h"
#include "client/cpp/wire/buffer_pool.h"
#include "client/cpp/wire/messages.h"
#include "client/cpp/wire/roles.h"
#include "client/cpp/wire/runs.h"

namespace attnd::client {

// A request takes a connection for each this many bytes of inputs and outputs. Fewer would not earn
// that connection's thread and call.
inline constexpr int64_t kLeastBytesOfConnection = int64_t{8} << 20;

// The memory that one call of cudaMalloc() returned.
struct GpuAllocation {
  uint64_t id = 0;  // CUDA reuses addresses, but never this id.
  uint64_t base = 0;
  size_t size = 0;
  void* context = nullptr;
  int device = 0;
};

// Some bytes of such an allocation.
struct GpuPlace {
  std::span<std::byte> data;
  GpuAllocation allocation;
};

// A tensor that the client sends.
struct Input {
  Role role;
  TensorSpec spec;
  InputBytes data;
  std::optional<GpuAllocation> gpu;              // This is empty if `data` lies in host memory.
  std::shared_ptr<const std::string> host_copy;  // Holds `data`, if that was copied from a GPU.
};

// A tensor that the server computes.
struct Output {
  Role role;
  TensorSpec spec;                   // The reply must have this dtype and shape.
  OutputBytes into;                  // If this is empty, the client allocates a tensor.
  std::optional<GpuAllocation> gpu;  // This is empty if `into` lies in host memory.
  std::optional<GpuPlace> copy_to;   // Where the output goes after it has reached host memory.

  size_t bytes() const { return ByteSize(spec, NameOf(role)).value_or(kMaxTensorBytes); }
};

// A request that is ready for any transport. It borrows its data. Only a stream can send or receive
// data that has gaps.
struct WireRequest {
  v1::AttendRequest header;  // The whole message, apart from the tensors' data.
  std::vector<Input> inputs;
  std::vector<Output> outputs;  // These are in the order of the fields of Result or of Gradients.
  std::function<void()> on_accepted;  // If set, this runs when the server has accepted the stream.
  int lanes = 0;  // How many further connections may carry its chunks, if it is streamed.

  bool is_step() const { return header.has_cache() || header.has_caches(); }
  void AddInput(Role role, const TensorRef& tensor);
  // Returns the data of an input, or no bytes if the request lacks that input.
  InputBytes DataOf(Role role) const;
  // Returns the allocation of the first tensor that lies on a GPU, or null if none does.
  const GpuAllocation* gpu() const;

  // Returns the bytes of its inputs and its outputs together.
  int64_t TotalBytes() const;
  // Returns about the size of the request with its data, or of its reply if that is larger.
  int64_t MessageBytes() const;
  // Fails unless an output of the reply has the dtype and the shape that were asked for.
  absl::Status CheckOutput(const Output& output, const v1::Tensor& got) const;
};

// What came back for a WireRequest.
struct Reply {
  // There is one tensor for each output. If the output names a place, the tensor points there and
  // owns nothing.
  std::vector<Tensor> tensors;
  Stats stats;
  Transport transport = Transport::kUnary;
  int retries = 0;
  int parts = 1;
  v1::CacheProgress cache;
  v1::CacheBatchProgress caches;  // If all its rows have failed, there are no tensors.
};

// `problem` is what Validate() or ValidateBackward() returned for the request.
WireRequest ToWireRequest(const Request& request, const Problem& problem, Priority priority);
WireRequest ToWireRequest(const BackwardRequest& request, const BackwardProblem& problem,
                          Priority priority);

// Fails unless each place that the caller names suits its output, and holds no other tensor.
absl::Status CheckPlaces(const WireRequest& request);

// Returns the tensor for an output. It points at the place that the output names, or else is new
// and not initialized.
absl::StatusOr<Tensor> TensorFor(const Output& output, BufferPool& buffers);

Result ToResult(Reply reply);
absl::StatusOr<Gradients> ToGradients(Reply reply, bool has_dv);

// Gives a forward result that came in one piece to options.on_block.
void ReportAsOneBlock(const Tensor& out, const Tensor& lse, const CallOptions& options);

}  // namespace attnd::client
