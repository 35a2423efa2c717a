// Cases as messages, and messages as results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "attnd/v1/attention.pb.h"
#include "server/wire/replies.h"
#include "server/wire/requests.h"
#include "tests/support/backward_case.h"
#include "tests/support/case.h"

namespace attnd::test {

template <typename T>
void FillTensor(const TensorSpec& spec, const std::vector<T>& data, v1::Tensor& to) {
  ToProto(spec, to);
  to.mutable_data()->assign(reinterpret_cast<const char*>(data.data()), data.size() * sizeof(T));
}

// q, k, v, the causal flag, the sinks and the sequences' lengths.
inline v1::AttendRequest RequestOf(const Case& c) {
  v1::AttendRequest request;
  FillTensor(c.spec.q, c.q, *request.mutable_q());
  FillTensor(c.spec.k, c.k, *request.mutable_k());
  FillTensor(c.spec.v, c.v, *request.mutable_v());
  const AttentionOptions& from = c.spec.options;
  v1::AttentionOptions& to = *request.mutable_options();
  to.set_causal(from.causal);
  to.mutable_sinks()->Assign(from.sinks.begin(), from.sinks.end());
  to.mutable_cu_seqlens_q()->Assign(from.cu_seqlens_q.begin(), from.cu_seqlens_q.end());
  to.mutable_cu_seqlens_k()->Assign(from.cu_seqlens_k.begin(), from.cu_seqlens_k.end());
  return request;
}

inline v1::AttendRequest RequestOf(const BackwardCase& c) {
  v1::AttendRequest request = RequestOf(c.forward);
  const BackwardSpec spec = MakeBackwardSpec(c.forward.spec);
  v1::Backward& backward = *request.mutable_backward();
  FillTensor(spec.out, c.result.out, *backward.mutable_out());
  FillTensor(spec.lse, c.result.lse, *backward.mutable_lse());
  FillTensor(spec.dout, c.dout, *backward.mutable_dout());
  return request;
}

// Those that RequestOf() fills.
inline std::vector<std::pair<Role, v1::Tensor*>> InputsIn(v1::AttendRequest& request) {
  std::vector<std::pair<Role, v1::Tensor*>> inputs = {{Role::kQ, request.mutable_q()},
                                                      {Role::kK, request.mutable_k()},
                                                      {Role::kV, request.mutable_v()}};
  if (!request.has_backward()) return inputs;
  v1::Backward& backward = *request.mutable_backward();
  inputs.insert(inputs.end(), {{Role::kOut, backward.mutable_out()},
                               {Role::kLse, backward.mutable_lse()},
                               {Role::kDout, backward.mutable_dout()}});
  return inputs;
}

inline v1::AttendStreamRequest Chunk(v1::TensorRole role, int64_t offset, const std::string& data) {
  v1::AttendStreamRequest message;
  message.mutable_chunk()->set_role(role);
  message.mutable_chunk()->set_offset(offset);
  message.mutable_chunk()->set_data(data);
  return message;
}

// A header without data, then the tensors in turns.
inline std::vector<v1::AttendStreamRequest> StreamOf(v1::AttendRequest whole, size_t chunk_bytes) {
  std::vector<v1::AttendStreamRequest> messages(1);
  for (size_t at = 0, before = 0; before < messages.size(); at += chunk_bytes) {
    before = messages.size();
    for (const auto& [role, tensor] : InputsIn(whole)) {
      if (at >= tensor->data().size()) continue;
      messages.push_back(
          Chunk(ToProto(role), static_cast<int64_t>(at), tensor->data().substr(at, chunk_bytes)));
    }
  }
  for (const auto& [role, tensor] : InputsIn(whole)) tensor->clear_data();
  *messages[0].mutable_header() = whole;
  return messages;
}

inline std::vector<v1::AttendStreamRequest> StreamOf(const Case& c, size_t chunk_bytes) {
  return StreamOf(RequestOf(c), chunk_bytes);
}

inline Result ResultOf(const std::string& out, const std::string& lse) {
  Result result = {Bytes(out.size()), std::vector<float>(lse.size() / sizeof(float))};
  out.copy(reinterpret_cast<char*>(result.out.data()), out.size());
  lse.copy(reinterpret_cast<char*>(result.lse.data()), result.lse.size() * sizeof(float));
  return result;
}

inline Gradients GradientsOf(const v1::Gradients& gradients) {
  const auto bytes = [](const v1::Tensor& tensor) {
    const auto data = std::as_bytes(std::span(tensor.data()));
    return Bytes(data.begin(), data.end());
  };
  return {bytes(gradients.dq()), bytes(gradients.dk()), bytes(gradients.dv()),
          bytes(gradients.dsinks()), bytes(gradients.dbias())};
}

// Gathers a stream's replies.
struct Replies {
  void Add(const v1::AttendStreamResponse& reply) {
    if (reply.has_accepted()) *backward.mutable_gradients() = reply.accepted().gradients();
    std::string& data = DataOf(reply.chunk().role());
    in_order &= !stats && reply.has_accepted() != accepted;
    in_order &= !reply.has_chunk() || reply.chunk().offset() == std::ssize(data);
    accepted = true;
    data += reply.chunk().data();
    if (reply.has_stats()) stats = reply.stats();
  }

  std::string& DataOf(v1::TensorRole wire) {
    for (const Role role : OutputsOf(Pass::kBackward)) {
      if (ToProto(role) == wire) return *OutputOf(backward, role).mutable_data();
    }
    return wire == v1::TENSOR_ROLE_OUT ? out : lse;
  }

  bool in_order = true;  // `accepted`, chunks without gaps, `stats`.
  bool accepted = false;
  std::string out, lse;
  v1::AttendResponse backward;  // Only its gradients.
  std::optional<v1::Stats> stats;
};

}  // namespace attnd::test
