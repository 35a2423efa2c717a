#include "client/cpp/transport/connection.h"

#include <algorithm>
#include <climits>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "attnd/kernels/available_cpus.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/transport/address.h"
#include "client/cpp/transport/spin.h"
#include "client/cpp/transport/stream_call.h"
#include "client/cpp/transport/unary_attempt.h"
#include "client/cpp/transport/wording.h"
#include "client/cpp/wire/error_details.h"
#include "grpcpp/generic/generic_stub.h"

namespace attnd::client {
namespace {

// An owner that is gone is never found. Without a pause, each of its caches would search again.
constexpr absl::Duration kPauseAfterSearch = absl::Seconds(5);

absl::StatusOr<Transport> ChooseTransport(int64_t message_bytes, Transport wanted) {
  if (wanted == Transport::kSharedMemory || wanted == Transport::kCudaIpc) {
    return absl::InvalidArgumentError(
        wanted == Transport::kSharedMemory
            ? "transport: got shared memory, expected it only with ClientOptions::shared_memory"
            : "transport: got CUDA IPC, expected ClientOptions::cuda_ipc and a tensor on a GPU");
  }
  if (wanted == Transport::kAuto) {
    return message_bytes <= kSmallMessageBytes ? Transport::kUnary : Transport::kStream;
  }
  constexpr int64_t kProtobufLimit = INT_MAX - 1024;  // Less the fields' tags and lengths.
  if (wanted == Transport::kUnary && message_bytes > kProtobufLimit) {
    return absl::InvalidArgumentError(absl::StrCat("transport: a message of ", message_bytes,
                                                   " bytes is too large for unary; stream it"));
  }
  return wanted;
}

absl::Status CallAttend(const Link& link, grpc::ClientContext& context,
                        const grpc::ByteBuffer& message, bool spin, grpc::ByteBuffer& response) {
  grpc::CompletionQueue queue;
  const auto call =
      grpc::GenericStub(link.channel())
          .PrepareUnaryCall(&context, "/attnd.v1.AttentionService/Attend", message, &queue);
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  if (spin) ReplySpinner().Expect();
  if (!spin || !SpinForEvent(queue, &tag, &ok)) queue.Next(&tag, &ok);
  return FromGrpc(status);
}

// gRPC gives the other codes too, to a call that it ends without the server's word.
bool IsServersRefusal(const Outcome& outcome) {
  const absl::Status& status = outcome.status;
  return absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
         absl::IsFailedPrecondition(status) || absl::IsUnimplemented(status) ||
         absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) || outcome.pushback;
}

absl::Status Sleep(absl::Duration duration, const std::stop_token& stop) {
  absl::Notification stopped;
  const std::stop_callback wake(stop, [&] { stopped.Notify(); });
  return stopped.WaitForNotificationWithTimeout(duration)
             ? absl::CancelledError("stopped while waiting to retry")
             : absl::OkStatus();
}

bool UsesRegions(const ClientOptions& options) { return options.shared_memory || options.cuda_ipc; }

// A replica's certificate is for the name that the caller knows, not for the replica's address.
ClientOptions WithServerName(ClientOptions options, const std::string& address) {
  if (options.tls && options.tls->server_name.empty()) options.tls->server_name = HostOf(address);
  return options;
}

}  // namespace

// Each connection keeps a thread busy at either end.
int DefaultConnections() {
  static const int connections = AvailableCpus() >= 16 ? 8 : 4;
  return connections;
}

Connection::Connection(const std::string& address, const ClientOptions& options,
                       Credentials credentials, const CudaDriver* driver)
    : Connection(address, options,
                 UsesRegions(options) ? Link::Reach::kOneServer : Link::Reach::kServingReplicas,
                 std::make_shared<Shared>(options, driver), std::move(credentials)) {}

Connection::Connection(const std::string& address, Connection& origin, Credentials credentials)
    : Connection(address, WithServerName(origin.options_, origin.address_), Link::Reach::kOneServer,
                 origin.shared_, std::move(credentials)) {
  keeps_token_ = true;
}

Connection::Connection(const std::string& address, const ClientOptions& options, Link::Reach reach,
                       std::shared_ptr<Shared> shared, Credentials credentials)
    : address_(address),
      options_(options),
      reach_(reach),
      shared_(std::move(shared)),
      regions_(UsesRegions(options) ? std::make_unique<RegionPlacer>(shared_->pool, gpu())
                                    : nullptr),
      link_(std::make_shared<Link>(address_, reach_, options_, std::move(credentials))) {}

std::unique_ptr<Connection> Connection::Clone() {
  return std::unique_ptr<Connection>(
      new Connection(address_, options_, reach_, shared_, link()->credentials()));
}

std::shared_ptr<const Link> Connection::link() {
  const absl::MutexLock lock(&mutex_);
  return link_;
}

