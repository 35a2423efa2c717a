// The table of tensor roles. A role says which tensor of a request is meant, such as q or dv.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace attnd {

enum class Role {
  kQ,
  kK,
  kV,
  kBias,
  kMask,
  kOut,
  kLse,
  kDout,
  kDq,
  kDk,
  kDv,
  kDsinks,
  kDlse,
  kDbias,
  kKeyRanges,
  kBlockMask,
  kKeyIndices
};
enum class Pass { kForward, kBackward };

// What a pass does with a tensor.
enum class Use { kNone, kInput, kOutput };

// How far a request has come along each kind of row, counted over all its sequences.
struct Rows {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t sequences = 0;
};

struct RoleInfo {
  Role role;
  const char* name;  // The tensor's field in the contract.
  Use forward, backward;
  Role shaped_like;  // The tensor whose dtype and shape this one has.
  // The tensor arrives or leaves in rows of this kind. Null means that it does so whole.
  int64_t Rows::*rows;
  int row_axes;  // How many of the last axes make up one row: 2 for [heads, dim].
};

// clang-format off
inline constexpr RoleInfo kRoles[] = {
    // role         name      forward       backward      shaped_like    rows       row_axes
    {Role::kQ,      "q",      Use::kInput,  Use::kInput,  Role::kQ,      &Rows::queries,   2},
    {Role::kK,      "k",      Use::kInput,  Use::kInput,  Role::kK,      &Rows::keys,      2},
    {Role::kV,      "v",      Use::kInput,  Use::kInput,  Role::kV,      &Rows::keys,      2},
    {Role::kBias,   "bias",   Use::kInput,  Use::kInput,  Role::kBias,   nullptr,          0},
    {Role::kMask,   "mask",   Use::kInput,  Use::kInput,  Role::kMask,   nullptr,          0},
    {Role::kOut,    "out",    Use::kOutput, Use::kInput,  Role::kOut,    &Rows::queries,   2},
    {Role::kLse,    "lse",    Use::kOutput, Use::kInput,  Role::kLse,    &Rows::queries,   1},
    {Role::kDout,   "dout",   Use::kNone,   Use::kInput,  Role::kOut,    &Rows::queries,   2},
    {Role::kDq,     "dq",     Use::kNone,   Use::kOutput, Role::kQ,      &Rows::queries,   2},
    {Role::kDk,     "dk",     Use::kNone,   Use::kOutput, Role::kK,      &Rows::keys,      2},
    {Role::kDv,     "dv",     Use::kNone,   Use::kOutput, Role::kV,      &Rows::keys,      2},
    {Role::kDsinks, "dsinks", Use::kNone,   Use::kOutput, Role::kDsinks, &Rows::sequences, 1},
    {Role::kDlse,   "dlse",   Use::kNone,   Use::kInput,  Role::kDlse,   &Rows::queries,   1},
    {Role::kDbias,  "dbias",  Use::kNone,   Use::kOutput, Role::kDbias,  nullptr,          0},
    {Role::kKeyRanges, "key_ranges", Use::kInput, Use::kInput, Role::kKeyRanges, &Rows::queries, 1},
    {Role::kBlockMask, "block_mask", Use::kInput, Use::kInput, Role::kBlockMask, nullptr, 0},
    {Role::kKeyIndices, "key_indices", Use::kInput, Use::kInput, Role::kKeyIndices,
     &Rows::queries, 2},
};
// clang-format on

constexpr const RoleInfo& InfoOf(Role role) { return kRoles[static_cast<int>(role)]; }
static_assert(std::ranges::all_of(kRoles,
                                  [](const RoleInfo& row) { return &InfoOf(row.role) == &row; }));

constexpr const char* Name(Role role) { return InfoOf(role).name; }
constexpr Use UseOf(Role role, Pass pass) {
  return pass == Pass::kForward ? InfoOf(role).forward : InfoOf(role).backward;
}
constexpr bool IsInput(Role role, Pass pass) { return UseOf(role, pass) == Use::kInput; }

// The roles that have one use in one pass, in the order of the table.
class RoleList {
 public:
  constexpr RoleList(Pass pass, Use use) {
    for (const RoleInfo& info : kRoles) {
      if (UseOf(info.role, pass) == use) roles_[size_++] = info.role;
    }
  }
  constexpr const Role* begin() const { return roles_.data(); }
  constexpr const Role* end() const { return roles_.data() + size_; }

 private:
  std::array<Role, std::size(kRoles)> roles_ = {};
  size_t size_ = 0;
};
constexpr RoleList InputsOf(Pass pass) { return {pass, Use::kInput}; }
constexpr RoleList OutputsOf(Pass pass) { return {pass, Use::kOutput}; }

// Holds one value for each role.
template <typename T>
class PerRole {
 public:
  T& operator[](Role role) { return values_[static_cast<int>(role)]; }
  const T& operator[](Role role) const { return values_[static_cast<int>(role)]; }

 private:
  std::array<T, std::size(kRoles)> values_ = {};
};

}  // namespace attnd
