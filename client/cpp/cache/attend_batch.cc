#include <algorithm>
#include <deque>
#include <optional>

#include "absl/strings/str_cat.h"
#include "attnd/client/cache.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/cache/cache_state.h"
#include "client/cpp/cache/owner/batch_rows.h"
#include "client/cpp/cache/send_steps.h"
#include "client/cpp/cache/spec.h"
#include "client/cpp/regions/host_copies.h"

namespace attnd::client {
namespace {

absl::StatusOr<std::vector<CacheState*>> CheckBatch(std::span<Cache* const> caches, int layer,
                                                    const Step& step, const CallOptions& options) {
  if (options.on_block) {
    return absl::InvalidArgumentError("on_block: got one, expected none for a batch of caches");
  }
  if (caches.empty()) return absl::InvalidArgumentError("caches: got none, expected some");
  if (!step.q && (step.bias || step.mask)) {
    return absl::InvalidArgumentError("bias or mask: got one, expected none without q");
  }
  if (!step.q && (step.key_ranges || step.block_mask || step.key_indices)) {
    return absl::InvalidArgumentError("sparse patterns: got one, expected none without q");
  }
  std::vector<CacheState*> states;
  for (Cache* const cache : caches) {
    CacheState* const state = states.emplace_back(cache ? CacheState::Of(*cache) : nullptr);
    if (state == nullptr) return absl::InvalidArgumentError("caches: got a null or moved one");
    ATTND_RETURN_IF_ERROR(CheckStep(state->options(), layer, step, std::ssize(caches)));
    const int own = state->options().ShapeOf(layer).value_dim;
    if (const int first = states.front()->options().ShapeOf(layer).value_dim; own != first) {
      return absl::InvalidArgumentError(absl::StrCat("caches: got one with a value_dim of ", own,
                                                     ", expected the first one's ", first));
    }
  }
  std::vector<CacheState*> sorted = states;
  std::ranges::sort(sorted);
  if (NewTokens(step) == 0 || std::ranges::adjacent_find(sorted) == sorted.end()) return states;
  return absl::InvalidArgumentError("caches: got one twice, expected each once in an append");
}

// Makes one AttendBatch(). Neighbouring rows with the same owner travel as one request, as far as a
// message holds them. A row travels as a single step if it can't, or if it is sent again.
class BatchCall {
 public:
  BatchCall(std::vector<CacheState*> caches, int layer, const CallOptions& options)
      : caches_(std::move(caches)),
        layer_(layer),
        options_(options),
        deadline_(
            Deadline::Of(options, std::ranges::min(caches_, {}, &CacheState::timeout)->timeout())),
        stamps_(caches_.size()),
        statuses_(caches_.size()) {
    for (const CacheState* cache : caches_) places_.push_back(cache->residence().place());
  }

  absl::StatusOr<BatchResult> Run(const Step& step) {
    ATTND_RETURN_IF_ERROR(Prepare(step));
    Plan();
    SendGroups();
    SendSingles();
    ATTND_RETURN_IF_ERROR(ReturnToGpu(whole_, reply_));
    return BatchResult{ToResult(std::move(reply_)), std::move(statuses_)};
  }

 private:
  // A request for the rows from `begin` on.
  struct Part {
    int64_t begin = 0;
    PendingStep step;
  };

  int64_t rows() const { return std::ssize(caches_); }

  absl::Status Prepare(const Step& step) {
    Connection& connection = places_.front()->owner->connection();
    tokens_ = NewTokens(step);
    whole_ = ToWireRequest(caches_.front()->options(), layer_, step, options_.priority, rows());
    ATTND_RETURN_IF_ERROR(connection.Prepare(whole_, options_, deadline_));
    const auto lacks_ipc = [](const auto& place) {
      return place->owner->connection().gpu() == nullptr;
    };
    if (whole_.gpu() != nullptr && std::ranges::any_of(places_, lacks_ipc)) {
      return absl::InvalidArgumentError(
          "caches: got one of a client without cuda_ipc, and tensors on a GPU");
    }
    for (Output& output : whole_.outputs) {
      ATTND_ASSIGN_OR_RETURN(reply_.tensors.emplace_back(),
                             TensorFor(output, connection.buffers()));
      output.into = reply_.tensors.back().mutable_data();
    }
    reply_.parts = 0;
    return absl::OkStatus();
  }

  void Plan() {
    const RowBytes bytes = BytesOfRows(whole_, rows());
    for (int64_t begin = 0, end = 0; begin < rows(); begin = end) {
      const Owner& owner = *places_[begin]->owner;
      const int64_t most = owner.MostRows(whole_, bytes, options_.transport);
      while (end < rows() && end - begin < std::max<int64_t>(most, 1) &&
             places_[end]->owner.get() == &owner && caches_[end]->CheckNotReleased().ok()) {
        Stamp(end++);
      }
      if (end == begin) {
        Fail(end++, caches_[begin]->CheckNotReleased());
      } else if (most == 0) {
        AddSingle(begin);
      } else {
        AddGroup(begin, end);
      }
    }
  }

  void Stamp(int64_t row) {
    stamps_[row] = caches_[row]->tracker().StampRow(
        layer_, tokens_ > 0, [&] { return CutRows(whole_, rows(), row, row + 1); });
  }

