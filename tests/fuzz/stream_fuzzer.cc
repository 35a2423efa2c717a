// The stream's state machine. The input is a row of events for two streams that share a device:
// what their clients send and read, when launches end, what fails, and how time passes.

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "server/session/stream_session.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/requests.h"
#include "tests/server/support/fakes.h"
#include "tests/server/support/messages.h"

namespace attnd::test {
namespace {

constexpr int kMostEvents = 64;
constexpr SessionLimits kLimits = {.output_chunk_bytes = 1001};

// One request: its session, perhaps a lane, and a client that knows what it has sent.
class Stream {
 public:
  Stream(Rig& rig, bool with_lanes)
      : setup_{.scheduler = *rig.scheduler,
               .caches = *rig.caches,
               .clock = rig.clock,
               .limits = kLimits,
               .streams = &directory_},
        session_(setup_),
        with_lanes_(with_lanes) {}

  // Says whether the next events happen on the lane, for as long as there is one to use.
  void PreferLane(bool prefer) { prefers_lane_ = prefer; }

  void SendHeader(Choices& choices) {
    v1::AttendStreamRequest header;
    DrawHeader(choices, header);
    if (!session_.awaits_header()) return Send(header, /*is_valid=*/false);
    header.set_with_lanes(with_lanes_);
    const absl::StatusOr<ParsedRequest> parsed = ParseHeader(header);
    if (parsed.ok()) case_ = CaseIfSmall(parsed->operation());
    if (case_ && parsed->backward) {
      backward_ = BackwardOf(*case_);
      backward_->bias_gradient = parsed->backward->bias_gradient();
    }
    if (case_ && choices.OneIn(4)) {
      header.mutable_header()->mutable_k()->set_data(Take(Role::kK, std::ssize(case_->k)));
    }
    Send(header, parsed.ok());
    // A large request may be admitted, but would take too long to compute.
    if (!case_) Cancel();
  }

  void SendNextChunk(Role role, int64_t most_bytes) {
    const int64_t offset = sent_bytes_[role];
    Send(Chunk(ToProto(role), offset, Take(role, most_bytes)), !session_.awaits_header());
  }

  void SendEverything() {
    for (const Role role : InputsOf(pass())) {
      if (sent_bytes_[role] < std::ssize(Input(role))) SendNextChunk(role, INT64_MAX);
    }
  }

  // At the wrong offset, past the tensor's end, for an output, or no chunk at all.
  void SendBadChunk(Role role, Choices& choices) {
    int64_t offset = MostlyInteger(sent_bytes_[role] + choices.Below(3) - 1, choices);
    // With lanes, a chunk may come early.
    if (with_lanes_ && offset > sent_bytes_[role] && offset < std::ssize(Input(role))) {
      offset = sent_bytes_[role];
    }
    const size_t bytes = offset == sent_bytes_[role] ? Input(role).size() - offset + 1 : 1;
    v1::AttendStreamRequest message = Chunk(ToProto(role), offset, std::string(bytes, 'x'));
    if (choices.OneIn(4)) message.mutable_chunk()->set_role(ToProto(*OutputsOf(pass()).begin()));
    if (choices.OneIn(4)) message.Clear();
    Send(message, /*is_valid=*/false);
  }

  void EndInput() {
    if (std::exchange(input_ended_, true)) return;
    must_fail_ |= !case_;
    for (const Role role : InputsOf(pass()))
      must_fail_ |= sent_bytes_[role] < std::ssize(Input(role));
    if (lane_) lane_->EndInput();
    session_.EndInput();
  }

  void Cancel() {
    must_fail_ = true;
    call().Abort(absl::CancelledError("by the client"));
  }

  bool Read() {
    v1::AttendStreamResponse reply;
    if (!call().NextReply(reply)) return false;
    if (!reply.accepted().lane_key().empty()) Join(reply.accepted().lane_key());
    replies_.Add(reply);
    FUZZ_CHECK(!must_fail_ && replies_.in_order);
    FUZZ_CHECK(std::ssize(reply.chunk().data()) <= kLimits.output_chunk_bytes);
    return true;
  }

  // Whether the call has ended. `disturbed` says that the server had a reason to fail it.
  bool Poll(bool disturbed) {
    if (lane_) lane_->Poll();
    const std::optional<absl::Status> status = session_.Poll();
    if (!status) return false;
    FUZZ_CHECK(!lane_ || lane_->Poll().has_value());
    FUZZ_CHECK(!Read() && session_.Poll() == status);
    if (status->ok()) {
      FUZZ_CHECK(!must_fail_ && replies_.stats.has_value() && !HasIndexOutOfRange(*case_));
      FUZZ_CHECK(DifferenceOfReplies().empty());
    } else {
      // Small tensors can have much scratch in the backward pass.
      const bool too_large = backward_ && absl::StrContains(status->message(), "max_request_bytes");
      const bool refused = !replies_.accepted && (absl::IsResourceExhausted(*status) || too_large);
      const bool bad_index =
          case_ && HasIndexOutOfRange(*case_) && absl::IsInvalidArgument(*status);
      FUZZ_CHECK(must_fail_ || disturbed || refused || bad_index);
    }
    return true;
  }

  bool awaits_header() const { return session_.awaits_header(); }
  Pass pass() const { return backward_ ? Pass::kBackward : Pass::kForward; }

 private:
  StreamSession& call() { return prefers_lane_ && lane_ && !replies_.stats ? *lane_ : session_; }

