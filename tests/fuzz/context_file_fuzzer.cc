// The reader of stored contexts. The input is a header's JSON from after its checksum on. The
// fuzzer makes a file of it whose length and checksums are right, since no random file would pass
// those.
#include <cstring>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/base/log.h"
#include "server/store/checksum.h"
#include "server/store/saved_contexts.h"
#include "tests/client/temp_dir.h"
#include "tests/fuzz/fuzz.h"
#include "tests/server/support/cache_fixture.h"

namespace attnd::test {
namespace {

constexpr int64_t kMostFuzzedBytes = 1 << 19;  // Less than one block.

template <typename T>
std::string BytesOfNumber(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

void Fuzz(std::string_view rest) {
  const uint64_t checksum = Checksum(std::as_bytes(std::span(rest)));
  const std::string text = absl::StrCat(R"({"__metadata__":{"checksum":")",
                                        absl::Hex(checksum, absl::kZeroPad16), std::string(rest));
  const std::string header = BytesOfNumber(text.size()) + text;
  SavedContext saved;
  FUZZ_CHECK(!ContextLayout::Decode(rest, saved).ok());
  const absl::StatusOr<ContextLayout> layout = ContextLayout::Decode(header, saved);
  if (!layout.ok()) {
    FUZZ_CHECK(absl::IsDataLoss(layout.status()) || absl::IsUnimplemented(layout.status()));
    return;
  }
  const StoredVersion stored = {FolderOf(kContextsFolder, "", "name"), saved.version};
  if (layout->payload_bytes() > kMostFuzzedBytes || !StoredVersion::Parse({stored.key()})) return;
  const std::string payload(layout->payload_bytes(), '\x3c');
  std::string file = header + payload;
  if (!payload.empty())
    file += BytesOfNumber(Checksum(std::as_bytes(std::span(payload)), checksum));

  SetLogLevel(LogLevel::kError);
  const TempDir dir;
  std::filesystem::create_directories(dir.Path(stored.folder));
  dir.Write(stored.key(), file);
  static Metrics metrics({}, 0);
  CacheRig rig({.memory_bytes = 4096, .cache_bytes = 4 * kMostFuzzedBytes});
  SavedContexts contexts({},
                         ContextFiles::Open("file:" + dir.Path("."), NoPinning, metrics).value(),
                         *rig.caches, metrics);
  const auto opened = contexts.Open(rig.caller, "name", absl::Seconds(1), "", Cancellation());
  if (!opened.ok()) {
    FUZZ_CHECK(absl::IsDataLoss(opened.status()) || absl::IsInvalidArgument(opened.status()) ||
               absl::IsResourceExhausted(opened.status()));
    return;
  }
  for (size_t i = 0; i < layout->tensors.size(); ++i) {
    const auto [layer, part] = layout->tensors[i];
    Bytes held(layout->starts[i + 1] - layout->starts[i]);
    FUZZ_CHECK(opened->cache->keys(layer).Read(part, 0, held, false).ok());
    FUZZ_CHECK(std::ranges::count(held, std::byte{0x3c}) == std::ssize(held));
  }
  opened->cache->Truncate(saved.layers.front().length / 2).IgnoreError();
}

}  // namespace
}  // namespace attnd::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attnd::test::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
