// A placement as flat tables that kernels read. Here every rank counts as having the most slots that any may
// have, so a slot's number says whose it is.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::detail {

struct alignas(2 * sizeof(std::int32_t)) expert_slots {
  std::int32_t first;  // the only slot, or the first of its entries in `slot_map::replica_slot`
  std::int32_t replicas;
};

struct replicated_expert {
  expert_slots slots;
  std::int32_t phase;  // experts of one phase share no rank, so their loads can be levelled at once
};

struct slot_map {
  divisor slots_per_rank;
  std::int32_t ranks = 0;
  std::int32_t replicated_count = 0;
  std::int32_t replica_count = 0;  // the slots of those experts
  std::int32_t phases = 0;
  const expert_slots* experts = nullptr;
  const replicated_expert* replicated = nullptr;
  const std::int32_t* replica_slot = nullptr;  // each expert's are in the order of their nodes
  const std::int32_t* node_of = nullptr;       // by rank

  HMOE_HOST_DEVICE std::int32_t rank_of(std::int32_t slot) const {
    return static_cast<std::int32_t>(slots_per_rank.into(static_cast<std::uint32_t>(slot)));
  }
};

/// A map's memory. Its layout is the same for every placement, so that a map of an earlier one still reads
/// valid tables. With no base it only measures.
class slot_tables {
 public:
  slot_tables(std::byte* base, std::int64_t experts, std::int32_t slots_per_rank, int ranks)
      : slots_per_rank_(slots_per_rank) {
    array_layout memory(base);
    experts_ = memory.take<expert_slots>(experts);
    replicated_ = memory.take<replicated_expert>(most_replicas(experts, slots_per_rank, ranks) / 2);
    replica_slot_ = memory.take<std::int32_t>(most_replicas(experts, slots_per_rank, ranks));
    node_of_ = memory.take<std::int32_t>(ranks);
    bytes_ = memory.used();
  }

  /// Each slot beyond one for each expert makes at most two replicas.
  static std::int64_t most_replicas(std::int64_t experts, std::int64_t slots_per_rank, int ranks) {
    return 2 * (slots_per_rank * ranks - experts);
  }
  std::int64_t bytes() const { return bytes_; }

  /// Fills these tables, and gives a map that reads their `copy`.
  slot_map write(const placement& where, const topology& nodes, const slot_tables& copy) const {
    slot_map map{.slots_per_rank = slots_per_rank_,
                 .ranks = where.ranks(),
                 .experts = copy.experts_,
                 .replicated = copy.replicated_,
                 .replica_slot = copy.replica_slot_,
                 .node_of = copy.node_of_};
    for (std::int32_t expert = 0; expert < where.experts(); ++expert) {
      experts_[expert] = {map.replica_count, 0};
      if (where.replicas_of(expert) > 1) map.replica_count += where.replicas_of(expert);
    }
    for (int node = 0; node < nodes.nodes(); ++node) {
      for (const int rank : nodes.ranks_of(node)) {
        node_of_[rank] = node;
        std::int32_t slot = rank * slots_per_rank_;
        for (const std::int32_t expert : where.experts_of(rank)) {
          expert_slots& slots = experts_[expert];
          (where.replicas_of(expert) > 1 ? replica_slot_[slots.first + slots.replicas] : slots.first) =
              slot++;
          ++slots.replicas;
        }
      }
    }
    assign_phases(map, where.experts());
    return map;
  }

 private:
  /// Each expert takes the first phase that none of its ranks is busy in.
  void assign_phases(slot_map& map, std::int32_t experts) const {
    std::vector<std::vector<bool>> busy(map.ranks);
    std::vector<std::int32_t> first_free(map.ranks);
    for (const expert_slots& expert : std::span(experts_, experts)) {
      if (expert.replicas == 1) continue;
      const std::span slots(replica_slot_ + expert.first, expert.replicas);
      std::int32_t phase = 0;
      const auto is_busy = [&](std::int32_t slot, std::int32_t in) {
        return in < std::ssize(busy[map.rank_of(slot)]) && busy[map.rank_of(slot)][in];
      };
      for (const std::int32_t slot : slots) phase = std::max(phase, first_free[map.rank_of(slot)]);
      while (std::ranges::any_of(slots, [&](std::int32_t slot) { return is_busy(slot, phase); })) ++phase;
      for (const std::int32_t slot : slots) {
        const std::int32_t rank = map.rank_of(slot);
        busy[rank].resize(std::max<std::size_t>(busy[rank].size(), phase + 1));
        busy[rank][phase] = true;
        while (is_busy(slot, first_free[rank])) ++first_free[rank];
      }
      replicated_[map.replicated_count++] = {expert, phase};
      map.phases = std::max(map.phases, phase + 1);
    }
  }

  std::int32_t slots_per_rank_;
  expert_slots* experts_;
  replicated_expert* replicated_;
  std::int32_t* replica_slot_;
  std::int32_t* node_of_;
  std::int64_t bytes_;
};

inline std::uint64_t fingerprint(const placement& where) {
  std::uint64_t hash = 0;
  for (const std::int32_t expert : where.slots()) hash = mix(hash, expert);
  for (int rank = 0; rank <= where.ranks(); ++rank) hash = mix(hash, where.first_slot(rank));
  return hash;
}

}  // namespace hmoe::detail
