// A segment is the unit of work that every kernel takes. One launch runs a list of segments without
// padding, so requests of different lengths and options share it.
#pragma once

#include <cmath>
#include <cstdint>

#include "attnd/kernels/band.h"
#include "attnd/kernels/dropout.h"
#include "attnd/kernels/dtype.h"
#include "attnd/kernels/patterns.h"

namespace attnd {

// A [batch, token, head, dim] array whose last axis is contiguous. Strides count elements and are
// not negative.
template <typename Void>
struct TensorView {
  Void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  ATTND_HOST_DEVICE int64_t Offset(int64_t batch, int64_t token, int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};
using InputView = TensorView<const void>;
using OutputView = TensorView<void>;

inline constexpr int32_t kPageTokens = 64;

// Says where the keys of each sequence lie in a pool of pages. The first axis of k and v is then
// the page, not the sequence. A result's bits do not depend on which pages hold the keys, or on
// what the last one holds past the sequence's end. Where KernelPlan::name is the same, they are
// those of contiguous K and V.
struct PageTable {
  // Entry [sequence * batch_stride + key / kPageTokens] is a key's page, below `pool_pages`. A page
  // with no visible key may be -1, and reads as zeros. The table is null for contiguous K and V.
  const int32_t* pages = nullptr;
  int64_t batch_stride = 0;
  int32_t pool_pages = 0;
  // The same table in the host's memory, or null. A GPU reads it during Run() only, to find the
  // sequences that begin with the same pages. It then reads those pages once for all of them.
  const int32_t* host_pages = nullptr;

  ATTND_HOST_DEVICE const int32_t* RowOf(int32_t sequence) const {
    return pages != nullptr ? pages + sequence * batch_stride : nullptr;
  }

  // Returns where `view`, which is k or v, holds a key's row. Returns -1 if its page is absent.
  ATTND_HOST_DEVICE int64_t Offset(const InputView& view, int32_t sequence, int32_t key,
                                   int32_t head) const {
    if (pages == nullptr) return view.Offset(sequence, key, head);
    const int32_t page = RowOf(sequence)[key / kPageTokens];
    return page < 0 ? -1 : view.Offset(page, key % kPageTokens, head);
  }
};

// Says which inputs hold FP8 codes, and how Segment::scales is laid out. Such an element stands for
// the product of its code and its scale, rounded to the segment's dtype.
enum class Fp8Inputs : uint8_t {
  kNone,
  // k and v are FP8 and lie in pages. Each page has [k and v, kPageTokens, kv_heads] scales that a
  // Quantization wrote. Those of two pages lie as many bytes apart as their k does.
  kPages,
  kPagesOfK,       // The same where v is a part of k, and has k's scales.
  kAll,            // q, k and v are FP8, and the scales are [3, kv_heads].
  kAllBySequence,  // The same with [batch, 3, kv_heads].
};

// A [batch, head, row, key] array beside the scores. A broadcast axis has stride 0.
struct ScoreView {
  const void* data = nullptr;  // Null when there is none.
  DType dtype = DType::kFloat32;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t key_stride = 0;

  ATTND_HOST_DEVICE int64_t Offset(int64_t batch, int64_t head, int64_t row, int64_t key) const {
    return batch * batch_stride + head * head_stride + row * row_stride + key * key_stride;
  }
};

// Says how q.k becomes a score, and which scores count. The fields apply in their order.
struct Scoring {
  float scale = 1;
  float softcap = 0;                    // 0: no cap.
  const float* alibi_slopes = nullptr;  // [batch * alibi_batch_stride + head], or null.
  int64_t alibi_batch_stride = 0;
  int64_t shift = 0;  // q_offset - k_offset: row i is |i + shift - n| positions from key n.
  ScoreView bias;
  ScoreView mask;
  Band band;
  const float* sinks = nullptr;  // [head], or null.
  Dropout dropout;               // It acts on the weights, after the softmax.

