// The hops that tokens make. A token is sent once to each distinct next rank, so its path is a tree that
// branches as late as it can; whoever can write a destination's inbox delivers it.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/detail/all_to_all/cost_model.hpp>
#include <hmoe/detail/all_to_all/schedule.hpp>
#include <hmoe/dispatch/options.hpp>

namespace hmoe::detail {

inline constexpr std::int32_t no_rank = -1;

class token_paths {
 public:
  token_paths(const topology& nodes, algorithm scheme, bool windows)
      : nodes_(nodes), scheme_(scheme), windows_(windows) {}

  int hops() const {
    if (nodes_.nodes() == 1) return windows_ || nodes_.ranks() == 1 ? 0 : 1;
    const bool last_stage_is_local = scheme_ != algorithm::flat;
    return stage_count(scheme_) -
           (last_stage_is_local && (windows_ || nodes_.nodes() == nodes_.ranks()) ? 1 : 0);
  }

  /// Where `holder` sends a token for `destination` in this hop; `no_rank` if it delivers it.
  int next(int hop, int holder, int destination) const {
    if (!in_one_node(holder, destination)) return next_holder(nodes_, scheme_, hop, holder, destination);
    return windows_ || holder == destination ? no_rank : destination;
  }

  bool in_one_node(int rank, int other) const { return nodes_.node_of(rank) == nodes_.node_of(other); }

  /// Who holds a token after so many hops; `no_rank` if it was delivered earlier.
  int holder(int hops_made, int source, int destination) const {
    int at = source;
    for (int hop = 0; hop < hops_made && at != no_rank; ++hop) at = next(hop, at, destination);
    return at;
  }

 private:
  const topology& nodes_;
  algorithm scheme_;
  bool windows_;
};

/// One rank's part in one hop. Every list has an entry per rank.
struct hop_roles {
  std::vector<std::int32_t> next;           // by destination: where this rank sends what it holds
  std::vector<std::int32_t> arrival;        // by destination: where this rank's own tokens arrive
  std::vector<std::int32_t> stays_in_node;  // by destination: whether its own tokens are already in that node
  std::vector<std::int32_t> relay;          // by receiver: who hands it this rank's tokens
  std::vector<std::int32_t> sender;         // by source: who hands its tokens to this rank
  std::vector<std::int32_t> sources_out;    // by peer: how many ranks' tokens this rank may send it
  std::vector<std::int32_t> sources_in;     // by peer: how many ranks' tokens it may send this rank
};

inline hop_roles find_roles(const topology& nodes, const token_paths& paths, int hop, int rank) {
  const int ranks = nodes.ranks();
  hop_roles roles{.next = std::vector(ranks, no_rank),
                  .arrival = {},
                  .stays_in_node = {},
                  .relay = std::vector(ranks, no_rank),
                  .sender = std::vector(ranks, no_rank),
                  .sources_out = std::vector(ranks, 0),
                  .sources_in = std::vector(ranks, 0)};
  // Whether a source's tokens pass here depends only on the kind of destination: this rank, a neighbour, or
  // another node.
  const std::span<const int> neighbours = nodes.ranks_of(nodes.node_of(rank));
  const std::array probes{rank, neighbours[(nodes.local_index(rank) + 1) % neighbours.size()],
                          nodes.ranks_of((nodes.node_of(rank) + 1) % nodes.nodes()).front()};
  std::vector<int> forwarded;
  for (int source = 0; source < ranks; ++source) {
    bool forwards = false;
    for (const int destination : probes) {
      const int before = paths.holder(hop, source, destination);
      const int after = paths.holder(hop + 1, source, destination);
      if (after == rank) roles.sender[source] = before;
      forwards |= before == rank && after != no_rank;
    }
    if (roles.sender[source] != no_rank) ++roles.sources_in[roles.sender[source]];
    if (forwards) forwarded.push_back(source);
  }
  for (int destination = 0; destination < ranks; ++destination) {
    roles.arrival.push_back(paths.holder(hop + 1, rank, destination));
    const int departure = paths.holder(hop, rank, destination);
    roles.stays_in_node.push_back(departure != no_rank && paths.in_one_node(departure, destination) ? 1 : 0);
    if (roles.arrival.back() != no_rank) roles.relay[roles.arrival.back()] = departure;
    if (forwarded.empty() || paths.holder(hop, forwarded.front(), destination) != rank) continue;
    const int peer = roles.next[destination] = paths.next(hop, rank, destination);
    if (peer != no_rank) roles.sources_out[peer] = static_cast<std::int32_t>(forwarded.size());
  }
  return roles;
}

/// For uniform routing and a full batch. It assumes windows even where there are none, because the algorithm
/// decides the order of sums, and a fall-back to messages must not change a bit.
inline workload dispatch_workload(const cluster_shape& shape, algorithm scheme,
                                  const dispatcher_options& options, std::int64_t row_bytes) {
  const auto choices = static_cast<double>(options.top_k);
  const auto batch_bytes = static_cast<double>(options.max_tokens * row_bytes);
  const auto chance_of_visit = [&](double places) {
    return options.sizing == sizing::fixed ? 1 : 1 - std::pow(1 - 1 / places, choices);
  };
  const double remote_ranks = (shape.ranks - shape.largest_node) * chance_of_visit(shape.ranks);
  const double remote_nodes = (shape.nodes - 1) * chance_of_visit(shape.nodes);
  // A leader writes all of its node's rows, while the other ranks' cores are idle.
  const double slowdown = scheme == algorithm::leader ? shape.largest_node : 1;
  workload load{.network_messages = shape.network_messages(scheme),
                .network_bytes = shape.largest_node * batch_bytes *
                                 (scheme == algorithm::flat ? remote_ranks : remote_nodes)};
  load.local_bytes = choices * batch_bytes * shape.largest_node * slowdown;
  load.stages = stage_count(scheme);
  if (scheme == algorithm::leader) load.local_messages = shape.largest_node;
  return load;
}

inline algorithm_choice choose_for_tokens(const topology& nodes, const dispatcher_options& options,
                                          std::int64_t row_bytes) {
  const cluster_shape shape(nodes);
  return explain_cheapest(options.exchange.algorithm, shape, options.exchange.costs, [&](algorithm scheme) {
    return dispatch_workload(shape, scheme, options, row_bytes);
  });
}

}  // namespace hmoe::detail
