// The backward pass: as a job, and over each kind of call.
#include <algorithm>

#include "tests/server/support/server_fixture.h"
#include "tests/support/draw.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;

// Of the CPU kernel.
int32_t TileKeys(const Rig& rig, const BackwardCase& c) {
  const BackwardSegment segment = c.problem().Segments(PlaceholderBackwardBuffers()).at(0);
  return rig.backends[0]->Plan(segment).value().tile_keys;
}

// The memory starts out as NaN, so a block that ran before its inputs were there would show. So
// would output that counts as filled before it is final.
TEST(BackwardJob, GivesTheSameBitsHoweverItIsChunkedAndSliced) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    Random random(seed);
    BackwardCase c = BackwardOf(DrawCase(seed, {.max_length = 400, .max_head_dim = 16}));
    if (seed % 3 > 0) c = WithAllGradients(std::move(c));
    Rig rig({.memory_bytes = 1 << 30,
             .launch_size = {.flops = static_cast<double>(random.LogUniform(1'000'000'000))}});
    auto job = Job::Admit(*rig.scheduler, c.problem(), {}).value();  // Only to learn its size.
    std::ranges::fill(rig.backends[0]->memory().first(rig.used_bytes()), std::byte{0xff});
    job.reset();
    job = Job::Admit(*rig.scheduler, c.problem(), {}).value();

    const Gradients expected = ComputeDirectly(c);
    const auto check = [&](Role role, const Bytes& whole) {
      Bytes data(job->filled_bytes(role));
      const OutputChunk chunk = {role, 0, {reinterpret_cast<char*>(data.data()), data.size()}};
      return job->Read({&chunk, 1}).ok() && std::equal(data.begin(), data.end(), whole.begin());
    };
    for (std::vector<InputChunk> rest = WholeInputs(c); !rest.empty() || rig.workers[0]->busy();) {
      if (rig.workers[0]->busy() && (rest.empty() || random.Chance(0.7))) {
        rig.workers[0]->Finish(rig.backends[0]->Run(0, rig.workers[0]->work()));
        EXPECT_TRUE(check(Role::kDq, expected.dq) && check(Role::kDk, expected.dk) &&
                    check(Role::kDv, expected.dv) && check(Role::kDsinks, expected.dsinks) &&
                    check(Role::kDbias, expected.dbias))
            << c.forward.Describe();
        continue;
      }
      const auto input = rest.begin() + random.Between(0, std::ssize(rest) - 1);
      const int64_t bytes = random.Between(0, job->total_bytes(input->role) / 4 + 1);
      const InputChunk chunk = {input->role, input->offset, input->data.substr(0, bytes)};
      EXPECT_TRUE(job->Write({&chunk, 1}).ok());
      input->offset += std::ssize(chunk.data);
      input->data.remove_prefix(chunk.data.size());
      if (input->data.empty()) rest.erase(input);
    }
    ASSERT_TRUE(job->computed()) << job->progress().status << c.forward.Describe();
    for (const Role role : OutputsOf(Pass::kBackward)) {
      EXPECT_EQ(job->filled_bytes(role), job->total_bytes(role));
    }
    EXPECT_EQ(BitDifference(c, ReadGradients(*job), expected), "");
  }
}

TEST(BackwardJob, ASliceFillsTheDeviceWithKeyTilesAndOnlyAFirstOneSharesALaunch) {
  Rig rig({.launch_size = {.flops = 1e7, .tiles = 6}});
  const BackwardCase long_case = BackwardOf(
      RandomCase({.q_len = 200, .kv_len = 1000, .heads = 4, .kv_heads = 2, .head_dim = 8}));
  const BackwardCase short_case = BackwardOf(RandomCase({.head_dim = 8}));
  FakeWorker& worker = *rig.workers[0];
  std::vector<std::unique_ptr<Job>> jobs;
  const auto submit = [&](const auto& c) {
    Job& job = *jobs.emplace_back(Job::Admit(*rig.scheduler, c.problem(), {}).value());
    EXPECT_TRUE(job.Write(WholeInputs(c)).ok());
  };
  submit(long_case);
  EXPECT_EQ(worker.work().backward_segments.at(0).keys.size(), 3 * TileKeys(rig, long_case));
  EXPECT_EQ(jobs[0]->filled_bytes(Role::kDk), 0);
  submit(short_case);
  submit(short_case.forward);
  submit(short_case);
  worker.Finish();
  EXPECT_EQ(jobs[0]->filled_bytes(Role::kDk), 3 * TileKeys(rig, long_case) * 2 * 8 * 4);
  EXPECT_EQ(jobs[0]->filled_bytes(Role::kDq), 0);
  EXPECT_EQ(worker.work().backward_segments.size(), 2);
  EXPECT_TRUE(worker.work().segments.empty());
  rig.ComputeAll();

  // Its last slice is small enough to join another.
  Rig roomy({.launch_size = {.flops = 2e8}});
  const auto first = Job::Admit(*roomy.scheduler, long_case.problem(), {}).value();
  const auto second = Job::Admit(*roomy.scheduler, short_case.problem(), {}).value();
  EXPECT_TRUE(first->Write(WholeInputs(long_case)).ok());
  EXPECT_TRUE(second->Write(WholeInputs(short_case)).ok());
  roomy.ComputeAll();
  EXPECT_EQ(first->stats().launches, 2);
  EXPECT_EQ(first->stats().batch_size, 1);
}

TEST(BackwardJob, ALaunchOfOneLongItemHasTheTimeOfADeviceFullOfThem) {
  const BackwardCase c = BackwardOf(RandomCase({.q_len = 4000, .kv_len = 16, .head_dim = 32}));
  Rig rig({.launch_size = {.flops = 2.0 * 5 * 32 * 4000 * 16, .tiles = 10}});
  const auto job = Job::Admit(*rig.scheduler, c.problem(), {}).value();
  EXPECT_TRUE(job->Write(WholeInputs(c)).ok());
  for (const size_t failures : {0, 1}) {
    rig.clock.Advance(9 * Rig::kLaunchTimeout);
    rig.device().batcher().CheckLaunches();
    EXPECT_EQ(rig.device_failures.size(), failures);
  }
}

TEST(BackwardJob, AdmissionCountsItsFlopsAndAllItsTensors) {
  const ProblemSpec spec = MakeSpec({.q_len = 128, .kv_len = 128});
  const BackwardProblem problem = BackwardProblem::Create(MakeBackwardSpec(spec)).value();
  constexpr double kFlops = 10.0 * 64 * 128 * 128;
  constexpr int64_t kTensorBytes = 128 * 64 * 4;
  const auto admit = [&](const Rig::Options& options) {
    return Job::Admit(*Rig(options).scheduler, problem, {}).status();
  };
  EXPECT_THAT(admit({.max_request_flops = kFlops - 1}),
              Fails(kInvalidArgument, "max_request_flops"));
  EXPECT_THAT(admit({.memory_bytes = 8 * kTensorBytes}),
              Fails(kInvalidArgument, "max_request_bytes"));
  Rig rig({.max_request_flops = kFlops});
  const RequestStats stats = Job::Admit(*rig.scheduler, problem, {}).value()->stats();
  EXPECT_EQ(stats.flops, kFlops);
  EXPECT_EQ(stats.input_bytes, 5 * kTensorBytes + 128 * 4);
  EXPECT_EQ(stats.output_bytes, 3 * kTensorBytes);
}

TEST(BackwardJob, AdmissionCountsTheProductsThatABiasGradientRepeats) {
  ProblemSpec forward = MakeSpec({.q_len = 128, .kv_len = 128});
  forward.bias = TensorSpec{DType::kFloat32, {128, 128}};
  BackwardSpec spec = MakeBackwardSpec(forward);
  spec.bias_gradient = true;
  const BackwardProblem problem = BackwardProblem::Create(spec).value();
  const auto admit = [&](double flops) {
    return Job::Admit(*Rig({.max_request_flops = flops}).scheduler, problem, {}).status();
  };
  constexpr double kFlops = 14.0 * 64 * 128 * 128;
  EXPECT_THAT(admit(kFlops - 1), Fails(kInvalidArgument, "max_request_flops"));
  EXPECT_TRUE(admit(kFlops).ok());
}

// They take no bytes, but a kernel visits each of their heads.
TEST(BackwardJob, SequencesWithoutKeysCountTowardTheLimitAndAreSliced) {
  const auto problem = [](int empty_sequences, int64_t heads) {
    std::vector<int64_t> ends(empty_sequences + 1, 0);
    ends.push_back(1);
    const Shape shape = {.heads = heads, .kv_heads = heads, .head_dim = 1};
    return BackwardOf(RandomCase(shape, {.cu_seqlens_q = ends, .cu_seqlens_k = ends}));
  };
  Rig rig({.max_request_flops = 1e9, .launch_size = {.flops = 1e6}});
  EXPECT_THAT(Job::Admit(*rig.scheduler, problem(1000, 1024).problem(), {}).status(),
              Fails(kInvalidArgument, "max_request_flops"));

  const BackwardCase c = problem(100, 4);
  const auto job = Job::Admit(*rig.scheduler, c.problem(), {}).value();
  EXPECT_TRUE(job->Write(WholeInputs(c)).ok());
  rig.ComputeAll();
  EXPECT_GT(job->stats().launches, 10);
  EXPECT_EQ(BitDifference(c, ReadGradients(*job), ComputeDirectly(c)), "");
}

class BackwardServerTest : public ServerTest {
 protected:
  void SetUp() override {
    options_.rpc.limits.max_message_bytes = 1 << 20;
    Start();
    OpenGate();
  }

  void Prepare(TestBackend& backend) override { backend.mailbox_memory.resize(1 << 20); }

  const BackwardCase case_ = BackwardOf(small_);
};

TEST_F(BackwardServerTest, EveryKindOfCallGivesTheSameBits) {
  const AttentionOptions ragged = {.causal = true,
                                   .sinks = {0.5, -1},
                                   .cu_seqlens_q = CuSeqlens({0, 1, 0, 70, 4}),
                                   .cu_seqlens_k = CuSeqlens({0, 3, 9, 150, 0})};
  v1::BatchRequest batch;
  std::vector<BackwardCase> cases = {
      case_, BackwardOf(RandomCase({.heads = 2, .kv_heads = 1}, ragged)),
      BackwardOf(RandomCase({.q_len = 0, .kv_len = 3})),
      BackwardOf(RandomCase({.q_len = 3, .kv_len = 0})), BackwardOf(RandomCase({.batch = 0}))};
  for (const BackwardCase& c : cases) {
    const Gradients expected = ComputeDirectly(c);
    const v1::AttendRequest& request = *batch.add_requests() = RequestOf(c);
    ASSERT_EQ(Attend(request), absl::OkStatus());
    EXPECT_FALSE(response_.has_out());
    EXPECT_EQ(BitDifference(c, GradientsOf(response_.gradients()), expected), "");
    EXPECT_THAT(response_.gradients().dsinks().shape(),
                ::testing::ElementsAreArray(c.problem().dsinks_spec().shape));

    StreamCall call(*stub_);
    call.Send(StreamOf(request, 999));
    call.stream->WritesDone();
    ASSERT_EQ(call.Finish(), absl::OkStatus());
    EXPECT_TRUE(call.replies.in_order);
    const v1::Gradients& streamed = call.replies.backward.gradients();
    EXPECT_EQ(BitDifference(c, GradientsOf(streamed), expected), "");
    EXPECT_THAT(streamed.dk().shape(), ::testing::ElementsAreArray(c.forward.spec.k.shape));
  }
  grpc::ClientContext context;
  v1::BatchResponse results;
  ASSERT_TRUE(stub_->Batch(&context, batch, &results).ok());
  for (int i = 0; i < std::ssize(cases); ++i) {
    const Gradients got = GradientsOf(results.results(i).response().gradients());
    EXPECT_EQ(BitDifference(cases[i], got, ComputeDirectly(cases[i])), "");
  }
}

TEST_F(BackwardServerTest, MetricsTellThePassesApart) {
  ASSERT_EQ(Attend(RequestOf(small_)), absl::OkStatus());
  ASSERT_EQ(Attend(RequestOf(case_)), absl::OkStatus());
  EXPECT_EQ(GradientFailure(case_, GradientsOf(response_.gradients())), "");
  EXPECT_EQ(Calls("Attend", "OK"), 2);
  EXPECT_EQ(Metric(R"(attnd_backward_duration_seconds_count{device="cpu"})"), 1);
  EXPECT_EQ(Metric(R"(attnd_backward_flops_total{device="cpu"})"), 10 * 64 * 64 * 64);
  EXPECT_EQ(Metric(R"(attnd_flops_total{device="cpu"})"), 14 * 64 * 64 * 64);
}

TEST_F(BackwardServerTest, WhatIsMalformedIsNamed) {
  using Request = v1::AttendRequest;
  const std::pair<const char*, void (*)(Request&)> cases[] = {
      {"dout: got nothing", [](Request& r) { r.mutable_backward()->clear_dout(); }},
      {"out.shape", [](Request& r) { r.mutable_backward()->mutable_out()->set_shape(1, 2); }},
      {"lse.data: got 0", [](Request& r) { r.mutable_backward()->mutable_lse()->clear_data(); }},
      {"cache: got one", [](Request& r) { r.mutable_cache(); }},
      {"out_region: got one", [](Request& r) { r.mutable_out_region(); }},
      {"lse_region: got one", [](Request& r) { r.mutable_lse_region(); }}};
  for (const auto& [message, edit] : cases) {
    Request request = RequestOf(case_);
    edit(request);
    EXPECT_THAT(Attend(request), Fails(kInvalidArgument, message));
  }
  const auto stream = [&](const Request& whole, v1::TensorRole role) {
    StreamCall call(*stub_);
    call.Send({{StreamOf(whole, 999).front(), Chunk(role, 0, "x")}});
    call.stream->WritesDone();
    return call.Finish();
  };
  EXPECT_THAT(stream(RequestOf(case_), v1::TENSOR_ROLE_DQ),
              Fails(kInvalidArgument, "_DOUT or _DLSE"));
  EXPECT_THAT(stream(RequestOf(small_), v1::TENSOR_ROLE_DOUT), Fails(kInvalidArgument, "or _MASK"));
}

TEST_F(BackwardServerTest, AReplyThatWouldNotFitIsRefusedBeforeItIsComputed) {
  const std::vector<int64_t> none(20'000, 0);
  const AttentionOptions options = {
      .sinks = std::vector<float>(16), .cu_seqlens_q = none, .cu_seqlens_k = none};
  EXPECT_THAT(Attend(RequestOf(BackwardOf(RandomCase({.heads = 16}, options)))),
              Fails(kInvalidArgument, "the gradients: got 1279936 bytes"));
  EXPECT_EQ(launches_, 0);
}

TEST(BackwardWire, IsDeterministicUnlessToldOtherwise) {
  v1::AttendRequest request = RequestOf(BackwardOf(RandomCase(Shape())));
  const auto deterministic = [&] {
    const ParsedRequest parsed = ParseUnaryRequest(request).value();
    return parsed.backward.value().Segments(PlaceholderBackwardBuffers()).at(0).deterministic;
  };
  EXPECT_TRUE(deterministic());
  request.mutable_backward()->set_deterministic(false);
  EXPECT_FALSE(deterministic());
}

}  // namespace
}  // namespace attnd::test
