// Sums over tokens, kept in integers so that they are the same in any order and on any number of ranks.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/exchange_check.hpp>
#include <hmoe/detail/routing/gate_parts.hpp>

namespace hmoe::detail {

/// A share from 0 to 1 is tallied in steps of 2^-30, the finest that fits 32 bits.
inline constexpr float share_steps = 0x1p30F;

template <class Token, class Row>
HMOE_DETAIL_LANES void tally_shares(Token& token, std::int64_t first, const Row& shares) {
  token.tally(
      first, token.map([](auto share) { return truncate_to_int(fused(share, +share_steps, 0.5F)); }, shares));
}

HMOE_HOST_DEVICE inline double share_total(std::int64_t tally) {
  return static_cast<double>(tally) / share_steps;
}

/// A float of any size is tallied exactly, in one counter for each run of 8 exponents.
inline constexpr int exponents_per_counter = 8;
inline constexpr int exact_sum_counters = 256 / exponents_per_counter;

/// `value` is not negative or NaN.
template <class Token>
HMOE_DETAIL_LANES void tally_exactly(Token& token, std::int64_t first, float value) {
  constexpr std::uint32_t leading_one = 1U << float_mantissa_bits;
  const std::uint32_t bits = bits_as<std::uint32_t>(value) & float_magnitude_mask;
  const std::uint32_t exponent = bits >> float_mantissa_bits;
  if (exponent == 0) return;
  const std::int64_t mantissa = (bits % leading_one) + leading_one;
  token.tally_one(first + exponent / exponents_per_counter, mantissa << (exponent % exponents_per_counter));
}

/// Infinite if a term was, or came within 2^8 of it.
HMOE_HOST_DEVICE inline double exact_total(const std::int64_t* counters) {
  if (counters[exact_sum_counters - 1] != 0) return float_infinity;
  double total = 0;
  double unit = 0x1p-150;  // the last place of a float whose exponent field is 0
  for (int i = 0; i < exact_sum_counters; ++i, unit *= 1 << exponents_per_counter)
    total += static_cast<double>(counters[i]) * unit;
  return total;
}

/// Fused explicitly, so that every compiler rounds alike.
HMOE_HOST_DEVICE inline double multiply_add(double a, double b, double c) { return ::fma(a, b, c); }

/// The tallies of every real token in the scope.
struct loss_totals {
  const std::int64_t* counters;
  const std::int64_t* real_tokens;
  const std::int64_t* nan_tokens;
  exchange_check check;

  /// `value`, or NaN if a token had a NaN logit, which the integer counters cannot hold, or if the
  /// ranks' sums are unsound.
  HMOE_HOST_DEVICE float result(double value) const {
    return *nan_tokens == 0 && !check.failed() ? static_cast<float>(value) : +float_nan;
  }
  /// What to divide by for a mean over tokens.
  HMOE_HOST_DEVICE double tokens() const {
    return static_cast<double>(larger<std::int64_t>(*real_tokens, 1));
  }
};

template <class Rule>
struct tally_tokens {
  static constexpr bool is_latency_critical = false;
  Rule rule;
  gate_call call;
  std::int64_t token_counter;  ///< The next counts those with a NaN logit.

  template <class Token>
  HMOE_DETAIL_LANES void operator()(Token& token) const {
    if (!call.is_real(token.index())) return;
    token.tally_one(token_counter, 1);
    rule.tally(token, call);
    if (token.saw_nan()) token.tally_one(token_counter + 1, 1);
  }
};

/// Calls `rule.tally(token, call)`, which adds to `counters` counters, on real tokens. After those come the
/// counts of real and NaN tokens, and `rule.fingerprint(call)`, of the options that ranks must agree on.
template <class Backend, class Rule>
loss_totals tally_with(const any_scope<Backend>& scope, scratch_frame& frame, const Rule& rule,
                       const gate_call& call, std::int64_t counters, std::int64_t longest_short_row = 0) {
  Backend& backend = scope.backend();
  token_work work = call.work(longest_short_row);
  work.tallies = frame.take_matrix<std::int64_t>(tally_stripes(backend), counters + 3);
  clear(backend, vector_view{work.tallies.data, work.tallies.rows * work.tallies.columns});
  for_each_token(backend, work, tally_tokens<Rule>{rule, call, counters});
  const vector_view<std::int64_t> totals{work.tallies.data, work.tallies.columns};
  run(backend, each(totals.size, sum_columns<std::int64_t>{work.tallies, totals.data}));
  const exchange_check check =
      sum_with_same_options(scope, totals, rule.fingerprint(call), "the loss, its options or k");
  return {totals.data, totals.data + counters, totals.data + counters + 1, check};
}

/// Writes the total of an exact tally, or its mean over tokens.
struct write_exact_total {
  loss_totals totals;
  bool mean;
  float* loss;

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    *loss = totals.result(exact_total(totals.counters) / (mean ? totals.tokens() : 1));
  }
};

template <class Token, class Row>
HMOE_DETAIL_LANES void add_to(Token& token, const any_matrix& matrix, const Row& values, float factor) {
  token.store(matrix, token.map([factor](auto old, auto value) { return fused(value, factor, old); },
                                token.load(matrix), values));
}

template <class Rule>
struct add_loss_gradient {
  static constexpr bool is_latency_critical = false;
  Rule rule;
  loss_gradient_call call;

  template <class Token>
  HMOE_DETAIL_LANES void operator()(Token& token) const {
    if (!call.is_real(token.index())) return;
    add_to(token, call.logits_gradient, showing_nan(token, rule.loss_gradient(token, call)),
           call.coefficient);
  }
};

/// Adds `coefficient * rule.loss_gradient(token, call)` to each real token's logit gradient.
template <class Backend, class Rule>
void add_gradient_with(const any_scope<Backend>& scope, const Rule& rule, const loss_gradient_call& call,
                       std::int64_t longest_short_row = 0) {
  for_each_token(scope.backend(), call.work(longest_short_row), add_loss_gradient<Rule>{rule, call});
}

}  // namespace hmoe::detail
