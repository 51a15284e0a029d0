// The hops that tokens make: the stages of the all-to-all's schedule. In each, a rank passes a token once to
// each distinct next rank, perhaps itself. So a token's path is a tree that branches as late as it can, and
// its sum comes back along the same tree.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/all_to_all/cost_model.hpp>
#include <hmoe/detail/all_to_all/schedule.hpp>

namespace hmoe::detail {

/// A shared batch's sums may make one more hop than any schedule has.
inline constexpr int most_hops = most_stages + 1;
inline constexpr std::int32_t no_peer = -1;

struct hop_peer {
  std::int32_t rank;
  // The packet between the two holds the tokens of so many ranks, for the experts of so many.
  std::int32_t sources = 0;
  std::int32_t destinations = 0;
};

/// A count block in a hop's packets.
struct block_place {
  std::int32_t packet;
  std::int32_t position;
};

/// One rank's part in a hop. Tokens go downstream, and results upstream. The peers of a hop inside the node
/// are all of its ranks, by local index.
struct hop {
  bool in_node = false;
  bool spreads = false;         // all upstream peers get the same results
  bool carries_totals = false;  // and not partial sums
  std::vector<hop_peer> downstream{};
  std::vector<hop_peer> upstream{};
  std::int32_t own_downstream = no_peer;
  std::int32_t own_upstream = no_peer;
  std::int32_t most_blocks = 0;  // in a packet of any rank that this one deals with

  std::vector<std::int32_t> next{};    // by owner: the downstream peer for what this rank holds
  std::vector<std::int32_t> holder{};  // by owner: the rank that then has this rank's own tokens
  std::vector<std::int32_t> relay{};   // by such a rank: the one that passed them to it
  std::vector<std::int32_t> via{};     // by source: the upstream peer that brings its tokens
  // Of each block that leaves. The first hop's come from no packet, and are in the order of their
  // destinations.
  std::vector<block_place> blocks_from{};
  std::vector<block_place> blocks_to{};

  void connect(int rank, std::span<const int> down, std::span<const int> up) {
    const auto list = [rank](std::span<const int> ranks, std::vector<hop_peer>& peers, std::int32_t& own) {
      for (const int peer : ranks) {
        if (peer == rank) own = static_cast<std::int32_t>(peers.size());
        peers.push_back({peer});
      }
    };
    list(down, downstream, own_downstream);
    list(up, upstream, own_upstream);
  }
};

struct route {
  std::vector<hop> hops;
  std::vector<block_place> arrivals{};  // by source: its block, after the last hop
};

/// It decides the order of sums, so it follows from nothing but the nodes and the option.
inline algorithm_choice algorithm_for_tokens(const topology& nodes, algorithm asked) {
  if (!cluster_shape(nodes).has_hierarchy())
    return {algorithm::flat, nodes.nodes() > 1 ? "each node has one rank" : "all ranks are on one node"};
  if (asked != algorithm::automatic) return {asked, "the options ask for it"};
  return {algorithm::rail, "it sends a token once to each node, and uses every rank's link"};
}

class route_builder {
 public:
  route_builder(const topology& nodes, algorithm scheme, int rank)
      : nodes_(nodes), scheme_(scheme), rank_(rank) {}

  route build() {
    route made;
    const int hops = nodes_.ranks() == 1 ? 0 : stage_count(scheme_);
    sources_ = {rank_};
    for (int rank = 0; rank < nodes_.ranks(); ++rank) {
      destinations_.push_back(rank);
      places_.push_back({0, rank});
    }
    for (int index = 0; index < hops; ++index) {
      hop& way = made.hops.emplace_back();
      way.in_node = index + 1 == hops && (hops > 1 || nodes_.nodes() == 1);
      add_hop(way, index);
    }
    made.arrivals = places_;
    return made;
  }

 private:
  static std::vector<int> distinct(std::vector<int> ranks) {
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    return ranks;
  }
  static std::int32_t index_of(const std::vector<hop_peer>& peers, int rank) {
    return static_cast<std::int32_t>(std::ranges::lower_bound(peers, rank, {}, &hop_peer::rank) -
                                     peers.begin());
  }
  int holder(int hops_made, int source, int destination) const {
    for (int index = 0; index < hops_made; ++index)
      source = next_holder(nodes_, scheme_, index, source, destination);
    return source;
  }

  void add_hop(hop& way, int index) {
    // What a rank holds is always some sources times some destinations, so two linear probes find it.
    std::vector<int> sources;
    std::vector<int> destinations;
    std::vector<int> down;
    std::vector<int> up;
    for (std::vector<std::int32_t>* table : {&way.next, &way.holder, &way.relay, &way.via})
      table->assign(nodes_.ranks(), no_peer);
    for (int rank = 0; rank < nodes_.ranks(); ++rank) {
      way.holder[rank] = holder(index + 1, rank_, rank);
      way.relay[way.holder[rank]] = holder(index, rank_, rank);
      if (way.holder[rank] == rank_) destinations.push_back(rank);
      if (holder(index + 1, rank, rank_) == rank_) sources.push_back(rank);
      if (way.in_node && nodes_.node_of(rank) == nodes_.node_of(rank_)) up.push_back(rank);
    }
    down = up;
    for (const int destination : destinations_)
      down.push_back(next_holder(nodes_, scheme_, index, rank_, destination));
    for (const int source : sources) up.push_back(holder(index, source, rank_));
    way.connect(rank_, distinct(down), distinct(up));
    list_departures(way, index);
    sources_ = std::move(sources);
    destinations_ = std::move(destinations);
    list_arrivals(way, index);
  }

  /// In a packet, as in `places_`, blocks are ordered by destination and then source.
  void list_departures(hop& way, int index) const {
    const auto sources = static_cast<std::int32_t>(sources_.size());
    for (const int destination : destinations_) {
      const std::int32_t packet = way.next[destination] =
          index_of(way.downstream, next_holder(nodes_, scheme_, index, rank_, destination));
      hop_peer& peer = way.downstream[packet];
      for (std::int32_t source = 0; source < sources; ++source)
        way.blocks_to.push_back({packet, peer.destinations * sources + source});
      peer = {peer.rank, sources, peer.destinations + 1};
    }
    way.blocks_from = places_;
  }

  void list_arrivals(hop& way, int index) {
    std::vector<std::int32_t> order;
    for (const int source : sources_) {
      hop_peer& peer = way.upstream[way.via[source] = index_of(way.upstream, holder(index, source, rank_))];
      order.push_back(peer.sources++);
      peer.destinations = static_cast<std::int32_t>(destinations_.size());
    }
    places_.clear();
    for (std::int32_t destination = 0; destination < std::ssize(destinations_); ++destination) {
      for (std::size_t i = 0; i < sources_.size(); ++i) {
        const std::int32_t packet = way.via[sources_[i]];
        places_.push_back({packet, destination * way.upstream[packet].sources + order[i]});
      }
    }
    const auto largest_node = static_cast<std::int32_t>(cluster_shape(nodes_).largest_node);
    if (way.in_node)
      way.most_blocks = std::ranges::max(way.upstream, {}, &hop_peer::sources).sources;
    else if (scheme_ == algorithm::leader)
      way.most_blocks = index == 0 ? nodes_.ranks() : largest_node * largest_node;
    else
      way.most_blocks = scheme_ == algorithm::rail ? largest_node : 1;
  }

  const topology& nodes_;
  algorithm scheme_;
  int rank_;
  // What this rank holds after the hops so far, and where each of those blocks is.
  std::vector<int> sources_;
  std::vector<int> destinations_;
  std::vector<block_place> places_;
};

}  // namespace hmoe::detail
