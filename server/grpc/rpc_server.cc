#include "server/grpc/rpc_server.h"

#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <unistd.h>
#if __has_include(<grpcpp/version_info.h>)
#include <grpcpp/version_info.h>
#endif

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "attnd/kernels/available_cpus.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/address.h"
#include "server/base/log.h"
#include "server/grpc/call.h"

namespace attnd {
namespace {

constexpr int kMinPollingThreads = 2;
constexpr int kMaxPollingThreads = 8;
constexpr double kPacedBytesPerSecondPerThread = 384 << 20;  // About half of what one can move.
constexpr std::string_view kUnixScheme = "unix:";
constexpr int kMaxReflectionThreads = 8;
constexpr int64_t kDefaultBufferBytes = int64_t{2} << 30;
constexpr int64_t kReplyPoolBytes = 64 << 20;
constexpr double kFastNetworkBytesPerSecond = 4e9;
// This gives the last replies time to leave the socket buffers.
constexpr absl::Duration kLingerTime = absl::Milliseconds(100);
// A busy client hears of a hand-over in this time. It takes longer to notice a server that is gone.
constexpr absl::Duration kTimeAfterHandOver = absl::Milliseconds(500);

int64_t HalfOfBuffers(const RpcServer::Options& options) {
  const int64_t least = RpcServer::kLeastBufferedMessages * options.limits.max_message_bytes;
  return options.max_buffer_bytes.value_or(std::max(kDefaultBufferBytes, least)) / 2;
}

// MAX_CONCURRENT_STREAMS is left alone. It counts each connection apart, makes a client queue its
// calls in silence, health checks included, and in gRPC 1.51 closes a connection that passes it.
void Configure(grpc::ServerBuilder& builder, const RpcServer::Options& options) {
  const SessionLimits& limits = options.limits;
  // gRPC checks a message's size only when it has all of it, so nothing else bounds what it holds.
  // It also shrinks the flow-control windows as this quota fills.
  builder.SetResourceQuota(
      grpc::ResourceQuota().Resize(HalfOfBuffers(options)).SetMaxThreads(kMaxReflectionThreads));
  // Compression is off, since gRPC would inflate a message outside that quota, to a thousand times
  // its size.
  for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP}) {
    builder.SetCompressionAlgorithmSupportStatus(algorithm, false);
  }
  if (options.max_connection_age != absl::InfiniteDuration()) {
    // The grace after it keeps its default, which is endless: calls in flight finish.
    builder.AddChannelArgument(
        GRPC_ARG_MAX_CONNECTION_AGE_MS,
        static_cast<int>(absl::ToInt64Milliseconds(options.max_connection_age)));
  }
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes));
  builder.SetMaxSendMessageSize(static_cast<int>(limits.max_message_bytes));
  // Otherwise a second server would start on the same port, and silently take half the traffic.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Clients may ping every 10 s, calls or no calls. The margin is for pings that were delayed.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
  // A peer that connects and says nothing holds a descriptor. gRPC's own wait is 2 min.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
  // Finds the connections whose client has vanished.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

class QueueServer final : public RpcServer {
 public:
  QueueServer(const Options& options, std::unique_ptr<Security> security, Scheduler& scheduler,
              SavedContexts& saved, HandOver& hand_over, Metrics& metrics, CallReporter& reporter,
              const Clock& clock)
      : options_(options),
        security_(std::move(security)),
        address_(options.listen),
        environment_{.scheduler = scheduler,
                     .caches = saved.caches(),
                     .saved = saved,
                     .hand_over = hand_over,
                     .metrics = metrics,
                     .reporter = reporter,
                     .clock = clock,
                     .security = *security_,
                     .limits = options.limits,
                     .streams = {options.max_streams, "calls"},
                     .buffers = {HalfOfBuffers(options), "bytes"},
                     // In this time, messages without a reservation can't fill gRPC's quota.
                     .unreserved_time = absl::Seconds(static_cast<double>(HalfOfBuffers(options)) /
                                                      kFastNetworkBytesPerSecond)} {}

