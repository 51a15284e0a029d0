// How a plan's hops move their packets, and how many rows each may hold. These are pure functions.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <hmoe/detail/dispatch/memory/shape.hpp>
#include <hmoe/detail/dispatch/plan/routes.hpp>

namespace hmoe::detail {

enum class planner_kind : std::uint8_t {
  counted,  // asks first, and so knows every size
  carried,  // sends the routing with the rows, in packets that have a fixed room
  shared,   // as that, with nothing to send
};

enum class hop_kind : std::uint8_t {
  messages,
  push,      // the sender writes each packet into its receiver's window
  leave,     // it leaves each token once in its own window, and writes only the records there
  straight,  // it writes each choice to its final row, in its owner's inbox
};

/// The most tokens of a rank that go without counting, with exact sizes. Past it, the trips that counting
/// adds are small beside the rows' own time.
inline constexpr std::int64_t decoding_batch = 128;

struct packet_rows {
  std::int64_t items = 0;
  std::int64_t results = 0;
};

/// What the carried planner has room for from one source.
struct source_room {
  /// With these, chance alone overfills fewer than one packet in ten million.
  static constexpr std::int64_t fair_shares = 3;
  static constexpr std::int64_t spare_choices = 4;

  std::int64_t tokens;
  std::int32_t k;
  std::int32_t ranks;
  bool by_choice;
  bool worst_case;

  /// For the experts of so many ranks.
  HMOE_HOST_DEVICE std::int64_t choices(std::int64_t destinations) const {
    if (worst_case) return tokens * k;
    const std::int64_t ample = fair_shares * ceil_div(tokens * k * destinations, ranks) + spare_choices;
    return smaller(tokens * k, larger<std::int64_t>(ample, k));
  }
  /// The most results that those ranks have for a token.
  HMOE_HOST_DEVICE std::int64_t per_token(std::int64_t destinations) const {
    return by_choice ? k : smaller<std::int64_t>(k, destinations);
  }
  /// Whether so many tokens, with so many choices of those ranks' experts, are sure to fit.
  HMOE_HOST_DEVICE bool fits(std::int64_t sent_tokens, std::int64_t sent_choices,
                             std::int64_t destinations) const {
    return smaller(sent_choices, sent_tokens * per_token(destinations)) <= choices(destinations);
  }
  packet_rows packet(std::int64_t sources, std::int64_t destinations) const {
    const std::int64_t items = sources * std::min(tokens, choices(destinations));
    return {items, by_choice ? sources * choices(destinations) : items};
  }
};

/// A header and so many count blocks, as the first packets of a carried plan start with.
inline std::int64_t first_prefix_bytes(const dispatch_shape& shape, std::int64_t blocks) {
  return round_up(packet_header_bytes + blocks * count_block{shape.slots}.bytes(), packet_header_bytes);
}

struct hop_layout {
  hop_kind kind = hop_kind::messages;
  /// Whether each packet has a room of its own. If not, they follow each other with no gaps.
  bool spaced = false;
  /// Whether results stay in their writer's window. They do where its reader would need room for a whole
  /// node's.
  bool results_stay = false;
  packet_rows room_sent{};  // if spaced: of the largest packet
  packet_rows room_arrived{};
  packet_rows sent{};  // of all packets. In spaced messages, the results count all the rows of the area
  packet_rows arrived{};
};

struct plan_layout {
  planner_kind planner = planner_kind::counted;
  hop_kind in_node = hop_kind::messages;
  source_room room{};
  const route* way = nullptr;
  int hop_count = 0;  // a straight hop is part of the last level
  std::array<hop_layout, most_hops> hops{};

  plan_layout() = default;

  /// For the worst case, if no rank has more than `tokens`.
  plan_layout(const dispatch_shape& shape, const rank_routes& routes, planner_kind made_by, hop_kind through,
              std::int64_t tokens)
      : planner(made_by),
        in_node(made_by == planner_kind::shared || routes.node_hop() != nullptr ? through
                                                                                : hop_kind::messages),
        room{tokens, shape.k, shape.ranks, shape.by_choice(),
             made_by == planner_kind::counted || !shape.exact()},
        way(made_by == planner_kind::shared ? &routes.shared_tokens : &routes.own_tokens),
        hop_count(static_cast<int>(way->hops.size()) - (straight() ? 1 : 0)) {
    // A leader needs room for its whole node's tokens.
    const bool led = planner == planner_kind::carried && routes.choice.algorithm == algorithm::leader;
    const std::int64_t sharing = led ? ceil_div(shape.ranks, routes.roles.nodes) : 1;
    if (!room.worst_case) room.tokens = std::min(tokens, ceil_div(decoding_batch, sharing));
    for (int index = 0; index < hop_count; ++index) {
      hop_layout& one = hops[index];
      const hop& peers = way->hops[index];
      one.kind = peers.in_node ? in_node : hop_kind::messages;
      one.spaced = planner != planner_kind::counted || (!shape.exact() && one.kind == hop_kind::messages);
      if (planner == planner_kind::shared)
        bound_shared(shape, routes.roles, index);
      else
        bound_packets(shape, routes.neighbours, index);
      if (one.spaced && one.kind == hop_kind::messages) {
        one.sent.results = std::ssize(peers.downstream) * message_rows(shape, index, one.room_sent);
        one.arrived.results =
            (peers.spreads ? 1 : std::ssize(peers.upstream)) * message_rows(shape, index, one.room_arrived);
      }
    }
  }

