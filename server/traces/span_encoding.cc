#include "server/traces/span_encoding.h"

#include "absl/strings/str_cat.h"
#include "traces/otlp.pb.h"

namespace attnd {
namespace {

constexpr const char* kService = "attnd.v1.AttentionService";

std::string BigEndian(uint64_t number) {
  std::string bytes(sizeof(number), '\0');
  for (size_t i = bytes.size(); i-- > 0; number >>= 8) bytes[i] = static_cast<char>(number);
  return bytes;
}

// `owner` is a span or a resource.
otlp::Attribute::Value& AddAttribute(auto& owner, const char* key) {
  otlp::Attribute& attribute = *owner.add_attributes();
  attribute.set_key(key);
  return *attribute.mutable_value();
}

// By OpenTelemetry's conventions for gRPC, the other failures are the caller's and not the
// server's.
bool IsServersError(absl::StatusCode code) {
  using Code = absl::StatusCode;
  return code == Code::kUnknown || code == Code::kDeadlineExceeded ||
         code == Code::kUnimplemented || code == Code::kInternal || code == Code::kUnavailable ||
         code == Code::kDataLoss;
}

void AddStats(const RequestStats& stats, otlp::Span& to) {
  AddAttribute(to, "attnd.device").set_text(stats.device);
  AddAttribute(to, "attnd.kernel").set_text(stats.kernel);
  AddAttribute(to, "attnd.backward").set_flag(stats.backward);
  AddAttribute(to, "attnd.batch_size").set_integer(stats.batch_size);
  AddAttribute(to, "attnd.launches").set_integer(stats.launches);
  AddAttribute(to, "attnd.queue_seconds").set_real(absl::ToDoubleSeconds(stats.queue_time));
  AddAttribute(to, "attnd.upload_seconds").set_real(absl::ToDoubleSeconds(stats.upload_time));
  AddAttribute(to, "attnd.kernel_seconds").set_real(absl::ToDoubleSeconds(stats.kernel_time));
  AddAttribute(to, "attnd.download_seconds").set_real(absl::ToDoubleSeconds(stats.download_time));
  AddAttribute(to, "attnd.input_bytes").set_integer(stats.input_bytes);
  AddAttribute(to, "attnd.output_bytes").set_integer(stats.output_bytes);
  AddAttribute(to, "attnd.scratch_bytes").set_integer(stats.scratch_bytes);
  AddAttribute(to, "attnd.resident_kv_bytes").set_integer(stats.resident_bytes);
  AddAttribute(to, "attnd.flops").set_real(stats.flops);
}

void Encode(const Span& span, absl::Duration to_real_time, otlp::Span& to) {
  const EndedCall& call = span.call;
  to.set_trace_id(BigEndian(span.parent.trace.high) + BigEndian(span.parent.trace.low));
  to.set_span_id(BigEndian(span.id));
  if (span.parent.span != 0) to.set_parent_span_id(BigEndian(span.parent.span));
  to.set_trace_state(span.parent.state);
  to.set_name(absl::StrCat(kService, "/", call.method));
  to.set_kind(otlp::Span::KIND_SERVER);
  to.set_start_time_unix_nano(absl::ToUnixNanos(call.start + to_real_time));
  to.set_end_time_unix_nano(absl::ToUnixNanos(call.end + to_real_time));
  AddAttribute(to, "rpc.system").set_text("grpc");
  AddAttribute(to, "rpc.service").set_text(kService);
  AddAttribute(to, "rpc.method").set_text(call.method);
  AddAttribute(to, "rpc.grpc.status_code").set_integer(static_cast<int>(call.code));
  AddAttribute(to, "attnd.request_id").set_text(call.request_id);
  if (!span.caller.empty()) AddAttribute(to, "attnd.caller").set_text(span.caller);
  if (!call.reason.empty()) AddAttribute(to, "attnd.reason").set_text(call.reason);
  if (call.failed_rows > 0) AddAttribute(to, "attnd.failed_rows").set_integer(call.failed_rows);
  if (call.pages_time > absl::ZeroDuration()) {
    AddAttribute(to, "attnd.pages_seconds").set_real(absl::ToDoubleSeconds(call.pages_time));
  }
  if (call.stats) AddStats(*call.stats, to);
  if (!IsServersError(call.code)) return;
  to.mutable_status()->set_code(otlp::Span::Status::CODE_ERROR);
  to.mutable_status()->set_message(call.reason);  // An error's message may hold a cache's id.
}

}  // namespace

std::string EncodeSpans(std::span<const Span> spans, const TraceSettings::Pairs& resource,
                        absl::Duration to_real_time) {
  otlp::ExportRequest request;
  otlp::ResourceSpans& of_server = *request.mutable_resource_spans();
  for (const auto& [key, value] : resource) {
    AddAttribute(*of_server.mutable_resource(), key.c_str()).set_text(value);
  }
  otlp::ScopeSpans& of_scope = *of_server.mutable_scope_spans();
  of_scope.mutable_scope()->set_name("attnd");
  of_scope.mutable_scope()->set_version(ATTND_VERSION);
  otlp::Span encoded;  // Filling the same message again saves most allocations.
  for (const Span& span : spans) {
    encoded.Clear();
    Encode(span, to_real_time, encoded);
    encoded.SerializeToString(of_scope.add_spans());
  }
  return request.SerializeAsString();
}

Rejection ReadRejection(const std::string& reply) {
  constexpr size_t kMostReasonBytes = 500;
  otlp::ExportResponse response;
  if (!response.ParseFromString(reply)) return {};
  const auto& partial = response.partial_success();
  return {partial.rejected_spans(),
          "it rejected them: " + partial.error_message().substr(0, kMostReasonBytes)};
}

}  // namespace attnd