  ~QueueServer() override {
    if (!server_) return;
    environment_.registry.SetPhase(ServingPhase::kStopping);
    server_->Shutdown(std::chrono::system_clock::now() + absl::ToChronoMilliseconds(kCloseTime));
    environment_.registry.WaitForAllCalls();  // None may use the queue once it is shut down.
    environment_.queue->Shutdown();
    for (std::thread& thread : pollers_) thread.join();
  }

  absl::Status Start() {
    const std::vector<const Method*> methods = AddMethods();
    ATTND_RETURN_IF_ERROR(PrepareHostMemory());
    if (address_.starts_with(kUnixScheme)) {
      // gRPC would unlink the other server's socket and take its place.
      if (UnixSocketInUse(address_.substr(kUnixScheme.size()))) return CannotListen();
      ATTND_RETURN_IF_ERROR(Bind().status());
    } else {
      ATTND_ASSIGN_OR_RETURN(HostPort address, HostPort::Parse(address_));
      ATTND_ASSIGN_OR_RETURN(address.port, Bind());
      address_ = address.ToString();
    }

    environment_.advertised_address = options_.advertise_address;
    if (options_.advertise_address.empty() && !IsWildcard(address_))
      environment_.advertised_address = address_;
    environment_.caches.SetReplica(absl::StrCat(HostName(), " ", address_),
                                   environment_.advertised_address);
    const int cpus = AvailableCpus();
    const int threads = std::clamp(cpus, kMinPollingThreads, kMaxPollingThreads);
    environment_.pacer.SetRate(threads * kPacedBytesPerSecondPerThread);
    environment_.waiter =
        std::make_unique<QueueWaiter>(*environment_.queue, SpinBudget::OfProcess(), threads);
    for (int i = 0; i < threads; ++i) {
      for (const Method* method : methods) Call::Listen(environment_, *method);
      pollers_.emplace_back(Call::Poll, std::ref(*environment_.waiter));
    }
    return absl::OkStatus();
  }

  std::string address() const override { return address_; }

  PortSnapshot snapshot() const override {
    return {.open_streams = environment_.streams.used(),
            .stream_capacity = environment_.streams.capacity(),
            .buffered_bytes = environment_.buffers.used(),
            .buffer_capacity_bytes = environment_.buffers.capacity(),
            .pooled_reply_bytes = environment_.replies->usage().used_bytes,
            .region_bytes = region_socket_ ? region_socket_->used_bytes() : 0};
  }

  absl::Duration stuck_time() const override {
    return absl::FromChrono(environment_.waiter->stuck_time());
  }

  void Drain(absl::Duration cache_time, absl::Duration timeout) override {
    const absl::Time end = environment_.clock.Now() + timeout;
    environment_.caches.StartDraining();
    environment_.registry.SetPhase(ServingPhase::kDraining);
    cache_time = std::min(cache_time, timeout);
    const absl::Time end_of_caches = environment_.clock.Now() + cache_time;
    environment_.hand_over.Start(cache_time);
    if (const int64_t left = environment_.caches.WaitUntilEmpty(cache_time); left > 0) {
      Log(LogLevel::kWarning, absl::StrCat("caches that are lost: ", left));
    }
    if (environment_.hand_over.any_handed_over()) {
      absl::SleepFor(std::min(kTimeAfterHandOver, end_of_caches - environment_.clock.Now()));
    }
    environment_.registry.SetPhase(ServingPhase::kClosing);
    if (const int64_t left =
            environment_.registry.WaitForAcceptedCalls(end - environment_.clock.Now());
        left > 0) {
      Log(LogLevel::kWarning, absl::StrCat("calls that did not finish in time: ", left));
    }
    environment_.registry.SetPhase(ServingPhase::kStopping);
    environment_.registry.WaitForAcceptedCalls(kCloseTime - kLingerTime);
    absl::SleepFor(kLingerTime);
    if (address_.starts_with(kUnixScheme)) unlink(address_.substr(kUnixScheme.size()).c_str());
    if (region_socket_) unlink(options_.regions.path.c_str());
  }

