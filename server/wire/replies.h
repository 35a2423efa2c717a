// Converts the server's own types to the contract's replies.
#pragma once

#include <cstdint>
#include <string>

#include "attnd/kernels/problem.h"
#include "server/base/refusal.h"
#include "server/cache/cache_store.h"
#include "server/metrics/request_stats.h"
#include "server/scheduler/role.h"
#include "server/scheduler/scheduler.h"
#include "server/wire/messages.h"

namespace attnd {

// No reply holds this many bytes beside those of its tensors.
inline constexpr int64_t kReplyOverheadBytes = 1024;

// Returns the tensor for the output `role`. `reply` is an AttendResponse, or a stream's `accepted`.
template <typename Reply>
v1::Tensor& OutputOf(Reply& reply, Role role) {
  switch (role) {
    case Role::kOut:
      return *reply.mutable_out();
    case Role::kLse:
      return *reply.mutable_lse();
    case Role::kDq:
      return *reply.mutable_gradients()->mutable_dq();
    case Role::kDk:
      return *reply.mutable_gradients()->mutable_dk();
    case Role::kDv:
      return *reply.mutable_gradients()->mutable_dv();
    case Role::kDbias:
      return *reply.mutable_gradients()->mutable_dbias();
    default:
      return *reply.mutable_gradients()->mutable_dsinks();
  }
}

// Returns whether `reply` has the output `role` of its pass. It has dbias only on request, and no
// dv where v is a part of k.
template <typename Reply>
bool Describes(const Reply& reply, Role role) {
  if (role == Role::kDv) return reply.gradients().has_dv();
  return role != Role::kDbias || reply.gradients().has_dbias();
}

void ToProto(const TensorSpec& spec, v1::Tensor& to);
void ToProto(const RequestStats& stats, const std::string& request_id, v1::Stats& to);

// Describes the failure `status`.
void ToProto(const absl::Status& status, const std::string& request_id, v1::ErrorInfo& to);
// Puts the failure into a BatchResult, or into the Failure of one row in a batch of caches.
template <typename Result>
void DescribeFailure(const absl::Status& status, const std::string& request_id, Result& to) {
  to.set_code(static_cast<int>(status.code()));
  to.set_message(std::string(status.message()));
  to.set_retry_delay_ms(RetryDelayMilliseconds(status).value_or(0));
  ToProto(status, request_id, *to.mutable_error_info());
}
// Returns that description inside a google.rpc.Status, for gRPC's trailer
// "grpc-status-details-bin".
std::string SerializeStatusDetails(const absl::Status& status, const std::string& request_id);

void DescribeServer(const Scheduler& scheduler, const CacheStore& caches, int64_t max_message_bytes,
                    int64_t max_streams, v1::GetServerInfoResponse& to);

}  // namespace attnd
