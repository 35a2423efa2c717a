#include "attnd/client/sharded_cache.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "attnd/client/merge.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/cache/cache_state.h"
#include "client/cpp/cache/spec.h"
#include "client/cpp/split/box.h"
#include "client/cpp/wire/error_details.h"

namespace attnd::client {
namespace {

// A shard with a window keeps this much more, so that a step of this size can be taken back. Before
// a larger one it is forked.
constexpr int64_t kUndoTokens = 64;

// Returns the options for one of several calls that share a deadline.
CallOptions Until(absl::Time deadline, CallOptions options) {
  options.timeout = deadline - absl::Now();
  options.on_block = nullptr;
  return options;
}

absl::Status OfShard(size_t shard, const absl::Status& status) {
  if (status.ok()) return status;
  return Reworded(status, absl::StrCat("shard ", shard, ": ", status.message()));
}

// Returns the step's options, with nothing left to a default that depends on the length or the
// layer.
StepOptions WithDefaultsFilledIn(const Step& step, const LayerWindow& window, int64_t kv_len) {
  StepOptions options = step.options;
  if (!options.q_offset) options.q_offset = options.k_offset + kv_len - step.q->spec.shape[1];
  if (!options.window_left) {
    options.window_left = window.left;
    if (options.sink_tokens == 0) options.sink_tokens = window.sink_tokens;
  }
  return options;
}

// Checks that the bias and the masks span all keys. No shard could, since none sees them all.
absl::Status CheckWhole(const CacheOptions& cache, int layer, const Step& step, int64_t kv_len) {
  const LayerShape shape = cache.ShapeOf(layer);
  ProblemSpec spec = {.q = step.q->spec,
                      .k = {cache.dtype, {1, kv_len, shape.kv_heads, shape.head_dim}},
                      .v = {cache.dtype, {1, kv_len, shape.kv_heads, shape.value_dim}},
                      .options = {.k_offset = {step.options.k_offset},
                                  .block_size = step.options.block_size,
                                  .block_offset = step.options.block_offset}};
  ForEachOptionalInput(
      step, [&](Role, const TensorRef& tensor, auto member) { spec.*member = tensor.spec; });
  return Problem::Create(std::move(spec)).status();
}

TensorRef SliceTokens(TensorRef tensor, int64_t first, int64_t count) {
  const size_t stride = tensor.data.size() / tensor.spec.shape[1];
  tensor.spec.shape[1] = count;
  tensor.data = tensor.data.subspan(first * stride, count * stride);
  return tensor;
}

// Returns the columns of a bias or a mask that belong to some keys. A copy goes into `storage`.
absl::StatusOr<TensorRef> SliceKeys(const TensorRef& tensor, int64_t first, int64_t count,
                                    std::vector<Tensor>& storage) {
  Box box;
  for (const int64_t size : tensor.spec.shape) box.push_back({0, size});
  if (box.empty() || box.back().end == 1 || box.back().end == count) return tensor;
  box.back() = {first, first + count};
  ATTND_ASSIGN_OR_RETURN(storage.emplace_back(), CopyBox(tensor, box));
  return storage.back().ref();
}

// Returns the indices with -1 for each that names a key of another shard. The shard holds `own` of
// the layer's `kv_len` keys. No shard could tell such an index from one that is out of range.
absl::StatusOr<TensorRef> OwnIndices(const Step& step, int64_t kv_len, Range own,
                                     std::vector<Tensor>& storage) {
  const TensorRef& all = step.key_indices.value();
  ATTND_ASSIGN_OR_RETURN(storage.emplace_back(), Tensor::Allocate(all.spec, "key_indices"));
  for (size_t at = 0; at < all.data.size(); at += sizeof(int32_t)) {
    int32_t index = 0;
    std::memcpy(&index, &all.data[at], sizeof(index));
    const int64_t key = index - step.options.k_offset;
    if (index != kNoKey && (key < 0 || key >= kv_len))
      return IndexOutOfRange(index, step.options.k_offset, kv_len);
    if (key < own.begin || key >= own.end) index = kNoKey;
    std::memcpy(&storage.back().mutable_data()[at], &index, sizeof(index));
  }
  return storage.back().ref();
}

// Gives `part` what the shard that holds the keys `own` needs of the step's bias, masks and
// patterns.
absl::Status CutAlongKeys(const Step& step, int64_t kv_len, Range own, Step& part,
                          std::vector<Tensor>& storage) {
  if (step.bias) {
    ATTND_ASSIGN_OR_RETURN(part.bias, SliceKeys(*step.bias, own.begin, own.size(), storage));
  }
  if (step.mask) {
    ATTND_ASSIGN_OR_RETURN(part.mask, SliceKeys(*step.mask, own.begin, own.size(), storage));
  }
  part.key_ranges = step.key_ranges;  // They hold positions, which are the same for each shard.
  if (step.block_mask) {
    const int64_t size = step.options.block_size, first = own.begin + step.options.block_offset;
    part.options.block_offset = first % size;
    ATTND_ASSIGN_OR_RETURN(part.block_mask,
                           SliceKeys(*step.block_mask, first / size,
                                     CeilDiv(first % size + own.size(), size), storage));
  }
  if (step.key_indices) {
    ATTND_ASSIGN_OR_RETURN(part.key_indices, OwnIndices(step, kv_len, own, storage));
  }
  return absl::OkStatus();
}

// This process cuts the bias, masks and indices and merges the results, so it must be able to read
// them.
absl::Status CheckOnHost(const Step& step, Cache& shard) {
  if (!step.into.out.empty() || !step.into.lse.empty()) {
    return absl::InvalidArgumentError("into: got a place, expected none for a sharded cache");
  }
  const GpuRegions* const gpu =
      CacheState::Of(shard)->residence().place()->owner->connection().gpu();
  for (const auto& [name, scores] :
       {std::pair("bias or mask", step.bias), std::pair("bias or mask", step.mask),
        std::pair("block_mask", step.block_mask), std::pair("key_indices", step.key_indices)}) {
    if (gpu == nullptr || !scores) continue;
    ATTND_ASSIGN_OR_RETURN(const auto found, gpu->driver().Locate(scores->data, name));
    if (!found) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(name, ": got one on a GPU, expected host memory"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ShardedCache> ShardedCache::Create(std::span<const Client* const> clients,
                                                  int64_t shard_tokens, const CacheOptions& cache,
                                                  const CallOptions& options) {
  if (clients.empty() || std::ranges::count(clients, nullptr) > 0) {
    return absl::InvalidArgumentError(
        "clients: got none or a null one, expected one for each shard");
  }
  ATTND_RETURN_IF_ERROR(CheckRange("shard_tokens", shard_tokens, 1, kMaxSequenceLength));
  absl::Duration timeout = absl::InfiniteDuration();
  for (const Client* client : clients) timeout = std::min(timeout, client->timeout());
  const absl::Time deadline = Deadline::Of(options, timeout).time;
  ATTND_RETURN_IF_ERROR(CheckOptions(cache));
  ShardedCache sharded(cache, shard_tokens, clients.size(), timeout);
  // A negative number goes to the server as it is, and is refused there.
  const auto share = [&](size_t n, int64_t tokens) {
    return tokens < 0 ? tokens : sharded.Share(n, tokens);
  };
  CacheOptions part = cache;
  part.layers = 1;
  if (part.rollback_tokens >= 0) {
    part.rollback_tokens =
        std::min<int64_t>(part.rollback_tokens, kMaxSequenceLength - kUndoTokens) + kUndoTokens;
  }
  for (int i = 0; i < cache.layers; ++i) {
    const LayerWindow window = WindowOf(cache, i);
    if (!cache.shapes.empty()) part.shapes = {cache.shapes[i]};
    Layer& layer = sharded.layers_.emplace_back();
    for (size_t n = 0; n < clients.size(); ++n) {
      part.windows = {{window.left, share(n, window.sink_tokens)}};
      part.reserve_tokens = share(n, cache.reserve_tokens);
      absl::StatusOr<Cache> made = clients[n]->CreateCache(part, Until(deadline, options));
      if (!made.ok()) return OfShard(n, made.status());
      layer.shards.push_back({*std::move(made)});
    }
  }
  return sharded;
}

absl::StatusOr<Result> ShardedCache::Attend(int layer, const Step& step,
                                            const CallOptions& options) {
  const absl::Time deadline = Deadline::Of(options, timeout_).time;
  ATTND_RETURN_IF_ERROR(CheckStep(options_, layer, step));
  Layer& state = layers_[layer];
  ATTND_RETURN_IF_ERROR(CheckOnHost(step, state.shards[0].cache));
  const LayerWindow window = WindowOf(options_, layer);
  const int64_t length = state.length + NewTokens(step);
  if (step.q) ATTND_RETURN_IF_ERROR(CheckWhole(options_, layer, step, length));
  ATTND_RETURN_IF_ERROR(Repair(state, deadline, options));

  std::vector<CacheStep> steps;
  std::vector<size_t> asked;
  std::vector<Tensor> slices;
  std::map<size_t, Cache> backups;
  for (size_t n = 0; n < shard_count_; ++n) {
    const int64_t held = Share(n, state.length);
    const int64_t keys = Share(n, length);
    // Where no shard has work, the first says what comes of that.
    const bool first_anyway = n == 0 && (step.q || length == state.length);
    if (keys == (step.q ? 0 : held) && !first_anyway) continue;

    Step part = {.q = step.q};
    if (keys > held) {
      part.k = SliceTokens(*step.k, Begin(n) + held - state.length, keys - held);
      if (step.v) part.v = SliceTokens(*step.v, Begin(n) + held - state.length, keys - held);
    }
    if (step.q) {
      part.options = WithDefaultsFilledIn(step, window, length);
      part.options.k_offset += Begin(n);
      if (n > 0) part.options.sinks.clear();
      ATTND_RETURN_IF_ERROR(CutAlongKeys(step, length, {Begin(n), Begin(n) + keys}, part, slices));
    } else if (keys == held) {
      part = step;
    }
    Cache& cache = state.shards[n].cache;
    if (window.left != kUnbounded && keys - held > kUndoTokens) {
      absl::StatusOr<Cache> backup = cache.Fork(Until(deadline, options));
      if (!backup.ok()) return OfShard(n, backup.status());
      backups.emplace(n, *std::move(backup));
    }
    steps.push_back({&cache, 0, std::move(part)});
    asked.push_back(n);
  }

  std::vector<absl::StatusOr<Result>> results = AttendMany(steps, Until(deadline, options));
  std::vector<Result> parts;
  absl::Status failure;
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].ok()) parts.push_back(*std::move(results[i]));
    failure.Update(OfShard(asked[i], results[i].status()));
  }
  absl::StatusOr<Result> whole = failure.ok() ? Merge(parts) : failure;
  if (!whole.ok()) {
    for (size_t i = 0; i < steps.size(); ++i) {
      state.shards[asked[i]].suspect = steps[i].step.k.has_value();
    }
    for (auto& [n, backup] : backups) state.shards[n] = {std::move(backup)};
    return whole;
  }
  state.length = length;
  state.greatest_length = std::max(state.greatest_length, length);
  ReportAsOneBlock(whole->out, whole->lse, options);
  return whole;
}

absl::StatusOr<Stats> ShardedCache::Append(int layer, const TensorRef& k, const TensorRef& v,
                                           const CallOptions& options) {
  ATTND_ASSIGN_OR_RETURN(Result result, Attend(layer, AppendOf(k, v), options));
  return std::move(result.stats);
}

absl::StatusOr<ShardedCache> ShardedCache::Fork(const CallOptions& options) {
  const absl::Time deadline = Deadline::Of(options, timeout_).time;
  ShardedCache fork(options_, shard_tokens_, shard_count_, timeout_);
  for (Layer& layer : layers_) {
    ATTND_RETURN_IF_ERROR(Repair(layer, deadline, options));
    fork.layers_.push_back({.length = layer.length, .greatest_length = layer.greatest_length});
    for (size_t n = 0; n < shard_count_; ++n) {
      absl::StatusOr<Cache> made = layer.shards[n].cache.Fork(Until(deadline, options));
      if (!made.ok()) return OfShard(n, made.status());
      fork.layers_.back().shards.push_back({*std::move(made)});
    }
  }
  return fork;
}

absl::Status ShardedCache::Truncate(int64_t length, const CallOptions& options) {
  const absl::Time deadline = Deadline::Of(options, timeout_).time;
  ATTND_RETURN_IF_ERROR(CheckRange("length", length, 0, std::ranges::max(lengths())));
  // No shard may refuse after another has cut.
  for (int i = 0; i < options_.layers; ++i) {
    const int64_t least = layers_[i].greatest_length - options_.rollback_tokens;
    if (WindowOf(options_, i).left != kUnbounded && length < std::min(least, layers_[i].length)) {
      const std::string message =
          absl::StrCat("length: got ", length, ", expected at least ", least, ", since layer ", i,
                       " has a window and rollback_tokens is ", options_.rollback_tokens);
      return WithDetails(absl::FailedPreconditionError(message), {"CACHE_KEYS_FREED"});
    }
  }
  for (Layer& layer : layers_) layer.length = std::min(layer.length, length);
  for (Layer& layer : layers_) ATTND_RETURN_IF_ERROR(Repair(layer, deadline, options));
  return absl::OkStatus();
}

absl::Status ShardedCache::Release(const CallOptions& options) {
  const absl::Time deadline = Deadline::Of(options, timeout_).time;
  absl::Status status;
  for (Layer& layer : layers_) {
    for (size_t n = 0; n < shard_count_; ++n) {
      status.Update(OfShard(n, layer.shards[n].cache.Release(Until(deadline, options))));
    }
  }
  return status;
}

std::vector<int64_t> ShardedCache::lengths() const {
  std::vector<int64_t> lengths;
  for (const Layer& layer : layers_) lengths.push_back(layer.length);
  return lengths;
}

bool ShardedCache::draining() const {
  return std::ranges::any_of(layers_, [](const Layer& layer) {
    return std::ranges::any_of(layer.shards, &Cache::draining, &Shard::cache);
  });
}

int64_t ShardedCache::Share(size_t shard, int64_t length) const {
  const int64_t rest = std::max<int64_t>(0, length - Begin(shard));
  return shard + 1 == shard_count_ ? rest : std::min(rest, shard_tokens_);
}

absl::Status ShardedCache::Repair(Layer& layer, absl::Time deadline, const CallOptions& options) {
  for (size_t n = 0; n < shard_count_; ++n) {
    Shard& shard = layer.shards[n];
    const int64_t share = Share(n, layer.length);
    if (!shard.suspect && shard.cache.lengths().front() == share) continue;
    shard.suspect = true;
    ATTND_RETURN_IF_ERROR(OfShard(n, shard.cache.Truncate(share, Until(deadline, options))));
    shard.suspect = false;
  }
  return absl::OkStatus();
}

}  // namespace attnd::client
