// The checked arguments of a routing call, in the form that bodies read.
#pragma once

#include <cstdint>

#include <hmoe/core/routing.hpp>
#include <hmoe/detail/routing/draws.hpp>
#include <hmoe/detail/routing/token.hpp>
#include <hmoe/routing/options.hpp>

namespace hmoe::detail {

struct gate_call {
  any_matrix logits;
  routing choices;
  route_options options;
  std::int32_t experts;

  HMOE_HOST_DEVICE std::int64_t tokens() const { return choices.ids.rows; }
  HMOE_HOST_DEVICE std::int32_t k() const { return static_cast<std::int32_t>(choices.ids.columns); }
  HMOE_HOST_DEVICE bool is_real(std::int64_t token) const {
    return (choices.live_tokens == nullptr || token < *choices.live_tokens) &&
           (options.mask.data == nullptr || options.mask[token] != 0);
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

struct loss_gradient_call : gate_call {
  float coefficient;
  any_matrix logits_gradient;
};

}  // namespace hmoe::detail
