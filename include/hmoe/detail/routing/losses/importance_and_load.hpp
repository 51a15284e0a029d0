// The rule of the noisy top-k gate's loss.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gates/noisy_top_k.hpp>
#include <hmoe/detail/routing/tally.hpp>
#include <hmoe/routing/losses.hpp>

namespace hmoe::detail {

/// Tallies each expert's importance, and then its load.
struct importance_rule {
  noisy_rule gate;
  const float* slopes = nullptr;

  static std::int64_t fingerprint(const gate_call& call) {
    return fingerprint_of(call.k(), call.options.training);
  }

  HMOE_HOST_DEVICE static bool load_is_smooth(const gate_call& call) {
    return call.options.training && call.k() < call.experts;
  }

  /// How many spreads each clean logit lies above the noisy one it must beat: for a picked expert the
  /// (k + 1)-th largest, and otherwise the k-th.
  template <class Token, class Row, class Ids>
  HMOE_DETAIL_LANES auto margins(Token& token, const gate_call& call, const Row& noisy, const Ids& top_ids,
                                 const Row& picked) const {
    const auto cutoffs = token.lookup(noisy, top_ids);
    return token.map(
        [outside = token.at(cutoffs, call.k() - 1), inside = token.at(cutoffs, call.k())](auto z, auto spread,
                                                                                          auto is_picked) {
          return quotient(z - where(is_picked > 0.0F, inside, outside), spread);
        },
        token.load_logits(call.logits), gate.spreads(token), picked);
  }

  template <class Token>
  HMOE_DETAIL_LANES void tally(Token& token, const gate_call& call) const {
    const auto noisy = gate.noisy(token, call);
    const auto ids = largest(token, noisy, call.k());
    tally_shares(token, 0, token.scatter(ids, by_softmax_of_picks().weights(token, noisy, ids)));
    auto load = token.scatter(ids, token.per_choice(1.0F));
    if (load_is_smooth(call)) {
      load = token.map([](auto u) { return normal_below(u); },
                       margins(token, call, noisy, largest(token, noisy, call.k() + 1), load));
    }
    tally_shares(token, call.experts, load);
  }

  template <class Token>
  HMOE_DETAIL_LANES auto loss_gradient(Token& token, const loss_gradient_call& call) const {
    const auto noisy = gate.noisy(token, call);
    const auto ids = largest(token, noisy, call.k());
    auto of_noisy =
        by_softmax_of_picks().gradient(token, noisy, ids, token.lookup(token.load_experts(slopes), ids));
    auto of_clean = token.per_expert(0.0F);
    auto of_spreads = of_clean;
    if (load_is_smooth(call)) {
      const auto top_ids = largest(token, noisy, call.k() + 1);
      const auto picked = token.scatter(ids, token.per_choice(1.0F));
      const auto u = margins(token, call, noisy, top_ids, picked);
      of_clean = token.map([](auto margin, auto spread,
                              auto slope) { return quotient(times(slope, normal_density(margin)), spread); },
                           u, gate.spreads(token), token.load_experts(slopes + call.experts));
      of_spreads = token.map(
          [](auto g, auto margin) { return where(g == 0.0F, 0.0F, times(0.0F - g, margin)); }, of_clean, u);
      const float of_inside = sum_of_products(token, of_clean, picked);
      const float of_outside = token.sum(unchanged{}, of_clean) - of_inside;
      of_noisy = token.map_at(
          [=, last = token.at(top_ids, call.k() - 1), next = token.at(top_ids, call.k())](auto e, auto g) {
            return g - where(e == last, of_outside, where(e == next, of_inside, 0.0F));
          },
          of_noisy);
    }
    if (call.options.training && gate.noise_gradient.data != nullptr) {
      add_to(token, gate.noise_gradient, gate.to_noise_logits(token, call, of_noisy, of_spreads),
             call.coefficient);
    }
    return token.map([](auto a, auto b) { return a + b; }, of_noisy, of_clean);
  }
};

/// The sample variance of tallied shares over their squared mean, as FastMoE has it.
struct variation {
  const std::int64_t* tallies;
  std::int32_t experts;
  double mean = 0;
  double scale = 0;  ///< What the sum of squared deviations is multiplied by.
  double value = 0;

  HMOE_HOST_DEVICE variation(const std::int64_t* of_experts, std::int32_t count)
      : tallies(of_experts), experts(count) {
    for (std::int32_t e = 0; e < experts; ++e) mean += share_total(tallies[e]);
    mean /= experts;
    if (experts == 1 || mean == 0) return;
    scale = 1 / (mean * mean * (experts - 1));
    for (std::int32_t e = 0; e < experts; ++e)
      value = multiply_add(deviation(e) * scale, deviation(e), value);
  }
  HMOE_HOST_DEVICE double deviation(std::int32_t e) const { return share_total(tallies[e]) - mean; }
  HMOE_HOST_DEVICE double slope(std::int32_t e) const {
    return mean == 0 ? 0 : 2 * multiply_add(deviation(e), scale, -value / (mean * experts));
  }
};

/// Writes the loss, or its slopes in importance and load.
struct finish_variation {
  loss_totals totals;
  std::int32_t experts;
  float* loss;
  float* slopes;

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    const variation importance(totals.counters, experts);
    const variation load(totals.counters + experts, experts);
    if (loss != nullptr) *loss = totals.result(importance.value + load.value);
    for (std::int32_t e = 0; slopes != nullptr && e < experts; ++e) {
      slopes[e] = totals.result(importance.slope(e));
      slopes[experts + e] = totals.result(load.slope(e));
    }
  }
};

template <class Backend>
void measure_variation(const any_scope<Backend>& scope, const noisy_rule& gate, const gate_call& call,
                       float* loss, float* slopes) {
  scratch_frame frame(scope.backend().scratch());
  const loss_totals totals =
      tally_with(scope, frame, importance_rule{gate}, call, 2 * std::int64_t{call.experts}, call.k() + 1);
  run(scope.backend(), each(1, finish_variation{totals, call.experts, loss, slopes}));
}

template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::importance_and_load& loss,
                   const gate_call& call, float* result) {
  measure_variation(scope, checked_rule(scope.backend(), loss.gate, call), call, result, nullptr);
}

template <class Backend>
void differentiate_loss(const any_scope<Backend>& scope, const losses::importance_and_load& loss,
                        const loss_gradient_call& call) {
  const noisy_rule gate = checked_rule(scope.backend(), loss.gate, call);
  scratch_frame frame(scope.backend().scratch());
  float* const slopes = frame.take<float>(2 * std::int64_t{call.experts}).data;
  measure_variation(scope, gate, call, nullptr, slopes);
  add_gradient_with(scope, importance_rule{gate, slopes}, call, call.k() + 1);
}

}  // namespace hmoe::detail
