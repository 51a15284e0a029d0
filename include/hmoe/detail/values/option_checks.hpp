// Refuses options that are out of range.
#pragma once

#include <cstdint>

#include <hmoe/core/limits.hpp>
#include <hmoe/detail/values/require.hpp>
#include <hmoe/dispatch/options.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe::detail {

inline void check_options(const exchange_options& options, int ranks) {
  require(options.topology.ranks() == 0 || options.topology.ranks() == ranks, "the topology has ",
          options.topology.ranks(), " ranks, but the transport has ", ranks, ".");
  require_in_range("algorithm", static_cast<int>(options.algorithm), 0, static_cast<int>(algorithm::rail));
  require_in_range("network_message_bytes", options.network_message_bytes, 0, limits::bytes);
  const link_costs& costs = options.costs;
  for (const double cost : {costs.network_message_seconds, costs.network_bytes_per_second,
                            costs.local_message_seconds, costs.local_bytes_per_second}) {
    require(cost > 0, "costs holds ", cost, "; times and rates must be above 0.");
  }
  require(costs.stage_seconds >= 0, "stage_seconds is ", costs.stage_seconds, "; it must not be negative.");
  require(costs.parallel_speedup >= 1, "parallel_speedup is ", costs.parallel_speedup,
          "; it must be at least 1.");
}

/// Each inbox is a whole buffer, so more would be a mistake.
inline constexpr int most_inboxes = 1024;

inline void check_options(const dispatcher_options& options) {
  require_in_range("experts", options.experts, 1, limits::experts);
  require_in_range("top_k", options.top_k, 1, limits::top_k);
  require_in_range("hidden", options.hidden, 1, limits::width);
  require_in_range("max_tokens", options.max_tokens, 0, limits::rows / options.top_k);
  require_in_range("summation", static_cast<int>(options.summation), 0,
                   static_cast<int>(summation::by_choice));
  require_in_range("sizing", static_cast<int>(options.sizing), 0, static_cast<int>(sizing::fixed));
  require_in_range("weighting", static_cast<int>(options.weighting), 0, static_cast<int>(weighting::expert));
  require_in_range("row_alignment", options.row_alignment, 1, limits::rows);
  require_in_range("rows_per_expert", options.rows_per_expert, 0, limits::rows);
  require(options.rows_per_expert % options.row_alignment == 0, "rows_per_expert is ",
          options.rows_per_expert, ", which is not a multiple of row_alignment, ", options.row_alignment,
          ".");
  require_in_range("max_inbox_rows", options.max_inbox_rows, 0, limits::rows);
  require(options.rows_per_expert == 0 || options.max_inbox_rows == 0,
          "rows_per_expert and max_inbox_rows both size the inbox; give only one.");
  require_in_range("max_row_bytes", options.max_row_bytes, 0, limits::width * std::int64_t{sizeof(float)});
  require_in_range("inboxes", options.inboxes, 1, most_inboxes);
  require_in_range("spare_slots", options.spare_slots, 0, limits::experts);
  require(options.max_multiprocessors >= 0, "max_multiprocessors is ", options.max_multiprocessors,
          "; it must not be negative.");
}

}  // namespace hmoe::detail
