// The bytes that a dispatcher holds, without making one.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/dispatch/memory/growth.hpp>
#include <hmoe/detail/dispatch/memory/inbox_pool.hpp>
#include <hmoe/detail/dispatch/memory/workspace.hpp>
#include <hmoe/dispatch/reports.hpp>

namespace hmoe::detail {

inline step_memory bytes_of(const dispatch_shape& shape, const rank_routes& routes, const room& rows,
                            bool windows) {
  const auto inboxes = [&](std::int64_t count) {
    return inbox_layout{count, count, shape.row_bytes}.bytes(shape.options.inboxes);
  };
  // Inboxes in a window serve every plan, until the others need larger ones.
  const bool two_pools = 0 < rows[room::window_inbox] && rows[room::window_inbox] < rows[room::inbox];
  return {.inboxes = inboxes(rows[room::inbox]) + (two_pools ? inboxes(rows[room::window_inbox]) : 0),
          .window = windows ? window_layout(shape, routes, rows).bytes() : 0,
          .workspace = workspace(nullptr, shape, routes, rows).bytes,
          .per_plan = plan_storage::bytes_for(shape, routes, rows)};
}

/// It covers both kinds of executor, and a fall-back from windows to messages.
inline memory_needs needs_of(const dispatch_shape& shape, const rank_routes& routes, bool may_have_windows) {
  memory_needs needs;
  const auto raise = [](std::int64_t& most, std::int64_t bytes) { most = std::max(most, bytes); };
  for (const bool cross_links : {false, true}) {
    for (const bool windows : {false, may_have_windows}) {
      const room_bounds bounds{shape, routes, cross_links};
      const step_memory first = bytes_of(shape, routes, bounds.at_first(windows), windows);
      room largest = bounds.at_most(windows);
      // Inboxes that grow in a window may stop just short of the others.
      if (!bounds.at_first(windows).holds(largest, room::window_inbox)) --largest[room::window_inbox];
      const step_memory most = bytes_of(shape, routes, largest, windows);
      raise(needs.inboxes, most.inboxes);
      raise(needs.workspace, most.workspace + most.window);
      raise(needs.per_plan, most.per_plan);
      raise(needs.initial_inboxes, first.inboxes);
      raise(needs.initial_workspace, first.workspace);
      raise(needs.initial_window, first.window);
    }
  }
  return needs;
}

}  // namespace hmoe::detail
