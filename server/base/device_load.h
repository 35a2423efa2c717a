#pragma once

#include <cstdint>
#include <optional>

namespace attnd {

// A DeviceLoad says what all processes together take of a GPU. It lacks what the driver won't tell.
struct DeviceLoad {
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> used_memory_bytes;
  std::optional<double> utilization;  // The share of the time in which some kernel ran, 0 to 1.
};

}  // namespace attnd
