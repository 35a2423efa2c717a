// Opens the devices that --device names.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/worker/backend.h"

namespace attnd {

inline constexpr const char* kDeviceSyntax =
    "auto, cpu, cuda, or a list such as cuda:0,1 or cpu,cpu";

// Returns whether OpenBackends() can read `text`. The devices need not exist.
bool NamesDevices(const std::string& text);

// `devices` is one of:
//   auto          Every usable GPU. Where there is none, the CPU, and the log says why.
//   cuda          Every usable GPU. Where there is none, an error.
//   cuda:0,1      These GPUs, all of them or an error.
//   cpu           The CPU.
// A device that is named twice ("cuda:0,0", "cpu,cpu") becomes two independent ones. CPUs and GPUs
// never mix, so a request's bits don't depend on where there was room.
//
// With auto or cuda, a GPU that is there but can't be opened gets a warning in the log, and counts
// in `unusable_gpus`.
absl::StatusOr<std::vector<std::unique_ptr<Backend>>> OpenBackends(const std::string& devices,
                                                                   BackendOptions options,
                                                                   int* unusable_gpus = nullptr);

}  // namespace attnd
