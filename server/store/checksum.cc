#include "server/store/checksum.h"

#include "server/store/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace attnd {

uint64_t Checksum(std::span<const std::byte> bytes, uint64_t seed) {
#ifdef ATTND_CHECKSUM_WITH_AVX2
  if (__builtin_cpu_supports("avx2")) return ChecksumWithAvx2(bytes.data(), bytes.size(), seed);
#endif
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace attnd
