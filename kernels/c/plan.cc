#include "kernels/c/plan.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/backward_reference.h"
#include "attnd/kernels/status_macros.h"
#include "kernels/core/dimensions.h"

namespace attnd::c {
namespace {

constexpr uintptr_t kUsualAlignment = 16;

int64_t Aligned(int64_t bytes) { return CeilDiv(bytes, kScratchAlignment) * kScratchAlignment; }

// Returns a well-aligned address that is never read. Each number has another.
std::byte* Nowhere(int number) {
  alignas(kScratchAlignment) static std::byte places[kRoles + 1][kScratchAlignment];
  return places[number];
}

// These are the lists that the kernels read from the device's memory, with their roles.
std::array<std::pair<Role, std::span<const float>>, 3> ListsOf(const Problem& problem) {
  const AttentionOptions& options = problem.spec().options;
  return {
      {{kAlibiSlopes, options.alibi_slopes}, {kSinks, options.sinks}, {kScales, problem.scales()}}};
}

}  // namespace

Plan::Plan(Device& device, Description call) : device_(device), call_(std::move(call)) {
  for (const auto& [role, list] : ListsOf(call_.forward())) {
    if (call_.Find(role) == nullptr) lists_.insert(lists_.end(), list.begin(), list.end());
  }
  // The sequences share one segment, or each has its own. In the forward pass, only those with
  // queries do.
  const AttentionOptions& options = call_.forward().spec().options;
  const std::vector<int64_t>& ends = options.cu_seqlens_q;
  const bool shared = ends.empty() && options.q_offset.size() <= 1 && options.k_offset.size() <= 1;
  const int64_t count = shared ? 1 : DimensionsOf(call_.forward().spec()).batch;
  for (int64_t n = 0; n < count; ++n) {
    if (call_.backward() != nullptr || ends.empty() || ends[n] < ends[n + 1])
      first_sequences_.push_back(n);
  }
  if (count == 0) first_sequences_.push_back(0);  // One empty segment may clear dbias.
}

absl::StatusOr<Plan> Plan::Create(Device& device, Description call) {
  Plan plan(device, std::move(call));
  Addresses at = {};
  for (int role = 0; role < kRoles; ++role) {
    const Tensor* const tensor = plan.call_.Find(static_cast<Role>(role));
    if (tensor != nullptr && tensor->bytes > 0) at[role] = Nowhere(role);
  }
  at[kHostPageTable] = nullptr;  // The host would read it.
  ATTND_ASSIGN_OR_RETURN(plan.usual_, plan.LayOut(at));
  return plan;
}

absl::StatusOr<int64_t> Plan::ScratchBytes(void* const* data) const {
  if (data == nullptr) return usual_.bytes;
  ATTND_ASSIGN_OR_RETURN(const Addresses at, Resolve(data));
  if (IsUsual(at)) return usual_.bytes;
  ATTND_ASSIGN_OR_RETURN(const Layout layout, LayOut(at));
  return layout.bytes;
}

absl::Status Plan::Run(void* const* data, void* scratch, int64_t scratch_bytes, void* stream,
                       uint64_t seed) const {
  ATTND_ASSIGN_OR_RETURN(const Addresses at, Resolve(data));
  Layout unusual;
  const Layout& layout = IsUsual(at) ? usual_ : unusual;
  if (&layout == &unusual) {
    ATTND_ASSIGN_OR_RETURN(unusual, LayOut(at));
  }
  if (const int64_t given = scratch != nullptr ? scratch_bytes : 0; given < layout.bytes) {
    return absl::OutOfRangeError(
        absl::StrCat("scratch: got ", given, " bytes, expected ", layout.bytes));
  }
  auto* memory = static_cast<std::byte*>(scratch);
  if (layout.bytes > 0) memory += -reinterpret_cast<uintptr_t>(scratch) % kScratchAlignment;
  if (!lists_.empty())
    ATTND_RETURN_IF_ERROR(device_.Write(lists_, reinterpret_cast<float*>(memory), stream));
  return WithSegments(at, memory, seed, [&](auto segments) {
    for (size_t i = 0; i < segments.size(); ++i) segments[i].scratch = memory + layout.segments[i];
    return device_.Run(segments, {stream, layout.needs, memory + layout.loan});
  });
}

absl::Status Plan::CheckIndices(const int32_t* refused) const {
  const ProblemSpec& spec = call_.forward().spec();
  if (!spec.key_indices)
    return absl::InvalidArgumentError("refused_indices: expected those of a run with key_indices");
  const AttentionOptions& options = spec.options;
  const Dimensions dims = DimensionsOf(spec);
  const int64_t n =
      std::find_if(refused, refused + dims.batch, [](int32_t index) { return index != kNoKey; }) -
      refused;
  if (n == dims.batch) return absl::OkStatus();
  const std::vector<int64_t>&offsets = options.k_offset, &ends = options.cu_seqlens_k;
  const int64_t kv_len = !ends.empty()              ? ends[n + 1] - ends[n]
                         : !call_.kv_lens().empty() ? call_.kv_lens()[n]
                                                    : dims.kv_len;
  return IndexOutOfRange(refused[n], offsets.empty() ? 0 : offsets[n % offsets.size()], kv_len);
}

absl::Status Plan::RunReference(void* const* data, uint64_t seed) const {
  bool suits = device_.is_cpu() && call_.backward() != nullptr;
  for (int role = 0; role < kRoles; ++role) {
    if (const Tensor* tensor = call_.Find(static_cast<Role>(role))) suits &= tensor->dense;
  }
  if (!suits)
    return absl::InvalidArgumentError(
        "plan: expected a backward pass on the CPU, of dense tensors");
  ATTND_ASSIGN_OR_RETURN(const Addresses at, Resolve(data));

  // The reference reads the seed and the lists from the problem itself.
  const Problem& forward = call_.forward();
  BackwardSpec spec = {.forward = forward.spec(),
                       .dout = forward.out_spec(),
                       .out = forward.out_spec(),
                       .lse = forward.lse_spec(),
                       .bias_gradient = call_.backward()->bias_gradient()};
  if (call_.Find(kDlse) != nullptr) spec.dlse = forward.lse_spec();
  AttentionOptions& options = spec.forward.options;
  options.seed = seed;
  for (const auto& [role, list] :
       {std::pair(kAlibiSlopes, &options.alibi_slopes), std::pair(kSinks, &options.sinks)}) {
    if (at[role] != nullptr)
      std::copy_n(static_cast<const float*>(at[role]), list->size(), list->begin());
  }
  ATTND_ASSIGN_OR_RETURN(const BackwardProblem problem, BackwardProblem::Create(spec));
  BackwardBuffers buffers = BuffersOf(at, Nowhere(kRoles));
  buffers.forward.alibi_slopes = options.alibi_slopes.data();
  buffers.forward.sinks = options.sinks.data();

  const ReferenceGradients exact = ComputeReferenceGradients(problem, buffers);
  for (const auto& [role, values] :
       {std::pair(kDq, &exact.dq), std::pair(kDk, &exact.dk), std::pair(kDv, &exact.dv),
        std::pair(kDsinks, &exact.dsinks), std::pair(kDbias, &exact.dbias)}) {
    if (at[role] != nullptr) std::ranges::copy(*values, static_cast<double*>(at[role]));
  }
  return absl::OkStatus();
}

absl::StatusOr<Plan::Addresses> Plan::Resolve(void* const* data) const {
  if (data == nullptr) return absl::InvalidArgumentError("data: got null, expected addresses");
  Addresses at = {};
  for (int role = 0; role < kRoles; ++role) {
    const Tensor* const tensor = call_.Find(static_cast<Role>(role));
    if (tensor == nullptr || tensor->bytes == 0) continue;
    at[role] = data[tensor->position];
    const auto address = reinterpret_cast<uintptr_t>(at[role]);
    if (address == 0 || address % SizeOf(tensor->spec.dtype) != 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          NameOf(static_cast<Role>(role)), ": got ", address == 0 ? "a null" : "a misaligned",
          " address, expected one that is aligned to its elements"));
    }
  }
  return at;
}

