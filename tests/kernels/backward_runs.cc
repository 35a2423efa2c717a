#include "tests/kernels/backward_runs.h"

#include <utility>

#include "attnd/kernels/status_macros.h"
#include "tests/kernels/runs.h"
#include "tests/kernels/staged_backward.h"

namespace attnd::test {

absl::StatusOr<Gradients> RunAlone(Backend& backend, const BackwardCase& c, Layout layout) {
  ATTND_ASSIGN_OR_RETURN(const StagedBackward staged, StagedBackward::Create(backend, c, layout));
  ATTND_RETURN_IF_ERROR(backend.RunBackward(staged.segments()));
  return staged.Collect();
}

absl::StatusOr<std::vector<Gradients>> RunTogether(Backend& backend,
                                                   std::span<const BackwardCase> cases) {
  std::vector<StagedBackward> all;
  std::vector<BackwardSegment> segments;
  for (const BackwardCase& c : cases) {
    ATTND_ASSIGN_OR_RETURN(StagedBackward staged,
                           StagedBackward::Create(backend, c, Layout::kDense));
    segments.insert(segments.end(), staged.segments().begin(), staged.segments().end());
    all.push_back(std::move(staged));
  }
  ATTND_RETURN_IF_ERROR(backend.RunBackward(segments));
  std::vector<Gradients> results;
  for (const StagedBackward& staged : all) {
    ATTND_ASSIGN_OR_RETURN(results.emplace_back(), staged.Collect());
  }
  return results;
}

absl::StatusOr<Gradients> RunInSlices(Backend& backend, const BackwardCase& c, uint64_t seed) {
  ATTND_ASSIGN_OR_RETURN(const StagedBackward staged,
                         StagedBackward::Create(backend, c, Layout::kDense));
  Random random(seed);
  std::vector<std::vector<BackwardSegment>> runs;
  for (BackwardSegment part : staged.segments()) {
    ATTND_ASSIGN_OR_RETURN(const KernelPlan plan, backend.PlanBackward(part));
    for (const Range sequences : Cut(part.forward.batch, 1, random)) {
      std::vector<Range> slices = Cut(part.forward.kv_len, plan.tile_keys, random);
      // BiasSums wants one sequence after the other.
      if (slices.empty() || (c.bias_gradient && sequences.size() > 1))
        slices = {{0, part.forward.kv_len}};
      const size_t first = c.bias_gradient && !runs.empty() ? runs.size() - 1 : 0;
      if (runs.size() < first + slices.size()) runs.resize(first + slices.size());
      for (size_t n = 0; n < slices.size(); ++n) {
        part.sequences = sequences;
        part.keys = slices[n];
        runs[first + n].push_back(part);
      }
    }
  }
  for (const std::vector<BackwardSegment>& run : runs) {
    ATTND_RETURN_IF_ERROR(backend.RunBackward(run));
  }
  return staged.Collect();
}

absl::StatusOr<Gradients> RunWithHugeStride(Backend& backend, const BackwardCase& c) {
  BackwardSegment s = c.problem().Segments(PlaceholderBackwardBuffers()).at(0);
  const int64_t tokens = s.forward.q_len;
  // The tensors share one allocation: at each token, each has a window of its own.
  constexpr int64_t kWindowBytes = 1 << 16;
  constexpr int64_t kUnit = 16 * kWindowBytes;
  const int64_t stride = (CeilDiv(int64_t{1} << 31, (tokens - 1) * kUnit) + 1) * kUnit;
  ATTND_ASSIGN_OR_RETURN(const DeviceMemory memory,
                         backend.Allocate((tokens - 1) * stride * SizeOf(DType::kFloat32) + kUnit));

  absl::Status status;
  int64_t windows = 0;
  const int size = SizeOf(s.forward.dtype);
  const auto place = [&](auto& view, const void* dense, int element) {
    std::byte* first = memory.get() + windows++ * kWindowBytes;
    const int64_t bytes = view.token_stride * element;
    for (int64_t token = 0; dense != nullptr && token < tokens; ++token) {
      status.Update(backend.Copy(first + token * stride * element,
                                 static_cast<const std::byte*>(dense) + token * bytes, bytes));
    }
    view = {first, 0, stride, view.head_stride};
  };
  place(s.forward.q, c.forward.q.data(), size);
  place(s.forward.k, c.forward.k.data(), size);
  place(s.forward.v, c.forward.v.data(), size);
  place(s.forward.out, c.result.out.data(), size);
  place(s.forward.lse, c.result.lse.data(), sizeof(float));
  place(s.dout, c.dout.data(), size);
  for (OutputView* view : {&s.dq, &s.dk, &s.dv}) place(*view, nullptr, size);
  ATTND_RETURN_IF_ERROR(status);
  ATTND_ASSIGN_OR_RETURN(const KernelPlan plan, backend.PlanBackward(s));
  ATTND_ASSIGN_OR_RETURN(const DeviceMemory scratch, backend.Allocate(plan.scratch_bytes + 1));
  s.scratch = scratch.get();
  ATTND_RETURN_IF_ERROR(backend.RunBackward({&s, 1}));

  const auto fetch = [&](const OutputView& view, const Bytes& like) {
    Bytes dense(like.size());
    const int64_t bytes = std::ssize(dense) / tokens;
    for (int64_t token = 0; token < tokens; ++token) {
      status.Update(backend.Copy(&dense[token * bytes],
                                 static_cast<std::byte*>(view.data) + token * stride * size,
                                 bytes));
    }
    return dense;
  };
  Gradients gradients = {fetch(s.dq, c.forward.q), fetch(s.dk, c.forward.k),
                         fetch(s.dv, c.forward.v)};
  ATTND_RETURN_IF_ERROR(status);
  return gradients;
}

}  // namespace attnd::test
