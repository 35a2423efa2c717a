#include "kernels/cuda/launch_config.h"
#include "kernels/cuda/merge.h"
#include "kernels/cuda/plan/schedule.h"
#include "kernels/cuda/tile/partial.cuh"

namespace attnd::gpu {
namespace {

// A Chunk holds four columns of one row's partial result.
struct Chunk {
  Denominator denominator;
  float4 numerator;

  ATTND_DEVICE void FoldIn(const Chunk& right) {
    const Fold fold(denominator, right.denominator);
    *this = {fold.denominator(), fold.Mix(numerator, right.numerator)};
  }
};

// RowRuns reads the runs of one row. A fork shares the first of them with other forks.
class RowRuns {
 public:
  ATTND_DEVICE RowRuns(const SegmentPlan& plan, int row_floats, int row, int chunk)
      : row_(plan.partials + row * row_floats),
        chunk_(chunk),
        shared_count_(plan.shared.runs.count),
        shared_offset_(shared_count_ > 0 ? plan.shared.partials - plan.partials : 0),
        shared_stride_(plan.shared.run_rows * row_floats),
        own_stride_(plan.PartRows() * row_floats) {}

  ATTND_DEVICE Chunk Load(int run) const {
    const float* const row = row_ + (run < shared_count_ ? shared_offset_ + run * shared_stride_
                                                         : (run - shared_count_) * own_stride_);
    const float2 header = __ldcg(reinterpret_cast<const float2*>(row));
    return {{header.x, header.y},
            __ldcg(reinterpret_cast<const float4*>(row + kPartialHeaderFloats) + chunk_)};
  }

 private:
  const float* const row_;
  const int chunk_, shared_count_;
  // The workspace is far smaller than 2^31 floats.
  const int shared_offset_, shared_stride_, own_stride_;
};

// Folds a thread's own nodes, from `first` on.
ATTND_DEVICE Chunk FoldOwnNodes(const RowRuns& runs, uint64_t all_nodes, int first) {
  constexpr int kCount = MergePlan::kThreadNodes;
  const auto present = static_cast<uint32_t>(all_nodes >> first);
  int run = CountOnes(all_nodes & ((uint64_t{1} << first) - 1));
  Chunk nodes[kCount];
  nodes[0] = {};
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    if (present >> n & 1) nodes[n] = runs.Load(run++);
  }
#pragma unroll
  for (int width = 1; width < kCount; width *= 2) {
#pragma unroll
    for (int n = 0; n < kCount; n += 2 * width) {
      if (present >> (n + width) & 1) nodes[n].FoldIn(nodes[n + width]);
    }
  }
  return nodes[0];
}

// Folds the results of the threads that share four columns into the first one's. They lie `lanes`
// lanes apart in one warp.
ATTND_DEVICE void FoldSharers(Chunk& chunk, uint64_t all_nodes, int first, int lanes) {
#pragma unroll 1
  for (int width = MergePlan::kThreadNodes; lanes < kWarpSize; lanes *= 2, width *= 2) {
    const auto next = [&](float own) { return __shfl_down_sync(kAllLanes, own, lanes); };
    const auto& [denominator, sums] = chunk;
    const Chunk right = {{next(denominator.reference), next(denominator.sum)},
                         {next(sums.x), next(sums.y), next(sums.z), next(sums.w)}};
    if (all_nodes >> first >> width & 1) chunk.FoldIn(right);
  }
}

// Writes the columns that a chunk holds; see tile/partial.cuh and StoreOutput().
ATTND_DEVICE void StoreChunk(const Segment& segment, int64_t offset, int chunk, float4 values) {
  const int value_dim = segment.value_dim;
  if (segment.dtype == DType::kFloat32) {
    if (4 * chunk < value_dim)
      reinterpret_cast<float4*>(static_cast<float*>(segment.out.data) + offset)[chunk] = values;
    return;
  }
  const auto store = [&](int column, float low, float high) {
    if (column >= value_dim) return;
    *reinterpret_cast<uint32_t*>(static_cast<uint16_t*>(segment.out.data) + offset + column) =
        segment.dtype == DType::kFloat16 ? Pack<__half>(low, high) : Pack<__nv_bfloat16>(low, high);
  };
  const int column = chunk / 4 * 16 + chunk % 4 * 2;
  store(column, values.x, values.y);
  store(column + 8, values.z, values.w);
}

__global__ void __launch_bounds__(MergePlan::kThreads, 6)
    MergeRuns(const __grid_constant__ LaunchPlan launch, int row_floats) {
  const SegmentPlan& plan =
      FindSegmentBy(launch, blockIdx.x, [](const SegmentPlan& each) { return each.merge.blocks; });
  const Segment& segment = plan.segment;
  const MergePlan merge = plan.merge;
  const uint32_t warp =
      ((blockIdx.x - merge.blocks.begin) * MergePlan::kThreads + threadIdx.x) / kWarpSize;
  const int lanes = kWarpSize >> merge.sharers_log2;
  const int first_node = (Lane() << merge.sharers_log2) / kWarpSize * MergePlan::kThreadNodes;
  const uint32_t chunks = MergePlan::Chunks(segment.value_dim);
  const int own = warp * lanes + (Lane() & (lanes - 1)), count = plan.PartRows() * chunks;
  // A thread past the end repeats the last chunk, since the whole warp has to shuffle.
  const uint32_t index = Min(own, count - 1), part_row = index / chunks, chunk = index % chunks;
  const uint32_t token = part_row / segment.heads, head = part_row % segment.heads;
  const int sequence = segment.sequences.begin + token / segment.rows.size();
  const int row = segment.rows.begin + token % segment.rows.size();
  const int64_t out_offset = segment.out.Offset(sequence, row, head);
  float* const lse =
      static_cast<float*>(segment.lse.data) + segment.lse.Offset(sequence, row, head);
  const float sink = segment.scoring.Sink(head);
  Chunk folded = FoldOwnNodes(RowRuns(plan, row_floats, part_row, chunk), merge.nodes, first_node);
  FoldSharers(folded, merge.nodes, first_node, lanes);
  if (first_node > 0 || own >= count) return;
  const auto [denominator, sums] = folded;
  const Normalization result = Normalize(denominator, sink);
  const float factor = result.factor;
  StoreChunk(segment, out_offset, chunk,
             {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor});
  if (chunk == 0) *lse = result.lse;
}

}  // namespace

cudaError_t LaunchMerge(const Kernel& kernel, const LaunchPlan& launch, int blocks,
                        cudaStream_t stream) {
  // On Hopper its blocks may start before the attention kernel has ended, and then wait for that.
  const LaunchConfig config(blocks, MergePlan::kThreads, 0, stream, kernel.family == Family::kSm90);
  return cudaLaunchKernelEx(config.get(), MergeRuns, launch,
                            kPartialHeaderFloats + kernel.value_dim);
}

}  // namespace attnd::gpu
