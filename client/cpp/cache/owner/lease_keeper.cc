#include "client/cpp/cache/owner/lease_keeper.h"

#include <algorithm>

#include "grpcpp/completion_queue.h"

namespace attnd::client {
namespace {

constexpr int kMaxIdsInRenewal = 4096;
// Renewals also bring the news of a drain, and close the streams that were idle this long.
constexpr absl::Duration kLongestPeriod = absl::Seconds(10);
// While a renewal is under way, how soon the thread sees that another is due.
constexpr absl::Duration kRenewalPoll = absl::Milliseconds(20);
// A renewal waits long for an owner that has gone, so a rescue doesn't wait for its failure.
constexpr absl::Duration kLongestSilence = absl::Seconds(2);
constexpr size_t kMostRescuers = 8;
// A large cache takes a while to read from the store.
constexpr absl::Duration kRescueTimeout = absl::Minutes(10);

}  // namespace

absl::Duration RenewalPeriod(absl::Duration lease) {
  return std::clamp(lease / 4, kRenewalPoll, kLongestPeriod);
}

struct LeaseKeeper::Renewal {
  void Start(grpc::CompletionQueue& queue) {
    link = owner->connection().link();
    link->Prepare(context, {deadline});
    context.set_wait_for_ready(true);  // Waiting is also what moves a new connection along.
    call = link->stub().AsyncRenewCaches(&context, request, &queue);
    call->Finish(&response, &status, this);
  }

