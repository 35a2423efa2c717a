#include "attnd/client/client.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/cache/cache_state.h"
#include "client/cpp/cache/saved.h"
#include "client/cpp/cache/spec.h"
#include "client/cpp/regions/host_copies.h"
#include "client/cpp/split/split_call.h"
#include "client/cpp/transport/address.h"
#include "client/cpp/transport/connection.h"

namespace attnd::client {
namespace {

ProblemSpec ProblemOf(const Request& request) {
  ProblemSpec spec{
      .q = request.q.spec, .k = request.k.spec, .v = request.v.spec, .options = request.options};
  ForEachOptionalInput(
      request, [&](Role, const TensorRef& tensor, auto member) { spec.*member = tensor.spec; });
  return spec;
}

absl::Status CheckForwardData(const Request& request) {
  ATTND_RETURN_IF_ERROR(CheckData("q", request.q));
  ATTND_RETURN_IF_ERROR(CheckData("k", request.k));
  if (request.options.value_dim == 0) ATTND_RETURN_IF_ERROR(CheckData("v", request.v));
  absl::Status status;
  ForEachOptionalInput(request, [&](Role role, const TensorRef& tensor, auto) {
    status.Update(CheckData(NameOf(role), tensor));
  });
  return status;
}

absl::Status CheckClientOptions(const std::string& address, const ClientOptions& options) {
  if (address.empty()) {
    return absl::InvalidArgumentError("address: got nothing, expected HOST:PORT or unix:PATH");
  }
  if (ExposesToken(address, options) && !options.allow_token_without_tls) {
    return absl::InvalidArgumentError(
        absl::StrCat("the token would travel to ", address,
                     " unencrypted: set tls, or allow_token_without_tls"));
  }
  if ((options.shared_memory || options.cuda_ipc) && !IsLocal(address)) {
    return absl::InvalidArgumentError(absl::StrCat(options.cuda_ipc ? "cuda_ipc" : "shared_memory",
                                                   ": got the address ", address,
                                                   ", expected a loopback address or unix:PATH"));
  }
  if (options.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "timeout: got ", absl::FormatDuration(options.timeout), ", expected more than 0"));
  }
  constexpr int kMostConnections = 64;
  ATTND_RETURN_IF_ERROR(CheckRange("connections", options.connections, 1, kMostConnections));
  return CheckRange("spare_bytes", options.spare_bytes, 0, kMaxTensorBytes);
}

bool Offers(const ServerInfo& server, const char* feature) {
  return std::ranges::count(server.features, feature) > 0;
}

}  // namespace

absl::StatusOr<Problem> Validate(const Request& request) {
  ATTND_ASSIGN_OR_RETURN(Problem problem, Problem::Create(ProblemOf(request)));
  ATTND_RETURN_IF_ERROR(CheckForwardData(request));
  return problem;
}

absl::StatusOr<BackwardProblem> ValidateBackward(const BackwardRequest& request) {
  BackwardSpec spec = {.forward = ProblemOf(request.forward),
                       .dout = request.dout.spec,
                       .out = request.out.spec,
                       .lse = request.lse.spec,
                       .deterministic = request.deterministic,
                       .bias_gradient = request.bias_gradient};
  if (request.dlse) spec.dlse = request.dlse->spec;
  ATTND_ASSIGN_OR_RETURN(BackwardProblem problem, BackwardProblem::Create(std::move(spec)));
  if (!request.bias_gradient && !request.into.dbias.empty()) {
    return absl::InvalidArgumentError(
        "into.dbias: got a place, expected none without bias_gradient");
  }
  if (request.forward.options.value_dim != 0 && !request.into.dv.empty())
    return absl::InvalidArgumentError("into.dv: got a place, expected none with value_dim");
  ATTND_RETURN_IF_ERROR(CheckForwardData(request.forward));
  ATTND_RETURN_IF_ERROR(CheckData("dout", request.dout));
  ATTND_RETURN_IF_ERROR(CheckData("out", request.out));
  ATTND_RETURN_IF_ERROR(CheckData("lse", request.lse));
  if (request.dlse) ATTND_RETURN_IF_ERROR(CheckData("dlse", *request.dlse));
  return problem;
}

