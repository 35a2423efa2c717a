// Finds the replica that holds a cache, which is called its owner, and sends steps to it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/cpp/cache/owner/batch_rows.h"
#include "client/cpp/cache/owner/batch_streams.h"
#include "client/cpp/transport/connection.h"

namespace attnd::client {

class Owner;

// Whether another replica may be able to resume a cache that was not found for this reason.
bool MayBeHandedOver(const std::string& reason);

// Where a cache lives. It has another id on each owner.
struct Place {
  // Whether a call here may have ended with `status` because the cache was handed over.
  bool MayHaveMoved(const absl::Status& status) const;

  std::string id;
  std::shared_ptr<Owner> owner;
};

// A step, and what has come of it.
struct PendingStep {
  WireRequest request;
  std::shared_ptr<const Place> place;  // Where it is sent.
  absl::StatusOr<Reply> reply = absl::CancelledError("the call was abandoned");
};

// Returns the failure that a BatchResult holds, or a row's in a batch of caches.
template <typename Failure>
Outcome OutcomeOf(const Failure& failure) {
  Outcome outcome = {FromServer(failure.code(), failure.message(), failure.error_info())};
  if (failure.retry_delay_ms() > 0) outcome.pushback = absl::Milliseconds(failure.retry_delay_ms());
  return outcome;
}

// One server that holds caches of this client under one token. After a restart it is another owner.
// Thread-safe.
class Owner {
 public:
  static constexpr size_t kMaxStepsInMessage = 1024;
  // What the server sets aside in its reply for each step, and for each row of a batch of caches.
  static constexpr int64_t kStatusBytes = 1024;

  Owner(std::unique_ptr<Connection> connection, const ServerInfo& server);

  Connection& connection() { return *connection_; }
  BatchStreams& streams() { return streams_; }

  // Returns the bytes that a step takes of a message that it shares with others. Returns nothing if
  // the step needs a call of its own.
  std::optional<int64_t> SharedMessageBytes(const WireRequest& step, Transport wanted) const;
  // Returns how many rows of `batch` may travel as one request. It is 0 if they need single steps.
  int64_t MostRows(const WireRequest& batch, const RowBytes& bytes, Transport wanted) const;
  // Returns the most data to put into one message.
  int64_t message_bytes() const { return message_bytes_; }

  // Whether the server puts its caches into a store when it drains.
  bool hands_over() const { return hands_over_; }

  bool draining() const { return draining_; }
  // Records what a reply said. A server never stops draining, and replies may arrive out of order,
  // so false changes nothing.
  void NoteDraining(bool draining) {
    if (draining) draining_ = true;
  }

  // Sends the steps in one message. Those that may succeed later are sent again.
  void SendTogether(std::vector<PendingStep*> steps, const CallOptions& options,
                    const Deadline& deadline);
  // Sends one step in a call of its own. A large one also takes lanes on the other connections,
  // which it shares if it is `among` several such steps.
  void SendAlone(PendingStep& step, CallOptions options, const Deadline& deadline, int among = 1);

 private:
  struct BatchAttempt {
    int retries = 0;
    bool reuse = true;      // As in BatchStreams::RoundTrip().
    bool lost = false;      // The message got no reply.
    bool answered = false;  // Each step has a status.
  };

  // Makes one attempt, and leaves in `steps` those that may be sent again.
  Outcome TryTogether(const std::shared_ptr<const Link>& link, std::vector<PendingStep*>& steps,
                      const CallOptions& options, const Deadline& deadline, BatchAttempt& trip);

  const std::unique_ptr<Connection> connection_;
  const bool takes_timeouts_, takes_traces_, takes_batches_, takes_lanes_;
  const bool hands_over_;
  const int64_t message_bytes_;
  BatchStreams streams_;
  std::atomic<bool> draining_ = false;
};

// A cache that a call on any replica has just made.
struct NewCache {
  v1::CacheInfo info;
  std::string peer;         // The address that answered.
  Credentials credentials;  // Those of the call.
};

// The owners that a client has found, so that it looks for each only once. Thread-safe.
class Owners {
 public:
  // `origin` is the client's connection to all replicas.
  explicit Owners(std::shared_ptr<Connection> origin) : origin_(std::move(origin)) {}

  Connection& origin() const { return *origin_; }

  // Returns the owner of a cache that a call on origin() has made.
  absl::StatusOr<std::shared_ptr<Owner>> Find(const NewCache& cache, const Deadline& deadline)
      ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Known {
    std::shared_ptr<Owner> owner;
    absl::Time last_found;
  };

  const std::shared_ptr<Connection> origin_;
  absl::Mutex mutex_;
  // By boot id and token.
  std::map<std::pair<std::string, std::string>, Known> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd::client
