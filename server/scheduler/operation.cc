#include "server/scheduler/operation.h"

namespace attnd {
namespace {

// A gradient is like its tensor.
Role ShapedLike(Role role) {
  if (role == Role::kDout) return Role::kOut;
  if (role == Role::kDq) return Role::kQ;
  if (role == Role::kDk) return Role::kK;
  return role == Role::kDv ? Role::kV : role;
}

}  // namespace

int64_t Rows::*Rows::AxisOf(Role role) {
  if (role == Role::kDsinks) return &Rows::sequences;
  const Role like = ShapedLike(role);
  return like == Role::kK || like == Role::kV ? &Rows::keys : &Rows::queries;
}

const TensorSpec& Operation::spec(Role role) const {
  const ProblemSpec& inputs = forward_->spec();
  switch (ShapedLike(role)) {
    case Role::kQ:
      return inputs.q;
    case Role::kK:
      return inputs.k;
    case Role::kV:
      return inputs.v;
    case Role::kBias:
      return inputs.bias.value();
    case Role::kMask:
      return inputs.mask.value();
    case Role::kOut:
      return forward_->out_spec();
    case Role::kLse:
      return forward_->lse_spec();
    default:
      return backward_->dsinks_spec();
  }
}

int64_t Operation::bytes(Role role) const {
  if (role == Role::kDsinks) return backward_->bytes().dsinks;
  const TensorBytes& all = forward_->bytes();
  const int64_t by_role[] = {all.q, all.k, all.v, all.bias, all.mask, all.out, all.lse};
  return by_role[static_cast<int>(ShapedLike(role))];
}

int64_t Operation::row_bytes(Role role) const {
  if (role == Role::kBias || role == Role::kMask) return 0;
  const auto& [dtype, shape] = spec(role);
  const bool has_dim = role != Role::kLse && role != Role::kDsinks;
  return SizeOf(dtype) * shape.back() * (has_dim ? shape[shape.size() - 2] : 1);
}

int64_t Operation::input_bytes() const {
  return backward_ != nullptr ? backward_->bytes().inputs() : forward_->bytes().inputs();
}

int64_t Operation::output_bytes() const {
  return backward_ != nullptr ? backward_->bytes().outputs() : forward_->bytes().outputs();
}

}  // namespace attnd
