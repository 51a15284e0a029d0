// The hops of a batch that all ranks share. Nothing goes out along them; they bring every rank the same sums.
//
// On one node, each rank adds up all the ranks' sums. Across nodes, the tokens are dealt to lanes, and the
// ranks of one local index serve a lane: each adds up its node's sums of those tokens. Among a few nodes,
// they then send these to each other. Among more, a token has a home in its lane, which adds up the nodes'
// sums and sends the total to all. Last, each lane shows its totals to its node. Who talks to whom does not
// depend on the batch, so a rank that has refused its own can still take part.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/detail/dispatch/plan/route.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

enum class shared_hop : std::uint8_t { in_one_node, to_lanes, among_nodes, to_homes, from_homes, from_lanes };

/// One rank's roles.
struct shared_roles {
  /// Up to here, homes would save less than half of the bytes for the trip that they add.
  static constexpr int most_nodes_without_homes = 3;
  /// Each costs every rank a message, however small the batch.
  static constexpr int most_homes = 4;

  std::int32_t self = 0;
  std::int32_t node = 0;
  std::int32_t lane = 0;  // it serves none unless this is below `lanes`
  std::int32_t nodes = 1;
  std::int32_t lanes = 1;
  std::int32_t homes = 1;  // of a lane
  std::int32_t hop_count = 0;
  shared_hop hops[most_hops] = {};  // the last is the first that sums make

  shared_roles(const topology& all, int rank)
      : self(rank),
        node(all.node_of(rank)),
        lane(all.local_index(rank)),
        nodes(all.nodes()),
        lanes(all.ranks()) {
    for (int other = 0; other < nodes; ++other)
      lanes = std::min(lanes, static_cast<std::int32_t>(all.ranks_of(other).size()));
    homes = static_cast<std::int32_t>(std::min<std::int64_t>(ceil_div(nodes, lanes), most_homes));
    const auto add = [&](bool needed, shared_hop role) {
      if (needed) hops[hop_count++] = role;
    };
    const bool has_lanes = nodes > 1 && nodes < all.ranks();
    add(nodes == 1 && all.ranks() > 1, shared_hop::in_one_node);
    add(has_lanes, shared_hop::from_lanes);
    add(nodes > 1 && nodes <= most_nodes_without_homes, shared_hop::among_nodes);
    add(nodes > most_nodes_without_homes, shared_hop::from_homes);
    add(nodes > most_nodes_without_homes, shared_hop::to_homes);
    add(has_lanes, shared_hop::to_lanes);
  }

  /// The homes of this rank's lane are on consecutive nodes, from this one on.
  HMOE_HOST_DEVICE std::int32_t first_home() const { return smaller(lane * homes % nodes, nodes - homes); }
  HMOE_HOST_DEVICE std::int32_t home_of(std::int32_t token) const { return token / lanes % homes; }

  /// The downstream peer from which this rank gets the token's sum that has this owner's rows, or `no_peer`.
  HMOE_HOST_DEVICE std::int32_t giver(shared_hop role, std::int32_t token, std::int32_t owners_node,
                                      std::int32_t owners_index) const {
    if (role == shared_hop::in_one_node) return owners_index;
    if (role == shared_hop::from_lanes) return token % lanes;
    if (token % lanes != lane) return no_peer;
    if (role == shared_hop::to_lanes) return owners_node == node ? owners_index : no_peer;
    if (role == shared_hop::from_homes) return home_of(token);
    return role == shared_hop::among_nodes || first_home() + home_of(token) == node ? owners_node : no_peer;
  }
  /// The upstream peer to which it gives the token's sum. Where the hop spreads, any would do.
  HMOE_HOST_DEVICE std::int32_t taker(shared_hop role, std::int32_t token) const {
    return role == shared_hop::to_lanes ? token % lanes : role == shared_hop::to_homes ? home_of(token) : 0;
  }
  /// A packet of this hop has one in so many tokens.
  HMOE_HOST_DEVICE std::int32_t spacing(shared_hop role) const {
    if (role == shared_hop::in_one_node) return 1;
    return role == shared_hop::to_homes || role == shared_hop::from_homes ? lanes * homes : lanes;
  }
};

inline route shared_route(const topology& nodes, const shared_roles& roles) {
  const std::span<const int> neighbours = nodes.ranks_of(roles.node);
  std::vector<int> in_lane;
  for (int node = 0; node < roles.nodes && roles.lane < roles.lanes; ++node)
    in_lane.push_back(nodes.ranks_of(node)[roles.lane]);
  std::vector<int> homes;
  if (!in_lane.empty())
    homes.assign(in_lane.begin() + roles.first_home(), in_lane.begin() + roles.first_home() + roles.homes);
  const std::vector<int> served = std::ranges::count(homes, roles.self) > 0 ? in_lane : std::vector<int>();
  route made;
  for (const shared_hop role : std::span(roles.hops, roles.hop_count)) {
    hop& way = made.hops.emplace_back();
    way.in_node =
        role == shared_hop::in_one_node || role == shared_hop::to_lanes || role == shared_hop::from_lanes;
    way.spreads = role != shared_hop::to_lanes && role != shared_hop::to_homes;
    way.carries_totals = role == shared_hop::from_homes;
    if (way.in_node)
      way.connect(roles.self, neighbours, neighbours);
    else if (role == shared_hop::among_nodes)
      way.connect(roles.self, in_lane, in_lane);
    else
      way.connect(roles.self, role == shared_hop::to_homes ? served : homes,
                  role == shared_hop::to_homes ? homes : served);
  }
  return made;
}

}  // namespace hmoe::detail
