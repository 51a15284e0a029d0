/// @file
/// What a dispatcher would need and send on any cluster, without making one.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include <hmoe/detail/dispatch/queries.hpp>
#include <hmoe/dispatch/options.hpp>
#include <hmoe/dispatch/reports.hpp>

namespace hmoe {

/// What `make_dispatcher<T>` would need on this rank of these nodes: by default those of the options, or else
/// a single rank. Local; allocates none of it.
template <element T>
memory_needs workspace_bytes(const dispatcher_options& options, topology nodes = {}, int rank = 0) {
  return detail::measure_memory(options, detail::type_of<T>, std::move(nodes), rank);
}

/// The exact traffic of one plan, dispatch and combine of `T` on `options.exchange.topology`, given each
/// rank's ids in host memory. A plan that makes the buffers grow sends more. In a step that
/// is not counted, a rank's first token also decides which replica takes the first turn, so the query's may
/// differ. Local; it allocates, and moves no row.
template <element T>
layer_traffic dispatch_traffic(const dispatcher_options& options,
                               std::span<const matrix_view<const std::int32_t>> ids_of_rank,
                               const traffic_options& query = {}) {
  return detail::measure_traffic(options, detail::type_of<T>, ids_of_rank, query);
}

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/dispatch/queries_impl.hpp>
#endif
