#include "server/scheduler/scheduler.h"

#include <algorithm>

namespace attnd {

absl::StatusOr<std::unique_ptr<Job>> Scheduler::Admit(const Operation& operation,
                                                      const TaskOptions& options,
                                                      const JobInputs& inputs) {
  const size_t count = devices_.size();
  const size_t first = turn_.fetch_add(1, std::memory_order_relaxed);
  const auto device = [&](size_t place) -> Device& { return *devices_[(first + place) % count]; };

  std::vector<std::pair<int64_t, size_t>> loads;  // {bytes in use, place}
  loads.reserve(count);
  for (size_t place = 0; place < count; ++place) {
    if (!device(place).Reaches(inputs.gpu)) continue;
    loads.emplace_back(device(place).request_memory().usage().used_bytes, place);
  }
  std::ranges::sort(loads);

  absl::Status refusal;
  for (const auto& [bytes, place] : loads) {
    absl::StatusOr<std::unique_ptr<Job>> job =
        Job::Admit(device(place), operation, options, inputs);
    if (job.ok()) return job;
    if (refusal.ok() || absl::IsInvalidArgument(refusal)) refusal = job.status();
  }
  return refusal;
}

}  // namespace attnd
