// The format of a stored context: one safetensors file. docs/reference/saved-contexts.md describes
// it. Every later version of attnd must read what this one writes.
//
// The file is a header, a payload and a table of checksums. The payload is the parts of each
// layer's pages, and then the attachment.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/snapshots.h"

namespace attnd {

// A ContextLayout says where the parts of one file lie.
struct ContextLayout {
  static constexpr int64_t kBlockBytes = 1 << 20;  // Each such block of the payload has a checksum.
  static constexpr int64_t kLengthBytes = 8;       // The file starts with its header's length.

  struct Tensor {
    size_t layer = 0;
    PagePart part = PagePart::kK;
  };

  // Returns the layout of `saved`, whose spec and layers are valid, and its header with the length.
  static ContextLayout Encode(const SavedContext& saved, std::string& header);
  // Takes the file's first kLengthBytes, and returns how many bytes Decode() needs.
  static absl::StatusOr<int64_t> HeaderBytes(std::string_view start);
  // Reads and checks a header. It leaves `saved.durable` alone. The failure is DATA_LOSS for a
  // damaged header, and UNIMPLEMENTED for one that only a later version can read.
  static absl::StatusOr<ContextLayout> Decode(std::string_view header, SavedContext& saved);

  int64_t payload_bytes() const { return starts.back(); }
  int64_t blocks() const { return CeilDiv(payload_bytes(), kBlockBytes); }
  int64_t file_bytes() const {
    return header_bytes + payload_bytes() + blocks() * int64_t{sizeof(uint64_t)};
  }

  int64_t header_bytes = 0;
  // The header's checksum plus a block's index seeds the checksum of that block.
  uint64_t header_checksum = 0;
  // The payload holds these tensors, and then the attachment.
  std::vector<Tensor> tensors;
  // The offset in the payload of each of those, and then the payload's end.
  std::vector<int64_t> starts;
};

}  // namespace attnd
