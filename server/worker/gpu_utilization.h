#pragma once

#include <optional>
#include <string_view>

namespace attnd {

// Returns the share of the last moment in which a GPU ran some kernel. `uuid` holds its 16 bytes.
// Returns nothing without the driver's management library, NVML, and for a slice of a GPU (MIG).
std::optional<double> GpuUtilization(std::string_view uuid);

}  // namespace attnd
