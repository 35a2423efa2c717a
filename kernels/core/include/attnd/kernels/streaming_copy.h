// Copies to memory that this CPU will not read soon. The server and the client share this.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace attnd {

// A StreamingCopier copies like memcpy(), but bypasses the CPU's caches where it can. The CPU then
// need not read the destination before it writes it, and gRPC's buffers stay cached. Other threads
// and devices see the bytes once the copier is destroyed.
class StreamingCopier {
 public:
  StreamingCopier() = default;
  StreamingCopier(const StreamingCopier&) = delete;
  ~StreamingCopier() {
#ifdef __SSE2__
    if (streamed_) _mm_sfence();
#endif
  }

  void Copy(std::byte* to, const void* source, size_t bytes) {
    const auto* from = static_cast<const std::byte*>(source);
#ifdef __SSE2__
    constexpr size_t kLeastBytes = 128, kLineBytes = 64;
    if (bytes >= kLeastBytes) {
      streamed_ = true;
      size_t done = -reinterpret_cast<uintptr_t>(to) % kLineBytes;
      std::memcpy(to, from, done);
      for (const size_t end = bytes - (bytes - done) % kLineBytes; done < end;
           done += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
      }
      to += done, from += done, bytes -= done;
    }
#endif
    std::memcpy(to, from, bytes);
  }

 private:
  [[maybe_unused]] bool streamed_ = false;
};

}  // namespace attnd
