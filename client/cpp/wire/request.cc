#include "client/cpp/wire/request.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"
#include "client/cpp/wire/options.h"

namespace attnd::client {
namespace {

WireRequest WithForwardInputs(const Request& request, Priority priority) {
  WireRequest wire;
  wire.AddInput(v1::TENSOR_ROLE_Q, request.q);
  wire.AddInput(v1::TENSOR_ROLE_K, request.k);
  if (request.options.value_dim == 0) wire.AddInput(v1::TENSOR_ROLE_V, request.v);
  ForEachOptionalInput(
      request, [&](Role role, const TensorRef& tensor, auto) { wire.AddInput(role, tensor); });
  *wire.header.mutable_options() = ToMessage(request.options);
  wire.header.set_priority(ToPriority(priority));
  return wire;
}

bool Overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<const std::byte*> before;
  return !b.empty() && before(a.data(), b.data() + b.size()) &&
         before(b.data(), a.data() + a.size());
}

// In float64 and in the order of the batch, so that no transport changes a bit.
absl::StatusOr<Tensor> SumOverBatch(const Tensor& shares) {
  const int64_t batch = shares.spec().shape[0], heads = shares.spec().shape[1];
  ATTND_ASSIGN_OR_RETURN(Tensor sums, Tensor::Allocate({DType::kFloat32, {heads}}, "dsinks"));
  const auto* const from = reinterpret_cast<const float*>(shares.data().data());
  auto* const to = reinterpret_cast<float*>(sums.mutable_data().data());
  for (int64_t head = 0; head < heads; ++head) {
    double sum = 0;
    for (int64_t entry = 0; entry < batch; ++entry) sum += from[entry * heads + head];
    to[head] = static_cast<float>(sum);
  }
  return sums;
}

}  // namespace

void WireRequest::AddInput(Role role, const TensorRef& tensor) {
  SetSpec(tensor.spec, &InputField(header, role));
  inputs.push_back({role, tensor.spec, tensor.data});
}

InputBytes WireRequest::DataOf(Role role) const {
  const auto input = std::ranges::find(inputs, role, &Input::role);
  return input != inputs.end() ? input->data : InputBytes();
}

const GpuAllocation* WireRequest::gpu() const {
  for (const Input& input : inputs) {
    if (input.gpu) return &*input.gpu;
  }
  for (const Output& output : outputs) {
    if (output.gpu) return &*output.gpu;
  }
  return nullptr;
}

int64_t WireRequest::TotalBytes() const {
  int64_t bytes = 0;
  for (const Input& input : inputs) bytes += *ByteSize(input.spec, "");
  for (const Output& output : outputs) bytes += static_cast<int64_t>(output.bytes());
  return bytes;
}

int64_t WireRequest::MessageBytes() const {
  size_t sent = header.ByteSizeLong(), received = 0;
  for (const Input& input : inputs) sent += input.data.size();
  for (const Output& output : outputs) received += output.bytes();
  return static_cast<int64_t>(std::max(sent, received));
}

absl::Status WireRequest::CheckOutput(const Output& output, const v1::Tensor& got) const {
  // A step without q has no rows, in whatever shape.
  if (is_step() && DataOf(v1::TENSOR_ROLE_Q).empty()) return absl::OkStatus();
  return CheckSpec(NameOf(output.role), got, output.spec);
}

WireRequest ToWireRequest(const Request& request, const Problem& problem, Priority priority) {
  WireRequest wire = WithForwardInputs(request, priority);
  wire.outputs = {{v1::TENSOR_ROLE_OUT, problem.out_spec(), request.into.out},
                  {v1::TENSOR_ROLE_LSE, problem.lse_spec(), request.into.lse}};
  return wire;
}

