// CudaAttention chooses a kernel for each segment, repacks what needs it, and launches.
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/cuda.h"
#include "attnd/kernels/cuda_handles.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/core/part_checks.h"
#include "kernels/cuda/backward/bias.h"
#include "kernels/cuda/backward/layout.h"
#include "kernels/cuda/kernel_choice.h"
#include "kernels/cuda/launcher.h"
#include "kernels/cuda/plan/layout.h"
#include "kernels/cuda/plan/schedule.h"
#include "kernels/cuda/quantize.h"
#include "kernels/cuda/repack.h"

namespace attnd {
namespace gpu {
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

class CudaAttentionImpl final : public CudaAttention {
 public:
  CudaAttentionImpl(const Options& options, std::vector<const Kernel*> kernels,
                    std::unique_ptr<Launcher> launcher)
      : options_(options), kernels_(std::move(kernels)), launcher_(std::move(launcher)) {}

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, Choose(segment));
    return KernelPlan{.name = kernel->name.c_str(),
                      .tile_rows = kernel->tile_rows,
                      .tile_keys = kernel->tile_keys,
                      .scratch_bytes = RepackBytes(segment, *kernel),
                      .workspace_bytes = int64_t{sizeof(SegmentPlan)} +
                                         WorkspaceBytes(segment, *kernel, launcher_->gpu())};
  }

  absl::Status Run(std::span<const Segment> segments) override {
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
    return Start(std::move(queue));
  }

  absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const override {
    ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, Choose(segment));
    return KernelPlan{
        .name = kernel->name.c_str(),
        .tile_rows = kernel->tile_rows,
        .tile_keys = kernel->tile_keys,
        .scratch_bytes = backward::Part(segment, *kernel).ScratchBytes() + RepackBytes(segment),
        .workspace_bytes = sizeof(backward::Plan)};
  }

  absl::Status RunBackward(std::span<const BackwardSegment> segments) override {
    Queue<backward::Part> queue;
    std::vector<const BackwardSegment*> checked;
    std::vector<std::pair<backward::Part, const Kernel*>> with_bias_gradient;
    for (const BackwardSegment& segment : segments) {
      if (segment.sequences.empty() || (segment.keys.empty() && segment.forward.kv_len > 0))
        continue;
      ATTND_ASSIGN_OR_RETURN(const Kernel* main, Choose(segment));
      ATTND_RETURN_IF_ERROR(CheckPart(segment, main->tile_keys));
      backward::Part part(segment, *main);
      if (segment.scratch == nullptr && RepackBytes(segment) > 0)
        return NoScratch(RepackBytes(segment));
      part.segment = Repack(segment, static_cast<std::byte*>(segment.scratch) + part.ScratchBytes(),
                            queue.before, queue.after);
      for (const Stage stage : {Stage::kPrepare, Stage::kBackward, Stage::kFinish}) {
        ATTND_ASSIGN_OR_RETURN(const Kernel* kernel,
                               ChooseKernel(kernels_, segment.forward, stage));
        if (CountItems(part, *kernel) > 0) queue.launches[{stage, kernel}].push_back(part);
      }
      if (segment.bias_sums.all != nullptr) with_bias_gradient.emplace_back(part, main);
      checked.push_back(&segment);
    }
    ATTND_RETURN_IF_ERROR(CheckScratchIsNotShared(checked));
    ATTND_RETURN_IF_ERROR(Start(std::move(queue)));
    for (const auto& [part, main] : with_bias_gradient) {
      const backward::Plan plan = LayOutSegment(part, *main, 0, launcher_->gpu());
      ATTND_RETURN_IF_ERROR(CudaStatus(LaunchBiasGradient(part.segment, plan, options_.stream),
                                       "summing the gradient of a bias"));
    }
    return absl::OkStatus();
  }

  absl::Status Quantize(std::span<const Quantization> quantizations) override {
    ATTND_RETURN_IF_ERROR(UseDevice(options_.device));
    return CudaStatus(LaunchQuantizations(quantizations, options_.stream), "quantizing");
  }

 private:
  absl::StatusOr<const Kernel*> Choose(const Segment& segment) const {
    ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, ChooseKernel(kernels_, segment));
    ATTND_RETURN_IF_ERROR(CheckItems(CountItems(segment, *kernel)));
    if (kernel->fp8 && !HasAlignedPages(segment)) {
      return absl::InvalidArgumentError(
          "k and v: got pages of FP8 that are not aligned, expected rows on 16-byte boundaries");
    }
    return kernel;
  }

  // Returns the kernel of the main stage.
  absl::StatusOr<const Kernel*> Choose(const BackwardSegment& segment) const {
    ATTND_RETURN_IF_ERROR(CheckHasNoPages(segment));
    ATTND_ASSIGN_OR_RETURN(const Kernel* kernel,
                           ChooseKernel(kernels_, segment.forward, Stage::kBackward));
    ATTND_RETURN_IF_ERROR(CheckItems(backward::Part(segment, *kernel).MostItems(*kernel)));
    return kernel;
  }

  template <typename Part>
  absl::Status Start(Queue<Part> queue) {
    ATTND_RETURN_IF_ERROR(UseDevice(options_.device));
    ATTND_RETURN_IF_ERROR(
        CudaStatus(LaunchRowCopies(queue.before, options_.stream), "repacking inputs"));
    for (auto& [key, parts] : queue.launches) {
      ATTND_RETURN_IF_ERROR(launcher_->Launch(*key.second, std::move(parts)));
    }
    return CudaStatus(LaunchRowCopies(queue.after, options_.stream), "unpacking outputs");
  }

  const Options options_;
  const std::vector<const Kernel*> kernels_;
  const std::unique_ptr<Launcher> launcher_;
};

}  // namespace
}  // namespace gpu

absl::StatusOr<std::unique_ptr<CudaAttention>> CudaAttention::Create(const Options& options) {
  const std::string device = absl::StrCat("CUDA device ", options.device);
  ATTND_RETURN_IF_ERROR(CudaStatus(cudaSetDevice(options.device), "opening " + device));
  int major = 0;
  ATTND_RETURN_IF_ERROR(
      CudaStatus(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, options.device),
                 "querying " + device));
  if (major < 8) {
    return absl::FailedPreconditionError(absl::StrCat(device, " has compute capability ", major,
                                                      ".x, expected 8.0 (A100) or later"));
  }
  // wgmma exists on Hopper alone: later generations run the portable kernels.
  auto kernels = gpu::KernelsFor(major == 9 && !options.force_portable ? gpu::Family::kSm90
                                                                       : gpu::Family::kSm80);
  int room = 0;
  ATTND_RETURN_IF_ERROR(CudaStatus(
      cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, options.device),
      "querying " + device));
  if (options.force_portable && options.force_small) room = gpu::kMaxPortableSharedBytes;
  std::erase_if(kernels, [&](const gpu::Kernel* kernel) { return kernel->shared_bytes > room; });
  ATTND_ASSIGN_OR_RETURN(auto launcher,
                         gpu::Launcher::Create(options.device, options.stream, kernels));
  return std::make_unique<gpu::CudaAttentionImpl>(options, std::move(kernels), std::move(launcher));
}

}  // namespace attnd
