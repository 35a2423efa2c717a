// One gRPC call on the completion queue: its lifetime, its events and its end.
#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/server_context.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/admission/shared_budget.h"
#include "server/grpc/call_registry.h"
#include "server/grpc/pacer.h"
#include "server/grpc/queue_waiter.h"
#include "server/grpc/service.h"
#include "server/grpc/wire_fields.h"
#include "server/metrics/metrics.h"
#include "server/security/security.h"
#include "server/session/session.h"
#include "server/session/stream_transfer.h"
#include "server/store/hand_over.h"
#include "server/traces/call_reporter.h"

namespace attnd {

// A CallEnvironment holds what all calls share.
struct CallEnvironment {
  Scheduler& scheduler;
  CacheStore& caches;
  SavedContexts& saved;
  HandOver& hand_over;
  Metrics& metrics;
  CallReporter& reporter;
  const Clock& clock;
  const Security& security;
  SessionLimits limits;
  SharedBudget streams;
  SharedBudget buffers;
  // How long a unary message may take to arrive before it has to reserve the largest size.
  absl::Duration unreserved_time;
  std::string advertised_address;
  std::shared_ptr<ReplyPool> replies;
  // The socket's path is empty on a server that offers no regions.
  std::string region_socket;
  int64_t max_region_bytes = 0;
  bool offers_cuda_ipc = false;
  RegionStore regions;
  StreamDirectory open_streams;
  AsyncServices service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<QueueWaiter> waiter;
  std::atomic<int> unanswered_calls = 0;  // Counts only calls of one message and one reply.
  Pacer pacer;
  CallRegistry registry;
};

class Call;

// One gRPC method, and the kind of Call that serves it. Each has static storage.
struct Method {
  const char* name;
  std::shared_ptr<Call> (*make_call)(CallEnvironment&, const Method&);
  bool lists_failures = false;  // Its metrics show the usual failures from the start, at zero.
};

// A Call is the base of every kind of call. Any polling thread may handle any call's event, but a
// call handles one event at a time, so a subclass needs no lock. A call lives until it has sent its
// status and its last event is handled.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // Keeps one call of `method` waiting for a client, until the server shuts down.
  static void Listen(CallEnvironment& environment, const Method& method);

  // Handles events until the queue is shut down and empty.
  static void Poll(QueueWaiter& queue);

  virtual ~Call() = default;

 protected:
  Call(CallEnvironment& environment, const Method& method)
      : environment_(environment),
        entry_(environment.registry),
        method_(method),
        fields_(*environment.replies) {}

  const Caller& caller() const { return caller_; }
  // Names the call in its reply and in the log. Each request of a batch has an id of its own too.
  const std::string& request_id() const { return request_id_; }

  // Decides from the call's metadata alone whether to refuse it. The default suits a call that
  // computes: it does AcceptUnlessClosing(), and takes one of the server's max_streams.
  virtual absl::Status Accept();

  // These are the ways to accept a call, from the most lenient on. The first checks nothing, and a
  // drain doesn't wait for the call.
  void AcceptAnyone() { entry_.Watch(MakeWaker()); }
  absl::Status AcceptIfAuthenticated();
  absl::Status AcceptUnlessClosing();

  // Runs when the client has come, before anything is read. If the call is refused, Interruption()
  // says so.
  virtual void Start() = 0;
  // Does whatever has become possible. It runs after Start() and after every later event, until
  // FinishTag().
  virtual void Advance() = 0;

  // Returns the series of round trips that the call belongs to, if any. See QueueWaiter::Note().
  virtual const void* series() const { return nullptr; }
  // Returns whether the call is of a kind that carries a model's steps, one after another.
  virtual bool serves_steps() const { return false; }
  // Returns whether a drain refuses a stateless request that arrives on this call now.
  virtual bool takes_only_steps() const { return phase_at_start_ != ServingPhase::kServing; }
  bool draining() const { return environment_.registry.phase() != ServingPhase::kServing; }

  // Returns the tag for one gRPC operation. The operation's result goes to `handler`.
  void* Tag(std::function<void(bool ok)> handler = [](bool) {});
  // Returns the tag for the operation that sends the status. Every call that starts must use it
  // once.
  void* FinishTag(std::function<void(bool ok)> handler = [](bool) {});

  // Checks the call's credentials. Accept() has already done so once, unless it accepts anyone.
  absl::Status Authenticate();

  // Returns the setup for a session whose progress makes this call Advance().
  SessionSetup MakeSessionSetup(std::string request_id);

