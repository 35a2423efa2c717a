// Inputs are the tensors of one request. They are read from files, or drawn at random.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/client/client.h"
#include "client/cli/tensor_io/tensor_file.h"

namespace attnd::cli {

// A RandomShape describes random inputs. In a ragged request, cu_seqlens give the batch and the
// lengths instead.
struct RandomShape {
  int64_t batch = 1;
  int64_t q_len = 256;
  std::optional<int64_t> kv_len;  // The default is q_len.
  int64_t heads = 8;
  std::optional<int64_t> kv_heads;  // The default is heads.
  int64_t head_dim = 128;
  std::optional<int64_t> value_dim;  // The default is head_dim.
  uint64_t seed = 0;
};

// Each tensor comes from exactly one source.
struct InputOptions {
  // If this is set, q, k and v are drawn from the standard normal distribution.
  std::optional<RandomShape> random;
  // This names a .npz or .safetensors file, whose tensors have names of kInputNames.
  std::string archive_path;
  // This gives a file for each of those names.
  std::map<std::string, TensorSource> sources;
  // The files hold q, k and v in this layout. It is one of kLayouts, or empty for the wire's.
  std::string layout;
  // q, k and v are converted to this dtype, and a float64 bias then becomes float32. Without it,
  // files keep their dtype and random inputs are bfloat16.
  std::optional<DType> dtype;
  AttentionOptions attention;
  // If this is FP8, random k and v are values that a cache in FP8 keeps as they are.
  std::optional<DType> kv_dtype;
};

// Draws a tensor from the standard normal distribution. An error's message calls it `name`.
absl::StatusOr<client::Tensor> DrawTensor(const TensorSpec& spec, const char* name,
                                          std::mt19937_64& random);

class Inputs {
 public:
  // Fails with INVALID_ARGUMENT unless the tensors make a valid request. The message names the file
  // and the cause.
  static absl::StatusOr<Inputs> Create(const InputOptions& options);

  // The request points into this object's tensors.
  const client::Request& request() const { return request_; }
  const Problem& problem() const { return problem_; }
  // q had this layout in its file, and out is saved in the same one.
  const std::string& q_layout() const { return q_layout_; }
  // Each warning names a way in which the files may mean another request than this one.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  using Tensors = std::map<std::string, client::Tensor>;

  Inputs(Tensors tensors, client::Request request, Problem problem)
      : tensors_(std::move(tensors)), request_(std::move(request)), problem_(std::move(problem)) {}

  Tensors tensors_;
  client::Request request_;
  Problem problem_;
  std::string q_layout_;
  std::vector<std::string> warnings_;
};

}  // namespace attnd::cli
