#include "server/worker/cuda_copies.h"

#include <utility>

#include "attnd/kernels/cuda.h"
#include "attnd/kernels/cuda_handles.h"
#include "attnd/kernels/status_macros.h"
#include "server/worker/strided_copies.h"

namespace attnd {
namespace {

// The addresses tell the direction, and an upload's source may be a GPU region.
absl::Status StartCopy(const Copy& copy, cudaStream_t stream) {
  return CudaStatus(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream),
                    "starting a copy");
}

absl::Status StartRows(const Copy& first, const StridedCopies& rows, cudaStream_t stream) {
  return CudaStatus(cudaMemcpy2DAsync(first.to, rows.to_stride, first.from, rows.from_stride,
                                      first.bytes, rows.count, cudaMemcpyDefault, stream),
                    "starting a copy");
}

absl::Status WaitForCopies(cudaStream_t stream) {
  return CudaStatus(cudaStreamSynchronize(stream), "waiting for a copy");
}

class CudaLane final : public StagingLane {
 public:
  CudaLane(PinnedMemory buffer, size_t bytes, CudaStream stream)
      : buffer_(std::move(buffer)), bytes_(bytes), stream_(std::move(stream)) {}

  std::span<std::byte> buffer() override { return {buffer_.get(), bytes_}; }
  absl::Status StartUpload(const Copy& copy) override { return StartCopy(copy, stream_.get()); }
  absl::Status StartDownload(const Copy& copy) override { return StartCopy(copy, stream_.get()); }
  absl::Status Wait() override { return WaitForCopies(stream_.get()); }

 private:
  const PinnedMemory buffer_;
  const size_t bytes_;
  const CudaStream stream_;
};

class CudaTransfer final : public Transfer {
 public:
  explicit CudaTransfer(CudaEvent end) : end_(std::move(end)) {}
  ~CudaTransfer() override { Wait().IgnoreError(); }

  absl::Status Wait() override {
    const CudaEvent end = std::move(end_);
    if (!end) return absl::OkStatus();
    return CudaStatus(cudaEventSynchronize(end.get()), "waiting for a copy");
  }

 private:
  CudaEvent end_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<StagingLane>> MakeCudaLane(size_t buffer_bytes) {
  ATTND_ASSIGN_OR_RETURN(PinnedMemory buffer, MakePinnedMemory(buffer_bytes));
  ATTND_ASSIGN_OR_RETURN(CudaStream stream, MakeStream());
  return std::make_unique<CudaLane>(std::move(buffer), buffer_bytes, std::move(stream));
}

absl::StatusOr<std::unique_ptr<Transfer>> StartCudaCopies(Direction direction,
                                                          std::span<const Copy> copies,
                                                          cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  ATTND_RETURN_IF_ERROR(
      CudaStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event"));
  CudaEvent end(event);
  absl::Status status;
  while (status.ok() && !copies.empty()) {
    const StridedCopies rows = StridedCopies::AtStartOf(direction, copies);
    status = rows.count > 1 ? StartRows(copies.front(), rows, stream)
                            : StartCopy(copies.front(), stream);
    copies = copies.subspan(rows.count);
  }
  if (status.ok()) status = CudaStatus(cudaEventRecord(event, stream), "recording an event");
  if (status.ok()) return std::make_unique<CudaTransfer>(std::move(end));
  WaitForCopies(stream).IgnoreError();
  return status;
}

}  // namespace attnd
