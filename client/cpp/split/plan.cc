#include "client/cpp/split/plan.h"

#include <algorithm>
#include <utility>

#include "attnd/kernels/status_macros.h"
#include "client/cpp/wire/options.h"

namespace attnd::client {
namespace {

// Each part is sent the bias, masks and patterns that the parts share, so a split can grow a
// request's bytes.
constexpr double kMostGrowth = 1.5;

// Where the sequences lie in q or in k, counted in tokens through the whole batch.
struct Tokens {
  const TensorSpec& spec;
  const std::vector<int64_t>& ends;  // Empty unless the request is ragged.

  int64_t sequences() const { return ends.empty() ? spec.shape[0] : std::ssize(ends) - 1; }
  int64_t heads() const { return spec.shape.end()[-2]; }
  int64_t Before(int64_t index) const { return ends.empty() ? index * spec.shape[1] : ends[index]; }

  // Returns the first axes of a box in this tensor.
  Box BoxOf(Range sequences, Range heads) const {
    if (ends.empty()) return {sequences, {}, heads};
    return {{ends[sequences.begin], ends[sequences.end]}, heads};
  }

  // Returns the axis of a bias or a mask, which is as long as the longest sequence.
  Range Longest(Range sequences) const {
    int64_t longest = 0;
    for (auto [i, end] = sequences; i < end; ++i) {
      longest = std::max(longest, Before(i + 1) - Before(i));
    }
    return {0, longest};
  }
};

// The axes along which a request can be cut.
struct Layout {
  explicit Layout(const ProblemSpec& spec)
      : q{spec.q, spec.options.cu_seqlens_q},
        k{spec.k, spec.options.cu_seqlens_k},
        options(spec.options) {}

  int64_t TokensBefore(int64_t sequence) const { return q.Before(sequence) + k.Before(sequence); }

  Range HeadsOf(const Part& part) const {
    const int64_t group = q.heads() / k.heads();
    return {part.kv_heads.begin * group, part.kv_heads.end * group};
  }

  // Returns what a part has of a tensor.
  Box BoxOf(Axes axes, const std::vector<int64_t>& shape, const Part& part) const {
    Box box = {part.sequences, HeadsOf(part)};
    if (axes == Axes::kQueries) box = q.BoxOf(part.sequences, HeadsOf(part));
    if (axes == Axes::kKeys) box = k.BoxOf(part.sequences, part.kv_heads);
    if (axes == Axes::kRanges) box = q.BoxOf(part.sequences, {});
    if (axes == Axes::kLists)
      box = q.BoxOf(part.sequences, shape.end()[-2] > 1 ? part.kv_heads : Range{});
    if (Broadcasts(axes)) {
      Range rows = q.Longest(part.sequences), keys = k.Longest(part.sequences);
      if (axes == Axes::kBlocks) {
        rows.end = CeilDiv(rows.end, options.block_size);
        keys.end = CeilDiv(keys.end + options.block_offset, options.block_size);
      }
      box = Box{part.sequences, HeadsOf(part), rows, keys};
      box.erase(box.begin(), box.end() - std::ssize(shape));
    }
    box.resize(shape.size());
    for (size_t i = 0; i < shape.size(); ++i) {
      if (Broadcasts(axes) && shape[i] == 1) box[i] = {};  // The axis broadcasts.
      box[i] = {std::min(box[i].begin, shape[i]), std::min(box[i].end, shape[i])};
    }
    return box;
  }

  // Cuts the sequences into `rows` runs of about as many tokens, and the KV heads into `columns`. A
  // sequence goes to the run that holds its middle, so a run may be left out.
  std::vector<Part> Grid(int64_t rows, int64_t columns) const {
    std::vector<Part> parts;
    for (int64_t row = 1, begin = 0; row <= rows; ++row) {
      const auto in_reach = [&](int64_t i) {
        return row == rows || (TokensBefore(i) + TokensBefore(i + 1)) * rows <
                                  2 * TokensBefore(q.sequences()) * row;
      };
      int64_t end = begin;
      while (end < q.sequences() && in_reach(end)) ++end;
      for (int64_t i = 0; i < columns && end > begin; ++i) {
        parts.push_back({{begin, end}, {k.heads() * i / columns, k.heads() * (i + 1) / columns}});
      }
      begin = end;
    }
    return parts;
  }

