// How much room a dispatcher has at first, how it grows, and how far it can. These are pure functions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include <hmoe/detail/dispatch/memory/room.hpp>

namespace hmoe::detail {

/// Of each buffer that grows with use. It serves a decoding step, and small layers never grow.
inline constexpr std::int64_t starting_bytes = std::int64_t{1} << 20;

/// One rank's bounds, on one kind of executor.
struct room_bounds {
  const dispatch_shape& shape;
  const rank_routes& routes;
  bool cross_links;

  plan_layout layout(dispatch_path path, planner_kind planner, bool windows, std::int64_t tokens) const {
    return {shape, routes, planner, node_hop_kind(shape, routes, path, planner, windows, cross_links),
            tokens};
  }
  /// What the worst step needs. The carried planner's is the same for every step.
  room worst(dispatch_path path, planner_kind planner, bool windows) const {
    const plan_layout bounds = layout(path, planner, windows, shape.options.max_tokens);
    const bool any_inbox = planner == planner_kind::counted || shape.bounded;
    return room::for_plan(bounds, bounds.room.tokens, any_inbox ? shape.inbox_rows : 0);
  }
  room for_decoding(dispatch_path path, bool windows) const {
    return worst(path, path == dispatch_path::shared ? planner_kind::shared : planner_kind::carried, windows);
  }

  room at_first(bool windows) const {
    const room planned = worst(dispatch_path::planned, planner_kind::counted, windows);
    if (!shape.exact()) return planned;
    room usual;
    if (!shape.bounded) {
      std::ranges::fill(usual.rows, ceil_div(starting_bytes, shape.staged_row_bytes));
      usual[room::inbox] = usual[room::window_inbox] = ceil_div(starting_bytes, shape.row_bytes);
      usual[room::tokens] = decoding_batch;
      return planned.within(usual);
    }
    // Only a relay can need more than this, up to the inboxes of its whole node.
    std::ranges::fill(usual.rows, shape.inbox_rows + shape.options.max_tokens * shape.k);
    usual[room::items] = usual[room::staged] *= std::max(routes.hops(), 1);
    return on_any_path(windows)
        .within(usual)
        .with(for_decoding(dispatch_path::direct, windows))
        .with(for_decoding(dispatch_path::shared, windows));
  }

  room at_most(bool windows) const { return on_any_path(windows).with(on_any_path(false)); }

 private:
  room on_any_path(bool windows) const {
    room all = worst(dispatch_path::planned, planner_kind::counted, windows);
    if (shape.exact()) all = all.with(worst(dispatch_path::direct, planner_kind::counted, windows));
    const plan_layout shared =
        layout(dispatch_path::shared, planner_kind::shared, windows, shape.options.max_tokens);
    return all.with(for_decoding(dispatch_path::direct, windows))
        .with(room::for_plan(shared, shape.options.max_tokens, 0));
  }
};

/// A quarter more than is needed covers the chance differences between batches of one size.
inline std::int64_t with_headroom(std::int64_t needed) {
  constexpr std::int64_t headroom_divisor = 4;
  return needed + needed / headroom_divisor;
}

/// What each rank tells the others when a plan does not fit.
struct room_request {
  room held;
  room needed;
  room most;

  /// Any rank may be the busiest one next, so all prepare for up to twice the mean. A rank far above that
  /// grows alone.
  static room usual_of(std::span<const room_request> all) {
    constexpr std::int64_t usual_skew = 2;
    room largest;
    room total;
    for (const room_request& rank : all) {
      largest = largest.with(rank.needed);
      for (int which = 0; which < room::kinds; ++which) total[which] += rank.needed[which];
    }
    for (std::int64_t& rows : total.rows) rows = usual_skew * rows / std::ssize(all);
    return largest.within(total);
  }

  /// With room to spare. Growing by at least half bounds the number of growths when needs creep upwards.
  room ample(const room& usual) const {
    room grown;
    for (int which = 0; which < room::kinds; ++which) {
      const std::int64_t least = needed[which] > held[which] ? held[which] + held[which] / 2 : 0;
      grown[which] = std::max(with_headroom(std::max(needed[which], usual[which])), least);
    }
    return grown.within(most).with(needed).with(held);
  }
};

}  // namespace hmoe::detail
