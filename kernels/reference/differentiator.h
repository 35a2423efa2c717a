// The gradients of ordinary attention, one KV head of one sequence at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "attnd/kernels/backward_reference.h"
#include "kernels/core/dimensions.h"

namespace attnd::reference {

// One KV head's share of one gradient: `tokens` runs of `width` elements.
struct GradientShare {
  int64_t first = 0;         // Where the first run lies in the dense tensor ...
  int64_t token_stride = 0;  // ... and how far the next is from it.
  int64_t width = 0;
  std::vector<double> exact;
  double rounding_error = 0;  // E
  double magnitude = 0;       // A

  int64_t DenseIndex(int64_t i) const { return first + i / width * token_stride + i % width; }
};

// What some KV heads add to a run of dbias: exactly, on absolute values, and with every step
// rounded.
struct BiasShare {
  int64_t first = 0;  // Where the run lies in the dense tensor.
  std::vector<double> exact, absolute, rounded;
};

struct HeadGradients {
  PerGradient<GradientShare> shares;  // Its dbias is empty, since other KV heads may add to that.
  BiasShare bias;
  double max_score = 0;
  bool may_be_nan = false;  // An input is not finite, or a score is past float32's range.
};

// `head` is sequence * kv_heads + KV head. E and A are left 0 unless `with_slack`.
HeadGradients Differentiate(const BackwardProblem& problem, const BackwardBuffers& buffers,
                            const Dimensions& dims, int64_t head, bool with_slack);

}  // namespace attnd::reference
