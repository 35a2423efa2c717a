// A block of this kernel owns one tile of a bias's sums. It visits every tile of scores that the
// bias's tile is broadcast to, and computes the scores and dP once more. So no two blocks add to
// the same sum, and the main kernels know nothing of this gradient.
#include <algorithm>

#include "kernels/core/bias_shares.h"
#include "kernels/cuda/backward/bias.h"
#include "kernels/cuda/backward/weight.cuh"
#include "kernels/cuda/sm80/async_copy.cuh"
#include "kernels/cuda/sm80/math.cuh"
#include "kernels/cuda/tile/dropout.cuh"
#include "kernels/cuda/tile/scores.cuh"

namespace attnd::gpu::backward {
namespace {

constexpr int kWarps = kBlockRows / kFragmentRows;
constexpr int kThreads = kWarps * kWarpSize;

struct BiasWork {
  BiasAxis keys, rows, heads, sequences;
  float* sums;
};

template <typename T>
class BiasBlock {
 public:
  // This divides the tile of keys of each sweep, so no part ends inside a tile.
  static constexpr int kKeys = sizeof(T) == 2 ? 64 : 32;

  ATTND_DEVICE void Run(const Plan& plan, const BiasWork& work) {
    int64_t index = blockIdx.x;
    const Range keys = work.keys.TakeShare(index), rows = work.rows.TakeShare(index),
                heads = work.heads.TakeShare(index), sequences = work.sequences.TakeShare(index);
    CopyLayout(plan, item_, threadIdx.x, kThreads);
#pragma unroll 1
    for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      __syncthreads();
      if (threadIdx.x == 0) item_.sequence = sequence;  // The options need only this field.
      __syncthreads();
#pragma unroll 1
      for (int key = keys.begin; key < keys.end; key += kKeys) {
        const Range tile = {key, Min(key + kKeys, keys.end)};
        const Range visiting = VisitingRows(plan.segment.scoring.band, tile, plan.segment.q_len);
        const Range seen = {Max(rows.begin, visiting.begin), Min(rows.end, visiting.end)};
        if (seen.empty()) continue;
        Values share = {};
#pragma unroll 1
        for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll 1
          for (int row = seen.begin / kBlockRows * kBlockRows; row < seen.end; row += kBlockRows)
            AddTile(plan, head, row, key, share);
        }
        const ScoreView& bias = plan.segment.scoring.bias;
        AddToSums(work, share, bias, rows.size(), tile.size(),
                  work.sums + bias.Offset(sequence, heads.begin, rows.begin, key));
      }
    }
  }

 private:
  // The products take this many columns at a time, so one kernel serves every head dim.
  static constexpr int kColumns = 64;
  using Math = sm80::MathFor<T, sm80::Tiling<kColumns, kColumns, kWarps, 1, kKeys, 1>>;
  using Source = sm80::TileSource<T, kThreads, /*kPages=*/false>;
  using Values = Accumulator<kKeys>;

  ATTND_DEVICE static int WarpRow() { return threadIdx.x / kWarpSize * kFragmentRows; }

  // Adds the gradient of one tile of scores to `share`.
  ATTND_DEVICE void AddTile(const Plan& plan, int head, int row, int key, Values& share) {
    const Segment& s = plan.segment;
    const int sequence = item_.sequence, kv_head = head / (s.heads / s.kv_heads);
    const auto multiply = [&](const InputView& rows, const InputView& keys, int dim, float factor,
                              typename Math::Scores& product) {
#pragma unroll 1
      for (int column = 0; column < dim; column += kColumns) {
        Source::Rows(s, rows, dim - column, sequence, head).Shifted(column).StartCopy(rows_, row);
        Source::Keys(s, keys, dim - column, sequence, kv_head)
            .Shifted(column)
            .StartCopy(keys_, key);
        sm80::AwaitCopies();
        Math(rows_, WarpRow(), factor).AddScores(product, keys_);
        __syncthreads();
      }
    };
    typename Math::Scores scores = {}, dp = {};
    multiply(s.q, s.k, s.head_dim, plan.q_factor, scores);
    multiply(plan.dout, s.v, s.value_dim, 1, dp);

    const int first = row + WarpRow();
    const auto query = [&](int half) {
      return Query{Min(first + LaneRow(half), s.q_len - 1), head};
    };
    TileOptions<Axes::kRowsByKeys, kKeys>(item_, query(0), query(1), key)
        .Apply(Needs::Of(item_) | Needs::kBand, scores[0]);
    if (const Dropout& dropout = s.scoring.dropout; dropout.active()) {
      TileDropout<kKeys>::RowsByKeys(dropout, dropout.CodesOf(sequence, head), first, key)
          .Multiply(dp[0]);
    }
    const Scratch scratch = plan.scratch.OfSequence(sequence, s.heads);
    const auto term = [&](Term which) {
      const float* terms = scratch.Terms(head, which);
      return RowPair{{terms[query(0).row], terms[query(1).row]}};
    };
    const RowPair delta = term(Term::kDelta), base = term(Term::kBase),
                  factor = term(Term::kFactor);
    share.ForEach([&](float& sum, int half, int i) {
      if (first + LaneRow(half) >= s.q_len) return;
      sum += Weight(scores[0].at(half, i), base[half], factor[half]) *
             (dp[0].at(half, i) - delta[half]);
    });
  }

