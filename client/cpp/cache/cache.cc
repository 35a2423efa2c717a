#include "attnd/client/cache.h"

#include "absl/cleanup/cleanup.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/cache/cache_state.h"
#include "client/cpp/cache/spec.h"
#include "client/cpp/regions/host_copies.h"

namespace attnd::client {

Cache::Cache(std::unique_ptr<CacheState> state) : state_(std::move(state)) {}
Cache::Cache(Cache&&) noexcept = default;
Cache& Cache::operator=(Cache&&) noexcept = default;
Cache::~Cache() = default;

absl::StatusOr<Result> Cache::Attend(int layer, const Step& step, const CallOptions& options) {
  const Deadline deadline = Deadline::Of(options, state_->timeout());
  PendingStep pending;
  ATTND_ASSIGN_OR_RETURN(pending.request, state_->Prepare(layer, step, options, deadline));
  // A block can't be taken back, so a step that has reported one doesn't follow its cache.
  bool reported = false;
  bool small = false;
  const auto send = [&] {
    Owner& owner = state_->Aim(pending);
    small = owner.SharedMessageBytes(pending.request, options.transport).has_value();
    if (small) return owner.SendTogether({&pending}, options, deadline);
    CallOptions watched = options;
    if (options.on_block) {
      watched.on_block = [&](const OutputBlock& block) {
        reported = true;
        options.on_block(block);
      };
    }
    owner.SendAlone(pending, std::move(watched), deadline);
  };
  {
    const absl::Cleanup settle = [&] { state_->Settle(pending, deadline); };  // on_block may throw.
    Pursuit pursuit(state_->residence());
    for (send(); !pending.reply.ok() && !reported; send()) {
      const absl::Status end = pursuit.Follow(pending.place, pending.reply.status(), deadline);
      pending.reply = end.ok() ? PendingStep().reply.status() : end;
      if (!end.ok()) break;
    }
  }
  ATTND_RETURN_IF_ERROR(pending.reply.status());
  if (small) ReportAsOneBlock(pending.reply->tensors[0], pending.reply->tensors[1], options);
  ATTND_RETURN_IF_ERROR(ReturnToGpu(pending.request, *pending.reply));
  return ToResult(*std::move(pending.reply));
}

absl::StatusOr<Stats> Cache::Append(int layer, const TensorRef& k, const TensorRef& v,
                                    const CallOptions& options) {
  ATTND_ASSIGN_OR_RETURN(Result result, Attend(layer, AppendOf(k, v), options));
  return std::move(result.stats);
}

absl::StatusOr<Cache> Cache::Fork(const CallOptions& options) const {
  return state_->Fork(Deadline::Of(options, state_->timeout()));
}

absl::Status Cache::Truncate(int64_t length, const CallOptions& options) {
  return state_->Truncate(length, Deadline::Of(options, state_->timeout()));
}

absl::StatusOr<CacheInfo> Cache::Inspect(const CallOptions& options) {
  return state_->Inspect(Deadline::Of(options, state_->timeout()));
}

absl::StatusOr<SavedContext> Cache::Save(const std::string& name, const SaveOptions& save,
                                         const CallOptions& options) {
  return state_->Save(name, save, Deadline::Of(options, state_->timeout()));
}

absl::StatusOr<LayerKeys> Cache::Read(int layer, const CallOptions& options) {
  return state_->Read(layer, Deadline::Of(options, state_->timeout()));
}

absl::Status Cache::Release(const CallOptions& options) {
  return state_->Release(Deadline::Of(options, state_->timeout()), /*patient=*/true);
}

const std::string& Cache::id() const { return state_->residence().id(); }
const std::string& Cache::address() const { return state_->residence().address(); }
std::vector<int64_t> Cache::lengths() const { return state_->lengths(); }
bool Cache::draining() const { return state_->residence().place()->owner->draining(); }
const std::optional<SavedContext>& Cache::opened_from() const { return state_->opened_from(); }
const std::string& Cache::attachment() const { return state_->attachment(); }

}  // namespace attnd::client
