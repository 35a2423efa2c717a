#include "client/cpp/transport/link.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "client/cpp/transport/address.h"
#include "client/cpp/transport/retry.h"
#include "client/cpp/transport/wording.h"
#include "client/cpp/wire/error_details.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/channel_arguments.h"

namespace attnd::client {
namespace {

// A server that is silent for this long gets a ping. Servers hang up on clients that send more.
constexpr int kKeepaliveMs = 10'000;
// The wait for a ping's answer, or for a new connection. gRPC reads idle sockets only every 5 s.
constexpr int kPatienceMs = 10'000;
constexpr absl::Duration kReconnectWait = absl::Milliseconds(100);

// A replica that drains keeps its connections, and only its health takes it out of the rotation.
constexpr const char* kServiceConfig =
    R"({"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}})";

std::shared_ptr<grpc::Channel> NewChannel(const std::string& address, Link::Reach reach,
                                          const ClientOptions& options, const Credentials& pem) {
  grpc::ChannelArguments arguments;
  if (reach == Link::Reach::kServingReplicas) {
    arguments.SetServiceConfigJSON(kServiceConfig);
  } else {
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);  // One layer less for each step to pass.
  }
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Or equal channels share a connection.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPatienceMs);
  arguments.SetInt("grpc.http2.ping_timeout_ms", kPatienceMs);  // Newer gRPCs use this instead.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kPatienceMs);  // It limits the handshake.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);  // A long kernel is a silent one.
  // Find a restarted replica within the retries of one call. gRPC's own waits are 2 min and 30 s.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1'000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 2'000);
  arguments.SetMaxReceiveMessageSize(-1);
  if (BypassesProxy(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (options.tls && !options.tls->server_name.empty()) {
    arguments.SetSslTargetNameOverride(options.tls->server_name);
  }
  const auto credentials = options.tls ? grpc::SslCredentials({pem.ca, pem.key, pem.cert})
                                       : grpc::InsecureChannelCredentials();
  return grpc::CreateCustomChannel(address, credentials, arguments);
}

// Finds attnd's ErrorInfo in a serialized google.rpc.Status. A proxy may send its own.
v1::ErrorInfo FindErrorInfo(const std::string& serialized) {
  v1::StatusDetails details;
  if (!details.ParseFromString(serialized)) return {};
  for (v1::ErrorInfo info; const v1::StatusDetails::Detail& detail : details.details()) {
    const bool is_info = detail.type_url() == "type.googleapis.com/google.rpc.ErrorInfo";
    if (is_info && info.ParseFromString(detail.value()) && info.domain() == "attnd") return info;
  }
  return {};
}

}  // namespace

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.ok()) return absl::OkStatus();
  const absl::Status failure = FromServer(status.error_code(), status.error_message(),
                                          FindErrorInfo(status.error_details()));
  return IsResetStream(failure) ? absl::UnavailableError(failure.message()) : failure;
}

absl::Status FromServer(int code, const std::string& message, const v1::ErrorInfo& info) {
  const absl::Status status(static_cast<absl::StatusCode>(code), message);
  ErrorDetails details = ToErrorDetails(info);
  if (details.reason.empty()) details.reason = ReasonFromWording(status);
  return WithDetails(status, details);
}

Link::Link(const std::string& address, Reach reach, const ClientOptions& options,
           Credentials credentials)
    : credentials_(std::move(credentials)),
      channel_(NewChannel(address, reach, options, credentials_)),
      stub_(v1::AttentionService::NewStub(channel_)) {}

bool Link::CannotConnect() const {
  return channel_->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_TRANSIENT_FAILURE;
}

void Link::Prepare(grpc::ClientContext& context, const Deadline& deadline) const {
  if (deadline.time != absl::InfiniteFuture()) {
    context.set_deadline(absl::ToChronoTime(deadline.time));
  }
  const auto& [traceparent, tracestate] = deadline.trace;
  if (!traceparent.empty()) context.AddMetadata("traceparent", traceparent);
  if (!tracestate.empty()) context.AddMetadata("tracestate", tracestate);
  if (!credentials_.token.empty()) {
    context.AddMetadata("authorization", "Bearer " + credentials_.token);
  }
}

Outcome Link::Call(const Deadline& deadline,
                   absl::FunctionRef<Outcome(const Link&, SharedContext&)> call) const {
  const auto owner = std::make_shared<SharedContext>();
  SharedContext& context = *owner;
  AwaitReconnection(deadline.time);
  Prepare(context, deadline);
  const std::stop_callback cancel(deadline.stop, [&] { context.TryCancel(); });
  Outcome outcome = call(*this, context);
  if (absl::IsResourceExhausted(outcome.status)) outcome.pushback = Pushback(context);
  return outcome;
}

absl::StatusOr<v1::GetServerInfoResponse> Link::GetServerInfo(const Deadline& deadline) const {
  v1::GetServerInfoResponse info;
  const Outcome outcome = Call(deadline, [&](const Link&, grpc::ClientContext& context) {
    return Outcome{FromGrpc(stub_->GetServerInfo(&context, {}, &info))};
  });
  if (!outcome.status.ok()) return outcome.status;
  return info;
}

void Link::AwaitReconnection(absl::Time deadline) const {
  // gRPC moves a new connection along only while someone waits on the channel, or else every 5 s.
  // A call that fails at once would not see that the server is back.
  if (CannotConnect()) {
    channel_->WaitForConnected(
        absl::ToChronoTime(std::min(deadline, absl::Now() + kReconnectWait)));
  }
}

}  // namespace attnd::client
