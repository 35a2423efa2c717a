#include "server/wire/cache_batch.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "attnd/v1/cache.pb.h"
#include "server/wire/requests.h"

namespace attnd {
namespace {

absl::Status CheckCount(const char* field, int values, int rows) {
  if (values == 0 || values == rows) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("caches.", field, ": got ", values,
                                                 " values, expected none, or one for each of the ",
                                                 rows, " caches"));
}

std::vector<int64_t> OffsetOfRow(const std::vector<int64_t>& offsets, int row) {
  return offsets.size() > 1 ? std::vector{offsets[row]} : offsets;
}

int64_t Columns(const std::optional<TensorSpec>& tensor) {
  return tensor && !tensor->shape.empty() ? tensor->shape.back() : 1;
}

// Returns how many keys the bias and the masks have room for, or 1 if they all broadcast. Nothing
// of the step has been checked yet.
int64_t WidthOf(const StepRequest& step) {
  if (Columns(step.mask) != 1) return Columns(step.mask);
  if (Columns(step.bias) != 1) return Columns(step.bias);
  if (Columns(step.block_mask) == 1) return 1;
  const auto bounded = [](int64_t n) { return std::clamp<int64_t>(n, 0, kMaxSequenceLength); };
  return bounded(bounded(Columns(step.block_mask)) * bounded(step.options.block_size) -
                 bounded(step.options.block_offset));
}

}  // namespace

absl::StatusOr<CacheBatch> CacheBatch::Parse(const v1::CacheBatch& caches, StepRequest whole) {
  ATTND_RETURN_IF_ERROR(CheckKnown(caches, "caches"));
  const int rows = caches.cache_ids_size();
  ATTND_RETURN_IF_ERROR(CheckRange("the number of caches.cache_ids", rows, 1, kMostRows));
  ATTND_RETURN_IF_ERROR(CheckCount("positions", caches.positions_size(), rows));
  ATTND_RETURN_IF_ERROR(CheckCount("append_ids", caches.append_ids_size(), rows));
  ATTND_RETURN_IF_ERROR(CheckCount("sequences", caches.sequences_size(), rows));
  CacheBatch batch;
  batch.whole_ = std::move(whole);
  batch.whole_.layer = caches.layer();
  batch.rows_.reserve(rows);
  for (int i = 0; i < rows; ++i) {
    batch.rows_.push_back({caches.cache_ids(i),
                           caches.positions().empty() ? -1 : caches.positions(i),
                           caches.append_ids().empty() ? 0 : caches.append_ids(i),
                           caches.sequences().empty() ? 0 : caches.sequences(i)});
  }
  batch.width_ = WidthOf(batch.whole_);
  ATTND_RETURN_IF_ERROR(batch.CheckTensors());
  ATTND_RETURN_IF_ERROR(batch.CheckNoCacheTwice());
  AttentionOptions& options = batch.whole_.options;
  batch.q_offsets_ = std::exchange(options.q_offset, {});
  batch.k_offsets_ = std::exchange(options.k_offset, {});
  batch.slopes_ = std::exchange(options.alibi_slopes, {});
  if (!batch.whole_.q) {  // Options are for queries. Without any, the rest has not been checked.
    batch.q_offsets_ = batch.k_offsets_ = {};
    batch.slopes_ = {};
    options = {.window_left = options.window_left, .value_dim = options.value_dim};
  }
  return batch;
}

absl::Status CacheBatch::CheckTensors() const {
  const StepRequest& step = whole_;
  if (!step.options.cu_seqlens_q.empty() || !step.options.cu_seqlens_k.empty()) {
    return absl::InvalidArgumentError(
        "cu_seqlens: got some, expected none, since a batch of caches is not ragged");
  }
  for (const auto& [name, tensor] :
       {std::pair("q", &step.q), std::pair("k", &step.k), std::pair("v", &step.v)}) {
    if (!*tensor || ((*tensor)->shape.size() == 4 && (*tensor)->shape[0] == size())) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(name, ".shape: got ", ShapeText((*tensor)->shape), ", expected [", size(),
                     ", tokens, heads, dim], with a row for each of caches.cache_ids"));
  }
  if (!step.q) {
    for (const auto& [name, tensor] :
         {std::pair("bias", &step.bias), std::pair("mask", &step.mask),
          std::pair("key_ranges", &step.key_ranges), std::pair("block_mask", &step.block_mask),
          std::pair("key_indices", &step.key_indices)}) {
      if (!*tensor) continue;
      return absl::InvalidArgumentError(absl::StrCat(name, ": got one, expected none without q"));
    }
    return absl::OkStatus();
  }
  // Only its cache knows a row's KV heads, so any number of lists that could match them passes
  // here.
  const int64_t lists =
      step.key_indices && step.key_indices->shape.size() == 4 ? step.key_indices->shape[2] : 1;
  const int64_t kv_heads = lists > 0 && step.q->shape[2] % lists == 0 ? lists : 1;
  const TensorSpec keys = {step.q->dtype, {size(), width_, kv_heads, step.q->shape[3]}};
  return Problem::Create({*step.q, keys, keys, step.bias, step.mask, step.options, step.key_ranges,
                          step.block_mask, step.key_indices})
      .status();
}

