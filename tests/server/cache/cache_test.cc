// The rules of caches, one by one.
#include "tests/server/cache/cache_test.h"

#include "server/session/batch_session.h"
#include "server/session/cache_calls.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;

TEST_F(CacheTest, ARepeatedAppendGetsItsResultAndAppendsNothing) {
  const std::string id = Create(TinySpec({{.window = 10}}));
  const v1::AttendRequest step = StepOf(TinyCase(300, 300), id, 0, 0);
  const v1::AttendResponse first = rig_->Run(step).value();
  v1::AttendRequest other_keys = step;
  other_keys.mutable_v()->mutable_data()->assign(step.v().data().size(), '\0');
  for (const auto& again : {rig_->Run(step), rig_->Stream(step, 999), rig_->Run(other_keys)}) {
    EXPECT_EQ(again.value().out().data(), first.out().data());
    EXPECT_EQ(again.value().cache().length(), 300);
  }
  v1::AttendRequest next = StepOf(TinyCase(1, 301), id, 0, 300);
  v1::AttendRequest reused = next;
  reused.mutable_cache()->set_append_id(step.cache().append_id());
  EXPECT_THAT(rig_->Run(reused).status(), Fails(kFailedPrecondition, "append_id"));
  ASSERT_TRUE(rig_->Run(next).ok());
  EXPECT_THAT(rig_->Run(step).status(),
              Fails(kFailedPrecondition, "position: got 0, expected 301"));
}

TEST_F(CacheTest, ALateCopyOfAnAppendOrATruncationChangesNothing) {
  const std::string id = Create(TinySpec({{}, {}}));
  const auto numbered = [&](uint64_t sequence, int layer, int64_t position) {
    v1::AttendRequest step = StepOf(TinyCase(1, position + 4), id, layer, position);
    step.mutable_cache()->set_sequence(sequence);
    return step;
  };
  const auto overtaken = Fails(kFailedPrecondition, "a later call has reached layer");
  const v1::AttendRequest draft = numbered(2, 0, 0);
  ASSERT_TRUE(rig_->Run(draft).ok());
  EXPECT_TRUE(rig_->Run(numbered(1, 1, 0)).ok());  // Layers keep no order among them.
  ASSERT_TRUE(rig_->Find(id)->Truncate(0, /*sequence=*/3).ok());
  EXPECT_THAT(rig_->Run(draft).status(), overtaken);
  ASSERT_TRUE(rig_->Run(numbered(4, 1, 0)).ok());
  EXPECT_THAT(rig_->Find(id)->Truncate(0, /*sequence=*/3), overtaken);
  EXPECT_THAT(rig_->Run(numbered(6, 0, 4)).status(), Fails(kFailedPrecondition, "position"));
  EXPECT_THAT(rig_->Run(numbered(5, 0, 0)).status(), overtaken);
  EXPECT_THAT(rig_->Lengths(id), ElementsAre(0, 4));
  EXPECT_TRUE(rig_->Run(numbered(0, 0, 0)).ok());
}

TEST_F(CacheTest, ARequestKeyMakesOneCacheWhichEndsSoonUnlessItIsNamed) {
  const std::string parent = rig_->caches->Create(rig_->caller, TinySpec(), absl::Hours(1), 0)->id;
  const auto fork = [&](const std::string& key, double lease = 0) -> absl::StatusOr<std::string> {
    v1::ForkCacheRequest request;
    request.set_cache_id(parent);
    request.set_lease_seconds(lease);
    request.set_request_key(key);
    v1::ForkCacheResponse response;
    absl::Status status = CacheCalls({*rig_->caches, rig_->caller}).Answer(request, response);
    if (!status.ok()) return status;
    return response.cache().cache_id();
  };
  const std::string a(16, 'a'), b(64, 'b');
  EXPECT_THAT(fork("short").status(), Fails(kInvalidArgument, "request_key: got 5"));
  EXPECT_THAT(fork(b + "b").status(), Fails(kInvalidArgument, "request_key: got 65"));
  const std::string named = fork(a).value();
  const std::string orphan = fork(b).value();
  EXPECT_EQ(fork(b).value(), orphan);
  EXPECT_NE(fork(b, /*lease=*/5).value(), orphan);
  rig_->caller.identity = "another";
  EXPECT_THAT(fork(a).status(), Fails(kNotFound, "not this caller's"));
  rig_->caller.identity = "";

  ASSERT_TRUE(Lookup(named).ok());
  rig_->clock.Advance(Cache::kUnclaimedLease);
  rig_->caches->Sweep();
  EXPECT_THAT(fork(b).status(), Fails(kNotFound, "expired"));
  Release(named);
  EXPECT_THAT(fork(a).status(), Fails(kNotFound, "released"));
  EXPECT_EQ(rig_->caches->pool(0).accounts(), 1);
}

