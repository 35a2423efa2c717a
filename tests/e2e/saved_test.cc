// The C++ client's saved contexts, and its caches through a restart of replicas that share a store.
#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/client/certificates.h"
#include "tests/e2e/cache_cases.h"
#include "tests/e2e/server.h"

namespace attnd::e2e {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

class SharedStore : public ::testing::Test {
 protected:
  // Outgoing connections take their ports on 127.0.0.1, so these stay free during a restart.
  SharedStore() {
    for (size_t i = 0; i < replicas_.size(); ++i) {
      addresses_[i] = absl::StrCat("127.0.0.", i + 2, ":0");
      Start(i);
    }
    client_ = client::Client::Connect("ipv4:" + addresses_[0] + "," + addresses_[1]).value();
  }

  void Start(size_t i) {
    replicas_[i].emplace(Words{"--listen", addresses_[i], "--admin-listen", "127.0.0.1:0",
                               "--device", "cpu", "--cache-bytes", "64MiB", "--max-queue-bytes",
                               "64MiB", "--shutdown-grace", "50s", "--store",
                               "file:" + dir_.Path("store")});
    addresses_[i] = replicas_[i]->address();
  }
  void RestartEach() {
    for (size_t i = 0; i < replicas_.size(); ++i) {
      replicas_[i].reset();
      Start(i);
    }
  }

  client::Cache Filled(Mirror& mirror, int64_t tokens) {
    client::Cache cache = client_->CreateCache(mirror.options()).value();
    for (int layer = 0; layer < mirror.options().layers; ++layer) {
      ExpectRight(cache, mirror.Next({.layer = layer, .new_tokens = tokens, .q_len = 1}, random_));
    }
    return cache;
  }
  static void ExpectRight(client::Cache& cache, const StepCase& c,
                          const client::CallOptions& options = {}) {
    EXPECT_EQ(test::AccuracyFailure(c.whole, Send(cache, c, options)), "");
  }

