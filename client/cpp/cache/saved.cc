#include "client/cpp/cache/saved.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/cache/spec.h"
#include "client/cpp/wire/error_details.h"

namespace attnd::client {
namespace {

absl::Time FromUnixSeconds(double seconds) { return absl::UnixEpoch() + absl::Seconds(seconds); }

// `part` is &ReadCacheResponse::k or v.
template <typename Part>
absl::StatusOr<Tensor> JoinPart(const char* name, Part part, TensorSpec spec,
                                const std::vector<v1::ReadCacheResponse>& replies) {
  int64_t tokens = 0;
  for (const v1::ReadCacheResponse& reply : replies) {
    spec.shape[1] = reply.k().shape(1);
    ATTND_RETURN_IF_ERROR(CheckSpec(name, (reply.*part)(), spec));
    if (ByteSize(spec, name).value_or(-1) != std::ssize((reply.*part)().data())) {
      return BadReply(absl::StrCat(name, ": its data has another size than its shape"));
    }
    tokens += spec.shape[1];
  }
  spec.shape[1] = tokens;
  ATTND_ASSIGN_OR_RETURN(Tensor whole, Tensor::Allocate(std::move(spec), name));
  std::byte* next = whole.mutable_data().data();
  for (const v1::ReadCacheResponse& reply : replies) {
    const std::string& data = (reply.*part)().data();
    std::memcpy(next, data.data(), data.size());
    next += data.size();
  }
  return whole;
}

absl::StatusOr<Tensor> FirstColumns(const Tensor& tensor, int64_t columns) {
  TensorSpec spec = tensor.spec();
  const int64_t whole = std::exchange(spec.shape.back(), columns) * SizeOf(spec.dtype);
  const int64_t kept = columns * SizeOf(spec.dtype);
  if (kept <= 0 || kept > whole) return BadReply("value_dim: it is no part of head_dim");
  ATTND_ASSIGN_OR_RETURN(Tensor part, Tensor::Allocate(std::move(spec), "v"));
  for (int64_t row = 0; row < std::ssize(tensor.data()) / whole; ++row) {
    std::memcpy(&part.mutable_data()[row * kept], &tensor.data()[row * whole], kept);
  }
  return part;
}

// Live caches differ between replicas. So these calls go to the first replica that answers, even
// while it drains.
std::unique_ptr<Connection> ToOneReplica(Connection& origin) {
  return std::make_unique<Connection>(origin.address(), origin, origin.link()->credentials());
}

CacheListing ToCacheListing(const v1::CacheListing& entry) {
  return {.handle = entry.handle(),
          .tenant = entry.tenant(),
          .saved = entry.saved(),
          .name = entry.name(),
          .tokens = entry.tokens(),
          .device_bytes = entry.device_bytes(),
          .host_bytes = entry.host_bytes(),
          .stored_bytes = entry.stored_bytes(),
          .device = entry.device_name(),
          .idle_seconds = entry.idle_seconds(),
          .damaged = entry.damaged()};
}

}  // namespace

absl::StatusOr<v1::SaveCacheRequest> ToSaveRequest(const std::string& name,
                                                   const SaveOptions& options) {
  if (options.ttl <= absl::ZeroDuration()) {  // On the wire, 0 would mean for ever.
    return absl::InvalidArgumentError(
        absl::StrCat("ttl: got ", absl::FormatDuration(options.ttl), ", expected more than 0"));
  }
  v1::SaveCacheRequest request;
  request.set_name(name);
  if (options.ttl != absl::InfiniteDuration()) {
    request.set_ttl_seconds(absl::ToDoubleSeconds(options.ttl));
  }
  request.mutable_metadata()->insert(options.metadata.begin(), options.metadata.end());
  request.set_attachment(options.attachment);
  return request;
}

absl::StatusOr<SavedContext> ToSavedContext(const v1::SavedContext& saved) {
  ATTND_ASSIGN_OR_RETURN(CacheOptions spec, ToCacheOptions(saved.spec()));
  return SavedContext{.name = saved.name(),
                      .version = saved.version(),
                      .spec = std::move(spec),
                      .lengths = {saved.lengths().begin(), saved.lengths().end()},
                      .bytes = saved.bytes(),
                      .metadata = {saved.metadata().begin(), saved.metadata().end()},
                      .saved_at = FromUnixSeconds(saved.saved_at()),
                      .expires_at = saved.expires_at() > 0 ? FromUnixSeconds(saved.expires_at())
                                                           : absl::InfiniteFuture(),
                      .durable = saved.durable()};
}

absl::StatusOr<LayerKeys> JoinKeys(const CacheOptions& cache, int layer,
                                   const std::vector<v1::ReadCacheResponse>& replies) {
  const LayerShape shape = cache.ShapeOf(layer);
  const auto spec = [&](int dim) { return TensorSpec{cache.dtype, {1, 0, shape.kv_heads, dim}}; };
  LayerKeys keys;
  ATTND_ASSIGN_OR_RETURN(keys.k,
                         JoinPart("k", &v1::ReadCacheResponse::k, spec(shape.head_dim), replies));
  ATTND_ASSIGN_OR_RETURN(keys.v, cache.value_in_key ? FirstColumns(keys.k, shape.value_dim)
                                                    : JoinPart("v", &v1::ReadCacheResponse::v,
                                                               spec(shape.value_dim), replies));
  for (const v1::ReadCacheResponse& reply : replies) {
    if (keys.ranges.empty() || keys.ranges.back().end != reply.first_token()) {
      keys.ranges.push_back({.first = reply.first_token()});
    }
    keys.ranges.back().end = reply.first_token() + reply.k().shape(1);
  }
  return keys;
}

absl::Status NamingOldServers(const absl::Status& status) {
  if (!absl::IsUnimplemented(status) || !DetailsOf(status).request_id.empty()) return status;
  return Reworded(status, "the server has no saved contexts: it needs a later attnd");
}

absl::StatusOr<std::vector<SavedContext>> ListSaved(Connection& origin, const Deadline& deadline) {
  std::map<std::string, SavedContext> by_name;
  v1::ListSavedRequest request;
  do {
    v1::ListSavedResponse page;
    ATTND_RETURN_IF_ERROR(NamingOldServers(
        origin.Call(&v1::AttentionService::Stub::ListSaved, request, page, deadline)));
    for (const v1::SavedContext& saved : page.saved()) {
      ATTND_ASSIGN_OR_RETURN(by_name[saved.name()], ToSavedContext(saved));
    }
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  std::vector<SavedContext> all;
  all.reserve(by_name.size());
  for (auto& [name, saved] : by_name) all.push_back(std::move(saved));
  return all;
}

absl::StatusOr<bool> DeleteSaved(Connection& origin, const std::string& name,
                                 const Deadline& deadline) {
  v1::DeleteSavedRequest request;
  request.set_name(name);
  v1::DeleteSavedResponse response;
  ATTND_RETURN_IF_ERROR(NamingOldServers(
      origin.Call(&v1::AttentionService::Stub::DeleteSaved, request, response, deadline)));
  return response.existed();
}

absl::StatusOr<CacheList> ListCaches(Connection& origin, const Deadline& deadline) {
  const std::unique_ptr<Connection> replica = ToOneReplica(origin);
  CacheList list;
  v1::ListCachesRequest request;
  do {
    v1::ListCachesResponse page;
    const auto attempt = [&](const Link& link, grpc::ClientContext& context) {
      const absl::Status status = FromGrpc(link.stub().ListCaches(&context, request, &page));
      list.replica = context.peer();
      return Outcome{status};
    };
    ATTND_RETURN_IF_ERROR(NamingOldServers(replica->Call(attempt, deadline)));
    std::ranges::transform(page.caches(), std::back_inserter(list.caches), ToCacheListing);
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return list;
}

absl::Status EvictCache(Connection& origin, const std::string& handle, bool delete_stored,
                        const Deadline& deadline) {
  v1::EvictCacheRequest request;
  request.set_handle(handle);
  request.set_delete_stored(delete_stored);
  v1::EvictCacheResponse response;
  return NamingOldServers(ToOneReplica(origin)->Call(&v1::AttentionService::Stub::EvictCache,
                                                     request, response, deadline));
}

}  // namespace attnd::client
