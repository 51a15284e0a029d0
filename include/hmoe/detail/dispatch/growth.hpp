// How large a dispatcher's buffers are at first, and how they grow. These are pure functions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include <hmoe/detail/dispatch/shape.hpp>

namespace hmoe::detail {

/// Of each inbox and staging buffer. It serves a decoding step, and small layers never grow.
inline constexpr std::int64_t starting_bytes = std::int64_t{1} << 20;

inline std::int64_t starting_rows(const inbox_shape& inbox) {
  return ceil_div(starting_bytes, inbox.row_bytes);
}

inline inbox_layout starting_layout(const inbox_shape& inbox) {
  const std::int64_t rows = inbox.grows ? std::min(starting_rows(inbox), inbox.rows) : inbox.rows;
  return {rows, rows, inbox.row_bytes};
}

/// `shape` has the worst case's bounds. Gives the one that a new dispatcher allocates for.
inline dispatch_shape starting_shape(const dispatch_shape& shape) {
  if (!shape.inbox.grows) return shape;
  const std::int64_t rows = starting_rows(shape.inbox);
  row_counts room{.inbox = rows};
  room.sent.fill(rows);
  room.received.fill(rows);
  return shape.within(room);
}

/// What each rank tells the others when a plan does not fit.
struct room_request {
  row_counts room;
  row_counts needed;
};

/// A quarter more than is needed covers the chance differences between batches of one size.
inline std::int64_t with_headroom(std::int64_t needed) {
  constexpr std::int64_t headroom_divisor = 4;
  return needed + needed / headroom_divisor;
}

/// For a buffer that is too small. Growing by at least half bounds the number of growths when needs creep
/// upwards.
inline std::int64_t with_spare_room(std::int64_t room, std::int64_t needed) {
  return std::max(with_headroom(needed), room + room / 2);
}

/// The new size of one kind of buffer, on any rank.
class growth_rule {
 public:
  /// `rows_of(counts)` picks the kind. Without `spare`, a buffer grows to just what is needed.
  template <class RowsOf>
  growth_rule(std::span<const room_request> all, bool spare, const RowsOf& rows_of) : spare_(spare) {
    std::int64_t most = 0;
    std::int64_t total = 0;
    for (const room_request& rank : all) {
      most = std::max(most, rows_of(rank.needed));
      total += rows_of(rank.needed);
    }
    usual_ = std::min(most, usual_skew * total / std::ssize(all));
  }

  std::int64_t operator()(std::int64_t room, std::int64_t needed) const {
    if (!spare_) return std::max(room, needed);
    const std::int64_t expected = std::max(needed, usual_);
    return needed > room ? with_spare_room(room, expected) : std::max(with_headroom(expected), room);
  }

 private:
  /// Any rank may be the busiest one next, so all prepare for up to this many times the mean. A rank far
  /// above that grows alone.
  static constexpr std::int64_t usual_skew = 2;

  bool spare_;
  std::int64_t usual_ = 0;
};

struct grown_room {
  row_counts own;
  std::int64_t largest_inbox = 0;  // of any rank
  bool inboxes_grow = false;       // the same on every rank
};

inline grown_room grow_room(std::span<const room_request> all, int rank, bool spare) {
  grown_room grown{.own = all[rank].room};
  grown.inboxes_grow =
      std::ranges::any_of(all, [](const room_request& one) { return one.needed.inbox > one.room.inbox; });
  const growth_rule inbox(all, spare, [](const row_counts& rows) { return rows.inbox; });
  const auto inbox_of = [&](const room_request& one) {
    return grown.inboxes_grow ? inbox(one.room.inbox, one.needed.inbox) : one.room.inbox;
  };
  for (const room_request& one : all) grown.largest_inbox = std::max(grown.largest_inbox, inbox_of(one));
  grown.own.inbox = inbox_of(all[rank]);
  for (const auto side : {&row_counts::sent, &row_counts::received}) {
    for (int set_hop = 0; set_hop < most_set_hops; ++set_hop) {
      const auto rows_of = [&](const row_counts& rows) { return (rows.*side)[set_hop]; };
      (grown.own.*side)[set_hop] =
          growth_rule(all, spare, rows_of)(rows_of(all[rank].room), rows_of(all[rank].needed));
    }
  }
  return grown;
}

}  // namespace hmoe::detail
