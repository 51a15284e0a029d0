// Estimates what each scheme costs, so that `algorithm::automatic` can choose.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include <hmoe/detail/all_to_all/schedule.hpp>
#include <hmoe/detail/values/require.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe::detail {

inline constexpr std::array schemes{algorithm::flat, algorithm::rail, algorithm::leader};

/// What an exchange asks of the largest node, whose ranks share its link and its memory.
struct workload {
  double network_messages = 0;
  double network_bytes = 0;
  double local_messages = 0;
  double local_bytes = 0;
  double stages = 0;
  bool on_one_rank = false;  // rather than spread over the node's

  double seconds(const link_costs& costs) const {
    const double work = network_messages * costs.network_message_seconds +
                        local_messages * costs.local_message_seconds +
                        local_bytes / costs.local_bytes_per_second;
    return work * (on_one_rank ? costs.parallel_speedup : 1) +
           network_bytes / costs.network_bytes_per_second + stages * costs.stage_seconds;
  }
};

struct cluster_shape {
  double ranks = 0;
  double nodes = 0;
  double largest_node = 0;

  explicit cluster_shape(const topology& layout) : ranks(layout.ranks()), nodes(layout.nodes()) {
    for (int node = 0; node < layout.nodes(); ++node) {
      largest_node = std::max(largest_node, static_cast<double>(layout.ranks_of(node).size()));
    }
  }
  bool has_hierarchy() const { return nodes > 1 && largest_node > 1; }

  double network_messages(algorithm scheme) const {
    if (scheme == algorithm::flat) return largest_node * (ranks - largest_node);
    return (scheme == algorithm::rail ? largest_node : 1) * (nodes - 1);
  }
};

inline workload all_to_all_workload(const cluster_shape& shape, algorithm scheme, double block_bytes) {
  const double per_node = shape.largest_node;
  const double node_bytes = per_node * shape.ranks * block_bytes;
  // A message inside the node is copied twice, and a reordering once.
  constexpr double message_copies = 2;
  constexpr double reorderings = 2;
  workload load{.network_messages = shape.network_messages(scheme),
                .network_bytes = per_node * (shape.ranks - per_node) * block_bytes,
                .local_messages = per_node * (per_node - 1),
                .stages = static_cast<double>(stage_count(scheme))};
  if (scheme == algorithm::flat) load.local_bytes = message_copies * node_bytes / shape.nodes;
  if (scheme == algorithm::rail) load.local_bytes = (message_copies + reorderings) * node_bytes;
  if (scheme == algorithm::leader) {  // it gathers and scatters
    load.on_one_rank = true;
    load.local_messages = 2 * (per_node - 1);
    load.local_bytes = (2 * message_copies + reorderings) * node_bytes;
  }
  return load;
}

/// Cutting a message spares it a handshake, which on a slow link queues behind the data going the other way;
/// but each piece is copied once more, which on a fast link costs more than it saves.
inline bool better_left_whole(const link_costs& costs, std::int64_t block_bytes) {
  constexpr std::int64_t cheap_to_copy_bytes = std::int64_t{128} << 10;  // it stays in the cache
  constexpr double slow_link_ratio = 16;  // past it, the copy adds a few percent at most
  return block_bytes > cheap_to_copy_bytes &&
         costs.local_bytes_per_second < slow_link_ratio * costs.network_bytes_per_second;
}

/// `load_of(scheme)` gives each scheme's workload. Ties go to the scheme with fewer stages.
template <class LoadOf>
algorithm cheapest(algorithm asked, const cluster_shape& shape, const link_costs& costs,
                   const LoadOf& load_of) {
  if (asked != algorithm::automatic) return asked;
  if (!shape.has_hierarchy()) return algorithm::flat;
  return std::ranges::min(schemes, {}, [&](algorithm scheme) { return load_of(scheme).seconds(costs); });
}

inline algorithm all_to_all_scheme(algorithm asked, const cluster_shape& shape, const link_costs& costs,
                                   std::int64_t block_bytes) {
  return cheapest(asked, shape, costs, [&](algorithm scheme) {
    return all_to_all_workload(shape, scheme, static_cast<double>(block_bytes));
  });
}

template <class LoadOf>
algorithm_choice explain_cheapest(algorithm asked, const cluster_shape& shape, const link_costs& costs,
                                  const LoadOf& load_of) {
  const algorithm chosen = cheapest(asked, shape, costs, load_of);
  if (asked != algorithm::automatic) return {chosen, "the options ask for it"};
  if (!shape.has_hierarchy())
    return {chosen, shape.nodes > 1 ? "each node has one rank" : "all ranks are on one node"};
  constexpr double microseconds_per_second = 1e6;
  std::string reason =
      text("it has the lowest estimate on ", shape.nodes, " nodes of up to ", shape.largest_node, " ranks");
  for (const algorithm scheme : schemes) {
    const workload load = load_of(scheme);
    reason += text("; ", name_of(scheme), " ",
                   static_cast<std::int64_t>(load.seconds(costs) * microseconds_per_second), " us (",
                   static_cast<std::int64_t>(load.network_bytes), " bytes in ", load.network_messages,
                   " messages per node)");
  }
  return {chosen, reason};
}

}  // namespace hmoe::detail
