// CpuAttention: owns the threads and their memory, and runs a schedule on them.
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "attnd/kernels/cpu.h"
#include "attnd/kernels/problem.h"
#include "attnd/kernels/status_macros.h"
#include "hwy/aligned_allocator.h"
#include "kernels/core/bias_shares.h"
#include "kernels/core/part_checks.h"
#include "kernels/core/thread_pool.h"
#include "kernels/cpu/backward/schedule.h"
#include "kernels/cpu/checks.h"
#include "kernels/cpu/engine.h"
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/schedule.h"

namespace attnd {
namespace cpu {
namespace {

constexpr int kMaxThreads = 4096;

// No head dims take more than the largest do, with a full task.
constexpr int64_t kThreadFloats =
    Workspace(kMaxHeadDim, kMaxHeadDim).panels + Workspace::kTaskFloats;
static_assert(Workspace(kMaxHeadDim, kMaxHeadDim).max_slots >= kTileRows);

// Split tasks run in waves, so that their partial results fit a buffer of a fixed size.
constexpr int64_t kWaveTasksPerThread = kMaxSplits;
constexpr int64_t kPartialFloats = kWaveTasksPerThread * kMaxSplitSlots * (kMaxHeadDim + 2);

// Smaller head dims make for larger blocks of keys, so any of them may take the most.
constexpr int64_t kBackwardThreadFloats = [] {
  int most = 0;
  for (int d = kCacheLineFloats; d <= kMaxHeadDim; d += kCacheLineFloats) {
    for (int dv = kCacheLineFloats; dv <= kMaxHeadDim; dv += kCacheLineFloats) {
      most = std::max(most, BackwardWorkspace(d, dv).floats);
    }
  }
  return most;
}();

class Engine final : public CpuAttention {
 public:
  Engine(int threads, const TileUnit* tile_unit)
      : tile_unit_(kernel_.can_use_tile_unit ? tile_unit : nullptr),
        threads_(threads),
        pool_(threads),
        workspaces_(hwy::AllocateAligned<float>(threads * kThreadFloats)),
        partials_(hwy::AllocateAligned<float>(threads * kPartialFloats)) {}

  absl::Status Start() {
    const absl::MutexLock lock(&mutex_);
    if (pool_.threads() < threads_ || !workspaces_ || !partials_) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the system refused ", threads_, " threads or their memory"));
    }
    // Unused lanes compute on whatever a tile held before.
    std::fill_n(workspaces_.get(), threads_ * kThreadFloats, 0.0f);
    return absl::OkStatus();
  }

  std::string Description() const override {
    const std::string unit = tile_unit_ != nullptr ? absl::StrCat(" and ", tile_unit_->name()) : "";
    return absl::StrCat(kernel_.instruction_set, unit, ", ", threads_,
                        threads_ == 1 ? " thread" : " threads");
  }

  absl::StatusOr<KernelPlan> Plan(const Segment& segment) const override {
    ATTND_RETURN_IF_ERROR(CheckSegment(segment));
    const Workspace layout(segment.head_dim, segment.value_dim);
    const auto slots = static_cast<int>(std::min<int64_t>(SlotCount(segment), layout.max_slots));
    const int splits = SplitCount(segment);
    const int64_t kv_heads = std::min<int64_t>(int64_t{segment.batch} * segment.kv_heads, threads_);
    const int64_t tasks = kv_heads * CeilDiv<int64_t>(SlotCount(segment), kTileRows) * splits;
    int64_t floats = std::min<int64_t>(tasks, threads_) * layout.Floats(slots);
    if (splits > 1) {
      const int64_t all_tasks = int64_t{segment.batch} * segment.kv_heads * splits;
      floats += std::min(all_tasks, WaveTasks()) * slots * PartialFloatsPerSlot(segment);
    }
    return KernelPlan{.name = "cpu",
                      .tile_rows = kTileRows,
                      .tile_keys = kTileKeys,
                      .workspace_bytes = floats * SizeOf(DType::kFloat32)};
  }

