// How an inbox is cut into a segment per slot, and the whole plan of a rank that has no peers.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/dispatch/choices.hpp>
#include <hmoe/detail/placement/slot_map.hpp>

namespace hmoe::detail {

struct segments {
  std::int32_t slots;
  std::int64_t row_alignment;
  std::int64_t rows_per_expert;
  std::int64_t capacity;
  std::int64_t room;  // less than the capacity while the buffers can still grow
  plan_notes* notes;
  const std::int32_t* totals;  // rows that want each slot
  std::int32_t* starts;        // the scan of this functor
  std::int32_t* offsets;       // the plan's; all 0 after an overflow
  std::int32_t* counts;
  std::int32_t* inbox_failed;

  /// A slot's rows, with padding. Too many for `rows_per_expert` count as more than any inbox holds.
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t slot) const {
    const std::int32_t rows = totals[slot];
    if (rows_per_expert == 0)
      return static_cast<std::int32_t>(
          smaller<std::int64_t>(row_alignment == 1 ? rows : round_up(rows, row_alignment), INT32_MAX));
    if (rows <= rows_per_expert) return static_cast<std::int32_t>(rows_per_expert);
    atomic_min(&notes->negated_largest_count, -rows);
    return INT32_MAX;
  }

  HMOE_HOST_DEVICE bool overflows() const { return starts[slots] > capacity; }
  HMOE_HOST_DEVICE bool lacks_room() const { return starts[slots] > room && !overflows(); }
  /// 0 if they fit.
  HMOE_HOST_DEVICE std::int32_t rows_needed() const {
    if (!overflows()) return 0;
    return rows_per_expert == 0 ? starts[slots] : -notes->negated_largest_count;
  }

  /// For every index up to and including `slots`.
  HMOE_HOST_DEVICE void publish(std::int64_t slot) const {
    offsets[slot] = overflows() ? 0 : starts[slot];
    if (slot == 0) *inbox_failed = overflows() ? 1 : 0;
    if (slot < slots) counts[slot] = overflows() ? 0 : totals[slot];
  }
};

// A single rank without replicas needs only a ranking by slot, a scan and one pass, which a GPU can chain.

struct single_rank_slot_key {
  expert_key expert;
  const std::int32_t* slot_of_expert;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t chosen = expert(i);
    return chosen == no_expert ? chosen : slot_of_expert[chosen];
  }
};

struct single_rank_segment {
  segments cut;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t slot) const {
    atomic_add(&cut.notes->kept, cut.totals[slot]);
    return cut(slot);
  }
};

struct finish_single_rank_plan {
  segments cut;
  plan_finisher finisher;
  const std::int32_t* slot_of_expert;
  const std::int32_t* ordinals;
  address* addresses;
  std::int64_t* rows_received;

  std::int64_t size() const { return larger<std::int64_t>(finisher.choices.size(), cut.slots + 1); }

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (i < finisher.choices.size()) {
      const std::int32_t expert = finisher.choices.expert(i);
      if (expert == no_expert)
        addresses[i] = {finisher.choices.is_bad(i) ? +address::failed : +address::nowhere};
      else if (cut.overflows())
        addresses[i] = {address::failed};
      else
        addresses[i] = {0, cut.starts[slot_of_expert[expert]] + ordinals[i], finisher.choices.weight(i)};
    }
    if (i <= cut.slots) cut.publish(i);
    if (i != 0) return;
    if (finisher.choices.stale()) *cut.inbox_failed = 1;
    if (rows_received != nullptr) *rows_received += cut.notes->kept;
    finisher.close(cut.notes->first_bad_choice == unset ? unset : 0, cut.overflows() ? 0 : unset,
                   cut.rows_needed(), cut.lacks_room());
  }
};

}  // namespace hmoe::detail
