// Calls on caches, with any numbers in them, and steps whose bytes are damaged on the wire. The
// test against a model checks the results; this checks that nothing crashes, leaks or half happens.
#include <algorithm>
#include <string>
#include <vector>

#include "server/grpc/wire_fields.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/requests.h"
#include "tests/server/support/cache_fixture.h"

namespace attnd::test {
namespace {

constexpr int kMostCalls = 24;
constexpr int64_t kMostSentBytes = 32 << 10;

void CheckCacheStatus(const absl::Status& status) {
  FUZZ_CHECK(!absl::IsInternal(status) && !absl::IsUnknown(status) && !absl::IsUnavailable(status));
}

class CacheCalls {
 public:
  explicit CacheCalls(Choices& choices) : choices_(choices) {}

  void Run() {
    for (int call = 0; call < kMostCalls && !choices_.rest().empty(); ++call) {
      const int choice = choices_.Below(256), what = choice % 8;
      if (what == 7 || ids_.empty()) {
        Keep(rig_.caches->Create(rig_.caller, DrawSpec(), absl::Hours(1), Number(2) * 64));
        continue;
      }
      const std::string id = ids_[choices_.Below(static_cast<int>(ids_.size()))];
      if (what == 6) Keep(rig_.caches->Fork(rig_.caller, id, std::nullopt));
      if (what == 5) CheckCacheStatus(rig_.Find(id)->Truncate(Number(256)));
      // One step in four is on a batch of 1 to 8 caches.
      if (what < 5) Step(id, /*rows=*/std::max(0, choice / 8 - 23));
    }
    for (const std::string& id : ids_) FUZZ_CHECK(rig_.caches->Release(rig_.caller, id).ok());
    FUZZ_CHECK(rig_.page_bytes() == 0 && rig_.used_bytes() == 0);
    FUZZ_CHECK(rig_.device().mailbox().usage().used_bytes == 0);
  }

 private:
  int64_t Number(int count) {
    return MostlyInteger(choices_.Below(count), choices_) % (INT64_MAX / 64);
  }

  CacheSpec DrawSpec() {
    CacheSpec spec = {
        std::vector<LayerSpec>(1 + choices_.Below(2)), 1 + Number(2), 1 + Number(4), 1 + Number(4),
        static_cast<DType>(choices_.Below(4)),         Number(80)};
    for (LayerSpec& layer : spec.layers) layer = {Number(100) - 1, Number(80)};
    spec.fp8 = choices_.OneIn(4);
    spec.value_in_key = choices_.OneIn(4);
    return spec;
  }

  void Keep(const absl::StatusOr<CacheStore::Named>& cache) {
    CheckCacheStatus(cache.status());
    if (cache.ok()) ids_.push_back(cache->id);
  }

  v1::AttendRequest DrawStep(const std::string& id) {
    const CacheSpec& spec = rig_.Find(id)->spec();
    v1::AttendRequest step;
    const auto fill = [&](int64_t tokens, int64_t dim, v1::Tensor& to) {
      const TensorSpec tensor = {spec.dtype, {1, tokens, spec.kv_heads, dim}};
      ToProto(tensor, to);
      to.mutable_data()->resize(std::min(ByteSize(tensor, "").value_or(0), kMostSentBytes));
    };
    const int64_t tokens = Number(choices_.OneIn(2) ? 256 : 3);
    fill(Number(3), spec.head_dim, *step.mutable_q());
    fill(tokens, spec.head_dim, *step.mutable_k());
    fill(tokens, spec.value_dim, *step.mutable_v());
    const int layer = choices_.Below(static_cast<int>(spec.layers.size()));
    v1::CacheAccess& cache = *step.mutable_cache();
    cache.set_layer(layer);
    cache.set_position(rig_.Lengths(id)[layer] - (choices_.OneIn(8) ? tokens : 0));
    cache.set_append_id(choices_.Below(16));
    v1::AttentionOptions& options = *step.mutable_options();
    options.set_causal(choices_.OneIn(2));
    if (choices_.OneIn(4)) options.mutable_window()->set_left(Number(256) - 1);
    if (choices_.OneIn(4)) options.set_sink_tokens(Number(256));
    if (choices_.OneIn(4)) options.add_q_offset(Number(256));
    if (choices_.OneIn(4)) options.add_k_offset(Number(256));
    return step;
  }

  // Some indices are out of range, which must leave their row's cache as it was.
  void AddPatterns(int64_t length, v1::AttendRequest& step) {
    const int64_t rows = step.q().shape(0), queries = step.q().shape(1);
    if (queries < 0 || queries > 3) return;
    const auto fill = [&](const std::vector<int64_t>& shape, v1::Tensor& to) {
      const TensorSpec spec = {DType::kInt32, shape};
      std::vector<int32_t> positions(ByteSize(spec, "").value() / sizeof(int32_t));
      for (int32_t& position : positions)
        position = static_cast<int32_t>(Number(256) % (length + 2) - 1);
      FillTensor(spec, positions, to);
    };
    if (choices_.OneIn(2)) fill({rows, queries, 2}, *step.mutable_key_ranges());
    if (choices_.OneIn(2))
      fill({rows, queries, 1, 1 + choices_.Below(3)}, *step.mutable_key_indices());
    if (!choices_.OneIn(2)) return;
    const int64_t size = 1 + choices_.Below(64),
                  columns = CeilDiv(step.has_mask() ? 200 : length, size);
    step.mutable_options()->set_block_size(size);
    FillTensor({DType::kBool, {columns}}, Bytes(columns, std::byte{1}), *step.mutable_block_mask());
  }

