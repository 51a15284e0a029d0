// The exact end of the balanced assignment: shortest chains of moves, from any prices.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/routing/cheapest_moves.hpp>

namespace hmoe::detail {

/// An expert. One more node, the last, hands out the tokens that remain after equal shares, one to an expert.
struct assignment_node {
  std::int64_t price;
  std::int64_t step;      ///< The last change of price, in the rounds.
  std::int64_t distance;  ///< The cost of the cheapest known chain to here.
  std::int32_t tokens;    ///< For the last node, how many it has handed out.
  std::int32_t previous;  ///< The node before this one on that chain.
  bool settled;
  bool has_extra;
};

struct assignment {
  const std::int64_t* scores;  ///< `[tokens, experts]`
  const std::int32_t* tokens;
  std::int32_t experts;
  std::int32_t* expert_of;
  assignment_node* nodes;

  HMOE_HOST_DEVICE std::int64_t score(std::int64_t token, std::int64_t expert) const {
    return scores[token * experts + expert];
  }
};

/// The exact finish. A team's members share out the nodes; `sync` is their barrier, and `min` is over all of
/// them.
struct even_out {
  assignment state;
  cheapest_moves moves;

  static constexpr std::int64_t unreached = INT64_MAX;

  template <class Team>
  HMOE_HOST_DEVICE void operator()(Team team) const {
    if (*state.tokens == 0) return;
    // An expert's excess never grows, but it may come to hold one of the remaining tokens.
    moves.build(team, state.expert_of, *state.tokens, [this](std::int32_t e) {
      return std::int64_t{larger(state.nodes[e].tokens, *state.tokens / state.experts)} + 1;
    });
    if (team.member() == 0) {
      std::int64_t highest_price = INT64_MIN;
      for (std::int32_t e = 0; e < state.experts; ++e)
        highest_price = larger(highest_price, state.nodes[e].price);
      state.nodes[state.experts] = {};
      state.nodes[state.experts].price = highest_price;
    }
    team.sync();
    for (std::int32_t source = 0; source < state.experts; ++source) {
      while (excess(source) > 0) {
        for (std::int32_t to = find_room(team, source); to != source;) {
          const std::int32_t from = state.nodes[to].previous;
          move(team, from, to);
          to = from;
        }
      }
    }
  }

  HMOE_HOST_DEVICE std::int32_t excess(std::int32_t n) const {
    if (n == state.experts) return state.nodes[n].tokens - *state.tokens % state.experts;
    return state.nodes[n].tokens - *state.tokens / state.experts - (state.nodes[n].has_extra ? 1 : 0);
  }
  /// What a step of a chain costs at today's prices; never negative.
  HMOE_HOST_DEVICE std::int64_t cost(std::int32_t from, std::int32_t to) const {
    const std::int64_t prices = state.nodes[to].price - state.nodes[from].price;
    if (to == state.experts) return state.nodes[from].has_extra ? +unreached : prices;
    if (from == state.experts) return state.nodes[to].has_extra ? prices : +unreached;
    const std::int32_t token = moves.token(from, to);
    return token == cheapest_moves::no_token ? +unreached : prices + moves.loss(token, from, to);
  }

  /// Dijkstra's search for the nearest node with room. Raises the prices of the nodes nearer than that.
  template <class Team>
  HMOE_HOST_DEVICE std::int32_t find_room(Team team, std::int32_t source) const {
    const std::int32_t count = state.experts + 1;
    for (std::int32_t n = team.member(); n < count; n += team.size()) {
      state.nodes[n].distance = n == source ? 0 : +unreached;
      state.nodes[n].settled = n == source;
    }
    std::int32_t nearest = source;
    std::int64_t distance = 0;
    do {
      std::int64_t own_distance = unreached;
      std::int32_t own_nearest = count;
      for (std::int32_t n = team.member(); n < count; n += team.size()) {
        assignment_node& node = state.nodes[n];
        if (node.settled) continue;
        const std::int64_t step = cost(nearest, n);
        if (step != unreached && distance + step < node.distance) {
          node.distance = distance + step;
          node.previous = nearest;
        }
        own_nearest = node.distance < own_distance ? n : own_nearest;
        own_distance = smaller(own_distance, node.distance);
      }
      distance = team.min(own_distance);
      nearest = static_cast<std::int32_t>(team.min(own_distance == distance ? own_nearest : count));
      if (nearest % team.size() == team.member()) state.nodes[nearest].settled = true;
    } while (excess(nearest) >= 0);
    for (std::int32_t n = team.member(); n < count; n += team.size()) {
      if (state.nodes[n].settled) state.nodes[n].price += distance - state.nodes[n].distance;
    }
    return nearest;
  }

  template <class Team>
  HMOE_HOST_DEVICE void move(Team team, std::int32_t from, std::int32_t to) const {
    if (from != state.experts && to != state.experts) {
      const std::int32_t token = moves.move(team, from, to);
      if (team.member() == 0) state.expert_of[token] = to;
    } else {
      team.sync();
    }
    if (team.member() == 0) {
      assignment_node& from_node = state.nodes[from];
      assignment_node& to_node = state.nodes[to];
      if (to == state.experts) from_node.has_extra = true;
      if (from == state.experts) to_node.has_extra = false;
      if (to != state.experts) --from_node.tokens;
      if (from != state.experts) ++to_node.tokens;
    }
    team.sync();
  }
};

/// Evens the shares, given every token at its best expert for the prices and each expert's count.
template <class Backend>
void finish_exactly(Backend& backend, const assignment& state, std::int64_t most_tokens) {
  scratch_frame frame(backend.scratch());
  const cheapest_moves moves(frame, {state.scores, most_tokens, state.experts});
  run(backend, moves.clearing());
  run_as_team(backend, even_out{state, moves});
}

}  // namespace hmoe::detail
