#pragma once

#include <cstdint>

namespace attnd {

// A ProcessUsage says what this process takes of its host.
struct ProcessUsage {
  // The sizes are 0 if /proc can't be read.
  static ProcessUsage Measure();

  double cpu_seconds = 0;  // Since the start, in user and system mode together.
  int64_t resident_bytes = 0;
  int64_t virtual_bytes = 0;
};

}  // namespace attnd
