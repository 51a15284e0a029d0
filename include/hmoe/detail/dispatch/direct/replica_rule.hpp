// Which replica of its expert a choice goes to, where the ranks cannot first compare their loads.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/direct/packets.hpp>
#include <hmoe/detail/placement/slot_map.hpp>

namespace hmoe::detail {

/// Stands for a sender that is no nearer to one replica than to another.
inline constexpr int every_rank = -1;

/// The nearest replicas take the sender's tokens in turn: those on its own rank, or else in its node, or else
/// all. Each rank and expert starts with another. Gives a slot.
HMOE_HOST_DEVICE inline std::int32_t nearest_replica(const slot_map& map, std::int32_t expert, int sender,
                                                     std::int32_t token) {
  const std::int32_t* const slots = map.replica_slot + map.first_replica[expert];
  const std::int32_t replicas = map.first_replica[expert + 1] - map.first_replica[expert];
  if (replicas == 1) return slots[0];
  const auto distance = [&](std::int32_t slot) {
    const int rank = map.slot_rank[slot];
    if (sender == every_rank || rank == sender) return 0;
    return map.node_first[rank] == map.node_first[sender] ? 1 : 2;
  };
  int least = distance(slots[0]);
  std::int32_t nearest = 0;
  for (std::int32_t i = 0; i < replicas; ++i) {
    if (distance(slots[i]) < least) nearest = 0;
    least = smaller(least, distance(slots[i]));
    if (distance(slots[i]) == least) ++nearest;
  }
  std::uint32_t turn = (static_cast<std::uint32_t>(mix(0, expert)) / 2 + larger(sender, 0) + token) % nearest;
  std::int32_t i = 0;
  while (distance(slots[i]) != least || turn-- > 0) ++i;
  return slots[i];
}

/// By choice: finds its slot, or notes that it has none.
struct find_slots {
  plan_input choices;
  slot_map map;
  int sender;
  plan_notes* notes;
  packet_record* records;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int32_t expert = expert_key{choices, notes}(i);
    if (expert == no_expert) {
      records[i] = {choices.is_bad(i) ? +address::failed : +address::nowhere};
      // Few are dropped, so this counts down from all.
      if (i < choices.live_size()) atomic_add(&notes->kept, -1);
      return;
    }
    const std::int32_t slot = nearest_replica(map, expert, sender, choices.token_of(i));
    const std::int32_t owner = map.slot_rank[slot];
    records[i] = {owner, slot - map.first_slot[owner], choices.weight(i)};
  }
};

}  // namespace hmoe::detail