struct Client::Parts {
  Parts(const std::string& address, const ClientOptions& options, Credentials credentials,
        const CudaDriver* driver)
      : owners(std::make_shared<Owners>(
            std::make_shared<Connection>(address, options, std::move(credentials), driver))),
        connection(owners->origin()) {}

  // Releases the GPU's memory now, since the caller may free it next. The client's caches may keep
  // the shared state alive for longer.
  ~Parts() {
    constexpr absl::Duration kLastReleaseTimeout = absl::Seconds(1);
    if (GpuRegions* const gpu = connection.gpu()) {
      gpu->Release(std::nullopt, {absl::Now() + kLastReleaseTimeout}).IgnoreError();
    }
  }

  // Sends a stateless request of either pass, by the transport that suits it.
  absl::StatusOr<Reply> Send(WireRequest request, const Problem& problem,
                             const CallOptions& options, const Deadline& deadline) {
    ATTND_RETURN_IF_ERROR(connection.Prepare(request, options, deadline));
    const bool streams =
        options.transport == Transport::kStream ||
        (options.transport == Transport::kAuto && !connection.options().shared_memory);
    std::vector<Part> parts;
    if (streams && !options.on_block && request.gpu() == nullptr) {
      parts = PlanParts(request, problem, connection.options().connections);
    }
    ATTND_ASSIGN_OR_RETURN(
        Reply reply, parts.empty() ? connection.Send(request, options, deadline)
                                   : SendSplit(request, problem, parts, Connections(parts.size()),
                                               connection.threads(), options, deadline));
    ATTND_RETURN_IF_ERROR(ReturnToGpu(request, reply));
    return reply;
  }

  // Returns `count` connections, with `connection` first. The others are made when a request first
  // needs them.
  std::vector<Connection*> Connections(size_t count) {
    const absl::MutexLock lock(&mutex);
    while (clones.size() + 1 < count) clones.push_back(connection.Clone());
    std::vector<Connection*> all = {&connection};
    for (size_t i = 1; i < count; ++i) all.push_back(clones[i - 1].get());
    return all;
  }

  // A cache that may be handed over keeps this alive, to find its next replica.
  const std::shared_ptr<Owners> owners;
  Connection& connection;
  absl::Mutex mutex;
  std::vector<std::unique_ptr<Connection>> clones ABSL_GUARDED_BY(mutex);
  const std::shared_ptr<LeaseKeeper> keeper = std::make_shared<LeaseKeeper>();
};

absl::StatusOr<Client> Client::Connect(const std::string& address, const ClientOptions& options) {
  ATTND_RETURN_IF_ERROR(CheckClientOptions(address, options));
  ATTND_ASSIGN_OR_RETURN(Credentials credentials, Credentials::Read(options));
  const absl::StatusOr<const CudaDriver*> driver = options.cuda_ipc ? CudaDriver::Get() : nullptr;
  auto parts =
      std::make_unique<Parts>(address, options, std::move(credentials), driver.value_or(nullptr));
  Connection& connection = parts->connection;
  const Deadline deadline = {absl::Now() + options.connect_timeout};
  const absl::StatusOr<ServerInfo> server = connection.GetServerInfo(deadline, /*first=*/true);
  if (absl::IsDeadlineExceeded(server.status()) || absl::IsUnimplemented(server.status())) {
    return connection.NoServer(server.status());
  }
  ATTND_RETURN_IF_ERROR(server.status());
  if (options.cuda_ipc && !Offers(*server, "cuda_ipc")) return NoCudaIpc();
  ATTND_RETURN_IF_ERROR(driver.status());
  if (RegionPlacer* const regions = connection.RegionsFor({}, Transport::kAuto)) {
    ATTND_RETURN_IF_ERROR(regions
                              ->Host([&] { return connection.link()->GetServerInfo(deadline); },
                                     connection.link()->credentials().token)
                              .status());
  }
  return Client(std::move(parts));
}

