// The rows that a plan needs on one rank, or that the rank's buffers have room for.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/plan/layout.hpp>

namespace hmoe::detail {

struct room {
  enum kind : std::uint8_t {
    tokens,  // of the rank's own
    items,   // that arrive, over all hops
    staged,  // in messages
    inbox,
    // These are in windows, so the ranks can only change them together.
    window_items,
    window_rows,
    window_inbox,
    kinds,
  };

  std::int64_t rows[kinds] = {};

  HMOE_HOST_DEVICE std::int64_t& operator[](int which) { return rows[which]; }
  HMOE_HOST_DEVICE std::int64_t operator[](int which) const { return rows[which]; }

  HMOE_HOST_DEVICE bool holds(const room& needed, int first = 0, int end = kinds) const {
    bool all = true;
    for (int which = first; which < end; ++which) all &= needed[which] <= rows[which];
    return all;
  }
  room with(room other) const {
    for (int which = 0; which < kinds; ++which) other[which] = larger(other[which], rows[which]);
    return other;
  }
  room within(room most) const {
    for (int which = 0; which < kinds; ++which) most[which] = smaller(most[which], rows[which]);
    return most;
  }

  HMOE_HOST_DEVICE static room for_level(std::int64_t own_tokens, std::int64_t inbox_rows, bool straight) {
    room needed;
    needed[tokens] = own_tokens;
    needed[inbox] = inbox_rows;
    needed[window_inbox] = straight ? inbox_rows : 0;
    return needed;
  }

  /// Adds a hop that starts from `held` items.
  HMOE_HOST_DEVICE void add(const hop_layout& one, std::int64_t held) {
    rows[items] += one.arrived.items;
    if (one.kind == hop_kind::messages) {
      rows[staged] += one.sent.results + one.arrived.results;
      return;
    }
    rows[window_items] = larger(rows[window_items], one.arrived.items);
    const std::int64_t out = one.kind == hop_kind::leave ? held : one.arrived.items;
    rows[window_rows] =
        larger(larger(rows[window_rows], out), one.results_stay ? one.arrived.results : one.sent.results);
  }

  static room for_plan(const plan_layout& layout, std::int64_t own_tokens, std::int64_t inbox_rows) {
    room needed = for_level(own_tokens, inbox_rows, layout.straight());
    const bool shared = layout.planner == planner_kind::shared;
    for (int index = 0; index < layout.hop_count; ++index)
      needed.add(layout.hops[index], shared       ? 0
                                     : index == 0 ? own_tokens
                                                  : layout.hops[index - 1].arrived.items);
    if (shared) needed[items] = own_tokens * layout.hop_count;
    return needed;
  }
};

}  // namespace hmoe::detail
