#include "server/session/cache_calls.h"

#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/refusal.h"
#include "server/wire/caches.h"
#include "server/wire/replies.h"

namespace attnd {

absl::StatusOr<std::string> KeyOf(const google::protobuf::Message& request,
                                  const std::string& request_key) {
  constexpr int64_t kLeastBytes = 16;
  constexpr int64_t kMostBytes = 64;
  if (request_key.empty()) return "";
  ATTND_RETURN_IF_ERROR(
      CheckRange("bytes of request_key", std::ssize(request_key), kLeastBytes, kMostBytes));
  const size_t hash =
      std::hash<std::string>()(absl::StrCat(request.GetTypeName(), request.SerializeAsString()));
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16), request_key);
}

absl::Status CacheCalls::Answer(const v1::CreateCacheRequest& request,
                                v1::CreateCacheResponse& response) {
  ATTND_ASSIGN_OR_RETURN(CacheSpec spec, ParseCacheSpec(request.spec()));
  ATTND_ASSIGN_OR_RETURN(const auto lease, ParseLease(request.lease_seconds()));
  ATTND_ASSIGN_OR_RETURN(const std::string key, KeyOf(request, request.request_key()));
  return Describe(
      setup_.caches.Create(setup_.caller, std::move(spec), lease.value_or(kDefaultLease),
                           request.reserve_tokens(), key),
      *response.mutable_cache());
}

absl::Status CacheCalls::Answer(const v1::ForkCacheRequest& request,
                                v1::ForkCacheResponse& response) {
  ATTND_ASSIGN_OR_RETURN(const auto lease, ParseLease(request.lease_seconds()));
  ATTND_ASSIGN_OR_RETURN(const std::string key, KeyOf(request, request.request_key()));
  return Describe(setup_.caches.Fork(setup_.caller, request.cache_id(), lease, key),
                  *response.mutable_cache());
}

absl::Status CacheCalls::Answer(const v1::TruncateCacheRequest& request,
                                v1::TruncateCacheResponse& response) {
  ATTND_ASSIGN_OR_RETURN(const auto cache, setup_.caches.Find(setup_.caller, request.cache_id()));
  ATTND_RETURN_IF_ERROR(cache->Truncate(request.length(), request.sequence()));
  return Describe(CacheStore::Named{request.cache_id(), cache}, *response.mutable_cache());
}

absl::Status CacheCalls::Answer(const v1::InspectCacheRequest& request,
                                v1::InspectCacheResponse& response) {
  ATTND_ASSIGN_OR_RETURN(const auto cache, setup_.caches.Find(setup_.caller, request.cache_id()));
  return Describe(CacheStore::Named{request.cache_id(), cache}, *response.mutable_cache());
}

absl::Status CacheCalls::Answer(const v1::ReadCacheRequest& request,
                                v1::ReadCacheResponse& response) {
  ATTND_ASSIGN_OR_RETURN(const auto cache, setup_.caches.Find(setup_.caller, request.cache_id()));
  const CacheSpec& spec = cache->spec();
  ATTND_RETURN_IF_ERROR(CheckRange("layer", request.layer(), 0, std::ssize(spec.layers) - 1));
  const KeptKeys keys = cache->keys(request.layer());
  const int32_t length = keys.layer().length();
  ATTND_RETURN_IF_ERROR(CheckRange("first_token", request.first_token(), 0, length));
  const Range freed = keys.layer().freed();
  const auto asked = static_cast<int32_t>(request.first_token());
  const int64_t first = freed.contains(asked) ? freed.end : asked;
  const bool before_gap = !freed.empty() && first < freed.begin;
  const PageFormat format = spec.format(request.layer());
  const int64_t tokens =
      std::min((before_gap ? freed.begin : length) - first,
               std::max<int64_t>(1, usual_reply_bytes() / (format.sent_row_bytes(Role::kK) +
                                                           format.sent_row_bytes(Role::kV))));
  for (const Role role : {Role::kK, Role::kV}) {
    if (format.dim(role) == 0) continue;
    v1::Tensor& tensor = role == Role::kK ? *response.mutable_k() : *response.mutable_v();
    ToProto(TensorSpec{spec.dtype, {1, tokens, format.kv_heads, format.dim(role)}}, tensor);
    const int64_t row = format.sent_row_bytes(role);
    const DataFields::Room room = setup_.fields.MakeRoom(*tensor.mutable_data(), tokens * row);
    ATTND_RETURN_IF_ERROR(keys.ReadValues(role, before_gap ? first : first - freed.size(),
                                          std::as_writable_bytes(room.bytes), room.pinned));
  }
  response.set_first_token(first);
  response.set_length(length);
  return absl::OkStatus();
}

absl::Status CacheCalls::Answer(const v1::RenewCachesRequest& request,
                                v1::RenewCachesResponse& response) {
  ATTND_RETURN_IF_ERROR(
      WithReason(reason::kMessageTooLarge,
                 CheckRange("cache_ids", request.cache_ids_size(), 0, kMostRenewals)));
  for (const std::string& id : request.cache_ids()) {
    const absl::Status found = setup_.caches.Find(setup_.caller, id, request.can_resume()).status();
    if (found.ok()) continue;
    response.add_lost_cache_ids(id);
    response.add_lost_reasons(ReasonOf(found));
  }
  response.set_draining(setup_.caches.draining());
  return absl::OkStatus();
}

absl::Status CacheCalls::Answer(const v1::ReleaseCacheRequest& request,
                                v1::ReleaseCacheResponse& /*response*/) {
  return setup_.caches.Release(setup_.caller, request.cache_id());
}

absl::Status CacheCalls::Describe(const absl::StatusOr<CacheStore::Named>& cache,
                                  v1::CacheInfo& to) const {
  ATTND_RETURN_IF_ERROR(cache.status());
  ToProto(*cache->cache, to);
  to.set_cache_id(cache->id);
  to.set_owner_address(setup_.owner_address);
  to.set_hands_over(setup_.hands_over);
  to.set_boot_id(setup_.caches.boot_id());
  to.set_draining(setup_.caches.draining());
  return absl::OkStatus();
}

}  // namespace attnd
