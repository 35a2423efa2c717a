#include "kernels/c/options.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "attnd/kernels/status_macros.h"

namespace attnd::c {
namespace {

using Field = std::variant<bool*, int64_t*, double*, std::optional<double>*, std::vector<int64_t>*,
                           std::vector<float>*>;

std::optional<Field> FieldOf(std::string_view name, Options& options) {
  AttentionOptions& a = options.attention;
  const std::pair<std::string_view, Field> fields[] = {{"scale", &a.scale},
                                                       {"causal", &a.causal},
                                                       {"q_offset", &a.q_offset},
                                                       {"k_offset", &a.k_offset},
                                                       {"window_left", &a.window_left},
                                                       {"window_right", &a.window_right},
                                                       {"sink_tokens", &a.sink_tokens},
                                                       {"softcap", &a.softcap},
                                                       {"alibi_slopes", &a.alibi_slopes},
                                                       {"sinks", &a.sinks},
                                                       {"cu_seqlens_q", &a.cu_seqlens_q},
                                                       {"cu_seqlens_k", &a.cu_seqlens_k},
                                                       {"dropout", &a.dropout},
                                                       {"first_sequence", &a.first_sequence},
                                                       {"first_head", &a.first_head},
                                                       {"value_dim", &a.value_dim},
                                                       {"q_scale", &a.q_scale},
                                                       {"k_scale", &a.k_scale},
                                                       {"v_scale", &a.v_scale},
                                                       {"block_size", &a.block_size},
                                                       {"block_offset", &a.block_offset},
                                                       {"deterministic", &options.deterministic},
                                                       {"kv_lens", &options.kv_lens}};
  for (const auto& [known, field] : fields) {
    if (known == name) return field;
  }
  return std::nullopt;
}

template <typename T>
absl::Status ReadValues(const attnd_option& option, std::vector<T>* to) {
  if (option.integers != nullptr) {
    to->assign(option.integers, option.integers + option.count);
  } else if (option.reals != nullptr && std::is_floating_point_v<T>) {
    to->assign(option.reals, option.reals + option.count);
  } else if (option.count > 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(option.name, ": got ", option.reals != nullptr ? "reals" : "null pointers",
                     ", expected ", std::is_integral_v<T> ? "integers" : "numbers"));
  }
  return absl::OkStatus();
}

template <typename T>
absl::Status ReadValues(const attnd_option& option, T* to) {
  if (option.count != 1) {
    return absl::InvalidArgumentError(
        absl::StrCat(option.name, ": got ", option.count, " values, expected one"));
  }
  std::vector<std::conditional_t<std::is_integral_v<T>, int64_t, double>> values;
  ATTND_RETURN_IF_ERROR(ReadValues(option, &values));
  if constexpr (std::is_same_v<T, bool>)
    ATTND_RETURN_IF_ERROR(CheckRange(option.name, values[0], 0, 1));
  *to = static_cast<T>(values[0]);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Options> ReadOptions(std::span<const attnd_option> given) {
  Options options;
  options.attention.seed = 0;  // Each run brings its own.
  std::vector<Field> seen;
  for (const attnd_option& option : given) {
    if (option.name == nullptr)
      return absl::InvalidArgumentError("an option's name: got null, expected a text");
    const std::optional<Field> field = FieldOf(option.name, options);
    if (!field)
      return absl::UnimplementedError(absl::StrCat("the kernels have no option ", option.name));
    if (std::ranges::find(seen, *field) != seen.end())
      return absl::InvalidArgumentError(absl::StrCat(option.name, ": got two, expected one"));
    seen.push_back(*field);
    ATTND_RETURN_IF_ERROR(
        CheckRange(absl::StrCat("the count of ", option.name), option.count, 0, INT32_MAX));
    ATTND_RETURN_IF_ERROR(std::visit([&](auto* to) { return ReadValues(option, to); }, *field));
  }
  return options;
}

}  // namespace attnd::c
