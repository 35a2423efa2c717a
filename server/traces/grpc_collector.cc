// OTLP over gRPC.
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <fstream>
#include <sstream>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/traces/collector.h"

namespace attnd {
namespace {

constexpr const char* kExportMethod = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
constexpr int kLongestReconnectMs = 5'000;  // gRPC's own is 2 min.

// OTLP lists these codes.
bool MayRetry(grpc::StatusCode code) {
  return code == grpc::CANCELLED || code == grpc::DEADLINE_EXCEEDED || code == grpc::ABORTED ||
         code == grpc::OUT_OF_RANGE || code == grpc::UNAVAILABLE || code == grpc::DATA_LOSS;
}

class GrpcCollector final : public Collector {
 public:
  explicit GrpcCollector(const TraceSettings& settings) : settings_(settings) {}

  Answer Send(const std::string& request, absl::Duration timeout) override {
    if (!channel_) {
      if (std::string failure = OpenChannel(); !failure.empty()) return {.failure = failure};
    }
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    if (settings_.gzip) context.set_compression_algorithm(GRPC_COMPRESS_GZIP);
    for (const auto& [name, value] : settings_.headers) {
      context.AddMetadata(absl::AsciiStrToLower(name), value);
    }
    const grpc::Slice bytes(request);
    grpc::CompletionQueue queue;
    grpc::ByteBuffer reply;
    grpc::Status status;
    const auto call = grpc::GenericStub(channel_).PrepareUnaryCall(
        &context, kExportMethod, grpc::ByteBuffer(&bytes, 1), &queue);
    call->StartCall();
    call->Finish(&reply, &status, this);
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
    if (!status.ok()) {
      const auto code = static_cast<absl::StatusCode>(status.error_code());
      return {.failure = absl::StrCat(absl::StatusCodeToString(code), ": ", status.error_message()),
              .may_retry = MayRetry(status.error_code())};
    }
    grpc::Slice whole;
    if (!reply.DumpToSingleSlice(&whole).ok()) return {};
    return {.reply = {whole.begin(), whole.end()}};
  }

 private:
  // Returns the failure, if any.
  std::string OpenChannel() {
    const std::string& url = settings_.endpoint;
    auto credentials = grpc::InsecureChannelCredentials();
    if (url.starts_with("https://")) {
      grpc::SslCredentialsOptions tls;
      for (const auto& [path, pem] : {std::pair(settings_.ca_file, &tls.pem_root_certs),
                                      std::pair(settings_.cert_file, &tls.pem_cert_chain),
                                      std::pair(settings_.key_file, &tls.pem_private_key)}) {
        if (path.empty()) continue;
        std::ostringstream contents;
        if (!(contents << std::ifstream(path).rdbuf())) return absl::StrCat("cannot read ", path);
        *pem = contents.str();
      }
      credentials = grpc::SslCredentials(tls);
    }
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kLongestReconnectMs);
    if (settings_.is_local) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetUserAgentPrefix("attnd/" ATTND_VERSION);
    const std::string rest = url.substr(url.find("://") + 3);
    channel_ = grpc::CreateCustomChannel(rest.substr(0, rest.find('/')), credentials, arguments);
    return "";
  }

  const TraceSettings& settings_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace

std::unique_ptr<Collector> MakeGrpcCollector(const TraceSettings& settings) {
  return std::make_unique<GrpcCollector>(settings);
}

}  // namespace attnd
