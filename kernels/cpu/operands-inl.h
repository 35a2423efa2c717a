// Reads a task's rows of Q, K and V into float32 tiles.
#if defined(ATTND_CPU_OPERANDS_INL_H_) == \
    defined(HWY_TARGET_TOGGLE)  // Once for each Highway target.
#ifdef ATTND_CPU_OPERANDS_INL_H_
#undef ATTND_CPU_OPERANDS_INL_H_
#else
#define ATTND_CPU_OPERANDS_INL_H_
#endif

#include <cmath>

#include "attnd/kernels/problem.h"
#include "hwy/highway.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/prefetcher.h"
#include "kernels/cpu/task.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// Rows this far ahead are prefetched, which covers the latency of memory.
inline constexpr int kRowsAhead = 8;

// Operands copies a task's rows into tiles, and pads each with zeros to whole vectors. It copies
// even float32, since a tensor's rows often lie a power of two apart, and would evict each other
// from the cache.
class Operands {
 public:
  explicit Operands(const Task& task)
      : task_(task), segment_(*task.segment), q_scale_(ScaleOfQ(segment_.scoring.scale)) {}

  // ReadQueries() applies a part of the scale to q. This returns the rest, to apply to q.k.
  float score_scale() const { return q_scale_ == 0 ? 0 : segment_.scoring.scale / q_scale_; }

  // Reads the rows of K and of V at `keys`. Those up to `prefetch_end` are wanted next.
  void ReadKeys(Range keys, int prefetch_end, float* k, int k_stride, float* v,
                int v_stride) const {
    if (segment_.fp8 != Fp8Inputs::kNone)
      return WidenKeys(keys, prefetch_end, k, k_stride, v, v_stride);
    for (int key = keys.begin; key < keys.end;) {
      const int rows = Adjacent({key, keys.end});
      const int rows_left = Adjacent({key, prefetch_end});
      ReadRows(K(key), rows, rows_left, k + (key - keys.begin) * k_stride, k_stride);
      ReadRows(V(key), rows, rows_left, v + (key - keys.begin) * v_stride, v_stride);
      key += rows;
    }
  }

  // These return a key's row in the segment's dtype. A row of FP8 is widened into a buffer, which
  // the next call overwrites.
  RowCursor K(int key) const { return InDType(StoredK(key), segment_.k_scales(), key); }
  RowCursor V(int key) const { return InDType(StoredV(key), segment_.v_scales(), key); }

  HWY_INLINE void PrefetchKey(int key) const {
    StoredK(key).Prefetch();
    StoredV(key).Prefetch();
  }

  // A row of `size` zeros, which every later row repeats.
  RowCursor Zeros(int size) const { return {kZeros, 0, size * SizeOf(segment_.dtype)}; }

  // Returns a prefetcher that takes about `steps` steps to fetch K and V at `keys`. The keys must
  // lie in one tile.
  Prefetcher PrefetcherFor(Range keys, int steps) const {
    if (keys.empty()) return {};
    static_assert(kTileKeys == kPageTokens * 3 / 2, "a tile touches at most two pages");
    const auto run = [&](Range part) -> Prefetcher::Run {
      if (part.empty()) return {};
      return {{StoredK(part.begin), StoredV(part.begin)}, part.size()};
    };
    const int page_end = keys.begin + Adjacent(keys);
    return {run({keys.begin, page_end}), run({page_end, keys.end}), steps};
  }

  // Returns a prefetcher for the rows of q and `dout` just before the panel's, and for as many rows
  // as the panel has. It fetches all of a group's heads only if they lie together in memory.
  Prefetcher PrefetcherBelow(const Panel& panel, const InputView& dout, int steps) const {
    const int rows = Min(panel.row_range.begin, panel.row_range.size());
    const int group = GroupSize(segment_);
    const auto cursor = [&](const InputView& view, int size) {
      return At(view, panel.row_range.begin - rows, task_.kv_head * group,
                view.head_stride == size ? size * Min(group, kPanelSlots) : size);
    };
    return {{{cursor(segment_.q, segment_.head_dim), cursor(dout, segment_.value_dim)}, rows},
            {},
            steps};
  }

  // Reads a row of `size` elements for each lane, from a tensor that has one for each query.
  void ReadSlots(const InputView& view, int size, const Panel& panel, int lanes, float* to,
                 int stride) const {
    const auto row = [&](int lane) { return At(view, panel.rows[lane], panel.heads[lane], size); };
    for (int lane = 0; lane < lanes; ++lane, to += stride) {
      if (lane + kRowsAhead < lanes) row(lane + kRowsAhead).Prefetch();
      ReadRows(row(lane), 1, 1, to, stride);
    }
  }

  void ReadQueries(const Panel& panel, int lanes, float* to, int stride) const {
    const int size = segment_.head_dim;
    if (segment_.q_dtype() == segment_.dtype) {
      ReadSlots(segment_.q, size, panel, lanes, to, stride);
    } else {
      for (int lane = 0; lane < lanes; ++lane) {
        const int64_t offset =
            segment_.q.Offset(task_.sequence, panel.rows[lane], panel.heads[lane]);
        const RowCursor codes = {ElementAt(segment_.q.data, segment_.q_dtype(), offset), 0, size};
        ReadRows(InDType(codes, segment_.q_scales(), 0), 1, 1, to + lane * stride, stride);
      }
    }
    const Vector scale = Splat(q_scale_);
    for (int lane = 0; lane < lanes; ++lane, to += stride) {
      for (int c = 0; c < size; c += kLanes) Write(hn::Mul(Read(to + c), scale), to + c);
    }
  }

