// Drops the choices past each expert's capacity, and differentiates that.
#pragma once

#include <bit>
#include <cstdint>

#include <hmoe/detail/routing/counts.hpp>
#include <hmoe/detail/routing/shared_quota.hpp>
#include <hmoe/routing/capacity_options.hpp>

namespace hmoe::detail {

struct queued_choices {
  choice_ids list;
  matrix_view<const float> weights;
  keep_order keep;

  HMOE_HOST_DEVICE std::int64_t size() const { return list.size(); }
  HMOE_HOST_DEVICE std::int32_t bin(std::int64_t i) const { return list.expert(i); }
  HMOE_HOST_DEVICE std::uint32_t priority(std::int64_t i) const {
    if (keep == keep_order::highest_weight) return priority_of(weights.data[list.offset(i, weights.stride)]);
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

struct drop_choices {
  admission<queued_choices> admitted;
  matrix_view<float> weights;
  bool renormalize;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    const std::int64_t k = weights.columns;
    float sum = 0;
    for (std::int64_t j = 0; j < k; ++j) {
      const std::int64_t i = token * k + j;
      if (admitted.items.bin(i) < 0) continue;
      if (admitted.check.failed()) {
        weights(token, j) = float_nan;
      } else if (!admitted.admits(i)) {
        erase_id(i);
        weights(token, j) = 0;
      }
      sum += weights(token, j);
    }
    if (!renormalize || sum == 0) return;
    for (std::int64_t j = 0; j < k; ++j) {
      float& weight = weights(token, j);
      if (admitted.items.list.id(token * k + j) != no_expert) weight = quotient(weight, sum);
    }
  }

  /// The list only reads, but `apply_capacity` takes no const ids.
  HMOE_HOST_DEVICE void erase_id(std::int64_t i) const {
    const choice_ids& list = admitted.items.list;
    void* const ids = const_cast<void*>(list.data);
    if (list.wide) {
      static_cast<std::int64_t*>(ids)[list.offset(i, list.stride)] = no_expert;
    } else {
      static_cast<std::int32_t*>(ids)[list.offset(i, list.stride)] = no_expert;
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

struct capacity_gradient {
  choice_ids kept;
  matrix_view<const float> weights;
  matrix_view<float> gradient;
  bool renormalize;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    const std::int64_t k = gradient.columns;
    float sum = 0;
    for (std::int64_t j = 0; renormalize && j < k; ++j) {
      if (kept.expert(token * k + j) >= 0) sum += weights(token, j);
    }
    float mean = 0;
    for (std::int64_t j = 0; sum != 0 && j < k; ++j) {
      // Dividing first keeps a tiny weight's product from underflowing.
      if (kept.expert(token * k + j) >= 0)
        mean = fused(quotient(weights(token, j), sum), gradient(token, j), mean);
    }
    for (std::int64_t j = 0; j < k; ++j) {
      float& value = gradient(token, j);
      if (kept.expert(token * k + j) < 0) {
        value = 0;
      } else if (sum != 0) {
        value = quotient(value - mean, sum);
      }
    }
  }
};

template <class Backend>
void drop_past_capacity(const any_scope<Backend>& scope, const capacity_options& options, const any_ids& ids,
                        matrix_view<float> weights, const capacity_counts& counts) {
  Backend& backend = scope.backend();
  const capacity_formula formula = checked_formula(options);
  check_choices(backend, ids, weights);
  check_optional(backend, "counts.requested", counts.requested, options.experts);
  check_optional(backend, "counts.kept", counts.kept, options.experts);
  check_optional(backend, "counts.dropped", counts.dropped, options.experts);

  scratch_frame frame(backend.scratch());
  const queued_choices queue{choice_ids::of(ids.view, ids.live_tokens, options.experts), weights,
                             options.keep};
  const quota room =
      shared_quota(scope, frame, formula, queue.size(), "k or the capacity's options",
                   fingerprint_of(options.keep, options.renormalize_after_drop, weights.columns));
  // Ranks must make the same exchanges, whichever of them want counts.
  if (scope.is_collective() || counts.requested.size + counts.kept.size + counts.dropped.size > 0) {
    const auto requested = frame.take<std::int32_t>(options.experts);
    count_choices(scope, ids, requested);
    run(backend, each(options.experts, split_requests{requested.data, room, counts}));
  }
  const auto admitted = admit_best(scope, frame, queue, queue.list.experts, queue.priority_bits(), room);
  run(backend, each(weights.rows, drop_choices{admitted, weights, options.renormalize_after_drop}));
}

template <class Backend>
void differentiate_capacity(Backend& backend, const capacity_options& options, const any_ids& ids,
                            matrix_view<const float> weights_before, matrix_view<float> weights_gradient) {
  checked_formula(options);
  check_ids(backend, ids);
  check_view(backend, "weights_gradient", weights_gradient, ids.view.rows, ids.view.columns);
  if (options.renormalize_after_drop) {
    check_view(backend, "weights_before", weights_before, ids.view.rows, ids.view.columns);
    check_apart("weights_before", weights_before, "weights_gradient", weights_gradient);
  }
  const choice_ids kept = choice_ids::of(ids.view, ids.live_tokens, options.experts);
  run(backend, each(kept.tokens, capacity_gradient{kept, weights_before, weights_gradient,
                                                   options.renormalize_after_drop}));
}

}  // namespace hmoe::detail
