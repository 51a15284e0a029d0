/// @file
/// What an all-to-all would do on any cluster, without running it.
#pragma once

#include <cstdint>

#include <hmoe/detail/values/definitions.hpp>
#include <hmoe/exchange/options.hpp>
#include <hmoe/exchange/traffic.hpp>

namespace hmoe {

/// The algorithm that an all-to-all of `block_bytes` per pair of ranks would use on these nodes, and why.
/// Local; allocates.
HMOE_DETAIL_INLINE algorithm_choice choose_all_to_all(const topology& nodes, std::int64_t block_bytes,
                                                      const link_costs& costs = {});

/// The traffic of an all-to-all with `block_bytes` per pair of ranks, on `options.topology`, which must not
/// be empty. Local; allocates.
HMOE_DETAIL_INLINE traffic all_to_all_traffic(const exchange_options& options, std::int64_t block_bytes);

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/all_to_all/queries_impl.hpp>
#endif
