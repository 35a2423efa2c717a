#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "attnd/kernels/problem.h"
#include "server/scheduler/role.h"
#include "server/session/session.h"
#include "server/session/stall_timer.h"
#include "server/session/stream_transfer.h"
#include "server/wire/messages.h"

namespace attnd {

// A StreamSession runs one call of AttendStream. Its two directions are independent: input is
// always taken at once, except while waits_for_steps(), and output waits on the device until it is
// asked for. Its functions may be called in any order. After a failure it drops all input, and has
// no more replies.
//
// A call whose first message is `join` is a lane. It has no job, and moves another call's chunks.
class StreamSession : public Session {
 public:
  explicit StreamSession(SessionSetup setup);
  StreamSession(const StreamSession&) = delete;
  ~StreamSession() override;

  void Receive(const v1::AttendStreamRequest& message);
  // Says that the client has closed its side.
  void EndInput();

  // Fills in the next reply: `accepted`, a chunk or `stats`. Returns false if none is due.
  bool NextReply(v1::AttendStreamResponse& reply);

  // Returns the final status, once there is one and the request's memory has been freed. Call it
  // after every other function, and again within time_to_stall().
  std::optional<absl::Status> Poll();

  bool awaits_header() const { return phase_ == Phase::kAwaitingHeader; }
  bool is_lane() const override { return is_lane_; }
  absl::Duration time_to_stall() const { return stall_.left(); }

 private:
  enum class Phase {
    kAwaitingHeader,
    kAdmitted,  // `accepted` is due.
    kRunning,
    kAnswered,  // `stats` has left, and the job is gone.
  };

  absl::Status ReceiveHeader(const v1::AttendStreamRequest& message);
  absl::Status Proceed(ParsedRequest& parsed, BegunSteps steps) override;
  absl::Status Join(const v1::AttendStreamRequest& message);
  absl::Status ReceiveChunk(const v1::AttendStreamRequest& message);
  void FillAccepted(v1::AttendStreamResponse& reply) const;
  // Returns the transfer's progress. Its failure and the bytes that it has moved then count.
  StreamTransfer::Progress CatchUp();
  std::optional<absl::Status> PollLane();

  Phase phase_ = Phase::kAwaitingHeader;
  bool with_lanes_ = false;
  bool is_lane_ = false;
  bool input_ended_ = false;
  StallTimer stall_;
  int64_t moved_bytes_ = 0;  // What stall_ has been told of.
  PerRole<std::optional<TensorSpec>> output_specs_;
  std::shared_ptr<StreamTransfer> transfer_;  // Null until the first message has been accepted.
  std::string lane_key_;
};

}  // namespace attnd
