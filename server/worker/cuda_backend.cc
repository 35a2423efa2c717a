// Each worker, each staging lane and each copy queue has a stream of its own, so copies overlap
// kernels. The host waits for each piece of work before it starts what depends on it, which is all
// the ordering that they need.
#include "server/worker/cuda_backend.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/cuda.h"
#include "attnd/kernels/cuda_copy.h"
#include "attnd/kernels/cuda_handles.h"
#include "attnd/kernels/status_macros.h"
#include "server/memory/staging_pool.h"
#include "server/worker/cuda_copies.h"
#include "server/worker/cuda_ipc.h"
#include "server/worker/gpu_utilization.h"

namespace attnd {
namespace {

constexpr int kDefaultWorkers = 2;                // One prepares its launch while the other's runs.
constexpr double kDefaultMaxRequestFlops = 1e16;  // A million causal tokens of 32 heads, d 128.
constexpr double kLaunchFlopsPerSm = 1e10;        // A few milliseconds on tensor cores.
constexpr int64_t kLaunchTilesPerSm = 4;
// One wave of tiles, or about half a millisecond of the forward pass.
constexpr double kBriefLaunchFlopsPerSm = 2.5e9;
constexpr int64_t kBriefLaunchTilesPerSm = 1;
constexpr int kStagingLanes = 8;
constexpr size_t kStagingLaneBytes = 2 << 20;
constexpr size_t kMailboxBytes = 32 << 20;
constexpr int64_t kWakeBytes = 16;

// A Launcher holds the stream, the events and the kernels of one worker.
class Launcher {
 public:
  static absl::StatusOr<Launcher> Create(int device, bool force_portable) {
    Launcher launcher;
    ATTND_ASSIGN_OR_RETURN(launcher.stream_, MakeStream());
    ATTND_ASSIGN_OR_RETURN(launcher.begin_, MakeEvent());
    ATTND_ASSIGN_OR_RETURN(launcher.end_, MakeEvent());
    const CudaAttention::Options options = {
        .device = device, .stream = launcher.stream_.get(), .force_portable = force_portable};
    ATTND_ASSIGN_OR_RETURN(launcher.attention_, CudaAttention::Create(options));
    return launcher;
  }

  const CudaAttention& attention() const { return *attention_; }

  absl::StatusOr<absl::Duration> Run(const LaunchWork& work) {
    // Waits even after a failure, since some kernels may have been queued before it.
    const absl::Status queued = Queue(work);
    ATTND_RETURN_IF_ERROR(CudaStatus(cudaStreamSynchronize(stream_.get()), "running a launch"));
    // The stream is sound, so the device is not lost: only this launch failed.
    if (absl::IsUnavailable(queued)) return absl::InternalError(queued.message());
    ATTND_RETURN_IF_ERROR(queued);
    float milliseconds = 0;
    ATTND_RETURN_IF_ERROR(CudaStatus(cudaEventElapsedTime(&milliseconds, begin_.get(), end_.get()),
                                     "timing a launch"));
    return absl::Milliseconds(milliseconds);
  }

 private:
  absl::Status Queue(const LaunchWork& work) {
    ATTND_RETURN_IF_ERROR(Record(begin_));
    ATTND_RETURN_IF_ERROR(
        CudaStatus(gpu::LaunchByteCopies(work.copies, stream_.get()), "fetching inputs"));
    if (!work.quantizations.empty())
      ATTND_RETURN_IF_ERROR(attention_->Quantize(work.quantizations));
    if (!work.segments.empty()) ATTND_RETURN_IF_ERROR(attention_->Run(work.segments));
    if (!work.backward_segments.empty()) {
      ATTND_RETURN_IF_ERROR(attention_->RunBackward(work.backward_segments));
    }
    return Record(end_);
  }

  absl::Status Record(const CudaEvent& event) {
    return CudaStatus(cudaEventRecord(event.get(), stream_.get()), "recording an event");
  }

  CudaStream stream_;
  CudaEvent begin_, end_;
  std::unique_ptr<CudaAttention> attention_;
};

class CudaBackend final : public Backend {
 public:
  struct Parts {
    int device = 0;
    DeviceTraits traits;
    size_t memory_bytes = 0;
    DeviceMemory memory;
    size_t cache_bytes = 0;
    DeviceMemory cache_memory;
    PinnedMemory mailbox;
    std::unique_ptr<StagingPool> staging;
    CudaStream upload_queue, download_queue;  // For StartCopies().
    CudaStream wake_queue;
    DeviceMemory wake_memory;
    std::vector<Launcher> launchers;
  };

