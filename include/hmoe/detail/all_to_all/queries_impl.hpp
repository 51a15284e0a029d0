// Defines the functions of <hmoe/exchange/queries.hpp>.
#pragma once

#include <cstdint>

#include <hmoe/detail/all_to_all/traffic_meter.hpp>
#include <hmoe/detail/values/definitions.hpp>

namespace hmoe {

HMOE_DETAIL_INLINE algorithm_choice choose_all_to_all(const topology& nodes, std::int64_t block_bytes,
                                                      const link_costs& costs) {
  const detail::cluster_shape shape(nodes);
  return detail::explain_cheapest(algorithm::automatic, shape, costs, [&](algorithm scheme) {
    return detail::all_to_all_workload(shape, scheme, static_cast<double>(block_bytes));
  });
}

HMOE_DETAIL_INLINE traffic all_to_all_traffic(const exchange_options& options, std::int64_t block_bytes) {
  detail::traffic_meter meter(options);
  const std::int64_t ranks = options.topology.ranks();
  detail::require_in_range("block_bytes", block_bytes, 0, limits::bytes / ranks);
  meter.all_to_all(block_bytes, 0);
  return meter.total();
}

}  // namespace hmoe
