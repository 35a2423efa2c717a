// A request's way from the wire: validation, segments, the plan and its cuts, and for a small one
// the CPU kernel. Each tensor has a heap block of its exact size, so ASan sees any stray access.
#include <algorithm>
#include <cmath>
#include <memory>
#include <new>
#include <vector>

#include "attnd/v1/attention.pb.h"
#include "server/scheduler/work_plan.h"
#include "server/wire/requests.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/requests.h"
#include "tests/server/support/fakes.h"

namespace attnd::test {
namespace {

constexpr int kMostCuts = 8;
constexpr std::byte kUnwritten{0x55};

struct FreeScratch {
  void operator()(std::byte* data) const { operator delete(data, kAlignment); }
  static constexpr std::align_val_t kAlignment{kScratchAlignment};
};

void CheckRefusal(const absl::Status& status) {
  FUZZ_CHECK(absl::IsInvalidArgument(status) || absl::IsUnimplemented(status));
}

// How many tokens, as blocks.h calls them, the launch computes.
int64_t TokensOf(const LaunchWork& work) {
  int64_t tokens = 0;
  for (const Segment& s : work.segments) tokens += int64_t{s.sequences.size()} * s.rows.size();
  for (const BackwardSegment& s : work.backward_segments) {
    tokens += int64_t{s.sequences.size()} * s.keys.size();
  }
  return tokens;
}

// The first launches, or all.
std::vector<LaunchWork> Cut(const WorkPlan& plan, Pass pass, double share, int64_t most_cuts) {
  const LaunchSize size = {.flops = plan.Cost({0, plan.blocks()}) * share};
  const auto axis = pass == Pass::kForward ? &Rows::queries : &Rows::keys;
  std::vector<LaunchWork> launches;
  for (int64_t block = 0; block < plan.blocks() && std::ssize(launches) < most_cuts;) {
    const WorkPlan::Slice slice = plan.Cut({block, plan.blocks()}, size, /*max_segments=*/4);
    FUZZ_CHECK(slice.begin == block && slice.end > block && slice.end <= plan.blocks());
    LaunchWork& work = launches.emplace_back();
    plan.AppendSegments(slice, work);
    FUZZ_CHECK(std::ssize(work.segments) + std::ssize(work.backward_segments) <=
               plan.CountSegments(slice));
    FUZZ_CHECK(TokensOf(work) == plan.RowsOf(slice.end).*axis - plan.RowsOf(slice.begin).*axis);
    block = slice.end;
  }
  return launches;
}

void RunAll(const Operation& operation, const BackwardBuffers& buffers, WorkPlan& plan,
            double share, Backend& backend) {
  const std::unique_ptr<std::byte, FreeScratch> scratch(
      static_cast<std::byte*>(operator new(plan.scratch_bytes(), FreeScratch::kAlignment)));
  plan.Bind(operation, buffers, scratch.get());
  for (const LaunchWork& work : Cut(plan, operation.pass(), share, plan.blocks())) {
    FUZZ_CHECK(backend.Run(0, work).ok());
  }
}

// However it is cut, the work writes every output, with the bits of a single launch.
void Compute(const Case& c, WorkPlan& plan, double share, Backend& backend) {
  const Problem problem = c.problem();
  Result result = {Bytes(problem.bytes().out, kUnwritten),
                   std::vector<float>(problem.bytes().lse / sizeof(float), 12345)};
  Buffers buffers = c.inputs();
  buffers.out = result.out.data();
  buffers.lse = result.lse.data();
  std::vector<int32_t> refused(problem.bytes().refused_indices / sizeof(int32_t), kNoKey);
  buffers.refused_indices = refused.data();
  buffers.scales = problem.scales().data();
  RunAll(problem, {buffers}, plan, share, backend);
  FUZZ_CHECK(std::ranges::any_of(refused, [](int32_t index) { return index != kNoKey; }) ==
             HasIndexOutOfRange(c));
  FUZZ_CHECK(BitDifference(c, result, ComputeDirectly(c)).empty());
}

void Compute(const BackwardCase& c, WorkPlan& plan, double share, Backend& backend) {
  const BackwardProblem problem = c.problem();
  Gradients gradients = RoomForGradients(problem, kUnwritten);
  RunAll(problem, BuffersOf(c, gradients), plan, share, backend);
  FUZZ_CHECK(BitDifference(c, gradients, ComputeDirectly(c)).empty());
}

void Fuzz(Choices choices) {
  static Backend& backend = *new TestBackend(/*memory_bytes=*/1 << 20);
  const double share = 1.0 / (1 + choices.Below(kMostCuts));
  v1::AttendStreamRequest message;
  if (!choices.OneIn(8)) DrawHeader(choices, message);
  if (choices.OneIn(4) && !message.MergeFromString(std::string(choices.rest()))) return;

  const absl::StatusOr<ParsedRequest> parsed = ParseHeader(message);
  if (const auto unary = ParseUnaryRequest(message.header()); !unary.ok()) {
    CheckRefusal(unary.status());
  }
  if (!parsed.ok()) return CheckRefusal(parsed.status());
  if (parsed->step) return;
  const Operation operation = parsed->operation();
  absl::StatusOr<WorkPlan> plan = WorkPlan::Create(operation, backend);
  if (!plan.ok()) return CheckRefusal(plan.status());
  FUZZ_CHECK(std::isfinite(plan->flops()) && plan->flops() >= 0 && plan->scratch_bytes() >= 0);
  for (const Role role : OutputsOf(operation.pass())) {
    // dbias has no rows. In a batch of no sequences, one empty sequence clears it.
    if (InfoOf(role).rows == nullptr || operation.bytes(role) == 0) continue;
    const int64_t rows = plan->RowsOf(plan->blocks()).*InfoOf(role).rows;
    FUZZ_CHECK(rows * operation.row_bytes(role) == operation.bytes(role));
  }

  if (const std::optional<Case> c = CaseIfSmall(operation)) {
    if (!parsed->backward) return Compute(*c, *plan, share, backend);
    BackwardCase both = BackwardOf(*c);
    both.bias_gradient = parsed->backward->bias_gradient();
    return Compute(both, *plan, share, backend);
  }
  const BackwardBuffers nowhere = PlaceholderBackwardBuffers();
  plan->Bind(operation, nowhere, static_cast<std::byte*>(nowhere.dq));
  Cut(*plan, operation.pass(), share, kMostCuts);
}

}  // namespace
}  // namespace attnd::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attnd::test::Fuzz({data, size});
  return 0;
}
