// All of one rank's routes, on the host and where the planning steps can read them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include <hmoe/detail/comm/table.hpp>
#include <hmoe/detail/dispatch/plan/carried/shared_route.hpp>

namespace hmoe::detail {

/// A pure function of the nodes, so queries need no transport.
struct rank_routes {
  algorithm_choice choice;
  shared_roles roles;
  route own_tokens;
  route shared_tokens;
  std::int32_t neighbours;
  std::int32_t most_peers = 1;  // on one side of any hop

  rank_routes(const topology& nodes, algorithm asked, int rank)
      : choice(algorithm_for_tokens(nodes, asked)),
        roles(nodes, rank),
        own_tokens(route_builder(nodes, choice.algorithm, rank).build()),
        shared_tokens(shared_route(nodes, roles)),
        neighbours(static_cast<std::int32_t>(nodes.ranks_of(roles.node).size())) {
    for (const route* way : {&own_tokens, &shared_tokens}) {
      for (const hop& one : way->hops)
        most_peers = std::max(
            most_peers, static_cast<std::int32_t>(std::max(one.downstream.size(), one.upstream.size())));
    }
  }

  int hops() const { return static_cast<int>(own_tokens.hops.size()); }
  /// The last hop of the ranks' own tokens, if it can go through windows.
  const hop* node_hop() const {
    return hops() > 0 && own_tokens.hops.back().in_node ? &own_tokens.hops.back() : nullptr;
  }
};

/// The lists of a `hop`, and the ranks of its peers.
struct hop_tables {
  const std::int32_t* next;
  const std::int32_t* holder;
  const std::int32_t* relay;
  const std::int32_t* via;
  const std::int32_t* downstream;  // by peer: its rank
  const std::int32_t* upstream;    // by rank: which peer it is
  const block_place* blocks_from;
  const block_place* blocks_to;
};

/// They are in the executor's memory once its stream has been waited for.
class route_tables {
 public:
  std::array<hop_tables, most_stages> hops{};
  const block_place* arrivals;
  const std::int32_t* local_index;  // by rank
  const std::int32_t* node_size;    // by node

  template <class Context>
  route_tables(Context& ranks, const route& way) {
    const topology& nodes = ranks.nodes();
    const auto list = [&](std::int64_t count, const auto& value) {
      std::vector<std::int32_t> words(count);
      for (int i = 0; i < count; ++i) words[i] = static_cast<std::int32_t>(value(i));
      return keep(ranks, words, words_);
    };
    for (std::size_t index = 0; index < way.hops.size(); ++index) {
      const hop& one = way.hops[index];
      std::vector<std::int32_t> upstream(nodes.ranks(), no_peer);
      for (std::int32_t peer = 0; peer < std::ssize(one.upstream); ++peer)
        upstream[one.upstream[peer].rank] = peer;
      hops[index] = {keep(ranks, one.next, words_),
                     keep(ranks, one.holder, words_),
                     keep(ranks, one.relay, words_),
                     keep(ranks, one.via, words_),
                     list(std::ssize(one.downstream), [&](int peer) { return one.downstream[peer].rank; }),
                     keep(ranks, upstream, words_),
                     keep(ranks, one.blocks_from, places_),
                     keep(ranks, one.blocks_to, places_)};
    }
    arrivals = keep(ranks, way.arrivals, places_);
    local_index = list(nodes.ranks(), [&](int rank) { return nodes.local_index(rank); });
    node_size = list(nodes.nodes(), [&](int node) { return nodes.ranks_of(node).size(); });
  }

 private:
  template <class Context, class T>
  static const T* keep(Context& ranks, const std::vector<T>& values, std::vector<table<T>>& kept) {
    return kept.emplace_back(ranks, values).data();
  }

  std::vector<table<std::int32_t>> words_;
  std::vector<table<block_place>> places_;
};

}  // namespace hmoe::detail