  // Sums the tile over the axes that the bias lacks, and adds it to `sums`. Each sum always falls
  // to the same thread.
  ATTND_DEVICE void AddToSums(const BiasWork& work, Values& share, const ScoreView& bias, int rows,
                              int keys, float* sums) {
    share.ForEach([&](float value, int half, int i) {
      tile_[WarpRow() + LaneRow(half)][LaneColumn() + Values::Column(i)] = value;
    });
    __syncthreads();
    const int own_rows = work.rows.broadcast ? 1 : rows,
              summed_rows = work.rows.broadcast ? kBlockRows : 1;
    const int own_keys = work.keys.broadcast ? 1 : keys,
              summed_keys = work.keys.broadcast ? keys : 1;
    const int key = threadIdx.x % kKeys;
#pragma unroll 1
    for (int row = threadIdx.x / kKeys; row < own_rows && key < own_keys; row += kThreads / kKeys) {
      float sum = 0;
#pragma unroll 1
      for (int r = row; r < row + summed_rows; ++r) {
        float of_row = 0;
#pragma unroll 1
        for (int k = key; k < key + summed_keys; ++k) of_row += tile_[r][k];
        sum += of_row;
      }
      atomicAdd(sums + bias.Offset(0, 0, row, key), sum);  // No thread has to wait for this form.
    }
    __syncthreads();
  }

  typename Math::QTile rows_;
  typename Math::KTile keys_;
  float tile_[kBlockRows][kKeys + 1];
  WorkItem item_;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    SumBiasGradient(const __grid_constant__ Plan plan, const __grid_constant__ BiasWork work) {
  extern __shared__ __align__(1024) char shared_memory[];
  reinterpret_cast<BiasBlock<T>*>(shared_memory)->Run(plan, work);
}

__global__ void RoundSums(BiasSums sums, DType dtype) {
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < sums.elements;
       i += int64_t{gridDim.x} * blockDim.x) {
    if (dtype == DType::kFloat32) {
      static_cast<float*>(sums.dbias)[i] = sums.all[i];
    } else if (dtype == DType::kFloat16) {
      static_cast<__half*>(sums.dbias)[i] = __float2half_rn(sums.all[i]);
    } else {
      static_cast<__nv_bfloat16*>(sums.dbias)[i] = __float2bfloat16_rn(sums.all[i]);
    }
  }
}

template <typename T>
cudaError_t LaunchSums(const BackwardSegment& part, Plan plan, cudaStream_t stream) {
  static_assert(sizeof(BiasBlock<T>) <= 48 * 1024, "more needs the kernel's consent");
  const ScoreView& bias = part.forward.scoring.bias;
  BiasWork work = {.keys = {part.keys, BiasBlock<T>::kKeys, bias.key_stride == 0},
                   .rows = {{0, part.forward.q_len}, kBlockRows, bias.row_stride == 0},
                   .heads = {{0, part.forward.heads}, 1, bias.head_stride == 0},
                   .sequences = {part.sequences, 1, bias.batch_stride == 0},
                   .sums = part.bias_sums.own};
  const int64_t blocks =
      work.keys.shares() * work.rows.shares() * work.heads.shares() * work.sequences.shares();
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&plan, &work};
  return cudaLaunchKernel(SumBiasGradient<T>, dim3(blocks), dim3(kThreads), arguments,
                          sizeof(BiasBlock<T>), stream);
}

}  // namespace

cudaError_t LaunchBiasGradient(const BackwardSegment& part, const Plan& plan, cudaStream_t stream) {
  BiasSums sums = part.bias_sums;
  if (part.ClearsBiasSums()) {
    const cudaError_t error = cudaMemsetAsync(sums.all, 0, sums.elements * sizeof(float), stream);
    if (error != cudaSuccess) return error;
  }
  const auto launch = part.forward.dtype == DType::kFloat32   ? LaunchSums<float>
                      : part.forward.dtype == DType::kFloat16 ? LaunchSums<__half>
                                                              : LaunchSums<__nv_bfloat16>;
  const cudaError_t error = launch(part, plan, stream);
  if (error != cudaSuccess || !part.RoundsBiasSums()) return error;
  constexpr int64_t kRoundThreads = 256, kMostBlocks = 4096;
  DType dtype = part.forward.scoring.bias.dtype;
  void* arguments[] = {&sums, &dtype};
  return cudaLaunchKernel(RoundSums,
                          dim3(std::min(CeilDiv(sums.elements, kRoundThreads), kMostBlocks)),
                          dim3(kRoundThreads), arguments, 0, stream);
}

}  // namespace attnd::gpu::backward