TEST_F(CacheTest, ABadStepIsRefusedByName) {
  const std::string id = Create();
  const auto refusal = [&](const std::function<void(v1::AttendRequest&)>& edit) {
    v1::AttendRequest step = StepOf(TinyCase(2, 2), id, 0, 0);
    edit(step);
    return rig_->Run(step).status();
  };
  const auto invalid = [](const char* text) { return Fails(kInvalidArgument, text); };
  EXPECT_THAT(refusal([](auto& s) { s.mutable_cache()->set_layer(1); }), invalid("layer: got 1"));
  EXPECT_THAT(refusal([](auto& s) { s.mutable_cache()->set_layer(-1); }), invalid("layer: got -1"));
  EXPECT_THAT(refusal([](auto& s) { s.mutable_cache()->clear_position(); }), invalid("position"));
  EXPECT_THAT(refusal([](auto& s) { s.mutable_cache()->clear_append_id(); }), invalid("append_id"));
  EXPECT_THAT(refusal([](auto& s) { s.clear_v(); }), invalid("v: got 0 tokens, expected k's 2"));
  EXPECT_THAT(refusal([](auto& s) { s.mutable_k()->mutable_data()->pop_back(); }),
              invalid("k.data"));
  EXPECT_THAT(refusal([](auto& s) { s.mutable_k()->mutable_shape()->SwapElements(1, 2); }),
              invalid("k.shape: got [1, 1, 2, 4], expected [1, tokens, 1, 4]"));
  EXPECT_THAT(refusal([](auto& s) { s.mutable_options()->add_cu_seqlens_q(0); }),
              invalid("cu_seqlens"));
  EXPECT_THAT(refusal([](auto& s) { s.mutable_options()->set_softcap(-1); }), invalid("softcap"));
  EXPECT_THAT(refusal([](auto& s) {
                s.mutable_q()->set_dtype(v1::DATA_TYPE_FLOAT16);
                s.mutable_q()->set_shape(1, 4);
              }),
              invalid("q.dtype: got float16, expected the cache's float32"));
  EXPECT_EQ(pages(), 0);
  EXPECT_THAT(rig_->Lengths(id), ElementsAre(0));
}

TEST_F(CacheTest, ABadSpecIsRefusedByName) {
  const auto invalid = [](const char* text) { return Fails(kInvalidArgument, text); };
  EXPECT_THAT(TryCreate(TinySpec({})).status(), invalid("spec.layers: got 0"));
  EXPECT_THAT(TryCreate(TinySpec({{}, {.window = -2}})).status(), invalid("layers[1].window"));
  EXPECT_THAT(TryCreate(TinySpec({{}}, -1)).status(), invalid("rollback_tokens"));
  EXPECT_THAT(TryCreate({{{}}, 1, 577, 4}).status(), invalid("spec.head_dim: got 577"));
  EXPECT_THAT(TryCreate({{{}}, 1, 4, 4, DType::kBool}).status(), invalid("spec.dtype"));
  EXPECT_THAT(TryCreate(TinySpec(), -1).status(), invalid("reserve_tokens"));
  const CacheSpec largest = {std::vector<LayerSpec>(1024), kMaxHeads, 512, 512};
  EXPECT_THAT(TryCreate(largest, kMaxSequenceLength).status(), invalid("--cache-bytes"));
}

TEST_F(CacheTest, AnAppendThatIsUnderWayIsUnseenAndExcludesOthers) {
  const std::string id = Create(TinySpec({{}, {}}));
  ASSERT_TRUE(Append(id, 10).ok());
  const v1::AttendRequest step = StepOf(TinyCase(1, 11), id, 0, 10);
  const auto pending = rig_->Start(step);
  EXPECT_THAT(rig_->Run(step).status(), Fails(kResourceExhausted, "under way"));
  EXPECT_THAT(rig_->Find(id)->Truncate(5), Fails(kResourceExhausted, "under way"));
  EXPECT_EQ(rig_->Run(StepOf(TinyCase(1, 10), id, 0, 10)).value().cache().length(), 10);
  EXPECT_THAT(Fork(id).value().cache->usage().lengths, ElementsAre(10, 0));
  EXPECT_TRUE(Append(id, 1, /*layer=*/1).ok());
  ASSERT_TRUE(rig_->Finish(*pending).ok());
  EXPECT_THAT(rig_->Lengths(id), ElementsAre(11, 1));
}

