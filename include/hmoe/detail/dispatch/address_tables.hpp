// Turns the records of the items that a rank holds into their addresses, and into the records of the next
// hop.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/counting.hpp>

namespace hmoe::detail {

/// As a ranking key: the peer that a choice needs a row sent to, if no earlier choice of its item does.
struct next_rank_key {
  const record* records;
  int per_item;
  merging merge;
  const std::int32_t* next;      // by owner; null when all are delivered
  const std::int32_t* last_leg;  // by owner: whether this hop stays inside its node
  const std::int32_t* halted;

  HMOE_HOST_DEVICE record at(std::int64_t i) const {
    return halted != nullptr && *halted != 0 ? record{} : records[i];
  }
  HMOE_HOST_DEVICE std::int32_t peer(std::int64_t i) const {
    const record choice = at(i);
    return choice.in_inbox() && next != nullptr ? next[choice.target] : no_rank;
  }
  /// Whether a choice that has a peer may share a row with others of its item.
  HMOE_HOST_DEVICE bool merges(std::int64_t i) const {
    return merge == merging::everywhere || detail::merges(merge, last_leg[at(i).target] != 0);
  }
  HMOE_HOST_DEVICE bool in_merged_row(std::int64_t i, std::int32_t to) const {
    return peer(i) == to && merges(i);
  }
  /// The choice that carries choice i's row to `to`.
  HMOE_HOST_DEVICE std::int64_t carrier(std::int64_t i, std::int32_t to) const {
    if (!merges(i)) return i;
    std::int64_t first = i - i % per_item;
    while (!in_merged_row(first, to)) ++first;
    return first;
  }
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t to = peer(i);
    return to != no_rank && carrier(i, to) == i ? to : no_rank;
  }
};

/// By choice.
struct write_addresses {
  next_rank_key key;
  const std::int32_t* local_index;  // by rank
  const std::int32_t* ordinals;
  const std::int32_t* peer_starts;  // each peer's first row in the staging buffer
  address* addresses;
  record* onward;
  int onward_per_item;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const record mine = key.at(i);
    const std::int32_t to = key.peer(i);
    if (to == no_rank) {
      addresses[i] =
          mine.in_inbox() ? address{local_index[mine.target], mine.row, mine.weight} : address{mine.target};
      return;
    }
    const std::int64_t carrier = key.carrier(i, to);
    const std::int32_t row = peer_starts[to] + ordinals[carrier];
    record* const item = onward + std::int64_t{row} * onward_per_item;
    // A merged row is weighted where its choices are delivered. A separate one comes back as it is, and is
    // weighted here.
    if (!key.merges(i)) {
      addresses[i] = {address::staged, row, mine.weight};
      item[0] = {mine.target, mine.row, 1};
      for (int j = 1; j < onward_per_item; ++j) item[j] = {};
      return;
    }
    addresses[i] = {carrier == i ? +address::staged : +address::staged_again, row, 1};
    if (carrier != i) return;
    const std::int64_t first = i - i % key.per_item;
    for (int j = 0; j < key.per_item; ++j)
      item[j] = key.in_merged_row(first + j, to) ? key.at(first + j) : record{};
  }
};

}  // namespace hmoe::detail
