#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/client/cache.h"
#include "attnd/kernels/status_macros.h"
#include "client/cli/load/workload.h"

namespace attnd::cli {
namespace {

// Returns a range of tokens of a tensor whose batch is 1. An absent v stays absent.
client::TensorRef Tokens(const client::TensorRef& tensor, int64_t first, int64_t count) {
  if (tensor.spec.shape.empty()) return tensor;
  const size_t token_bytes = tensor.data.size() / tensor.spec.shape[1];
  client::TensorRef part = {tensor.spec,
                            tensor.data.subspan(first * token_bytes, count * token_bytes)};
  part.spec.shape[1] = count;
  return part;
}

// --timeout is meant for steps, and filling a cache takes far longer.
client::CallOptions ForFilling(const client::CallOptions& call) {
  return {.timeout = std::max(call.timeout, absl::Seconds(30)), .stop = call.stop};
}

// Every caller generates the same tokens, in pages of its own.
class DecodeWorkload : public Workload {
 public:
  // `whole` holds the queries of all steps, and the keys of the prompt and of all steps.
  DecodeWorkload(Inputs whole, client::StepOptions options, int64_t prompt_tokens,
                 int64_t step_tokens, int steps, std::optional<DType> kv_dtype)
      : whole_(std::move(whole)),
        options_(std::move(options)),
        prompt_tokens_(prompt_tokens),
        step_tokens_(step_tokens),
        steps_(steps),
        kv_dtype_(kv_dtype) {}

  std::vector<RequestKind> Kinds() const override {
    const client::Request first = RequestFor({});
    return {{{.q = first.q.spec, .k = first.k.spec, .v = first.v.spec, .options = first.options}}};
  }

  absl::Status Open(std::span<const client::Client> clients, int callers,
                    const client::CallOptions& call) override {
    generations_ = std::vector<Generation>(callers);
    for (int caller = 0; caller < callers; ++caller) {
      generations_[caller].client = &clients[caller % clients.size()];
      const absl::Status status = Restart(generations_[caller], ForFilling(call));
      if (status.ok()) continue;
      return {status.code(),
              absl::StrCat("cache ", caller + 1, " of ", callers, ": ", status.message())};
    }
    return absl::OkStatus();
  }

  // Releases all caches at once, since each release waits for seconds if the server hangs.
  void Close() override {
    std::vector<std::jthread> releases;
    releases.reserve(generations_.size());
    for (Generation& generation : generations_) {
      releases.emplace_back([&generation] { generation.cache.reset(); });
    }
  }

  void Prepare(int caller, const client::CallOptions& call) override {
    Generation& generation = generations_[caller];
    if (generation.step == steps_) generation.status = Restart(generation, ForFilling(call));
  }

  absl::StatusOr<Answer> Send(int caller, int64_t, const client::CallOptions& call) override {
    Generation& generation = generations_[caller];
    ATTND_RETURN_IF_ERROR(generation.status);
    // A step that fails may have appended, so the generation then starts again.
    Answer answer = {.input = std::exchange(generation.step, steps_)};
    const client::Request& all = whole_.request();
    const int64_t generated = answer.input * step_tokens_;
    client::Step step = {.q = Tokens(all.q, generated, step_tokens_),
                         .k = Tokens(all.k, prompt_tokens_ + generated, step_tokens_),
                         .v = Tokens(all.v, prompt_tokens_ + generated, step_tokens_),
                         .options = options_};
    if (all.options.value_dim != 0) step.v.reset();
    ATTND_ASSIGN_OR_RETURN(answer.result, generation.cache->Attend(/*layer=*/0, step, call));
    generation.step = answer.input + 1;
    return answer;
  }

  client::Request RequestFor(const Answer& answer) const override {
    const client::Request& all = whole_.request();
    const int64_t generated = answer.input * step_tokens_;
    const int64_t keys = prompt_tokens_ + generated + step_tokens_;
    return {.q = Tokens(all.q, generated, step_tokens_),
            .k = Tokens(all.k, 0, keys),
            .v = Tokens(all.v, 0, keys),
            .options = all.options};
  }

 private:
  struct Generation {
    const client::Client* client = nullptr;
    std::optional<client::Cache> cache;
    int step = 0;         // This is the number of the next step.
    absl::Status status;  // The last restart ended with this status.
  };

  // Cuts the cache back to the prompt. Builds a new cache if the old one is lost or draining.
  absl::Status Restart(Generation& generation, const client::CallOptions& call) const {
    std::optional<client::Cache>& cache = generation.cache;
    if (!cache || cache->draining() || !cache->Truncate(prompt_tokens_, call).ok()) {
      cache.reset();
      const client::Request& all = whole_.request();
      ATTND_ASSIGN_OR_RETURN(
          client::Cache fresh,
          generation.client->CreateCache(
              {.kv_heads = static_cast<int>(all.k.spec.shape[2]),
               .head_dim = static_cast<int>(all.k.spec.shape[3]),
               .value_dim = static_cast<int>(whole_.problem().out_spec().shape[3]),
               .dtype = all.k.spec.dtype,
               .reserve_tokens = all.k.spec.shape[1],
               .kv_dtype = kv_dtype_,
               .value_in_key = all.options.value_dim != 0},
              call));
      if (prompt_tokens_ > 0) {
        ATTND_RETURN_IF_ERROR(fresh
                                  .Append(/*layer=*/0, Tokens(all.k, 0, prompt_tokens_),
                                          Tokens(all.v, 0, prompt_tokens_), call)
                                  .status());
      }
      cache = std::move(fresh);
    }
    generation.step = 0;
    return absl::OkStatus();
  }

  const Inputs whole_;
  const client::StepOptions options_;
  const int64_t prompt_tokens_;
  const int64_t step_tokens_;
  const int steps_;
  const std::optional<DType> kv_dtype_;
  std::vector<Generation> generations_;  // Each belongs to its caller's thread.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Workload>> MakeDecode(const InputOptions& inputs, int steps) {
  constexpr int64_t kMostTokens = int64_t{1} << 30;
  const RandomShape& shape = *inputs.random;
  const int64_t prompt_tokens = shape.kv_len.value_or(0);
  for (const auto& [flag, value, least, most] :
       {std::tuple<const char*, int64_t, int64_t, int64_t>{"--batch", shape.batch, 1, 1},
        {"--q-len", shape.q_len, 1, kMostTokens},
        {"--kv-len", prompt_tokens, 0, kMostTokens}}) {
    if (value >= least && value <= most) continue;
    return absl::InvalidArgumentError(absl::StrCat(flag, ": got ", value, ", expected ", least,
                                                   most > least ? absl::StrCat(" to ", most) : "",
                                                   " for the decode workload"));
  }
  InputOptions whole = inputs;
  whole.attention.causal = true;
  whole.random->q_len = steps * shape.q_len;
  whole.random->kv_len = prompt_tokens + whole.random->q_len;
  ATTND_ASSIGN_OR_RETURN(Inputs drawn, Inputs::Create(whole));
  whole.attention.value_dim = 0;  // The cache knows it.
  ATTND_ASSIGN_OR_RETURN(auto options, client::StepOptions::From(whole.attention));
  return std::make_unique<DecodeWorkload>(std::move(drawn), std::move(options), prompt_tokens,
                                          shape.q_len, steps, inputs.kv_dtype);
}

}  // namespace attnd::cli
