// A Job is an admitted request, whichever transport brought it. Its inputs are written in pieces.
// Each block of work is queued as soon as its inputs are whole. Its outputs are read in pieces. A
// unary call is the case of one piece for each tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/admission/shared_arena.h"
#include "server/job/job_layout.h"
#include "server/job/pinned_io_buffer.h"
#include "server/metrics/request_stats.h"
#include "server/scheduler/batcher.h"
#include "server/scheduler/device.h"
#include "server/scheduler/operation.h"
#include "server/scheduler/scheduler.h"
#include "server/scheduler/work_plan.h"

namespace attnd {

// A piece of an input tensor, `offset` bytes into it.
struct InputChunk {
  Role role = Role::kQ;
  int64_t offset = 0;
  std::string_view data;
  bool pinned = false;  // `data` is in pinned memory.
};

// Room for a piece of an output tensor, `offset` bytes into it.
struct OutputChunk {
  Role role = Role::kOut;
  int64_t offset = 0;
  std::span<char> data;
  bool pinned = false;
};

// A job holds all the device memory that it needs from admission to destruction, so it never waits
// for memory. One thread uses it at a time, except where a function says otherwise.
class Job {
 public:
  // Plans the operation and reserves its memory. The failure is INVALID_ARGUMENT if the device
  // could never take the operation, and RESOURCE_EXHAUSTED if it can't now. `device` outlives the
  // job.
  static absl::StatusOr<std::unique_ptr<Job>> Admit(Device& device, const Operation& operation,
                                                    const TaskOptions& options,
                                                    const JobInputs& inputs = {});

  // Admits the job on the first of the scheduler's devices that takes it. At least one of them can
  // reach `inputs`. The failure is INVALID_ARGUMENT only if every device's is.
  static absl::StatusOr<std::unique_ptr<Job>> Admit(Scheduler& scheduler,
                                                    const Operation& operation,
                                                    const TaskOptions& options,
                                                    const JobInputs& inputs = {});

  // Copies input to the device. No work starts before the first call. A chunk that is out of order
  // or too long is INVALID_ARGUMENT. Any failure cancels the job.
  absl::Status Write(std::span<const InputChunk> chunks);

  // These two take the place of Write(), for input that comes in any order. The job must not be
  // in_one_write. Any thread may Store() chunks that lie within their tensors, at any time.
  // SetWritten() says how many of each input's first bytes have been stored.
  absl::Status Store(std::span<const InputChunk> chunks) const;
  void SetWritten(const PerRole<int64_t>& bytes);

  // Copies output from the device. The chunks lie within filled_bytes(). Any thread may call it at
  // any time, unless the job uses ReadAhead().
  absl::Status Read(std::span<const OutputChunk> chunks);

  // These take pinned chunks, and only start their copies. The next call in the same direction
  // starts its own copies and then waits for these, so the device is never idle in between. The
  // last call must be a Write() or a Read(). A job that is in_one_write can't use WriteAhead().
  absl::Status WriteAhead(std::span<const InputChunk> chunks);
  absl::Status ReadAhead(std::span<const OutputChunk> chunks);

  // Drops the work that has not started. The job's destructor waits for its running launch and its
  // copies, and then frees its memory. Any thread may call these two at any time.
  void Cancel(const absl::Status& why) { task_.Cancel(why); }
  TaskProgress progress() const { return task_.progress(); }

  Pass pass() const { return pass_; }
  int64_t total_bytes(Role role) const { return tensors_[role].bytes; }
  // Returns how much of an input has been written, or how much of an output has been computed.
  int64_t filled_bytes(Role role) const;
  bool computed() const { return progress().blocks_done == plan_.blocks(); }

  // Once the job is computed, returns the sequences in whose key_indices the kernel met an index
  // out of range, each with its INVALID_ARGUMENT. Their results are void. Only the kernel can tell,
  // since the caller may change its memory until then. Of a stateless request's, this gives the
  // first.
  using Refusals = std::vector<std::pair<int64_t, absl::Status>>;
  absl::StatusOr<Refusals> RefusedIndices() const;

  // Returns the stats without the upload, download and total times, which only the session knows.
  RequestStats stats() const;

 private:
  struct Tensor {
    std::byte* data = nullptr;
    int64_t bytes = 0;
    int64_t row_bytes = 0;  // 0 for a tensor that is needed whole.
    int64_t written_bytes = 0;
  };
  struct Reservation {
    SharedArena::Reservation host;
    SharedArena::Reservation device;
  };

  Job(Device& device, Reservation reservation, const Operation& operation, WorkPlan plan,
      const TaskOptions& options, std::span<const PagedKeys> pages);

  void TakeIoBuffer(const JobLayout& layout, const JobInputs& inputs);
  absl::Status Bind(const Operation& operation, const JobLayout& layout, const JobInputs& inputs);
  absl::Status ClearRefusedIndices() const;
  absl::Status TakeInPlaceInputs(const JobInputs& inputs);
  void PlanQuantizations();
  // Counts the chunks as written, and returns the copies that will make it so.
  absl::StatusOr<std::vector<Copy>> Route(std::span<const InputChunk> chunks);
  std::vector<Copy> Route(std::span<const OutputChunk> chunks) const;
  void AddCopies(const InputChunk& chunk, std::vector<Copy>& to) const;
  absl::Status Upload(std::span<const Copy> copies);
  // Queues the first `blocks` blocks, unless `upload` has failed.
  absl::Status Release(int64_t blocks, const absl::Status& upload);
  int64_t BlocksWritten() const;
  bool paged(Role role) const { return !pages_.empty() && PagedKeys::Holds(role); }
  // Returns whether the role's bytes go straight to pages. For FP8, a launch brings them there.
  bool copied_to_pages(Role role) const { return paged(role) && !pages_.front().format.fp8; }

  Device& device_;
  const Reservation reservation_;
  const Pass pass_;
  const std::span<const PagedKeys> pages_;
  std::vector<int32_t> page_table_;  // The storage for PagedKeys::Table().
  // These count all of k and v, even the part that lies in a cache.
  const int64_t input_bytes_, output_bytes_;
  std::optional<PinnedIoBuffer> io_buffer_;
  PerRole<Tensor> tensors_;
  std::span<int32_t> refused_indices_;       // These lie in io_buffer_, or else on the device.
  std::vector<Copy> fetches_;                // The first launch makes these copies.
  std::vector<Quantization> quantizations_;  // The first launch then does these.
  WorkPlan plan_;
  // These come last, so that the device has finished before anything else is destroyed.
  std::unique_ptr<Transfer> upload_, download_;
  Batcher::Task task_;
};

}  // namespace attnd
