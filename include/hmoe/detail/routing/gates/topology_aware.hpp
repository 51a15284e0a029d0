// The topology-aware gate: a top 2, with a limit on the first choices that leave the node.
#pragma once

#include <cstdint>
#include <span>

#include <hmoe/detail/routing/admission.hpp>
#include <hmoe/detail/routing/decimal.hpp>
#include <hmoe/detail/routing/expert_places.hpp>
#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/topology_aware.hpp>

namespace hmoe::detail {

/// Writes the plain top 2, with their logits as weights, and sets the two best on-node experts aside.
struct near_and_far_rule {
  const std::int32_t* on_node;
  matrix_view<std::int32_t> nearby;

  template <class Token>
  HMOE_DETAIL_LANES void choose(Token& token, const gate_call& call) const {
    const auto logits = token.load(call.logits);  // a NaN must not yet reach the weights, which rank tokens
    const auto keys = keys_of(token, logits);
    const auto ids = token.top(keys, 2);
    call.write(token, ids, token.lookup(logits, ids));
    const auto near_first = [](auto key, auto near) {
      return where(near == 0, +nan_key, larger(key, nan_key + 1));
    };
    token.store_choices(nearby.row(token.index()),
                        token.top(token.map(near_first, keys, token.load_experts(on_node)), 2));
  }
};

/// Tokens whose first choice is off the node, in one bin.
struct off_node_tokens {
  routing choices;
  const std::int32_t* on_node;

  HMOE_HOST_DEVICE std::int64_t size() const { return choices.ids.rows; }
  HMOE_HOST_DEVICE bool is_real(std::int64_t token) const { return choices.ids(token, 0) != no_expert; }
  HMOE_HOST_DEVICE std::int32_t bin(std::int64_t token) const {
    return is_real(token) && on_node[choices.ids(token, 0)] == 0 ? 0 : -1;
  }
  HMOE_HOST_DEVICE std::uint32_t priority(std::int64_t token) const {
    return priority_of(choices.weights(token, 0));
  }
};

struct node_counts {
  std::int32_t on_node;
  std::int32_t off_node;
  std::int64_t allowed;
};

struct count_by_node {
  off_node_tokens tokens;
  node_counts* counts;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    if (tokens.is_real(token)) atomic_add(tokens.bin(token) < 0 ? &counts->on_node : &counts->off_node, 1);
  }
};

struct limit_off_node {
  decimal share;
  node_counts* counts;
  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    counts->allowed = share.share_of(counts->on_node + counts->off_node, 1, false);
  }
};

struct keep_on_node {
  admission<off_node_tokens> admitted;
  matrix_view<std::int32_t> nearby;
  const node_counts* counts;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    if (counts->off_node < counts->allowed || !admitted.items.is_real(token)) return;
    std::int32_t* const ids = admitted.items.choices.ids.row(token);
    ids[1] = admitted.items.bin(token) >= 0 && admitted.admits(token) ? ids[0] : nearby(token, 1);
    ids[0] = nearby(token, 0);
  }
};

/// By slot of one rank. It adds, since a rank may hold an expert twice.
struct mark_held {
  expert_places places;
  int rank;
  std::int32_t* marks;

  HMOE_HOST_DEVICE void operator()(std::int64_t slot) const {
    atomic_add(marks + places.expert(rank, slot), 1);
  }
};

template <class Backend>
const std::int32_t* mark_own_node(const any_scope<Backend>& scope, scratch_frame& frame,
                                  const placement* table, std::int32_t experts) {
  Backend& backend = scope.backend();
  const checked_places held(table, experts, scope.size());
  std::int32_t* const marks = frame.take<std::int32_t>(experts).data;
  run(backend, each(experts, fill_with<std::int32_t>{marks, scope.is_collective() ? 0 : 1}));
  if (!scope.is_collective()) return marks;
  const std::span<const int> node = scope.node_ranks();
  require(!node.empty(), "the topology-aware gate needs on_node, since its scope has no topology().");
  require(held.hold_two_experts(node), "the topology-aware gate needs 2 experts on each node, but rank ",
          scope.rank(), "'s has fewer.");
  const expert_places places = held.on_executor(backend, frame);
  for (const int rank : node) run(backend, each(held.slots_of(rank), mark_held{places, rank, marks}));
  return marks;
}

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::topology_aware& gate, const gate_call& call) {
  Backend& backend = scope.backend();
  require_k(call, "topology-aware", 2);
  const decimal share = checked_decimal("share", gate.share, 1);
  check_optional(backend, "on_node", gate.on_node, call.experts);

  scratch_frame frame(backend.scratch());
  const off_node_tokens tokens{call.choices, gate.on_node.size > 0
                                                 ? gate.on_node.data
                                                 : mark_own_node(scope, frame, gate.placement, call.experts)};
  const auto nearby = frame.take_matrix<std::int32_t>(call.tokens(), 2);
  const auto counts = frame.take<node_counts>(1);
  choose_with(scope, near_and_far_rule{tokens.on_node, nearby}, call);
  clear(backend, counts);
  run(backend, each(call.tokens(), count_by_node{tokens, counts.data}),
      each(1, limit_off_node{share, counts.data}));
  const any_scope<Backend> this_rank(backend);
  const auto admitted =
      admit_best(this_rank, frame, tokens, 1, float_priority_bits, {.stored = &counts.data->allowed});
  run(backend, each(call.tokens(), keep_on_node{admitted, nearby, counts.data}));
  choose_with(scope, weigh_given_ids{by_softmax_of_picks()}, call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::topology_aware& /*gate*/, const gradient_call& call) {
  require_k(call, "topology-aware", 2);
  differentiate_final_choices(backend, "topology-aware", call);
}

}  // namespace hmoe::detail
