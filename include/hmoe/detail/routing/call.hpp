// The checked arguments of a routing call, in the form that bodies read.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include <hmoe/core/routing.hpp>
#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/routing/draws.hpp>
#include <hmoe/detail/routing/token.hpp>
#include <hmoe/routing/options.hpp>

namespace hmoe::detail {

template <class Backend, class T>
void check_scalar(Backend& backend, const char* name, T* pointer) {
  check_view(backend, name, vector_view<T>{pointer, 1}, 1);
}

/// As `check_view`, but an empty view means "none".
template <class Backend, class T>
void check_optional(Backend& backend, const char* name, vector_view<T> view, std::int64_t size) {
  if (view.data != nullptr || view.size != 0) check_view(backend, name, view, size);
}

inline void require_ieee_math() {
  require(compiled_with_ieee_math(),
          "this program was compiled with a fast-math flag, under which routing gives wrong results; add "
          "-fno-fast-math for the files that include hmoe.");
}

inline void require_finite(const char* name, double value) {
  require(std::isfinite(value), name, " is ", value, "; it must be finite.");
}

inline void require_between(const char* name, double value, double least, double most) {
  require(least <= value && value <= most, name, " is ", value, "; it must be from ", least, " to ", most,
          ".");
}

template <class Enum>
void require_enumerator(const char* name, Enum value, Enum last) {
  require_in_range(name, static_cast<std::int64_t>(value), 0, static_cast<std::int64_t>(last));
}

template <class Backend, class Id>
void check_ids(Backend& backend, const basic_routing<Id>& choices) {
  require_in_range("k (the columns of routing.ids)", choices.ids.columns, 1, limits::top_k);
  require_in_range("the number of tokens", choices.ids.rows, 0, limits::rows / choices.ids.columns);
  check_view(backend, "routing.ids", choices.ids);
  if (choices.live_tokens != nullptr) check_scalar(backend, "routing.live_tokens", choices.live_tokens);
}

template <class Backend, class Id>
void check_choices(Backend& backend, const basic_routing<Id>& choices) {
  check_ids(backend, choices);
  check_view(backend, "routing.weights", choices.weights, choices.ids.rows, choices.ids.columns);
  check_apart("routing.ids", choices.ids, "routing.weights", choices.weights);
}

template <class Id>
HMOE_HOST_DEVICE bool is_live(const basic_routing<Id>& choices, std::int64_t token) {
  return choices.live_tokens == nullptr || token < *choices.live_tokens;
}

struct gate_call {
  any_matrix logits;
  routing choices;
  route_options options;
  std::int32_t experts;

  HMOE_HOST_DEVICE std::int64_t tokens() const { return choices.ids.rows; }
  HMOE_HOST_DEVICE std::int32_t k() const { return static_cast<std::int32_t>(choices.ids.columns); }
  HMOE_HOST_DEVICE bool is_real(std::int64_t token) const {
    return is_live(choices, token) && (options.mask.data == nullptr || options.mask[token] != 0);
  }
  /// For steps that give a token one thread. Those of `for_each_token` ask the token.
  HMOE_HOST_DEVICE bool has_nan_logit(std::int64_t token) const {
    bool found = false;
    for (std::int32_t e = 0; e < experts; ++e) found |= !is_number(logits.read(token, e));
    return found;
  }
  HMOE_HOST_DEVICE token_draws draws(std::int64_t token) const {
    const std::uint64_t step = options.step + (options.step_offset == nullptr ? 0 : *options.step_offset);
    return {options.seed, step, static_cast<std::uint64_t>(options.first_token) + token};
  }
  /// `longest` is the most elements in a short row, if that is more than k.
  token_work work(std::int64_t longest = 0) const {
    return {.tokens = tokens(),
            .experts = experts,
            .k = k(),
            .longest_short_row = larger(k(), static_cast<std::int32_t>(longest))};
  }

  /// A token with a NaN logit gets NaN weights, so that a diverged router shows.
  template <class Token, class Ids, class Weights>
  HMOE_DETAIL_LANES void write(Token& token, const Ids& ids, const Weights& weights) const {
    token.store_choices(choices.ids.row(token.index()), ids);
    float* const to = choices.weights.row(token.index());
    if (token.saw_nan()) {
      token.store_choices(to, token.map([](auto id) { return where(id < 0, 0.0F, +float_nan); }, ids));
    } else {
      token.store_choices(to, weights);
    }
  }
  HMOE_HOST_DEVICE void write(std::int64_t token, std::int64_t choice, std::int32_t id, float weight) const {
    choices.ids(token, choice) = id;
    choices.weights(token, choice) = weight;
  }
};

struct gradient_call : gate_call {
  matrix_view<const float> weights_gradient;
  any_matrix logits_gradient;
};

/// Gates that need only the shape of the logits specialise this.
template <class Gate>
inline constexpr bool reads_logits = true;

template <class Backend, element T>
gate_call checked_call(Backend& backend, matrix_view<T> logits, const routing& choices,
                       const route_options& options, bool with_logits = true) {
  require_ieee_math();
  require_in_range("experts (the columns of logits)", logits.columns, 1, limits::experts);
  check_choices(backend, choices);
  require(logits.rows == choices.ids.rows, "logits has ", logits.rows, " rows, but routing.ids has ",
          choices.ids.rows, "; both need one per token.");
  if (with_logits) {
    check_view(backend, "logits", logits);
    check_apart("logits", logits, "routing.ids", choices.ids);
    check_apart("logits", logits, "routing.weights", choices.weights);
  }
  check_optional(backend, "mask", options.mask, logits.rows);
  check_apart("mask", as_row(options.mask), "routing.ids", choices.ids);
  if (options.step_offset != nullptr) check_scalar(backend, "step_offset", options.step_offset);
  require(options.first_token >= 0, "first_token is ", options.first_token, "; it must not be negative.");
  return {erase_type(logits), choices, options, static_cast<std::int32_t>(logits.columns)};
}

template <class Backend, element T, element G>
any_matrix checked_logit_gradient(Backend& backend, matrix_view<T> logits, matrix_view<G> gradient) {
  static_assert(!std::is_const_v<G>, "logits_gradient is written");
  check_view(backend, "logits_gradient", gradient, logits.rows, logits.columns);
  if (logits.data != nullptr) check_apart("logits", logits, "logits_gradient", gradient);
  return erase_type(gradient);
}

inline void require_distinct_choices(const gate_call& call) {
  require(call.k() <= call.experts, "k (the columns of routing.ids) is ", call.k(), ", but there are only ",
          call.experts, " experts.");
}

inline void require_k(const gate_call& call, const char* gate, std::int32_t k) {
  require_distinct_choices(call);
  require(call.k() == k, "k (the columns of routing.ids) is ", call.k(), "; the ", gate, " gate needs ", k,
          ".");
}

/// Gives the experts in each group.
inline std::int32_t checked_group_width(const gate_call& call, const char* name, std::int64_t groups) {
  require_in_range(name, groups, 1, call.experts);
  require(call.experts % groups == 0, name, " is ", groups, ", which does not divide the ", call.experts,
          " experts.");
  return static_cast<std::int32_t>(call.experts / groups);
}

}  // namespace hmoe::detail
