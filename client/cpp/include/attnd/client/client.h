// The C++ client of attnd.
//
//   absl::StatusOr<Client> client = Client::Connect("127.0.0.1:50051");
//   absl::StatusOr<Result> result =
//       client->Attention({.q = q, .k = k, .v = v, .options = {.causal = true}});
//
// A failure carries the server's status code and message, and DetailsOf() gives its reason. A reply
// that is incomplete or contradicts the request gives INTERNAL.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/client/errors.h"
#include "attnd/client/reports.h"
#include "attnd/client/tensor.h"
#include "attnd/client/trace.h"
#include "attnd/kernels/backward_problem.h"
#include "attnd/kernels/problem.h"

// What a cudaStream_t points to.
struct CUstream_st;  // NOLINT(readability-identifier-naming)

namespace attnd::client {

// The caller's own memory for the outputs. Each place is either empty, or has exactly its tensor's
// size and overlaps no other tensor. The result's tensor then points there, and owns nothing.
struct OutputPlaces {
  std::span<std::byte> out, lse;
};
struct GradientPlaces {
  std::span<std::byte> dq, dk, dv, dbias;
};

// A stateless request. Its tensors have the shapes that ProblemSpec gives, and their data is
// borrowed until the call returns. With ClientOptions::cuda_ipc, any tensor and any place may lie
// on a GPU.
struct Request {
  TensorRef q;
  TensorRef k;
  TensorRef v;  // It stays empty with options.value_dim.
  std::optional<TensorRef> bias;
  std::optional<TensorRef> mask;
  AttentionOptions options;
  OutputPlaces into;
  // The sparse patterns mean what their namesakes in proto/attnd/v1/attention.proto do.
  std::optional<TensorRef> key_ranges;   // int32 [batch, q_len, 2]
  std::optional<TensorRef> block_mask;   // bool; options.block_size gives the size of its blocks.
  std::optional<TensorRef> key_indices;  // int32 [batch, q_len, kv_heads or 1, n]
};

// Asks for the gradients of q, k, v and the sinks. ALiBi's slopes are constants.
struct BackwardRequest {
  Request forward;  // Its `into` is ignored.
  TensorRef dout;   // The gradient of a loss with respect to out, in out's dtype and shape.
  TensorRef out;    // `out` and `lse` are the forward request's results.
  TensorRef lse;
  // False lets a GPU sum dq in any order, which is faster and changes its last bits.
  bool deterministic = true;
  GradientPlaces into;
  // The gradient of the loss with respect to lse, in lse's dtype and shape. It is 0 if absent.
  std::optional<TensorRef> dlse;
  bool bias_gradient = false;  // Asks for the gradient of the bias too.
};

// These make the check that every call starts with. The problem must be valid, and each tensor's
// data must have the size that its shape implies.
absl::StatusOr<Problem> Validate(const Request& request);
absl::StatusOr<BackwardProblem> ValidateBackward(const BackwardRequest& request);

// The way by which a call's tensors reach the server. The result's bits are the same on each.
enum class Transport : uint8_t {
  // Uses CUDA IPC if a tensor is on a GPU, or else shared memory if the client has it. Otherwise a
  // small request is unary, and a large one is streamed.
  kAuto,
  kUnary,
  kStream,
  kSharedMemory,  // Needs ClientOptions::shared_memory.
  kCudaIpc,       // Needs ClientOptions::cuda_ipc, and a tensor on a GPU.
};

// How soon the server runs a request that it has admitted. No priority starves.
enum class Priority : uint8_t { kLow, kNormal, kHigh };

// What a forward request or a step returns.
struct Result {
  Tensor out;
  Tensor lse;
  Stats stats;
  Transport transport = Transport::kUnary;  // The transport that was used.
  int retries = 0;                          // How often the request was sent again.
  // How many calls the request was split into. Their retries, bytes and costs add up, and each time
  // is the longest of theirs.
  int parts = 1;
};

// What a backward request returns.
struct Gradients {
  Tensor dq;  // dq, dk and dv have the dtypes and shapes of q, k and v.
  Tensor dk;
  Tensor dv;  // It is empty with options.value_dim. The first columns of dk then include it.
  // dsinks is float32 [heads], or [0] without sinks. It is the sum over the batch of dsinks_shares,
  // which is [batch, heads]. Both are always in host memory.
  Tensor dsinks;
  Tensor dsinks_shares;
  Stats stats;  // These four fields are as in Result.
  Transport transport = Transport::kUnary;
  int retries = 0;
  int parts = 1;
  // With BackwardRequest::bias_gradient. It has the dtype and shape of the bias.
  std::optional<Tensor> dbias;
};

// The output of consecutive query tokens, with all of their heads. Tokens are counted through the
// whole batch.
struct OutputBlock {
  int64_t first_token = 0;
  int64_t tokens = 0;
  std::span<const std::byte> out;
  std::span<const std::byte> lse;
};

// Says how one call is made. Nothing here changes what it computes.
struct CallOptions {
  // The time limit for the whole call, retries included. If it is left infinite, the limit is
  // ClientOptions::timeout.
  absl::Duration timeout = absl::InfiniteDuration();
  // Ends the call with CANCELLED, from any thread.
  std::stop_token stop;
  Transport transport = Transport::kAuto;
  // The bytes of data in one message of a stream, from 1 to 3 MiB.
  int64_t chunk_bytes = int64_t{1} << 20;
  // Runs on the calling thread for each block of output as it arrives. The blocks come in order,
  // and hold each token once. A unary reply is one block. The blocks are valid only if the call
  // then succeeds.
  //
  // A call is not retried once it has reported a block, and it is never split. A backward request
  // can't have this callback.
  std::function<void(const OutputBlock&)> on_block;
  Priority priority = Priority::kNormal;
  // With shared memory, leaves the outputs where the server wrote them, and so saves their copy.
  // They count against the server's max_region_bytes for as long as they live.
  bool keep_in_region = false;
  // A call with a tensor on a GPU first waits for this stream: the one that writes its inputs, or
  // still uses the memory of its outputs. Null is CUDA's legacy default stream.
  CUstream_st* cuda_stream = nullptr;
  // The span that the server's span for this call joins. By default, SetTraceSource() finds it.
  TraceContext trace;
};

// Says how a client uses TLS. The files are PEM.
struct TlsOptions {
  // The CAs that may have signed the server's certificate. By default, the system's.
  std::string ca_file;
  // The client's certificate chain and its key, for mutual TLS.
  std::string cert_file;
  std::string key_file;
  // The name that the server's certificate must hold. By default, the address's host.
  std::string server_name;
};

// Returns 8 if this process may use 16 CPUs or more, and otherwise 4.
int DefaultConnections();

// Says how a client connects. The client reads its files again when the server refuses the token or
// can't be reached, so it outlives their rotation.
struct ClientOptions {
  absl::Duration connect_timeout = absl::Seconds(10);
  // The most times that one call is sent again. A call is retried when its server is unavailable,
  // or is full and names a delay. 0 turns retries off.
  int max_retries = 8;
  // The retries that all calls together may make in a row. Ten successes earn one back.
  int retry_budget = 100;