  explicit CudaBackend(Parts parts) : parts_(std::move(parts)) {}
  ~CudaBackend() override { UseDevice(parts_.device).IgnoreError(); }

  const DeviceTraits& traits() const override { return parts_.traits; }
  std::span<std::byte> memory() const override {
    return {parts_.memory.get(), parts_.memory_bytes};
  }
  std::span<std::byte> cache_memory() const override {
    return {parts_.cache_memory.get(), parts_.cache_bytes};
  }
  std::span<std::byte> mailbox() const override { return {parts_.mailbox.get(), kMailboxBytes}; }
  std::vector<PoolUsage> pools() const override { return {parts_.staging->usage()}; }

  DeviceLoad MeasureLoad() const override {
    DeviceLoad load = {.utilization = GpuUtilization(parts_.traits.uuid)};
    size_t free = 0, total = 0;
    if (UseDevice(parts_.device).ok() &&
        CudaStatus(cudaMemGetInfo(&free, &total), "measuring the GPU's memory").ok()) {
      load.memory_bytes = total;
      load.used_memory_bytes = total - free;
    }
    return load;
  }

  absl::StatusOr<Pin> PinMemory(std::span<std::byte> host) const override {
    ATTND_RETURN_IF_ERROR(UseDevice(parts_.device));
    ATTND_RETURN_IF_ERROR(
        CudaStatus(cudaHostRegister(host.data(), host.size(), cudaHostRegisterPortable),
                   absl::StrCat("pinning ", host.size(), " bytes")));
    return Pin(host.data(), [device = parts_.device](void* data) {
      UseDevice(device).IgnoreError();
      CudaRelease<cudaHostUnregister>()(data);
    });
  }

  absl::StatusOr<std::shared_ptr<std::byte>> OpenAllocation(std::string_view handle,
                                                            int64_t bytes) const override {
    return OpenCudaAllocation(parts_.device, handle, bytes);
  }

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    return parts_.launchers.front().attention().Plan(segment);
  }
  absl::StatusOr<KernelPlan> Plan(const BackwardSegment& segment) const override {
    return parts_.launchers.front().attention().PlanBackward(segment);
  }

  absl::Status Upload(std::span<const Copy> copies) override {
    ATTND_RETURN_IF_ERROR(UseDevice(parts_.device));
    return parts_.staging->Upload(copies);
  }

  absl::Status Download(std::span<const Copy> copies) override {
    ATTND_RETURN_IF_ERROR(UseDevice(parts_.device));
    return parts_.staging->Download(copies);
  }

  absl::StatusOr<std::unique_ptr<Transfer>> StartCopies(Direction direction,
                                                        std::span<const Copy> copies) override {
    ATTND_RETURN_IF_ERROR(UseDevice(parts_.device));
    const bool up = direction == Direction::kUpload;
    const CudaStream& queue = up ? parts_.upload_queue : parts_.download_queue;
    // A copy engine stays with a stream for as long as that has work, and a staged copy would wait
    // for a whole long request.
    if (parts_.staging->usage().used_bytes > 0) {
      ATTND_RETURN_IF_ERROR(CudaStatus(cudaStreamSynchronize(queue.get()), "waiting for a copy"));
    }
    return StartCudaCopies(direction, copies, queue.get());
  }

  // An error that spoils the context comes back from every later call. Any other comes only once.
  absl::Status CheckDevice() const override {
    ATTND_RETURN_IF_ERROR(UseDevice(parts_.device));
    const cudaError_t state = cudaStreamQuery(parts_.upload_queue.get());
    return state == cudaErrorNotReady ? absl::OkStatus() : CudaStatus(state, "checking the GPU");
  }

  // A GPU runs one process's kernels at a time, and takes longer than a step to switch. Any kernel
  // starts the switch, so this copies a few bytes that nothing reads.
  void Wake() const override {
    if (!UseDevice(parts_.device).ok()) return;
    cudaStream_t queue = parts_.wake_queue.get();
    if (cudaStreamQuery(queue) != cudaSuccess) return;
    std::byte* const memory = parts_.wake_memory.get();
    const Copy copy = {.to = memory, .from = memory + kWakeBytes, .bytes = kWakeBytes};
    CudaStatus(gpu::LaunchByteCopies({&copy, 1}, queue), "waking the GPU").IgnoreError();
  }

  absl::StatusOr<absl::Duration> Run(int worker, const LaunchWork& work) override {
    ATTND_RETURN_IF_ERROR(UseDevice(parts_.device));
    return parts_.launchers[worker].Run(work);
  }

