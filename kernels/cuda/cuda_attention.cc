// CudaAttention: chooses a kernel for each segment, repacks what needs it, and launches.
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/cuda.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/kernel_choice.h"
#include "kernels/cuda/launcher.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/repack.h"

namespace attnd {
namespace gpu {
namespace {

// The repacked tensors come first, and then the kernel's own.
int64_t ScratchBytes(const Segment& segment, const Kernel& kernel) {
  return RepackBytes(segment) + KernelScratchBytes(WithPaddedDims(segment), kernel);
}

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
                      .scratch_bytes = ScratchBytes(segment, *kernel),
                      .workspace_bytes = sizeof(SegmentPlan)};
  }

  absl::Status Run(std::span<const Segment> segments) override {
    std::map<const Kernel*, std::vector<Segment>> launches;
    std::vector<RowCopy> before, after;
    for (const Segment& segment : segments) {
      if (segment.sequences.empty() || segment.rows.empty()) continue;
      ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, Choose(segment));
      ATTND_RETURN_IF_ERROR(CheckPart(segment, *kernel));
      launches[kernel].push_back(Repack(segment, kernel->tile_keys, before, after));
    }

    ATTND_RETURN_IF_ERROR(UseDevice(options_.device));
    ATTND_RETURN_IF_ERROR(CudaStatus(LaunchRowCopies(before, options_.stream), "repacking inputs"));
    for (auto& [kernel, list] : launches) {
      ATTND_RETURN_IF_ERROR(launcher_->Launch(*kernel, std::move(list)));
    }
    return CudaStatus(LaunchRowCopies(after, options_.stream), "unpacking outputs");
  }

  absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment&) const override {
    return absl::UnimplementedError("no GPU kernel computes gradients");
  }
  absl::Status RunBackward(std::span<const BackwardSegment>) override {
    return absl::UnimplementedError("no GPU kernel computes gradients");
  }

 private:
  absl::StatusOr<const Kernel*> Choose(const Segment& segment) const {
    ATTND_ASSIGN_OR_RETURN(const Kernel* kernel, ChooseKernel(kernels_, segment));
    if (const int64_t items = CountItems(segment, *kernel); items > kMaxLaunchItems) {
      return absl::InvalidArgumentError(absl::StrCat(
          "q.shape: got ", items, " blocks of rows over all sequences and heads, expected at most ",
          kMaxLaunchItems, " on a GPU"));
    }
    return kernel;
  }

  static absl::Status CheckPart(const Segment& segment, const Kernel& kernel) {
    const Range rows = segment.rows;
    if (rows.begin % kernel.tile_rows != 0 ||
        (rows.end % kernel.tile_rows != 0 && rows.end != segment.q_len)) {
      return absl::InvalidArgumentError(absl::StrCat("Segment::rows: got ", rows.begin, " to ",
                                                     rows.end, ", expected edges of tiles of ",
                                                     kernel.tile_rows, " rows"));
    }
    if (const int64_t bytes = ScratchBytes(segment, kernel);
        bytes > 0 && segment.scratch == nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat("Segment::scratch: got null, expected ", bytes, " bytes"));
    }
    return absl::OkStatus();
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
  ATTND_ASSIGN_OR_RETURN(auto launcher,
                         gpu::Launcher::Create(options.device, options.stream, kernels));
  return std::make_unique<gpu::CudaAttentionImpl>(options, std::move(kernels), std::move(launcher));
}

}  // namespace attnd
