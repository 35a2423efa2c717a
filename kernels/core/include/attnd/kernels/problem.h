// Describes an attention problem as a caller states it, and validates it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels/dtype.h"
#include "attnd/kernels/segment.h"

namespace attnd {

inline constexpr int64_t kMaxHeadDim = 576;
inline constexpr int64_t kMaxHeads = 1 << 16;
inline constexpr int64_t kMaxBatch = 1 << 29;
inline constexpr int64_t kMaxOffset = int64_t{1} << 40;
inline constexpr int64_t kMaxTensorBytes = int64_t{1} << 48;  // Sums of sizes then can't wrap.
inline constexpr int64_t kUnbounded = -1;
inline constexpr int64_t kDefaultBlockSize = 128;
inline constexpr int64_t kMaxBlockMaskBytes = INT32_MAX;
inline constexpr int64_t kMaxKeyIndices = 1 << 20;  // In one list.

// Describes a dense row-major array, without its data.
struct TensorSpec {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;

  bool operator==(const TensorSpec&) const = default;
};

// Returns the size of a tensor's data. This is the one place where an untrusted shape is multiplied
// out. It fails on a negative axis or past kMaxTensorBytes, with `name` in the message.
absl::StatusOr<int64_t> ByteSize(const TensorSpec& spec, std::string_view name);

// These let other code word its refusals as a problem's validation does.
absl::Status CheckRange(std::string_view field, int64_t value, int64_t least, int64_t most);
std::string ShapeText(std::span<const int64_t> shape);

// Each field means what its namesake in proto/attnd/v1/options.proto does.
struct AttentionOptions {
  std::optional<double> scale;
  bool causal = false;
  std::vector<int64_t> q_offset;
  std::vector<int64_t> k_offset;
  int64_t window_left = kUnbounded;
  int64_t window_right = kUnbounded;
  int64_t sink_tokens = 0;
  double softcap = 0;
  std::vector<float> alibi_slopes;
  std::vector<float> sinks;
  std::vector<int64_t> cu_seqlens_q;
  std::vector<int64_t> cu_seqlens_k;
  double dropout = 0;
  std::optional<uint64_t> seed;
  int64_t first_sequence = 0;
  int64_t first_head = 0;
  int64_t value_dim = 0;
  std::vector<float> q_scale;
  std::vector<float> k_scale;
  std::vector<float> v_scale;
  int64_t block_size = kDefaultBlockSize;
  int64_t block_offset = 0;
};

struct ProblemSpec {
  TensorSpec q;  // [batch, q_len, heads, d]; a ragged problem has no batch axis.
  TensorSpec k;  // [batch, kv_len, kv_heads, d]
  TensorSpec v;  // [batch, kv_len, kv_heads, dv]; with options.value_dim, no shape.
  std::optional<TensorSpec> bias;  // Broadcasts to [batch, heads, q_len, kv_len].
  std::optional<TensorSpec> mask;
  AttentionOptions options;
  // The sparse patterns mean what their namesakes in proto/attnd/v1/attention.proto do.
  std::optional<TensorSpec> key_ranges;   // [batch, q_len, 2]
  std::optional<TensorSpec> block_mask;   // Broadcasts to [batch, heads, row blocks, key blocks].
  std::optional<TensorSpec> key_indices;  // [batch, q_len, kv_heads or 1, n]
};

// Gives the size of each tensor's data. A tensor that is absent has size 0.
struct TensorBytes {
  int64_t q = 0, k = 0, v = 0, bias = 0, mask = 0, alibi_slopes = 0, sinks = 0, out = 0, lse = 0;
  int64_t scales = 0, key_ranges = 0, block_mask = 0, key_indices = 0;
  int64_t refused_indices = 0;  // This is neither an input nor an output.

  int64_t inputs() const {
    return q + k + v + bias + mask + alibi_slopes + sinks + scales + key_ranges + block_mask +
           key_indices;
  }
  int64_t outputs() const { return out + lse; }
};

// Says where each dense tensor lies, in the memory of the device that will run the problem.
struct Buffers {
  const void* q = nullptr;
  const void* k = nullptr;
  const void* v = nullptr;
  const void* bias = nullptr;
  const void* mask = nullptr;
  const float* alibi_slopes = nullptr;  // The values of AttentionOptions::alibi_slopes.
  const float* sinks = nullptr;         // The values of AttentionOptions::sinks.
  void* out = nullptr;
  float* lse = nullptr;
  // With a page table, k and v are dense pages of [kPageTokens, kv_heads, dim]. Page n of each
  // starts n * page_stride_bytes after it, so pages may lie at any multiple of that stride.
  PageTable page_table;
  int64_t page_stride_bytes = 0;
  // If this is set, the pages of k and v hold FP8 codes, whatever the problem's dtype. It then
  // points at the scales of page 0; see Fp8Inputs::kPages.
  const float* page_scales = nullptr;
  const float* scales = nullptr;  // The values of Problem::scales().
  const void* key_ranges = nullptr;
  const void* block_mask = nullptr;
  const void* key_indices = nullptr;
  // With key_indices, the caller fills this with a kNoKey for each sequence. After the run, one
  // that holds anything else is an index out of range, and that sequence's result is void.
  int32_t* refused_indices = nullptr;
};

// A ProblemSpec that is known to be valid.
class Problem {
 public:
  // Fails with INVALID_ARGUMENT, naming the field, the value received and what was expected.
  static absl::StatusOr<Problem> Create(ProblemSpec spec);

  const ProblemSpec& spec() const { return spec_; }
  const TensorSpec& out_spec() const { return out_; }
  const TensorSpec& lse_spec() const { return lse_; }
  const TensorBytes& bytes() const { return bytes_; }
  bool ragged() const { return !spec_.options.cu_seqlens_q.empty(); }

  // For an FP8 problem, returns the scales of q, k and v as [1 or batch, 3, kv_heads].
  std::span<const float> scales() const { return scales_; }

  // Returns the segments in the order of their rows in memory. If all sequences have equal lengths
  // and offsets, they share one segment. Otherwise each sequence that has a query gets its own.
  //
  // No buffer is read. To plan before memory is reserved, pass PlaceholderBuffers().
  std::vector<Segment> Segments(const Buffers& buffers) const;

  // Returns which keys the queries of one sequence see, without making its segment.
  Band BandOf(int64_t sequence) const;

 private:
  explicit Problem(ProblemSpec spec) : spec_(std::move(spec)) {}

  ProblemSpec spec_;
  TensorSpec out_;
  TensorSpec lse_;
  TensorBytes bytes_;
  std::vector<float> scales_;
};

// Returns the INVALID_ARGUMENT for an index that names none of `kv_len` keys from `first_key` on.
absl::Status IndexOutOfRange(int64_t index, int64_t first_key, int64_t kv_len);

// Puts every tensor at one well-aligned address that must never be read. A plan made with these
// holds for any buffers that are aligned to kScratchAlignment.
Buffers PlaceholderBuffers();

}  // namespace attnd
