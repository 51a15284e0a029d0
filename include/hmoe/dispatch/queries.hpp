/// @file
/// What a dispatcher would need and send on any cluster, without making one.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include <hmoe/core/row_format.hpp>
#include <hmoe/detail/dispatch/queries.hpp>
#include <hmoe/dispatch/options.hpp>
#include <hmoe/dispatch/placement.hpp>
#include <hmoe/dispatch/reports.hpp>

namespace hmoe {

/// What `make_dispatcher<T>` would need on this rank of these nodes: by default those of the options, or else
/// a single rank. Local; allocates none of it.
template <element T>
memory_needs workspace_bytes(const dispatcher_options& options, topology nodes = {}, int rank = 0) {
  return detail::measure_memory(options, detail::type_of<T>, std::move(nodes), rank);
}

/// What `dispatch_traffic` needs to know beyond the dispatcher's options.
struct traffic_options {
  /// Left empty, `placement::even`.
  std::optional<hmoe::placement> placement{};
  /// Whether dispatch sends FP8.
  bool fp8 = false;
  /// The path. A direct one has no traffic of a plan, since its dispatch carries the ids and weights. A
  /// shared one reads the first rank's ids.
  dispatch_path path = dispatch_path::planned;
  /// The format in which dispatch sends, unless `fp8` is set.
  row_format format = row_format::none;
  /// The format in which combine sends between nodes.
  row_format combine_format = row_format::none;
};

/// The exact traffic of one plan, dispatch and combine of `T` on `options.exchange.topology`, given each
/// rank's ids in host memory. A plan that makes the buffers grow sends more. Local; it allocates, and moves
/// no row.
template <element T>
layer_traffic dispatch_traffic(const dispatcher_options& options,
                               std::span<const matrix_view<const std::int32_t>> ids_of_rank,
                               const traffic_options& query = {}) {
  return detail::measure_traffic(options, detail::type_of<T>, ids_of_rank, query.placement, query.path,
                                 query.fp8 ? row_format::fp8 : query.format, query.combine_format);
}

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/dispatch/queries_impl.hpp>
#endif
