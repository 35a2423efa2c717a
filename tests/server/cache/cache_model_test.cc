// Random calls on caches that share a small pool, against a model that keeps every key. Half
// of the runs have a host tier and a store.
#include <algorithm>
#include <list>
#include <map>

#include "server/store/saved_contexts.h"
#include "tests/client/temp_dir.h"
#include "tests/server/support/cache_fixture.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

constexpr absl::Duration kModelLease = absl::Seconds(100);

struct ModelLayer {
  Bytes k, v;
  int64_t length = 0;
  int64_t greatest_length = 0;
};

struct ModelCache {
  std::string id;
  CacheSpec spec;
  std::vector<ModelLayer> layers;
  absl::Time last_use;
};

class CacheModel {
 public:
  explicit CacheModel(uint64_t seed)
      : random_(seed),
        tiered_(seed % 4 >= 2),
        rig_({.cache_bytes = tiered_ ? 150 << 10 : 300 << 10,
              .host_cache_bytes = tiered_ ? 400 << 10 : 0,
              .mailbox_bytes = seed % 2 == 0 ? 1 << 20 : 0}),
        saved_({}, ContextFiles::Open("file:" + dir_.Path("store"), NoPinning, metrics_).value(),
               *rig_.caches, metrics_) {
    std::ranges::fill(rig_.backends[0]->cache_memory(), std::byte{0xff});  // NaN in every dtype.
  }

  void Act() {
    if (model_.empty() || OneIn(25)) return Create();
    ModelCache& cache = *std::next(model_.begin(), Below(std::ssize(model_)));
    const std::string id = cache.id;
    cache.last_use = rig_.clock.Now();
    std::vector<int64_t> lengths;
    for (const ModelLayer& layer : cache.layers) lengths.push_back(layer.length);
    ASSERT_EQ(rig_.Lengths(id), lengths);

    const int64_t action = Below(40);
    if (action < 3) return Fork(id, cache);
    if (action < 8) return Truncate(id, cache);
    if (action < 10) return Release(id);
    if (action < 12) return Wait(kModelLease / 5 * (1 + Below(3)));
    if (action < 14) return Read(id, cache);
    if (action < 15 && tiered_) return SaveAndOpen(id, cache);
    Step(id, cache);
  }

  void EndWithEveryPageFree() {
    Wait(kModelLease);
    EXPECT_EQ(rig_.page_bytes(), 0);
    EXPECT_EQ(rig_.caches->pool(0).spare_bytes(), rig_.caches->pool(0).usage().capacity_bytes);
    EXPECT_EQ(rig_.used_bytes(), 0);
    for (const auto& [tenant, bytes] : rig_.caches->shared_memory().tenants.All())
      EXPECT_EQ(bytes, 0);
  }

  std::map<std::string, int> seen;

 private:
  int64_t Below(int64_t end) { return static_cast<int64_t>(random_.Bits() % end); }
  bool OneIn(int64_t n) { return Below(n) == 0; }

  // Whether a call that should succeed was refused for want of room.
  bool Full(const absl::Status& status) {
    EXPECT_TRUE(status.ok() || absl::IsResourceExhausted(status)) << status;
    seen["full"] += status.ok() ? 0 : 1;
    return !status.ok();
  }

  absl::StatusOr<CacheStore::Named> WithRoom(
      absl::FunctionRef<absl::StatusOr<CacheStore::Named>()> make) {
    return rig_.caches->tiers().Overcome(rig_.caller, Cancellation(), make);
  }

  void Create() {
    CacheSpec spec = {.layers = std::vector<LayerSpec>(1 + Below(3)),
                      .kv_heads = 1 + Below(2),
                      .head_dim = 1 + Below(9),
                      .value_dim = 1 + Below(9),
                      .dtype = OneIn(2) ? DType::kFloat32 : DType::kBFloat16,
                      .rollback_tokens = Below(3) * 40};
    for (LayerSpec& layer : spec.layers) {
      if (OneIn(2))
        layer = {.window = OneIn(8) ? 0 : Below(130), .sink_tokens = Below(3) * Below(50)};
    }
    if (spec.layers.size() > 1 && OneIn(2))
      spec.layers.back().dims = {1 + Below(2), 1 + Below(5), 1 + Below(5)};
    const int64_t reserve = OneIn(tiered_ ? 20 : 4) ? Below(300) : 0;
    const auto made =
        WithRoom([&] { return rig_.caches->Create(rig_.caller, spec, kModelLease, reserve); });
    if (Full(made.status())) return;
    model_.push_back(
        {made->id, spec, std::vector<ModelLayer>(spec.layers.size()), rig_.clock.Now()});
  }

