// Keeps K and V on a server, so that a step sends only its new tokens. proto/attnd/v1/cache.proto
// has the server's rules.
//
//   absl::StatusOr<Cache> cache = client.CreateCache(
//       {.layers = 32, .kv_heads = 8, .head_dim = 128, .dtype = DType::kBFloat16});
//   absl::StatusOr<Result> result = cache->Attend(layer, {.q = q, .k = k, .v = v});
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/client/client.h"

namespace attnd::client {

// The keys that a layer's steps attend to by default. The layer frees the keys outside its window.
struct LayerWindow {
  int64_t left = kUnbounded;
  int64_t sink_tokens = 0;
};

// The shape of one token's K and V in a layer. A field that is 0 is as in CacheOptions.
struct LayerShape {
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;

  bool operator==(const LayerShape&) const = default;
};

// Describes a new cache.
struct CacheOptions {
  int layers = 1;
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;  // 0 means the same as each layer's head_dim.
  DType dtype = DType::kFloat32;
  // Give no window, one for all layers, or one for each layer.
  std::vector<LayerWindow> windows;
  // How many tokens Truncate() can take off a layer that has a window.
  int64_t rollback_tokens = 0;
  // Takes the pages for this many tokens of each layer at once.
  int64_t reserve_tokens = 0;
  // How long the cache outlives a client that is gone. The client renews it in the background.
  absl::Duration lease = absl::Seconds(60);
  // Give no shape, or one for each layer if the layers differ.
  std::vector<LayerShape> shapes;
  // With kFloat8E4M3, the server rounds K and V to FP8 as it appends. Steps and Read() still use
  // `dtype`.
  std::optional<DType> kv_dtype;
  // Makes v the first value_dim columns of k, in every layer. Steps then give no v.
  bool value_in_key = false;

  // Returns the shape of a layer that exists, with every field filled in.
  LayerShape ShapeOf(int layer) const;
};

// The options of a step. They are AttentionOptions for one sequence, with defaults that suit a
// cache.
struct StepOptions {
  std::optional<double> scale;
  bool causal = true;
  std::optional<int64_t> q_offset;  // By default the last query stands at the last key.
  int64_t k_offset = 0;
  // If this is unset, the layer's window applies. So do its sink tokens, unless sink_tokens is
  // positive.
  std::optional<int64_t> window_left;
  int64_t window_right = kUnbounded;
  int64_t sink_tokens = 0;
  double softcap = 0;
  std::vector<float> alibi_slopes;
  std::vector<float> sinks;
  int64_t block_size = kDefaultBlockSize;
  int64_t block_offset = 0;

  // Returns the options with which a step computes what a stateless request would. The layer's
  // window then does not apply. Fails if `options` describe several sequences.
  static absl::StatusOr<StepOptions> From(const AttentionOptions& options);
};

// Appends k and v, where they are given, and then attends with q, where it is given. The data is
// borrowed until the call returns.
//
// With ClientOptions::cuda_ipc, any tensor and any place may lie on the cache's GPU. The server may
// still read such a k and v after the step was given up, so leave them as they are until the step
// has been repeated or Client::ReleaseGpuMemory() has returned.
struct Step {
  std::optional<TensorRef> q;  // [1, q_len, heads, head_dim]
  std::optional<TensorRef> k;  // [1, tokens, kv_heads, head_dim]
  std::optional<TensorRef> v;  // [1, tokens, kv_heads, value_dim]
  // The bias and the mask span all of the layer's keys, this step's included.
  std::optional<TensorRef> bias;
  std::optional<TensorRef> mask;
  StepOptions options;
  OutputPlaces into;
  // The sparse patterns mean what their namesakes in proto/attnd/v1/attention.proto do.
  std::optional<TensorRef> key_ranges;   // int32 [1, q_len, 2]
  std::optional<TensorRef> block_mask;   // bool; options.block_size gives the size of its blocks.
  std::optional<TensorRef> key_indices;  // int32 [1, q_len, kv_heads or 1, n]
};

// What the server knows of a cache. Each field means what its namesake in cache.proto does.
struct CacheInfo {
  std::string cache_id;
  std::vector<int64_t> lengths;
  int64_t resident_bytes = 0;
  absl::Duration lease;
  std::string device;
  std::string owner_address;
  std::string boot_id;
  bool draining = false;
};

// Describes a save.
struct SaveOptions {
  absl::Duration ttl = absl::InfiniteDuration();  // The saved context ends after this long.
  // Notes that Client::ListSaved() shows. They are UTF-8: at most 256 entries and 64 KiB.
  std::map<std::string, std::string> metadata;
  // Up to 16 MiB of the caller's own, which an opened cache has as its attachment().
  std::string attachment;
};

// A snapshot of a cache. Each field means what its namesake in saved.proto does.
struct SavedContext {
  std::string name;
  std::string version;
  CacheOptions spec;  // Its `reserve_tokens` and `lease` are not saved.
  std::vector<int64_t> lengths;
  int64_t bytes = 0;
  std::map<std::string, std::string> metadata;
  absl::Time saved_at;
  absl::Time expires_at = absl::InfiniteFuture();
  bool durable = false;
};

// The K and V that a layer holds.
struct LayerKeys {
  struct Range {
    int64_t first = 0;
    int64_t end = 0;
  };