 private:
  // Tells gRPC and the metrics of every method, and returns them all. Health calls are not counted.
  std::vector<const Method*> AddMethods() {
    std::vector<const Method*> methods;
    for (const auto list : {AttendMethods(), StreamMethods(), ControlMethods()}) {
      for (const Method& method : list) methods.push_back(&method);
    }
    for (const Method* method : methods) {
      environment_.metrics.AddMethod(method->name, method->lists_failures);
    }
    for (const Method& method : HealthMethods()) methods.push_back(&method);
    for (const Method* method : methods) environment_.service.Add(method->name);
    return methods;
  }

  absl::Status PrepareHostMemory() {
    const Backend& backend = environment_.scheduler.devices().front()->backend();
    const Pinner pinner = [&backend](std::span<std::byte> host) { return backend.PinMemory(host); };
    ATTND_ASSIGN_OR_RETURN(environment_.replies, ReplyPool::Create(kReplyPoolBytes, pinner));
    if (options_.regions.path.empty()) return absl::OkStatus();
    ATTND_ASSIGN_OR_RETURN(region_socket_,
                           RegionSocket::Create(options_.regions, environment_.scheduler,
                                                environment_.regions, environment_.clock));
    environment_.region_socket = std::filesystem::absolute(options_.regions.path);
    environment_.max_region_bytes = options_.regions.max_bytes;
    environment_.offers_cuda_ipc = region_socket_->offers_cuda_ipc();
    if (options_.regions.cuda_ipc && !environment_.offers_cuda_ipc) {
      Log(LogLevel::kWarning, "--cuda-ipc has no effect, since no device is a GPU");
    }
    return absl::OkStatus();
  }

  // Starts gRPC's server, and returns the port that it bound.
  absl::StatusOr<int> Bind() {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    Configure(builder, options_);
    int port = 0;
    builder.AddListeningPort(address_, security_->credentials(), &port);
    environment_.service.Register(builder);
    environment_.queue = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) return CannotListen();
    return port;
  }

  absl::Status CannotListen() const {
    return absl::UnavailableError(absl::StrCat("--listen: cannot listen on ", address_,
                                               ": it is in use, or is not this machine's"));
  }

  const Options options_;
  const std::unique_ptr<Security> security_;
  std::string address_;
  CallEnvironment environment_;
  std::unique_ptr<RegionSocket> region_socket_;
  std::unique_ptr<grpc::Server> server_;
  std::vector<std::thread> pollers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Create(
    const Options& options, Scheduler& scheduler, SavedContexts& saved, HandOver& hand_over,
    Metrics& metrics, CallReporter& reporter, const Clock& clock) {
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Security> security, Security::Create(options.security));
  auto server = std::make_unique<QueueServer>(options, std::move(security), scheduler, saved,
                                              hand_over, metrics, reporter, clock);
  ATTND_RETURN_IF_ERROR(server->Start());
  if (const auto warning = Security::ListenerWarning(options.security, options.listen)) {
    Log(LogLevel::kWarning, *warning);
  }
  if (saved.files() != nullptr && options.security.token_file.empty() &&
      options.security.tls_client_ca.empty()) {
    Log(LogLevel::kWarning,
        "--store without --token-file or --tls-client-ca: all callers are one tenant, so "
        "anyone who reaches the port can open, replace and delete every saved context");
  }
  return server;
}

void CaptureGrpcLog() {
#if !defined(GRPC_CPP_VERSION_MINOR) || GRPC_CPP_VERSION_MINOR < 65
  gpr_set_log_function([](gpr_log_func_args* entry) {
    const LogField text[] = {{"text", entry->message}};  // It may quote a client.
    Log(entry->severity == GPR_LOG_SEVERITY_ERROR ? LogLevel::kWarning : LogLevel::kInfo, "gRPC",
        text);
  });
#endif
}

}  // namespace attnd
