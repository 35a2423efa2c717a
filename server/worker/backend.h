// One device, as the rest of the server sees it. Only a Backend knows whether it is a CPU or a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/kernels/backward_segment.h"
#include "attnd/kernels/copy.h"
#include "attnd/kernels/fp8.h"
#include "attnd/kernels/segment.h"
#include "server/base/device_load.h"
#include "server/memory/mapping.h"
#include "server/memory/pool_usage.h"

namespace attnd {

// The most cache memory on one device. The limit comes from numbering pages in 32 bits.
inline constexpr int64_t kMaxCacheBytes = int64_t{511} << 30;

// The operator's choices. For a field that is unset, the backend picks what suits its device.
struct BackendOptions {
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> cache_bytes;
  std::optional<int> workers;
  std::optional<double> max_request_flops;
  std::optional<int> cpu_threads;
  bool force_portable_kernels = false;
  std::string device_folder = "/dev";  // Where the driver's files for its GPUs are.
};

// A LaunchSize says how much work one launch should hold. A launch can't be interrupted, so this
// decides how long a cancel or a small request may have to wait.
struct LaunchSize {
  double flops = 0;  // This many FLOPs make the cost of launching small.
  // This many pieces of work, such as a query tile of one head, keep the whole device busy. A slice
  // of a long request may hold this many, whatever their FLOPs.
  int64_t tiles = 0;
};

enum class DeviceKind { kCpu, kCuda };

// The facts about a device that never change.
struct DeviceTraits {
  std::string name;  // Such as "cpu" or "cuda:0".
  DeviceKind kind = DeviceKind::kCpu;
  std::string description;
  std::string uuid;  // The bytes that name a GPU to other processes. Empty for a CPU.
  int max_head_dim = 0;
  int workers = 0;
  double max_request_flops = 0;
  LaunchSize launch_size;
  // The size of a long task's launches while short tasks are about. See Batcher.
  std::optional<LaunchSize> brief_launch_size;
};

// The work of one launch. The copies run first, and bring inputs from the mailbox or a GPU region
// to the device. Then the quantizations fill pages of FP8, and then the segments run.
struct LaunchWork {
  std::vector<Copy> copies;
  std::vector<Segment> segments;
  std::vector<BackwardSegment> backward_segments;
  std::vector<Quantization> quantizations;
};

enum class Direction { kUpload, kDownload };

// A Transfer stands for copies that have started. Its destructor waits for them too.
class Transfer {
 public:
  virtual ~Transfer() = default;

  virtual absl::Status Wait() = 0;
};

// A Backend holds a device's memory, copies to and from it, and runs launches on it.
//
// Every call but StartCopies() returns only when the device has finished with its arguments, even
// if it fails. So later code sees the call's effects, and may reuse the memory at once. A backend
// is thread-safe, and calls from different threads overlap on the device.
//
// UNAVAILABLE from Run() means that the device is lost for good. From a copy, it means that the
// device may be lost, and CheckDevice() then tells. Any other failure concerns only that call.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceTraits& traits() const = 0;

  // Returns the memory for requests, aligned to kScratchAlignment. The host must not touch it.
  virtual std::span<std::byte> memory() const = 0;

  // Returns the memory for the pages of caches, on the same terms.
  virtual std::span<std::byte> cache_memory() const = 0;

  // Returns the mailbox: pinned host memory that a launch can read and write. It is empty on a
  // device that gains nothing from one.
  virtual std::span<std::byte> mailbox() const = 0;

  // Pins `host`, so that every device of this kind can reach it directly. Pinning and unpinning may
  // wait for a kernel. The result may outlive the backend.
  virtual absl::StatusOr<Pin> PinMemory(std::span<std::byte> host) const = 0;

  // Opens the first `bytes` of another process's allocation on this GPU. Every device with the same
  // UUID can use it until the result is destroyed. Opening and closing may wait for a kernel. A bad
  // handle or size is INVALID_ARGUMENT.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> OpenAllocation(std::string_view handle,
                                                                    int64_t bytes) const = 0;

  // Returns the usage of the pools that the backend keeps for itself.
  virtual std::vector<PoolUsage> pools() const = 0;

  // Asks the driver, which may take a while.
  virtual DeviceLoad MeasureLoad() const { return {}; }

  // These choose a segment's kernel. A segment that the device can't compute is INVALID_ARGUMENT.
  virtual absl::StatusOr<KernelPlan> Plan(const Segment& segment) const = 0;
  virtual absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const = 0;

  // These copy into and out of memory() and cache_memory(). They don't wait for a running launch,
  // except that an upload from a GPU region may. Such a source is marked as pinned.
  virtual absl::Status Upload(std::span<const Copy> copies) = 0;
  virtual absl::Status Download(std::span<const Copy> copies) = 0;

  // Starts pinned copies, which queue behind earlier ones in the same direction. Returns null if
  // they have already ended. After a failure, none of them is running.
  virtual absl::StatusOr<std::unique_ptr<Transfer>> StartCopies(Direction direction,
                                                                std::span<const Copy> copies) = 0;

  // Returns UNAVAILABLE if the device is lost for good, and otherwise OK. It doesn't wait.
  virtual absl::Status CheckDevice() const = 0;

  // Readies the device for a launch that is about to come. It doesn't wait, and reports no failure.
  virtual void Wake() const {}

  // Runs one launch, and returns the time that it took on the device. `worker` is below
  // traits().workers, and each worker makes one call at a time.
  virtual absl::StatusOr<absl::Duration> Run(int worker, const LaunchWork& work) = 0;
};

}  // namespace attnd