  absl::Status Run(std::span<const Segment> segments) override {
    std::vector<const Segment*> whole;
    std::vector<const Segment*> split;
    for (const Segment& segment : segments) {
      ATTND_RETURN_IF_ERROR(CheckSegment(segment));
      if (segment.sequences.empty() || segment.rows.empty()) continue;
      ATTND_RETURN_IF_ERROR(CheckPart(segment, kTileRows));
      (SplitCount(segment) == 1 ? whole : split).push_back(&segment);
    }
    const absl::MutexLock lock(&mutex_);
    RunWhole(Schedule(whole, threads_));
    RunSplit(Schedule(split, threads_));
    return absl::OkStatus();
  }

  absl::StatusOr<KernelPlan> PlanBackward(const BackwardSegment& segment) const override {
    ATTND_RETURN_IF_ERROR(CheckSegment(segment));
    const Segment& forward = segment.forward;
    const int64_t heads = int64_t{forward.batch} * forward.kv_heads;
    const int64_t tasks =
        std::min<int64_t>(heads, threads_) * Max(1, CeilDiv(forward.kv_len, kTileKeys));
    const int64_t floats = std::min<int64_t>(tasks, threads_) *
                           BackwardWorkspace(forward.head_dim, forward.value_dim).floats;
    return KernelPlan{
        .name = "cpu_backward",
        .tile_rows = kTileRows,
        .tile_keys = kTileKeys,
        .scratch_bytes = heads * HeadScratch::Floats(forward) * SizeOf(DType::kFloat32),
        .workspace_bytes = floats * SizeOf(DType::kFloat32)};
  }

  absl::Status RunBackward(std::span<const BackwardSegment> segments) override {
    std::vector<const BackwardSegment*> parts;
    for (const BackwardSegment& segment : segments) {
      ATTND_RETURN_IF_ERROR(CheckSegment(segment));
      if (segment.sequences.empty() || (segment.keys.empty() && segment.forward.kv_len > 0))
        continue;
      ATTND_RETURN_IF_ERROR(CheckPart(segment, kTileKeys));
      parts.push_back(&segment);
    }
    ATTND_RETURN_IF_ERROR(CheckScratchIsNotShared(parts));
    BackwardSchedule schedule(parts, threads_);

    const absl::MutexLock lock(&mutex_);
    ATTND_ASSIGN_OR_RETURN(float* const memory, BackwardMemory());
    pool_.ForEach(schedule.size(), schedule.useful_threads(), [&](int64_t index, int thread) {
      const BackwardTask task = schedule.TaskAt(index);
      kernel_.differentiate(task, tile_unit_, memory + thread * kBackwardThreadFloats);
      const bool last_part = task.segment->keys.end == task.segment->forward.kv_len;
      if (schedule.End(index) && last_part) kernel_.finish_rows(task);
    });
    for (const BackwardSegment* part : parts) {
      if (part->bias_sums.all != nullptr) SumBiasGradient(*part, memory);
    }
    return absl::OkStatus();
  }

  void Quantize(std::span<const Quantization> quantizations) override {
    constexpr int64_t kElementsPerThread = 1 << 15;  // Fewer are not worth waking one.
    int64_t elements = 0;
    for (const Quantization& each : quantizations) elements += int64_t{each.rows} * each.dim;
    const auto threads = std::clamp<int64_t>(elements / kElementsPerThread, 1, threads_);
    const absl::MutexLock lock(&mutex_);
    pool_.ForEach(std::ssize(quantizations), static_cast<int>(threads),
                  [&](int64_t index, int /*thread*/) { QuantizeOnHost(quantizations[index]); });
  }

 private:
  // Taken on first use, so that the forward pass alone does not pay for it.
  absl::StatusOr<float*> BackwardMemory() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!backward_workspaces_) {
      backward_workspaces_ = hwy::AllocateAligned<float>(threads_ * kBackwardThreadFloats);
      if (!backward_workspaces_) {
        return absl::ResourceExhaustedError(
            absl::StrCat("the system refused the memory of ", threads_, " threads"));
      }
      std::fill_n(backward_workspaces_.get(), threads_ * kBackwardThreadFloats, 0.0f);
    }
    return backward_workspaces_.get();
  }

