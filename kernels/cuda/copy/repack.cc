#include "kernels/cuda/copy/repack.h"

#include <cstddef>

#include "kernels/cuda/kernel_choice.h"

namespace attnd::gpu {
namespace {

constexpr int kChunkBytes = 16;
constexpr int64_t kMaxStrideBytes = int64_t{1} << 40;  // This is TMA's limit.

int32_t PaddedDim(int32_t dim, DType dtype) {
  const int chunk = kChunkBytes / SizeOf(dtype);
  return CeilDiv(dim, chunk) * chunk;
}

// Returns the segment with the head dims that the kernels will see.
Segment WithPaddedDims(Segment segment) {
  segment.head_dim = PaddedDim(segment.head_dim, segment.dtype);
  segment.value_dim = PaddedDim(segment.value_dim, segment.dtype);
  return segment;
}

// Places finds room in the scratch memory for the tensors that can't stay where they are.
class Places {
 public:
  // A Shape gives the lengths of a tensor's axes after the batch.
  struct Shape {
    int32_t tokens, heads, dim;
    bool stays_fp8 = false;
  };

  // `scratch` may be null, if only the size is of interest.
  Places(const Segment& s, void* scratch)
      : q{s.q_len, s.heads, s.head_dim},
        k{s.kv_len, s.kv_heads, s.head_dim},
        v{s.kv_len, s.kv_heads, s.value_dim},
        out{s.q_len, s.heads, s.value_dim},
        segment_(s),
        scratch_(static_cast<std::byte*>(scratch)) {}

  template <typename Void>
  bool Addressable(const TensorView<Void>& view, int64_t batch, Shape shape) const {
    return Addressable(view, batch, shape, DTypeOf(shape));
  }

  template <typename Void>
  static bool Addressable(const TensorView<Void>& view, int64_t batch, Shape shape, DType dtype) {
    const int size = SizeOf(dtype);
    const auto fits = [&](int64_t stride, int64_t length) {
      return length == 1 || (stride * size % kChunkBytes == 0 && stride * size < kMaxStrideBytes);
    };
    return shape.tokens == 0 ||
           (reinterpret_cast<uintptr_t>(view.data) % kChunkBytes == 0 &&
            PaddedDim(shape.dim, dtype) == shape.dim && fits(view.batch_stride, batch) &&
            fits(view.token_stride, shape.tokens) && fits(view.head_stride, shape.heads));
  }

  // Points `view` to a place of its own, to which those of its tokens are first copied. With
  // `scales`, they are FP8, and are widened.
  template <typename Void>
  void Pack(TensorView<Void>& view, Shape shape, std::initializer_list<Range> token_ranges,
            const PageTable& pages = {}, const InputView& scales = {}) {
    const InputView from = AsInput(view);
    const DType dtype = DTypeOf(shape);
    const OutputView to = Take(shape);
    view = {to.data, to.batch_stride, to.token_stride, to.head_stride};
    for (const Range tokens : token_ranges) {
      if (tokens.empty()) continue;
      before.push_back({from, pages, to, dtype, segment_.sequences, tokens, shape.heads, shape.dim,
                        PaddedDim(shape.dim, dtype), scales, shape.heads / segment_.kv_heads});
    }
  }

  template <typename Void>
  void PackIfNeeded(TensorView<Void>& view, Shape shape, std::initializer_list<Range> tokens) {
    if (!Addressable(view, segment_.batch, shape)) Pack(view, shape, tokens);
  }

  // Points an output to a place of its own if it needs one. Its tokens are copied back afterwards.
  void UnpackIfNeeded(OutputView& view, Shape shape, Range tokens) {
    if (!Addressable(view, segment_.batch, shape)) view = Unpack(view, shape, tokens, false);
  }

  // Returns a place whose tokens are afterwards copied to `to`, or added to it.
  OutputView Unpack(const OutputView& to, Shape shape, Range tokens, bool adds) {
    const OutputView place = Take(shape);
    if (tokens.empty()) return place;
    after.push_back({.from = AsInput(place),
                     .to = to,
                     .dtype = segment_.dtype,
                     .sequences = segment_.sequences,
                     .tokens = tokens,
                     .heads = shape.heads,
                     .dim = shape.dim,
                     .padded_dim = shape.dim,
                     .adds = adds});
    return place;
  }

  void AddCopiesTo(std::vector<RowCopy>& all_before, std::vector<RowCopy>& all_after) const {
    all_before.insert(all_before.end(), before.begin(), before.end());
    all_after.insert(all_after.end(), after.begin(), after.end());
  }

  const Shape q, k, v, out;
  int64_t bytes = 0;
  std::vector<RowCopy> before, after;

 private:
  template <typename Void>
  static InputView AsInput(const TensorView<Void>& view) {
    return {view.data, view.batch_stride, view.token_stride, view.head_stride};
  }

  DType DTypeOf(Shape shape) const { return shape.stays_fp8 ? DType::kFloat8E4M3 : segment_.dtype; }

  OutputView Take(Shape shape) {
    const int64_t padded = PaddedDim(shape.dim, DTypeOf(shape));
    const OutputView place = {scratch_ != nullptr ? scratch_ + bytes : nullptr,
                              int64_t{shape.tokens} * shape.heads * padded, shape.heads * padded,
                              padded};
    bytes += segment_.batch * place.batch_stride * SizeOf(DTypeOf(shape));
    return place;
  }