  // Without TLS, nothing is encrypted.
  std::optional<TlsOptions> tls;
  // Give a bearer token, or else a file whose first token is used.
  std::string token;
  std::string token_file;
  // Lets a token leave this machine without TLS. Use it only on a network that something else
  // encrypts, such as a service mesh.
  bool allow_token_without_tls = false;

  // A large stateless request is split over up to this many connections, from 1 to 64. Each has a
  // thread. The parts may run on different devices and replicas.
  int connections = DefaultConnections();
  // Passes tensors through memory that is shared with the server. The server must be on this host,
  // and have --region-socket. If there are several replicas, the client stays with one for as long
  // as it answers.
  bool shared_memory = false;
  // Lets requests and steps name memory from cudaMalloc(), which the server uses in place. The
  // server must be on this host, use that GPU and have --cuda-ipc. As with shared memory, the
  // client stays with one replica.
  bool cuda_ipc = false;
  // The client keeps up to this much memory of freed results and sent chunks, for later calls.
  int64_t spare_bytes = int64_t{256} << 20;
  // The time limit for each call of the client and of its caches, unless the call gives its own.
  // It must be positive. A call on the caches of several clients gets the shortest of their limits.
  absl::Duration timeout = absl::InfiniteDuration();
};

// Whether a token would leave this machine unencrypted, which Connect() refuses by default.
bool ExposesToken(const std::string& address, const ClientOptions& options);

class Cache;  // These three are in cache.h.
struct CacheOptions;
struct SavedContext;

struct OpenOptions {
  absl::Duration lease = absl::Seconds(60);  // As in CacheOptions.
};

struct EvictOptions {
  bool delete_stored = false;  // Deletes a saved context from the store too.
};

// A client of one attnd service. It has connections of its own to each replica, which its calls
// share, and it opens them again when they are lost. Calls go in turn to the replicas that are
// serving. Thread-safe.
class Client {
 public:
  // `address` is HOST:PORT, where each address of HOST is a replica; unix:PATH; or any other target
  // that gRPC resolves, such as ipv4:IP:PORT,IP:PORT. Fails with UNAVAILABLE unless a server
  // answers there, and with UNAUTHENTICATED if it refuses the token. With shared_memory or
  // cuda_ipc, fails with FAILED_PRECONDITION unless the server offers it.
  static absl::StatusOr<Client> Connect(const std::string& address,
                                        const ClientOptions& options = {});

  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;
  ~Client();

