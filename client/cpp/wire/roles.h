// The table of a call's tensors: which way each travels, what its axes are, and so which field of a
// message holds it.
#pragma once

#include "attnd/kernels/problem.h"
#include "attnd/v1/attention.pb.h"

namespace attnd::client {

using Role = v1::TensorRole;

// The first axes of a tensor, which decide how it is split.
enum class Axes : uint8_t {
  kQueries,  // [batch, q_len, heads, ...], or [tokens, heads, ...] in a ragged request.
  kKeys,     // [batch, kv_len, kv_heads, ...], or [tokens, kv_heads, ...] in a ragged request.
  kScores,   // Broadcasts to [batch, heads, q_len, kv_len].
  kHeads,    // [batch, heads]
  kBlocks,   // Broadcasts to [batch, heads, blocks of queries, blocks of keys].
  kRanges,   // [batch, q_len, ...], or [tokens, ...] in a ragged request.
  kLists,    // [batch, q_len, kv_heads or 1, ...], or the same without batch in a ragged request.
};

Axes AxesOf(Role role);

constexpr bool Broadcasts(Axes axes) { return axes == Axes::kScores || axes == Axes::kBlocks; }

// Calls visit(role, tensor, the member of ProblemSpec that describes it) for each optional input
// that a Request or a Step has.
template <typename RequestOrStep, typename Visit>
void ForEachOptionalInput(const RequestOrStep& from, Visit visit) {
  if (from.bias) visit(v1::TENSOR_ROLE_BIAS, *from.bias, &ProblemSpec::bias);
  if (from.mask) visit(v1::TENSOR_ROLE_MASK, *from.mask, &ProblemSpec::mask);
  if (from.key_ranges)
    visit(v1::TENSOR_ROLE_KEY_RANGES, *from.key_ranges, &ProblemSpec::key_ranges);
  if (from.block_mask)
    visit(v1::TENSOR_ROLE_BLOCK_MASK, *from.block_mask, &ProblemSpec::block_mask);
  if (from.key_indices)
    visit(v1::TENSOR_ROLE_KEY_INDICES, *from.key_indices, &ProblemSpec::key_indices);
}

// Returns the tensor's name, such as "dq".
const char* NameOf(Role role);

// Returns the field of an input. The inputs of the backward pass include out and lse.
v1::Tensor& InputField(v1::AttendRequest& request, Role role);

// Returns the field that says where in a region the server should write an output.
v1::RegionSlice& OutputRegionField(v1::AttendRequest& request, Role role);

// Returns the field of an output. `answer` is an AttendResponse, or a stream's Accepted.
const v1::Tensor& OutputField(const google::protobuf::Message& answer, Role role);

}  // namespace attnd::client
