// These functions are the commands `attnctl saved` and `attnctl caches`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "attnd/client/cache.h"

namespace attnd::cli {

struct SavedOptions {
  enum class Action : uint8_t { kList, kSave, kRead, kDelete };

  Action action = Action::kList;
  std::string name;
  std::string path;  // The file to save from, or to read into.
  std::optional<DType> dtype;
  std::optional<DType> kv_dtype;
  int value_in_key = 0;  // If positive, v is this many first columns of k.
  client::SaveOptions save;
};

struct SavedReport {
  SavedOptions options;
  // All contexts for kList, none for kDelete, and otherwise the one that was named.
  std::vector<client::SavedContext> contexts;
  // For kRead, the positions of the tokens that each layer has in the file.
  std::vector<std::vector<client::LayerKeys::Range>> ranges;
};

absl::StatusOr<SavedReport> Saved(const client::Client& client, const SavedOptions& options);

struct CachesOptions {
  std::string evict;  // The handle of the entry to evict. If it is empty, the entries are listed.
  bool delete_stored = false;
};

struct CachesReport {
  std::string evicted;
  client::CacheList list;  // By tenant. Live caches come first, and the largest of each kind first.
};

absl::StatusOr<CachesReport> Caches(const client::Client& client, const CachesOptions& options);

}  // namespace attnd::cli
