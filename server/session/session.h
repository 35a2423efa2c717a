// A session is the logic of one call, without gRPC. It takes and gives messages, and never waits.
// One thread uses it at a time. This file holds what all kinds of session share.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/base/caller.h"
#include "server/base/clock.h"
#include "server/base/refusal.h"
#include "server/cache/cache_store.h"
#include "server/cache/step_start.h"
#include "server/job/job.h"
#include "server/metrics/request_stats.h"
#include "server/regions/region_store.h"
#include "server/scheduler/scheduler.h"
#include "server/wire/requests.h"

namespace attnd {

class StreamDirectory;

inline absl::Status ServerStopping() {
  return Refuse(reason::kServerStopping, "the server is stopping");
}

struct SessionLimits {
  int64_t max_message_bytes = 64 << 20;
  int64_t output_chunk_bytes = 1 << 20;
  // These two go to StallTimer.
  absl::Duration stall_timeout = absl::Seconds(30);
  double min_bytes_per_second = 64 << 10;
};

// Everything that a session needs from the server and from its call.
struct SessionSetup {
  Scheduler& scheduler;
  CacheStore& caches;
  const Clock& clock;
  SessionLimits limits;
  std::string request_id;
  Caller caller;
  absl::Time deadline = absl::InfiniteFuture();
  // Returns whether the server is draining, and so refuses a stateless request that arrives now.
  std::function<bool()> takes_only_steps = [] { return false; };
  // Asks for the session to be polled again. It is called as TaskOptions::on_progress is.
  std::function<void()> on_progress = [] {};
  // Says that on_progress is likely within milliseconds, and that the caller cares about
  // microseconds.
  std::function<void()> expect_progress = [] {};
  // Reserves host memory for the request's messages. The session calls it once, before admission.
  std::function<absl::Status(int64_t bytes)> reserve_buffers = [](int64_t) {
    return absl::OkStatus();
  };
  // Reserves host memory for the inputs of a step that has to wait before it begins.
  std::function<absl::Status(int64_t bytes)> reserve_inputs = [](int64_t) {
    return absl::OkStatus();
  };
  DataFields& fields = DataFields::InMessage();
  RegionStore* regions = nullptr;                 // Null on a server that offers no regions.
  StreamDirectory* streams = nullptr;             // If this is null, no lane can join a stream.
  std::shared_ptr<const std::atomic<bool>> held;  // Goes to TaskOptions.
};

class Session {
 public:
  virtual ~Session() = default;

  // Drops the work that has not started, and makes `why` the final status. The first reason stays.
  void Abort(const absl::Status& why);

  // Returns whether the request's steps are waiting to begin.
  bool waits_for_steps() const { return waiting_ != nullptr; }
  // Returns how long they have waited.
  absl::Duration pages_time() const { return pages_time_; }

  // Returns whether this call has joined another call's stream.
  virtual bool is_lane() const { return false; }

  const std::string& request_id() const { return setup_.request_id; }
  // The stats are complete once the final status is OK.
  const RequestStats& stats() const { return stats_; }
  // A batch of caches that ends with OK has parts: each of its jobs, and each row that failed.
  const std::vector<absl::StatusOr<RequestStats>>& parts() const { return parts_; }

 protected:
  explicit Session(SessionSetup setup) : setup_(std::move(setup)), start_(setup_.clock.Now()) {}

  // Begins the request's steps, if it has any, and then calls Proceed(). If a step has to wait, the
  // session keeps a copy of the request, and a later PollSteps() calls Proceed().
  absl::Status Begin(ParsedRequest request);
  // Call this first in each poll. Returns whether the steps are still waiting.
  bool PollSteps();
  virtual absl::Status Proceed(ParsedRequest& request, BegunSteps steps) = 0;

  // Returns the operation of a request that is stateless or a single step. The result is valid for
  // at least as long as `request`.
  absl::StatusOr<Operation> Open(const ParsedRequest& request, BegunSteps steps);
  // Reserves `buffer_bytes` for messages, and makes the job. A step's pages are added to `inputs`.
  absl::Status Admit(const Operation& operation, Priority priority, int64_t buffer_bytes,
                     JobInputs inputs = {});

  TaskOptions MakeTaskOptions(Priority priority) const;
  void AddPartResult(absl::StatusOr<RequestStats> part);

  bool is_step() const { return step_ != nullptr; }
  void DescribeStep(v1::CacheProgress& to) const;

  // Returns the session's or the job's failure, once the request's memory has been freed.
  std::optional<absl::Status> PollFailure();
  // Fails if the job, which is computed, has met a key index out of range.
  absl::Status CheckIndices() const;
  // Takes the job's stats and frees its memory. Call it once all output has been read.
  void Complete(absl::Duration upload_time, absl::Duration download_time);
  // Lets an append take effect, and returns the final status.
  absl::Status Succeed();

  const SessionSetup setup_;
  absl::Time start_;  // When the request, or its header, arrived.
  std::unique_ptr<Cache::Step> step_;
  std::unique_ptr<Job> job_;
  absl::Status error_;
  // A failure carries it. It is empty unless the request names a cache.
  std::string owner_address_;

 private:
  struct Waiting {
    ParsedRequest request;
    std::string inputs;  // The request's chunks point here.
    Pending<BegunSteps> steps;
  };

  std::unique_ptr<Waiting> waiting_;
  absl::Duration pages_time_;
  RequestStats stats_;
  std::vector<absl::StatusOr<RequestStats>> parts_;
};

// A OneReplySession runs one call of Attend, or one request of a batch.
class OneReplySession : public Session {
 public:
  // Returns the kind of session that suits `request`. `response` outlives it.
  static std::unique_ptr<OneReplySession> For(const v1::AttendRequest& request, SessionSetup setup,
                                              v1::AttendResponse& response);

  // Starts the request. Call it first. `request` is not needed afterwards.
  virtual void Receive(const v1::AttendRequest& request) = 0;

  // Returns the final status, once there is one and the request's memory has been freed. If that is
  // OK, the response is complete. Don't call it again after that.
  virtual std::optional<absl::Status> Poll() = 0;

 protected:
  using Session::Session;
};

}  // namespace attnd
