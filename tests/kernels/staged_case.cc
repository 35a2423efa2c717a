#include "tests/kernels/staged_case.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "tests/kernels/paging.h"

namespace attnd::test {
namespace {

constexpr int64_t kGuardBytes = 4 * kScratchAlignment;

int64_t RoundUp(int64_t n, int64_t unit) { return CeilDiv(n, unit) * unit; }

int64_t Distance(const void* from, const void* to) {
  return static_cast<const std::byte*>(to) - static_cast<const std::byte*>(from);
}

template <typename Void>
void Point(TensorView<Void>& view, std::byte* data, const InputView& strides) {
  view = {data, strides.batch_stride, strides.token_stride, strides.head_stride};
}

}  // namespace

bool IsPoison(const std::byte* bytes, int64_t size) {
  return std::all_of(bytes, bytes + size, [](std::byte b) { return b == kPoison; });
}

InputView Strides(Layout layout, int64_t tokens, int64_t heads, int64_t columns) {
  if (layout == Layout::kDense || layout == Layout::kPaged)
    return {nullptr, tokens * heads * columns, heads * columns, columns};
  if (layout == Layout::kHeadMajor) {
    return {nullptr, heads * (tokens + 1) * columns, columns, (tokens + 1) * columns};
  }
  const int64_t gap = layout == Layout::kPadded ? 8 : 1;
  const int64_t head = RoundUp(columns, 8) + gap;
  const int64_t token = heads * head + 2 * gap;
  return {nullptr, (tokens + 3) * token, token, head};
}

template <typename Visit>
void StagedCase::Region::ForEachRow(Range sequences, Visit visit) const {
  int64_t dense = dense_offset + sequences.begin * tokens * heads * row_bytes();
  for (int32_t sequence = sequences.begin; sequence < sequences.end; ++sequence) {
    for (int32_t token = 0; token < tokens; ++token) {
      for (int32_t head = 0; head < heads; ++head, dense += row_bytes()) {
        visit(dense, offset + strides.Offset(sequence, token, head) * element_bytes, token);
      }
    }
  }
}

absl::StatusOr<StagedCase> StagedCase::Create(Backend& backend, const Case& c, Layout layout) {
  StagedCase staged(backend, c);
  ATTND_RETURN_IF_ERROR(staged.Place(layout));
  ATTND_RETURN_IF_ERROR(staged.AddScratch());
  return staged;
}

int64_t StagedCase::Append(int64_t bytes) {
  const int64_t offset = std::ssize(image_);
  image_.resize(offset + bytes, kPoison);
  return offset;
}

void StagedCase::AppendGuard(int64_t misalignment) {
  image_.resize(RoundUp(std::ssize(image_), kScratchAlignment) + kGuardBytes + misalignment,
                kPoison);
}

absl::Status StagedCase::Place(Layout layout) {
  const Case& c = *case_;
  const Problem problem = c.problem();
  Bytes out(problem.bytes().out);  // Segments() only needs their addresses.
  std::vector<float> lse(problem.bytes().lse / sizeof(float));
  Buffers host = c.inputs();
  host.out = out.data();
  host.lse = lse.data();
  host.scales = problem.scales().data();
  std::vector<int32_t> refused(problem.bytes().refused_indices / sizeof(int32_t), kNoKey);
  host.refused_indices = refused.data();
  segments_ = problem.Segments(host);
  regions_.resize(segments_.size());
  const auto guard = [&](int64_t size) { AppendGuard(layout == Layout::kUnaligned ? size : 0); };

  // The sequences of a tensor follow each other without a guard, as they do in a request.
  const auto place = [&](auto view, Region Regions::*which, const void* dense, int64_t size,
                         auto tokens, auto heads, int64_t columns) {
    guard(size);
    for (size_t i = 0; i < segments_.size(); ++i) {
      const Segment& s = segments_[i];
      const InputView strides = Strides(layout, s.*tokens, s.*heads, columns);
      regions_[i].*which = {Distance(dense, (s.*view).data),
                            Append(s.batch * strides.batch_stride * size),
                            s.*tokens,
                            s.*heads,
                            columns,
                            size,
                            strides};
    }
  };
  using S = Segment;
  const int64_t size = SizeOf(c.spec.q.dtype);
  const int64_t d = c.spec.q.shape.back();
  const bool has_v = c.spec.options.value_dim == 0;
  const int64_t dv = problem.out_spec().shape.back();
  place(&S::q, &Regions::q, host.q, size, &S::q_len, &S::heads, d);
  place(&S::k, &Regions::k, host.k, size, &S::kv_len, &S::kv_heads, d);
  if (has_v) place(&S::v, &Regions::v, host.v, size, &S::kv_len, &S::kv_heads, dv);
  place(&S::out, &Regions::out, host.out, SizeOf(problem.out_spec().dtype), &S::q_len, &S::heads,
        dv);
  place(&S::lse, &Regions::lse, host.lse, sizeof(float), &S::q_len, &S::heads, 1);

  // Copies an array, with its elements `spread` apart.
  const auto copy = [&](std::span<const std::byte> array, int64_t element, int64_t spread) {
    guard(element);
    const int64_t offset = Append(std::ssize(array) * spread);
    for (int64_t i = 0; i < std::ssize(array); i += element) {
      std::memcpy(&image_[offset + i * spread], &array[i], element);
    }
    return offset;
  };
  const AttentionOptions& options = c.spec.options;
  const int64_t spread = layout == Layout::kPadded ? 2 : 1;
  const int64_t bias = copy(c.bias, c.spec.bias ? SizeOf(c.spec.bias->dtype) : 1, spread);
  const int64_t mask = copy(c.mask, 1, spread);
  const int64_t slopes = copy(std::as_bytes(std::span(options.alibi_slopes)), sizeof(float), 1);
  const int64_t sinks = copy(std::as_bytes(std::span(options.sinks)), sizeof(float), 1);
  const int64_t scales = copy(std::as_bytes(problem.scales()), sizeof(float), 1);
  const int64_t ranges = copy(c.key_ranges, sizeof(int32_t), 1);
  const int64_t blocks = copy(c.block_mask, 1, 1);
  const int64_t indices = copy(c.key_indices, sizeof(int32_t), 1);
  refused_offset_ = copy(std::as_bytes(std::span(refused)), sizeof(int32_t), 1);
  AppendGuard(0);

  ATTND_ASSIGN_OR_RETURN(memory_, backend_->Allocate(std::ssize(image_)));
  std::byte* const base = memory_.get();
  const auto move_scores = [&](ScoreView& view, const void* dense, int64_t offset) {
    if (view.data == nullptr) return;
    view = {base + offset + Distance(dense, view.data) * spread,
            view.dtype,
            view.batch_stride * spread,
            view.head_stride * spread,
            view.row_stride * spread,
            view.key_stride * spread};
  };
  const auto move = [&]<typename T>(T*& array, const void* dense, int64_t offset) {
    if (array != nullptr) array = reinterpret_cast<T*>(base + offset + Distance(dense, array));
  };
  for (size_t i = 0; i < segments_.size(); ++i) {
    Segment& s = segments_[i];
    const auto upload = [&](InputView& view, const Region& region, const Bytes& dense) {
      region.ForEachRow(s.sequences, [&](int64_t from, int64_t to, int32_t) {
        std::memcpy(&image_[to], &dense[from], region.row_bytes());
      });
      Point(view, base + region.offset, region.strides);
    };
    const Segment on_host = s;
    upload(s.q, regions_[i].q, c.q);
    upload(s.k, regions_[i].k, c.k);
    s.v = s.k;
    if (has_v) upload(s.v, regions_[i].v, c.v);
    if (layout == Layout::kPaged) {
      ATTND_ASSIGN_OR_RETURN(pages_.emplace_back(), MoveToPages(*backend_, on_host, i, s));
      if (!has_v) s.v = s.k;
    }
    Point(s.out, base + regions_[i].out.offset, regions_[i].out.strides);
    Point(s.lse, base + regions_[i].lse.offset, regions_[i].lse.strides);
    move_scores(s.scoring.bias, host.bias, bias);
    move_scores(s.scoring.mask, host.mask, mask);
    move(s.scoring.alibi_slopes, host.alibi_slopes, slopes);
    move(s.scoring.sinks, host.sinks, sinks);
    move(s.patterns.key_ranges, host.key_ranges, ranges);
    move(s.patterns.block_mask.data, host.block_mask, blocks);
    move(s.patterns.key_indices.data, host.key_indices, indices);
    move(s.patterns.key_indices.refused, host.refused_indices, refused_offset_);
    move(s.scales, host.scales, scales);
  }
  return backend_->Copy(base, image_.data(), std::ssize(image_));
}

absl::Status StagedCase::AddScratch() {
  std::vector<int64_t> offsets;
  int64_t end = 0;
  for (const Segment& segment : segments_) {
    ATTND_ASSIGN_OR_RETURN(const KernelPlan plan, backend_->Plan(segment));
    offsets.push_back(plan.scratch_bytes == 0 ? -1 : end);
    if (plan.scratch_bytes == 0) continue;
    scratch_guards_.push_back(end + plan.scratch_bytes);
    end += RoundUp(plan.scratch_bytes, kScratchAlignment) + kScratchAlignment;
  }
  if (end == 0) return absl::OkStatus();
  scratch_guards_.push_back(end - kScratchAlignment);
  ATTND_ASSIGN_OR_RETURN(scratch_, backend_->Allocate(end));
  for (size_t i = 0; i < segments_.size(); ++i) {
    if (offsets[i] >= 0) segments_[i].scratch = scratch_.get() + offsets[i];
  }
  return backend_->Copy(scratch_.get(), Bytes(end, kPoison).data(), end);
}

std::vector<Part> StagedCase::WholeSegments() const {
  std::vector<Part> parts;
  for (const Segment& s : segments_) parts.push_back({parts.size(), s.sequences, s.rows});
  return parts;
}

Segment StagedCase::SegmentFor(const Part& part) const {
  Segment segment = segments_[part.segment];
  segment.sequences = part.sequences;
  segment.rows = part.rows;
  return segment;
}

absl::Status StagedCase::IsolateInputsOf(const Part& part) {
  const Segment& segment = segments_[part.segment];
  ATTND_ASSIGN_OR_RETURN(const KernelPlan plan, backend_->Plan(segment));
  const KeyTiles tiles =
      VisitedTiles(segment.scoring.band, part.rows, segment.kv_len, plan.tile_keys);
  const auto visited = [&](int32_t key) {
    return key / plan.tile_keys < tiles.sink_tiles || tiles.window.contains(key / plan.tile_keys);
  };
  uploaded_ = image_;
  for (Region Regions::*which : {&Regions::q, &Regions::k, &Regions::v}) {
    for (size_t i = 0; i < segments_.size(); ++i) {
      const Region& region = regions_[i].*which;
      region.ForEachRow(segments_[i].sequences, [&](int64_t, int64_t at, int32_t) {
        std::fill_n(&uploaded_[at], region.row_bytes(), kPoison);
      });
    }
    const Region& region = regions_[part.segment].*which;
    region.ForEachRow(part.sequences, [&](int64_t, int64_t at, int32_t token) {
      if (which == &Regions::q ? part.rows.contains(token) : visited(token)) {
        std::memcpy(&uploaded_[at], &image_[at], region.row_bytes());
      }
    });
  }
  return backend_->Copy(memory_.get(), uploaded_.data(), std::ssize(uploaded_));
}

absl::StatusOr<std::vector<int32_t>> StagedCase::TakeRefusedIndices() const {
  const int64_t bytes = case_->problem().bytes().refused_indices;
  std::vector<int32_t> refused(bytes / sizeof(int32_t));
  ATTND_RETURN_IF_ERROR(backend_->Copy(refused.data(), memory_.get() + refused_offset_, bytes));
  ATTND_RETURN_IF_ERROR(
      backend_->Copy(memory_.get() + refused_offset_, &image_[refused_offset_], bytes));
  return refused;
}

absl::Status StagedCase::Collect(std::span<const Part> parts, Result& result) const {
  const Problem problem = case_->problem();
  result.out.resize(problem.bytes().out, kPoison);
  result.lse.resize(problem.bytes().lse / sizeof(float));
  Bytes found(image_.size());
  ATTND_RETURN_IF_ERROR(backend_->Copy(found.data(), memory_.get(), std::ssize(found)));

  std::string first_unwritten;
  int64_t unwritten = 0;
  const auto take = [&](const char* name, const Region& region, const Part& part, void* dense) {
    region.ForEachRow(part.sequences, [&](int64_t to, int64_t from, int32_t token) {
      if (!part.rows.contains(token)) return;
      for (int64_t c = 0; c < region.columns; ++c) {
        if (IsPoison(&found[from + c * region.element_bytes], region.element_bytes) &&
            unwritten++ == 0) {
          const int64_t row = to / region.row_bytes();
          first_unwritten = absl::StrCat(name, " at token ", row / region.heads, ", head ",
                                         row % region.heads, ", column ", c);
        }
      }
      std::memcpy(static_cast<std::byte*>(dense) + to, &found[from], region.row_bytes());
      std::fill_n(&found[from], region.row_bytes(), kPoison);
    });
  };
  for (const Part& part : parts) {
    take("out", regions_[part.segment].out, part, result.out.data());
    take("lse", regions_[part.segment].lse, part, result.lse.data());
  }
  if (unwritten > 0) {
    return absl::InternalError(
        absl::StrCat(unwritten, " elements are unwritten or carry poison from an input; first ",
                     first_unwritten));
  }

  const Bytes& expected = uploaded_.empty() ? image_ : uploaded_;
  if (std::memcmp(found.data(), expected.data(), found.size()) != 0) {
    const int64_t at = std::ranges::mismatch(found, expected).in1 - found.begin();
    const Regions first = regions_.empty() ? Regions() : regions_.front();
    return absl::InternalError(absl::StrCat("a write outside the part's out and lse, at byte ", at,
                                            "; out starts at ", first.out.offset, " and lse at ",
                                            first.lse.offset));
  }
  if (scratch_guards_.empty()) return absl::OkStatus();
  Bytes scratch(scratch_guards_.back() + kScratchAlignment);
  ATTND_RETURN_IF_ERROR(backend_->Copy(scratch.data(), scratch_.get(), std::ssize(scratch)));
  for (const int64_t guard : scratch_guards_) {
    if (!IsPoison(&scratch[guard], kScratchAlignment)) {
      return absl::InternalError("a write past KernelPlan::scratch_bytes");
    }
  }
  return absl::OkStatus();
}

}  // namespace attnd::test
