#include "tests/kernels/staged_backward.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"

namespace attnd::test {

int64_t StagedBackward::Append(const void* dense, int64_t bytes, int64_t misalignment) {
  const int64_t offset =
      (CeilDiv(std::ssize(image_), kScratchAlignment) + 1) * kScratchAlignment + misalignment;
  image_.resize(offset + bytes, kPoison);
  if (dense != nullptr) std::memcpy(image_.data() + offset, dense, bytes);
  return offset;
}

StagedBackward::Placed StagedBackward::Place(const TensorSpec& spec, const void* dense,
                                             Layout layout) {
  const int64_t size = SizeOf(spec.dtype);
  const int64_t columns = spec.shape.back();
  Placed placed = {.tokens = spec.shape[0] * (spec.shape.size() == 4 ? spec.shape[1] : 1),
                   .heads = spec.shape.rbegin()[1],
                   .row_bytes = columns * size,
                   .element_bytes = size};
  placed.strides = Strides(layout, placed.tokens, placed.heads, columns);
  placed.offset =
      Append(nullptr, placed.strides.batch_stride * size, layout == Layout::kUnaligned ? size : 0);
  for (int64_t row = 0; dense != nullptr && row < placed.tokens * placed.heads; ++row) {
    std::memcpy(&image_[placed.RowOffset(row)],
                static_cast<const std::byte*>(dense) + row * placed.row_bytes, placed.row_bytes);
  }
  return placed;
}

absl::StatusOr<StagedBackward> StagedBackward::Create(Backend& backend, const BackwardCase& c,
                                                      Layout layout) {
  StagedBackward staged(backend);
  const BackwardProblem problem = c.problem();
  const ProblemSpec& spec = c.forward.spec;
  const TensorSpec& out_spec = problem.forward().out_spec();
  const auto with_one_column = [](TensorSpec tensor) {
    tensor.shape.push_back(1);
    return tensor;
  };
  const Buffers host = c.inputs().forward;
  const Placed q = staged.Place(spec.q, host.q, layout);
  const Placed k = staged.Place(spec.k, host.k, layout);
  const bool has_v = spec.options.value_dim == 0;
  const Placed v = has_v ? staged.Place(spec.v, host.v, layout) : k;
  const Placed out = staged.Place(out_spec, host.out, layout);
  const Placed lse = staged.Place(with_one_column(problem.forward().lse_spec()), host.lse, layout);
  // The gradients need not lie as their tensors do.
  const Layout other = layout == Layout::kHeadMajor ? Layout::kPadded : layout;
  const Placed dout = staged.Place(out_spec, c.dout.data(), other);
  staged.gradients_ = {
      staged.Place(spec.q, nullptr, other), staged.Place(spec.k, nullptr, other),
      has_v ? staged.Place(spec.v, nullptr, other) : Placed(),
      staged.Place(with_one_column(problem.dsinks_spec()), nullptr, Layout::kDense)};
  const Placed dlse = staged.Place(with_one_column(problem.forward().lse_spec()),
                                   c.dlse.empty() ? nullptr : c.dlse.data(), other);
  const int64_t bias_elements = problem.bytes().bias_sums / SizeOf(DType::kFloat32);
  staged.gradients_.dbias = staged.Place({spec.bias.value_or(spec.q).dtype, {bias_elements, 1, 1}},
                                         nullptr, Layout::kDense);
  const int64_t bias_sums = staged.Append(nullptr, problem.bytes().bias_sums);
  const TensorBytes& bytes = problem.bytes().forward;
  const int64_t bias = staged.Append(host.bias, bytes.bias);
  const int64_t mask = staged.Append(host.mask, bytes.mask);
  const int64_t slopes = staged.Append(host.alibi_slopes, bytes.alibi_slopes);
  const int64_t sinks = staged.Append(host.sinks, bytes.sinks);
  const int64_t ranges = staged.Append(host.key_ranges, bytes.key_ranges);
  const int64_t blocks = staged.Append(host.block_mask, bytes.block_mask);
  const auto segments_at = [&](std::byte* base) {
    const auto floats = [&](int64_t offset) { return reinterpret_cast<float*>(base + offset); };
    const PerGradient<Placed>& gradients = staged.gradients_;
    std::vector<BackwardSegment> segments = problem.Segments({{.q = base,
                                                               .k = base,
                                                               .v = base,
                                                               .bias = base + bias,
                                                               .mask = base + mask,
                                                               .alibi_slopes = floats(slopes),
                                                               .sinks = floats(sinks),
                                                               .out = base,
                                                               .lse = floats(0),
                                                               .key_ranges = base + ranges,
                                                               .block_mask = base + blocks},
                                                              base,
                                                              base,
                                                              base,
                                                              base,
                                                              floats(gradients.dsinks.offset),
                                                              floats(0),
                                                              base + gradients.dbias.offset,
                                                              floats(bias_sums)});
    for (BackwardSegment& s : segments) {
      // Each view is still that of a dense tensor at `base`.
      const auto move = [&](auto& view, const Placed& to, int64_t length) {
        const int64_t row = (static_cast<const std::byte*>(view.data) - base) / to.row_bytes;
        view = {base + to.RowOffset(row), length * to.strides.token_stride, to.strides.token_stride,
                to.strides.head_stride};
      };
      Segment& forward = s.forward;
      move(forward.q, q, forward.q_len);
      move(forward.k, k, forward.kv_len);
      move(forward.v, v, forward.kv_len);
      move(forward.out, out, forward.q_len);
      move(forward.lse, lse, forward.q_len);
      move(s.dout, dout, forward.q_len);
      if (!c.dlse.empty()) move(s.dlse, dlse, forward.q_len);
      move(s.dq, gradients.dq, forward.q_len);
      move(s.dk, gradients.dk, forward.kv_len);
      if (has_v) move(s.dv, gradients.dv, forward.kv_len);
    }
    return segments;
  };
  // The scratch depends on the tensors' alignment.
  for (const BackwardSegment& segment :
       segments_at(static_cast<std::byte*>(PlaceholderBuffers().out))) {
    ATTND_ASSIGN_OR_RETURN(const KernelPlan plan, backend.PlanBackward(segment));
    staged.scratch_.emplace_back(staged.Append(nullptr, plan.scratch_bytes), plan.scratch_bytes);
  }
  staged.scratch_.emplace_back(bias_sums, problem.bytes().bias_sums);
  staged.Append(nullptr, 0);

  ATTND_ASSIGN_OR_RETURN(staged.memory_, backend.Allocate(std::ssize(staged.image_)));
  std::byte* const base = staged.memory_.get();
  staged.segments_ = segments_at(base);
  for (size_t i = 0; BackwardSegment & s : staged.segments_)
    s.scratch = base + staged.scratch_[i++].first;
  ATTND_RETURN_IF_ERROR(backend.Copy(base, staged.image_.data(), std::ssize(staged.image_)));
  return staged;
}

absl::StatusOr<Gradients> StagedBackward::Collect() const {
  Bytes found(image_.size());
  ATTND_RETURN_IF_ERROR(backend_->Copy(found.data(), memory_.get(), std::ssize(found)));
  absl::Status status;
  const auto take = [&](const char* name, const Placed& placed) {
    Bytes dense(placed.tokens * placed.heads * placed.row_bytes);
    for (int64_t row = 0; row < placed.tokens * placed.heads; ++row) {
      std::byte* from = &found[placed.RowOffset(row)];
      for (int64_t at = 0; at < placed.row_bytes && status.ok(); at += placed.element_bytes) {
        if (!IsPoison(from + at, placed.element_bytes)) continue;
        status =
            absl::InternalError(absl::StrCat(name, " is unwritten or carries poison at token ",
                                             row / placed.heads, ", head ", row % placed.heads));
      }
      std::memcpy(&dense[row * placed.row_bytes], from, placed.row_bytes);
      std::fill_n(from, placed.row_bytes, kPoison);
    }
    return dense;
  };
  Gradients gradients = {take("dq", gradients_.dq), take("dk", gradients_.dk),
                         take("dv", gradients_.dv), take("dsinks", gradients_.dsinks),
                         take("dbias", gradients_.dbias)};
  ATTND_RETURN_IF_ERROR(status);
  for (const auto& [offset, bytes] : scratch_) std::fill_n(&found[offset], bytes, kPoison);
  if (std::memcmp(found.data(), image_.data(), found.size()) != 0) {
    return absl::InternalError(
        absl::StrCat("a write outside the gradients and the scratch, at byte ",
                     std::ranges::mismatch(found, image_).in1 - found.begin()));
  }
  return gradients;
}

}  // namespace attnd::test
