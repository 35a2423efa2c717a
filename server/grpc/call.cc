#include "server/grpc/call.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/log.h"
#include "server/base/refusal.h"
#include "server/wire/replies.h"

namespace attnd {
namespace {

// A client gives up by its own clock, which started a little before ours.
constexpr absl::Duration kDeadlineSlack = absl::Milliseconds(20);

// A field that comes several times counts as one list, as in HTTP.
std::string MetadataOf(const grpc::ServerContext& context, const char* name) {
  std::string list;
  for (auto [entry, end] = context.client_metadata().equal_range(name); entry != end; ++entry) {
    list.append(list.empty() ? "" : ",").append(entry->second.data(), entry->second.size());
  }
  return list;
}

}  // namespace

void Call::Listen(CallEnvironment& environment, const Method& method) {
  const std::shared_ptr<Call> owner = method.make_call(environment, method);
  Call* const call = owner.get();
  void* const done = call->Tag([call](bool) { call->cancelled_ = call->context_.IsCancelled(); });
  call->context_.AsyncNotifyWhenDone(done);
  void* const begun = call->Tag([call, done](bool has_client) {
    if (!has_client) {
      delete static_cast<Event*>(done);  // gRPC delivers it only for a call that began.
      return;
    }
    call->OnClient();
    Listen(call->environment_, call->method_);
  });
  environment.service.RequestCall(method.name, call->context_, call->stream_, *environment.queue,
                                  begun);
}

void Call::Poll(QueueWaiter& queue) {
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
    std::unique_ptr<Event> event(static_cast<Event*>(tag));
    event->ok = ok;
    const std::shared_ptr<Call> call = std::move(event->call);
    queue.Note(call->series());
    const bool worth_a_spin = call->serves_steps();
    queue.BeginEvent(worth_a_spin);
    call->Handle(std::move(event));
    queue.EndEvent(worth_a_spin);
  }
}

void Call::Handle(std::unique_ptr<Event> event) {
  {
    const absl::MutexLock lock(&events_mutex_);
    if (std::exchange(handling_, true)) return events_.push_back(std::move(event));
  }
  for (; event; event = NextEvent()) {
    event->handler(event->ok);
    if (self_) Advance();
  }
}

std::unique_ptr<Call::Event> Call::NextEvent() {
  const absl::MutexLock lock(&events_mutex_);
  handling_ = !events_.empty();
  if (!handling_) return nullptr;
  std::unique_ptr<Event> event = std::move(events_.front());
  events_.erase(events_.begin());
  return event;
}

void Call::OnClient() {
  self_ = shared_from_this();
  start_ = environment_.clock.Now();
  parent_ =
      TraceContext::Parse(MetadataOf(context_, "traceparent"), MetadataOf(context_, "tracestate"));
  refusal_ = Accept();
  if (const auto deadline = context_.deadline(); deadline != decltype(deadline)::max()) {
    deadline_ =
        environment_.clock.Now() + absl::FromChrono(deadline - std::chrono::system_clock::now());
  }
  Start();
}

absl::Status Call::AcceptIfAuthenticated() {
  phase_at_start_ = entry_.Accept(MakeWaker());
  return Authenticate();
}

absl::Status Call::AcceptUnlessClosing() {
  ATTND_RETURN_IF_ERROR(AcceptIfAuthenticated());
  return phase_at_start_ >= ServingPhase::kClosing ? ServerStopping() : absl::OkStatus();
}

absl::Status Call::Accept() {
  ATTND_RETURN_IF_ERROR(AcceptUnlessClosing());
  return TakeStream();
}

absl::Status Call::TakeStream() {
  auto lease = environment_.streams.Take(caller_.name, 1);
  if (!lease.ok()) {
    return Refuse(reason::kTooManyStreams, "open calls (max_streams): ", lease.status().message());
  }
  stream_lease_.emplace(*std::move(lease));
  return absl::OkStatus();
}

absl::Status Call::Authenticate() {
  ATTND_ASSIGN_OR_RETURN(caller_, environment_.security.Authenticate(context_));
  return absl::OkStatus();
}

absl::Status Call::ReserveBuffers(int64_t bytes) {
  auto lease = environment_.buffers.Take(caller_.name, bytes);
  if (!lease.ok()) {
    return Refuse(reason::kBuffersFull, "buffers for messages: ", lease.status().message());
  }
  buffer_leases_.push_back(*std::move(lease));
  return absl::OkStatus();
}

void Call::SetAlarm(grpc::Alarm& alarm, absl::Duration delay,
                    std::function<void(bool ok)> handler) {
  const gpr_timespec at =
      gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                   gpr_time_from_micros(absl::ToInt64Microseconds(delay), GPR_TIMESPAN));
  alarm.Set(environment_.queue.get(), at, Tag(std::move(handler)));
}

void Call::SetTimer(absl::Duration delay, std::function<void()> handler) {
  timing_ = true;
  SetAlarm(timer_, delay, [this, handler = std::move(handler)](bool) {
    timing_ = false;
    handler();
  });
}

void Call::CancelTimer() {
  if (timing_) timer_.Cancel();
}

void* Call::Tag(std::function<void(bool ok)> handler) {
  return new Event{shared_from_this(), std::move(handler)};
}

