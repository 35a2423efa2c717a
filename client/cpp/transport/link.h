// Opens a gRPC channel, and prepares the single calls that are made on it.
#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "attnd/v1/attention.grpc.pb.h"
#include "client/cpp/transport/credentials.h"
#include "client/cpp/wire/attempt.h"
#include "grpcpp/channel.h"

namespace attnd::client {

// These return the status of a call, or of one result in a batch, with its ErrorDetails.
absl::Status FromGrpc(const grpc::Status& status);
absl::Status FromServer(int code, const std::string& message, const v1::ErrorInfo& info);

// A SharedContext is the context of a call that gRPC may go on using after the caller has left.
struct SharedContext : grpc::ClientContext, std::enable_shared_from_this<SharedContext> {};

// A gRPC channel, with the credentials that it was made from. It never retries: Connection does
// that. Thread-safe.
class Link {
 public:
  enum class Reach : uint8_t {
    kServingReplicas,  // Calls go to each healthy replica in turn.
    kOneServer,        // Calls go to one server, even while it drains.
  };

  Link(const std::string& address, Reach reach, const ClientOptions& options,
       Credentials credentials);

  const Credentials& credentials() const { return credentials_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  v1::AttentionService::Stub& stub() const { return *stub_; }

  // Whether every replica is out of reach, or not serving.
  bool CannotConnect() const;

  // Waits briefly for a lost connection to come back. Without a connection, the next call would
  // fail at once.
  void AwaitReconnection(absl::Time deadline) const;

  // Gives `context` the deadline, the trace and the token for one call.
  void Prepare(grpc::ClientContext& context, const Deadline& deadline) const;

  // Makes one gRPC call: runs `call` with a context that is ready for it.
  Outcome Call(const Deadline& deadline,
               absl::FunctionRef<Outcome(const Link&, SharedContext&)> call) const;
  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(const Deadline& deadline) const;

 private:
  const Credentials credentials_;
  const std::shared_ptr<grpc::Channel> channel_;
  const std::unique_ptr<v1::AttentionService::Stub> stub_;
};

}  // namespace attnd::client
