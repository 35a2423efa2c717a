#include "kernels/cuda/dispatcher.h"

#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/cuda.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/core/part_checks.h"
#include "kernels/cuda/backward/bias.h"
#include "kernels/cuda/backward/layout.h"
#include "kernels/cuda/copy/repack.h"
#include "kernels/cuda/kernel_choice.h"
#include "kernels/cuda/plan/schedule.h"

namespace attnd::gpu {
namespace {

absl::Status NoScratch(int64_t bytes) {
  return absl::InvalidArgumentError(
      absl::StrCat("Segment::scratch: got null, expected ", bytes, " bytes"));
}

absl::Status CheckItems(int64_t items) {
  if (items <= kMaxLaunchItems) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "q.shape: got ", items, " blocks of rows over all sequences and heads, expected at most ",
      kMaxLaunchItems, " on a GPU"));
}

// Adds the segment in slices of as many columns of v and out as the kernel holds. Each slice writes
// the same lse.
void AddInSlices(Segment segment, const Kernel& kernel, std::vector<Segment>& to) {
  const auto slice_bytes = [&](DType dtype) { return int64_t{kernel.value_dim} * SizeOf(dtype); };
  for (; segment.value_dim > kernel.value_dim; segment.value_dim -= kernel.value_dim) {
    to.emplace_back(segment).value_dim = kernel.value_dim;
    segment.v.data =
        static_cast<const std::byte*>(segment.v.data) + slice_bytes(segment.kv_dtype());
    segment.out.data = static_cast<std::byte*>(segment.out.data) + slice_bytes(segment.dtype);
  }
  to.push_back(segment);
}

// A Queue holds the work of one call, in the order in which it runs. Nothing goes to the stream
// until all of it is known to be valid.
template <typename Part>
struct Queue {
  std::vector<RowCopy> before;
  std::map<std::pair<Stage, const Kernel*>, std::vector<Part>> launches;
  std::vector<RowCopy> after;
};

template <typename Part>
absl::Status Start(Queue<Part> queue, Launcher& launcher) {
  const auto copy = [&](std::span<const RowCopy> copies, std::string_view action) {
    if (launcher.only_measures()) return absl::OkStatus();
    return CudaStatus(LaunchRowCopies(copies, launcher.stream()), action);
  };
  ATTND_RETURN_IF_ERROR(copy(queue.before, "repacking inputs"));
  for (auto& [key, parts] : queue.launches) {
    ATTND_RETURN_IF_ERROR(launcher.Launch(*key.second, std::move(parts)));
  }
  return copy(queue.after, "unpacking outputs");
}

}  // namespace

absl::StatusOr<Dispatcher> Dispatcher::Create(const CudaAttention::Options& options) {
  const std::string device = absl::StrCat("CUDA device ", options.device);
  ATTND_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(options.device), "opening " + device));
  const auto query = [&](cudaDeviceAttr attribute, int& value) {
    return CudaStatus(cudaDeviceGetAttribute(&value, attribute, options.device),
                      "querying " + device);
  };
  int major = 0;
  ATTND_RETURN_IF_ERROR(query(cudaDevAttrComputeCapabilityMajor, major));
  if (major < 8) {
    return absl::FailedPreconditionError(absl::StrCat(device, " has compute capability ", major,
                                                      ".x, expected 8.0 (A100) or later"));
  }
  GpuSize gpu;
  ATTND_RETURN_IF_ERROR(query(cudaDevAttrMultiProcessorCount, gpu.multiprocessors));
  ATTND_RETURN_IF_ERROR(query(cudaDevAttrL2CacheSize, gpu.l2_bytes));
  ATTND_RETURN_IF_ERROR(query(cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu.shared_bytes));
  // wgmma exists on Hopper alone: later generations run the portable kernels.
  auto kernels = KernelsFor(major == 9 && !options.force_portable ? Family::kSm90 : Family::kSm80);
  int room = 0;
  ATTND_RETURN_IF_ERROR(query(cudaDevAttrMaxSharedMemoryPerBlockOptin, room));
  if (options.force_portable && options.force_small) room = kMaxPortableSharedBytes;
  std::erase_if(kernels, [&](const Kernel* kernel) { return kernel->shared_bytes > room; });
  for (const Kernel* kernel : kernels) {
    ATTND_RETURN_IF_ERROR(CudaStatus(
        cudaFuncSetAttribute(kernel->function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kernel->shared_bytes),
        "loading " + kernel->name));
  }
  return Dispatcher(gpu, std::move(kernels));
}

