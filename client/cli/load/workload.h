// What a load sends.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "attnd/client/client.h"
#include "client/cli/inputs.h"
#include "client/cli/verification.h"

namespace attnd::cli {

// Requests of one shape.
struct RequestKind {
  ProblemSpec spec;
  double share = 1;  // Of all requests.
};

struct Answer {
  client::Result result;
  int kind = 0;   // In Workload::Kinds().
  int input = 0;  // For Workload::RequestFor().
  // Of a backward request, whose `result` has only the stats and the transport.
  client::Gradients gradients;
};

// Callers are numbered from 0. Each is one thread, and they run at once.
class Workload {
 public:
  virtual ~Workload() = default;

  virtual std::vector<RequestKind> Kinds() const = 0;

  // Readies this many callers, which share `clients` in turn. The clients outlive the workload.
  virtual absl::Status Open(std::span<const client::Client> clients, int callers,
                            const client::CallOptions& call) = 0;

  // Frees what Open() took on the server.
  virtual void Close() {}

  // A caller's work between two requests, which no latency includes.
  virtual void Prepare(int /*caller*/, const client::CallOptions& /*call*/) {}

  // `number` counts the requests of a loop.
  virtual absl::StatusOr<Answer> Send(int caller, int64_t number,
                                      const client::CallOptions& call) = 0;

  // The stateless request that has this answer. It points into the workload's tensors.
  virtual client::Request RequestFor(const Answer& answer) const = 0;

  virtual void Verify(Answer& answer, Verification& verification) const {
    verification.Check(RequestFor(answer), answer.result);
  }
};

// A small request comes with several sets of random values, so that verification would notice an
// answer that went to the wrong caller.
absl::StatusOr<std::deque<Inputs>> MakeVariants(InputOptions options);

struct WeightedLength {
  int64_t length = 0;
  double weight = 1;
};

// Stateless requests: of the inputs' shape or, where there are `lengths`, of a seeded mix of those.
absl::StatusOr<std::unique_ptr<Workload>> MakePrefill(const InputOptions& inputs,
                                                      std::span<const WeightedLength> lengths);

// Backward requests of the inputs' shape, with a random dout. Open() runs their forward passes.
absl::StatusOr<std::unique_ptr<Workload>> MakeBackward(const InputOptions& inputs,
                                                       bool deterministic);

// Each caller generates on a cache of its own, which starts with the inputs' kv_len tokens. A step
// appends q_len tokens and attends causally. After `steps` of them, the cache is cut back.
absl::StatusOr<std::unique_ptr<Workload>> MakeDecode(const InputOptions& inputs, int steps);

}  // namespace attnd::cli
