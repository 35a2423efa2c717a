// Which layers move between a device and the host tier, and what they keep on the way.
#include "tests/server/cache/cache_test.h"

namespace attnd::test {
namespace {

class TiersTest : public CacheTest {
 protected:
  TiersTest() {
    rig_ = std::make_unique<CacheRig>(
        Rig::Options{.cache_bytes = 16 * kTinyPageBytes, .host_cache_bytes = 64 * kTinyPageBytes});
  }

  std::string Filled(int64_t pages, int64_t reserve = 0) {
    rig_->clock.Advance(absl::Milliseconds(1));
    const auto made = rig_->caches->tiers().Overcome<CacheStore::Named>(
        rig_->caller, Cancellation(), [&] { return TryCreate(TinySpec(), reserve); });
    EXPECT_EQ(Append(made.value().id, pages * kPageTokens), absl::OkStatus());
    return made->id;
  }
  void Evict(const std::string& id) {
    ASSERT_EQ(rig_->Find(id)->EvictLayer(-1, copied_).value(), Cache::Eviction::kDone);
  }
  void Restore(const std::string& id) {
    ASSERT_EQ(rig_->Find(id)->RestoreLayer(0, copied_), absl::OkStatus());
  }
  bool OnHost(const std::string& id) { return rig_->Find(id)->usage().host_bytes > 0; }
  int64_t host_pages() const {
    return rig_->caches->shared_memory().host_tier->usage().used_bytes / kTinyPageBytes;
  }
  Bytes KeysOf(const std::string& id) {
    Bytes k(rig_->Lengths(id)[0] * TinySpec().format(0).row_bytes(PagePart::kK));
    EXPECT_EQ(rig_->Find(id)->keys(0).Read(PagePart::kK, 0, k, false), absl::OkStatus());
    return k;
  }

