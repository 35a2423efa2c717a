#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace attnd {

// A TraceId has 128 bits, which are never all 0.
struct TraceId {
  uint64_t high = 0, low = 0;

  std::string ToHex() const;
};

// A TraceContext names the caller's span, as W3C Trace Context does.
struct TraceContext {
  static constexpr size_t kMostStateBytes = 512;

  // Returns nothing unless `traceparent` is valid. It drops a `tracestate` that is too long, or is
  // not printable ASCII. As the standard asks, neither is an error.
  static std::optional<TraceContext> Parse(std::string_view traceparent,
                                           std::string_view tracestate);

  TraceId trace;
  uint64_t span = 0;
  bool sampled = false;
  std::string state;
};

}  // namespace attnd