  // Returns ClientOptions::timeout.
  absl::Duration timeout() const;

  // Returns the version, features, devices and limits of the next replica. It waits no longer than
  // the client's own timeout.
  absl::StatusOr<ServerInfo> GetServerInfo(absl::Duration timeout = absl::Seconds(10)) const;

  // Computes attention on the server, and waits for the result.
  absl::StatusOr<Result> Attention(const Request& request, const CallOptions& options = {}) const;

  // Computes the gradients of a forward request. Fails with UNIMPLEMENTED if the server has no
  // backward pass.
  absl::StatusOr<Gradients> AttentionBackward(const BackwardRequest& request,
                                              const CallOptions& options = {}) const;

  // Waits until the server has let go of the allocation on a GPU that holds `pointer`, or of all if
  // that is null. Call it before cudaFree(), and before you use the outputs' memory of a call that
  // was given up. Of `options`, only `timeout` and `stop` count.
  absl::Status ReleaseGpuMemory(const void* pointer = nullptr,
                                const CallOptions& options = {}) const;

  // Returns an uninitialized tensor in shared memory. Calls of this client and of its caches use it
  // in place, whole or in part. It may outlive the client. Needs ClientOptions::shared_memory.
  absl::StatusOr<Tensor> AllocateShared(TensorSpec spec) const;

  // The remaining calls use only `timeout`, `stop` and `trace` of their `options`.
  //
  // Makes an empty cache on the next replica that takes one.
  absl::StatusOr<Cache> CreateCache(const CacheOptions& cache,
                                    const CallOptions& options = {}) const;

  // Makes a private fork of a context that this tenant has saved with Cache::Save(). Whatever
  // happens to the saved context later, the fork stays as it is.
  absl::StatusOr<Cache> OpenCache(const std::string& name, const OpenOptions& open = {},
                                  const CallOptions& options = {}) const;
  // Returns this tenant's saved contexts, sorted by name.
  absl::StatusOr<std::vector<SavedContext>> ListSaved(const CallOptions& options = {}) const;
  // Deletes a saved context. Returns false if nothing had that name, which may also follow from a
  // retry of this call.
  absl::StatusOr<bool> DeleteSaved(const std::string& name, const CallOptions& options = {}) const;

  // Lists the saved contexts, and the live caches of the first replica that answers. Only an
  // administrator gets those of other tenants.
  absl::StatusOr<CacheList> ListCaches(const CallOptions& options = {}) const;
  // Frees one entry of ListCaches() on that replica. It needs an administrator. A live cache ends.
  // A saved context leaves the replica's memory, which ends it unless it is in a store.
  absl::Status EvictCache(const std::string& handle, const EvictOptions& evict = {},
                          const CallOptions& options = {}) const;

 private:
  struct Parts;

  explicit Client(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace attnd::client
