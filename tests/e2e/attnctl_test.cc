// attnctl as a program, against the real server.
#include "client/cli/tensor_io/npy.h"
#include "client/cli/tensor_io/safetensors.h"
#include "gmock/gmock.h"
#include "tests/client/scripted_server.h"
#include "tests/e2e/attnctl_fixture.h"
#include "tests/e2e/requests.h"
#include "tests/e2e/server.h"

namespace attnd::e2e {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

template <typename T>
std::string Text(const T& values) {
  return {reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes()};
}

class Attnctl : public AttnctlFixture {
 protected:
  void WriteNpy(const std::string& name, const TensorSpec& spec, const test::Bytes& data) const {
    dir_.Write(name + ".npy", cli::NpyHeader(spec) + Text(data));
  }

  void WriteInputs(const test::Case& c) const {
    WriteNpy("q", c.spec.q, c.q);
    WriteNpy("k", c.spec.k, c.k);
    WriteNpy("v", c.spec.v, c.v);
  }

  const std::string run_files_ = "run --q @q.npy --k @k.npy --v @v.npy ";
};

TEST_F(Attnctl, InfoShowsTheServer) {
  EXPECT_THAT(Call("info").out, AllOf(HasSubstr("attnd " ATTND_VERSION), HasSubstr("Device cpu")));
  const Json info = CallJson("info");
  EXPECT_EQ(info["devices"][0]["kind"], "cpu");
  EXPECT_EQ(info["devices"][0]["memory_budget_bytes"], 5 * kGiB);
  EXPECT_EQ(info["devices"][0]["cache_bytes"],
            server_.client().GetServerInfo()->devices[0].cache_bytes);
  EXPECT_THAT(Call("info").out,
              AllOf(HasSubstr("cache pool"), HasSubstr(info["boot_id"].get<std::string>())));
  EXPECT_EQ(Call("--version").out, "attnctl " ATTND_VERSION "\n");
}

TEST_F(Attnctl, TheServerFlagStandsOnEitherSideAndBeatsTheVariable) {
  EXPECT_THAT(Call("--server " + nowhere_ + " info", 3).err,
              HasSubstr("no attnd server answers at " + nowhere_));
  EXPECT_EQ(CallJson("run --random --server " + nowhere_, 3)["error"]["code"], "UNAVAILABLE");
  Call("--server " + nowhere_ + " info --server " + server_.address());
}

TEST_F(Attnctl, RunVerifiesARandomRequestAndShowsItsCosts) {
  EXPECT_THAT(
      Call("run --random --causal --verify").out,
      AllOf(HasSubstr("bfloat16 [1, 256, 8, 128]"), HasSubstr("round trip"), HasSubstr("scratch"),
            HasSubstr("not measured"), HasSubstr("passed"), Not(HasSubstr("sample"))));
  const Json report = CallJson(
      "run --random --verify --batch 2 --q-len 5 --kv-len 7 --heads 6 --kv-heads 3 --head-dim 8 "
      "--value-dim 4 --dtype fp32 --transport stream");
  EXPECT_EQ(report["inputs"]["k"], Json::parse(R"({"dtype": "float32", "shape": [2, 7, 3, 8]})"));
  EXPECT_EQ(report["out"]["shape"], Json({2, 5, 6, 4}));
  EXPECT_EQ(report["transport"], "stream");
  EXPECT_EQ(report["stats"]["computed"]["flops"], 2 * (8 + 4) * 2 * 6 * 5 * 7);
  EXPECT_EQ(report["verification"]["rows_checked"], 2 * 5 * 6);
}

TEST_F(Attnctl, TheSeedDecidesTheRandomInputs) {
  Call("run --random --q-len 9 --seed 1 --out @a.npy");
  Call("run --random --q-len 9 --seed 1 --out @b.npy");
  Call("run --random --q-len 9 --seed 2 --out @c.npy");
  EXPECT_EQ(dir_.Read("a.npy"), dir_.Read("b.npy"));
  EXPECT_NE(dir_.Read("a.npy"), dir_.Read("c.npy"));
}

TEST_F(Attnctl, RunOnNpyFilesWithEveryOptionSavesWhatTheLibraryReturns) {
  ProblemSpec spec = test::MakeSpec({.dtype = DType::kBFloat16, .heads = 2, .kv_heads = 1},
                                    {.scale = -0.25,
                                     .q_offset = {-2, 20},
                                     .k_offset = {-3},
                                     .window_left = 9,
                                     .window_right = 4,
                                     .sink_tokens = 2,
                                     .softcap = 5,
                                     .alibi_slopes = {0.5, 0.25},
                                     .sinks = {-INFINITY, 1},
                                     .cu_seqlens_q = {0, 10, 30},
                                     .cu_seqlens_k = {0, 40, 90},
                                     .dropout = 0.25,
                                     .seed = 6});
  spec.bias = {DType::kFloat32, {20, 50}};
  spec.mask = {DType::kBool, {2, 1, 1, 50}};
  test::Case c = test::RandomCase(spec);
  WriteInputs(c);
  WriteNpy("bias", *spec.bias, c.bias);
  WriteNpy("mask", *spec.mask, c.mask);
  for (const bool causal : {false, true}) {
    Call(run_files_ +
         "--bias @bias.npy --mask @mask.npy --scale -0.25 --q-offset -2,20 --k-offset -3 "
         "--window-left 9 --window-right 4 --sink-tokens 2 --softcap 5 --alibi-slopes 0.5,0.25 "
         "--sinks -inf,1 --cu-seqlens-q 0,10,30 --cu-seqlens-k 0,40,90 --verify --out @out.npy "
         "--lse @lse.npy --dropout 0.25 --dropout-seed 6" +
         (causal ? " --causal" : ""));
    c.spec.options.causal = causal;
    const Answer expected = Send(server_.client(), c);
    EXPECT_EQ(dir_.Read("out.npy"), cli::NpyHeader(c.problem().out_spec()) + Text(expected.out));
    EXPECT_EQ(dir_.Read("lse.npy"), cli::NpyHeader(c.problem().lse_spec()) + Text(expected.lse));
  }
}

TEST_F(Attnctl, RunReadsAndWritesSafetensors) {
  const test::Case c = test::RandomCase({DType::kFloat16, 1, 5, 9, 2});
  const client::Request in = RequestOf(c);
  const std::string data = Text(c.q) + Text(c.k) + Text(c.v);
  dir_.Write("in.safetensors",
             cli::SafetensorsHeader({{"q", in.q}, {"k", in.k}, {"v", in.v}}) + data);
  Call("run --inputs @in.safetensors --out @out.safetensors");
  const std::string file = dir_.Read("out.safetensors");
  const auto arrays = cli::ParseSafetensors(file).value();
  const Answer expected = Send(server_.client(), c);
  EXPECT_EQ(arrays.at("out").data, Text(expected.out));
  EXPECT_EQ(arrays.at("lse").data, Text(expected.lse));

  EXPECT_EQ(CallJson("run --inputs @in.safetensors --dtype fp32")["out"]["dtype"], "float32");
  EXPECT_THAT(Call("run --inputs @in.safetensors --random", 2).err, HasSubstr("given twice"));
  EXPECT_THAT(Call("run --inputs @out.safetensors", 2).err, HasSubstr("holds a tensor 'lse'"));
}

TEST_F(Attnctl, AFailedRunNamesItsCauseAndLeavesTheOutputFileAlone) {
  WriteInputs(test::RandomCase(test::Shape()));
  dir_.Write("cut.npy", dir_.Read("q.npy").substr(0, 200));
  dir_.Write("out.npy", "precious");
  const std::tuple<std::string, int, std::string> failures[] = {
      {"run", 2, "q is missing"},
      {"run --random --no-such-flag", 2, "--no-such-flag"},
      {"run --random --dtype int8", 2, "int8"},
      {"run --random --timeout nan", 2, "--timeout"},
      {"run --random --kv-heads 3", 2, "kv_heads (k.shape): got 3"},
      {"run --random --q-len 99999999999999", 2, "q.shape"},
      {run_files_ + "--q-len 4", 2, "--q-len requires --random"},
      {run_files_ + "--bias @none.npy", 2, "none.npy: No such file"},
      {run_files_ + "--bias @cut.npy", 2, "cut.npy: it is truncated"},
      {run_files_ + "--lse @q.npy", 2, "also an input"},
      {run_files_ + "--lse @lse.txt", 2, "expected a .npy file"},
      {run_files_ + "--lse @none/lse.npy", 1, "cannot write"},
      {"run --random --q-len 2048 --timeout 0.001", 1, "DEADLINE_EXCEEDED"},
      {run_files_ + "--server " + nowhere_, 3, "no attnd server"}};
  for (const auto& [arguments, status, cause] : failures) {
    EXPECT_THAT(Call(arguments + " --out @out.npy", status).err, HasSubstr(cause));
  }
  Words unset_variable = Command("run --random --server " + server_.address() + " --out");
  unset_variable.emplace_back();
  EXPECT_EQ(Process(unset_variable, {}).Wait().status, 2);
  EXPECT_EQ(dir_.Read("out.npy"), "precious");
  EXPECT_EQ(dir_.FileCount(), 5);
}

TEST_F(Attnctl, VerifyCatchesAWrongAnswer) {
  client::ScriptedServer liar;
  for (v1::Tensor* tensor : {liar.unary_reply.mutable_out(), liar.unary_reply.mutable_lse()}) {
    tensor->set_dtype(v1::DATA_TYPE_FLOAT32);
    tensor->mutable_shape()->Resize(3, 1);
    tensor->set_data("XXXX");
  }
  liar.unary_reply.mutable_out()->add_shape(1);
  liar.unary_reply.mutable_stats()->set_kernel("\x1b[2J");
  const Exit exit = Call(
      "run --random --q-len 1 --heads 1 --head-dim 1 --dtype fp32 --verify --out @out.npy "
      "--server " +
          liar.address(),
      4);
  EXPECT_THAT(exit.out, AllOf(HasSubstr("FAILED"), Not(HasSubstr("\x1b"))));
  EXPECT_EQ(dir_.FileCount(), 0);
}

}  // namespace
}  // namespace attnd::e2e