Client::Client(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;
Client::~Client() = default;

absl::Duration Client::timeout() const { return parts_->connection.options().timeout; }

absl::StatusOr<ServerInfo> Client::GetServerInfo(absl::Duration timeout) const {
  const Deadline deadline = Deadline::Of({}, std::min(timeout, this->timeout()));
  return parts_->connection.GetServerInfo(deadline, /*first=*/false);
}

absl::StatusOr<Result> Client::Attention(const Request& request, const CallOptions& options) const {
  ATTND_ASSIGN_OR_RETURN(const Problem problem, Validate(request));
  ATTND_ASSIGN_OR_RETURN(
      Reply reply, parts_->Send(ToWireRequest(request, problem, options.priority), problem, options,
                                Deadline::Of(options, timeout())));
  return ToResult(std::move(reply));
}

absl::StatusOr<Gradients> Client::AttentionBackward(const BackwardRequest& request,
                                                    const CallOptions& options) const {
  if (options.on_block) {
    return absl::InvalidArgumentError("on_block: got one, expected none for a backward request");
  }
  ATTND_ASSIGN_OR_RETURN(const BackwardProblem problem, ValidateBackward(request));
  const Deadline deadline = Deadline::Of(options, timeout());
  absl::StatusOr<Reply> reply = parts_->Send(ToWireRequest(request, problem, options.priority),
                                             problem.forward(), options, deadline);
  if (reply.ok()) return ToGradients(*std::move(reply), request.forward.options.value_dim == 0);

  // An older server refuses the fields that it doesn't know, or answers the forward request.
  if (absl::IsUnimplemented(reply.status()) || absl::IsInternal(reply.status())) {
    const absl::StatusOr<ServerInfo> server = parts_->connection.GetServerInfo(deadline, true);
    if (server.ok() && !Offers(*server, "backward")) {
      return absl::UnimplementedError(absl::StrCat("the server at ", parts_->connection.address(),
                                                   " has no backward pass: upgrade it"));
    }
  }
  return reply.status();
}

absl::Status Client::ReleaseGpuMemory(const void* pointer, const CallOptions& options) const {
  GpuRegions* const gpu = parts_->connection.gpu();
  if (gpu == nullptr) {
    return absl::FailedPreconditionError("ReleaseGpuMemory needs ClientOptions::cuda_ipc");
  }
  if (pointer == nullptr) return gpu->Release(std::nullopt, Deadline::Of(options, timeout()));
  ATTND_ASSIGN_OR_RETURN(
      const std::optional<GpuAllocation> allocation,
      gpu->driver().Locate({static_cast<const std::byte*>(pointer), 1}, "pointer"));
  if (!allocation) {
    return absl::InvalidArgumentError(
        "pointer: got host memory or memory that was freed, expected an allocation on a GPU");
  }
  return gpu->Release(allocation->id, Deadline::Of(options, timeout()));
}

absl::StatusOr<Tensor> Client::AllocateShared(TensorSpec spec) const {
  const RegionPlacer* const regions = parts_->connection.RegionsFor({}, Transport::kAuto);
  if (regions == nullptr) {
    return absl::FailedPreconditionError("AllocateShared needs ClientOptions::shared_memory");
  }
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(spec, "tensor"));
  ATTND_ASSIGN_OR_RETURN(Block block, regions->pool()->Allocate(bytes));
  return Tensor::Adopt(std::move(spec), std::move(block));
}

absl::StatusOr<Cache> Client::CreateCache(const CacheOptions& cache,
                                          const CallOptions& options) const {
  ATTND_RETURN_IF_ERROR(CheckOptions(cache));
  return CacheState::Create(cache, parts_->owners, parts_->keeper,
                            Deadline::Of(options, timeout()));
}

absl::StatusOr<Cache> Client::OpenCache(const std::string& name, const OpenOptions& open,
                                        const CallOptions& options) const {
  return CacheState::Open(name, open, parts_->owners, parts_->keeper,
                          Deadline::Of(options, timeout()));
}

absl::StatusOr<std::vector<SavedContext>> Client::ListSaved(const CallOptions& options) const {
  return client::ListSaved(parts_->connection, Deadline::Of(options, timeout()));
}

absl::StatusOr<bool> Client::DeleteSaved(const std::string& name,
                                         const CallOptions& options) const {
  return client::DeleteSaved(parts_->connection, name, Deadline::Of(options, timeout()));
}

absl::StatusOr<CacheList> Client::ListCaches(const CallOptions& options) const {
  return client::ListCaches(parts_->connection, Deadline::Of(options, timeout()));
}

absl::Status Client::EvictCache(const std::string& handle, const EvictOptions& evict,
                                const CallOptions& options) const {
  return client::EvictCache(parts_->connection, handle, evict.delete_stored,
                            Deadline::Of(options, timeout()));
}

}  // namespace attnd::client
