// A placement as flat tables that kernels read, and the rule that spreads an expert's tokens over its
// replicas.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::detail {

struct slot_map {
  std::int32_t ranks = 0;
  std::int32_t slots = 0;
  std::int32_t replicated_count = 0;
  const std::int32_t* first_replica = nullptr;  // by expert, into `replica_slot`
  const std::int32_t* replica_slot = nullptr;
  const std::int32_t* slot_rank = nullptr;
  const std::int32_t* first_slot = nullptr;  // by rank
  const std::int32_t* replicated = nullptr;  // the experts that have several slots
  const std::int32_t* node_first = nullptr;  // by rank, into `node_ranks`
  const std::int32_t* node_last = nullptr;
  const std::int32_t* node_ranks = nullptr;
  const std::int32_t* first_leftover = nullptr;  // by replicated expert: which replica takes an odd row first

  static std::int64_t most_words(std::int64_t experts, std::int64_t slots, std::int64_t ranks) {
    return 3 * experts + 2 * slots + 4 * ranks + 2;
  }

  /// Writes the tables to `words`, and gives a map that reads them at `copy`. Their places depend only on
  /// `most_slots`, so that a map of an earlier placement still reads valid tables.
  static slot_map write(const placement& where, const topology& nodes, std::int64_t most_slots,
                        std::int32_t* words, const std::int32_t* copy) {
    slot_map map{.ranks = where.ranks(), .slots = static_cast<std::int32_t>(where.slots().size())};
    std::int64_t used = 0;
    const auto take = [&](const std::int32_t*& field, std::int64_t count) {
      field = copy + used;
      used += count;
      return words + (used - count);
    };
    // Filled from each expert's end, so that the counters finish as the starts.
    std::int32_t* const first_replica = take(map.first_replica, where.experts() + 1);
    std::int32_t* const replica_slot = take(map.replica_slot, most_slots);
    std::int32_t* const replicated = take(map.replicated, where.experts());
    for (std::int32_t expert = 0, total = 0; expert < where.experts(); ++expert) {
      first_replica[expert] = total += where.replicas_of(expert);
      if (where.replicas_of(expert) > 1) replicated[map.replicated_count++] = expert;
    }
    first_replica[where.experts()] = map.slots;
    for (std::int32_t slot = map.slots - 1; slot >= 0; --slot)
      replica_slot[--first_replica[where.slots()[slot]]] = slot;

    std::int32_t* const slot_rank = take(map.slot_rank, most_slots);
    std::int32_t* const first_slot = take(map.first_slot, map.ranks + 1);
    for (int rank = 0; rank <= map.ranks; ++rank) first_slot[rank] = where.first_slot(rank);
    for (int rank = 0; rank < map.ranks; ++rank)
      std::fill(slot_rank + first_slot[rank], slot_rank + first_slot[rank + 1], rank);

    // Each expert starts at the rank that the fewest before it start at. A hash breaks ties, so that no
    // regular set of experts favours one rank.
    std::int32_t* const first_leftover = take(map.first_leftover, where.experts());
    std::vector<std::int32_t> starts(map.ranks);
    for (std::int32_t i = 0; i < map.replicated_count; ++i) {
      const std::span slots(replica_slot + first_replica[replicated[i]], where.replicas_of(replicated[i]));
      const auto chosen = std::ranges::min_element(
          slots, {}, [&](std::int32_t slot) { return std::pair(starts[slot_rank[slot]], mix(i, slot)); });
      ++starts[slot_rank[*chosen]];
      first_leftover[i] = static_cast<std::int32_t>(chosen - slots.begin());
    }

    std::int32_t* const node_first = take(map.node_first, map.ranks);
    std::int32_t* const node_last = take(map.node_last, map.ranks);
    std::int32_t* const node_ranks = take(map.node_ranks, map.ranks);
    for (std::int32_t node = 0, first = 0; node < nodes.nodes(); ++node) {
      const auto last = static_cast<std::int32_t>(
          std::ranges::copy(nodes.ranks_of(node), node_ranks + first).out - node_ranks);
      for (const int rank : nodes.ranks_of(node)) {
        node_first[rank] = first;
        node_last[rank] = last;
      }
      first = last;
    }
    return map;
  }
};

inline std::uint64_t fingerprint(const placement& where) {
  std::uint64_t hash = 0;
  for (const std::int32_t expert : where.slots()) hash = mix(hash, expert);
  for (int rank = 0; rank <= where.ranks(); ++rank) hash = mix(hash, where.first_slot(rank));
  return hash;
}

/// Gives each replica an equal share of its expert's rows, within one: first from its own rank, then from its
/// node, then from anywhere. Every rank works out the same division, and notes only its own part.
struct spread_over_replicas {
  slot_map map;
  int self;
  std::int32_t* demand;  // [ranks][replicated experts]; used up
  std::int32_t* room;    // by position in `replica_slot`
  std::int32_t* share;   // by slot: how many of this rank's rows go there

  HMOE_HOST_DEVICE void operator()(std::int64_t index) const {
    const std::int32_t first = map.first_replica[map.replicated[index]];
    const std::int32_t last = map.first_replica[map.replicated[index] + 1];
    const std::int32_t replicas = last - first;
    std::int64_t total = 0;
    for (int source = 0; source < map.ranks; ++source) total += wanted(source, index);
    for (std::int32_t replica = first; replica < last; ++replica) {
      const std::int32_t turn = (replica - first + replicas - map.first_leftover[index]) % replicas;
      const std::int64_t rows = total / replicas + (turn < total % replicas ? 1 : 0);
      room[replica] = static_cast<std::int32_t>(smaller<std::int64_t>(rows, INT32_MAX));
      share[map.replica_slot[replica]] = 0;
      give(rank_of(replica), index, replica);
    }
    for (std::int32_t replica = first; replica < last; ++replica) {
      const int rank = rank_of(replica);
      for (std::int32_t i = map.node_first[rank]; i < map.node_last[rank] && room[replica] > 0; ++i)
        give(map.node_ranks[i], index, replica);
    }
    int source = 0;
    for (std::int32_t replica = first; replica < last; ++replica) {
      while (source < map.ranks && room[replica] > 0) {
        give(source, index, replica);
        if (wanted(source, index) == 0) ++source;
      }
    }
  }

  HMOE_HOST_DEVICE std::int32_t& wanted(int source, std::int64_t index) const {
    return demand[std::int64_t{source} * map.replicated_count + index];
  }
  HMOE_HOST_DEVICE int rank_of(std::int32_t replica) const {
    return map.slot_rank[map.replica_slot[replica]];
  }
  HMOE_HOST_DEVICE void give(int source, std::int64_t index, std::int32_t replica) const {
    const std::int32_t rows = smaller(wanted(source, index), room[replica]);
    wanted(source, index) -= rows;
    room[replica] -= rows;
    if (source == self) share[map.replica_slot[replica]] += rows;
  }
};

struct slot_position {
  std::int32_t slot;
  std::int32_t ordinal;  // among this rank's rows for the slot
};

/// Where this rank's `ordinal`-th row for an expert goes.
HMOE_HOST_DEVICE inline slot_position find_slot(const slot_map& map, const std::int32_t* share,
                                                std::int32_t expert, std::int32_t ordinal) {
  std::int32_t replica = map.first_replica[expert];
  for (; replica + 1 < map.first_replica[expert + 1] && ordinal >= share[map.replica_slot[replica]];
       ++replica) {
    ordinal -= share[map.replica_slot[replica]];
  }
  return {map.replica_slot[replica], ordinal};
}

}  // namespace hmoe::detail