absl::Status CacheBatch::CheckNoCacheTwice() const {
  if (!whole_.k || whole_.k->shape[1] == 0) return absl::OkStatus();
  std::vector<std::pair<std::string_view, int>> ids;
  ids.reserve(rows_.size());
  for (int i = 0; i < size(); ++i) ids.emplace_back(rows_[i].cache_id, i);
  std::ranges::sort(ids);
  const auto twice = std::ranges::adjacent_find(ids, {}, [](const auto& id) { return id.first; });
  if (twice == ids.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("caches.cache_ids: got the same cache in rows ",
                                                 twice[0].second, " and ", twice[1].second,
                                                 ", expected each once in a request that appends"));
}

StepRequest CacheBatch::Row(int row) const {
  const Access& access = rows_[row];
  StepRequest step = whole_;
  step.cache_id = access.cache_id;
  if (access.position != -1) step.position = access.position;
  step.append_id = access.append_id;
  step.sequence = access.sequence;
  for (auto* tensor : {&step.q, &step.k, &step.v, &step.key_ranges, &step.key_indices}) {
    if (*tensor) (*tensor)->shape[0] = 1;
  }
  step.bias = step.mask = step.block_mask = std::nullopt;
  step.options.q_offset = OffsetOfRow(q_offsets_, row);
  step.options.k_offset = OffsetOfRow(k_offsets_, row);
  step.options.alibi_slopes = SlopesOf({row, row + 1});
  return step;
}

std::vector<float> CacheBatch::SlopesOf(Range rows) const {
  if (slopes_.empty()) return {};
  const int64_t heads = whole_.q.value().shape[2];
  if (std::ssize(slopes_) == heads) return slopes_;
  return {slopes_.begin() + rows.begin * heads, slopes_.begin() + rows.end * heads};
}

absl::Status CacheBatch::CheckWidth(int64_t length) const {
  if (width_ == 1 || length <= width_) return absl::OkStatus();
  if (const auto& blocks = whole_.block_mask;
      blocks && Columns(whole_.bias) == 1 && Columns(whole_.mask) == 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("the last axis of block_mask: got ", blocks->shape.back(),
                     ", expected 1, or enough blocks for this cache's ", length, " keys"));
  }
  return absl::InvalidArgumentError(absl::StrCat("the last axis of bias or mask: got ", width_,
                                                 ", expected 1, or at least this cache's ", length,
                                                 " keys"));
}

absl::StatusOr<Problem> CacheBatch::TensorsOf(Range rows, const Problem& like) const {
  ProblemSpec spec = like.spec();
  spec.bias = whole_.bias;
  spec.mask = whole_.mask;
  spec.block_mask = whole_.block_mask;
  spec.q.shape[0] = rows.size();
  for (auto* scores : {&spec.bias, &spec.mask, &spec.block_mask}) {
    if (*scores && HasRows(Role::kMask, **scores)) (*scores)->shape[0] = rows.size();
  }
  for (auto* of_queries : {&spec.key_ranges, &spec.key_indices}) {
    if (*of_queries) (*of_queries)->shape[0] = rows.size();
  }
  for (TensorSpec* keys : {&spec.k, &spec.v}) {
    if (keys->shape.empty()) continue;  // v is a part of k.
    keys->shape[0] = rows.size();
    keys->shape[1] = width_;
  }
  spec.options.alibi_slopes = SlopesOf(rows);
  return Problem::Create(std::move(spec));
}

}  // namespace attnd