  Tensor k;  // [1, tokens, kv_heads, head_dim]
  Tensor v;  // [1, tokens, kv_heads, value_dim]
  // The positions of those tokens, in order. A window leaves out those that it has freed.
  std::vector<Range> ranges;
};

class CacheState;

// A handle to one sequence's K and V, which lie on one replica. If that replica drains and has a
// store, the cache moves to another by itself. It may outlive its Client. It is thread-safe, but if
// two threads change one layer at the same time, one of them may fail.
//
// A step that the server refuses leaves the cache as it was. After a deadline, a stop or a lost
// server, an append may or may not have happened. Then either:
//   - repeat the step, which appends once in all; or
//   - call Inspect() or Truncate(), and go on from lengths().
// Any other step fails with FAILED_PRECONDITION if the append did happen, and updates lengths().
// If different appends to one layer went unanswered, only Truncate() to lengths() is sure to help.
class Cache {
 public:
  Cache(Cache&&) noexcept;
  Cache& operator=(Cache&&) noexcept;
  // Releases the cache. If the server is out of reach, it leaves that to the lease.
  ~Cache();

  // Makes one step on a layer. A step without q gives a result with no rows. With Transport::kAuto,
  // a small step takes a stream that stays open, and its result says kUnary. A large step uses
  // several connections, unless it has `on_block`.
  absl::StatusOr<Result> Attend(int layer, const Step& step, const CallOptions& options = {});

  // Appends k and v without attending. The append happens whole or not at all. With
  // CacheOptions::value_in_key, `v` is {}.
  absl::StatusOr<Stats> Append(int layer, const TensorRef& k, const TensorRef& v,
                               const CallOptions& options = {});

  // The next six calls use only `timeout` and `stop` of their options.
  //
  // Returns a copy that shares this cache's pages, and may outlive it.
  absl::StatusOr<Cache> Fork(const CallOptions& options = {}) const;
  // Cuts every layer that is longer than `length` to that length.
  absl::Status Truncate(int64_t length, const CallOptions& options = {});
  // Asks the server for the cache's state, and brings lengths() up to date.
  absl::StatusOr<CacheInfo> Inspect(const CallOptions& options = {});
  // Saves a snapshot that Client::OpenCache() can open, and replaces any of the same name. The name
  // is any UTF-8 of 1 to 1024 bytes. With a store, the call returns once the snapshot is durable.
  absl::StatusOr<SavedContext> Save(const std::string& name, const SaveOptions& save = {},
                                    const CallOptions& options = {});
  // Reads a layer back. Fails with FAILED_PRECONDITION if the layer changes meanwhile.
  absl::StatusOr<LayerKeys> Read(int layer, const CallOptions& options = {});
  // Frees the cache. Even if this fails, the lease is no longer renewed, and later calls fail with
  // NOT_FOUND.
  absl::Status Release(const CallOptions& options = {});

  // The remaining members make no call to the server.
  //
  // Returns the cache's id on its present server. A move to another replica changes it.
  const std::string& id() const;
  // Returns the address to which the cache's calls go.
  const std::string& address() const;
  // Returns the number of tokens in each layer, those that a window has freed included.
  std::vector<int64_t> lengths() const;
  // Whether the server has said that it is stopping. Without a store, it then serves this cache
  // only for a limited time.
  bool draining() const;
  // These two are empty unless Client::OpenCache() returned this cache.
  const std::optional<SavedContext>& opened_from() const;
  const std::string& attachment() const;

 private:
  friend class CacheState;

  explicit Cache(std::unique_ptr<CacheState> state);

  std::unique_ptr<CacheState> state_;
};

// What AttendBatch() returns. Its out and lse have a row for each cache. Those of a row that failed
// are zeros, or on a GPU anything.
struct BatchResult : Result {
  std::vector<absl::Status> statuses;  // One for each cache.

  // Returns the first failure among the rows, if there is one.
  absl::Status status() const;
};

// Makes a step on the same layer of each cache. The first axis of the step's tensors has a row for
// each cache, and each row gives the bits that Cache::Attend() would. This is the quickest way to
// decode a batch: the rows for one server travel as one request, and run as one piece of work.
//
// The caches may have different lengths. The last axis of a bias or a mask is at least as long as
// the longest, and a cache of n keys uses its last n columns. That suits padding on the left.
// alibi_slopes may have a row for each cache. The other options are the same for all.
//
// The call itself fails only if the arguments don't suit the caches, and then nothing was sent.
// Any other failure is in `statuses`. `options.on_block` must be empty, and `keep_in_region` has no
// effect.
absl::StatusOr<BatchResult> AttendBatch(std::span<Cache* const> caches, int layer, const Step& step,
                                        const CallOptions& options = {});

// One step of AttendMany(), with the cache and the layer that it is for.
struct CacheStep {
  Cache* cache = nullptr;
  int layer = 0;
  Step step;
};

// Makes the steps side by side, and gives each a result of its own. With Transport::kAuto, the
// small steps for one server travel in one message. Steps on the same layer of a cache run in
// order, and once an append has failed, those behind it get ABORTED. `options.on_block` must be
// empty.
std::vector<absl::StatusOr<Result>> AttendMany(std::span<const CacheStep> steps,
                                               const CallOptions& options = {});

}  // namespace attnd::client