  void SumBiasGradient(const BackwardSegment& part, float* memory)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const ScoreView& bias = part.forward.scoring.bias;
    const std::span sums(part.bias_sums.all, part.bias_sums.elements);
    if (part.ClearsBiasSums()) std::ranges::fill(sums, 0.0f);
    const BiasAxis sequences = {part.sequences, 1, bias.batch_stride == 0};
    const BiasAxis kv_heads = {{0, part.forward.kv_heads}, 1, bias.head_stride == 0};
    const BiasAxis keys = {part.keys, kTileKeys, bias.key_stride == 0};
    const int64_t tasks = sequences.shares() * kv_heads.shares() * keys.shares();
    pool_.ForEach(tasks, UsefulThreads(Flops(part), threads_), [&](int64_t index, int thread) {
      const BiasTask task = {&part, sequences.TakeShare(index), kv_heads.TakeShare(index),
                             keys.TakeShare(index)};
      kernel_.sum_bias_gradient(task, tile_unit_, memory + thread * kBackwardThreadFloats);
    });
    if (part.RoundsBiasSums()) FromFloat(bias.dtype, sums, part.bias_sums.dbias);
  }

  int64_t WaveTasks() const { return threads_ * kWaveTasksPerThread; }

  void Attend(const Task& task, int thread) const {
    kernel_.attend(task, tile_unit_, workspaces_.get() + thread * kThreadFloats);
  }

  void RunWhole(const Schedule& schedule) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    pool_.ForEach(schedule.size(), schedule.useful_threads(),
                  [&](int64_t index, int thread) { Attend(schedule[index], thread); });
  }

  void RunSplit(const Schedule& schedule) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<Task> wave;
    for (int64_t next = 0; next < schedule.size(); wave.clear()) {
      float* partial = partials_.get();
      for (; next < schedule.size(); ++next) {
        Task task = schedule[next];
        if (task.split == 0 && std::ssize(wave) + task.splits > WaveTasks()) break;
        task.partial = partial;
        partial += ptrdiff_t{task.slots} * PartialFloatsPerSlot(*task.segment);
        wave.push_back(task);
      }
      // Whichever thread finishes a KV head's last split merges them all.
      std::vector<std::atomic<int>> finished(wave.size());
      pool_.ForEach(std::ssize(wave), schedule.useful_threads(), [&](int64_t index, int thread) {
        const Task& task = wave[index];
        Attend(task, thread);
        const int64_t first = index - task.split;
        if (++finished[first] == task.splits) kernel_.merge(wave[first]);
      });
    }
  }

  const Kernel kernel_ = BestKernel();
  const TileUnit* const tile_unit_;
  const int threads_;
  absl::Mutex mutex_;
  ThreadPool pool_ ABSL_GUARDED_BY(mutex_);
  // Their contents belong to the run that holds mutex_.
  const hwy::AlignedFreeUniquePtr<float[]> workspaces_;
  const hwy::AlignedFreeUniquePtr<float[]> partials_;
  hwy::AlignedFreeUniquePtr<float[]> backward_workspaces_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<CpuAttention>> CreateEngine(const CpuAttention::Options& options,
                                                           const TileUnit* tile_unit) {
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return absl::InvalidArgumentError(
        absl::StrCat("threads: got ", options.threads, ", expected 1 to ", kMaxThreads));
  }
  auto engine = std::make_unique<Engine>(options.threads, tile_unit);
  ATTND_RETURN_IF_ERROR(engine->Start());
  return engine;
}

}  // namespace cpu

absl::StatusOr<std::unique_ptr<CpuAttention>> CpuAttention::Create(const Options& options) {
  return cpu::CreateEngine(options, cpu::FindAmx());
}

}  // namespace attnd
