#pragma once

#include <array>
#include <span>

namespace attnd {

// The tensors of a request that cross the wire as bytes, in the order of the contract's TensorRole.
enum class Role { kQ, kK, kV, kBias, kMask, kOut, kLse, kDout, kDq, kDk, kDv, kDsinks };

inline constexpr std::array kRoles = {Role::kQ,    Role::kK,   Role::kV,   Role::kBias,
                                      Role::kMask, Role::kOut, Role::kLse, Role::kDout,
                                      Role::kDq,   Role::kDk,  Role::kDv,  Role::kDsinks};

// The field's name in the contract.
constexpr const char* Name(Role role) {
  constexpr std::array kNames = {"q",   "k",    "v",  "bias", "mask", "out",
                                 "lse", "dout", "dq", "dk",   "dv",   "dsinks"};
  return kNames[static_cast<int>(role)];
}

enum class Pass { kForward, kBackward };

// The backward pass reads all that the forward pass reads and writes, and dout.
constexpr std::span<const Role> InputsOf(Pass pass) {
  return std::span(kRoles).first(static_cast<int>(pass == Pass::kForward ? Role::kOut : Role::kDq));
}
constexpr std::span<const Role> OutputsOf(Pass pass) {
  return std::span(kRoles).subspan(InputsOf(pass).size(), pass == Pass::kForward ? 2 : 4);
}
constexpr std::span<const Role> RolesOf(Pass pass) {
  return std::span(kRoles).first(InputsOf(pass).size() + OutputsOf(pass).size());
}
constexpr bool IsInput(Role role, Pass pass) { return role <= InputsOf(pass).back(); }

template <typename T>
class PerRole {
 public:
  T& operator[](Role role) { return values_[static_cast<int>(role)]; }
  const T& operator[](Role role) const { return values_[static_cast<int>(role)]; }

 private:
  std::array<T, kRoles.size()> values_ = {};
};

}  // namespace attnd