TEST_F(CacheTest, PagesUnderAStepOutliveTheLeaseAndARelease) {
  const std::string id = Create();
  const Case c = TinyCase(200, 200);
  const auto pending = rig_->Start(StepOf(c, id, 0, 0));
  rig_->clock.Advance(2 * kLease);
  rig_->caches->Sweep();
  Release(id);
  EXPECT_EQ(pages(), 4);
  EXPECT_EQ(BitDifference(c, ResultOf(rig_->Finish(*pending).value()), ComputeDirectly(c)), "");
  EXPECT_EQ(pages(), 0);
}

TEST_F(CacheTest, AReaderKeepsItsKeysThroughATruncationAndAnAppend) {
  const std::string id = Create();
  ASSERT_TRUE(Append(id, 40).ok());
  const auto blocker = rig_->Start(RequestOf(TinyCase(1, 1)));
  const Case c = TinyCase(1, 40);
  const auto reader = rig_->Start(StepOf(c, id, 0, 40));
  ASSERT_TRUE(rig_->Find(id)->Truncate(20).ok());
  const auto writer =
      rig_->Start(StepOf(RandomCase({.q_len = 0, .kv_len = 40, .head_dim = 4}), id, 0, 20));
  EXPECT_EQ(BitDifference(c, ResultOf(rig_->Finish(*reader).value()), ComputeDirectly(c)), "");
  EXPECT_TRUE(rig_->Finish(*writer).ok());
}

TEST_F(CacheTest, AMissingCacheIsExplained) {
  rig_->caches->SetReplica("a");
  const std::string released = Create();
  const std::string expired = Create();
  const std::string used = Create();
  Release(released);
  for (int i = 0; i < 3; ++i) {
    rig_->clock.Advance(kLease / 2);
    ASSERT_TRUE(Append(used, 1).ok());
  }
  EXPECT_THAT(Lookup(released), Fails(kNotFound, "was released"));
  EXPECT_THAT(Lookup(expired), Fails(kNotFound, "expired"));
  EXPECT_THAT(Lookup("nonsense"), Fails(kNotFound, "is unknown"));
  rig_->caller.identity = "another";
  EXPECT_THAT(Lookup(used), Fails(kNotFound, "not this caller's"));
  UsePool(8);
  rig_->caches->SetReplica("a");
  EXPECT_THAT(Lookup(used), Fails(kNotFound, "lost in a restart"));
  rig_->caches->SetReplica("b");
  EXPECT_THAT(Lookup(used), Fails(kNotFound, "another replica"));
}

TEST_F(CacheTest, TheLastStepThatAttendedCanBeUndoneWithoutARollback) {
  const std::string id = Create(TinySpec({{.window = 10}}));
  ASSERT_TRUE(Append(id, 300).ok());
  ASSERT_TRUE(rig_->Run(StepOf(TinyCase(200, 500), id, 0, 300)).ok());
  EXPECT_THAT(rig_->Find(id)->Truncate(299), Fails(kFailedPrecondition, "at least 300"));
  EXPECT_EQ(rig_->Find(id)->Truncate(300), absl::OkStatus());
}

TEST_F(CacheTest, ARequestOfABatchNeverPassesOneOnItsLayer) {
  const std::string id = Create();
  v1::BatchRequest batch;
  *batch.add_requests() = StepOf(TinyCase(1, 5), id, 0, 0);
  for (int i = 0; i < 2; ++i)
    (*batch.add_requests() = StepOf(TinyCase(1, 5), id, 0, 5)).mutable_cache()->clear_position();
  BatchSession session(
      {.make_session = [&] { return rig_->setup(); },
       .record = [](const absl::Status&, const Session*) {},
       .hold_message = [](int64_t) { return absl::ResourceExhaustedError("full"); }},
      batch);
  while (!session.Poll(absl::OkStatus())) rig_->ComputeAll();
  EXPECT_EQ(session.response().results(0).code(), 0);
  for (const int i : {1, 2}) EXPECT_GT(session.response().results(i).retry_delay_ms(), 0);
}