  const TempDir dir_;
  std::array<std::string, 2> addresses_;
  std::array<std::optional<Server>, 2> replicas_;
  std::optional<client::Client> client_;
  Mirror mirror_{{.layers = 2, .kv_heads = 2, .head_dim = 16, .value_dim = 8}};
  test::Random random_{3};
};

TEST_F(SharedStore, LatentsInFp8AreSavedAndAttendedToAsTheyAreRead) {
  test::Case c = test::RandomCase({DType::kBFloat16, 1, 2, 70, 4, 1, 48, 32}, {.causal = true});
  const client::CacheOptions options = {.kv_heads = 1,
                                        .head_dim = 48,
                                        .value_dim = 32,
                                        .dtype = DType::kBFloat16,
                                        .kv_dtype = DType::kFloat8E4M3,
                                        .value_in_key = true};
  client::Cache cache = client_->CreateCache(options).value();
  EXPECT_TRUE(absl::IsInvalidArgument(cache.Append(0, {c.spec.k, c.k}, {c.spec.v, c.v}).status()));
  ASSERT_EQ(cache.Append(0, {c.spec.k, c.k}, {}).status(), absl::OkStatus());
  EXPECT_EQ(cache.Save("latents").value().spec.kv_dtype, DType::kFloat8E4M3);

  client::Cache opened = client_->OpenCache("latents").value();
  const client::LayerKeys keys = opened.Read(0).value();
  EXPECT_FALSE(std::ranges::equal(keys.k.data(), c.k));
  const client::TensorRef q = {c.spec.q, c.q};
  const client::Result step = opened.Attend(0, {.q = q}).value();
  for (const client::Request& request :
       {client::Request{.q = q, .k = keys.k.ref(), .v = keys.v.ref(), .options = {.causal = true}},
        client::Request{.q = q, .k = keys.k.ref(), .options = {.causal = true, .value_dim = 32}}}) {
    EXPECT_TRUE(
        std::ranges::equal(client_->Attention(request).value().out.data(), step.out.data()));
  }
}

TEST_F(SharedStore, ASavedContextOpensOnEachReplicaAsAPrivateFork) {
  const client::SaveOptions save = {absl::Hours(1), {{"title", "A"}}, std::string("\0\xff", 2)};
  const client::SavedContext saved = Filled(mirror_, 70).Save("a/b", save).value();
  EXPECT_TRUE(saved.durable);
  EXPECT_LT(absl::AbsDuration(saved.expires_at - saved.saved_at - save.ttl), absl::Seconds(1));
  for (const std::optional<Server>& replica : replicas_) {
    client::Cache fork = replica->client().OpenCache("a/b").value();
    EXPECT_EQ(fork.opened_from().value().version, saved.version);
    EXPECT_EQ(fork.attachment(), save.attachment);
    ExpectRight(fork, Mirror(mirror_).Next({.layer = 1}, random_));
  }

  const std::vector<client::SavedContext> listed = client_->ListSaved().value();
  ASSERT_EQ(listed.size(), 1);
  EXPECT_THAT(listed[0].lengths, ElementsAre(70, 70));
  EXPECT_THAT(listed[0].metadata, ElementsAre(Pair("title", "A")));
  EXPECT_TRUE(client_->DeleteSaved("a/b").value());
  EXPECT_FALSE(client_->DeleteSaved("a/b").value());
  EXPECT_THAT(client_->ListSaved().value(), IsEmpty());
  EXPECT_EQ(client::DetailsOf(client_->OpenCache("a/b").status()).reason, "SAVED_NOT_FOUND");
}

TEST_F(SharedStore, LayersThatDifferKeepTheirShapes) {
  Mirror mirror({.layers = 3,
                 .kv_heads = 4,
                 .head_dim = 16,
                 .shapes = {{.value_dim = 8}, {.kv_heads = 1, .head_dim = 40}, {}}});
  const client::SavedContext saved = Filled(mirror, 70).Save("a").value();
  for (int layer = 0; layer < 3; ++layer) {
    EXPECT_EQ(saved.spec.ShapeOf(layer), mirror.options().ShapeOf(layer));
  }
  for (const std::optional<Server>& replica : replicas_) {
    client::Cache fork = replica->client().OpenCache("a").value();
    for (int layer = 0; layer < 3; ++layer) {
      ExpectRight(fork, Mirror(mirror).Next({.layer = layer, .group = 2}, random_));
    }
    EXPECT_THAT(fork.Read(1).value().v.spec().shape, ElementsAre(1, 71, 1, 40));

    const StepCase c = Mirror(mirror).Next({.layer = 1}, random_);
    ExpectFailure(fork.Attend(0, c.step()), absl::StatusCode::kInvalidArgument, "heads, 16]");
    ASSERT_EQ(fork.Truncate(70), absl::OkStatus());
    const std::array batch = {&fork};
    const Answer answer = ToAnswer(c.whole, client::AttendBatch(batch, 1, c.step()));
    EXPECT_EQ(test::AccuracyFailure(c.whole, answer), "");
  }
  ExpectFailure(client_->CreateCache({.layers = 2, .shapes = {{1, 8}}}),
                absl::StatusCode::kInvalidArgument, "shapes: got 1, expected 0 or 2");
  ExpectFailure(client_->CreateCache({.layers = 2, .shapes = {{1, 8}, {.head_dim = 8}}}),
                absl::StatusCode::kInvalidArgument, "shapes[1]: got no kv_heads");
}

TEST_F(SharedStore, ALayerOfSeveralMessagesIsReadBack) {
  client::Cache cache = client_->CreateCache(mirror_.options()).value();
  const StepCase c = mirror_.Next({.new_tokens = 30'000, .q_len = 1}, random_);
  const client::Step step = c.step();
  ASSERT_TRUE(cache.Append(0, step.k.value(), step.v.value()).ok());
  const client::LayerKeys keys = cache.Read(0).value();
  EXPECT_TRUE(std::ranges::equal(keys.k.data(), step.k.value().data));
  EXPECT_TRUE(std::ranges::equal(keys.v.data(), step.v.value().data));
  ASSERT_EQ(keys.ranges.size(), 1);
  EXPECT_EQ(keys.ranges[0].end, 30'000);
  EXPECT_THAT(cache.Read(1).value().v.spec().shape, ElementsAre(1, 0, 2, 8));
  ExpectFailure(cache.Read(2), absl::StatusCode::kInvalidArgument, "layer");
  ExpectFailure(cache.Save("a", {.ttl = absl::ZeroDuration()}), absl::StatusCode::kInvalidArgument,
                "ttl");
}

TEST_F(SharedStore, EveryKindOfCallFollowsItsCacheEvenWithoutItsClient) {
  std::vector<Mirror> mirrors(7, mirror_);
  std::vector<client::Cache> caches;
  caches.reserve(mirrors.size());
  for (Mirror& mirror : mirrors) caches.push_back(Filled(mirror, 70));
  const std::string& first_id = caches[0].id();
  client_.reset();
  for (size_t i = 0; i < replicas_.size(); ++i) {
    replicas_[i].reset();
    Start(i);
    ExpectRight(caches[0], mirrors[0].Next({.new_tokens = 3}, random_), Streamed());
    client::Cache fork = caches[1].Fork().value();
    ExpectRight(fork, Mirror(mirrors[1]).Next({}, random_));
    EXPECT_TRUE(caches[2].Truncate(10).ok());
    EXPECT_THAT(caches[3].Save("moved").value().lengths, ElementsAre(70, 70));
    EXPECT_EQ(caches[4].Read(0).value().ranges.at(0).end, 70);
    EXPECT_THAT(caches[5].Inspect().value().lengths, ElementsAre(70, 70));
    const StepCase row = mirrors[6].Next({}, random_);
    client::BatchResult batch = client::AttendBatch(std::array{&caches[6]}, 0, row.step()).value();
    EXPECT_EQ(batch.status(), absl::OkStatus());
    EXPECT_EQ(
        test::AccuracyFailure(row.whole, ToAnswer(row.whole, client::Result(std::move(batch)))),
        "");
  }
  EXPECT_NE(caches[0].id(), first_id);
  EXPECT_FALSE(caches[0].draining());
}

TEST_F(SharedStore, GenerationsGoOnWhileEachReplicaRestarts) {
  constexpr size_t kCaches = 4;
  std::vector<Mirror> mirrors(kCaches, mirror_);
  std::vector<client::Cache> caches;
  std::vector<std::string> first_ids;
  for (Mirror& mirror : mirrors) first_ids.push_back(caches.emplace_back(Filled(mirror, 70)).id());

  std::atomic<bool> restarted = false;
  std::jthread generate([&] {
    for (bool last = false; !last; absl::SleepFor(absl::Milliseconds(2))) {
      last = restarted;
      ExpectRight(caches[0], mirrors[0].Next({}, random_));
      std::vector<StepCase> cases;
      std::vector<client::CacheStep> steps;
      for (size_t i = 1; i < kCaches; ++i) cases.push_back(mirrors[i].Next({}, random_));
      for (size_t i = 1; i < kCaches; ++i) steps.push_back({&caches[i], 0, cases[i - 1].step()});
      const auto results = client::AttendMany(steps);
      for (size_t i = 0; i < cases.size(); ++i) {
        ASSERT_EQ(test::AccuracyFailure(cases[i].whole, ToAnswer(cases[i].whole, results[i])), "");
      }
    }
  });
  RestartEach();
  restarted = true;
  generate.join();
  for (size_t i = 0; i < kCaches; ++i) {
    EXPECT_NE(caches[i].id(), first_ids[i]);
    EXPECT_EQ(caches[i].Inspect().value().lengths, mirrors[i].lengths());
  }
}

TEST_F(SharedStore, AnIdleCacheMovesByItself) {
  client::CacheOptions options = mirror_.options();
  options.lease = absl::Seconds(12);
  Mirror mirror(options);
  client::Cache cache = Filled(mirror, 70);
  const size_t owner = cache.address() == addresses_[0] ? 0 : 1;
  replicas_[owner].reset();
  ASSERT_TRUE(Eventually([&] { return cache.address() == addresses_[1 - owner]; }));
  ExpectRight(cache, mirror.Next({}, random_));
}

TEST_F(SharedStore, ACrashStillLosesTheCacheAndSaysSo) {
  client::Cache cache = Filled(mirror_, 3);
  const size_t owner = cache.address() == addresses_[0] ? 0 : 1;
  replicas_[owner]->Stop(SIGKILL);
  Start(owner);
  EXPECT_EQ(client::DetailsOf(cache.Inspect().status()).reason, "CACHE_LOST_IN_RESTART");
}

}  // namespace
}  // namespace attnd::e2e
