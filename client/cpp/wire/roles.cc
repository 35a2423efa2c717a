#include "client/cpp/wire/roles.h"

#include <algorithm>
#include <string>

namespace attnd::client {
namespace {

using google::protobuf::Message;

enum class Pass : uint8_t { kNone, kForward, kBackward };

struct RoleInfo {
  Role role;
  const char* name;  // Also the name of the tensor's field in the messages.
  Axes axes;
  Pass input_of;  // The backward pass also takes the inputs of the forward pass.
  Pass output_of;
};

constexpr RoleInfo kRoles[] = {
    {v1::TENSOR_ROLE_Q, "q", Axes::kQueries, Pass::kForward, Pass::kNone},
    {v1::TENSOR_ROLE_K, "k", Axes::kKeys, Pass::kForward, Pass::kNone},
    {v1::TENSOR_ROLE_V, "v", Axes::kKeys, Pass::kForward, Pass::kNone},
    {v1::TENSOR_ROLE_BIAS, "bias", Axes::kScores, Pass::kForward, Pass::kNone},
    {v1::TENSOR_ROLE_MASK, "mask", Axes::kScores, Pass::kForward, Pass::kNone},
    {v1::TENSOR_ROLE_OUT, "out", Axes::kQueries, Pass::kBackward, Pass::kForward},
    {v1::TENSOR_ROLE_LSE, "lse", Axes::kQueries, Pass::kBackward, Pass::kForward},
    {v1::TENSOR_ROLE_DOUT, "dout", Axes::kQueries, Pass::kBackward, Pass::kNone},
    {v1::TENSOR_ROLE_DQ, "dq", Axes::kQueries, Pass::kNone, Pass::kBackward},
    {v1::TENSOR_ROLE_DK, "dk", Axes::kKeys, Pass::kNone, Pass::kBackward},
    {v1::TENSOR_ROLE_DV, "dv", Axes::kKeys, Pass::kNone, Pass::kBackward},
    {v1::TENSOR_ROLE_DSINKS, "dsinks", Axes::kHeads, Pass::kNone, Pass::kBackward},
    {v1::TENSOR_ROLE_DLSE, "dlse", Axes::kQueries, Pass::kBackward, Pass::kNone},
    {v1::TENSOR_ROLE_DBIAS, "dbias", Axes::kScores, Pass::kNone, Pass::kBackward},
    {v1::TENSOR_ROLE_KEY_RANGES, "key_ranges", Axes::kRanges, Pass::kForward, Pass::kNone},
    {v1::TENSOR_ROLE_BLOCK_MASK, "block_mask", Axes::kBlocks, Pass::kForward, Pass::kNone},
    {v1::TENSOR_ROLE_KEY_INDICES, "key_indices", Axes::kLists, Pass::kForward, Pass::kNone}};
static_assert(std::size(kRoles) == v1::TensorRole_MAX, "Each role of tensor.proto needs a row.");

const RoleInfo& InfoOf(Role role) { return *std::ranges::find(kRoles, role, &RoleInfo::role); }

// The fields of the backward pass lie in a message of their own.
Message& RequestField(v1::AttendRequest& request, Pass pass, const std::string& name) {
  Message* holder = &request;
  if (pass == Pass::kBackward) holder = request.mutable_backward();
  return *holder->GetReflection()->MutableMessage(holder,
                                                  holder->GetDescriptor()->FindFieldByName(name));
}

const Message& AnswerField(const Message& holder, const std::string& name) {
  return holder.GetReflection()->GetMessage(holder, holder.GetDescriptor()->FindFieldByName(name));
}

}  // namespace

Axes AxesOf(Role role) { return InfoOf(role).axes; }

const char* NameOf(Role role) { return InfoOf(role).name; }

v1::Tensor& InputField(v1::AttendRequest& request, Role role) {
  return static_cast<v1::Tensor&>(RequestField(request, InfoOf(role).input_of, NameOf(role)));
}

v1::RegionSlice& OutputRegionField(v1::AttendRequest& request, Role role) {
  const std::string name = std::string(NameOf(role)) + "_region";
  return static_cast<v1::RegionSlice&>(RequestField(request, InfoOf(role).output_of, name));
}

const v1::Tensor& OutputField(const Message& answer, Role role) {
  const bool gradient = InfoOf(role).output_of == Pass::kBackward;
  const Message& holder = gradient ? AnswerField(answer, "gradients") : answer;
  return static_cast<const v1::Tensor&>(AnswerField(holder, NameOf(role)));
}

}  // namespace attnd::client
