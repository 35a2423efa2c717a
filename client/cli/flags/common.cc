#include "absl/strings/str_format.h"
#include "client/cli/flags/flags.h"

namespace attnd::cli {
namespace {

template <typename T>
void AddList(CLI::App& group, const char* name, std::vector<T>& values, const char* help) {
  group.add_option(name, values, help)->delimiter(',')->allow_extra_args(false);
}

void AddAttentionFlags(CLI::App& command, AttentionOptions& options) {
  CLI::App& group = *command.add_option_group("Attention", "Lists are separated by commas");
  group.add_flag("--causal", options.causal, "Hide the keys after each query's position");
  group.add_option("--scale", options.scale, "Multiplies q.k (default: 1/sqrt(d))");
  AddList(group, "--q-offset", options.q_offset,
          "The first query's position: one, or one a sequence (default: the last query stands at "
          "the last key)");
  AddList(group, "--k-offset", options.k_offset, "The first key's position (default: 0)");
  group.add_option("--window-left", options.window_left, "Keys seen before a query (-1: all)");
  group.add_option("--window-right", options.window_right, "Keys seen after a query (-1: all)");
  group.add_option("--sink-tokens", options.sink_tokens, "First keys exempt from --window-left");
  group.add_option("--softcap", options.softcap, "c in c * tanh(score / c) (0: no cap)");
  AddList(group, "--alibi-slopes", options.alibi_slopes, "One a head, or [batch, heads] of them");
  AddList(group, "--sinks", options.sinks, "One logit a head that joins the denominator");
  AddList(group, "--cu-seqlens-q", options.cu_seqlens_q, "A ragged batch's row offsets in q");
  AddList(group, "--cu-seqlens-k", options.cu_seqlens_k, "A ragged batch's row offsets in k and v");
  group.add_option("--dropout", options.dropout, "The probability that a weight is dropped");
  options.seed = 0;
  group.add_option("--dropout-seed", options.seed, "Decides which weights (default: 0)");
  group.add_option("--value-in-key", options.value_dim, "Take this many first columns of k as v")
      ->check(Count(kMaxHeadDim));
  AddList(group, "--q-scale", options.q_scale, "For fp8: one, one a KV head, or [batch, kv_heads]");
  AddList(group, "--k-scale", options.k_scale, "The same for k");
  AddList(group, "--v-scale", options.v_scale, "The same for v");
}

}  // namespace

// Seconds() and Number() don't use CLI::Range, because that accepts NaN.
CLI::Validator Seconds(double least) {
  const auto check = [least](const std::string& text) {
    const double seconds = std::strtod(text.c_str(), nullptr);
    return seconds >= least ? "" : "got " + text + ", expected at least " + std::to_string(least);
  };
  return {check, "SECONDS"};
}

CLI::Validator Count(int64_t most) { return CLI::Range(int64_t{1}, most).description(""); }

CLI::Validator Number(double least, double most) {
  const auto check = [least, most](const std::string& text) {
    const double value = std::strtod(text.c_str(), nullptr);
    if (value >= least && value <= most) return std::string();
    return absl::StrFormat("got %s, expected %.10g to %.10g", text, least, most);
  };
  return {check, ""};
}

CLI::App& AddShapeFlags(CLI::App& command, RandomShape& shape) {
  CLI::App& group = *command.add_option_group("Random inputs");
  group.add_option("--batch", shape.batch, "Sequences")->capture_default_str();
  group.add_option("--q-len", shape.q_len, "Queries in each")->capture_default_str();
  group.add_option("--kv-len", shape.kv_len, "Keys in each (default: --q-len)");
  group.add_option("--heads", shape.heads, "Query heads")->capture_default_str();
  group.add_option("--kv-heads", shape.kv_heads, "KV heads (default: --heads)");
  group.add_option("--head-dim", shape.head_dim, "Of q and k")->capture_default_str();
  group.add_option("--value-dim", shape.value_dim, "Of v (default: --head-dim)")
      ->excludes(command.get_option("--value-in-key"));
  group.add_option("--seed", shape.seed, "Of the values")->capture_default_str();
  // A ragged batch has its own lengths.
  for (const char* length : {"--batch", "--q-len", "--kv-len"}) {
    group.get_option(length)->excludes(command.get_option("--cu-seqlens-q"));
  }
  return group;
}

void AddKvDTypeFlag(CLI::App& command, std::optional<DType>& kv_dtype, const char* help) {
  command
      .add_option_function<std::string>(
          "--kv-dtype", [&](const std::string& name) { kv_dtype = ParseDType(name); }, help)
      ->check(CLI::IsMember({"fp8", "float8_e4m3fn"}));
}

void AddSecurityFlags(CLI::App& command, client::ClientOptions& options) {
  using client::TlsOptions;
  CLI::App& group = *command.add_option_group("Security", "Each --tls-* flag implies --tls");
  const auto tls = [&options]() -> TlsOptions& {
    return options.tls ? *options.tls : options.tls.emplace();
  };
  const auto add = [&](const char* name, const char* type, std::string TlsOptions::*field,
                       const char* help) {
    const auto set = [tls, field](const std::string& value) { tls().*field = value; };
    group.add_option_function<std::string>(name, set, help)->type_name(type);
  };
  group.add_flag_callback("--tls", tls, "Use TLS, and trust the system's CAs");
  add("--tls-ca", "FILE", &TlsOptions::ca_file, "Trust these CAs instead");
  add("--tls-cert", "FILE", &TlsOptions::cert_file, "The client's certificate, for mutual TLS");
  add("--tls-key", "FILE", &TlsOptions::key_file, "Its key");
  add("--tls-server-name", "NAME", &TlsOptions::server_name,
      "The name in the server's certificate (default: the host of --server)");
  group.add_option("--token-file", options.token_file, "Send its first token")->type_name("FILE");
}

void AddRequestFlags(CLI::App& command, InputOptions& inputs, client::CallOptions& call,
                     client::ClientOptions& connection) {
  using client::Priority;
  using client::Transport;
  command
      .add_option_function<std::string>(
          "--dtype", [&](const std::string& name) { inputs.dtype = ParseDType(name); },
          "Of q, k and v (default: that of the files, or bf16)")
      ->check(CLI::IsMember(
          {"bf16", "fp16", "fp32", "fp8", "bfloat16", "float16", "float32", "float8_e4m3fn"}));
  AddChoice(
      command, "--transport", call.transport,
      {{"auto", Transport::kAuto}, {"unary", Transport::kUnary}, {"stream", Transport::kStream}},
      "auto chooses by size");
  command
      .add_option("--connections", connection.connections,
                  "The most that one large request is spread over")
      ->check(Count(64))
      ->capture_default_str();
  command
      .add_flag("--shared-memory", connection.shared_memory,
                "Keep tensors off the wire, for a server on this host with --region-socket")
      ->excludes("--transport");
  AddChoice(command, "--priority", call.priority,
            {{"low", Priority::kLow}, {"normal", Priority::kNormal}, {"high", Priority::kHigh}},
            "How soon the server runs it (default: normal)");
  command
      .add_option("--retries", connection.max_retries, "Of a request whose server is full or gone")
      ->check(CLI::Range(0, 1000).description(""))
      ->capture_default_str();
  command
      .add_option_function<double>(
          "--timeout", [&](double seconds) { call.timeout = absl::Seconds(seconds); },
          "For each request (default: none)")
      ->check(Seconds(1e-6));
  AddAttentionFlags(command, inputs.attention);
}

}  // namespace attnd::cli