WireRequest ToWireRequest(const BackwardRequest& request, const BackwardProblem& problem,
                          Priority priority) {
  WireRequest wire = WithForwardInputs(request.forward, priority);
  wire.AddInput(v1::TENSOR_ROLE_DOUT, request.dout);
  wire.AddInput(v1::TENSOR_ROLE_OUT, request.out);
  wire.AddInput(v1::TENSOR_ROLE_LSE, request.lse);
  if (request.dlse) wire.AddInput(v1::TENSOR_ROLE_DLSE, *request.dlse);
  if (!request.deterministic) wire.header.mutable_backward()->set_deterministic(false);
  wire.outputs = {{v1::TENSOR_ROLE_DQ, request.forward.q.spec, request.into.dq},
                  {v1::TENSOR_ROLE_DK, request.forward.k.spec, request.into.dk},
                  {v1::TENSOR_ROLE_DV, request.forward.v.spec, request.into.dv},
                  {v1::TENSOR_ROLE_DSINKS, problem.dsinks_spec()}};
  if (request.forward.options.value_dim != 0) wire.outputs.erase(wire.outputs.begin() + 2);
  if (request.bias_gradient && request.forward.bias) {
    wire.header.mutable_backward()->set_bias_gradient(true);
    wire.outputs.push_back({v1::TENSOR_ROLE_DBIAS, request.forward.bias->spec, request.into.dbias});
  }
  return wire;
}

absl::Status CheckPlaces(const WireRequest& request) {
  for (const Output& output : request.outputs) {
    if (output.into.empty()) continue;
    const std::span<const std::byte> into = output.into.front();
    const auto refuse = [&](const auto&... got) {
      return absl::InvalidArgumentError(
          absl::StrCat("into.", NameOf(output.role), ": got ", got...));
    };
    const auto overlap = [&](Role other) {
      return refuse("memory that overlaps ", NameOf(other), ", expected a place of its own");
    };
    if (into.size() != output.bytes())
      return refuse(into.size(), " bytes, expected ", output.bytes());
    if (const int size = SizeOf(output.spec.dtype);
        reinterpret_cast<uintptr_t>(into.data()) % size != 0) {
      return refuse("an unaligned address, expected a multiple of ", size);
    }
    for (const Input& input : request.inputs) {
      if (Overlap(into, input.data.front())) return overlap(input.role);
    }
    for (const Output* other = request.outputs.data(); other != &output; ++other) {
      if (Overlap(into, other->into.front())) return overlap(other->role);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> TensorFor(const Output& output, BufferPool& buffers) {
  if (output.into.empty()) return buffers.Allocate(output.spec, NameOf(output.role));
  return Tensor::Adopt(output.spec, {std::shared_ptr<void>(), output.into.front().data()},
                       NameOf(output.role));
}

Result ToResult(Reply reply) {
  const auto take = [&](int output) { return std::move(reply.tensors[output]); };
  return {take(0), take(1), std::move(reply.stats), reply.transport, reply.retries, reply.parts};
}

absl::StatusOr<Gradients> ToGradients(Reply reply, bool has_dv) {
  if (!has_dv) reply.tensors.emplace(reply.tensors.begin() + 2);
  ATTND_ASSIGN_OR_RETURN(Tensor dsinks, SumOverBatch(reply.tensors[3]));
  const auto take = [&](int output) { return std::move(reply.tensors[output]); };
  return Gradients{
      take(0),         take(1),
      take(2),         std::move(dsinks),
      take(3),         std::move(reply.stats),
      reply.transport, reply.retries,
      reply.parts,     reply.tensors.size() > 4 ? std::optional(take(4)) : std::nullopt};
}

void ReportAsOneBlock(const Tensor& out, const Tensor& lse, const CallOptions& options) {
  if (!options.on_block || lse.data().empty()) return;
  const int64_t rows = std::ssize(lse.data()) / SizeOf(DType::kFloat32);
  options.on_block({0, rows / lse.spec().shape.back(), out.data(), lse.data()});
}

}  // namespace attnd::client