  const Segment& segment_;
  std::byte* const scratch_;
};

// Leaves q and k in FP8, and widens only v.
void PlaceForFp8Scores(const Segment& segment, std::initializer_list<Range> keys, Places& places,
                       Segment& packed) {
  const auto keep = [&](InputView& view, Places::Shape shape, std::initializer_list<Range> tokens) {
    shape.stays_fp8 = true;
    places.PackIfNeeded(view, shape, tokens);
    view = AsPairs(view);
  };
  keep(packed.q, places.q, {segment.rows});
  keep(packed.k, places.k, keys);
  packed.head_dim = PaddedDim(segment.head_dim, DType::kFloat8E4M3) / 2;
  places.Pack(packed.v, places.v, keys, {}, segment.v_scales());
}

Segment Place(const Segment& segment, const Kernel& kernel, Places& places) {
  const int tile_keys = kernel.tile_keys;
  Segment packed = WithPaddedDims(segment);
  const KeyTiles tiles =
      VisitedTiles(segment.scoring.band, segment.rows, segment.kv_len, tile_keys);
  const auto keys = [&](int32_t begin, int32_t end) {
    return Range{begin * tile_keys, Min(end * tile_keys, segment.kv_len)};
  };
  const std::initializer_list<Range> visited = {keys(0, tiles.sink_tiles),
                                                keys(tiles.window.begin, tiles.window.end)};
  places.UnpackIfNeeded(packed.out, places.out, segment.rows);
  if (kernel.fp8_scores) {
    PlaceForFp8Scores(segment, visited, places, packed);
    return packed;
  }
  if (segment.q_dtype() != segment.dtype) {
    places.Pack(packed.q, places.q, {segment.rows}, {}, segment.q_scales());
  } else {
    places.PackIfNeeded(packed.q, places.q, {segment.rows});
  }
  const bool widens = segment.fp8 != Fp8Inputs::kNone && !ReadsFp8InPlace(segment);
  if (!widens && (segment.page_table.pages == nullptr || segment.kv_len == 0)) {
    places.PackIfNeeded(packed.k, places.k, visited);
    places.PackIfNeeded(packed.v, places.v, visited);
  } else if (widens || !HasAlignedPages(segment)) {
    // K and V share the table, so neither leaves its pages without the other.
    places.Pack(packed.k, places.k, visited, segment.page_table, segment.k_scales());
    if (segment.fp8 == Fp8Inputs::kPagesOfK) {
      packed.v = packed.k;
    } else {
      places.Pack(packed.v, places.v, visited, segment.page_table, segment.v_scales());
    }
    packed.page_table = {};
    packed.fp8 = Fp8Inputs::kNone;
  }
  return packed;
}

BackwardSegment Place(BackwardSegment segment, Places& places) {
  Segment& forward = segment.forward;
  const bool first = segment.keys.begin == 0, last = segment.keys.end == forward.kv_len;
  const Range rows = {0, first ? forward.q_len : 0}, keys = {0, first ? forward.kv_len : 0};
  places.PackIfNeeded(forward.q, places.q, {rows});
  places.PackIfNeeded(forward.k, places.k, {keys});
  places.PackIfNeeded(forward.v, places.v, {keys});
  places.PackIfNeeded(forward.out, places.out, {rows});
  places.PackIfNeeded(segment.dout, places.out, {rows});
  places.UnpackIfNeeded(segment.dq, places.q, {0, last ? forward.q_len : 0});
  if (segment.value_in_key) {
    segment.dv = places.Unpack(segment.dk, places.v, segment.keys, /*adds=*/true);
  } else {
    places.UnpackIfNeeded(segment.dv, places.v, segment.keys);
  }
  places.UnpackIfNeeded(segment.dk, places.k, segment.keys);
  forward = WithPaddedDims(forward);
  return segment;
}

}  // namespace

bool HasAlignedPages(const Segment& segment) {
  const auto aligned = [&](const InputView& view, int32_t dim) {
    return Places::Addressable(view, segment.page_table.pool_pages,
                               {kPageTokens, segment.kv_heads, dim}, segment.kv_dtype());
  };
  return aligned(segment.k, segment.head_dim) && aligned(segment.v, segment.value_dim);
}

InputView AsPairs(const InputView& codes) {
  return {codes.data, codes.batch_stride / 2, codes.token_stride / 2, codes.head_stride / 2};
}

int64_t RepackBytes(const Segment& segment, const Kernel& kernel) {
  Places places(segment, nullptr);
  Place(segment, kernel, places);
  return places.bytes;
}

int64_t RepackBytes(const BackwardSegment& segment) {
  Places places(segment.forward, nullptr);
  Place(segment, places);
  return places.bytes;
}

Segment Repack(const Segment& segment, const Kernel& kernel, std::vector<RowCopy>& before,
               std::vector<RowCopy>& after) {
  Places places(segment, segment.scratch);
  const Segment packed = Place(segment, kernel, places);
  places.AddCopiesTo(before, after);
  return packed;
}

BackwardSegment Repack(const BackwardSegment& segment, void* place, std::vector<RowCopy>& before,
                       std::vector<RowCopy>& after) {
  Segment part = segment.forward;
  part.sequences = segment.sequences;
  Places places(part, place);
  const BackwardSegment packed = Place(segment, places);
  places.AddCopiesTo(before, after);
  return packed;
}

}  // namespace attnd::gpu
