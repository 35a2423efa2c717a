#include "client/cli/saved/saved.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/match.h"
#include "client/cli/saved/context_file.h"
#include "client/cli/tensor_io/stored_array.h"

namespace attnd::cli {
namespace {

absl::Status SaveFromFile(const client::Client& client, SavedReport& report) {
  const SavedOptions& options = report.options;
  ATTND_ASSIGN_OR_RETURN(client::Cache cache, UploadContext(client, options));
  ATTND_ASSIGN_OR_RETURN(report.contexts.emplace_back(), cache.Save(options.name, options.save));
  return absl::OkStatus();
}

absl::Status ReadIntoFile(const client::Client& client, SavedReport& report) {
  const SavedOptions& options = report.options;
  if (!absl::EndsWithIgnoreCase(options.path, ".safetensors")) {
    return absl::InvalidArgumentError("--out: got " + options.path +
                                      ", expected a .safetensors file");
  }
  ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<StagedFile> file, StagedFile::Create(options.path));
  ATTND_ASSIGN_OR_RETURN(client::Cache cache, client.OpenCache(options.name));
  report.contexts = {cache.opened_from().value_or(client::SavedContext())};
  std::vector<client::LayerKeys> layers;
  for (int layer = 0; layer < report.contexts[0].spec.layers; ++layer) {
    ATTND_ASSIGN_OR_RETURN(layers.emplace_back(), cache.Read(layer));
    if (report.contexts[0].spec.value_in_key) layers.back().v = {};
    report.ranges.push_back(layers.back().ranges);
  }
  return WriteContext(layers, *file);
}

}  // namespace

absl::StatusOr<SavedReport> Saved(const client::Client& client, const SavedOptions& options) {
  SavedReport report = {.options = options};
  switch (options.action) {
    case SavedOptions::Action::kList: {
      ATTND_ASSIGN_OR_RETURN(report.contexts, client.ListSaved());
      break;
    }
    case SavedOptions::Action::kSave:
      ATTND_RETURN_IF_ERROR(SaveFromFile(client, report));
      break;
    case SavedOptions::Action::kRead:
      ATTND_RETURN_IF_ERROR(ReadIntoFile(client, report));
      break;
    case SavedOptions::Action::kDelete: {
      ATTND_ASSIGN_OR_RETURN(const bool existed, client.DeleteSaved(options.name));
      if (!existed) return absl::NotFoundError("nothing is saved as " + Quoted(options.name));
      break;
    }
  }
  return report;
}

absl::StatusOr<CachesReport> Caches(const client::Client& client, const CachesOptions& options) {
  CachesReport report = {.evicted = options.evict};
  if (!options.evict.empty()) {
    ATTND_RETURN_IF_ERROR(
        client.EvictCache(options.evict, {.delete_stored = options.delete_stored}));
    return report;
  }
  ATTND_ASSIGN_OR_RETURN(report.list, client.ListCaches());
  std::ranges::sort(report.list.caches, {}, [](const client::CacheListing& entry) {
    const int64_t bytes = std::max(entry.device_bytes + entry.host_bytes, entry.stored_bytes);
    return std::tuple(std::string_view(entry.tenant), entry.saved, -bytes,
                      std::string_view(entry.name), std::string_view(entry.handle));
  });
  return report;
}

}  // namespace attnd::cli
