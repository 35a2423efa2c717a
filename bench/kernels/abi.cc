// This is a C interface to attnd::kernels. Through it, attnd_kernels.py runs the kernels on
// PyTorch's own tensors, in the same process as their peers.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "attnd/kernels/backward_problem.h"
#include "attnd/kernels/backward_reference.h"
#include "attnd/kernels/cpu.h"
#include "attnd/kernels/problem.h"
#include "attnd/kernels/status_macros.h"
#ifdef ATTND_HAVE_CUDA
#include "attnd/kernels/cuda.h"
#endif

namespace attnd {
namespace {

constexpr int64_t kPageStrideBytes = 256;  // The server uses the same stride.

// An Array is a dense tensor. _Array in attnd_kernels.py mirrors it.
struct Array {
  const char* dtype;  // This is null for a tensor that is absent.
  int64_t rank;
  int64_t shape[4];
  void* data;

  std::optional<TensorSpec> Spec() const {
    const std::optional<DType> type = ParseDType(dtype != nullptr ? dtype : "");
    return type ? std::optional(TensorSpec{*type, {shape, shape + rank}}) : std::nullopt;
  }

  template <typename T>
  std::vector<T> List() const {  // The array must have rank 1.
    return std::vector<T>(static_cast<T*>(data), static_cast<T*>(data) + shape[0]);
  }
};

// A Call holds the arguments of one run. _Call in attnd_kernels.py mirrors it.
struct Call {
  const char* backend;  // "cpu", "cuda" or "cuda_portable"
  const char* dtype;
  int64_t threads;
  int64_t batch, q_len, kv_len, heads, kv_heads, head_dim, value_dim;
  int64_t causal, window_left;
  double softcap;
  const int64_t* cu_seqlens;  // This is null, or has batch + 1 entries for both q and k.
  const void *q, *k, *v;      // Where v equals k, it is the first columns of k.
  void* out;
  float* lse;
  // The table is [batch, pages of a sequence], or null. With a table, k and v point into a pool of
  // pages.
  const int32_t* page_table;
  int64_t pool_bytes;
  void* scratch;
  int64_t scratch_bytes;
  const void* dout;  // This is null for the forward pass. The backward pass reads out and lse.
  void *dq, *dk, *dv;
  int64_t deterministic;
  Array bias, mask;
  const int32_t* host_page_table;
  // Unless this is null, each sequence is a segment with this many keys, as a step on its own cache
  // is.
  const int64_t* kv_lens;
  double dropout;                                              // Its seed is 0.
  const float *page_scales, *scales;                           // These are for FP8; see Buffers.
  Array key_ranges, block_mask, key_indices, refused_indices;  // The blocks have the default size.
};

absl::StatusOr<Problem> MakeProblem(const Call& call) {
  const std::optional<DType> dtype = ParseDType(call.dtype);
  if (!dtype) return absl::InvalidArgumentError(std::string("unknown dtype ") + call.dtype);
  const auto tensor = [&](int64_t length, int64_t heads, int64_t dim) {
    return call.cu_seqlens != nullptr ? TensorSpec{*dtype, {length, heads, dim}}
                                      : TensorSpec{*dtype, {call.batch, length, heads, dim}};
  };
  ProblemSpec spec = {.q = tensor(call.q_len, call.heads, call.head_dim),
                      .k = tensor(call.kv_len, call.kv_heads, call.head_dim),
                      .v = tensor(call.kv_len, call.kv_heads, call.value_dim),
                      .bias = call.bias.Spec(),
                      .mask = call.mask.Spec(),
                      .options = {.causal = call.causal != 0,
                                  .window_left = call.window_left,
                                  .softcap = call.softcap,
                                  .dropout = call.dropout,
                                  .seed = 0},
                      .key_ranges = call.key_ranges.Spec(),
                      .block_mask = call.block_mask.Spec(),
                      .key_indices = call.key_indices.Spec()};
  if (call.v == call.k) {
    spec.v = {};
    spec.options.value_dim = call.value_dim;
  }
  if (call.cu_seqlens != nullptr) {
    spec.options.cu_seqlens_q.assign(call.cu_seqlens, call.cu_seqlens + call.batch + 1);
    spec.options.cu_seqlens_k = spec.options.cu_seqlens_q;
  }
  return Problem::Create(std::move(spec));
}

Buffers BuffersOf(const Call& call) {
  const auto pool_pages = call.pool_bytes / kPageStrideBytes;
  return {.q = call.q,
          .k = call.k,
          .v = call.v,
          .bias = call.bias.data,
          .mask = call.mask.data,
          .out = call.out,
          .lse = call.lse,
          .page_table = {call.page_table, CeilDiv<int64_t>(call.kv_len, kPageTokens),
                         static_cast<int32_t>(pool_pages), call.host_page_table},
          .page_stride_bytes = kPageStrideBytes,
          .page_scales = call.page_scales,
          .scales = call.scales,
          .key_ranges = call.key_ranges.data,
          .block_mask = call.block_mask.data,
          .key_indices = call.key_indices.data,
          .refused_indices = static_cast<int32_t*>(call.refused_indices.data)};
}

// Keeps one engine for each `key`, to the end of the process.
template <typename Engine>
absl::StatusOr<Engine*> EngineFor(int64_t key, const typename Engine::Options& options) {
  static auto& engines = *new std::map<int64_t, std::unique_ptr<Engine>>;
  std::unique_ptr<Engine>& engine = engines[key];
  if (engine == nullptr) {
    ATTND_ASSIGN_OR_RETURN(engine, Engine::Create(options));
  }
  return engine.get();
}

template <typename Engine>
absl::Status RunBackward(Engine& engine, std::vector<BackwardSegment> segments,
                         absl::FunctionRef<std::byte*(int64_t bytes)> scratch) {
  std::vector<int64_t> offsets = {0};
  for (const BackwardSegment& segment : segments) {
    ATTND_ASSIGN_OR_RETURN(const KernelPlan plan, engine.PlanBackward(segment));
    offsets.push_back(offsets.back() +
                      CeilDiv(plan.scratch_bytes, kScratchAlignment) * kScratchAlignment);
  }
  std::byte* const memory = scratch(offsets.back());
  if (memory == nullptr) return absl::InvalidArgumentError("the scratch memory is too small");
  for (size_t i = 0; i < segments.size(); ++i) segments[i].scratch = memory + offsets[i];
  return engine.RunBackward(segments);
}

template <typename Engine>
absl::Status RunOn(int64_t key, const typename Engine::Options& options, const Call& call) {
  ATTND_ASSIGN_OR_RETURN(Engine* const engine, EngineFor<Engine>(key, options));
  ATTND_ASSIGN_OR_RETURN(const Problem problem, MakeProblem(call));
  if (call.dout != nullptr) {
    ATTND_ASSIGN_OR_RETURN(
        const BackwardProblem backward,
        BackwardProblem::Create({problem.spec(), problem.out_spec(), problem.out_spec(),
                                 problem.lse_spec(), call.deterministic != 0}));
    return RunBackward(
        *engine, backward.Segments({BuffersOf(call), call.dout, call.dq, call.dk, call.dv}),
        [&](int64_t bytes) {
          return static_cast<std::byte*>(bytes <= call.scratch_bytes ? call.scratch : nullptr);
        });
  }
  std::vector<Segment> segments = problem.Segments(BuffersOf(call));
  if (segments.empty()) return absl::OkStatus();
  ATTND_ASSIGN_OR_RETURN(const KernelPlan plan, engine->Plan(segments[0]));
  if (plan.scratch_bytes <= call.scratch_bytes) segments[0].scratch = call.scratch;
  if (call.kv_lens != nullptr) {
    segments.resize(call.batch, Segment(segments[0]));
    for (int32_t i = 0; i < call.batch; ++i) {
      segments[i].sequences = {i, i + 1};
      segments[i].kv_len = static_cast<int32_t>(call.kv_lens[i]);
    }
  }
  return engine->Run(segments);
}

absl::Status Run(const Call& call) {
  const std::string backend = call.backend;
  if (backend == "cpu") {
    return RunOn<CpuAttention>(call.threads, {.threads = static_cast<int>(call.threads)}, call);
  }
#ifdef ATTND_HAVE_CUDA
  if (const bool portable = backend == "cuda_portable"; portable || backend == "cuda") {
    return RunOn<CudaAttention>(portable ? 1 : 0, {.force_portable = portable}, call);
  }
#endif
  return absl::InvalidArgumentError("this build has no backend named " + backend);
}

// A GradientCall holds the arguments of one run on the CPU. _GradientCall in attnd_kernels.py
// mirrors it.
struct GradientCall {
  const char* step;  // "forward", "backward", or "reference", whose gradients are float64.
  int64_t threads, causal, window_left, window_right, sink_tokens;
  double scale, softcap;
  Array q, k, v, bias, mask, q_offset, k_offset, alibi_slopes, sinks, cu_seqlens_q, cu_seqlens_k;
  Array dout, out, lse, dq, dk, dv, dsinks;
};

absl::StatusOr<BackwardProblem> MakeProblem(const GradientCall& call) {
  for (const Array* array : {&call.q, &call.k, &call.v, &call.dout, &call.out, &call.lse}) {
    if (!array->Spec()) return absl::InvalidArgumentError("a tensor has an unknown dtype");
  }
  const AttentionOptions options = {.scale = call.scale,
                                    .causal = call.causal != 0,
                                    .q_offset = call.q_offset.List<int64_t>(),
                                    .k_offset = call.k_offset.List<int64_t>(),
                                    .window_left = call.window_left,
                                    .window_right = call.window_right,
                                    .sink_tokens = call.sink_tokens,
                                    .softcap = call.softcap,
                                    .alibi_slopes = call.alibi_slopes.List<float>(),
                                    .sinks = call.sinks.List<float>(),
                                    .cu_seqlens_q = call.cu_seqlens_q.List<int64_t>(),
                                    .cu_seqlens_k = call.cu_seqlens_k.List<int64_t>()};
  return BackwardProblem::Create({{*call.q.Spec(), *call.k.Spec(), *call.v.Spec(), call.bias.Spec(),
                                   call.mask.Spec(), options},
                                  *call.dout.Spec(),
                                  *call.out.Spec(),
                                  *call.lse.Spec()});
}

// Returns scratch memory that is kept between calls, as a pool would keep it.
std::byte* HostScratch(int64_t bytes) {
  struct alignas(kScratchAlignment) Unit {
    std::byte bytes[kScratchAlignment];
  };
  static auto& units = *new std::vector<Unit>;
  units.resize(std::max<size_t>(units.size(), bytes / kScratchAlignment + 1));
  return units.front().bytes;
}

absl::Status Run(const GradientCall& call) {
  ATTND_ASSIGN_OR_RETURN(const BackwardProblem problem, MakeProblem(call));
  const auto floats = [](const Array& array) { return static_cast<float*>(array.data); };
  const BackwardBuffers buffers = {
      {call.q.data, call.k.data, call.v.data, call.bias.data, call.mask.data,
       floats(call.alibi_slopes), floats(call.sinks), call.out.data, floats(call.lse)},
      call.dout.data,
      call.dq.data,
      call.dk.data,
      call.dv.data,
      floats(call.dsinks)};
  const std::string step = call.step;
  if (step == "reference") {
    const ReferenceGradients exact = ComputeReferenceGradients(problem, buffers);
    std::ranges::copy(exact.dq, static_cast<double*>(call.dq.data));
    std::ranges::copy(exact.dk, static_cast<double*>(call.dk.data));
    std::ranges::copy(exact.dv, static_cast<double*>(call.dv.data));
    std::ranges::copy(exact.dsinks, static_cast<double*>(call.dsinks.data));
    return absl::OkStatus();
  }
  ATTND_ASSIGN_OR_RETURN(
      CpuAttention* const cpu,
      EngineFor<CpuAttention>(call.threads, {.threads = static_cast<int>(call.threads)}));
  return step == "forward" ? cpu->Run(problem.forward().Segments(buffers.forward))
                           : RunBackward(*cpu, problem.Segments(buffers), HostScratch);
}

const char* MessageOf(const absl::Status& status) {
  static auto& message = *new std::string;
  if (status.ok()) return nullptr;
  message = status.ToString();
  return message.c_str();
}

}  // namespace
}  // namespace attnd

// Each returns null, or an error message that is valid until the next call. GPU work is queued on
// the default stream of device 0.
extern "C" const char* AttndRun(const void* call) {
  return attnd::MessageOf(attnd::Run(*static_cast<const attnd::Call*>(call)));
}

extern "C" const char* AttndRunGradients(const void* call) {
  return attnd::MessageOf(attnd::Run(*static_cast<const attnd::GradientCall*>(call)));
}
