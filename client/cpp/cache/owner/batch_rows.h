// Cuts the request for a batch of caches into requests for some of its rows. Nothing here touches
// the network.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "client/cpp/wire/request.h"

namespace attnd::client {

// The most bytes that a request for some rows has, or its reply if that is larger.
struct RowBytes {
  int64_t shared = 0;
  int64_t each = 0;
};

// In all of these, `whole` has a row for each of `rows` caches.
RowBytes BytesOfRows(const WireRequest& whole, int64_t rows);

// Returns the request for the rows from `begin` up to `end`. It names no cache yet. Each output of
// `whole` must have its place.
WireRequest CutRows(const WireRequest& whole, int64_t rows, int64_t begin, int64_t end);

// Leaves the bias and the mask of one row with their last `keys` columns, and the block mask with
// its first ones, as a single step on a cache of that length needs them.
absl::Status KeepOwnColumns(WireRequest& row, int64_t keys);

}  // namespace attnd::client
