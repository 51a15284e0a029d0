// What a public routing function does with its arguments in the caller's own file.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/core/routing.hpp>
#include <hmoe/detail/routing/all_gates.hpp>
#include <hmoe/detail/values/any_view.hpp>
#include <hmoe/detail/values/ieee_math.hpp>
#include <hmoe/detail/values/require.hpp>
#include <hmoe/routing/losses.hpp>
#include <hmoe/routing/options.hpp>

namespace hmoe::detail {

/// Called on both sides of the entry points, since the compiled library may have other flags than its user.
inline void require_ieee_math() {
  require(compiled_with_ieee_math(),
          "this program was compiled with a fast-math flag, under which routing gives wrong results; add "
          "-fno-fast-math for the files that include hmoe.");
}

/// A routing's ids of either width, not yet checked.
struct any_ids {
  any_view view;
  const std::int32_t* live_tokens;
};

template <class Id>
any_ids erase_ids(const basic_routing<Id>& choices) {
  static_assert(
      std::is_integral_v<Id> && (sizeof(Id) == sizeof(std::int32_t) || sizeof(Id) == sizeof(std::int64_t)),
      "ids are 32- or 64-bit integers");
  return {choices.ids, choices.live_tokens};
}

/// Two gates need only the shape of the logits.
template <class Gate>
inline constexpr bool reads_logits = !std::is_same_v<Gate, gates::hash> && !std::is_same_v<Gate, gates::zero>;

template <class Gate>
inline constexpr bool is_collective_gate =
    std::is_same_v<Gate, gates::balanced> || std::is_same_v<Gate, gates::expert_choice> ||
    std::is_same_v<Gate, gates::swipe>;

/// Whether a gate or a loss may draw random numbers in training.
template <class Rule>
bool may_draw([[maybe_unused]] const Rule& rule) {
  if constexpr (std::is_same_v<Rule, gates::switch_top_1>)
    return rule.jitter != 0;
  else
    return std::is_same_v<Rule, gates::dense_to_sparse> || std::is_same_v<Rule, gates::gshard> ||
           std::is_same_v<Rule, gates::noisy_top_k> || std::is_same_v<Rule, gates::sparsemixer> ||
           std::is_same_v<Rule, losses::importance_and_load>;
}

inline void check_first_token(int ranks, bool draws, const route_options& options) {
  require(ranks == 1 || !options.training || options.first_token != route_options::unset || !draws,
          "first_token is not set, so every rank would draw the same random numbers; set it to the number of "
          "tokens on the ranks before this one.");
}

}  // namespace hmoe::detail