  void AddGroup(int64_t begin, int64_t end) {
    groups_.push_back({begin, {CutRows(whole_, rows(), begin, end), places_[begin]}});
    v1::CacheBatch& batch = *groups_.back().step.request.header.mutable_caches();
    batch.set_layer(layer_);
    for (int64_t row = begin; row < end; ++row) {
      batch.add_cache_ids(places_[row]->id);
      batch.add_positions(stamps_[row].checked ? stamps_[row].position : -1);
      batch.add_append_ids(stamps_[row].append_id);
      batch.add_sequences(stamps_[row].sequence);
    }
  }

  PendingStep SingleStep(int64_t row) const {
    PendingStep step = {CutRows(whole_, rows(), row, row + 1), places_[row]};
    v1::CacheAccess& access = *step.request.header.mutable_cache();
    access.set_cache_id(places_[row]->id);
    access.set_layer(layer_);
    stamps_[row].CopyTo(access);
    return step;
  }

  // Returns false if the row can't travel as a single step.
  bool AddSingle(int64_t row, const absl::Status& earlier_failure = absl::OkStatus()) {
    PendingStep step = SingleStep(row);
    const absl::Status cut = KeepOwnColumns(step.request, stamps_[row].position + tokens_);
    if (cut.ok()) singles_.push_back({row, std::move(step)});
    if (!cut.ok()) SettleFailure(row, earlier_failure.ok() ? cut : earlier_failure);
    return cut.ok();
  }

  void CountCosts(const std::deque<Part>& parts) {
    for (const auto& [begin, step] : parts) {
      if (!step.reply.ok()) continue;
      AddStats(step.reply->stats, reply_.stats);
      reply_.transport = step.reply->transport;
      reply_.retries += step.reply->retries;
      ++reply_.parts;
    }
  }

  void SendGroups() {
    std::vector<PendingStep*> steps;
    for (Part& group : groups_) steps.push_back(&group.step);
    SendAimed(steps, options_, deadline_);
    CountCosts(groups_);
    for (const auto& [begin, step] : groups_) {
      const int count = step.request.header.caches().cache_ids_size();
      if (!step.reply.ok()) {
        for (int i = 0; i < count; ++i)
          OnFailure(begin + i, step.reply.status(), /*may_pass=*/false);
        continue;
      }
      const v1::CacheBatchProgress& progress = step.reply->caches;
      step.place->owner->NoteDraining(progress.draining());
      auto failure = progress.failures().begin();
      for (int i = 0; i < count; ++i) {
        if (failure != progress.failures().end() && failure->row() == i) {
          OnRefusal(begin + i, *failure++);
        } else if (tokens_ > 0) {
          caches_[begin + i]->tracker().RecordAppend(layer_, stamps_[begin + i], tokens_);
          caches_[begin + i]->residence().Confirm(stamps_[begin + i].sequence);
        }
      }
    }
  }

  void OnRefusal(int64_t row, const v1::CacheBatchProgress::Failure& failure) {
    const Outcome outcome = OutcomeOf(failure);
    Connection& connection = places_[row]->owner->connection();
    // The single step waits for the server's delay, if it is refused too.
    const bool may_pass =
        connection.ReachedAnotherReplica(outcome.status) ||
        (connection.options().max_retries > 0 && RetryDelay(outcome.status, outcome.pushback, 0));
    OnFailure(row, outcome.status, may_pass);
  }

  void OnFailure(int64_t row, const absl::Status& status, bool may_pass) {
    if (!may_pass && !places_[row]->MayHaveMoved(status)) return SettleFailure(row, status);
    reply_.retries += AddSingle(row, status);
  }

  void SendSingles() {
    std::vector<StepOfCache> steps;
    for (auto& [row, step] : singles_) steps.emplace_back(caches_[row], &step);
    SendAndFollow(std::move(steps), options_, deadline_);
    CountCosts(singles_);
    for (auto& [row, step] : singles_) Settle(row, step);
  }

  void SettleFailure(int64_t row, const absl::Status& status) {
    PendingStep step = SingleStep(row);
    step.reply = status;
    Settle(row, step);
  }

  void Settle(int64_t row, PendingStep& step) {
    caches_[row]->Settle(step, deadline_);
    if (!step.reply.ok()) Fail(row, step.reply.status());
  }

  void Fail(int64_t row, const absl::Status& status) {
    statuses_[row] = status;
    for (const Output& output : CutRows(whole_, rows(), row, row + 1).outputs) {
      if (!output.gpu) std::ranges::fill(output.into.front(), std::byte{0});
    }
  }

  const std::vector<CacheState*> caches_;
  std::vector<std::shared_ptr<const Place>> places_;
  const int layer_;
  const CallOptions& options_;
  const Deadline deadline_;
  int64_t tokens_ = 0;
  WireRequest whole_;
  std::vector<AppendTracker::Stamps> stamps_;
  std::deque<Part> groups_, singles_;
  Reply reply_;
  std::vector<absl::Status> statuses_;
};

}  // namespace

absl::Status BatchResult::status() const {
  const auto failed = std::ranges::find_if_not(statuses, &absl::Status::ok);
  return failed != statuses.end() ? *failed : absl::OkStatus();
}

absl::StatusOr<BatchResult> AttendBatch(std::span<Cache* const> caches, int layer, const Step& step,
                                        const CallOptions& options) {
  ATTND_ASSIGN_OR_RETURN(std::vector<CacheState*> states, CheckBatch(caches, layer, step, options));
  return BatchCall(std::move(states), layer, options).Run(step);
}

}  // namespace attnd::client
