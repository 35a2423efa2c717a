// The last stage takes two kinds of sums, each in a fixed order: of the strands' dk and dv, and of
// the gradient of a head's sink.
#pragma once

#include <type_traits>

#include "kernels/cuda/backward/plan.h"
#include "kernels/cuda/backward/weight.cuh"

namespace attnd::gpu::backward {

template <typename T>
class Finish {
 public:
  static constexpr int kThreads = 128;

  ATTND_DEVICE void Run(const Launch& launch) {
    const Plan& plan = FindSegment(launch, blockIdx.x);
    const int index = blockIdx.x - plan.items.begin;
    if (index < plan.key_items) {
      SumStrands(plan, index);
    } else {
      SumSink(plan, index - plan.key_items);
    }
  }

 private:
  // A thread takes four columns of dk or dv at a time.
  ATTND_DEVICE static void SumStrands(const Plan& plan, int index) {
    const Segment& segment = plan.segment;
    const int flat_head = index / plan.key_tiles;
    const int sequence = segment.sequences.begin + flat_head / segment.kv_heads;
    const int kv_head = flat_head % segment.kv_heads;
    const int first_key = plan.keys.begin + index % plan.key_tiles * kFinishKeys;
    const int keys = Min(kFinishKeys, plan.keys.end - first_key);
    const int columns = segment.head_dim + segment.value_dim;
    const int64_t strand_floats = int64_t{segment.kv_len} * plan.strands.key_floats;
    for (int i = 4 * threadIdx.x; i < keys * columns; i += 4 * kThreads) {
      const int key = first_key + i / columns, column = i % columns;
      const float* const first = plan.strands.Partial(segment, sequence, kv_head, 0, key) + column;
      float4 sum = {};
#pragma unroll 8
      for (int strand = 0; strand < plan.strands.count; ++strand) {
        const float4 part = __ldcs(reinterpret_cast<const float4*>(first + strand * strand_floats));
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      const bool is_dk = column < segment.head_dim;
      const OutputView& view = is_dk ? plan.dk : plan.dv;
      T* const to = static_cast<T*>(view.data) + view.Offset(sequence, key, kv_head) +
                    (is_dk ? column : column - segment.head_dim);
      if constexpr (std::is_same_v<T, float>) {
        *reinterpret_cast<float4*>(to) = sum;
      } else {
        *reinterpret_cast<uint2*>(to) = {Pack<T>(sum.x, sum.y), Pack<T>(sum.z, sum.w)};
      }
    }
  }

  ATTND_DEVICE void SumSink(const Plan& plan, int index) {
    const Segment& segment = plan.segment;
    const int sequence = segment.sequences.begin + index / segment.heads;
    const int head = index % segment.heads;
    const Scratch scratch = plan.scratch.OfSequence(sequence, segment.heads);
    const float sink = segment.scoring.Sink(head);
    double sum = 0;
    for (int row = threadIdx.x; row < segment.q_len; row += kThreads) {
      const auto term = [&](Term which) { return scratch.Terms(head, which)[row]; };
      sum -= double{Weight(sink, term(Term::kBase), term(Term::kFactor))} * term(Term::kDelta);
    }
    thread_sums_[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int i = 1; i < kThreads; ++i) sum += thread_sums_[i];
    plan.dsinks[int64_t{sequence} * segment.heads + head] = static_cast<float>(sum);
  }

  double thread_sums_[kThreads];
};

}  // namespace attnd::gpu::backward
