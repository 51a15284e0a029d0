/// @file
/// FasterMoE's gate, which keeps most tokens on their node.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/decimal.hpp>
#include <hmoe/detail/routing/parts.hpp>
#include <hmoe/routing/counts.hpp>

namespace hmoe {
namespace gates {

/// Top 2, weighted by their softmax, while fewer than `floor(share * real tokens)` of this rank's first
/// choices are off its node. Otherwise each token takes its two best on-node experts, and that many off-node
/// first choices, those with the largest logits, replace their tokens' second.
struct topology_aware {
  double share = 0.14;
  /// Optional, `[experts]`: not 0 for those on this node; if fewer than two are, the lowest other ids count
  /// too. By default they follow from the communicator's topology and `placement::even`; with an executor
  /// alone, all are.
  vector_view<const std::int32_t> on_node{};
};

}  // namespace gates

namespace detail {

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
struct leaving_tokens {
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

struct departures {
  std::int32_t staying;
  std::int32_t leaving;
  std::int64_t allowed;
};

struct count_departures {
  leaving_tokens tokens;
  departures* counts;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    if (tokens.is_real(token)) atomic_add(tokens.bin(token) < 0 ? &counts->staying : &counts->leaving, 1);
  }
};

struct allow_departures {
  decimal share;
  departures* counts;
  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    counts->allowed = share.share_of(counts->staying + counts->leaving, 1, false);
  }
};

struct keep_on_node {
  admission<leaving_tokens> verdict;
  matrix_view<std::int32_t> nearby;
  const departures* counts;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    if (counts->leaving < counts->allowed || !verdict.items.is_real(token)) return;
    std::int32_t* const ids = verdict.items.choices.ids.row(token);
    ids[1] = verdict.items.bin(token) >= 0 && verdict.admits(token) ? ids[0] : nearby(token, 1);
    ids[0] = nearby(token, 0);
  }
};

/// Marks this node's experts with steps rather than a copy from the host, which a graph could not replay.
template <class Scope>
const std::int32_t* mark_own_node(Scope& scope, vector_view<std::int32_t> marks) {
  auto& backend = backend_in(scope);
  run(backend, each(marks.size, fill_with<std::int32_t>{marks.data, is_collective<Scope> ? 0 : 1}));
  if constexpr (is_collective<Scope>) {
    const auto& nodes = scope.topology();
    std::int64_t held = 0;
    for (const int rank : nodes.ranks_of(nodes.node_of(scope.rank()))) {
      const std::int64_t first = run_start(marks.size, scope.size(), rank);
      const std::int64_t count = run_start(marks.size, scope.size(), rank + 1) - first;
      run(backend, each(count, fill_with<std::int32_t>{marks.data + first, 1}));
      held += count;
    }
    require(held >= 2, "the topology-aware gate needs 2 experts on each node, but rank ", scope.rank(),
            "'s has ", held, ".");
  }
  return marks.data;
}

template <class Scope>
void route_gate(Scope& scope, const gates::topology_aware& gate, const gate_call& call) {
  auto& backend = backend_in(scope);
  require_k(call, "topology-aware", 2);
  const decimal share = checked_decimal("share", gate.share, 1);
  check_optional(backend, "on_node", gate.on_node, call.experts);

  scratch_frame frame(backend.scratch());
  const leaving_tokens tokens{
      call.choices, gate.on_node.size > 0 ? gate.on_node.data
                                          : mark_own_node(scope, frame.take<std::int32_t>(call.experts))};
  const auto nearby = frame.take_matrix<std::int32_t>(call.tokens(), 2);
  const auto counts = frame.take<departures>(1);
  choose_with(scope, near_and_far_rule{tokens.on_node, nearby}, call);
  clear(backend, counts);
  run(backend, each(call.tokens(), count_departures{tokens, counts.data}),
      each(1, allow_departures{share, counts.data}));
  const auto& this_rank = executor_in(scope);
  const auto verdict =
      admit_best(this_rank, frame, tokens, 1, float_priority_bits, {.stored = &counts.data->allowed});
  run(backend, each(call.tokens(), keep_on_node{verdict, nearby, counts.data}));
  choose_with(scope, weigh_given_ids{by_softmax_of_picks()}, call);
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::topology_aware& /*gate*/, const gradient_call& call) {
  require_k(call, "topology-aware", 2);
  differentiate_final_choices(backend, "topology-aware", call);
}

}  // namespace detail
}  // namespace hmoe
