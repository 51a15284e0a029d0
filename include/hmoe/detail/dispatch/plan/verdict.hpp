// What can go wrong with a plan, in a form that ranks can merge in any order.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/atomics.hpp>

namespace hmoe::detail {

/// The earlier one is reported.
enum class problem_kind : std::uint8_t {
  stale_graph,
  refused,  // a bad argument
  other_tag,
  other_tokens,  // this and the other differences are between ranks that share a batch
  other_call,
  bad_id,
  other_routing,
  other_values,
  other_gradients,
  too_large,  // for the carried planner
  overflow,
  few_own_rows,
  no_memory,
  must_grow,
  none,
};

/// A kind, a rank, and the rows that the rank needed, in one word of which the least is the one to report.
struct problem {
  static constexpr int kind_shift = 56;
  static constexpr int rank_shift = 32;

  std::uint64_t bits = std::uint64_t{static_cast<std::uint8_t>(problem_kind::none)} << kind_shift;

  HMOE_HOST_DEVICE static problem of(problem_kind kind, std::int64_t rank, std::int32_t rows = 0) {
    if (kind == problem_kind::none) return {};
    return {std::uint64_t{static_cast<std::uint8_t>(kind)} << kind_shift |
            static_cast<std::uint64_t>(rank) << rank_shift | static_cast<std::uint32_t>(rows)};
  }

  HMOE_HOST_DEVICE problem_kind kind() const { return static_cast<problem_kind>(bits >> kind_shift); }
  int rank() const { return static_cast<int>(bits % (std::uint64_t{1} << kind_shift) >> rank_shift); }
  HMOE_HOST_DEVICE std::int32_t rows() const { return static_cast<std::int32_t>(bits); }
  /// Whether it is more than a reason to plan again.
  HMOE_HOST_DEVICE bool is_failure() const {
    return kind() < problem_kind::must_grow && kind() != problem_kind::too_large;
  }
  /// Whether no rank's inbox can be trusted.
  HMOE_HOST_DEVICE bool voids_step() const { return kind() <= problem_kind::other_tag; }

  HMOE_HOST_DEVICE problem with(problem other) const { return other.bits < bits ? other : *this; }
  /// As `with`, by many threads at once.
  HMOE_HOST_DEVICE void note(problem other) {
    if (other.kind() != problem_kind::none) atomic_min(&bits, other.bits);
  }
};

/// Stands for "none" among minima.
inline constexpr std::int32_t unset = INT32_MAX;

struct plan_verdict {
  problem found;
  std::int32_t bad_choice = unset;  // this rank's own first
  std::int64_t bad_id = 0;
};

/// Where calls that cannot throw leave their first problem, for the host to poll.
struct plan_status {
  std::uint64_t raised;
  plan_verdict verdict;

  HMOE_HOST_DEVICE void raise_if_failed(const plan_verdict& latest) {
    if (!latest.found.is_failure() || load_acquire(&raised) != 0) return;
    verdict = latest;
    store_release(&raised, 1);
  }
};

/// What only the experts' ranks can know of a step that was not counted, and so comes back with the rows.
struct returned_verdict {
  problem found;
  std::int32_t voided = 0;  // whether the rows are not all from one step
};

/// Words that must be equal on all ranks that share a batch.
struct batch_prints {
  enum index : std::uint8_t { tag, tokens, call, routing, values, gradients, count };

  std::uint32_t words[count] = {};

  /// What it means if this word differs.
  HMOE_HOST_DEVICE static problem_kind difference(int word) {
    const problem_kind first = word <= call ? problem_kind::other_tag : problem_kind::other_routing;
    return static_cast<problem_kind>(static_cast<int>(first) + (word <= call ? word : word - routing));
  }
};

}  // namespace hmoe::detail
