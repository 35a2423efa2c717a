#include "client/cpp/cache/owner/owner.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/transport/address.h"
#include "client/cpp/transport/unary_attempt.h"

namespace attnd::client {
namespace {

// An advertised address from another network may never answer, not even to refuse.
constexpr absl::Duration kAdvertisedTimeout = absl::Seconds(3);
// Behind a balancer, each new connection may reach another replica.
constexpr int kTriesThroughBalancer = 16;
constexpr absl::Duration kKeepUnusedOwner = absl::Minutes(1);

absl::StatusOr<std::shared_ptr<Owner>> Pin(Connection& origin, const NewCache& made,
                                           const Deadline& deadline) {
  const v1::CacheInfo& cache = made.info;
  const std::vector<std::string> routes =
      RoutesToOwner(cache.owner_address(), made.peer, origin.address(), origin.options());
  std::string failures;
  for (const std::string& route : routes) {
    const bool last = &route == &routes.back();
    absl::Duration timeout = origin.options().connect_timeout;
    if (!last && route == cache.owner_address()) {
      timeout = std::min({timeout, kAdvertisedTimeout, (deadline.time - absl::Now()) / 2});
    }
    absl::StatusOr<ServerInfo> info = ServerInfo();
    for (int tries = last ? kTriesThroughBalancer : 1; tries > 0 && info.ok(); --tries) {
      auto connection = std::make_unique<Connection>(route, origin, made.credentials);
      info = connection->GetServerInfo(
          {std::min(deadline.time, absl::Now() + timeout), deadline.stop, deadline.trace},
          /*first=*/true);
      if (info.ok() && info->boot_id == cache.boot_id()) {
        return std::make_shared<Owner>(std::move(connection), *info);
      }
    }
    absl::StrAppend(&failures, "; ", route, ": ",
                    info.ok() ? "another server answers" : info.status().message());
  }
  const absl::StatusCode code = deadline.stop.stop_requested() ? absl::StatusCode::kCancelled
                                : absl::Now() >= deadline.time ? absl::StatusCode::kDeadlineExceeded
                                                               : absl::StatusCode::kUnavailable;
  return absl::Status(code, absl::StrCat("the server that made the cache is out of reach, and may "
                                         "need another --advertise-address",
                                         failures));
}

// Gives each step its result. Leaves in `steps` those that may be sent again, and
// returns the failure among them that asks for the longest wait.
Outcome Distribute(const v1::BatchStreamResponse& response, const IncomingPayloads& payloads,
                   std::span<UnaryAttempt> attempts, int retries, Connection& connection,
                   std::vector<PendingStep*>& steps) {
  Outcome outcome;
  int kept = 0;
  for (int i = 0; i < response.results_size(); ++i) {
    const v1::BatchResult& result = response.results(i);
    absl::StatusOr<Reply>& reply = steps[i]->reply;
    if (result.code() == 0) {
      reply = attempts[i].Unpack(result.response(), payloads);
      if (reply.ok()) reply->retries = retries;
      continue;
    }
    Outcome failure = OutcomeOf(result);
    failure.status = attempts[i].Refused(failure.status);
    reply = failure.status;
    if (!RetryDelay(failure.status, failure.pushback, retries) &&
        !connection.ReachedAnotherReplica(failure.status)) {
      continue;
    }
    if (kept == 0 || failure.pushback > outcome.pushback) outcome = failure;
    steps[kept++] = steps[i];
  }
  steps.resize(kept);
  return outcome;
}

}  // namespace

bool MayBeHandedOver(const std::string& reason) {
  return reason == "CACHE_HANDED_OVER" || reason == "CACHE_LOST_IN_RESTART" ||
         reason == "CACHE_ON_OTHER_REPLICA";
}

bool Place::MayHaveMoved(const absl::Status& status) const {
  if (status.ok() || !owner->hands_over()) return false;
  const std::string reason = DetailsOf(status).reason;
  return absl::IsUnavailable(status) ? reason != "STORE_FAILED" : MayBeHandedOver(reason);
}

Owner::Owner(std::unique_ptr<Connection> connection, const ServerInfo& server)
    : connection_(std::move(connection)),
      takes_timeouts_(std::ranges::count(server.features, "batch_timeout") > 0),
      takes_traces_(std::ranges::count(server.features, "batch_traces") > 0),
      takes_batches_(std::ranges::count(server.features, "cache_batches") > 0),
      takes_lanes_(std::ranges::count(server.features, "stream_lanes") > 0),
      hands_over_(std::ranges::count(server.features, "store") > 0),
      message_bytes_(server.limits.max_message_bytes > 0
                         ? std::min(kSmallMessageBytes, server.limits.max_message_bytes / 4 * 3)
                         : kSmallMessageBytes) {
  // Asking another replica for the cache beats retrying here.
  if (hands_over_) connection_->FailFast();
}

std::optional<int64_t> Owner::SharedMessageBytes(const WireRequest& step, Transport wanted) const {
  constexpr int64_t kRegionNamesBytes = 512;
  const int64_t bytes = step.MessageBytes();
  // Tensors in regions count too: a message's steps find room there all together or not at all.
  if (connection_->RegionsFor(step, wanted) != nullptr) return bytes + kRegionNamesBytes;
  if (wanted != Transport::kAuto || bytes > message_bytes_) return std::nullopt;
  return bytes;
}

int64_t Owner::MostRows(const WireRequest& batch, const RowBytes& bytes, Transport wanted) const {
  constexpr int64_t kMostRows = 1024;
  const bool in_message =
      wanted == Transport::kAuto || connection_->RegionsFor(batch, wanted) != nullptr;
  if (!takes_batches_ || !in_message) return 0;
  // A row's id and stamps take less than its status does.
  const int64_t room = message_bytes_ - bytes.shared - kStatusBytes;
  return std::clamp<int64_t>(room / (bytes.each + kStatusBytes), 0, kMostRows);
}

Outcome Owner::TryTogether(const std::shared_ptr<const Link>& link,
                           std::vector<PendingStep*>& steps, const CallOptions& options,
                           const Deadline& deadline, BatchAttempt& trip) {
  if (const absl::Status status = deadline.Check(); !status.ok()) return {status};
  std::vector<UnaryAttempt> attempts;
  attempts.reserve(steps.size());
  BorrowedSlices slices(options, deadline.time, connection_->buffers());
  OutgoingPayloads payloads;
  v1::BatchStreamRequest message;
  for (const PendingStep* step : steps) {
    RegionPlacer* const regions = connection_->RegionsFor(step->request, options.transport);
    UnaryAttempt& attempt =
        attempts.emplace_back(step->request, options, regions, connection_->buffers());
    Outcome packed = attempt.Pack(*link, deadline, slices, payloads, *message.add_requests());
    if (!packed.status.ok()) return packed;
  }
  constexpr double kLongestSeconds = 1e8;
  const double seconds = absl::ToDoubleSeconds(deadline.time - absl::Now());
  if (takes_timeouts_ && seconds <= kLongestSeconds) {
    message.set_timeout_seconds(std::max(seconds, 1e-9));  // 0 would mean no limit.
  }
  if (takes_traces_ && !deadline.trace.traceparent.empty()) {
    message.set_traceparent(deadline.trace.traceparent);
    message.set_tracestate(deadline.trace.tracestate);
  }
  grpc::ByteBuffer bytes;
  Outcome outcome = streams_.RoundTrip(link, payloads.Join(message), bytes, deadline, trip.reuse);
  if (!outcome.status.ok()) {
    trip.lost = true;
    std::ranges::for_each(attempts, &UnaryAttempt::GiveUp);
    return outcome;
  }
  v1::BatchStreamResponse response;
  const absl::StatusOr<IncomingPayloads> received = IncomingPayloads::Split(bytes, response);
  if (!received.ok()) return {BadReply(std::string(received.status().message()))};
  if (response.results_size() != message.requests_size()) {
    return {BadReply(absl::StrCat("results: got ", response.results_size(), ", expected ",
                                  message.requests_size()))};
  }
  trip.answered = true;
  return Distribute(response, *received, attempts, trip.retries, *connection_, steps);
}

void Owner::SendTogether(std::vector<PendingStep*> steps, const CallOptions& options,
                         const Deadline& deadline) {
  int attempts = 0;
  bool answered = false;
  const auto attempt = [&](const std::shared_ptr<const Link>& link) {
    BatchAttempt trip = {.retries = attempts++};
    Outcome outcome = TryTogether(link, steps, options, deadline, trip);
    if (trip.lost && trip.reuse) {
      trip.reuse = false;
      outcome = TryTogether(link, steps, options, deadline, trip);
    }
    answered = trip.answered;
    return outcome;
  };
  const absl::Status status = connection_->Retry(attempt, deadline);
  if (answered && !absl::IsCancelled(status)) return;
  for (PendingStep* step : steps) step->reply = status;
}

void Owner::SendAlone(PendingStep& step, CallOptions options, const Deadline& deadline, int among) {
  if (options.transport == Transport::kAuto) options.transport = Transport::kStream;
  options.chunk_bytes = std::min(options.chunk_bytes, message_bytes_);
  if (takes_lanes_ && !options.on_block) {
    const int connections = connection_->options().connections;
    const int64_t streams = std::min<int64_t>(step.request.TotalBytes() / kLeastBytesOfConnection,
                                              std::max(2, connections / among));
    step.request.lanes = static_cast<int>(std::clamp<int64_t>(streams, 1, connections)) - 1;
  }
  step.reply = connection_->Send(step.request, std::move(options), deadline);
}

absl::StatusOr<std::shared_ptr<Owner>> Owners::Find(const NewCache& cache,
                                                    const Deadline& deadline) {
  const std::pair key(cache.info.boot_id(), cache.credentials.token);
  const absl::Time now = absl::Now();
  {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(known_, [&](const auto& entry) {
      return entry.second.owner.use_count() == 1 &&
             entry.second.last_found < now - kKeepUnusedOwner;
    });
    if (const auto found = known_.find(key); found != known_.end()) {
      found->second.last_found = now;
      return found->second.owner;
    }
  }
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<Owner> owner, Pin(*origin_, cache, deadline));
  const absl::MutexLock lock(&mutex_);
  return known_.try_emplace(key, Known{owner, now}).first->second.owner;
}

}  // namespace attnd::client