  void Join(const std::string& key) {
    v1::AttendStreamRequest join;
    join.set_join(key);
    lane_.emplace(setup_).Receive(join);
    v1::AttendStreamResponse reply;
    FUZZ_CHECK(lane_->NextReply(reply) && reply.has_accepted());
    if (input_ended_) lane_->EndInput();
  }

  std::string DifferenceOfReplies() const {
    if (!backward_) {
      return BitDifference(*case_, ResultOf(replies_.out, replies_.lse), ComputeDirectly(*case_));
    }
    const Gradients gradients = GradientsOf(replies_.backward.gradients());
    return BitDifference(*backward_, gradients, ComputeDirectly(*backward_));
  }

  std::string_view Input(Role role) const {
    if (!case_) return "";
    const std::vector<InputChunk> inputs =
        backward_ ? WholeInputs(*backward_) : WholeInputs(*case_);
    return std::ranges::find(inputs, role, &InputChunk::role)->data;
  }

  std::string Take(Role role, int64_t most_bytes) {
    std::string data(Input(role).substr(sent_bytes_[role], most_bytes));
    sent_bytes_[role] += std::ssize(data);
    return data;
  }

  void Send(const v1::AttendStreamRequest& message, bool is_valid) {
    if (input_ended_) return;
    must_fail_ |= !is_valid;
    call().Receive(message);
  }

  StreamDirectory directory_;
  const SessionSetup setup_;
  StreamSession session_;
  std::optional<StreamSession> lane_;
  const bool with_lanes_;
  bool prefers_lane_ = false;
  std::optional<Case> case_;
  std::optional<BackwardCase> backward_;  // Of case_.
  PerRole<int64_t> sent_bytes_;
  bool input_ended_ = false;
  bool must_fail_ = false;
  Replies replies_;
};

class Scene {
 public:
  explicit Scene(Choices& choices)
      : choices_(choices),
        rig_({.workers = 1 + choices.Below(2),
              .memory_bytes = 256 << 10,
              .launch_size = {.flops = choices.OneIn(2) ? 1 : 1e12}}) {}

  void Play() {
    for (int i = 0; i < kMostEvents && !choices_.rest().empty(); ++i) {
      const int choice = choices_.Below(16);
      std::optional<Stream>& stream = streams_[choice % 2];
      if (!stream) stream.emplace(rig_, /*with_lanes=*/choice >= 10);
      stream->PreferLane(choice / 2 % 2 == 1);
      if (choices_.OneIn(8)) {
        Misbehave(*stream);
      } else {
        Behave(*stream);
      }
      Poll();
    }
    // Whatever came before, a call whose client does its part ends.
    for (std::optional<Stream>& stream : streams_) {
      if (!stream) continue;
      stream->PreferLane(false);
      stream->SendEverything();
      stream->EndInput();
      rig_.ComputeAll();
      while (stream->Read()) continue;
      FUZZ_CHECK(stream->Poll(disturbed_));
    }
    FUZZ_CHECK(rig_.used_bytes() == 0);  // While the last sessions still exist.
  }

 private:
  Role DrawRole(const Stream& stream) {
    const RoleList inputs = InputsOf(stream.pass());
    const std::span roles(inputs.begin(), inputs.end());
    return roles[choices_.Below(static_cast<int>(roles.size()))];
  }

  void Behave(Stream& stream) {
    if (stream.awaits_header()) return stream.SendHeader(choices_);
    switch (choices_.Below(8)) {
      case 0:
        return stream.SendEverything();
      case 1:
      case 2:
        return EndLaunch(absl::OkStatus());
      case 3:
      case 4:
        return static_cast<void>(stream.Read());
      default:
        const Role role = DrawRole(stream);
        const int64_t unit = choices_.OneIn(2) ? 61 : 1;
        return stream.SendNextChunk(role, unit * choices_.Below(256));
    }
  }

  void Misbehave(Stream& stream) {
    switch (choices_.Below(8)) {
      case 0:
        return stream.EndInput();
      case 1:
        return stream.Cancel();
      case 2:
        return stream.SendHeader(choices_);
      case 3:
        return stream.SendNextChunk(DrawRole(stream), 1);
      case 4:
        return stream.SendBadChunk(DrawRole(stream), choices_);
      case 5:
        disturbed_ = true;
        return rig_.clock.Advance(absl::Seconds(choices_.Below(64)));
      case 6:
        return EndLaunch(DrawFault());
      default:
        rig_.backends.front()->before_copy = [fault = DrawFault()]() mutable {
          return std::exchange(fault, absl::OkStatus());
        };
    }
  }

  absl::Status DrawFault() {
    disturbed_ = true;
    return choices_.OneIn(4) ? absl::UnavailableError("lost") : absl::InternalError("once");
  }

  void EndLaunch(const absl::Status& status) {
    FakeWorker& worker = *rig_.workers[choices_.Below(static_cast<int>(rig_.workers.size()))];
    if (!worker.busy()) return;
    worker.Finish(status.ok() ? rig_.backends.front()->Run(0, worker.work()) : status);
  }

  void Poll() {
    const auto ended = [&](std::optional<Stream>& stream) {
      return !stream || stream->Poll(disturbed_);
    };
    const std::array done = {ended(streams_[0]), ended(streams_[1])};
    if (done[0] && done[1]) FUZZ_CHECK(rig_.used_bytes() == 0);
    for (size_t i = 0; i < done.size(); ++i) {
      if (done[i]) streams_[i].reset();
    }
  }

  Choices& choices_;
  Rig rig_;
  std::array<std::optional<Stream>, 2> streams_;
  bool disturbed_ = false;
};

}  // namespace
}  // namespace attnd::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attnd::test::Choices choices(data, size);
  attnd::test::Scene(choices).Play();
  return 0;
}
