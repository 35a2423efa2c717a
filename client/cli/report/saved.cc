// The reports of `attnctl saved` and `attnctl caches`.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/report/json.h"
#include "client/cli/report/report.h"
#include "client/cli/terminal/format.h"
#include "client/cli/terminal/table.h"

namespace attnd::client {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CacheListing, handle, tenant, saved, name, tokens, device_bytes,
                                   host_bytes, stored_bytes, device, idle_seconds, damaged)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CacheList, replica, caches)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LayerKeys::Range, first, end)
}  // namespace attnd::client

namespace attnd::cli {
namespace {

std::string SizeCell(int64_t bytes) {
  return bytes == 0 ? "-" : FormatBytes(static_cast<double>(bytes));
}

std::string TimeCell(absl::Time time) {
  if (time == absl::InfiniteFuture()) return "never";
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", time, absl::UTCTimeZone());
}

Json UnixSeconds(absl::Time time) {
  if (time == absl::InfiniteFuture()) return {};
  return absl::ToDoubleSeconds(time - absl::UnixEpoch());
}

Json DescribeSaved(const client::SavedContext& saved) {
  Json layers = Json::array();
  for (int i = 0; i < saved.spec.layers; ++i) {
    const client::LayerWindow& window = saved.spec.windows[i];
    Json layer = {{"window", window.left == kUnbounded ? Json() : Json(window.left)},
                  {"sink_tokens", window.sink_tokens}};
    if (const client::LayerShape shape = saved.spec.ShapeOf(i); shape != saved.spec.ShapeOf(0)) {
      layer["kv_heads"] = shape.kv_heads;
      layer["head_dim"] = shape.head_dim;
      layer["value_dim"] = shape.value_dim;
    }
    layers.push_back(std::move(layer));
  }
  Json spec = {{"layers", layers},
               {"kv_heads", saved.spec.kv_heads},
               {"head_dim", saved.spec.head_dim},
               {"value_dim", saved.spec.value_dim},
               {"dtype", Name(saved.spec.dtype)},
               {"rollback_tokens", saved.spec.rollback_tokens}};
  if (saved.spec.kv_dtype) spec["kv_dtype"] = Name(*saved.spec.kv_dtype);
  if (saved.spec.value_in_key) spec["value_in_key"] = true;
  return {{"name", saved.name},
          {"version", saved.version},
          {"spec", spec},
          {"lengths", saved.lengths},
          {"bytes", saved.bytes},
          {"metadata", saved.metadata},
          {"saved_at", UnixSeconds(saved.saved_at)},
          {"expires_at", UnixSeconds(saved.expires_at)},
          {"durable", saved.durable}};
}

// A name may be long, and a tenant chose it. So it comes last, where it can't pass for a column.
std::string SavedTable(const std::string& title,
                       const std::vector<client::SavedContext>& contexts) {
  Table table = {.title = title,
                 .header = {"dtype", "layers", "tokens", "size", "saved", "expires", "name"},
                 .ends_with_text = true};
  for (const client::SavedContext& saved : contexts) {
    const int64_t tokens = saved.lengths.empty() ? 0 : std::ranges::max(saved.lengths);
    table.rows.push_back({Name(saved.spec.kv_dtype.value_or(saved.spec.dtype)),
                          absl::StrCat(saved.spec.layers), absl::StrCat(tokens),
                          SizeCell(saved.bytes), TimeCell(saved.saved_at),
                          TimeCell(saved.expires_at), saved.name});
  }
  const bool durable = std::ranges::all_of(contexts, &client::SavedContext::durable);
  return ToText(table) +
         (durable ? "" : "Not durable: the server has no --store, and forgets when it exits.\n");
}

// Names the layers that a window has left with fewer tokens than their length.
std::string FreedTokens(const SavedReport& report) {
  Table table = {.title = "Layers with a window have only these positions"};
  for (size_t layer = 0; layer < report.ranges.size(); ++layer) {
    int64_t kept = 0;
    std::vector<std::string> parts;
    for (const auto& [first, end] : report.ranges[layer]) {
      kept += end - first;
      parts.push_back(absl::StrCat(first, " to ", end - 1));
    }
    if (kept == report.contexts[0].lengths[layer]) continue;
    table.rows.push_back({absl::StrCat("layer ", layer), absl::StrJoin(parts, ", ")});
  }
  return ToText(table);
}

}  // namespace

std::string ToText(const SavedReport& report) {
  const SavedOptions& options = report.options;
  switch (options.action) {
    case SavedOptions::Action::kList:
      if (report.contexts.empty()) return "Nothing is saved.\n";
      return SavedTable("Saved contexts", report.contexts);
    case SavedOptions::Action::kSave:
      return SavedTable("Saved", report.contexts);
    case SavedOptions::Action::kRead:
      return SavedTable("Wrote " + Printable(options.path), report.contexts) + FreedTokens(report);
    case SavedOptions::Action::kDelete:
      break;
  }
  return "Deleted " + Printable(options.name) + "\n";
}

std::string ToJson(const SavedReport& report) {
  const SavedOptions::Action action = report.options.action;
  if (action == SavedOptions::Action::kDelete) return Dump({{"deleted", report.options.name}});
  Json contexts = Json::array();
  for (const client::SavedContext& saved : report.contexts)
    contexts.push_back(DescribeSaved(saved));
  Json json = {{"saved", contexts}};
  if (action == SavedOptions::Action::kRead) json["ranges"] = report.ranges;
  return Dump(json);
}

std::string ToText(const CachesReport& report) {
  if (!report.evicted.empty()) return "Evicted " + Printable(report.evicted) + "\n";
  const std::string replica = Printable(report.list.replica);
  if (report.list.caches.empty()) return "No cache lives on " + replica + ", and none is saved.\n";
  Table table = {
      .title = "Live caches of " + replica + ", and saved contexts",
      .header = {"handle", "tenant", "kind", "tokens", "device", "host", "store", "idle", "name"},
      .ends_with_text = true};
  for (const client::CacheListing& entry : report.list.caches) {
    const char* const kind = entry.saved ? "saved" : "live";
    const absl::Duration idle = absl::Trunc(absl::Seconds(entry.idle_seconds), absl::Seconds(1));
    table.rows.push_back({entry.handle, entry.tenant.empty() ? "-" : entry.tenant,
                          entry.damaged ? "damaged" : kind, absl::StrCat(entry.tokens),
                          SizeCell(entry.device_bytes), SizeCell(entry.host_bytes),
                          SizeCell(entry.stored_bytes), absl::FormatDuration(idle), entry.name});
  }
  return ToText(table);
}

std::string ToJson(const CachesReport& report) {
  return report.evicted.empty() ? Dump(report.list) : Dump({{"evicted", report.evicted}});
}

}  // namespace attnd::cli
