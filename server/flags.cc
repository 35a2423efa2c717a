#include "server/flags.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#if __has_include(<CLI/ExtraValidators.hpp>)  // Since CLI11 2.6, AsSizeValue lives there.
#include <CLI/ExtraValidators.hpp>
#endif
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "server/base/address.h"
#include "server/worker/open_backends.h"

namespace attnd {
namespace {

constexpr int kUsageError = 2;

// One kind of value: what the help calls it, what it may be, and how it is read.
template <typename T>
struct Syntax {
  const char* placeholder;
  std::string expected;
  std::function<std::optional<T>(const std::string&)> parse;
};

template <typename T>
std::optional<T> If(bool valid, const T& value) {
  return valid ? std::optional(value) : std::nullopt;
}

Syntax<std::string> Text(const char* placeholder) {
  return {placeholder, "", [](const std::string& text) { return text; }};
}

Syntax<std::string> Address(bool allow_unix) {
  return {"ADDRESS", allow_unix ? "HOST:PORT or unix:PATH" : "HOST:PORT",
          [=](const std::string& text) {
            return If(IsAddress(text) && (allow_unix || !text.starts_with("unix:")), text);
          }};
}

Syntax<std::string> StoreUrl() {
  return {"URL", "file:DIR, or s3://BUCKET/PREFIX in letters, digits and \"-_./\"",
          [](const std::string& text) { return If(ObjectStore::IsUrl(text), text); }};
}

Syntax<std::string> Devices() {
  return {"DEVICES", kDeviceSyntax,
          [](const std::string& text) { return If(NamesDevices(text), text); }};
}

Syntax<int> Count(int most) {
  return {"N", absl::StrCat("1 to ", most), [=](const std::string& text) {
            int count = 0;
            const bool parsed = absl::SimpleAtoi(text, &count);
            return If(parsed && 1 <= count && count <= most, count);
          }};
}

Syntax<double> Positive() {
  return {"NUMBER", "a positive number, such as 1e15", [](const std::string& text) {
            double number = 0;
            const bool parsed = absl::SimpleAtod(text, &number);
            return If(parsed && number > 0, number);
          }};
}

Syntax<int64_t> Size(int64_t least, int64_t most) {
  return {"SIZE", absl::StrCat("a whole size such as 64MiB, from ", least, " to ", most, " bytes"),
          [=](std::string text) -> std::optional<int64_t> {
            try {
              CLI::AsSizeValue(/*kb_is_1000=*/true)(text);  // Rewrites it as a number of bytes.
            } catch (const CLI::ValidationError&) {
              return std::nullopt;
            }
            int64_t bytes = 0;
            const bool parsed = absl::SimpleAtoi(text, &bytes);
            return If(parsed && least <= bytes && bytes <= most, bytes);
          }};
}

Syntax<absl::Duration> Time(absl::Duration least = absl::Milliseconds(1)) {
  return {
      "TIME",
      absl::StrCat("a time such as 500ms or 30s, from ", absl::FormatDuration(least), " to 24h"),
      [=](const std::string& text) {
        absl::Duration time;
        const bool parsed =
            absl::ParseDuration(text, &time) || absl::ParseDuration(absl::StrCat(text, "s"), &time);
        return If(parsed && least <= time && time <= absl::Hours(24), time);
      }};
}

Syntax<LogLevel> Level() {
  return {"LEVEL", "debug, info, warning or error",
          [](const std::string& text) -> std::optional<LogLevel> {
            if (text == "debug") return LogLevel::kDebug;
            if (text == "info") return LogLevel::kInfo;
            if (text == "warning" || text == "warn") return LogLevel::kWarning;
            return If(text == "error", LogLevel::kError);
          }};
}

Syntax<LogFormat> Format() {
  return {"FORMAT", "text or json", [](const std::string& text) {
            return text == "text" ? LogFormat::kText : If(text == "json", LogFormat::kJson);
          }};
}

void CheckBuffers(const RpcServer::Options& rpc) {
  const int64_t least = RpcServer::kLeastBufferedMessages * rpc.limits.max_message_bytes;
  if (rpc.max_buffer_bytes.value_or(least) >= least) return;
  throw CLI::ValidationError(
      "--max-buffer-bytes (ATTND_MAX_BUFFER_BYTES)",
      absl::StrCat("got ", *rpc.max_buffer_bytes, " bytes, expected at least ", least,
                   ", which is ", RpcServer::kLeastBufferedMessages, " times --max-message-bytes"));
}

void CheckDrainTime(const Server::Options& server) {
  const absl::Duration time = server.cache_drain_time.value_or(absl::ZeroDuration());
  if (time < server.shutdown_grace) return;
  throw CLI::ValidationError(
      "--cache-drain-time (ATTND_CACHE_DRAIN_TIME)",
      absl::StrCat("got ", absl::FormatDuration(time), ", expected less than --shutdown-grace, ",
                   absl::FormatDuration(server.shutdown_grace)));
}

void CheckCudaIpc(const RegionSocket::Options& regions) {
  if (!regions.cuda_ipc || !regions.path.empty()) return;
  throw CLI::ValidationError("--cuda-ipc (ATTND_CUDA_IPC)",
                             "got no --region-socket, expected one for callers to register on");
}

std::string VariableOf(const std::string& flag) {
  return "ATTND_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag.substr(2), {{"-", "_"}}));
}

// Checks in the callback, since some CLI11 versions silently drop a variable that fails a
// validator.
template <typename Field, typename T>
void Add(CLI::App& app, const std::string& flag, Field& field, const Syntax<T>& syntax,
         const char* help) {
  const auto set = [flag, &field, syntax](const CLI::results_t& texts) {
    const std::optional<T> value = syntax.parse(texts.back());
    if (!value) {
      throw CLI::ValidationError(
          absl::StrCat(flag, " (", VariableOf(flag), ")"),
          absl::StrCat("got \"", absl::CHexEscape(texts.back()), "\", expected ", syntax.expected));
    }
    field = *value;
    return true;
  };
  app.add_option(flag, CLI::callback_t(set), help)
      ->type_name(syntax.placeholder)
      ->envname(VariableOf(flag))
      ->take_last();
}

}  // namespace

std::variant<Flags, int> ParseFlags(int argc, const char* const* argv) {
  Flags flags;
  BackendOptions& backend = flags.backend;
  RpcServer::Options& rpc = flags.server.rpc;
  SessionLimits& limits = rpc.limits;

  CLI::App app("Serves exact attention over gRPC.", "attnd");
  app.set_version_flag("--version", "attnd " ATTND_VERSION);
  Add(app, "--listen", rpc.listen, Address(/*allow_unix=*/true),
      "gRPC: HOST:PORT or unix:PATH. Default: 127.0.0.1:50051");
  Add(app, "--admin-listen", flags.admin_listen, Address(/*allow_unix=*/false),
      "The status page, /metrics, /healthz and /readyz. Default: 127.0.0.1:9464");
  Add(app, "--advertise-address", rpc.advertise_address, Address(/*allow_unix=*/true),
      "Where clients reach this replica's caches. Default: --listen, unless that is a wildcard");
  Add(app, "--device", flags.device, Devices(),
      "auto, cpu, cuda, or a list such as cuda:0,1. Default: auto");
  Add(app, "--max-queue-bytes", backend.memory_bytes, Size(4096, kMaxTensorBytes),
      "Memory for admitted requests, on each device. Default: a quarter of the device's");
  Add(app, "--cache-bytes", backend.cache_bytes, Size(0, kMaxCacheBytes),
      "Memory for caches, on each device. Default: half of a GPU's, a quarter of the host's");
  Add(app, "--host-cache-bytes", flags.server.host_cache_bytes, Size(0, kMaxTensorBytes),
      "Pinned host memory for the caches that don't fit on their device. Default: none");
  Add(app, "--tenant-cache-bytes", flags.server.tenant_cache_bytes, Size(4096, kMaxTensorBytes),
      "Memory for one tenant's caches, on all devices and the host together. Default: no limit");
  Add(app, "--store", flags.server.store, StoreUrl(),
      "Where saved contexts are kept: file:DIR or s3://BUCKET/PREFIX. Default: in memory");
  Add(app, "--tenant-saved-bytes", flags.server.saved.tenant_quota, Size(4096, kMaxTensorBytes),
      "The size of one tenant's saved contexts, together. Default: no limit");
  Add(app, "--store-sweep-interval", flags.server.saved.sweep_interval, Time(),
      "Reclaim the space of expired and unfinished saves this often. Default: 5m");
  Add(app, "--store-abandon-time", flags.server.saved.abandon_time, Time(),
      "Remove a save that is still unfinished after this time. Default: 1h");
  Add(app, "--max-request-bytes", flags.server.max_request_bytes, Size(4096, kMaxTensorBytes),
      "The inputs, outputs and scratch of one request. Default: --max-queue-bytes");
  Add(app, "--max-request-flops", backend.max_request_flops, Positive(),
      "The most work in one request. Default: 1e16 on a GPU, 1e13 for each CPU thread");
  Add(app, "--max-message-bytes", limits.max_message_bytes,
      Size(4096, std::numeric_limits<int>::max()),
      "One gRPC message, in either direction. Default: 64MiB");
  Add(app, "--max-streams", rpc.max_streams, Count(1'000'000),
      "Calls that are open at once, unary or streamed. Default: 8192");
  Add(app, "--max-buffer-bytes", rpc.max_buffer_bytes, Size(16 << 20, kMaxTensorBytes),
      "Host memory for messages on their way in and out. Default: 2GiB");
  Add(app, "--region-socket", rpc.regions.path, Text("PATH"),
      "Let callers on this host share memory, through this Unix socket. Default: off");
  Add(app, "--max-region-bytes", rpc.regions.max_bytes, Size(4096, kMaxTensorBytes),
      "The host memory that they share, together. Default: 4GiB");
  app.add_flag("--cuda-ipc", rpc.regions.cuda_ipc,
               "Let them share GPU memory too. For trusted callers only; needs --region-socket")
      ->envname(VariableOf("--cuda-ipc"));
  Add(app, "--workers-per-device", backend.workers, Count(64),
      "Launches in flight. Default: 2 on a GPU, 1 on the CPU");
  Add(app, "--cpu-threads", backend.cpu_threads, Count(4096),
      "Threads of each CPU device. Default: the CPUs that the process may use");
  app.add_flag("--force-portable-kernels", backend.force_portable_kernels,
               "Use the kernels for sm_80 and later, even where the GPU has faster ones")
      ->envname(VariableOf("--force-portable-kernels"));
  Add(app, "--stream-stall-timeout", limits.stall_timeout, Time(),
      "End a stream whose client neither sends nor reads for this long. Default: 30s");
  Add(app, "--launch-timeout", flags.server.launch_timeout, Time(),
      "Fail a device whose launch of the usual size takes this long. Default: 2m");
  Add(app, "--max-connection-age", rpc.max_connection_age, Time(),
      "Ask clients to reconnect after this time; their calls finish. Default: never");
  Add(app, "--shutdown-grace", flags.server.shutdown_grace, Time(),
      "Exit within this time of SIGTERM. Default: 25s");
  Add(app, "--cache-drain-time", flags.server.cache_drain_time, Time(absl::ZeroDuration()),
      "Serve existing caches for this much of --shutdown-grace. Default: four fifths");
  Add(app, "--log-level", flags.log_level, Level(),
      "debug (a line for each call), info, warning or error. Default: info");
  Add(app, "--log-format", flags.log_format, Format(), "text or json. Default: text");
  Add(app, "--slow-call-time", flags.server.reports.slow_time, Time(absl::ZeroDuration()),
      "Log each call that takes this long, with its stages. Default: 1s");
  Add(app, "--tls-cert", rpc.security.tls_cert, Text("FILE"),
      "The server's certificate chain, in PEM. Turns on TLS");
  Add(app, "--tls-key", rpc.security.tls_key, Text("FILE"), "Its private key, in PEM");
  Add(app, "--tls-client-ca", rpc.security.tls_client_ca, Text("FILE"),
      "The authorities that sign clients' certificates. Turns on mutual TLS");
  Add(app, "--token-file", rpc.security.token_file, Text("FILE"),
      "The bearer tokens that may call, one on each line");

  try {
    app.parse(argc, argv);
    CheckBuffers(rpc);
    CheckDrainTime(flags.server);
    CheckCudaIpc(rpc.regions);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  return flags;
}

}  // namespace attnd
