#include "server/metrics/recent_calls.h"

#include <algorithm>
#include <functional>

namespace attnd {
namespace {

RecentCalls::Totals TotalsOf(const EndedCall& call) {
  if (!call.stats) {
    const bool refused = call.code == absl::StatusCode::kResourceExhausted;
    const bool failed = !refused && call.code != absl::StatusCode::kOk;
    return {.calls = 1, .refused = refused ? 1 : 0, .failed = failed ? 1 : 0};
  }
  const RequestStats& stats = *call.stats;
  return {.calls = 1,
          .computed = 1,
          .batch_sizes = stats.batch_size,
          .input_bytes = stats.input_bytes,
          .output_bytes = stats.output_bytes,
          .flops = stats.flops,
          .pages_time = call.pages_time,
          .queue_time = stats.queue_time,
          .upload_time = stats.upload_time,
          .kernel_time = stats.kernel_time,
          .download_time = stats.download_time,
          .total_time = call.duration()};
}

void KeepIfSlow(const EndedCall& call, std::vector<EndedCall>& slowest) {
  if (slowest.size() == RecentCalls::kSlowestCalls) {
    if (call.duration() <= slowest.back().duration()) return;
    slowest.pop_back();
  }
  slowest.insert(
      std::ranges::upper_bound(slowest, call.duration(), std::greater(), &EndedCall::duration),
      call);
}

}  // namespace

void RecentCalls::Totals::Add(const Totals& other) {
  using T = Totals;
  for (const auto count : {&T::calls, &T::refused, &T::failed, &T::computed, &T::batch_sizes,
                           &T::input_bytes, &T::output_bytes}) {
    this->*count += other.*count;
  }
  for (const auto time : {&T::pages_time, &T::queue_time, &T::upload_time, &T::kernel_time,
                          &T::download_time, &T::total_time}) {
    this->*time += other.*time;
  }
  flops += other.flops;
}

absl::Time RecentCalls::PeriodOf(absl::Time time) const {
  return start_ + absl::Floor(std::max(time, start_) - start_, kPeriod);
}

void RecentCalls::Add(const EndedCall& call) {
  const Totals totals = TotalsOf(call);
  const absl::MutexLock lock(&mutex_);
  if (periods_.empty() || call.end >= periods_.back().start + kPeriod) {
    periods_.push_back({.start = PeriodOf(call.end)});
    while (periods_.front().start < PeriodOf(call.end - kMemory)) periods_.pop_front();
  }
  periods_.back().totals.Add(totals);
  KeepIfSlow(call, periods_.back().slowest);
}

RecentCalls::Window RecentCalls::Last(absl::Duration length, absl::Time now) const {
  const absl::Time start = PeriodOf(now - length);
  Window window = {.length = now - start};
  const absl::MutexLock lock(&mutex_);
  for (const Period& period : periods_) {
    if (period.start < start) continue;
    window.totals.Add(period.totals);
    for (const EndedCall& call : period.slowest) KeepIfSlow(call, window.slowest);
  }
  return window;
}

}  // namespace attnd
