// Defines the queries about a dispatcher.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include <hmoe/detail/core/host_pointer.hpp>
#include <hmoe/detail/dispatch/queries.hpp>
#include <hmoe/detail/dispatch/traffic.hpp>

namespace hmoe::detail {

HMOE_DETAIL_INLINE memory_needs measure_memory(const dispatcher_options& options, element_type type,
                                               topology nodes, int rank) {
  if (nodes.ranks() == 0) nodes = options.exchange.topology;
  if (nodes.ranks() == 0) nodes = topology::from_sizes({1});
  require_in_range("rank", rank, 0, nodes.ranks() - 1);
  check_options(options.exchange, nodes.ranks());
  return needs_of({options, type, nodes.ranks()}, {nodes, options.exchange.algorithm, rank},
                  options.exchange.windows && nodes.nodes() < nodes.ranks());
}

inline void check_host_ids(const dispatcher_options& options, std::int64_t max_tokens, int source,
                           matrix_view<const std::int32_t> ids) {
  require(ids.columns == options.top_k && 0 <= ids.rows && ids.rows <= max_tokens, "rank ", source,
          "'s ids have the shape [", ids.rows, ", ", ids.columns, "], but max_tokens is ", max_tokens,
          " and top_k is ", options.top_k, ".");
  require(ids.rows == 0 || is_host_pointer(ids.data), "rank ", source, "'s ids are not in host memory.");
  for (std::int64_t token = 0; token < ids.rows; ++token) {
    for (const std::int32_t id : std::span(ids.row(token), ids.columns))
      require_in_range("an id", id, no_expert, options.experts - 1);
  }
}

HMOE_DETAIL_INLINE layer_traffic measure_traffic(const dispatcher_options& options, element_type type,
                                                 std::span<const matrix_view<const std::int32_t>> ids_of_rank,
                                                 const traffic_options& query) {
  const int ranks = options.exchange.topology.ranks();
  require(ranks > 0 && std::ssize(ids_of_rank) == ranks, "there are ids for ", ids_of_rank.size(),
          " ranks, but options.exchange.topology has ", ranks, ".");
  const placement where = query.placement ? *query.placement : placement::even(options.experts, ranks);
  require(where.experts() == options.experts && where.ranks() == ranks, "the placement has ", where.experts(),
          " experts on ", where.ranks(), " ranks, but the options have ", options.experts, " on ", ranks,
          ".");
  check_options(options);
  require_in_range("the query's max_tokens", query.max_tokens, 0, options.max_tokens);
  dispatcher_options roomy = options;
  for (int rank = 0; rank < ranks; ++rank) {
    check_host_ids(options, query.max_tokens != 0 ? query.max_tokens : options.max_tokens, rank,
                   ids_of_rank[rank]);
    const std::int64_t spare = std::ssize(where.experts_of(rank)) - ceil_div(options.experts, ranks);
    roomy.spare_slots = std::max(roomy.spare_slots, static_cast<int>(spare));
  }
  return step_simulation(roomy, type, ids_of_rank, where, query).run();
}

}  // namespace hmoe::detail
