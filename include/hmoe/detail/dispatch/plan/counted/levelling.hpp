// Splits each expert's rows among its replicas so that the ranks end up level.
//
// Every row first counts for its nearest replica. Once the ranks have added up those loads, each works out
// the same quota for every replica, moving rows only off ranks that are above the mean. The rows past a quota
// then go to the replicas that have room, and those from other nodes are the first to go.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/memory/workspace.hpp>
#include <hmoe/detail/dispatch/plan/choices.hpp>

namespace hmoe::detail {

/// As a ranking key: the cell that a choice's load counts in. There is one for each rank's experts that have
/// no replicas, and then two for each replica: for rows from its own node, and from others.
struct load_cell {
  plan_input choices;
  nearest_replica nearest;

  HMOE_HOST_DEVICE static std::int32_t of(const slot_map& map, std::int32_t replica) {
    return map.ranks + 2 * replica;
  }
  HMOE_HOST_DEVICE static std::int32_t of(const nearest_replica& nearest, std::int32_t replica) {
    return of(nearest.map, replica) + (nearest.distance(replica) == nearest_replica::in_other_node ? 1 : 0);
  }

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t expert = choices.expert(i);
    if (expert == no_expert) return -1;
    const expert_slots slots = nearest.map.experts[expert];
    return slots.replicas == 1 ? nearest.map.rank_of(slots.first) : of(nearest, nearest(choices, i, slots));
  }
};

struct replica_loads {
  slot_map map;
  const std::int32_t* totals;  // by cell, over all ranks
  std::int32_t* rank_loads;
  std::int32_t* quotas;  // by replica

  HMOE_HOST_DEVICE std::int32_t demand(std::int32_t replica) const {
    return saturating_add{}(totals[load_cell::of(map, replica)], totals[load_cell::of(map, replica) + 1]);
  }
  HMOE_HOST_DEVICE std::int32_t rank_of(std::int32_t replica) const {
    return map.rank_of(map.replica_slot[replica]);
  }
  HMOE_HOST_DEVICE std::int32_t& load(std::int32_t replica) const { return rank_loads[rank_of(replica)]; }
  /// The scan of the ranks' loads follows them.
  HMOE_HOST_DEVICE std::int32_t* load_sums() const { return rank_loads + map.ranks; }
};

/// By rank.
struct start_rank_load : replica_loads {
  HMOE_HOST_DEVICE void operator()(std::int64_t rank) const { rank_loads[rank] = totals[rank]; }
};

/// By replica.
struct start_quota : replica_loads {
  HMOE_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto replica = static_cast<std::int32_t>(index);
    quotas[replica] = demand(replica);
    atomic_add(&load(replica), demand(replica));
  }
};

/// To settle, by replicated expert: moves its rows from the ranks above a line to those below it. Rows pass
/// through ranks that are at the mean, from one expert to the next, so it takes several rounds.
struct level_expert : replica_loads {
  /// On recorded routing, more gain less than a thousandth of the mean.
  static constexpr std::int32_t most_rounds = 12;

  HMOE_HOST_DEVICE bool operator()(std::int32_t phase, std::int64_t index) const {
    const replicated_expert expert = map.replicated[index];
    if (expert.phase != phase) return false;
    const std::int32_t end = expert.slots.first + expert.slots.replicas;
    // A busy rank that has none of these rows has no part in it.
    const std::int64_t line = larger(mean_load(expert.slots, mean_load(expert.slots, INT32_MAX)),
                                     ceil_div(load_sums()[map.ranks], map.ranks));
    bool moved = false;
    for (int anywhere = 0; anywhere < 2; ++anywhere) {
      const auto node = [&](std::int32_t replica) {
        return anywhere != 0 ? 0 : map.node_of[rank_of(replica)];
      };
      for (std::int32_t giver = expert.slots.first, taker = giver; giver < end; ++giver) {
        while (taker < end && node(taker) <= node(giver) && quotas[giver] > 0 && load(giver) > line) {
          const std::int64_t room = node(taker) < node(giver) ? 0 : line - load(taker);
          const auto rows = static_cast<std::int32_t>(
              smaller(smaller(room, load(giver) - line), std::int64_t{quotas[giver]}));
          if (rows > 0) move(giver, taker, rows);
          moved |= rows > 0;
          if (rows >= room) ++taker;
        }
      }
    }
    return moved;
  }

  /// Of the replicas' ranks that have rows to give, or are not above `most`.
  HMOE_HOST_DEVICE std::int64_t mean_load(expert_slots slots, std::int64_t most) const {
    std::int64_t sum = 0;
    std::int64_t count = 0;
    for (std::int32_t replica = slots.first; replica < slots.first + slots.replicas; ++replica) {
      const bool counts = quotas[replica] > 0 || load(replica) <= most;
      sum += counts ? load(replica) : 0;
      count += counts ? 1 : 0;
    }
    return ceil_div(sum, larger<std::int64_t>(count, 1));
  }

  HMOE_HOST_DEVICE void move(std::int32_t giver, std::int32_t taker, std::int32_t rows) const {
    quotas[giver] -= rows;
    load(giver) -= rows;
    quotas[taker] += rows;
    load(taker) += rows;
  }
};

/// Runs the steps from the summed loads to the quotas.
template <class Backend>
void level_replicas(Backend& on, const replica_loads& loads) {
  const slot_map& map = loads.map;
  run(on, few(map.ranks, start_rank_load{loads}), few(map.replica_count, start_quota{loads}),
      scan(map.ranks, read_from{loads.rank_loads}, loads.load_sums()),
      settle_step<level_expert>{map.replicated_count, {loads}, map.phases, level_expert::most_rounds});
}

/// Picks a choice's replica by the quotas.
struct levelled_replica : nearest_replica {
  replica_loads loads;
  const std::int32_t* before;    // by cell: the earlier ranks' rows
  const std::int32_t* ordinals;  // by choice: within its cell

  HMOE_HOST_DEVICE std::int32_t operator()(const plan_input& choices, std::int64_t i,
                                           expert_slots slots) const {
    const std::int32_t nearest = nearest_replica::operator()(choices, i, slots);
    const std::int32_t cell = load_cell::of(*this, nearest);
    const std::int32_t nearer = cell == load_cell::of(map, nearest) ? 0 : loads.totals[cell - 1];
    std::int64_t excess = std::int64_t{nearer} + before[cell] + ordinals[i] - loads.quotas[nearest];
    if (excess < 0) return nearest;
    for (std::int32_t replica = slots.first; replica < nearest; ++replica)
      excess += larger(loads.demand(replica) - loads.quotas[replica], 0);
    std::int32_t replica = slots.first;
    for (; replica + 1 < slots.first + slots.replicas; ++replica) {
      excess -= larger(loads.quotas[replica] - loads.demand(replica), 0);
      if (excess < 0) break;
    }
    return replica;
  }
};

}  // namespace hmoe::detail
