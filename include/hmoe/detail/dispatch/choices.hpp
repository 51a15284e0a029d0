// The user's choices as planning reads them, and what planning notes about them.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/choice_ids.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/dispatch/shape.hpp>

namespace hmoe::detail {

/// Stands for "none" among minima.
inline constexpr std::int32_t unset = INT32_MAX;

/// A routing, as a plan reads it.
struct plan_input : choice_ids {
  const float* weights = nullptr;
  std::int64_t weight_stride = 0;
  std::int32_t tag = 0;  // the caller's
  // In a graph only: the fingerprints of the dispatcher's placement now, and when the graph was captured.
  const std::uint64_t* current_placement = nullptr;
  std::uint64_t captured_placement = 0;

  /// A graph has one placement's sizes built in. After `set_placement`, all of its ids count as bad.
  HMOE_HOST_DEVICE bool stale() const {
    return current_placement != nullptr && *current_placement != captured_placement;
  }

  HMOE_HOST_DEVICE float weight(std::int64_t i) const { return weights[offset(i, weight_stride)]; }
  HMOE_HOST_DEVICE std::int32_t expert(std::int64_t i) const {
    return stale() ? no_expert : choice_ids::expert(i);
  }
};

/// What a rank plans with when it refuses its own input.
inline plan_input no_choices(const dispatch_shape& shape) {
  return {{.k = shape.top_k(), .experts = static_cast<std::int32_t>(shape.options.experts)}};
}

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
  std::int32_t negated_most_tokens = 0;  // of any source of a direct plan
  std::int32_t routing_fingerprint = 0;  // of a shared one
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
  std::int32_t rank_with_other_routing = unset;

  HMOE_HOST_DEVICE bool failed() const {
    return refusing_rank != unset || overflowing_rank != unset || rank_with_other_tag != unset ||
           rank_with_other_routing != unset || stale_graph;
  }
};

/// Where fixed-size plans leave their first problem, for the host to poll.
struct plan_status {
  std::uint64_t raised;
  plan_verdict verdict;

  HMOE_HOST_DEVICE void raise_if_failed(const plan_verdict& found) {
    if (!found.failed() || load_acquire(&raised) != 0) return;
    verdict = found;
    store_release(&raised, 1);
  }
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
    if (status != nullptr) status->raise_if_failed(*verdict);
    if (tally != nullptr) {
      tally->choices += choices.live_size();
      tally->dropped += choices.live_size() - notes->kept;
    }
    *notes = {};
  }
};

}  // namespace hmoe::detail