  Tokens q, k;
  const AttentionOptions& options;
};

// `values` holds rows of `width` values: no row, one for all sequences, or one for each.
template <typename T>
void CutList(std::vector<T>& values, int64_t width, Range sequences, Range columns) {
  if (std::ssize(values) <= width) sequences = {0, std::ssize(values) / width};
  std::vector<T> kept;
  for (auto [row, end] = sequences; row < end; ++row) {
    const auto first = values.begin() + row * width;
    kept.insert(kept.end(), first + columns.begin, first + columns.end);
  }
  values = std::move(kept);
}

// Returns how many more bytes of input the parts hold than the whole request does.
int64_t AddedBytes(const WireRequest& request, const Layout& layout, std::span<const Part> parts) {
  int64_t added = 0;
  for (const Input& input : request.inputs) {
    const Axes axes = AxesOf(input.role);
    if (axes == Axes::kQueries || axes == Axes::kKeys) continue;
    added -= *ByteSize(input.spec, "");
    for (const Part& part : parts) {
      const Box box = layout.BoxOf(axes, input.spec.shape, part);
      added += *ByteSize(SpecOf(input.spec.dtype, box), "");
    }
  }
  return added;
}

// The most runs of sequences, and of KV heads, that a request may be cut into.
struct MostRuns {
  int64_t sequences, kv_heads;
};

// No cut crosses an axis that an output is summed over, since adding the parts up would change its
// bits. Nor does one part the sequences of a ragged request, where a part has only a corner of it.
MostRuns MostRunsOf(const WireRequest& request, const Layout& layout) {
  MostRuns most = {layout.q.sequences(), layout.k.heads()};
  for (const Output& output : request.outputs) {
    if (AxesOf(output.role) != Axes::kScores) continue;
    const std::vector<int64_t>& shape = output.spec.shape;
    if (shape.size() < 4 || shape.end()[-4] == 1 || !layout.q.ends.empty()) most.sequences = 1;
    if (shape.size() < 3 || shape.end()[-3] == 1) most.kv_heads = 1;
  }
  return most;
}

}  // namespace

std::vector<Part> PlanParts(const WireRequest& request, const Problem& problem, int most) {
  const int64_t bytes = request.TotalBytes();
  const int64_t limit = std::min<int64_t>(most, bytes / kLeastBytesOfConnection);
  if (limit < 2 || problem.bytes().out == 0 || problem.bytes().k == 0) return {};

  // The largest part sets the time. Among equals, whole sequences win: they need no gathering.
  const Layout layout(problem.spec());
  const MostRuns runs = MostRunsOf(request, layout);
  std::vector<Part> best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t columns = 1; columns <= std::min(limit, runs.kv_heads); ++columns) {
    for (int64_t rows = 1; rows <= std::min(limit / columns, runs.sequences); ++rows) {
      std::vector<Part> parts = layout.Grid(rows, columns);
      int64_t largest = 0;
      for (const auto& [sequences, kv_heads] : parts) {
        const int64_t tokens =
            layout.TokensBefore(sequences.end) - layout.TokensBefore(sequences.begin);
        largest = std::max(largest, tokens * kv_heads.size());
      }
      const auto grown = static_cast<double>(bytes + AddedBytes(request, layout, parts));
      if (largest >= least || grown > kMostGrowth * static_cast<double>(bytes)) continue;
      least = largest;
      best = std::move(parts);
    }
  }
  return best.size() > 1 ? best : std::vector<Part>();
}

absl::StatusOr<WireRequest> CutRequest(WireRequest request, const Problem& problem,
                                       const Part& part, std::span<Tensor> results,
                                       std::vector<Tensor>& copies) {
  const Layout layout(problem.spec());
  for (Input& input : request.inputs) {
    const Box box = layout.BoxOf(AxesOf(input.role), input.spec.shape, part);
    const TensorRef whole = {std::exchange(input.spec, SpecOf(input.spec.dtype, box)),
                             input.data.front()};
    SetSpec(input.spec, &InputField(request.header, input.role));
    if (const std::optional<InputBytes> view = ViewBox(whole.spec, whole.data.data(), box)) {
      input.data = *view;
    } else {  // Only the bias or a mask of a ragged request is cut along so many axes.
      ATTND_ASSIGN_OR_RETURN(copies.emplace_back(), CopyBox(whole, box));
      input.data = copies.back().data();
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Output& output = request.outputs[i];
    const Box box = layout.BoxOf(AxesOf(output.role), output.spec.shape, part);
    output.into = ViewBox(output.spec, results[i].mutable_data().data(), box).value();
    output.spec = SpecOf(output.spec.dtype, box);
  }

  AttentionOptions options = problem.spec().options;
  for (const auto list : kPerSequenceOptions) CutList(options.*list, 1, part.sequences, {0, 1});
  for (const auto list : kPerHeadOptions) {
    CutList(options.*list, layout.q.heads(), part.sequences, layout.HeadsOf(part));
  }
  for (const auto list : kPerKvHeadOptions) {
    if ((options.*list).size() > 1)
      CutList(options.*list, layout.k.heads(), part.sequences, part.kv_heads);
  }
  for (std::vector<int64_t>* ends : {&options.cu_seqlens_q, &options.cu_seqlens_k}) {
    CutList(*ends, 1, {part.sequences.begin, part.sequences.end + 1}, {0, 1});
    for (auto end = ends->rbegin(); end != ends->rend(); ++end) *end -= ends->front();
  }
  options.first_sequence += part.sequences.begin;
  options.first_head += layout.HeadsOf(part).begin;
  *request.header.mutable_options() = ToMessage(options);
  return request;
}

}  // namespace attnd::client
