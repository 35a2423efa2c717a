// The load generator and the echo server of bench/service/service.py, which starts both.
//
// A generator has one thread, and a connection for each client. More load takes more processes,
// since the threads of one take turns at gRPC's single epoll set. It sets its clients up and prints
// "ready". Then it runs a closed loop for each line "CLIENTS SECONDS" of its input, and prints the
// result as a line of JSON.
#include <fstream>
#include <iostream>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/synchronization/mutex.h"
#include "attnd/client/client.h"
#include "bench/service/generator/caller.h"
#include "bench/service/generator/closed_loop.h"
#include "bench/service/generator/echo_server.h"
#include "server/memory/heap.h"

ABSL_FLAG(int, echo_threads, 0, "Be the echo server, with this many threads");
ABSL_FLAG(std::string, protocol, "attnd",
          "attnd, plain, echo or ping; or for one client, client or spread_echo");
ABSL_FLAG(int, connections, attnd::client::ClientOptions().connections,
          "Of client and spread_echo");
ABSL_FLAG(bool, shared_memory, false, "For client");
ABSL_FLAG(bool, cuda_ipc, false, "For client");
ABSL_FLAG(int, gpu, 0, "For cuda_ipc");
ABSL_FLAG(bool, trim, false, "Leave glibc's allocator as it comes");
ABSL_FLAG(int, repeats, 1, "For client: how often a request holds the inputs");
ABSL_FLAG(bool, prompt, false, "For client: each request is a step that fills an empty cache");
ABSL_FLAG(int, caches, 1, "For client, with --decode or --prompt: the caches of each step");
ABSL_FLAG(bool, forks, false, "Make those caches forks of one");
ABSL_FLAG(bool, singly, false, "Send a request for each cache, not one for the batch");
ABSL_FLAG(double, pause_us, 0, "For one client: keep busy for this long before each request");
ABSL_FLAG(std::string, traceparent, "", "For client: the span that each call joins");
ABSL_FLAG(std::string, address, "", "The server's HOST:PORT");
ABSL_FLAG(int, clients, 1, "How many clients to set up");
ABSL_FLAG(bool, decode, false, "Keep all keys but the last on the server");
ABSL_FLAG(int64_t, q_len, 0, "Queries");
ABSL_FLAG(int64_t, kv_len, 0, "Keys");
ABSL_FLAG(int64_t, heads, 0, "Heads of q");
ABSL_FLAG(int64_t, kv_heads, 0, "Heads of k and v");
ABSL_FLAG(int64_t, dim, 0, "Head dim");
ABSL_FLAG(std::string, inputs, "", "A file that holds q, k and v in bf16");
ABSL_FLAG(std::string, answer, "", "A file that gets the output of the first request");

