/// @file
/// Limits each expert's choices, on one rank or over all of them.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include <hmoe/detail/routing/admission.hpp>
#include <hmoe/detail/routing/decimal.hpp>
#include <hmoe/routing/counts.hpp>

namespace hmoe {

/// Which of an expert's choices stay. Ties go to the earliest token.
enum class keep_order : std::uint8_t {
  token_order,     ///< Those of the earliest tokens.
  choice_order,    ///< All first choices in token order, then all second choices, and so on.
  highest_weight,  ///< Those with the largest weights; NaN ranks last.
};

/// Each expert keeps at most `max(minimum, ceil(tokens * k * factor / experts))` choices. Padding counts
/// among the tokens.
struct capacity_options {
  std::int64_t experts = 0;
  double factor = 1;  ///< Taken as the decimal that was written.
  std::int64_t minimum = 0;
  keep_order keep = keep_order::token_order;
  bool renormalize_after_drop = false;  ///< Divides each token's kept weights by their sum.
};

/// Optional outputs of `apply_capacity`, each `[experts]` or empty.
struct capacity_counts {
  vector_view<std::int32_t> requested{};
  vector_view<std::int32_t> kept{};
  vector_view<std::int32_t> dropped{};
};

namespace detail {

inline capacity_formula checked_formula(const capacity_options& options) {
  require_ieee_math();
  require_in_range("capacity's experts", options.experts, 1, limits::experts);
  require_in_range("capacity's minimum", options.minimum, 0, INT64_MAX);
  require_enumerator("capacity's keep", options.keep, keep_order::highest_weight);
  require(options.factor > 0 || options.minimum > 0, "capacity's factor is ", options.factor,
          "; it must be above 0 unless there is a minimum. To drop nothing, do not apply a capacity.");
  return {checked_decimal("capacity's factor", options.factor), options.minimum, options.experts};
}

template <class Id>
struct queued_choices {
  listed_ids<Id> list;
  matrix_view<const float> weights;
  keep_order keep;

  HMOE_HOST_DEVICE std::int64_t size() const { return list.size(); }
  HMOE_HOST_DEVICE std::int32_t bin(std::int64_t i) const { return list(i); }
  HMOE_HOST_DEVICE std::uint32_t priority(std::int64_t i) const {
    if (keep == keep_order::highest_weight) return priority_of(weights(list.token_of(i), list.choice_of(i)));
    return keep == keep_order::token_order
               ? 0
               : static_cast<std::uint32_t>(weights.columns - 1 - list.choice_of(i));
  }
  int priority_bits() const {
    if (keep == keep_order::highest_weight) return float_priority_bits;
    return keep == keep_order::token_order
               ? 0
               : static_cast<int>(std::bit_width(static_cast<std::uint32_t>(weights.columns - 1)));
  }
};

template <class Id>
struct drop_choices {
  admission<queued_choices<Id>> verdict;
  basic_routing<Id> choices;
  bool renormalize;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    const std::int64_t k = choices.ids.columns;
    float sum = 0;
    for (std::int64_t j = 0; j < k; ++j) {
      const std::int64_t i = token * k + j;
      if (verdict.items.bin(i) < 0) continue;
      if (verdict.check.failed()) {
        choices.weights(token, j) = float_nan;
      } else if (!verdict.admits(i)) {
        choices.ids(token, j) = no_expert;
        choices.weights(token, j) = 0;
      }
      sum += choices.weights(token, j);
    }
    if (!renormalize || sum == 0) return;
    for (std::int64_t j = 0; j < k; ++j) {
      float& weight = choices.weights(token, j);
      if (choices.ids(token, j) != no_expert) weight = quotient(weight, sum);
    }
  }
};

struct split_requests {
  const std::int32_t* requested;
  quota room;
  capacity_counts counts;

