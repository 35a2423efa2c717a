// This file describes the compiled attention kernels as the host sees them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "attnd/kernels/dtype.h"

namespace attnd::gpu {

// A Variant says how much of Scoring a kernel computes. Few variants keep the common case fast and
// the build short.
enum class Variant : uint8_t {
  kPlain,    // It computes the scale, the band and the sinks.
  kMasked,   // It adds only a mask, key ranges and a block mask. Hopper's forward pass has it.
  kDropout,  // It adds only dropout. The fused backward kernels have this variant.
  kGeneral,  // It adds every option, and dropout. In the sm_80 family, it also reads pages.
  kIndexed,  // It has every option too, but attends only to the keys that key indices list.
};

enum class Family : uint8_t {
  kSm80,  // These kernels multiply by mma.sync, or by plain FMA.
  kSm90,  // These kernels multiply by wgmma.
};

// The backward pass is three launches; see backward/plan.h.
enum class Stage : uint8_t { kForward, kPrepare, kBackward, kFinish };

// The portable limit is the shared memory that sm_86 and sm_89 give a block.
inline constexpr int kMaxPortableSharedBytes = 99 * 1024;
inline constexpr int kMaxHopperSharedBytes = 227 * 1024;

// Past this head dim, only the wide kernels serve.
inline constexpr int kMaxTunedHeadDim = 256;
inline constexpr int kConsumerSlots = 64;  // A Hopper kernel's warpgroup has this many slots.

struct Kernel {
  const void* function;  // __global__ void(LaunchPlan), or void(backward::Launch)
  Stage stage = Stage::kForward;
  Family family;
  DType dtype;
  Variant variant;
  int head_dim;  // Smaller dims are padded with zeros inside the kernel.
  int value_dim;
  int tile_rows;
  int tile_keys;
  int threads;
  int shared_bytes;
  int resident_blocks = 1;  // This many blocks fit one multiprocessor.
  bool fp8 = false;         // The kernel reads K and V from pages of FP8, and nothing else.
  bool fp8_scores = false;  // The kernel takes only FP8 requests, and computes q k^T in FP8.
  std::string name = DefaultName();  // An example is "sm90_bfloat16_d128".

  std::string DefaultName() const;

  // Returns whether this is a Hopper forward kernel with one consumer; see sm90/lone_consumer.cuh.
  bool small() const {
    return family == Family::kSm90 && stage == Stage::kForward && tile_rows == kConsumerSlots &&
           !wide();
  }

  // Returns whether the kernel serves the head dims that no other does. It takes the columns of v
  // and out value_dim at a time, and computes the scores again for each such slice.
  bool wide() const { return head_dim > kMaxTunedHeadDim; }
  bool wide_on_hopper() const { return wide() && family == Family::kSm90; }  // See sm90/wide/.

  // Returns whether this is a fused backward kernel, and not a sweep; see backward/plan.h.
  bool fused() const { return stage == Stage::kBackward && variant != Variant::kGeneral; }

  // Returns whether the blocks stay on their multiprocessors, claim item after item, and load them
  // by TMA.
  bool persistent() const {
    return family == Family::kSm90 && (stage == Stage::kForward || variant != Variant::kGeneral);
  }
};

// Each of these returns the kernels of one family, preferred ones first. Each list is compiled in a
// file of its own, so that they build in parallel.
std::vector<Kernel> Sm90BFloat16Kernels();
std::vector<Kernel> Sm90Float16Kernels();
std::vector<Kernel> Sm90BFloat16Fp8Kernels();
std::vector<Kernel> Sm90Float16Fp8Kernels();
std::vector<Kernel> Sm90BFloat16WideKernels();
std::vector<Kernel> Sm90Float16WideKernels();
std::vector<Kernel> Sm80BFloat16Kernels();
std::vector<Kernel> Sm80Float16Kernels();
std::vector<Kernel> Sm80Float32Kernels();
std::vector<Kernel> IndexedBFloat16Kernels();
std::vector<Kernel> IndexedFloat16Kernels();
std::vector<Kernel> IndexedFloat32Kernels();
std::vector<Kernel> Sm90BFloat16BackwardKernels();
std::vector<Kernel> Sm90Float16BackwardKernels();
std::vector<Kernel> Sm80BFloat16BackwardKernels();
std::vector<Kernel> Sm80Float16BackwardKernels();
std::vector<Kernel> Sm80Float32BackwardKernels();
std::vector<Kernel> PrepareAndFinishKernels();

}  // namespace attnd::gpu
