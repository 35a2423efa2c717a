#include <semaphore.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "server/base/log.h"
#include "server/flags.h"
#include "server/memory/heap.h"
#include "server/metrics/admin_server.h"
#include "server/server.h"
#include "server/worker/open_backends.h"

namespace attnd {
namespace {

sem_t stop_signals;

// Blocking the signals for sigwait() would miss threads that start before main(), as those of
// profilers and compute-sanitizer do.
void CatchStopSignals() {
  sem_init(&stop_signals, /*pshared=*/0, 0);
  for (const int signal : {SIGTERM, SIGINT}) {
    std::signal(signal, [](int) { sem_post(&stop_signals); });
  }
}

// Ends the process without unwinding: nothing is left to save, gRPC's threads are still serving,
// and a device may be stuck. So may the log's reader, which gets `log_time` for the last lines.
[[noreturn]] void Exit(const absl::Status& status, absl::Duration log_time = absl::Seconds(1)) {
  if (!status.ok()) Log(LogLevel::kError, std::string(status.message()));
  FlushLog(log_time);
  std::_Exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}

// Runs on the main thread, to which Linux prefers to give a signal. ThreadSanitizer would never run
// the handler on a thread that sleeps in one of abseil's locks.
[[noreturn]] void StopOnSignals(Server& server) {
  for (;;) {
    if (sem_wait(&stop_signals) == 0) server.RequestStop();
  }
}

// Ends the process when the grace period is over. Normally it has ended by then.
void ExitAfterGrace(const Server& server, absl::Duration grace) {
  server.AwaitStopRequest();
  absl::SleepFor(grace);
  Log(LogLevel::kWarning, "the grace period is over");
  Exit(server.Health(), absl::Milliseconds(100));
}

template <typename T>
T OrExit(absl::StatusOr<T> result) {
  if (!result.ok()) Exit(result.status());
  return *std::move(result);
}

std::optional<TraceSettings> ReadTraceSettings() {
  std::vector<std::string> warnings;
  std::optional<TraceSettings> settings = TraceSettings::Read(std::getenv, warnings);
  for (const std::string& warning : warnings) Log(LogLevel::kWarning, warning);
  if (settings) {
    Log(LogLevel::kInfo, settings->uses_grpc ? "traces are exported by OTLP over gRPC"
                                             : "traces are exported by OTLP over HTTP");
  }
  return settings;
}

[[noreturn]] void Serve(Flags flags) {
  KeepFreedHeap();
  SetLogLevel(flags.log_level);
  SetLogFormat(flags.log_format);
  CaptureGrpcLog();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // A save that passes the limit on a file's size then just fails.
  CatchStopSignals();
  // Where abseil was built without NDEBUG, every lock would otherwise update a global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  flags.server.reports.traces = ReadTraceSettings();
  auto backends = OrExit(OpenBackends(flags.device, flags.backend, &flags.server.unusable_gpus));
  const auto server = OrExit(Server::Create(flags.server, std::move(backends)));
  const AdminServer::Pages pages = {.status = [&] { return server->RenderStatus(); },
                                    .metrics = [&] { return server->RenderMetrics(); },
                                    .healthy = [&] { return server->Health(); },
                                    .ready = [&] { return server->Readiness(); }};
  const auto admin = OrExit(AdminServer::Create(flags.admin_listen, pages));
  std::thread(ExitAfterGrace, std::cref(*server), flags.server.shutdown_grace).detach();
  std::thread([&] { Exit(server->Wait()); }).detach();
  // A full pipe on stdout or stderr must hold up nothing but this line.
  std::thread([&] {
    FlushLog(absl::Seconds(1));
    std::printf("attnd ready listen=%s admin=%s\n", server->address().c_str(),
                admin->address().c_str());
    std::fflush(stdout);
  }).detach();
  StopOnSignals(*server);
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  const std::variant<attnd::Flags, int> parsed = attnd::ParseFlags(argc, argv);
  if (const auto* flags = std::get_if<attnd::Flags>(&parsed)) attnd::Serve(*flags);
  return *std::get_if<int>(&parsed);
}