TEST_F(CacheTest, TheStepsOfABatchShareOneLaunchThoughWorkersAreIdle) {
  rig_ = std::make_unique<CacheRig>(Rig::Options{.workers = 2});
  const std::string parent = Create();
  ASSERT_TRUE(Append(parent, 128).ok());
  const Case c = TinyCase(1, 129);
  v1::BatchRequest batch;
  for (int i = 0; i < 5; ++i) *batch.add_requests() = StepOf(c, Fork(parent)->id, 0, 128);
  batch.mutable_requests(0)->mutable_cache()->set_position(7);  // A refusal holds nobody up.
  BatchSession session({.make_session = [&] { return rig_->setup(); },
                        .record = [](const absl::Status&, const Session*) {}},
                       batch);

  ASSERT_FALSE(session.Poll(absl::OkStatus()));
  EXPECT_EQ(std::ranges::count_if(rig_->workers, &FakeWorker::busy), 1);
  // The kernel can tell that the forks share their first two pages.
  const auto& segments = (*std::ranges::find_if(rig_->workers, &FakeWorker::busy))->segments();
  ASSERT_EQ(segments.size(), 4);
  for (const Segment& segment : segments) {
    const int32_t* const pages = segment.page_table.host_pages;
    ASSERT_NE(pages, nullptr);
    EXPECT_TRUE(std::equal(pages, pages + 3, segment.page_table.pages));
    EXPECT_TRUE(std::equal(pages, pages + 2, segments[0].page_table.host_pages));
  }
  rig_->ComputeAll();
  ASSERT_TRUE(session.Poll(absl::OkStatus()));
  EXPECT_NE(session.response().results(0).code(), 0);
  for (int i = 1; i < 5; ++i) {
    const v1::AttendResponse& response = session.response().results(i).response();
    EXPECT_EQ(response.stats().batch_size(), 4);
    EXPECT_EQ(BitDifference(c, ResultOf(response), ComputeDirectly(c)), "");
  }
}

TEST_F(CacheTest, AHoldDelaysOnlyItsOwnStepsAndCallersShareTheNextLaunch) {
  const auto start = [&](const char* caller, const LaunchHold* hold) {
    rig_->caller.name = caller;
    SessionSetup setup = rig_->setup();
    if (hold != nullptr) setup.held = hold->flag();
    return std::make_unique<CacheRig::Pending>(setup, StepOf(TinyCase(1, 5), Create(), 0, 0));
  };
  std::optional<LaunchHold> hold(*rig_->scheduler);
  const auto held = start("a", &*hold);
  EXPECT_FALSE(rig_->workers[0]->busy());
  const auto first = start("b", nullptr);
  EXPECT_TRUE(rig_->workers[0]->busy());
  const auto second = start("c", nullptr);
  hold.reset();
  EXPECT_EQ(rig_->Finish(*first)->stats().batch_size(), 1);
  EXPECT_EQ(rig_->Finish(*held)->stats().batch_size(), 2);
  EXPECT_EQ(rig_->Finish(*second)->stats().batch_size(), 2);
}

TEST_F(CacheTest, SmallStepsShareALaunchAndMakeNoCopyOfTheirOwn) {
  rig_ = std::make_unique<CacheRig>(Rig::Options{.mailbox_bytes = 1 << 20});
  rig_->backends[0]->before_copy = [] { return absl::InternalError("a copy"); };
  const Case c = TinyCase(3, 70);
  std::vector<std::unique_ptr<CacheRig::Pending>> steps(5);
  for (auto& step : steps) step = rig_->Start(StepOf(c, Create(), 0, 0));
  for (const auto& step : steps) {
    const v1::AttendResponse response = rig_->Finish(*step).value();
    EXPECT_EQ(BitDifference(c, ResultOf(response), ComputeDirectly(c)), "");
    EXPECT_EQ(response.stats().batch_size(), step == steps.front() ? 1 : 4);
    EXPECT_EQ(response.stats().memory().resident_kv_bytes(), 2 * kTinyPageBytes);
  }
  EXPECT_EQ(rig_->device().mailbox().usage().used_bytes, 0);
}

}  // namespace
}  // namespace attnd::test
