// This file is compiled for AVX2. So it may include nothing whose code other files could share.
#include "server/store/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace attnd {

uint64_t ChecksumWithAvx2(const void* data, size_t bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, bytes, seed);
}

}  // namespace attnd
