// The user's choices as planning reads them, and what planning notes about them.
#pragma once

#include <cstdint>

#include <hmoe/core/routing.hpp>
#include <hmoe/detail/comm/node_barrier.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/dispatch/shape.hpp>

namespace hmoe::detail {

/// Stands for "none" among minima.
inline constexpr std::int32_t unset = INT32_MAX;

/// A routing of either width of id. Choice i is column i % k of token i / k.
struct plan_input {
  const void* ids = nullptr;
  std::int64_t id_stride = 0;
  bool wide_ids = false;
  matrix_view<const float> weights;
  const std::int32_t* live_tokens = nullptr;
  std::int64_t first_token = 0;  // of the batch that `live_tokens` counts, if this is a part of it
  std::int32_t experts = 0;
  std::int32_t tag = 0;  // the caller's
  // In a graph only: the fingerprints of the dispatcher's placement now, and when the graph was captured.
  const std::uint64_t* current_placement = nullptr;
  std::uint64_t captured_placement = 0;

  /// A graph has one placement's sizes built in. After `set_placement`, all of its ids count as bad.
  HMOE_HOST_DEVICE bool stale() const {
    return current_placement != nullptr && *current_placement != captured_placement;
  }

  HMOE_HOST_DEVICE std::int64_t size() const { return weights.rows * weights.columns; }
  HMOE_HOST_DEVICE std::int64_t live_size() const {
    if (live_tokens == nullptr) return size();
    return larger<std::int64_t>(0, smaller(*live_tokens - first_token, weights.rows)) * weights.columns;
  }
  HMOE_HOST_DEVICE std::int64_t id(std::int64_t i) const {
    const std::int64_t at = offset(i, id_stride);
    return wide_ids ? static_cast<const std::int64_t*>(ids)[at] : static_cast<const std::int32_t*>(ids)[at];
  }
  HMOE_HOST_DEVICE float weight(std::int64_t i) const { return weights.data[offset(i, weights.stride)]; }

  /// `no_expert` for padding, and for a bad id.
  HMOE_HOST_DEVICE std::int32_t expert(std::int64_t i) const {
    const std::int64_t value = i < live_size() ? id(i) : no_expert;
    return 0 <= value && value < experts && !stale() ? static_cast<std::int32_t>(value) : no_expert;
  }

  /// Of a choice with no expert: whether that is for a bad id.
  HMOE_HOST_DEVICE bool is_bad(std::int64_t i) const { return i < live_size() && id(i) != no_expert; }

  HMOE_HOST_DEVICE std::int64_t offset(std::int64_t i, std::int64_t stride) const {
    if (stride == weights.columns) return i;
    return i + static_cast<std::uint32_t>(i) / static_cast<std::uint32_t>(weights.columns) *
                   (stride - weights.columns);
  }
};

/// Gathered with atomics during a plan, and reset at its end.
struct plan_notes {
  std::int32_t first_bad_choice = unset;
  std::int32_t negated_largest_count = 0;  // of a slot with more than `rows_per_expert`
  std::int32_t kept = 0;
  std::int32_t refusing_rank = unset;
  std::int32_t overflowing_rank = unset;
  std::int32_t growing_rank = unset;
  std::int32_t sent[most_set_hops] = {};
  std::int32_t received[most_set_hops] = {};
  std::int32_t rank_with_other_tag = unset;
};

/// What went wrong in a plan, if anything. The first two ranks are the same on every rank, and all or none
/// have met another tag. The bad choice is this rank's own.
struct plan_verdict {
  std::int32_t refusing_rank;
  std::int32_t overflowing_rank;
  std::int32_t rows_needed;
  std::int32_t bad_choice;
  std::int64_t bad_id;
  std::int32_t rank_with_other_tag;
  bool must_grow;  // some rank's buffers are too small for now
  bool stale_graph;
};

/// Where fixed-size plans leave their first problem, for the host to poll.
struct plan_status {
  std::uint64_t raised;
  plan_verdict verdict;
};

/// Running totals, in the executor's memory.
struct choice_tally {
  std::int64_t choices = 0;
  std::int64_t dropped = 0;
};

struct expert_key {
  plan_input choices;
  plan_notes* notes;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t expert = choices.expert(i);
    if (expert == no_expert && choices.is_bad(i))
      atomic_min(&notes->first_bad_choice, static_cast<std::int32_t>(i));
    return expert;
  }
};

/// The last act of a plan, by one thread.
struct plan_finisher {
  plan_input choices;
  plan_notes* notes;
  plan_verdict* verdict;
  plan_status* status;  // null for exact sizes
  choice_tally* tally;  // null if the choices have been counted already

  HMOE_HOST_DEVICE void close(std::int32_t refusing_rank, std::int32_t overflowing_rank,
                              std::int32_t rows_needed, bool must_grow) const {
    const std::int32_t bad = notes->first_bad_choice;
    *verdict = {refusing_rank,
                overflowing_rank,
                rows_needed,
                bad,
                bad == unset ? 0 : choices.id(bad),
                notes->rank_with_other_tag,
                must_grow,
                choices.stale()};
    if (status != nullptr &&
        (refusing_rank != unset || overflowing_rank != unset || notes->rank_with_other_tag != unset ||
         verdict->stale_graph) &&
        load_acquire(&status->raised) == 0) {
      status->verdict = *verdict;
      store_release(&status->raised, 1);
    }
    if (tally != nullptr) {
      tally->choices += choices.live_size();
      tally->dropped += choices.live_size() - notes->kept;
    }
    *notes = {};
  }
};

}  // namespace hmoe::detail