  void Fork(const std::string& id, const ModelCache& cache) {
    const auto fork = WithRoom([&] { return rig_.caches->Fork(rig_.caller, id, std::nullopt); });
    if (Full(fork.status())) return;
    model_.emplace_back(cache).id = fork->id;
    ++seen["fork"];
  }

  void Read(const std::string& id, const ModelCache& cache) {
    const int64_t index = Below(std::ssize(cache.layers));
    const KeptKeys keys = rig_.Find(id)->keys(index);
    for (const Role role : {Role::kK, Role::kV}) {
      Bytes kept = role == Role::kK ? cache.layers[index].k : cache.layers[index].v;
      const int64_t row = cache.spec.format(index).sent_row_bytes(role);
      if (const Range freed = keys.layer().freed(); !freed.empty()) {
        kept.erase(kept.begin() + freed.begin * row, kept.begin() + freed.end * row);
      }
      const int64_t offset = Below(std::ssize(kept) + 1);
      Bytes read(kept.size() - offset);
      ASSERT_EQ(keys.Read(ElementsOf(role), offset, read, OneIn(2)), absl::OkStatus());
      ASSERT_TRUE(std::ranges::equal(read, std::span(kept).subspan(offset)));
    }
    ++seen[keys.layer().tier() == Tier::kHost ? "read from host" : "read"];
  }

  void SaveAndOpen(const std::string& id, const ModelCache& cache) {
    const Cancellation never;
    ASSERT_EQ(saved_.Save(rig_.caller, {id, "name"}, never).status(), absl::OkStatus());
    const std::string folder = FolderOf(kContextsFolder, "", "name");
    if (!OneIn(4)) rig_.caches->snapshots().Remove(folder, *rig_.caches->snapshots().Find(folder));
    const auto opened = saved_.Open(rig_.caller, "name", kModelLease, "", never);
    ASSERT_TRUE(saved_.Delete(folder).value());
    if (Full(opened.status())) return;
    model_.emplace_back(cache).id = opened->id;
    ASSERT_NE(rig_.Find(opened->id), nullptr);  // This lets go of the snapshot.
    ++seen["open"];
  }

  void Release(const std::string& id) {
    ASSERT_TRUE(rig_.caches->Release(rig_.caller, id).ok());
    model_.remove_if([&](const ModelCache& cache) { return cache.id == id; });
  }

  void Wait(absl::Duration time) {
    rig_.clock.Advance(time);
    rig_.caches->Sweep();
    seen["expire"] += static_cast<int>(std::erase_if(model_, [&](const ModelCache& cache) {
      return rig_.clock.Now() >= cache.last_use + kModelLease;
    }));
    ASSERT_EQ(rig_.caches->pool(0).accounts(), std::ssize(model_));
  }

  // Whether the contract says that the layer has every key that a query at `position` sees.
  static bool Promised(const ModelCache& cache, size_t layer, int64_t position) {
    return cache.spec.layers[layer].window == kUnbounded ||
           position + 1 >= cache.layers[layer].greatest_length - cache.spec.rollback_tokens;
  }