  std::shared_ptr<Owner> owner;
  absl::Time deadline;
  v1::RenewCachesRequest request;
  std::shared_ptr<const Link> link;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncResponseReader<v1::RenewCachesResponse>> call;
  v1::RenewCachesResponse response;
  grpc::Status status;
};

LeaseKeeper::~LeaseKeeper() {
  const absl::MutexLock lock(&mutex_);
  wake_ = stopping_ = true;
}

void LeaseKeeper::Add(const std::shared_ptr<Owner>& owner, const std::string& id,
                      absl::Duration lease, Rescue rescue) {
  const absl::MutexLock lock(&mutex_);
  if (stopping_) return;
  Leases& leases = owners_[owner];
  leases.by_id[id] = {lease, std::move(rescue)};
  leases.answered = absl::Now();
  if (const absl::Time due = absl::Now() + RenewalPeriod(lease); due < leases.due) {
    leases.due = due;
    wake_ = true;
  }
  if (!thread_.joinable()) thread_ = std::jthread([this] { Run(); });
}

void LeaseKeeper::Remove(const std::shared_ptr<Owner>& owner, const std::string& id) {
  {
    const absl::MutexLock lock(&mutex_);
    Leases& leases = owners_[owner];
    leases.by_id.erase(id);
    if (!leases.by_id.empty()) return;
    owners_.erase(owner);
  }
  owner->streams().CloseIdleSince(absl::InfiniteFuture());
}

// The thread waits in gRPC only while it has a call there: whoever does may be the one to read the
// sockets, and would then have to wake each caller that gets a reply.
void LeaseKeeper::Run() {
  grpc::CompletionQueue queue;
  std::list<Renewal> running;
  void* tag = nullptr;
  bool ok = false;
  for (std::list<Renewal> due; TakeDue(/*wait=*/running.empty(), due);) {
    for (Renewal& renewal : due) renewal.Start(queue);
    running.splice(running.end(), due);
    if (!running.empty() &&
        queue.AsyncNext(&tag, &ok, absl::ToChronoTime(absl::Now() + kRenewalPoll)) ==
            grpc::CompletionQueue::GOT_EVENT) {
      Finish(*static_cast<Renewal*>(tag));
      running.remove_if([&](const Renewal& renewal) { return &renewal == tag; });
    }
  }
  for (Renewal& renewal : running) renewal.context.TryCancel();
  queue.Shutdown();
  while (queue.Next(&tag, &ok)) {
  }
}

bool LeaseKeeper::TakeDue(bool wait, std::list<Renewal>& due) {
  const absl::MutexLock lock(&mutex_);
  if (wait) {
    absl::Time first = absl::InfiniteFuture();
    for (const auto& [owner, leases] : owners_) {
      first = std::min({first, leases.due, leases.rescue_at});
    }
    mutex_.AwaitWithDeadline(absl::Condition(&wake_), first);
  }
  if (stopping_) return false;
  wake_ = false;

  const absl::Time now = absl::Now();
  for (auto& [owner, leases] : owners_) {
    if (leases.rescue_at <= now) RescueFromSilentOwner(owner, leases);
    if (leases.due > now) continue;
    absl::Duration shortest = absl::InfiniteDuration();
    for (const auto& [id, lease] : leases.by_id) shortest = std::min(shortest, lease.length);
    leases.due = now + RenewalPeriod(shortest);
    leases.rescue_at = std::min(leases.due, now + kLongestSilence);
    int count = 0;
    for (const auto& [id, lease] : leases.by_id) {
      if (count++ % kMaxIdsInRenewal == 0) {
        due.emplace_back().owner = owner;
        due.back().deadline = now + 4 * RenewalPeriod(shortest);
        due.back().request.set_can_resume(owner->hands_over());
      }
      due.back().request.add_cache_ids(id);
    }
  }
  return true;
}

void LeaseKeeper::Finish(const Renewal& renewal) {
  Owner& owner = *renewal.owner;
  if (renewal.status.ok()) {
    if (TryElsewhere(renewal)) return;
    owner.NoteDraining(renewal.response.draining());
    // The server tells their users why.
    for (const std::string& id : TakeAnswer(renewal)) Remove(renewal.owner, id);
    owner.streams().CloseIdleSince(absl::Now() - kLongestPeriod);
  } else if (renewal.status.error_code() == grpc::UNAUTHENTICATED ||
             renewal.link->CannotConnect()) {
    owner.connection().Refresh(*renewal.link, FromGrpc(renewal.status));
  }
}

bool LeaseKeeper::TryElsewhere(const Renewal& renewal) {
  const absl::MutexLock lock(&mutex_);
  const auto found = owners_.find(renewal.owner);
  if (found == owners_.end()) return false;
  Leases& leases = found->second;
  // attnd 0.1.0 gives no reasons, so the loss of every cache is the only sign.
  const auto& reasons = renewal.response.lost_reasons();
  if (renewal.response.lost_cache_ids_size() < renewal.request.cache_ids_size() ||
      (!reasons.empty() && reasons[0] != "CACHE_ON_OTHER_REPLICA")) {
    leases.reconnects = 0;
    return false;
  }
  if (leases.reconnects++ >= kMostReconnects) return false;
  renewal.owner->connection().Reconnect(*renewal.link);
  leases.due = absl::InfinitePast();
  leases.rescue_at = absl::InfiniteFuture();
  return true;
}

std::vector<std::string> LeaseKeeper::TakeAnswer(const Renewal& renewal) {
  const absl::MutexLock lock(&mutex_);
  const auto found = owners_.find(renewal.owner);
  if (found == owners_.end()) return {};
  Leases& leases = found->second;
  leases.answered = absl::Now();
  leases.rescue_at = absl::InfiniteFuture();
  const v1::RenewCachesResponse& answer = renewal.response;
  std::vector<std::string> gone;
  for (int i = 0; i < answer.lost_cache_ids_size(); ++i) {
    const auto lease = leases.by_id.find(answer.lost_cache_ids(i));
    if (lease == leases.by_id.end()) continue;
    if (lease->second.rescue && i < answer.lost_reasons_size() &&
        MayBeHandedOver(answer.lost_reasons(i))) {
      StartRescue(renewal.owner, lease->first, lease->second, /*lost=*/true);
    } else {
      gone.push_back(lease->first);
    }
  }
  return gone;
}

void LeaseKeeper::RescueFromSilentOwner(const std::shared_ptr<Owner>& owner, Leases& leases) {
  leases.rescue_at = absl::InfiniteFuture();
  const absl::Duration silence = absl::Now() - leases.answered;
  for (auto& [id, lease] : leases.by_id) {
    // A cache is handed over within its lease, and the stored copy lasts for one more.
    if (silence < 2 * lease.length) StartRescue(owner, id, lease, /*lost=*/false);
  }
}

void LeaseKeeper::StartRescue(const std::shared_ptr<Owner>& owner, const std::string& id,
                              Lease& lease, bool lost) {
  if (stopping_ || !lease.rescue || std::exchange(lease.rescuing, true)) return;
  rescues_.push_back({owner, id, lease.rescue, lost});
  if (rescuers_.size() < kMostRescuers) {
    rescuers_.emplace_back([this](const std::stop_token& stop) { RunRescues(stop); });
  }
}

// After a failure, the next renewal starts the rescue again.
void LeaseKeeper::RunRescues(const std::stop_token& stop) {
  for (;;) {
    RescueJob job;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(this, &LeaseKeeper::HasRescueOrStops));
      if (stopping_) return;
      job = std::move(rescues_.front());
      rescues_.pop_front();
    }
    const absl::StatusOr<bool> moved = job.rescue({absl::Now() + kRescueTimeout, stop});
    if (job.lost && moved.ok() && !*moved) Remove(job.owner, job.id);
    const absl::MutexLock lock(&mutex_);
    if (const auto found = owners_.find(job.owner); found != owners_.end()) {
      const auto lease = found->second.by_id.find(job.id);
      if (lease != found->second.by_id.end()) lease->second.rescuing = false;
    }
  }
}

}  // namespace attnd::client
