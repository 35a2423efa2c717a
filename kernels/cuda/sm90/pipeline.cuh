// Tiles travel from the loading warps to the computing ones by the tools in this file: barriers,
// TMA, and a ring of stages.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "kernels/cuda/tile/fragment.cuh"
#include "kernels/cuda/tile/shared_tile.cuh"

namespace attnd::gpu::sm90 {

namespace ptx = cuda::ptx;

// Returns true in one lane of the warp. Unlike `Lane() == 0`, this tells ptxas that the lane runs
// alone. It can then use uniform registers, which TMA's operands must be.
ATTND_DEVICE bool ElectLane() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

// A CachePolicy says whether the bytes of a load are the first to leave the L2 cache again.
struct CachePolicy {
  ATTND_DEVICE explicit CachePolicy(bool evict_first) {
    uint64_t first, usual;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    // evict_normal is not the same as no hint: it slows a long read by a tenth.
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(usual));
    bits = evict_first ? first : usual;
  }

  uint64_t bits;
};

// A Barrier is an mbarrier. It completes a phase each time that all its arrivals and expected bytes
// are in.
class Barrier {
 public:
  ATTND_DEVICE void Init(uint32_t arrivals) { ptx::mbarrier_init(&state_, arrivals); }
  ATTND_DEVICE void Arrive() { ptx::mbarrier_arrive(&state_); }
  ATTND_DEVICE void Arrive(uint32_t count) { ptx::mbarrier_arrive(&state_, count); }

  // Waits for phase 0, 1, 2, ..., which must be the current one or the one before. Phase -1 counts
  // as complete from the start.
  ATTND_DEVICE void Await(uint32_t phase) {
    // As a loop in C++, this makes the compiler take the whole main loop for divergent.
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra.uni retry; }" ::"r"(SharedAddress(&state_)),
        "r"(phase % 2)
        : "memory");
  }

  // Returns whether Await() would return at once.
  ATTND_DEVICE bool IsComplete(uint32_t phase) {
    return ptx::mbarrier_test_wait_parity(&state_, phase % 2);
  }

  // Arrives, and makes the phase also wait for copies that fill each Tile.
  template <typename... Tile>
  ATTND_DEVICE void ArriveExpecting() {
    ArriveExpectingBytes((sizeof(Tile) + ...));
  }
  ATTND_DEVICE void ArriveExpectingBytes(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_,
                                   bytes);
  }

  // Arrives once this thread's cp.async copies so far are complete.
  ATTND_DEVICE void ArriveAfterCopies() {
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(SharedAddress(&state_))
        : "memory");
  }

  // Starts to fill `to` from contiguous memory. Both are aligned to 16 bytes.
  template <int kCount>
  ATTND_DEVICE void Load(float (&to)[kCount], const float* from) {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, sizeof(to), &state_);
  }
  ATTND_DEVICE void Load(float* to, const float* from, uint32_t bytes, CachePolicy policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(to)),
        "l"(from), "r"(bytes), "r"(SharedAddress(&state_)), "l"(policy.bits)
        : "memory");
  }

  // Starts to copy as many tokens as the map's box holds into the tile, from its row `row` on. What
  // lies outside the tensor, a neighbouring sequence included, arrives as zeros.
  template <typename Tile>
  ATTND_DEVICE void Load(Tile& tile, int row, const CUtensorMap& map, int token, int head,
                         int sequence, CachePolicy policy = CachePolicy(false)) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      LoadBox(&tile.chunks[slab][row * 8], map, slab * Tile::kSlabColumns, token, head, sequence,
              policy);
    }
  }

  // Starts to copy one box of the map, as Load() does for each slab.
  ATTND_DEVICE void LoadBox(uint4* to, const CUtensorMap& map, int column, int token, int head,
                            int sequence, CachePolicy policy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(SharedAddress(to)),
        "l"(&map), "r"(column), "r"(token), "r"(head), "r"(sequence), "r"(SharedAddress(&state_)),
        "l"(policy.bits)
        : "memory");
  }

  // Calls ArriveExpecting() and then Load(), for a map whose box is the whole tile.
  template <typename Tile>
  ATTND_DEVICE void ArriveAndLoad(Tile& tile, const CUtensorMap& map, int token, int head,
                                  int sequence) {
    ArriveExpecting<Tile>();
    Load(tile, 0, map, token, head, sequence);
  }

 private:
  uint64_t state_;
};

