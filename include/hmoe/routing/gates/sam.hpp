/// @file
/// The SAM (switch and mixture) gate and its alignment loss.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/tally.hpp>

namespace hmoe {
namespace gates {

/// Takes the run of experts with the largest sum of probabilities, then its top k. Weights are the
/// probabilities.
struct sam {
  std::int32_t groups = 1;  ///< Equal runs of consecutive experts; usually one per rank.
};

}  // namespace gates

namespace losses {

/// The sum, over tokens and the experts outside their group, of `max(0, p - p of the k-th choice)`.
struct alignment {
  gates::sam gate{};
};

}  // namespace losses

namespace detail {

struct sam_rule {
  std::int32_t width;

  std::int64_t fingerprint(const gate_call& call) const {
    return fingerprint_of(call.experts, width, call.k());
  }

  /// The first expert of the best group.
  template <class Token, class Row>
  HMOE_DETAIL_LANES std::int32_t best_group(Token& token, const Row& mass) const {
    return width * token.at(largest(token, token.group_sum(mass, width), 1), 0);
  }
  template <class Token, class Row>
  HMOE_DETAIL_LANES auto picks(Token& token, const gate_call& call, const Row& logits,
                               std::int32_t first) const {
    const auto inside = [first, last = first + width](auto e, auto z) {
      return where(e < first, +excluded_key, where(e < last, key_of(z), +excluded_key));
    };
    return token.top(token.map_at(inside, logits), call.k());
  }

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = token.load_logits(call.logits);
    const auto mass = softmax_numerators(token, logits);
    const auto ids = picks(token, call, logits, best_group(token, mass));
    const float divisor = divisor_for(token.sum(unchanged{}, mass));
    call.write(token, ids,
               token.map([divisor](auto part) { return quotient(part, divisor); }, token.lookup(mass, ids)));
  }

  /// Gives `use` the probabilities, how far each outsider's is above the k-th choice's, and that choice.
  template <class Token, class Use>
  HMOE_DETAIL_LANES auto with_excess(Token& token, const gate_call& call, const Use& use) const {
    const auto logits = token.load_logits(call.logits);
    const auto mass = softmax_numerators(token, logits);
    const auto p = normalized(token, mass);
    const std::int32_t first = best_group(token, mass);
    const auto ids = picks(token, call, logits, first);
    const auto excess = [first, last = first + width, bar = token.at(token.lookup(p, ids), call.k() - 1)](
                            auto e, auto share) {
      const auto above = larger(share - bar, 0.0F);
      return where(e < first, above, where(e < last, 0.0F, above));
    };
    return use(p, token.map_at(excess, p), token.at(ids, call.k() - 1));
  }

  template <class Token>
  HMOE_DETAIL_LANES void tally(Token& token, const gate_call& call) const {
    with_excess(token, call, [&](const auto& /*p*/, const auto& excess, std::int32_t /*last*/) {
      tally_exactly(token, 0, token.sum(unchanged{}, excess));
    });
  }

  template <class Token>
  HMOE_DETAIL_LANES auto loss_gradient(Token& token, const gate_call& call) const {
    return with_excess(token, call, [&](const auto& p, const auto& excess, std::int32_t last) {
      const auto active = token.map([](auto above) { return where(above > 0.0F, 1.0F, 0.0F); }, excess);
      const auto slope = [last, count = token.sum(unchanged{}, active)](auto e, auto one) {
        return where(e == last, -count, one);
      };
      return through_softmax(token, p, token.map_at(slope, active));
    });
  }
};

inline sam_rule checked_rule(const gates::sam& gate, const gate_call& call) {
  const std::int32_t width = checked_group_width(call, "groups", gate.groups);
  require(call.k() <= width, "k (the columns of routing.ids) is ", call.k(), ", but each of the ",
          gate.groups, " groups has only ", width, " experts.");
  return {width};
}

template <class Scope>
void route_gate(Scope& scope, const gates::sam& gate, const gate_call& call) {
  choose_with(scope, checked_rule(gate, call), call, gate.groups);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::sam& gate, const gradient_call& call) {
  checked_rule(gate, call);
  differentiate_with(backend, weigh_given_ids{by_probability()}, call);
}

template <class Scope>
void evaluate_loss(Scope& scope, const losses::alignment& loss, const gate_call& call, float* result) {
  scratch_frame frame(backend_in(scope).scratch());
  const loss_totals totals =
      tally_with(scope, frame, checked_rule(loss.gate, call), call, exact_sum_counters, loss.gate.groups);
  run(backend_in(scope), each(1, write_exact_total{totals, false, result}));
}

template <class Scope>
void differentiate_loss(Scope& scope, const losses::alignment& loss, const loss_gradient_call& call) {
  add_gradient_with(scope, checked_rule(loss.gate, call), call, loss.gate.groups);
}

}  // namespace detail
}  // namespace hmoe