absl::StatusOr<KernelPlan> Dispatcher::Plan(const Segment& segment) const {
  ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, Choose(segment));
  return KernelPlan{
      .name = kernel->name.c_str(),
      .tile_rows = kernel->tile_rows,
      .tile_keys = kernel->tile_keys,
      .scratch_bytes = RepackBytes(segment, *kernel),
      .workspace_bytes = int64_t{sizeof(SegmentPlan)} + WorkspaceBytes(segment, *kernel, gpu_)};
}

absl::Status Dispatcher::Run(std::span<const Segment> segments, Launcher& launcher) const {
  Queue<Segment> queue;
  for (const Segment& segment : segments) {
    if (segment.sequences.empty() || segment.rows.empty()) continue;
    ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, Choose(segment));
    ATTND_RETURN_IF_ERROR(CheckPart(segment, kernel->tile_rows));
    if (segment.scratch == nullptr && RepackBytes(segment, *kernel) > 0)
      return NoScratch(RepackBytes(segment, *kernel));
    AddInSlices(Repack(segment, *kernel, queue.before, queue.after), *kernel,
                queue.launches[{Stage::kForward, kernel}]);
  }
  return Start(std::move(queue), launcher);
}

absl::StatusOr<KernelPlan> Dispatcher::Plan(const BackwardSegment& segment) const {
  ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, Choose(segment));
  return KernelPlan{
      .name = kernel->name.c_str(),
      .tile_rows = kernel->tile_rows,
      .tile_keys = kernel->tile_keys,
      .scratch_bytes = backward::Part(segment, *kernel).ScratchBytes() + RepackBytes(segment),
      .workspace_bytes = sizeof(backward::Plan)};
}

absl::Status Dispatcher::Run(std::span<const BackwardSegment> segments, Launcher& launcher) const {
  Queue<backward::Part> queue;
  std::vector<const BackwardSegment*> checked;
  std::vector<std::pair<backward::Part, const Kernel*>> with_bias_gradient;
  for (const BackwardSegment& segment : segments) {
    if (segment.sequences.empty() || (segment.keys.empty() && segment.forward.kv_len > 0)) continue;
    ATTND_ASSIGN_OR_RETURN(const Kernel* main, Choose(segment));
    ATTND_RETURN_IF_ERROR(CheckPart(segment, main->tile_keys));
    backward::Part part(segment, *main);
    if (segment.scratch == nullptr && RepackBytes(segment) > 0)
      return NoScratch(RepackBytes(segment));
    part.segment = Repack(segment, static_cast<std::byte*>(segment.scratch) + part.ScratchBytes(),
                          queue.before, queue.after);
    for (const Stage stage : {Stage::kPrepare, Stage::kBackward, Stage::kFinish}) {
      ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, ChooseKernel(kernels_, segment.forward, stage));
      if (CountItems(part, *kernel) > 0) queue.launches[{stage, kernel}].push_back(part);
    }
    if (segment.bias_sums.all != nullptr) with_bias_gradient.emplace_back(part, main);
    checked.push_back(&segment);
  }
  ATTND_RETURN_IF_ERROR(CheckScratchIsNotShared(checked));
  ATTND_RETURN_IF_ERROR(Start(std::move(queue), launcher));
  if (launcher.only_measures()) return absl::OkStatus();
  for (const auto& [part, main] : with_bias_gradient) {
    const backward::Plan plan = LayOutSegment(part, *main, 0, gpu_);
    ATTND_RETURN_IF_ERROR(CudaStatus(LaunchBiasGradient(part.segment, plan, launcher.stream()),
                                     "summing the gradient of a bias"));
  }
  return absl::OkStatus();
}

absl::StatusOr<const Kernel*> Dispatcher::Choose(const Segment& segment) const {
  ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, ChooseKernel(kernels_, segment));
  ATTND_RETURN_IF_ERROR(CheckItems(CountItems(segment, *kernel)));
  if (kernel->fp8 && !HasAlignedPages(segment)) {
    return absl::InvalidArgumentError(
        "k and v: got pages of FP8 that are not aligned, expected rows on 16-byte boundaries");
  }
  return kernel;
}

// Returns the kernel of the main stage.
absl::StatusOr<const Kernel*> Dispatcher::Choose(const BackwardSegment& segment) const {
  ATTND_RETURN_IF_ERROR(CheckHasNoPages(segment));
  ATTND_ASSIGN_OR_RETURN(const Kernel* kernel,
                         ChooseKernel(kernels_, segment.forward, Stage::kBackward));
  ATTND_RETURN_IF_ERROR(CheckItems(backward::Part(segment, *kernel).MostItems(*kernel)));
  return kernel;
}

}  // namespace attnd::gpu