  HMOE_HOST_DEVICE void operator()(std::int64_t e) const {
    const std::int32_t kept = narrow_count(smaller<std::int64_t>(requested[e], room.get()));
    if (counts.requested.size > 0) counts.requested[e] = requested[e];
    if (counts.kept.size > 0) counts.kept[e] = kept;
    if (counts.dropped.size > 0) counts.dropped[e] = requested[e] - kept;
  }
};

template <class Id>
struct capacity_gradient {
  listed_ids<Id> kept;
  matrix_view<const float> weights;
  matrix_view<float> gradient;
  bool renormalize;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    const std::int64_t k = gradient.columns;
    float sum = 0;
    for (std::int64_t j = 0; renormalize && j < k; ++j) {
      if (kept(token * k + j) >= 0) sum += weights(token, j);
    }
    float mean = 0;
    for (std::int64_t j = 0; sum != 0 && j < k; ++j) {
      // Dividing first keeps a tiny weight's product from underflowing.
      if (kept(token * k + j) >= 0) mean = fused(quotient(weights(token, j), sum), gradient(token, j), mean);
    }
    for (std::int64_t j = 0; j < k; ++j) {
      float& value = gradient(token, j);
      if (kept(token * k + j) < 0) {
        value = 0;
      } else if (sum != 0) {
        value = quotient(value - mean, sum);
      }
    }
  }
};

}  // namespace detail

/// The most choices that an expert keeps of `tokens` tokens with `k` choices each.
inline std::int64_t expert_capacity(const capacity_options& options, std::int64_t tokens, std::int64_t k) {
  detail::require_in_range("k", k, 1, limits::top_k);
  detail::require_in_range("the number of tokens", tokens, 0, limits::rows * limits::ranks);
  return detail::checked_formula(options)(tokens * k);
}

/// Drops the choices past each expert's capacity, in place: they become `no_expert` with weight 0. Ids out of
/// range are left for the plan to report. Does not wait for a GPU, and allocates only scratch space on first
/// use.
///
/// With a communicator it is collective: the ranks keep exactly what one rank holding all their tokens would,
/// and `counts` are sums over the ranks. Ranks that give different options all throw on the host, and get NaN
/// weights on a GPU.
template <routing_scope Scope, class Id>
void apply_capacity(Scope&& scope, const capacity_options& options, const basic_routing<Id>& choices,
                    const capacity_counts& counts = {}) {
  static_assert(!std::is_const_v<Id>, "dropping writes to the routing");
  using namespace detail;
  auto& backend = backend_in(scope);
  const capacity_formula formula = checked_formula(options);
  check_choices(backend, choices);
  check_optional(backend, "counts.requested", counts.requested, options.experts);
  check_optional(backend, "counts.kept", counts.kept, options.experts);
  check_optional(backend, "counts.dropped", counts.dropped, options.experts);

  scratch_frame frame(backend.scratch());
  const queued_choices<Id> queue{list_choices(choices, options.experts), choices.weights, options.keep};
  const quota room =
      shared_quota(scope, frame, formula, queue.size(), "k or the capacity's options",
                   fingerprint_of(options.keep, options.renormalize_after_drop, choices.ids.columns));
  // Ranks must make the same exchanges, whichever of them want counts.
  if (is_collective<Scope> || counts.requested.size + counts.kept.size + counts.dropped.size > 0) {
    const auto requested = frame.take<std::int32_t>(options.experts);
    count_experts(scope, choices, requested);
    run(backend, each(options.experts, split_requests{requested.data, room, counts}));
  }
  const auto verdict = admit_best(scope, frame, queue, queue.list.experts, queue.priority_bits(), room);
  run(backend, each(choices.ids.rows, drop_choices<Id>{verdict, choices, options.renormalize_after_drop}));
}

/// Turns the gradient of the weights that `apply_capacity` left in `choices` into that of the weights it was
/// given, in place. `weights_before` is a copy of those; it is read only with `renormalize_after_drop`, and
/// may otherwise be empty. Never collective; does not wait for a GPU or allocate.
template <routing_scope Scope, class Id>
void capacity_backward(Scope&& scope, const capacity_options& options, const basic_routing<Id>& choices,
                       matrix_view<const float> weights_before, matrix_view<float> weights_gradient) {
  using namespace detail;
  auto& backend = backend_in(scope);
  checked_formula(options);
  check_ids(backend, choices);
  check_view(backend, "weights_gradient", weights_gradient, choices.ids.rows, choices.ids.columns);
  if (options.renormalize_after_drop) {
    check_view(backend, "weights_before", weights_before, choices.ids.rows, choices.ids.columns);
    check_apart("weights_before", weights_before, "weights_gradient", weights_gradient);
  }
  run(backend, each(choices.ids.rows, capacity_gradient<std::remove_const_t<Id>>{
                                          list_choices(choices, options.experts), weights_before,
                                          weights_gradient, options.renormalize_after_drop}));
}

}  // namespace hmoe
