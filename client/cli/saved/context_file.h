// A context's file holds the tensors "layers.N.k" and "layers.N.v" for each layer N from 0. Each is
// [1, tokens, kv_heads, d]. Where v is a part of k, the file has no v.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "attnd/client/cache.h"
#include "client/cli/saved/saved.h"
#include "client/cli/tensor_io/file_io.h"

namespace attnd::cli {

// Makes a cache from a .safetensors or .npz file. The options say how it is to keep the tensors.
absl::StatusOr<client::Cache> UploadContext(const client::Client& client,
                                            const SavedOptions& options);

// Writes the layers to `file` as safetensors, and commits it. An empty v is left out.
absl::Status WriteContext(const std::vector<client::LayerKeys>& layers, StagedFile& file);

}  // namespace attnd::cli