  // Only the device that runs the segment may call these, since they read its memory.
  ATTND_HOST_DEVICE float Slope(int64_t batch, int32_t head) const {
    return alibi_slopes != nullptr ? alibi_slopes[batch * alibi_batch_stride + head] : 0;
  }
  ATTND_HOST_DEVICE float Sink(int32_t head) const {
    return sinks != nullptr ? sinks[head] : -INFINITY;
  }
};

// A Segment is `batch` sequences of equal lengths and options. Its pointers address the memory of
// the device that runs it, and are aligned to their element. Problem::Segments() makes valid ones.
struct Segment {
  Patterns patterns;  // It comes first, so that a kernel with no use for it can store the rest.
  DType dtype = DType::kFloat32;
  Fp8Inputs fp8 = Fp8Inputs::kNone;
  int32_t batch = 0;
  int32_t q_len = 0;
  int32_t kv_len = 0;
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 0;
  int32_t value_dim = 0;

  InputView q, k, v;
  PageTable page_table;
  const float* scales = nullptr;  // See Fp8Inputs.
  OutputView out;
  OutputView lse;  // float32, one element for each row and head.
  Scoring scoring;

  // The scratch has KernelPlan::scratch_bytes, and is aligned to kScratchAlignment. All parts of a
  // segment share it.
  void* scratch = nullptr;

  // The part to compute; nothing else of out and lse is written. `rows` starts at a multiple of
  // KernelPlan::tile_rows, and ends at one or at q_len. The bits of a row do not depend on how the
  // segment was cut. Of k and v, only the tiles that VisitedTiles() gives for `rows` matter: the
  // rest, and the other rows of q, may still be being written.
  Range sequences;
  Range rows;

  // These return the dtypes in which the inputs lie.
  DType q_dtype() const { return fp8 >= Fp8Inputs::kAll ? DType::kFloat8E4M3 : dtype; }
  DType kv_dtype() const { return fp8 != Fp8Inputs::kNone ? DType::kFloat8E4M3 : dtype; }

  // These return an input's scales as a [batch or page, token, kv_head] array. It has no data
  // unless the input is FP8.
  ATTND_HOST_DEVICE InputView q_scales() const {
    return fp8 >= Fp8Inputs::kAll ? ScalesOf(0) : InputView();
  }
  ATTND_HOST_DEVICE InputView k_scales() const { return ScalesOf(1); }
  ATTND_HOST_DEVICE InputView v_scales() const {
    return ScalesOf(fp8 == Fp8Inputs::kPagesOfK ? 1 : 2);
  }

 private:
  // `input` is 0 for q, 1 for k and 2 for v.
  ATTND_HOST_DEVICE InputView ScalesOf(int64_t input) const {
    if (fp8 == Fp8Inputs::kNone) return {};
    if (fp8 < Fp8Inputs::kAll) {
      return {scales + (input - 1) * kPageTokens * kv_heads,
              k.batch_stride / int64_t{sizeof(float)}, kv_heads, 1};
    }
    return {scales + input * kv_heads, fp8 == Fp8Inputs::kAllBySequence ? 3 * kv_heads : 0, 0, 1};
  }
};

inline constexpr int64_t kScratchAlignment = 256;

// Says how a device runs a segment. The name and the tiles follow from one sequence's lengths, head
// dims, GQA ratio, dtype and options, and from whether it has pages or FP8. They never depend on
// its pointers, part, neighbours or number of KV heads.
struct KernelPlan {
  const char* name = "";  // Static storage. Segments with equal names share a launch.
  int32_t tile_rows = 0;
  int32_t tile_keys = 0;
  int64_t scratch_bytes = 0;    // What the caller provides in Segment::scratch.
  int64_t workspace_bytes = 0;  // What the kernel uses of its own memory, at most.
};

// Counts the pairs of a row in `rows` and a key that the band shows it. With key indices, it counts
// those instead. No mask and no pattern is read, so some of these pairs may be hidden.
int64_t MostPairs(const Segment& segment, Range rows);

// Counts 2 * (head_dim + value_dim) FLOPs for each of the MostPairs() in the segment's part.
double Flops(const Segment& segment);

}  // namespace attnd
