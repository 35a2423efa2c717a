// A BackwardTask is the piece of a backward segment that one thread computes. A BackwardWorkspace
// lays out the memory that the thread needs for it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "attnd/kernels/backward_segment.h"
#include "kernels/cpu/task.h"

namespace attnd::cpu {

// A Progress says how far a task has come, on its way from the last slot to the first. The task
// with the next keys stays behind it. So dq is summed in the order of the keys, whichever threads
// run the tasks.
class Progress {
 public:
  // Says that this task, and all tasks with earlier keys, have finished the slots from `slot` on.
  void Reach(int64_t slot) {
    const absl::MutexLock lock(&mutex_);
    slot_ = slot;
    moved_.Signal();
  }

  void Await(int64_t slot) {
    const absl::MutexLock lock(&mutex_);
    while (slot_ > slot) moved_.Wait(&mutex_);
  }

  // Waits until the KV head's scratch is filled, which comes before any slot is reached.
  void AwaitScratch() { Await(std::numeric_limits<int64_t>::max() - 1); }

 private:
  absl::Mutex mutex_;
  absl::CondVar moved_;
  int64_t slot_ ABSL_GUARDED_BY(mutex_) = std::numeric_limits<int64_t>::max();
};

struct BackwardTask {
  const BackwardSegment* segment = nullptr;
  int32_t sequence = 0;
  int32_t kv_head = 0;
  Range keys;
  // These two are set only if several tasks share a KV head. Each of those tasks has at most
  // BackwardWorkspace::max_keys keys.
  Progress* leader = nullptr;  // This belongs to the task with the previous keys, if there is one.
  Progress* progress = nullptr;
};

// A BiasTask is all the work of a part that adds to some of the sums of a bias's gradient.
struct BiasTask {
  const BackwardSegment* segment = nullptr;
  Range sequences, kv_heads, keys;
};

// A HeadScratch is the share of the scratch that belongs to one KV head of one sequence. Each of
// its arrays but `hulls` is indexed by slot.
struct HeadScratch {
  static int64_t Floats(const Segment& segment) {
    return SlotCount(segment) * Workspace::Padded(segment.head_dim) + 3 * PaddedSlots(segment) +
           HullFloats(segment);
  }

  explicit HeadScratch(const BackwardTask& task) {
    const Segment& segment = task.segment->forward;
    const int64_t index = int64_t{task.sequence} * segment.kv_heads + task.kv_head;
    base = static_cast<float*>(task.segment->scratch) + index * Floats(segment);
    factor = base + PaddedSlots(segment);
    delta = factor + PaddedSlots(segment);
    hulls = reinterpret_cast<Range*>(delta + PaddedSlots(segment));
    dq = delta + PaddedSlots(segment) + HullFloats(segment);
  }

  float* base;  // P = factor * exp(s - base). Mostly they are lse and 1.
  float* factor;
  float* delta;
  Range* hulls;  // This has the RangesHull() of each kTileRows slots.
  float* dq;     // Not yet scaled. Rows are padded to cache lines.

 private:
  static int64_t HullFloats(const Segment& segment) {
    const int64_t hulls = CeilDiv<int64_t>(SlotCount(segment), kTileRows);
    return CeilDiv<int64_t>(2 * hulls, kCacheLineFloats) * kCacheLineFloats;
  }
  static int64_t PaddedSlots(const Segment& segment) {
    return CeilDiv<int64_t>(SlotCount(segment), kCacheLineFloats) * kCacheLineFloats;
  }
};

// A BackwardWorkspace says where a thread keeps its float32 tiles. Each place is an offset into the
// thread's memory, and starts on a cache line.
struct BackwardWorkspace {
  // A block of K, V, dk and dv takes about this much, so that it stays in L2. But a block always
  // holds at least one tile.
  static constexpr int kBlockFloats = 192 * 1024;
  static constexpr int kTileFloats = kTileKeys * kTileRows;

  constexpr BackwardWorkspace(int head_dim, int value_dim)
      : k_stride(Workspace(head_dim, value_dim).k_stride),
        v_stride(Workspace(head_dim, value_dim).v_stride) {}

  int k_stride;  // Also of q and dk.
  int v_stride;  // Also of dout and dv.
  int max_keys = std::max(1, kBlockFloats / (2 * kTileKeys * (k_stride + v_stride))) * kTileKeys;

  int scores = 0;
  int dscores = scores + kTileFloats;
  int slopes = dscores + kTileFloats;
  int addend_rows = slopes + kTileFloats;
  int addend = addend_rows + kTileFloats;
  int q = addend + kTileFloats;  // A panel as [slot][column] ...
  int dout = q + kTileRows * k_stride;
  int q_columns = dout + kTileRows * v_stride;  // ... and as the scores want it.
  int dout_columns = q_columns + kTileRows * k_stride;
  int k_pairs = dout_columns + kTileRows * v_stride;  // K again, for the tile unit.
  int k = k_pairs + max_keys * Workspace::PairStride(k_stride);
  int v = k + max_keys * k_stride;
  int dk = v + max_keys * v_stride;
  int dv = dk + max_keys * k_stride;
  int floats = dv + max_keys * v_stride;
};

}  // namespace attnd::cpu
