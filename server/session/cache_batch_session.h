#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/regions/region_slices.h"
#include "server/session/session.h"
#include "server/wire/cache_batch.h"

namespace attnd {

// A CacheBatchSession runs a request that makes a step on each of many caches.
//
// Each row begins on its cache as a single step does. Neighbouring rows that have begun on the same
// device then form a *run*, which is one job. So the whole batch is one job, unless a row is
// refused or the caches lie on several devices.
class CacheBatchSession final : public OneReplySession {
 public:
  // `response` outlives the session.
  CacheBatchSession(SessionSetup setup, v1::AttendResponse& response)
      : OneReplySession(std::move(setup)), response_(response) {}

  void Receive(const v1::AttendRequest& request) override { Abort(Start(request)); }
  std::optional<absl::Status> Poll() override;

 private:
  struct Row {
    std::unique_ptr<Cache::Step> step;  // Null once the row has failed.
    absl::Status failure;
    std::string cache_id;
  };
  struct Run {
    Range rows;
    std::vector<PagedKeys> pages;
    std::unique_ptr<Job> job;  // Null once the run has failed.
  };
  // One of the request's tensors. It is in the message or a host region, or else on a GPU.
  struct Input {
    std::vector<InputChunk> chunks;
    std::byte* on_gpu = nullptr;
    int64_t row_bytes = 0;  // 0 if all rows share the tensor.
  };

  absl::Status Start(const v1::AttendRequest& request);
  absl::Status Proceed(ParsedRequest& parsed, BegunSteps steps) override;
  // Returns the problem of the first row that has begun, or null if none has.
  const Problem* TakeRows(const CacheBatch& batch, BegunSteps steps);
  absl::StatusOr<PerRole<Input>> FindInputs(const ParsedRequest& parsed) const;
  absl::Status ReserveReply() const;
  void StartRuns(const ParsedRequest& parsed, const Problem& like, const PerRole<Input>& inputs);
  absl::Status StartRun(Run& run, const CacheBatch& batch, const Problem& like,
                        const PerRole<Input>& inputs, const TaskOptions& task);
  // Fails the run's rows. The run's job must not be running.
  void Fail(Run& run, const absl::Status& why);
  // Returns whether every run is computed, or has failed and freed its memory.
  bool SettleRuns();
  void FailRowsWithBadIndices(Run& run);
  void ReadOutputs();
  void Respond();

  v1::AttendResponse& response_;
  std::optional<Problem> tensors_;  // Describes the whole batch. Empty if no row has begun.
  RegionSlices slices_;
  std::vector<Row> rows_;
  std::deque<Run> runs_;  // Their jobs go before the steps and the regions that they use.
  absl::Duration upload_time_;
};

}  // namespace attnd