// Returns whether a device does with these addresses all that it would with those of Create().
bool Plan::IsUsual(const Addresses& at) const {
  uintptr_t bits = 0;
  for (const Role role : {kQ, kK, kV, kOut, kBias, kMask, kDout, kDq, kDk, kDv})
    bits |= reinterpret_cast<uintptr_t>(at[role]);
  return bits % kUsualAlignment == 0 && at[kK] != at[kV] && at[kHostPageTable] == nullptr;
}

absl::StatusOr<Plan::Layout> Plan::LayOut(const Addresses& at) const {
  Layout layout;
  int64_t end = Aligned(std::ssize(lists_) * SizeOf(DType::kFloat32));
  if (call_.backward() != nullptr) end += Aligned(call_.backward()->bytes().bias_sums);
  std::byte* const memory = Nowhere(kRoles);
  ATTND_RETURN_IF_ERROR(WithSegments(at, memory, /*seed=*/0, [&](auto segments) -> absl::Status {
    for (auto& segment : segments) {
      ATTND_ASSIGN_OR_RETURN(const KernelPlan plan, device_.Plan(segment));
      layout.segments.push_back(end);
      segment.scratch = memory + end;
      end += Aligned(plan.scratch_bytes);
    }
    ATTND_ASSIGN_OR_RETURN(layout.needs, device_.Measure(segments));
    return absl::OkStatus();
  }));
  layout.loan = end;
  end += layout.needs.workspace_bytes + layout.needs.plan_bytes;
  layout.bytes = end > 0 ? end + kScratchAlignment : 0;
  return layout;
}