// Starts to bring a tile into the L2 cache.
template <typename Tile>
ATTND_DEVICE void Prefetch(const CUtensorMap& map, int token, int head, int sequence) {
#pragma unroll
  for (int slab = 0; slab < Tile::kSlabs; ++slab) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(slab * Tile::kSlabColumns), "r"(token), "r"(head), "r"(sequence));
  }
}

ATTND_DEVICE void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Makes TMA read a tensor map anew, since it caches them by address. A map in device memory needs
// this before its first use, as an earlier launch may have had another map there.
ATTND_DEVICE void AcquireTensorMap(const CUtensorMap& map) {
  ptx::fence_proxy_tensormap_generic(ptx::sem_acquire, ptx::scope_sys, &map, ptx::n32_t<128>{});
}

// A Ring holds the barriers of kStages buffers, which one warp fills and several warps read. Both
// sides number the uses 0, 1, 2, ...; use n takes buffer n % kStages.
template <int kStages>
class Ring {
 public:
  ATTND_DEVICE void Init(int readers, int writers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].Init(writers);
      empty_[stage].Init(readers);
    }
  }

  // Waits until the buffer is free, and returns the barrier that its load must complete.
  ATTND_DEVICE Barrier& AwaitEmpty(uint32_t use) {
    empty_[use % kStages].Await(use / kStages - 1);
    return full_[use % kStages];
  }

  ATTND_DEVICE void Fill(uint32_t use) { full_[use % kStages].Arrive(); }
  ATTND_DEVICE void AwaitFull(uint32_t use) { full_[use % kStages].Await(use / kStages); }

  // Each reading thread calls this when it is done with a buffer. One arrival for a whole warp is
  // no faster, and hides the others' reads from compute-sanitizer's racecheck.
  ATTND_DEVICE void Release(uint32_t use) { empty_[use % kStages].Arrive(); }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

// An ItemQueue hands the items of a persistent block from the thread that claims them to all
// others. The items are numbered 0, 1, 2, ... No barrier says that a slot is free, so kSlots must
// exceed the number of items by which any reader lags.
template <typename Item, int kSlots>
class ItemQueue {
 public:
  ATTND_DEVICE void Init() {
    for (Barrier& barrier : ready_) barrier.Init(1);
    demand_.Init(1);
  }

  ATTND_DEVICE Item& operator[](uint32_t n) { return items_[n % kSlots]; }
  ATTND_DEVICE void Publish(uint32_t n) { ready_[n % kSlots].Arrive(); }
  ATTND_DEVICE const Item& Await(uint32_t n) {
    ready_[n % kSlots].Await(n / kSlots);
    return (*this)[n];
  }

  // Asks for the next item. Call it once for each item, when its loads are nearly all issued.
  // Claiming the next no sooner keeps the blocks balanced.
  ATTND_DEVICE void Demand() { demand_.Arrive(); }
  ATTND_DEVICE void AwaitDemand(uint32_t n) { demand_.Await(n); }

 private:
  Item items_[kSlots];
  Barrier ready_[kSlots];
  Barrier demand_;
};

// Turns makes the consumers start their products in turn. Left alone they can fall into step, and
// then the tensor cores stand idle while all compute a softmax. It uses the hardware barriers 1 to
// kConsumers.
template <int kConsumers>
class Turns {
 public:
  ATTND_DEVICE explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) Pass();
  }

  // Each barrier counts two warpgroups: the one that waits, and the one that passes to it.
  ATTND_DEVICE void Await() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer_) : "memory");
  }
  ATTND_DEVICE void Pass() const {
    const int next = consumer_ + 1 == kConsumers ? 0 : consumer_ + 1;
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

 private:
  const int consumer_;
};

// Waits for all threads of one consumer. The barrier's number lies past those of Turns.
ATTND_DEVICE void SyncWarpgroup(int consumer) {
  asm volatile("bar.sync %0, 128;" ::"r"(8 + consumer) : "memory");
}

}  // namespace attnd::gpu::sm90
