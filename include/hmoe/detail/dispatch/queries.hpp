// Declares the queries about a dispatcher, free of the element type.
#pragma once

#include <cstdint>
#include <span>

#include <hmoe/detail/values/definitions.hpp>
#include <hmoe/detail/values/element_type.hpp>
#include <hmoe/dispatch/options.hpp>
#include <hmoe/dispatch/reports.hpp>

namespace hmoe::detail {

HMOE_DETAIL_INLINE memory_needs measure_memory(const dispatcher_options& options, element_type type,
                                               topology nodes, int rank);

HMOE_DETAIL_INLINE layer_traffic measure_traffic(const dispatcher_options& options, element_type type,
                                                 std::span<const matrix_view<const std::int32_t>> ids_of_rank,
                                                 const traffic_options& query);

}  // namespace hmoe::detail