  int64_t copied_ = 0;
};

TEST_F(TiersTest, TheLeastRecentlyUsedCacheMakesWay) {
  const std::string first = Filled(4), second = Filled(4), third = Filled(4);
  ASSERT_EQ(Append(first, 0), absl::OkStatus());
  Filled(4);
  EXPECT_EQ(std::tuple(OnHost(first), OnHost(second), OnHost(third)),
            std::tuple(false, true, false));
}

TEST_F(TiersTest, ACacheWithAReserveOrARunningStepStays) {
  const std::string reserved = Filled(4, 4 * kPageTokens), running = Filled(4);
  const auto step = rig_->Start(StepOf(TinyCase(1, 4 * kPageTokens), running, 0, 4 * kPageTokens));
  const std::string idle = Filled(4);
  Filled(4);
  EXPECT_EQ(std::tuple(OnHost(reserved), OnHost(running), OnHost(idle)),
            std::tuple(false, false, true));
  EXPECT_TRUE(rig_->Finish(*step).ok());
}

TEST_F(TiersTest, ForksShareTheirPagesInBothTiers) {
  const std::string parent = Filled(5), fork = Fork(parent)->id;
  Evict(parent);
  Evict(fork);
  EXPECT_EQ(std::pair(pages(), host_pages()), std::pair(0L, 5L));
  Restore(fork);
  Restore(parent);
  EXPECT_EQ(std::tuple(pages(), host_pages(), copied_), std::tuple(5, 0, 10 * kTinyPageBytes));
}

TEST_F(TiersTest, TheNextLayersComeBackWithOneAsFarAsThePoolHasRoomToSpare) {
  constexpr int kLayers = 4;
  const auto on_host_after_step = [&](int64_t reserved_pages) {
    const std::string id = Create(TinySpec(std::vector<LayerSpec>(kLayers)));
    for (int i = 0; i < kLayers; ++i) EXPECT_EQ(Append(id, 2 * kPageTokens, i), absl::OkStatus());
    for (int i = 0; i <= kLayers; ++i) Evict(id);  // At last it gives up its headroom.
    const std::string other = Create(TinySpec(), reserved_pages * kPageTokens);
    EXPECT_EQ(Append(id, 0, /*layer=*/1), absl::OkStatus());
    std::vector<int> on_host;
    for (int i = 0; i < kLayers; ++i) {
      if (rig_->Find(id)->keys(i).layer().tier() == Tier::kHost) on_host.push_back(i);
    }
    Release(id);
    Release(other);
    return on_host;
  };
  EXPECT_EQ(on_host_after_step(1), std::vector({0}));
  EXPECT_EQ(on_host_after_step(10), std::vector({0, 3}));
  EXPECT_EQ(on_host_after_step(12), std::vector({0, 2, 3}));
}

TEST_F(TiersTest, ATenantIsChargedOnceForTwins) {
  const std::string parent = Filled(5), fork = Fork(parent)->id;
  const auto charged = [&] {
    return rig_->caches->shared_memory().tenants.All().at("") / kTinyPageBytes;
  };
  Evict(fork);
  EXPECT_EQ(std::tuple(pages(), host_pages(), charged()), std::tuple(5, 5, 5));
  Release(parent);
  EXPECT_EQ(charged(), 5);
  Release(fork);
  EXPECT_EQ(charged(), 0);
}

TEST_F(TiersTest, WhatCannotMakeWayLeavesRoomForALayerToComeBack) {
  rig_ = std::make_unique<CacheRig>(
      Rig::Options{.cache_bytes = 16 * kTinyPageBytes, .host_cache_bytes = 8 * kTinyPageBytes});
  const std::string small = Filled(4);
  Evict(small);
  Evict(small);  // Now it gives up its headroom.
  EXPECT_FALSE(TryCreate(TinySpec(), 13 * kPageTokens).ok());
  const std::string large = Filled(9);
  while (Append(large, kPageTokens).ok()) continue;
  EXPECT_EQ(rig_->Lengths(large)[0], 12 * kPageTokens);
  EXPECT_EQ(Append(small, 0), absl::OkStatus());
}

TEST_F(TiersTest, AnAppendLeavesAPageAloneWhoseTwinAForkHolds) {
  const std::string parent = Filled(2), fork = Fork(parent)->id;
  const Bytes keys = KeysOf(fork);
  Evict(fork);
  ASSERT_EQ(rig_->Find(parent)->Truncate(70), absl::OkStatus());
  Case other = TinyCase(0, 100);
  std::ranges::fill(other.k, std::byte{0});
  ASSERT_TRUE(rig_->Run(StepOf(other, parent, 0, 70)).ok());
  Restore(fork);
  EXPECT_EQ(KeysOf(fork), keys);
}

TEST_F(TiersTest, AForkThatMovesDuringItsParentsAppendTakesNothingFromIt) {
  const std::string parent = Create();
  ASSERT_EQ(Append(parent, 10), absl::OkStatus());
  const Case whole = TinyCase(0, kPageTokens);
  StreamSession append(rig_->setup());
  const auto messages = StreamOf(StepOf(whole, parent, 0, 10), 100);
  append.Receive(messages.front());
  Evict(Fork(parent)->id);
  for (const auto& message : std::span(messages).subspan(1)) append.Receive(message);
  append.EndInput();
  ASSERT_TRUE(rig_->Finish(append).ok());
  const Bytes keys = KeysOf(parent);
  Evict(parent);
  EXPECT_EQ(KeysOf(parent), keys);
}

TEST_F(TiersTest, AStepThatIsGivenUpWhileItWaitsChangesNothing) {
  const std::string id = Filled(2);
  ASSERT_TRUE(rig_->Find(id)->Freeze(absl::ZeroDuration()));
  v1::AttendResponse response;
  UnarySession step(rig_->setup(), response);
  step.Receive(StepOf(TinyCase(1, 200), id, 0, 2 * kPageTokens));
  ASSERT_EQ(step.Poll(), std::nullopt);
  step.Abort(absl::CancelledError());
  EXPECT_EQ(step.Poll(), absl::CancelledError());
  rig_->Find(id)->Thaw();
  EXPECT_EQ(rig_->Lengths(id)[0], 2 * kPageTokens);
}

TEST_F(TiersTest, ACacheIsNotFrozenInTheMiddleOfAnAppend) {
  const std::string id = Create();
  const auto step = rig_->Start(StepOf(TinyCase(1, 1), id, 0, 0));
  EXPECT_FALSE(rig_->Find(id)->Freeze(absl::ZeroDuration()));
  ASSERT_TRUE(rig_->Finish(*step).ok());
  ASSERT_TRUE(rig_->Find(id)->Freeze(absl::ZeroDuration()));
  rig_->clock.Advance(2 * kLease);
  EXPECT_EQ(Lookup(id), absl::OkStatus());
}

}  // namespace
}  // namespace attnd::test