  // Returns a function that any thread may call to cause an Advance(). The function never waits for
  // the call's own work.
  std::function<void()> MakeWaker();

  // Takes one of the server's max_streams, until the call ends.
  absl::Status TakeStream();
  // Adds to the call's reservation of host memory for messages.
  absl::Status ReserveBuffers(int64_t bytes);
  void ReleaseBuffers() { buffer_leases_.clear(); }

  // Puts an event on the queue after `delay`, or early once `alarm` is cancelled.
  void SetAlarm(grpc::Alarm& alarm, absl::Duration delay, std::function<void(bool ok)> handler);
  // Sets the call's timer for stalls. `handler` also runs, early, after CancelTimer().
  void SetTimer(absl::Duration delay, std::function<void()> handler);
  void CancelTimer();
  bool timing() const { return timing_; }

  // Returns a failure if the call has to end: it was refused, its client has gone, or the server is
  // stopping.
  absl::Status Interruption() const;
  bool cancelled() const { return cancelled_; }
  // Returns the status for a client that has gone: either its deadline passed or it cancelled.
  absl::Status ClientGone() const;

  // On a stream of batches, each batch has a time and a trace of its own. Between two of them, the
  // stream is idle, and no time counts.
  void BeginExchange() { start_ = environment_.clock.Now(); }
  void EndExchange();
  // Makes the current batch a part of this trace, if that is valid, in place of the call's.
  void JoinTrace(std::string_view traceparent, std::string_view tracestate) {
    batch_parent_ = TraceContext::Parse(traceparent, tracestate);
  }

  // Counts, logs and reports the end of the call, or of one request of a batch.
  void Record(const absl::Status& status, const Session* session = nullptr);
  // Converts the final status, and adds the trailers that go with it.
  grpc::Status ToGrpc(const absl::Status& status);

  CallEnvironment& environment_;

 private:
  struct Event {
    std::shared_ptr<Call> call;
    std::function<void(bool ok)> handler;
    bool ok = false;
  };

  // Handles `event`. If another thread is handling an event of this call, this leaves `event` to
  // that thread. Waiting would keep this thread from the sockets and from other calls.
  void Handle(std::unique_ptr<Event> event) ABSL_LOCKS_EXCLUDED(events_mutex_);
  std::unique_ptr<Event> NextEvent() ABSL_LOCKS_EXCLUDED(events_mutex_);
  void OnClient();
  void RecordRequest(const absl::Status& status, const RequestStats* stats, const Session* session);
  void Report(const absl::Status& status, const Session* session);

  void Wake() ABSL_LOCKS_EXCLUDED(wake_mutex_);

  CallRegistry::Entry entry_;  // It comes before gRPC's objects, so that the server outlives them.
  const Method& method_;
  const std::string request_id_ = NewRequestId();

  absl::Mutex events_mutex_;
  bool handling_ ABSL_GUARDED_BY(events_mutex_) = false;
  // Holds a few at most.
  std::vector<std::unique_ptr<Event>> events_ ABSL_GUARDED_BY(events_mutex_);

  std::shared_ptr<Call> self_;  // Keeps the call alive from Start() to FinishTag().
  absl::Status refusal_;
  ServingPhase phase_at_start_ = ServingPhase::kServing;
  Caller caller_;
  std::optional<SharedBudget::Lease> stream_lease_;
  std::vector<SharedBudget::Lease> buffer_leases_;
  grpc::Alarm timer_;
  bool timing_ = false;
  bool cancelled_ = false;
  absl::Time deadline_ = absl::InfiniteFuture();
  std::optional<absl::Time> start_;
  std::optional<TraceContext> parent_, batch_parent_;

  absl::Mutex wake_mutex_;
  bool wake_pending_ ABSL_GUARDED_BY(wake_mutex_) = false;
  grpc::Alarm wake_alarm_ ABSL_GUARDED_BY(wake_mutex_);

 protected:
  WireFields fields_;
  grpc::ServerContext context_;
  AsyncServices::Stream stream_{&context_};
};

// A Method::make_call. `kArguments` go to the constructor of T.
template <typename T, auto... kArguments>
std::shared_ptr<Call> MakeCall(CallEnvironment& environment, const Method& method) {
  return std::make_shared<T>(environment, method, kArguments...);
}

// Each file of calls lists the methods that it serves.
std::span<const Method> AttendMethods();
std::span<const Method> StreamMethods();
std::span<const Method> ControlMethods();
std::span<const Method> HealthMethods();

}  // namespace attnd