void* Call::FinishTag(std::function<void(bool ok)> handler) {
  self_.reset();
  return Tag(std::move(handler));
}

SessionSetup Call::MakeSessionSetup(std::string request_id) {
  return {.scheduler = environment_.scheduler,
          .caches = environment_.caches,
          .clock = environment_.clock,
          .limits = environment_.limits,
          .request_id = std::move(request_id),
          .caller = caller_,
          .deadline = deadline_,
          .takes_only_steps = [this] { return takes_only_steps(); },
          .on_progress = MakeWaker(),
          .expect_progress = [this] { environment_.waiter->ExpectEvent(); },
          .reserve_buffers = [this](int64_t bytes) { return ReserveBuffers(bytes); },
          .reserve_inputs = [this](int64_t bytes) { return ReserveBuffers(bytes); },
          .fields = fields_,
          .regions = environment_.region_socket.empty() ? nullptr : &environment_.regions,
          .streams = &environment_.open_streams};
}

std::function<void()> Call::MakeWaker() {
  return [weak = weak_from_this()] {
    if (const std::shared_ptr<Call> call = weak.lock()) call->Wake();
  };
}

void Call::Wake() {
  const absl::MutexLock lock(&wake_mutex_);
  if (std::exchange(wake_pending_, true)) return;
  wake_alarm_.Set(environment_.queue.get(), gpr_time_0(GPR_CLOCK_MONOTONIC), Tag([this](bool) {
                    const absl::MutexLock relock(&wake_mutex_);
                    wake_pending_ = false;
                  }));
}

absl::Status Call::Interruption() const {
  if (cancelled_) return ClientGone();
  if (environment_.registry.phase() == ServingPhase::kStopping) return ServerStopping();
  return refusal_;
}

absl::Status Call::ClientGone() const {
  return environment_.clock.Now() + kDeadlineSlack >= deadline_
             ? Refuse(reason::kDeadlinePassed, "the deadline passed")
             : absl::CancelledError("the client cancelled the call, or went away");
}

void Call::EndExchange() {
  start_.reset();
  batch_parent_.reset();
}

void Call::Record(const absl::Status& status, const Session* session) {
  Report(status, session);
  if (!status.ok() || session == nullptr) return RecordRequest(status, nullptr, session);
  if (session->parts().empty()) {
    const bool computed = !session->stats().device.empty();  // A lane computes nothing.
    return RecordRequest(status, computed ? &session->stats() : nullptr, session);
  }
  for (const absl::StatusOr<RequestStats>& part : session->parts()) {
    RecordRequest(part.status(), part.ok() ? &*part : nullptr, session);
  }
}

void Call::RecordRequest(const absl::Status& status, const RequestStats* stats,
                         const Session* session) {
  if (stats != nullptr) environment_.metrics.RecordResult(*stats, caller_.identity);
  environment_.metrics.RecordCall(method_.name, status.code());
  if (absl::IsResourceExhausted(status)) environment_.metrics.RecordRefusal(status);
  // These codes mean a fault of the server's, and no client can cause them at will.
  const bool fault = absl::IsInternal(status) || absl::IsUnknown(status);
  const LogLevel level = fault ? LogLevel::kError : LogLevel::kDebug;
  if (!LogEnabled(level)) return;
  std::vector<LogField> fields = {
      {"request_id", session != nullptr ? session->request_id() : request_id_},
      {"method", method_.name},
      {"caller", caller_.name},
      {"code", absl::StatusCodeToString(status.code())}};
  if (!status.ok()) {
    fields.insert(fields.end(),
                  {{"reason", ReasonOf(status)}, {"error", std::string(status.message())}});
  }
  if (stats != nullptr) {
    fields.insert(fields.end(), {{"device", stats->device},
                                 {"kernel", stats->kernel},
                                 {"batch_size", static_cast<double>(stats->batch_size)},
                                 {"total_seconds", absl::ToDoubleSeconds(stats->total_time)}});
  }
  Log(level, "call ended", fields);
}

void Call::Report(const absl::Status& status, const Session* session) {
  if (session != nullptr && session->is_lane()) return;  // Its stream is reported.
  const absl::Time now = environment_.clock.Now();
  EndedCall call = {.method = method_.name,
                    .request_id = session != nullptr ? session->request_id() : request_id_,
                    .code = status.code(),
                    .start = start_.value_or(now),
                    .end = now};
  if (session != nullptr) call.pages_time = session->pages_time();
  if (!status.ok()) {
    call.reason = ReasonOf(status);
  } else if (session != nullptr) {
    if (!session->stats().device.empty()) call.stats = session->stats();
    call.failed_rows = static_cast<int>(
        std::ranges::count_if(session->parts(), [](const auto& part) { return !part.ok(); }));
  }
  environment_.reporter.Report(std::move(call), caller_.name,
                               batch_parent_ ? batch_parent_ : parent_);
}

grpc::Status Call::ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  if (const std::optional<int> delay = RetryDelayMilliseconds(status)) {
    context_.AddTrailingMetadata("grpc-retry-pushback-ms", absl::StrCat(*delay));
  }
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message()),
          SerializeStatusDetails(status, request_id_)};
}

}  // namespace attnd