  // Returns `rows` caches, starting with `first`. One may come twice.
  std::vector<std::string> CachesFrom(const std::string& first, size_t rows) const {
    std::vector<std::string> ids;
    for (size_t i = std::ranges::find(ids_, first) - ids_.begin(); ids.size() < rows; ++i) {
      ids.push_back(ids_[i % ids_.size()]);
    }
    return ids;
  }

  // Turns a step into one on each of these caches. It leaves their ids empty.
  void MakeBatch(const std::vector<std::string>& ids, v1::AttendRequest& step) {
    const v1::CacheAccess access = step.cache();
    step.clear_cache();
    v1::CacheBatch& batch = *step.mutable_caches();
    batch.set_layer(access.layer());
    for (const std::string& id : ids) {
      const std::vector<int64_t> lengths = rig_.Lengths(id);
      batch.add_positions(batch.cache_ids().empty() ? access.position()
                                                    : lengths[access.layer() % lengths.size()]);
      batch.add_cache_ids("");
      batch.add_append_ids(access.append_id());
    }
    for (const auto& [role, tensor] : InputsIn(step)) {
      tensor->set_shape(0, std::ssize(ids));
      tensor->mutable_data()->resize(tensor->data().size() * ids.size());
    }
    if (access.append_id() % 2 == 1) return;
    const TensorSpec mask = {DType::kBool, {std::ssize(ids), 1, 1, 200}};
    FillTensor(mask, Bytes(ids.size() * 200, std::byte{1}), *step.mutable_mask());
  }

  // With no `rows`, it is a step on that cache alone.
  void Step(const std::string& id, int rows) {
    v1::AttendRequest drawn = DrawStep(id);
    if (rows > 0) MakeBatch(CachesFrom(id, std::min<size_t>(rows, ids_.size() + rows / 8)), drawn);
    if (rig_.Find(id)->spec().value_in_key) drawn.clear_v();
    if (const int64_t tokens = drawn.k().shape(1);
        0 <= tokens && tokens < 256 && choices_.OneIn(4)) {
      const int layer = drawn.has_caches() ? drawn.caches().layer() : drawn.cache().layer();
      AddPatterns(rig_.Lengths(id)[layer] + tokens, drawn);
    }
    std::string bytes = drawn.SerializeAsString();
    const auto place = [&] {
      return (choices_.Below(256) * 256 + choices_.Below(256)) % bytes.size();
    };
    while (choices_.OneIn(4)) bytes[place()] = static_cast<char>(choices_.Below(256));
    const size_t cut = place();
    const grpc::Slice slices[] = {grpc::Slice(bytes.substr(0, cut)),
                                  grpc::Slice(bytes.substr(cut))};
    grpc::ByteBuffer message(slices, 2);

    WireFields fields(*replies_);
    v1::AttendRequest request;
    if (!fields.Parse(message, request).ok()) return;
    const std::vector<std::string> ids =
        CachesFrom(id, request.has_caches() ? request.caches().cache_ids_size() : 1);
    if (request.has_caches()) {
      request.mutable_caches()->mutable_cache_ids()->Assign(ids.begin(), ids.end());
    } else {
      request.mutable_cache()->set_cache_id(id);
    }
    Send(request, ids, fields);
  }

  void Send(const v1::AttendRequest& request, const std::vector<std::string>& ids,
            WireFields& fields) {
    std::vector<std::vector<int64_t>> before(ids.size());
    std::ranges::transform(ids, before.begin(), [&](const auto& id) { return rig_.Lengths(id); });
    v1::AttendResponse response;
    const auto session = OneReplySession::For(request,
                                              {.scheduler = *rig_.scheduler,
                                               .caches = *rig_.caches,
                                               .clock = rig_.clock,
                                               .fields = fields},
                                              response);
    session->Receive(request);
    rig_.ComputeAll();
    const std::optional<absl::Status> status = session->Poll();
    FUZZ_CHECK(status.has_value());
    CheckCacheStatus(*status);
    for (const auto& part : session->parts()) CheckCacheStatus(part.status());
    const bool batch = request.has_caches();
    for (int row = 0; row < std::ssize(ids); ++row) {
      const int64_t length = !status->ok() ? -1
                             : batch       ? response.caches().lengths(row)
                                           : response.cache().length();
      if (length >= 0)
        before[row][batch ? request.caches().layer() : request.cache().layer()] = length;
      FUZZ_CHECK(rig_.Lengths(ids[row]) == before[row]);
    }
    FUZZ_CHECK(!status->ok() || std::cmp_greater(fields.Serialize(response).Length(),
                                                 response.stats().memory().output_bytes()));
  }

  Choices& choices_;
  CacheRig rig_{{.cache_bytes = 64 << 10, .mailbox_bytes = 16 << 10}};
  const std::shared_ptr<ReplyPool> replies_ =
      ReplyPool::Create(4096, [](std::span<std::byte>) { return Pin(); }).value();
  std::vector<std::string> ids_;
};

}  // namespace
}  // namespace attnd::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attnd::test::Choices choices(data, size);
  attnd::test::CacheCalls(choices).Run();
  return 0;
}
