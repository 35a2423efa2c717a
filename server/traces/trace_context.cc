#include "server/traces/trace_context.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace attnd {
namespace {

// The version, the trace, the caller's span and the flags. Each x is a hex digit in lower case.
constexpr std::string_view kForm = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";

bool HasForm(std::string_view text) {
  return std::ranges::equal(text, kForm, [](char c, char form) {
    return form == '-' ? c == '-' : (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f');
  });
}

uint64_t FromHex(std::string_view digits) {
  uint64_t number = 0;
  for (const char c : digits) number = number << 4 | (c <= '9' ? c - '0' : c - 'a' + 10);
  return number;
}

}  // namespace

std::string TraceId::ToHex() const {
  return absl::StrCat(absl::Hex(high, absl::kZeroPad16), absl::Hex(low, absl::kZeroPad16));
}

std::optional<TraceContext> TraceContext::Parse(std::string_view traceparent,
                                                std::string_view tracestate) {
  if (!HasForm(traceparent.substr(0, kForm.size())) || traceparent.starts_with("ff")) {
    return std::nullopt;
  }
  // Only a later version may add fields.
  const std::string_view rest = traceparent.substr(kForm.size());
  if (!rest.empty() && (traceparent.starts_with("00") || rest[0] != '-')) return std::nullopt;
  TraceContext context = {
      .trace = {FromHex(traceparent.substr(3, 16)), FromHex(traceparent.substr(19, 16))},
      .span = FromHex(traceparent.substr(36, 16)),
      .sampled = (FromHex(traceparent.substr(53, 2)) & 1) != 0};
  if ((context.trace.high | context.trace.low) == 0 || context.span == 0) return std::nullopt;
  if (tracestate.size() <= kMostStateBytes &&
      std::ranges::all_of(tracestate, absl::ascii_isprint)) {
    context.state = tracestate;
  }
  return context;
}

}  // namespace attnd