  HWY_INLINE void PrefetchOutput(const Panel& panel) const {
    for (int slot = 0; slot < panel.slots; ++slot) {
      At(segment_.out, panel.rows[slot], panel.heads[slot], segment_.value_dim).Prefetch();
    }
  }

 private:
  alignas(float) static constexpr std::byte kZeros[kMaxHeadDim * sizeof(float)] = {};

  // Returns the part of the scale that is applied to q. It is a power of two, so multiplying by it
  // is exact. It is at most 1, and the rest of the scale is 1 or more. So q.k cannot overflow where
  // the score does not.
  static float ScaleOfQ(float scale) {
    return std::abs(scale) >= 1 ? 1 : scale == 0 ? 0 : std::ldexp(1.0f, std::ilogb(scale));
  }

  // Returns how many of `keys`, from the first, are evenly spaced in memory.
  int Adjacent(Range keys) const {
    if (task_.gathered != nullptr) return 1;
    if (segment_.page_table.pages == nullptr) return keys.size();
    return Min(keys.size(), kPageTokens - keys.begin % kPageTokens);
  }

  int64_t OffsetIn(const InputView& view, int key) const {
    if (task_.gathered != nullptr) key = task_.gathered[key];
    return segment_.page_table.Offset(view, task_.sequence, key, task_.kv_head);
  }

  RowCursor StoredK(int key) const { return KeyRow(segment_.k, key, segment_.head_dim); }
  RowCursor StoredV(int key) const { return KeyRow(segment_.v, key, segment_.value_dim); }

  RowCursor KeyRow(const InputView& view, int key, int size) const {
    const DType dtype = segment_.kv_dtype();
    const int bytes = SizeOf(dtype);
    const int64_t offset = OffsetIn(view, key);
    if (offset < 0) return {kZeros, 0, size * bytes};
    return {ElementAt(view.data, dtype, offset), view.token_stride * bytes, size * bytes};
  }

  float ScaleAt(const InputView& scales, int key) const {
    const int64_t offset = OffsetIn(scales, key);
    return offset < 0 ? 0 : static_cast<const float*>(scales.data)[offset];
  }

  RowCursor InDType(const RowCursor& stored, const InputView& scales, int key) const {
    if (scales.data == nullptr) return stored;
    const int size = stored.row_bytes;
    float values[kMaxHeadDim];
    WidenRow(stored.row, ScaleAt(scales, key), size, values);
    WriteRow(values, 1, size, segment_.dtype, widened_, 0);
    return {reinterpret_cast<const std::byte*>(widened_), 0, size * SizeOf(segment_.dtype)};
  }

  // Does for FP8 what ReadKeys() does.
  void WidenKeys(Range keys, int prefetch_end, float* k, int k_stride, float* v,
                 int v_stride) const {
    const auto read = [&](const RowCursor& codes, const InputView& scales, int key, float* to)
                          HWY_ATTR {
                            if (Adjacent({key, prefetch_end}) > kRowsAhead)
                              codes.Prefetch(kRowsAhead);
                            // The products in pages are exact in the dtype, and need no rounding.
                            if (segment_.page_table.pages == nullptr)
                              return ReadRows(InDType(codes, scales, key), 1, 1, to, 0);
                            const int size = codes.row_bytes;
                            if (size % kLanes != 0) Write(Splat(0), to + size / kLanes * kLanes);
                            WidenRow(codes.row, ScaleAt(scales, key), size, to);
                          };
    for (int key = keys.begin; key < keys.end; ++key, k += k_stride, v += v_stride) {
      read(StoredK(key), segment_.k_scales(), key, k);
      read(StoredV(key), segment_.v_scales(), key, v);
    }
  }

  // Reads `rows` rows. It prefetches only among the `rows_left` rows that start at `from`.
  void ReadRows(RowCursor from, int rows, int rows_left, float* to, int stride) const {
    const DType dtype = segment_.dtype;
    const int size = from.row_bytes / SizeOf(dtype);
    for (int row = 0; row < rows; ++row, to += stride, from.Advance()) {
      if (row + kRowsAhead < rows_left) from.Prefetch(kRowsAhead);
      if (size % kLanes != 0) Write(Splat(0), to + size / kLanes * kLanes);
      ReadRow(dtype, from.row, 0, size, to);
    }
  }

  template <typename View>
  RowCursor At(const View& view, int token, int head, int size) const {
    const int bytes = SizeOf(segment_.dtype);
    return {ElementAt(view.data, segment_.dtype, view.Offset(task_.sequence, token, head)),
            view.token_stride * bytes, size * bytes};
  }

  const Task& task_;
  const Segment& segment_;
  const float q_scale_;
  mutable float widened_[kMaxHeadDim];  // Holds one row in the segment's dtype.
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
