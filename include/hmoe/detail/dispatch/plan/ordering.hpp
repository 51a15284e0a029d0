// Orders the choices that a rank holds: by slot, by next rank, and so on, all in one stable ranking.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/memory/workspace.hpp>
#include <hmoe/detail/dispatch/plan/choices.hpp>

namespace hmoe::detail {

/// Gathered with atomics during a plan.
struct alignas(packet_alignment) plan_notes {
  // The steps that close a plan reset these.
  std::int32_t first_bad_choice = unset;
  std::int32_t dropped = 0;
  std::int32_t too_large = 0;
  // And those that open one reset these.
  std::int32_t negated_largest_count = 0;  // of a slot with more than `rows_per_expert`
  problem heard;
  std::int32_t departures[most_stages][2] = {};  // the items and results that this rank will pass on
};

/// The ways in which choices are ordered. Each list has its own range of keys.
struct key_lists {
  static constexpr std::int32_t none = -1;

  std::uint32_t count = 0;
  std::int32_t bins = 0;
  std::uint32_t merged = 0;  // a bit for each list in which an item's equal keys count once
  std::int32_t of_slots = none;
  std::int32_t slots_per_rank = 0;
  const std::int32_t* group_of[most_key_lists] = {};  // by owner; null for the owner itself
  std::int32_t first_bin[most_key_lists] = {};

  /// Gives the list's number.
  std::int32_t add(const std::int32_t* groups, std::int32_t group_count, bool merges) {
    group_of[count] = groups;
    first_bin[count] = bins;
    bins += group_count;
    merged |= (merges ? 1U : 0U) << count;
    return static_cast<std::int32_t>(count++);
  }

  HMOE_HOST_DEVICE void write(std::int32_t* keys, std::int64_t i, const choice_record& choice) const {
    for (std::int32_t list = 0; list < static_cast<std::int32_t>(count); ++list) {
      std::int32_t key = -1;
      if (choice.has_owner()) {
        const std::int32_t group = group_of[list] == nullptr ? choice.owner : group_of[list][choice.owner];
        key = first_bin[list] + (list == of_slots ? group * slots_per_rank + choice.slot : group);
      }
      keys[i * count + list] = key;
    }
  }
};

/// A level's choices, with their keys. As a functor, it gives the keys to rank.
struct held_choices {
  choice_record* records;
  std::int32_t* keys;  // [choice][list]
  std::int32_t* ordinals;
  divisor k;
  divisor lists;
  std::uint32_t merged;
  // Only for a rank's own tokens: the list that gives their records' ordinals.
  std::int32_t numbering = key_lists::none;
  // Only for a straight plan: the owners' replies, which turn ordinals into rows.
  const std::int32_t* replies = nullptr;
  std::int64_t reply_words = 0;

  HMOE_HOST_DEVICE std::int32_t key(std::int64_t i, std::int32_t list) const {
    return keys[i * lists + list];
  }
  HMOE_HOST_DEVICE std::int32_t ordinal(std::int64_t i, std::int32_t list) const {
    return ordinals[i * lists + list];
  }

  /// The choice that stands for choice i in this list: itself, or the first of its item that it merges with.
  HMOE_HOST_DEVICE std::int64_t lead(std::int64_t i, std::int32_t list) const {
    if ((merged >> list) % 2 == 0) return i;
    const std::int32_t own = key(i, list);
    std::int32_t back = 0;
    const std::int32_t* earlier = &keys[i * lists + list];
    for (std::int32_t j = 1, count = split_index(i, k).rest; j <= count; ++j)
      back = *(earlier -= lists) == own ? j : back;
    return i - back;
  }

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t index) const {
    const std::int32_t own = keys[index];
    if (merged == 0) return own;
    const auto [i, list] = split_index(index, lists);
    return lead(i, list) == i ? own : -1;
  }

  /// In a straight plan, an ordinal of -1 means that the owner takes no rows.
  HMOE_HOST_DEVICE choice_record record(std::int64_t i) const {
    choice_record choice = records[i];
    if (numbering == key_lists::none || !choice.has_owner()) return choice;
    choice.ordinal = ordinal(lead(i, numbering), numbering);
    if (replies == nullptr) return choice;
    const std::int32_t* const reply = replies + choice.owner * reply_words;
    const bool takes_rows = static_cast<problem_kind>(reply[count_block::kind]) == problem_kind::none;
    choice.ordinal = takes_rows ? choice.ordinal + reply[count_block::first_slot + choice.slot] : -1;
    return choice;
  }
};

/// By choice of this rank's own, and at least once: opens a plan.
template <class Pick>
struct find_slots {
  plan_input choices;
  Pick pick;
  key_lists lists;
  choice_record* records;
  std::int32_t* keys;
  plan_notes* notes;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (i < choices.size()) {
      const choice_record choice = record_of(choices, i, pick);
      lists.write(keys, i, choice);
      records[i] = choice;
      if (choice.owner == address::failed) atomic_min(&notes->first_bad_choice, static_cast<std::int32_t>(i));
      if (!choice.has_owner() && i < choices.live_size()) atomic_add(&notes->dropped, 1);
    }
    if (i != 0) return;
    notes->negated_largest_count = 0;
    notes->heard = {};
    for (auto& of_hop : notes->departures) of_hop[0] = of_hop[1] = 0;
  }
};

/// A count block's words before those of the hops.
struct block_words {
  const std::int32_t* slot_counts;
  std::int32_t kind;
  std::int32_t tag;
  std::int32_t tokens;

  HMOE_HOST_DEVICE static block_words in(const std::int32_t* place, count_block block) {
    return {place + count_block::first_slot, place[count_block::kind], place[count_block::tag],
            place[block.tokens()]};
  }
  /// A slot's count, or in the column after the slots the other words.
  HMOE_HOST_DEVICE void write(std::int32_t* place, std::int32_t column, bool is_last) const {
    place[count_block::first_slot + column] = is_last ? tokens : slot_counts[column];
    if (!is_last) return;
    place[count_block::kind] = kind;
    place[count_block::tag] = tag;
  }
};

/// The count blocks that this rank has for the owners, once its choices are ranked.
struct own_blocks {
  const std::int32_t* slot_counts;
  const std::int32_t* token_counts;  // null unless the inbox is one of tokens
  const plan_notes* notes;
  count_block block;
  std::int32_t tag;
  problem_kind known;  // to the host

  HMOE_HOST_DEVICE block_words of(std::int64_t owner) const {
    const problem_kind crowded = notes->too_large != 0 ? problem_kind::too_large : problem_kind::none;
    const problem_kind found = notes->first_bad_choice != unset ? problem_kind::bad_id : crowded;
    return {slot_counts + owner * block.slots, static_cast<std::int32_t>(smaller(known, found)), tag,
            token_counts == nullptr ? 0 : token_counts[owner]};
  }
};

}  // namespace hmoe::detail
