// Chooses a device for each request.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/scheduler/device.h"
#include "server/scheduler/job.h"

namespace attnd {

// Thread-safe. Outlives its jobs.
class Scheduler {
 public:
  // At least one device.
  explicit Scheduler(std::vector<std::unique_ptr<Device>> devices) : devices_(std::move(devices)) {}

  // Tries the devices that reach `inputs`, of which there is one at least, from the one whose jobs
  // hold the least memory; equals take turns. Fails as Job::Admit() does, and with INVALID_ARGUMENT
  // only when every device does.
  absl::StatusOr<std::unique_ptr<Job>> Admit(const Operation& operation, const TaskOptions& options,
                                             const JobInputs& inputs = {});

  const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }

 private:
  const std::vector<std::unique_ptr<Device>> devices_;
  std::atomic<size_t> turn_ = 0;
};

}  // namespace attnd