  bool straight() const { return in_node == hop_kind::straight; }

  /// The staged rows from one spaced message to the next.
  std::int64_t message_rows(const dispatch_shape& shape, int index, const packet_rows& largest) const {
    return largest.results +
           (planner == planner_kind::counted
                ? 0
                : ceil_div(first_prefix_bytes(shape, way->hops[index].most_blocks), shape.staged_row_bytes));
  }
  /// What a message to or from this peer is padded to.
  packet_rows padded(int index, const hop_peer& peer) const {
    return planner == planner_kind::shared ? hops[index].room_sent
                                           : room.packet(peer.sources, peer.destinations);
  }

 private:
  void bound_shared(const dispatch_shape& shape, const shared_roles& roles, int index) {
    hop_layout& one = hops[index];
    one.room_sent = one.room_arrived = {
        0, ceil_div(room.tokens, roles.spacing(roles.hops[index])) * shape.results_per_item()};
    one.results_stay = way->hops[index].spreads;
    one.arrived.results = one.room_sent.results;
    one.sent.results = std::ssize(way->hops[index].downstream) * one.room_sent.results;
  }

  void bound_packets(const dispatch_shape& shape, std::int64_t neighbours, int index) {
    hop_layout& one = hops[index];
    const hop& peers = way->hops[index];
    const auto add = [&](const hop_peer& peer, packet_rows& largest, packet_rows& all) {
      const packet_rows rows =
          room.packet(peer.sources, one.kind == hop_kind::leave ? neighbours : peer.destinations);
      largest = {std::max(largest.items, rows.items), std::max(largest.results, rows.results)};
      all = {all.items + rows.items, all.results + rows.results};
    };
    std::int64_t sources = 0;
    std::int64_t destinations = 0;
    for (const hop_peer& peer : peers.downstream) {
      add(peer, one.room_sent, one.sent);
      sources = std::max<std::int64_t>(sources, peer.sources);
    }
    for (const hop_peer& peer : peers.upstream) {
      add(peer, one.room_arrived, one.arrived);
      destinations = std::max<std::int64_t>(destinations, peer.destinations);
    }
    const auto limit = [](packet_rows& rows, std::int64_t most) {
      rows = {std::min(rows.items, most), std::min(rows.results, most)};
    };
    const std::int64_t held = index == 0 ? room.tokens : hops[index - 1].arrived.items;
    limit(one.sent, held * room.per_token(std::ssize(peers.downstream)));
    if (one.kind != hop_kind::messages) limit(one.sent, sources * room.choices(neighbours));
    // Every item that arrives ends in the inbox of one of its destinations.
    if (!one.spaced) limit(one.arrived, destinations * shape.inbox_rows);
    if (one.spaced && one.kind != hop_kind::messages) one.arrived.items = neighbours * one.room_arrived.items;
    one.results_stay = planner == planner_kind::counted && one.kind == hop_kind::push && index > 0;
  }
};

/// Whether the carried planner limits what a source has for each rank, as well as for each node. With
/// replicas the planner decides the bits, so its choice must not depend on the windows.
inline bool limits_each_rank(const plan_layout& layout, bool has_replicas) {
  return layout.in_node != hop_kind::leave || has_replicas;
}

/// How a step's packets cross its node. Where a link joins the windows, a store does not wait for it, and
/// each token should cross it once. Where they are only memory, a copy saved is worth more.
inline hop_kind node_hop_kind(const dispatch_shape& shape, const rank_routes& routes, dispatch_path path,
                              planner_kind planner, bool windows, bool cross_links) {
  if (!windows) return hop_kind::messages;
  if (!cross_links) return path == dispatch_path::planned ? hop_kind::straight : hop_kind::leave;
  // Room for each pair of ranks would be many times the rows that come.
  return planner == planner_kind::carried && shape.exact() && routes.hops() > 1 ? hop_kind::leave
                                                                                : hop_kind::push;
}

}  // namespace hmoe::detail