RegionPlacer* Connection::RegionsFor(const WireRequest& request, Transport wanted) const {
  const bool shared = wanted == Transport::kAuto || wanted == Transport::kSharedMemory;
  return (shared && options_.shared_memory) || request.gpu() != nullptr ? regions_.get() : nullptr;
}

absl::Status Connection::Prepare(WireRequest& request, const CallOptions& options,
                                 const Deadline& deadline) const {
  ATTND_RETURN_IF_ERROR(CheckRange("chunk_bytes", options.chunk_bytes, 1, kSmallMessageBytes));
  ATTND_RETURN_IF_ERROR(CheckPlaces(request));
  return gpu() != nullptr ? gpu()->Prepare(request, options, deadline) : absl::OkStatus();
}

absl::Status Connection::Retry(
    absl::FunctionRef<Outcome(const std::shared_ptr<const Link>&)> attempt,
    const Deadline& deadline) {
  for (int retries = 0, reconnects = 0;;) {
    const std::shared_ptr<const Link> current = link();
    const Outcome outcome = attempt(current);
    const absl::Status& status = outcome.status;
    if (status.ok()) {
      shared_->budget.RecordSuccess();
      shared_->answered = true;
    }
    if (status.ok() || deadline.stop.stop_requested()) return status;
    if (ReachedAnotherReplica(status)) {
      if (reconnects++ < kMostReconnects) {
        Reconnect(*current);
        continue;
      }
      const absl::MutexLock lock(&mutex_);
      next_search_ = absl::Now() + kPauseAfterSearch;
    }

    const bool unreachable = absl::IsUnavailable(status) && current->CannotConnect();
    const bool renewed =
        (unreachable || absl::IsUnauthenticated(status)) && Refresh(*current, status);
    if (unreachable && !renewed && !IsPatient()) return NoServer(status);
    const std::optional<absl::Duration> delay =
        renewed ? absl::ZeroDuration() : RetryDelay(status, outcome.pushback, retries);
    if (!delay || outcome.final || retries >= options_.max_retries ||
        absl::Now() + *delay >= deadline.time || !(renewed || shared_->budget.TrySpend())) {
      return unreachable ? NoServer(status) : status;
    }
    ATTND_RETURN_IF_ERROR(Sleep(*delay, deadline.stop));
    ++retries;
  }
}

absl::Status Connection::Call(absl::FunctionRef<Outcome(const Link&, grpc::ClientContext&)> attempt,
                              const Deadline& deadline) {
  return Retry([&](const auto& link) { return link->Call(deadline, attempt); }, deadline);
}

absl::StatusOr<ServerInfo> Connection::GetServerInfo(const Deadline& deadline, bool first) {
  v1::GetServerInfoResponse response;
  const auto attempt = [&](const Link& link, grpc::ClientContext& context) {
    return Outcome{.status = FromGrpc(link.stub().GetServerInfo(&context, {}, &response)),
                   .final = first && link.CannotConnect()};
  };
  ATTND_RETURN_IF_ERROR(Call(attempt, deadline));
  return ToServerInfo(response);
}

absl::StatusOr<Reply> Connection::Send(const WireRequest& request, CallOptions options,
                                       const Deadline& deadline, bool wait_for_room) {
  Transport transport = Transport::kSharedMemory;
  if (RegionsFor(request, options.transport) == nullptr) {
    ATTND_ASSIGN_OR_RETURN(transport, ChooseTransport(request.MessageBytes(), options.transport));
  }
  // A block can't be taken back, and a replica on another device may give other bits for it.
  bool reported = false;
  if (options.on_block) {
    options.on_block = [&reported, report = std::move(options.on_block)](const auto& block) {
      reported = true;
      report(block);
    };
  }

  Reply reply;
  int attempts = 0;
  size_t lane_count = request.lanes;
  const auto stream = [&](const std::shared_ptr<const Link>& link) {
    BorrowedSlices slices(options, deadline.time, buffers());
    Lanes lanes = {LaneLinks(link, lane_count), threads()};
    return link->Call(deadline, [&](const Link&, SharedContext& context) {
      absl::StatusOr<Reply> streamed =
          StreamCall(*link, context, request, options, deadline, slices, buffers(), lanes);
      DropLaneLinks(lanes.astray);
      if (lanes.broke) lane_count = 0;
      const bool impatient = !wait_for_room && absl::IsResourceExhausted(streamed.status());
      if (streamed.ok()) reply = std::move(*streamed);
      return Outcome{.status = streamed.status(), .final = reported || impatient};
    });
  };
  const auto attempt = [&](const std::shared_ptr<const Link>& link) {
    ++attempts;
    return transport == Transport::kStream ? stream(link)
                                           : SendUnary(*link, request, options, deadline, reply);
  };
  ATTND_RETURN_IF_ERROR(Retry(attempt, deadline));
  if (transport != Transport::kStream)
    ReportAsOneBlock(reply.tensors[0], reply.tensors[1], options);
  reply.retries = attempts - 1;
  return reply;
}