  void Truncate(const std::string& id, ModelCache& cache) {
    const int64_t longest = std::ranges::max(cache.layers, {}, &ModelLayer::length).length;
    const int64_t length = std::max<int64_t>(0, longest - Below(OneIn(2) ? 20 : 200));
    const absl::Status status = rig_.Find(id)->Truncate(length);
    bool promised = true;
    for (size_t i = 0; i < cache.layers.size(); ++i) {
      promised &= length >= cache.layers[i].length || Promised(cache, i, length - 1);
    }
    ASSERT_TRUE(status.ok() || (!promised && absl::IsFailedPrecondition(status))) << status;
    ++seen[status.ok() ? "truncate" : "freed"];
    if (!status.ok()) return;
    for (size_t i = 0; i < cache.layers.size(); ++i) {
      ModelLayer& layer = cache.layers[i];
      layer.length = std::min(layer.length, length);
      layer.k.resize(layer.length * cache.spec.format(i).sent_row_bytes(Role::kK));
      layer.v.resize(layer.length * cache.spec.format(i).sent_row_bytes(Role::kV));
    }
  }

  void Step(const std::string& id, ModelCache& cache) {
    const CacheSpec& spec = cache.spec;
    const auto index = static_cast<int>(Below(std::ssize(cache.layers)));
    ModelLayer& layer = cache.layers[index];
    const int64_t tokens = OneIn(2) ? Below(3) : Below(OneIn(4) ? 400 : 70);
    const int64_t queries = OneIn(2) ? tokens : Below(OneIn(4) ? 100 : 2);
    const int64_t length = layer.length + tokens;
    const LayerDims dims = spec.dims(index);
    Case c = RandomCase({spec.dtype, 1, queries, length, dims.kv_heads * 2, dims.kv_heads,
                         dims.head_dim, dims.value_dim},
                        {.causal = !OneIn(4),
                         .window_left = spec.layers[index].window,
                         .sink_tokens = spec.layers[index].sink_tokens},
                        random_.Bits());
    std::ranges::copy(layer.k, c.k.begin());
    std::ranges::copy(layer.v, c.v.begin());
    const v1::AttendRequest request = StepOf(c, id, index, layer.length);
    if (OneIn(8) && Fails(request)) return;

    const auto send = [&] {
      return OneIn(3) ? rig_.Stream(request, 1 + Below(5000)) : rig_.Run(request);
    };
    const absl::StatusOr<v1::AttendResponse> response = send();
    if (absl::IsFailedPrecondition(response.status()) &&
        !Promised(cache, index, length - queries)) {
      ++seen["freed"];
      return;
    }
    if (Full(response.status())) return;
    const Result expected = ComputeDirectly(c);
    ASSERT_EQ(BitDifference(c, ResultOf(*response), expected), "");
    ASSERT_EQ(response->cache().length(), length);
    layer = {c.k, c.v, length, std::max(layer.greatest_length, length)};
    ++seen["step"];
    if (tokens > 0 && OneIn(4)) {
      ASSERT_EQ(BitDifference(c, ResultOf(send().value()), expected), "");
      ++seen["repeat"];
    }
  }

  // Cancels the step after its keys were written. Returns false if it has succeeded before that,
  // as one may that had to wait and has nothing to compute.
  bool Fails(const v1::AttendRequest& request) {
    const int64_t before = rig_.page_bytes();
    const auto pending = rig_.Start(request);
    if (pending->ended) return !pending->ended->ok();
    rig_.ComputeAll();
    pending->session.Abort(absl::CancelledError());
    EXPECT_FALSE(pending->session.Poll().value().ok());
    EXPECT_TRUE(tiered_ || rig_.page_bytes() == before);  // A step may move layers for good.
    ++seen["cancel"];
    return true;
  }

  Random random_;
  const bool tiered_;
  CacheRig rig_;
  const TempDir dir_;
  Metrics metrics_{{}, 0};
  SavedContexts saved_;
  std::list<ModelCache> model_;
};

TEST(CacheModelTest, RandomCallsAgreeWithAModelAndLeaveEveryPageFree) {
  std::map<std::string, int> seen;
  for (uint64_t seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(seed);
    CacheModel model(seed);
    for (int i = 0; i < 1000 && !HasFailure(); ++i) model.Act();
    model.EndWithEveryPageFree();
    for (const auto& [what, count] : model.seen) seen[what] += count;
  }
  for (const char* what : {"step", "repeat", "cancel", "fork", "truncate", "expire", "full",
                           "freed", "read", "read from host", "open"}) {
    EXPECT_GT(seen[what], 20) << what;
  }
}

}  // namespace
}  // namespace attnd::test
