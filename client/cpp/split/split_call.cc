#include "client/cpp/split/split_call.h"

#include <sys/mman.h>

#include <algorithm>

#include "attnd/kernels/status_macros.h"

namespace attnd::client {
namespace {

// The parts of a token lie side by side, so their threads would all fault on each page at once.
// Instead, each takes every `turns`-th huge page. This changes no byte, and may do nothing.
void FaultInTurn([[maybe_unused]] std::span<std::byte> fresh, [[maybe_unused]] size_t turn,
                 [[maybe_unused]] size_t turns) {
#ifdef MADV_POPULATE_WRITE
  constexpr size_t kStep = size_t{2} << 20;
  for (size_t at = turn * kStep; at + kStep <= fresh.size(); at += turns * kStep) {
    if (madvise(&fresh[at], kStep, MADV_POPULATE_WRITE) != 0) return;
  }
#endif
}

}  // namespace

absl::StatusOr<Reply> SendSplit(const WireRequest& request, const Problem& problem,
                                std::span<const Part> parts,
                                std::span<Connection* const> connections, ThreadPool& threads,
                                const CallOptions& options, const Deadline& whole) {
  Reply result = {.transport = Transport::kStream, .parts = static_cast<int>(parts.size())};
  for (const Output& output : request.outputs) {
    ATTND_ASSIGN_OR_RETURN(result.tensors.emplace_back(),
                           TensorFor(output, connections[0]->buffers()));
  }
  std::vector<WireRequest> requests(parts.size());
  std::vector<Tensor> copies;
  for (size_t i = 0; i < parts.size(); ++i) {
    ATTND_ASSIGN_OR_RETURN(requests[i],
                           CutRequest(request, problem, parts[i], result.tensors, copies));
    requests[i].on_accepted = [&, i] {
      for (Tensor& tensor : result.tensors) FaultInTurn(tensor.mutable_data(), i, parts.size());
    };
  }
  std::stop_source failed;
  const std::stop_callback forward(whole.stop, [&] { failed.request_stop(); });
  const Deadline deadline = {whole.time, failed.get_token(), whole.trace};
  CallOptions streamed = options;
  streamed.transport = Transport::kStream;

  std::vector<absl::StatusOr<Reply>> replies(parts.size());
  absl::Status first_failure;
  const auto send = [&](size_t i, bool wait_for_room) {
    replies[i] = connections[i]->Send(requests[i], streamed, deadline, wait_for_room);
    const absl::Status& status = replies[i].status();
    if (status.ok() || absl::IsResourceExhausted(status)) return;
    if (failed.request_stop()) first_failure = status;
  };
  // One part waits for a full server, so that it hears no more retries than from one request.
  threads.Run(parts.size(), [&](size_t i) { send(i, /*wait_for_room=*/i == 0); });
  ATTND_RETURN_IF_ERROR(first_failure);
  if (std::ranges::none_of(replies, [](const auto& reply) { return reply.ok(); })) {
    return replies[0].status();
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    // The other parts may have been what left no room for it.
    const absl::StatusOr<Reply>& reply = replies[i];
    const bool again = absl::IsResourceExhausted(reply.status());
    if (again) send(i, /*wait_for_room=*/true);
    ATTND_RETURN_IF_ERROR(reply.status());
    AddStats(reply->stats, result.stats);
    result.retries += reply->retries + (again ? 1 : 0);
  }
  return result;
}

}  // namespace attnd::client
