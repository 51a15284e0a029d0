// The rule of the SAM gate.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/sam.hpp>

namespace hmoe::detail {

struct sam_rule {
  std::int32_t width;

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
};

inline sam_rule checked_rule(const gates::sam& gate, const gate_call& call) {
  const std::int32_t width = checked_group_width(call, "groups", gate.groups);
  require(call.k() <= width, "k (the columns of routing.ids) is ", call.k(), ", but each of the ",
          gate.groups, " groups has only ", width, " experts.");
  return {width};
}

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::sam& gate, const gate_call& call) {
  choose_with(scope, checked_rule(gate, call), call, gate.groups);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::sam& gate, const gradient_call& call) {
  checked_rule(gate, call);
  differentiate_with(backend, weigh_given_ids{by_probability()}, call);
}

}  // namespace hmoe::detail
