// The layouts of a dispatcher's scratch memory and of its window. Nothing in either outlasts a call.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/plan/plan.hpp>
#include <hmoe/detail/placement/slot_map.hpp>

namespace hmoe::detail {

/// A rank orders its choices by slot and by owner. It also does so by the next rank of each hop, in two ways
/// with `by_choice`; the carried planner by that of the first, and in two more ways to see whether they fit.
inline constexpr int most_key_lists = 2 + 2 * most_stages;
/// The most groups of ranks that add up their loads in one round of messages.
inline constexpr int load_sum_radix = 8;

/// The cells in which ranks add up their loads: one for each rank, and two for each replica.
inline std::int64_t most_load_cells(const dispatch_shape& shape) {
  const std::int64_t replicas = slot_tables::most_replicas(shape.options.experts, shape.slots, shape.ranks);
  return replicas == 0 ? 0 : shape.ranks + 2 * replicas;
}

/// Of the blocks that the counted planner exchanges with every rank.
inline std::int64_t largest_count_bytes(const dispatch_shape& shape) {
  return std::max(count_block{shape.slots, most_stages}.bytes(),
                  most_load_cells(shape) * std::int64_t{sizeof(std::int32_t)});
}

/// With no base it only measures.
struct workspace {
  // By choice of the items that are being passed on, and for the two in the middle also by list of keys.
  choice_record* records;
  std::int32_t* keys;
  std::int32_t* ordinals;
  std::int32_t* item_sources;
  std::int32_t* key_counts;
  // See `inbox_cuts`.
  std::int32_t* cells;
  std::int32_t* starts;
  // The counted planner's.
  std::int32_t* outbound;  // [rank][word]
  std::int32_t* inbound;
  std::int32_t* packet_sizes;  // as `packet_counts`, before the scan
  std::int32_t* told_starts;   // as one hop of that
  std::int32_t* load_totals;   // by cell
  std::int32_t* loads_before;
  std::int32_t* load_parts;  // [rank or group][cell]
  std::int32_t* rank_loads;  // and their scan
  std::int32_t* quotas;      // by replica
  std::byte* staging;
  std::int64_t bytes;

  workspace(std::byte* base, const dispatch_shape& shape, const rank_routes& routes, const room& most) {
    array_layout memory(base);
    const auto words = [&](std::int64_t count) { return memory.take<std::int32_t>(count); };
    const std::int64_t per_hop = shape.by_choice() ? 2 : 1;
    const std::int64_t lists = 2 + std::max(per_hop * routes.hops(), routes.hops() == 0 ? 0 : per_hop + 2);
    const std::int64_t relayed = routes.hops() > 1 ? most[room::items] : 0;
    const std::int64_t all_keys = std::max(most[room::tokens] * lists, relayed * per_hop) * shape.k;
    records = memory.take<choice_record>(std::max(most[room::tokens], relayed) * shape.k);
    keys = words(all_keys);
    ordinals = words(all_keys);
    item_sources = words(relayed);
    key_counts = words(shape.all_slots() + lists * shape.ranks);
    cells = words(shape.all_slots() + shape.ranks + 1);
    starts = words(shape.slots + 1);
    outbound = words(std::int64_t{shape.ranks} * count_block{shape.slots, routes.hops()}.words());
    inbound = words(std::int64_t{shape.ranks} * count_block{shape.slots, routes.hops()}.words());
    const packet_counts counts{nullptr, routes.most_peers};
    packet_sizes = words(std::int64_t{routes.hops()} * counts.per_hop());
    told_starts = words(counts.per_hop());
    const std::int64_t load_cells = most_load_cells(shape);
    load_totals = words(load_cells);
    loads_before = words(load_cells);
    load_parts = words(load_cells * (routes.roles.nodes == 1 ? shape.ranks : load_sum_radix));
    rank_loads = words(load_cells == 0 ? 0 : 2 * shape.ranks + 1);
    quotas = words(load_cells / 2);
    staging = memory.take<std::byte>(bounded_product(most[room::staged], shape.staged_row_bytes) + 1);
    bytes = memory.used();
  }
};

/// A window has two halves, and barrier n publishes half n % 2.
///
/// So a slow rank never sees a window overwritten, although no barrier guards it. A rank writes that half,
/// its own or a neighbour's, only after it has left barrier n - 1, and reads it only until it enters barrier
/// n + 1. The half is next written for barrier n + 2, by a rank that has left barrier n + 1, which every
/// reader must have entered by then. This holds whatever calls come in between, as they all count the same
/// barriers. A rank that has given up a barrier writes no more.
struct window_layout {
  enum area : std::uint8_t { headers, records, rows, areas };

  std::array<std::int64_t, areas> offsets{};
  std::int64_t half_bytes;

  window_layout(const dispatch_shape& shape, const rank_routes& routes, const room& most) {
    const std::int64_t blocks = routes.node_hop() == nullptr ? 0 : routes.node_hop()->most_blocks;
    offsets[records] = round_up(routes.neighbours * first_prefix_bytes(shape, blocks), block_alignment);
    offsets[rows] = offsets[records] +
                    round_up(bounded_product(most[room::window_items], shape.record_bytes), block_alignment);
    half_bytes = offsets[rows] +
                 round_up(bounded_product(most[room::window_rows], shape.window_row_bytes), block_alignment);
  }

  std::int64_t bytes() const { return bounded_product(half_bytes, 2); }
};

}  // namespace hmoe::detail
