// Reads the options of the C interface, which come as names and lists of numbers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/kernels.h"
#include "attnd/kernels/problem.h"

namespace attnd::c {

struct Options {
  AttentionOptions attention;
  bool deterministic = true;
  std::vector<int64_t> kv_lens;  // These are the sequences' lengths, where k and v lie in pages.
};

// Checks the names, and the kinds and counts of the values. Problem checks the values themselves.
absl::StatusOr<Options> ReadOptions(std::span<const attnd_option> given);

}  // namespace attnd::c
