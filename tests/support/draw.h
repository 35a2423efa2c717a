// Seeded draws of shapes and option combinations.
#pragma once

#include <cstdint>

#include "tests/support/case.h"

namespace attnd::test {

struct DrawLimits {
  int64_t max_length = 400;
  int64_t max_head_dim = 256;
  bool wide = false;  // If set, a head dim is past 256, whatever the limit above.
};

// Any dtype, GQA ratio and head dims, ragged or not, with lengths from 0. Even seeds use only the
// options of the GPU's plain kernels: causal, window, sink tokens, sinks, offsets and a positive
// scale. Odd seeds use all.
Case DrawCase(uint64_t seed, const DrawLimits& limits = {});

}  // namespace attnd::test