 private:
  Parts parts_;
};

absl::StatusOr<DeviceTraits> TraitsOf(int device, const BackendOptions& options) {
  cudaDeviceProp gpu = {};
  ATTND_RETURN_IF_ERROR(CudaStatus(cudaGetDeviceProperties(&gpu, device), "describing the GPU"));
  return DeviceTraits{
      .name = absl::StrCat("cuda:", device),
      .kind = DeviceKind::kCuda,
      .description = gpu.name,
      .uuid = std::string(gpu.uuid.bytes, sizeof(gpu.uuid.bytes)),
      .max_head_dim = CudaAttention::kMaxHeadDim,
      .workers = options.workers.value_or(kDefaultWorkers),
      .max_request_flops = options.max_request_flops.value_or(kDefaultMaxRequestFlops),
      .launch_size = {.flops = kLaunchFlopsPerSm * gpu.multiProcessorCount,
                      .tiles = kLaunchTilesPerSm * gpu.multiProcessorCount},
      .brief_launch_size = LaunchSize{.flops = kBriefLaunchFlopsPerSm * gpu.multiProcessorCount,
                                      .tiles = kBriefLaunchTilesPerSm * gpu.multiProcessorCount}};
}

absl::StatusOr<std::unique_ptr<StagingPool>> MakeStagingPool() {
  std::vector<std::unique_ptr<StagingLane>> lanes(kStagingLanes);
  for (auto& lane : lanes) {
    ATTND_ASSIGN_OR_RETURN(lane, MakeCudaLane(kStagingLaneBytes));
  }
  return std::make_unique<StagingPool>(std::move(lanes));
}

// Returns the size of a pool. The default is one of `parts` equal parts of the GPU's memory, or
// less if most of that memory is already in use.
absl::StatusOr<size_t> PoolBytes(std::optional<int64_t> chosen, size_t parts) {
  if (chosen) return *chosen;
  size_t free = 0;
  size_t total = 0;
  ATTND_RETURN_IF_ERROR(CudaStatus(cudaMemGetInfo(&free, &total), "measuring the GPU's memory"));
  return std::min(total / parts, free / 3 * 2);
}

}  // namespace

absl::StatusOr<int> CudaDeviceCount() {
  // Without a driver, the runtime would say that the driver is too old.
  if (int driver = 0; cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) {
    return absl::UnavailableError("no NVIDIA driver is installed");
  }
  int count = 0;
  ATTND_RETURN_IF_ERROR(CudaStatus(cudaGetDeviceCount(&count), "looking for a GPU"));
  if (count == 0) return absl::UnavailableError("there is no GPU");
  return count;
}

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(int device,
                                                           const BackendOptions& options) {
  ATTND_ASSIGN_OR_RETURN(const int count, CudaDeviceCount());
  if (device >= count) {
    return absl::NotFoundError(absl::StrCat("the GPUs here are numbered 0 to ", count - 1));
  }
  ATTND_RETURN_IF_ERROR(UseDevice(device));
  CudaBackend::Parts parts = {.device = device};
  ATTND_ASSIGN_OR_RETURN(parts.traits, TraitsOf(device, options));
  for (int i = 0; i < parts.traits.workers; ++i) {
    ATTND_ASSIGN_OR_RETURN(Launcher launcher,
                           Launcher::Create(device, options.force_portable_kernels));
    parts.launchers.push_back(std::move(launcher));
  }
  ATTND_ASSIGN_OR_RETURN(parts.staging, MakeStagingPool());
  ATTND_ASSIGN_OR_RETURN(parts.upload_queue, MakeStream());
  ATTND_ASSIGN_OR_RETURN(parts.download_queue, MakeStream());
  ATTND_ASSIGN_OR_RETURN(parts.wake_queue, MakeStream());
  ATTND_ASSIGN_OR_RETURN(parts.wake_memory, MakeDeviceMemory(2 * kWakeBytes));
  ATTND_ASSIGN_OR_RETURN(parts.memory_bytes, PoolBytes(options.memory_bytes, 4));
  ATTND_ASSIGN_OR_RETURN(parts.memory, MakeDeviceMemory(parts.memory_bytes));
  ATTND_ASSIGN_OR_RETURN(parts.cache_bytes, PoolBytes(options.cache_bytes, 2));
  ATTND_ASSIGN_OR_RETURN(parts.cache_memory, MakeDeviceMemory(parts.cache_bytes));
  ATTND_ASSIGN_OR_RETURN(parts.mailbox, MakePinnedMemory(kMailboxBytes));
  return std::make_unique<CudaBackend>(std::move(parts));
}

}  // namespace attnd
