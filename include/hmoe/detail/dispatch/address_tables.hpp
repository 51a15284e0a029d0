// Turns the records of the items that a rank holds into their addresses, and into the records of the next
// hop.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/counting.hpp>

namespace hmoe::detail {

/// As a ranking key: the peer that a choice needs a row sent to, if no earlier choice of its item does.
struct next_rank_key {
  const choice_record* records;
  int per_item;
  merging merge;
  const std::int32_t* next;           // by owner; null when all are delivered
  const std::int32_t* stays_in_node;  // by owner: whether this hop stays inside its node
  const std::int32_t* halted;

  HMOE_HOST_DEVICE choice_record at(std::int64_t i) const {
    return halted != nullptr && *halted != 0 ? choice_record{} : records[i];
  }
  HMOE_HOST_DEVICE std::int32_t peer(std::int64_t i) const {
    const choice_record choice = at(i);
    return choice.has_owner() && next != nullptr ? next[choice.owner] : no_rank;
  }
  /// Whether a choice that has a peer may share a row with others of its item.
  HMOE_HOST_DEVICE bool merges(std::int64_t i) const {
    return merge == merging::everywhere || detail::merges(merge, stays_in_node[at(i).owner] != 0);
  }
  HMOE_HOST_DEVICE bool in_merged_row(std::int64_t i, std::int32_t to) const {
    return peer(i) == to && merges(i);
  }
  /// The first of the choices that share choice i's row to `to`.
  HMOE_HOST_DEVICE std::int64_t first_in_row(std::int64_t i, std::int32_t to) const {
    if (!merges(i)) return i;
    std::int64_t first = i - i % per_item;
    while (!in_merged_row(first, to)) ++first;
    return first;
  }
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t to = peer(i);
    return to != no_rank && first_in_row(i, to) == i ? to : no_rank;
  }
};

/// By choice.
struct write_addresses {
  next_rank_key key;
  const std::int32_t* local_index;  // by rank
  const std::int32_t* ordinals;
  const std::int32_t* peer_starts;  // each peer's first row in the staging buffer
  address* addresses;
  choice_record* onward;
  int onward_per_item;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const choice_record mine = key.at(i);
    const std::int32_t to = key.peer(i);
    if (to == no_rank) {
      addresses[i] =
          mine.has_owner() ? address{local_index[mine.owner], mine.row, mine.weight} : address{mine.owner};
      return;
    }
    const std::int64_t first_in_row = key.first_in_row(i, to);
    const std::int32_t row = peer_starts[to] + ordinals[first_in_row];
    choice_record* const item = onward + std::int64_t{row} * onward_per_item;
    // A merged row is weighted where its choices are delivered. A separate one comes back as it is, and is
    // weighted here.
    if (!key.merges(i)) {
      addresses[i] = {address::staged, row, mine.weight};
      item[0] = {mine.owner, mine.row, 1};
      for (int j = 1; j < onward_per_item; ++j) item[j] = {};
      return;
    }
    addresses[i] = {first_in_row == i ? +address::staged : +address::staged_again, row, 1};
    if (first_in_row != i) return;
    const std::int64_t first = i - i % key.per_item;
    for (int j = 0; j < key.per_item; ++j)
      item[j] = key.in_merged_row(first + j, to) ? key.at(first + j) : choice_record{};
  }
};

}  // namespace hmoe::detail
