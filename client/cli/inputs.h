// The tensors of a request: read from files, or drawn at random.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>

#include "absl/status/statusor.h"
#include "attnd/client/client.h"
#include "client/cli/tensor_file.h"

namespace attnd::cli {

// With cu_seqlens among the options, those give the batch and the lengths.
struct RandomShape {
  int64_t batch = 1;
  int64_t q_len = 256;
  std::optional<int64_t> kv_len;  // Default: q_len.
  int64_t heads = 8;
  std::optional<int64_t> kv_heads;  // Default: heads.
  int64_t head_dim = 128;
  std::optional<int64_t> value_dim;  // Default: head_dim.
  uint64_t seed = 0;
};

// Each tensor comes from exactly one source.
struct InputOptions {
  std::optional<RandomShape> random;  // Standard normal q, k and v.
  std::string archive_path;  // .npz or .safetensors, of tensors named q, k, v, bias and mask.
  std::map<std::string, TensorSource> sources;  // By those names.
  std::string layout;  // Of q, k and v in the files: one of kLayouts, or empty for the wire's.
  // For q, k and v. Default: that of the files, or bfloat16. A float64 bias becomes float32 with
  // it, and any other bias keeps its precision.
  std::optional<DType> dtype;
  AttentionOptions attention;
};

// Standard normal. `name` goes into an error's message.
absl::StatusOr<client::Tensor> DrawTensor(const TensorSpec& spec, const char* name,
                                          std::mt19937_64& random);

class Inputs {
 public:
  // Fails with INVALID_ARGUMENT, naming the file and the cause, unless they make a valid request.
  static absl::StatusOr<Inputs> Create(const InputOptions& options);

  // Points into this object's tensors.
  const client::Request& request() const { return request_; }
  const Problem& problem() const { return problem_; }
  // How q came, and so how out is saved.
  const std::string& q_layout() const { return q_layout_; }
  // Empty, unless the files make a valid request that was probably not meant.
  const std::string& warning() const { return warning_; }

 private:
  using Tensors = std::map<std::string, client::Tensor>;

  Inputs(Tensors tensors, client::Request request, Problem problem)
      : tensors_(std::move(tensors)), request_(std::move(request)), problem_(std::move(problem)) {}

  Tensors tensors_;
  client::Request request_;
  Problem problem_;
  std::string q_layout_;
  std::string warning_;
};

}  // namespace attnd::cli