BackwardBuffers Plan::BuffersOf(const Addresses& given, std::byte* scratch) const {
  Addresses at = given;
  auto* next_list = reinterpret_cast<float*>(scratch);
  for (const auto& [role, list] : ListsOf(call_.forward())) {
    if (at[role] != nullptr || list.empty()) continue;
    at[role] = next_list;
    next_list += list.size();
  }
  const auto floats = [&](Role role) { return static_cast<float*>(at[role]); };
  const auto integers = [&](Role role) { return static_cast<int32_t*>(at[role]); };
  PageTable pages;
  if (at[kPageTable] != nullptr) {
    pages = {.pages = integers(kPageTable),
             .batch_stride = call_.Find(kPageTable)->spec.shape[1],
             .pool_pages = static_cast<int32_t>(call_.Find(kK)->spec.shape[0]),
             .host_pages = integers(kHostPageTable)};
  }
  const int64_t list_bytes = Aligned(std::ssize(lists_) * SizeOf(DType::kFloat32));
  return {.forward = {.q = at[kQ],
                      .k = at[kK],
                      .v = at[kV],
                      .bias = at[kBias],
                      .mask = at[kMask],
                      .alibi_slopes = floats(kAlibiSlopes),
                      .sinks = floats(kSinks),
                      .out = at[kOut],
                      .lse = floats(kLse),
                      .page_table = pages,
                      .page_scales = floats(kPageScales),
                      .scales = floats(kScales),
                      .key_ranges = at[kKeyRanges],
                      .block_mask = at[kBlockMask],
                      .key_indices = at[kKeyIndices],
                      .refused_indices = integers(kRefusedIndices)},
          .dout = at[kDout],
          .dq = at[kDq],
          .dk = at[kDk],
          .dv = at[kDv],
          .dsinks = floats(kDsinks),
          .dlse = floats(kDlse),
          .dbias = at[kDbias],
          .bias_sums = reinterpret_cast<float*>(scratch + list_bytes)};
}

template <typename Use>
absl::Status Plan::WithSegments(const Addresses& at, std::byte* scratch, uint64_t seed,
                                Use use) const {
  const BackwardBuffers buffers = BuffersOf(at, scratch);
  if (call_.backward() == nullptr) {
    std::vector<Segment> segments = call_.forward().Segments(buffers.forward);
    for (size_t i = 0; i < segments.size(); ++i) Adjust(segments[i], first_sequences_[i], at, seed);
    return use(std::span(segments));
  }
  std::vector<BackwardSegment> segments = call_.backward()->Segments(buffers);
  for (size_t i = 0; i < segments.size(); ++i) {
    BackwardSegment& segment = segments[i];
    const int64_t sequence = first_sequences_[i];
    Adjust(segment.forward, sequence, at, seed);
    SetView(segment.dout, kDout, sequence, at);
    SetView(segment.dq, kDq, sequence, at);
    SetView(segment.dk, kDk, sequence, at);
    SetView(segment.dv, kDv, sequence, at);
  }
  return use(std::span(segments));
}

// A Problem makes segments of dense tensors, and with its own seed. This puts in the run's.
void Plan::Adjust(Segment& segment, int64_t sequence, const Addresses& at, uint64_t seed) const {
  const AttentionOptions& options = call_.forward().spec().options;
  const int64_t first_keys = at[kPageTable] != nullptr ? 0 : sequence;  // All share the pages.
  SetView(segment.q, kQ, sequence, at);
  SetView(segment.k, kK, first_keys, at);
  SetView(segment.v, options.value_dim != 0 ? kK : kV, first_keys, at);
  SetView(segment.out, kOut, sequence, at);
  Scoring& scoring = segment.scoring;
  for (const auto& [role, view] : {std::pair(kBias, &scoring.bias), {kMask, &scoring.mask}}) {
    *view = {};
    if (at[role] == nullptr) continue;
    const Tensor& tensor = *call_.Find(role);
    const auto [batch, head, row, key] = tensor.strides;
    const DType dtype = tensor.spec.dtype;
    *view = {static_cast<std::byte*>(at[role]) + sequence * batch * SizeOf(dtype),
             dtype,
             batch,
             head,
             row,
             key};
  }
  if (options.dropout != 0) {
    scoring.dropout.origin =
        Dropout::Of(options.dropout, seed, options.first_sequence + sequence, options.first_head)
            .origin;
  }
  if (!call_.kv_lens().empty()) {
    segment.kv_len = static_cast<int32_t>(call_.kv_lens()[sequence]);
    scoring.band.sink_end = Min(scoring.band.sink_end, segment.kv_len);
  }
}

template <typename Void>
void Plan::SetView(TensorView<Void>& view, Role role, int64_t sequence, const Addresses& at) const {
  if (at[role] == nullptr) return;
  const Tensor& tensor = *call_.Find(role);
  const auto [batch, token, head, column] = tensor.strides;
  int64_t first = sequence * batch;
  if (call_.forward().ragged()) {
    const AttentionOptions& options = call_.forward().spec().options;
    const bool of_keys = role == kK || role == kV || role == kDk || role == kDv;
    first = (of_keys ? options.cu_seqlens_k : options.cu_seqlens_q)[sequence] * token;
  }
  view = {static_cast<std::byte*>(at[role]) + first * SizeOf(tensor.spec.dtype), batch, token,
          head};
}

}  // namespace attnd::c
