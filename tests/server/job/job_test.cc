// Admission, and how a job's blocks become ready and are cut into slices.
#include "server/job/job.h"

#include <algorithm>
#include <utility>

#include "tests/server/support/fakes.h"
#include "tests/support/draw.h"
#include "tests/support/random.h"

namespace attnd::test {
namespace {

using enum absl::StatusCode;

absl::StatusOr<std::unique_ptr<Job>> Admit(Rig& rig, const Shape& shape,
                                           const AttentionOptions& options = {}) {
  return Job::Admit(*rig.scheduler, Problem::Create(MakeSpec(shape, options)).value(), {});
}

// 16 KiB for each of q, k, v and out, and 256 bytes of lse.
constexpr Shape kShape = {.q_len = 64, .kv_len = 64};
constexpr int64_t kShapeBytes = 4 * 16384 + 256;

TEST(Admission, HoldsInputsOutputsAndScratchUntilTheJobIsGone) {
  Rig rig({.plan = [](const Segment&) {
    return KernelPlan{
        .tile_rows = 16, .tile_keys = 16, .scratch_bytes = 1000, .workspace_bytes = 7};
  }});
  auto job = Admit(rig, kShape).value();
  EXPECT_EQ(rig.used_bytes(), kShapeBytes + 1024);
  EXPECT_EQ(job->stats().input_bytes, 3 * 16384);
  EXPECT_EQ(job->stats().output_bytes, 16384 + 256);
  EXPECT_EQ(job->stats().scratch_bytes, 1024 + 7);
  job.reset();
  EXPECT_EQ(rig.used_bytes(), 0);
}

TEST(Admission, TellsNeverFromNotNow) {
  Rig rig({.memory_bytes = kShapeBytes});
  auto first = Admit(rig, kShape).value();
  EXPECT_THAT(Admit(rig, kShape).status(), Fails(kResourceExhausted, "no room now"));
  EXPECT_THAT(Admit(rig, {.q_len = 65, .kv_len = 64}).status(),
              Fails(kInvalidArgument, "max_request_bytes"));
  first.reset();
  EXPECT_TRUE(Admit(rig, kShape).ok());
}

TEST(Admission, RefusesASmallInputThatAsksForAHugeOutput) {
  Rig rig({});
  EXPECT_THAT(Admit(rig, {.q_len = 100'000, .head_dim = 1, .value_dim = 512}).status(),
              Fails(kInvalidArgument, "max_request_bytes"));
}

TEST(Admission, LimitsFlopsToTheFigureInTheStats) {
  Rig rig({.max_request_flops = 4.0 * 64 * 1024 * 1024});
  EXPECT_EQ(Admit(rig, {.q_len = 1024, .kv_len = 1024}).value()->stats().flops,
            4.0 * 64 * 1024 * 1024);
  EXPECT_THAT(Admit(rig, {.q_len = 1025, .kv_len = 1024}).status(),
              Fails(kInvalidArgument, "max_request_flops"));
  EXPECT_TRUE(Admit(rig, {.q_len = 1400, .kv_len = 1400}, {.causal = true}).ok());
}

TEST(Admission, TakesALongRealRequestWithinTheDefaultsOfA16GiBGpu) {
  Rig rig({.memory_bytes = int64_t{4} << 30, .max_request_flops = 1e16});
  const Shape llama = {.dtype = DType::kBFloat16,
                       .q_len = 128 << 10,
                       .kv_len = 128 << 10,
                       .heads = 32,
                       .kv_heads = 8,
                       .head_dim = 128};
  EXPECT_EQ(Admit(rig, llama).status(), absl::OkStatus());
}

TEST(Admission, IsNotFooledByATinyHeadDimOrWindow) {
  Rig rig({.max_request_flops = 1e7, .plan = SmallTiles});
  EXPECT_THAT(Admit(rig, {.q_len = 1000, .kv_len = 1000, .head_dim = 1}).status(),
              Fails(kInvalidArgument, "got 4e+06, or 1.28e+08 in whole tiles"));
  EXPECT_THAT(
      Admit(rig, {.q_len = 10000, .kv_len = 10000}, {.causal = true, .window_left = 0}).status(),
      Fails(kInvalidArgument, "in whole tiles"));
}

TEST(Admission, ChargesKeyIndicesForTheirEntriesOnceAGroupOfHeadsFillsATile) {
  const auto admit = [](int64_t kv_heads, double most_flops) {
    Rig rig({.max_request_flops = most_flops, .plan = SmallTiles});
    ProblemSpec spec = MakeSpec({.q_len = 128, .kv_len = 256, .heads = 32, .kv_heads = kv_heads});
    spec.key_indices = {DType::kInt32, {1, 128, 1, 64}};
    return Job::Admit(*rig.scheduler, Problem::Create(spec).value(), {}).status();
  };
  constexpr double kFlops = 4.0 * 64 * 32 * 128 * 64;
  for (const auto& [kv_heads, padding] : {std::pair{1, 1}, {2, 1}, {8, 4}, {32, 16}}) {
    EXPECT_EQ(admit(kv_heads, padding * kFlops), absl::OkStatus());
    EXPECT_THAT(admit(kv_heads, padding * kFlops - 1),
                Fails(kInvalidArgument, "max_request_flops"));
  }
}

TEST(Admission, BoundsTheHostMemoryOfRaggedPlans) {
  Rig rig({.plan_memory_bytes = 1 << 20});
  const auto ragged = [&](int sequences) {
    const std::vector<int64_t> ends = CuSeqlens(std::vector<int64_t>(sequences, 1));
    return Admit(rig, {.head_dim = 1}, {.cu_seqlens_q = ends, .cu_seqlens_k = ends});
  };
  const auto first = ragged(1000).value();
  EXPECT_THAT(ragged(1000).status(), Fails(kResourceExhausted, "cu_seqlens"));
  EXPECT_THAT(ragged(10000).status(), Fails(kInvalidArgument, "cu_seqlens"));
}

TEST(Admission, PassesOnWhatTheBackendCannotComputeAndHoldsNothing) {
  Rig rig({.plan = [](const Segment&) { return absl::InvalidArgumentError("head dim"); }});
  EXPECT_THAT(Admit(rig, kShape).status(), Fails(kInvalidArgument, "head dim"));
  EXPECT_EQ(rig.device().request_memory().usage().peak_bytes, 0);
  EXPECT_EQ(rig.device().plan_memory().usage().used_bytes, 0);
}

TEST(Admission, ChoosesTheEmptiestDeviceAndTakesTurnsAmongEquals) {
  Rig rig({.devices = 2, .memory_bytes = kShapeBytes});
  const auto device = [&] { return Admit(rig, {}).value()->stats().device; };
  EXPECT_NE(device(), device());
  const auto held = Admit(rig, {}).value();
  EXPECT_NE(device(), held->stats().device);
  EXPECT_NE(device(), held->stats().device);
  const auto large = Admit(rig, kShape).value();
  EXPECT_THAT(Admit(rig, kShape).status(), Fails(kResourceExhausted, ""));
}

TEST(Job, ABlockIsReadyWithTheLastByteOfItsLastTile) {
  Rig rig({.plan = SmallTiles});
  const auto job = Admit(rig, kShape, {.causal = true}).value();
  const std::string tile(16 * 64 * 4, 0);
  const InputChunk all_but_one_byte[] = {
      {Role::kQ, 0, tile}, {Role::kK, 0, tile}, {Role::kV, 0, {tile.data(), tile.size() - 1}}};
  ASSERT_TRUE(job->Write(all_but_one_byte).ok());
  EXPECT_FALSE(rig.workers[0]->busy());
  ASSERT_TRUE(job->Write({{{Role::kV, std::ssize(tile) - 1, "x"}}}).ok());
  ASSERT_TRUE(rig.workers[0]->busy());
  EXPECT_EQ(rig.workers[0]->segments().at(0).rows.end, 16);
  rig.workers[0]->Finish();
  EXPECT_EQ(job->filled_bytes(Role::kOut), std::ssize(tile));
  EXPECT_EQ(job->filled_bytes(Role::kLse), 16 * 4);
}

TEST(Job, BlocksThatBecomeReadyMeanwhileRunAsOneSlice) {
  Rig rig({.plan = SmallTiles});
  const auto job = Admit(rig, kShape, {.causal = true}).value();
  const std::string tile(16 * 64 * 4, 0);
  for (int64_t at = 0; at < job->total_bytes(Role::kQ); at += std::ssize(tile)) {
    ASSERT_TRUE(
        job->Write({{{Role::kQ, at, tile}, {Role::kK, at, tile}, {Role::kV, at, tile}}}).ok());
  }
  rig.workers[0]->Finish();
  EXPECT_EQ(rig.workers[0]->segments().size(), 1);
  EXPECT_EQ(rig.workers[0]->segments().at(0).rows.size(), 48);
  rig.workers[0]->Finish();
  EXPECT_TRUE(job->computed());
}

// The memory starts out as NaN, so a block that ran before its inputs were there would show.
TEST(Job, GivesTheSameBitsHoweverItIsChunkedAndSliced) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    Random random(seed);
    const Case c = DrawCase(seed, {.max_length = 700, .max_head_dim = 16});
    const Problem problem = c.problem();
    Rig rig({.memory_bytes = problem.bytes().inputs() + problem.bytes().outputs() + 4096,
             .launch_size = {.flops = static_cast<double>(random.LogUniform(1'000'000'000))}});
    std::ranges::fill(rig.backends[0]->memory(), std::byte{0xff});
    const auto job = Job::Admit(*rig.scheduler, problem, {}).value();

    for (std::vector<InputChunk> rest = WholeInputs(c); !rest.empty();) {
      const auto input = rest.begin() + random.Between(0, std::ssize(rest) - 1);
      const int64_t bytes = random.Between(0, job->total_bytes(input->role) / 4 + 1);
      const InputChunk chunk = {input->role, input->offset, input->data.substr(0, bytes)};
      ASSERT_TRUE(job->Write({&chunk, 1}).ok());
      input->offset += std::ssize(chunk.data);
      input->data.remove_prefix(chunk.data.size());
      if (input->data.empty()) rest.erase(input);
      if (random.Chance(0.7)) rig.ComputeAll();
    }
    rig.ComputeAll();
    ASSERT_TRUE(job->computed()) << c.Describe();
    ASSERT_EQ(job->filled_bytes(Role::kOut), problem.bytes().out);
    EXPECT_EQ(BitDifference(c, ReadResult(*job), ComputeDirectly(c)), "");
  }
}

TEST(Job, ReachesTheLastRowOfTensorsPast4GiB) {
  Rig rig({.memory_bytes = int64_t{32} << 30, .max_request_flops = 1e18, .plan = SmallTiles});
  const Problem problem =
      Problem::Create(MakeSpec({.batch = 3, .q_len = 1 << 20, .heads = 8})).value();
  const WorkPlan plan = WorkPlan::Create(problem, *rig.backends[0]).value();
  constexpr int64_t kRows = 3 << 20;
  ASSERT_GT(problem.bytes().q, int64_t{4} << 30);
  EXPECT_EQ(plan.BlocksWithin({kRows, 3}), plan.blocks());
  EXPECT_EQ(plan.BlocksWithin({kRows - 1, 3}), plan.blocks() - 1);
  EXPECT_EQ(plan.RowsOf(plan.blocks() - 1).queries, kRows - 16);

  const auto job = Job::Admit(*rig.scheduler, problem, {}).value();  // Its memory is never touched.
  EXPECT_EQ(job->total_bytes(Role::kOut), kRows * Operation(problem).row_bytes(Role::kOut));
}

}  // namespace
}  // namespace attnd::test
