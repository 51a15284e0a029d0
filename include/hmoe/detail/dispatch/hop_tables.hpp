// A rank's roles in each hop, where the planning steps can read them.
#pragma once

#include <cstdint>
#include <iterator>
#include <numeric>
#include <vector>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/dispatch/shape.hpp>

namespace hmoe::detail {

struct hop_tables {
  // [hop][rank]; see `hop_roles`.
  table<std::int32_t> next;
  table<std::int32_t> arrival;
  table<std::int32_t> stays_in_node;
  table<std::int32_t> relay;
  table<std::int32_t> sender;
  // By rank.
  table<std::int32_t> local_index;
  table<std::int32_t> is_neighbour;
  /// [set-hop][peer]: with fixed sizes, each peer's first row in the staging buffer.
  table<std::int32_t> fixed_starts;

  template <class Backend>
  hop_tables(rank_context<Backend>& ranks, const dispatch_shape& shape) {
    const auto by_hop = [&](std::vector<std::int32_t> hop_roles::* list) {
      std::vector<std::int32_t> all;
      for (const hop_roles& roles : shape.roles)
        all.insert(all.end(), (roles.*list).begin(), (roles.*list).end());
      return table<std::int32_t>(ranks, all);
    };
    next = by_hop(&hop_roles::next);
    arrival = by_hop(&hop_roles::arrival);
    stays_in_node = by_hop(&hop_roles::stays_in_node);
    relay = by_hop(&hop_roles::relay);
    sender = by_hop(&hop_roles::sender);
    const topology& nodes = ranks.nodes();
    std::vector<std::int32_t> list(shape.ranks);
    for (int rank = 0; rank < shape.ranks; ++rank) list[rank] = nodes.local_index(rank);
    local_index = {ranks, list};
    for (int rank = 0; rank < shape.ranks; ++rank)
      list[rank] = nodes.node_of(rank) == nodes.node_of(ranks.rank()) ? 1 : 0;
    is_neighbour = {ranks, list};
    list.clear();
    for (int set = 0; set < shape.sets && !shape.exact(); ++set) {
      for (const hop_bounds& bounds : shape.bounds[set])
        std::exclusive_scan(bounds.sent.begin(), bounds.sent.end(), std::back_inserter(list), 0);
    }
    fixed_starts = {ranks, list};
  }
};

}  // namespace hmoe::detail
