// One AttendStream call.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/cpp/loan.h"
#include "client/cpp/outgoing.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

namespace attnd::client {

// Uploads and downloads at once, on the calling thread. `loan` outlives `context`.
absl::StatusOr<Reply> StreamCall(const std::shared_ptr<grpc::Channel>& channel,
                                 grpc::ClientContext& context, const Outgoing& request,
                                 const CallOptions& options, Loan& loan, BufferPool& buffers);

}  // namespace attnd::client
