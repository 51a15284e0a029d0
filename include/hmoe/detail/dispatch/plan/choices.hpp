// The user's choices as planning reads them, and the slot that each goes to.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/core/choice_ids.hpp>
#include <hmoe/detail/dispatch/memory/shape.hpp>
#include <hmoe/detail/dispatch/plan/row_samples.hpp>
#include <hmoe/detail/placement/slot_map.hpp>

namespace hmoe::detail {

/// A routing, as a plan reads it.
struct plan_input : choice_ids {
  const float* weights = nullptr;
  std::int64_t weight_stride = 0;
  std::int32_t tag = 0;          // the caller's
  std::int32_t most_tokens = 0;  // of any rank
  // In a graph only: the fingerprints of the dispatcher's placement now, and when the graph was captured.
  const std::uint64_t* current_placement = nullptr;
  std::uint64_t captured_placement = 0;
  // Only if no counts will level the replicas. The ids alone may then be the same at every step.
  const std::byte* first_row = nullptr;
  std::int64_t first_row_bytes = 0;

  /// A graph has one placement's sizes built in. After `set_placement`, all of its ids count as bad.
  HMOE_HOST_DEVICE bool stale() const {
    return current_placement != nullptr && *current_placement != captured_placement;
  }

  HMOE_HOST_DEVICE float weight(std::int64_t i) const { return weights[offset(i, weight_stride)]; }
  HMOE_HOST_DEVICE std::int32_t expert(std::int64_t i) const {
    const std::int32_t chosen = choice_ids::expert(i);
    return stale() ? no_expert : chosen;
  }

  /// It differs from step to step as the first token does.
  HMOE_HOST_DEVICE std::uint64_t first_token_print() const {
    constexpr std::uint32_t odd_multiplier = 0x9e3779b1;
    std::uint32_t print = 0;
    for (std::int32_t j = 0; j < k; ++j) {
      print = print * odd_multiplier + static_cast<std::uint32_t>(id(j));
      if (first_row != nullptr) print += bits_as<std::uint32_t>(weight(j));
    }
    return first_row == nullptr ? print : mix_samples<2>(print, first_row, first_row_bytes);
  }
};

/// What a rank plans with when it refuses its own input.
inline plan_input no_choices(const dispatch_shape& shape, std::int64_t most_tokens) {
  plan_input none{{.k = shape.k, .experts = static_cast<std::int32_t>(shape.options.experts)}};
  none.most_tokens = static_cast<std::int32_t>(most_tokens);
  return none;
}

/// Stands for a sender that is no nearer to one replica than to another.
inline constexpr int every_rank = -1;

/// Picks among an expert's replicas with no word from other ranks. The nearest take the sender's tokens in
/// turn: those on its own rank, or else in its node, or else all. Where they start depends on the expert, the
/// sender and its first token, so that steps of one token spread too.
struct nearest_replica {
  static constexpr int in_other_node = 2;

  slot_map map;
  int sender;

  HMOE_HOST_DEVICE int distance(std::int32_t replica) const {
    const int rank = map.rank_of(map.replica_slot[replica]);
    if (sender == every_rank || rank == sender) return 0;
    return map.node_of[rank] == map.node_of[sender] ? 1 : in_other_node;
  }

  /// Gives an index of `slot_map::replica_slot`.
  HMOE_HOST_DEVICE std::int32_t operator()(const plan_input& choices, std::int64_t i,
                                           expert_slots slots) const {
    int least = distance(slots.first);
    std::uint32_t nearest = 0;
    for (std::int32_t replica = slots.first; replica < slots.first + slots.replicas; ++replica) {
      const int own = distance(replica);
      nearest = (own < least ? 0 : nearest) + (own <= least ? 1 : 0);
      least = smaller(least, own);
    }
    const auto start = static_cast<std::uint32_t>(mix(choices.first_token_print(), slots.first)) / 2;
    std::uint32_t turn = (start + larger(sender, 0) + choices.token_of(i)) % larger(nearest, 1U);
    std::int32_t replica = slots.first;
    while (distance(replica) != least || turn-- > 0) ++replica;
    return replica;
  }
};

/// A choice, but for its ordinal. `pick` is a rule such as `nearest_replica`.
template <class Pick>
HMOE_HOST_DEVICE choice_record record_of(const plan_input& choices, std::int64_t i, const Pick& pick) {
  const float weight = choices.weights == nullptr ? 0 : choices.weight(i);
  const std::int32_t expert = choices.expert(i);
  if (expert == no_expert) return {choices.is_bad(i) ? +address::failed : +address::nowhere};
  const expert_slots slots = pick.map.experts[expert];
  const std::int32_t slot =
      slots.replicas == 1 ? slots.first : pick.map.replica_slot[pick(choices, i, slots)];
  const std::int32_t owner = pick.map.rank_of(slot);
  return {owner, slot - owner * pick.map.slots_per_rank, 0, weight};
}

}  // namespace hmoe::detail