std::vector<std::shared_ptr<const Link>> Connection::LaneLinks(
    const std::shared_ptr<const Link>& link, size_t count) {
  if (count == 0) return {};
  const absl::MutexLock lock(&mutex_);
  std::erase_if(lane_links_,
                [&](const auto& lane) { return lane->credentials() != link->credentials(); });
  lane_links_.reserve(options_.connections - 1);
  while (std::ssize(lane_links_) < options_.connections - 1) {
    lane_links_.push_back(std::make_shared<Link>(address_, reach_, options_, link->credentials()));
  }
  const auto end = lane_links_.begin() + std::min<ptrdiff_t>(count, std::ssize(lane_links_));
  std::vector<std::shared_ptr<const Link>> links(lane_links_.begin(), end);
  std::ranges::rotate(lane_links_, end);
  return links;
}

void Connection::DropLaneLinks(std::span<const std::shared_ptr<const Link>> links) {
  const absl::MutexLock lock(&mutex_);
  for (const std::shared_ptr<const Link>& link : links) std::erase(lane_links_, link);
}

Outcome Connection::SendUnary(const Link& link, const WireRequest& request,
                              const CallOptions& options, const Deadline& deadline,
                              Reply& reply) const {
  RegionPlacer* const regions = RegionsFor(request, options.transport);
  UnaryAttempt attempt(request, options, regions, buffers());
  BorrowedSlices slices(options, deadline.time, buffers());
  OutgoingPayloads payloads;
  v1::AttendRequest message;
  Outcome outcome = attempt.Pack(link, deadline, slices, payloads, message);
  if (!outcome.status.ok()) return outcome;
  grpc::ByteBuffer bytes;
  outcome = link.Call(deadline, [&](const Link&, grpc::ClientContext& context) {
    return Outcome{CallAttend(link, context, payloads.Join(message), regions != nullptr, bytes)};
  });
  if (IsServersRefusal(outcome)) return {attempt.Refused(outcome.status), outcome.pushback};
  if (!outcome.status.ok()) {
    attempt.GiveUp();
    return outcome;
  }
  v1::AttendResponse response;
  const absl::StatusOr<IncomingPayloads> received = IncomingPayloads::Split(bytes, response);
  if (!received.ok()) return {BadReply(std::string(received.status().message()))};
  absl::StatusOr<Reply> unpacked = attempt.Unpack(response, *received);
  if (unpacked.ok()) reply = std::move(*unpacked);
  return {unpacked.status()};
}

bool Connection::Refresh(const Link& failed, const absl::Status& status) {
  absl::StatusOr<Credentials> credentials = Credentials::Read(options_);
  const bool bad_token =
      absl::IsUnauthenticated(status) && DetailsOf(status).reason != "CERTIFICATE_REJECTED";
  if (credentials.ok() && keeps_token_ && !bad_token) {
    credentials->token = failed.credentials().token;
  }
  const absl::MutexLock lock(&mutex_);
  if (link_.get() == &failed && credentials.ok() && *credentials != failed.credentials()) {
    link_ = std::make_shared<Link>(address_, reach_, options_, *std::move(credentials));
  }
  return link_.get() != &failed;
}

bool Connection::ReachedAnotherReplica(const absl::Status& status) {
  const absl::MutexLock lock(&mutex_);
  return DetailsOf(status).reason == "CACHE_ON_OTHER_REPLICA" && absl::Now() >= next_search_;
}

void Connection::Reconnect(const Link& misrouted) {
  const absl::MutexLock lock(&mutex_);
  if (link_.get() != &misrouted) return;
  link_ = std::make_shared<Link>(address_, reach_, options_, misrouted.credentials());
}

void Connection::FailFast() {
  const absl::MutexLock lock(&mutex_);
  patient_until_ = absl::InfinitePast();
}

void Connection::BePatient() {
  constexpr absl::Duration kPatientTime = absl::Seconds(30);
  const absl::MutexLock lock(&mutex_);
  patient_until_ = absl::Now() + kPatientTime;
}

bool Connection::IsPatient() {
  const absl::MutexLock lock(&mutex_);
  return absl::Now() < patient_until_;
}

absl::Status Connection::NoServer(const absl::Status& cause) const {
  const std::string failure(cause.message());
  // A server that has answered without TLS and now hangs up has died.
  const std::string hint =
      shared_->answered && !options_.tls ? "" : HandshakeHint(failure, options_);
  const std::string message = absl::StrCat("no attnd server answers at ", address_,
                                           hint.empty() ? "" : ": ", hint, " (", failure, ")");
  if (absl::IsUnavailable(cause)) return Reworded(cause, message);
  return absl::UnavailableError(message);
}

}  // namespace attnd::client
