// Defines the queries about a dispatcher.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include <hmoe/detail/core/host_pointer.hpp>
#include <hmoe/detail/dispatch/direct/simulation.hpp>
#include <hmoe/detail/dispatch/queries.hpp>
#include <hmoe/detail/dispatch/routing_simulation.hpp>
#include <hmoe/detail/dispatch/workspace.hpp>

namespace hmoe::detail {

HMOE_DETAIL_INLINE memory_needs measure_memory(const dispatcher_options& options, element_type type,
                                               topology nodes, int rank) {
  if (nodes.ranks() == 0) nodes = options.exchange.topology;
  if (nodes.ranks() == 0) nodes = topology::from_sizes({1});
  require_in_range("rank", rank, 0, nodes.ranks() - 1);
  check_options(options.exchange, nodes.ranks());
  memory_needs needs;
  for (const bool windows : {options.exchange.windows, false}) {
    const dispatch_shape shape(options, type, nodes, rank, windows);
    const inbox_shape& inbox = shape.inbox;
    needs.inboxes = inbox_layout{inbox.rows, inbox.rows, inbox.row_bytes}.bytes(options.inboxes);
    needs.initial_inboxes = starting_layout(inbox).bytes(options.inboxes);
    needs.initial_workspace =
        std::max(needs.initial_workspace, workspace(nullptr, starting_shape(shape)).bytes);
    needs.workspace = std::max(needs.workspace, workspace(nullptr, shape).bytes);
    needs.per_plan = std::max(needs.per_plan, plan_tables(nullptr, shape).bytes);
  }
  return needs;
}

inline void check_host_ids(const dispatcher_options& options, int source,
                           matrix_view<const std::int32_t> ids) {
  require(ids.columns == options.top_k && 0 <= ids.rows && ids.rows <= options.max_tokens, "rank ", source,
          "'s ids have the shape [", ids.rows, ", ", ids.columns, "], but max_tokens is ", options.max_tokens,
          " and top_k is ", options.top_k, ".");
  require(ids.rows == 0 || is_host_pointer(ids.data), "rank ", source, "'s ids are not in host memory.");
  for (std::int64_t token = 0; token < ids.rows; ++token) {
    for (const std::int32_t id : std::span(ids.row(token), ids.columns))
      require_in_range("an id", id, no_expert, options.experts - 1);
  }
}

HMOE_DETAIL_INLINE layer_traffic measure_traffic(const dispatcher_options& options, element_type type,
                                                 std::span<const matrix_view<const std::int32_t>> ids_of_rank,
                                                 const std::optional<placement>& table, dispatch_path path,
                                                 row_format out, row_format back) {
  const int ranks = options.exchange.topology.ranks();
  require(ranks > 0 && std::ssize(ids_of_rank) == ranks, "there are ids for ", ids_of_rank.size(),
          " ranks, but options.exchange.topology has ", ranks, ".");
  const placement where = table ? *table : placement::even(options.experts, ranks);
  require(where.experts() == options.experts && where.ranks() == ranks, "the placement has ", where.experts(),
          " experts on ", where.ranks(), " ranks, but the options have ", options.experts, " on ", ranks,
          ".");
  check_options(options);
  for (int source = 0; source < ranks; ++source) check_host_ids(options, source, ids_of_rank[source]);
  const std::int64_t row_bytes =
      out == row_format::none ? options.hidden * size_of(type) : coded_row_bytes(out, options.hidden);
  const std::int64_t coded_bytes = back == row_format::none ? 0 : coded_row_bytes(back, options.hidden);
  if (path == dispatch_path::planned)
    return routing_simulation(options, type, ids_of_rank, where).traffic_for(row_bytes, coded_bytes);
  return direct_simulation(options, type, path, where, row_bytes).traffic_for(ids_of_rank, coded_bytes);
}

}  // namespace hmoe::detail
