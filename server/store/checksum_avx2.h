#pragma once

#include <cstddef>
#include <cstdint>

namespace attnd {

// Returns what Checksum() does, in half the time. It exists only on x86-64, and needs AVX2.
uint64_t ChecksumWithAvx2(const void* data, size_t bytes, uint64_t seed);

}  // namespace attnd