namespace attnd::bench {
namespace {

// The result refers to `bytes`.
Inputs ReadInputs(std::string& bytes) {
  Inputs x = {.decode = absl::GetFlag(FLAGS_decode),
              .q_len = absl::GetFlag(FLAGS_q_len),
              .kv_len = absl::GetFlag(FLAGS_kv_len),
              .heads = absl::GetFlag(FLAGS_heads),
              .kv_heads = absl::GetFlag(FLAGS_kv_heads),
              .dim = absl::GetFlag(FLAGS_dim)};
  for (const int64_t size : {x.q_len, x.kv_len, x.heads, x.kv_heads, x.dim}) {
    if (size < 1) Die("--q_len, --kv_len, --heads, --kv_heads, --dim: expected at least 1");
  }
  const size_t q_bytes = x.q_len * x.heads * x.dim * kElementBytes;
  const size_t k_bytes = x.kv_len * x.kv_heads * x.dim * kElementBytes;
  bytes.resize(q_bytes + 2 * k_bytes);
  std::ifstream file(absl::GetFlag(FLAGS_inputs), std::ios::binary);
  if (!file.read(bytes.data(), std::ssize(bytes))) {
    Die(absl::StrCat("--inputs: got ", file.gcount(), " bytes, expected ", bytes.size()));
  }
  const std::string_view all = bytes;
  x.q = all.substr(0, q_bytes);
  x.k = all.substr(q_bytes, k_bytes);
  x.v = all.substr(q_bytes + k_bytes);
  return x;
}

std::shared_ptr<grpc::Channel> Connect(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Or equal channels share a connection.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

CallerFactory FactoryFor(const std::string& protocol, const Inputs& inputs,
                         grpc::CompletionQueue& queue) {
  if (protocol == "attnd") return AttndCallers(inputs, queue);
  if (protocol == "plain") return PlainCallers(inputs, queue);
  if (protocol == "echo") return EchoCallers(inputs, queue);
  if (protocol == "ping") return PingCallers(queue);
  const std::string address = absl::GetFlag(FLAGS_address);
  const ClientUse use = {absl::GetFlag(FLAGS_connections), absl::GetFlag(FLAGS_shared_memory),
                         absl::GetFlag(FLAGS_cuda_ipc),    absl::GetFlag(FLAGS_gpu),
                         absl::GetFlag(FLAGS_repeats),     absl::GetFlag(FLAGS_prompt),
                         absl::GetFlag(FLAGS_caches),      absl::GetFlag(FLAGS_forks),
                         absl::GetFlag(FLAGS_singly)};
  if (use.connections < 1 || use.repeats < 1 || use.caches < 1)
    Die("--connections, --repeats, --caches: expected at least 1");
  if (use.caches > 1 && !inputs.decode && !use.prompt)
    Die("--caches: expected --decode or --prompt");
  if ((use.caches > 1 || use.prompt) && protocol != "client")
    Die("--caches, --prompt: expected --protocol=client");
  if (protocol == "client") {
    static const client::TraceContext kTrace = {absl::GetFlag(FLAGS_traceparent)};
    if (!kTrace.traceparent.empty()) client::SetTraceSource([] { return kTrace; });
    return [&, address, use](const auto&) { return ClientCaller(address, use, inputs, queue); };
  }
  if (protocol == "spread_echo") {
    return [&, address, use](const auto& first) {
      std::vector channels = {first};
      while (std::ssize(channels) < use.connections) channels.push_back(Connect(address));
      return SpreadEchoCaller(channels, inputs, queue);
    };
  }
  Die(absl::StrCat("--protocol: got ", protocol, ", expected one that --helpfull lists"));
}

[[noreturn]] void Generate() {
  std::string bytes;
  const Inputs inputs = ReadInputs(bytes);
  grpc::CompletionQueue queue;
  const CallerFactory factory = FactoryFor(absl::GetFlag(FLAGS_protocol), inputs, queue);
  std::vector<std::unique_ptr<Caller>> callers;
  do {
    callers.push_back(factory(Connect(absl::GetFlag(FLAGS_address))));
  } while (std::ssize(callers) < absl::GetFlag(FLAGS_clients));
  if (const std::string path = absl::GetFlag(FLAGS_answer); !path.empty()) {
    if (!(std::ofstream(path, std::ios::binary) << callers[0]->Answer() << std::flush)) {
      Die(absl::StrCat("--answer: cannot write ", path));
    }
  }
  std::cout << "ready" << std::endl;

  const double pause_seconds = absl::GetFlag(FLAGS_pause_us) / 1e6;
  if (pause_seconds > 0 && callers.size() > 1) Die("--pause_us: expected --clients=1");
  size_t clients = 0;
  for (double seconds = 0; std::cin >> clients >> seconds;) {
    if (clients > callers.size()) {
      Die(absl::StrCat("clients: got ", clients, ", expected at most ", callers.size()));
    }
    std::cout << RunClosedLoop(std::span(callers).first(clients), seconds, pause_seconds, queue)
              << std::endl;
  }
  std::_Exit(EXIT_SUCCESS);  // With the streams still open.
}

}  // namespace
}  // namespace attnd::bench

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("A part of bench/service/service.py; run that instead.");
  absl::ParseCommandLine(argc, argv);
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);  // As in attnd.
  if (!absl::GetFlag(FLAGS_trim)) attnd::KeepFreedHeap();               // Likewise.
  if (const int threads = absl::GetFlag(FLAGS_echo_threads); threads > 0) {
    attnd::bench::ServeBareEcho(threads);
  }
  attnd::bench::Generate();
}
