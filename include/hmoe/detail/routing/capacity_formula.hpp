// How many choices an expert keeps.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/decimal.hpp>
#include <hmoe/routing/capacity_options.hpp>

namespace hmoe::detail {

/// `max(minimum, ceil(items * factor / experts))`.
struct capacity_formula {
  decimal factor;
  std::int64_t minimum;
  std::int64_t experts;

  HMOE_HOST_DEVICE std::int64_t operator()(std::int64_t items) const {
    return larger(minimum, factor.share_of(items, experts, true));
  }
};

inline capacity_formula checked_formula(const capacity_options& options) {
  require_ieee_math();
  require_in_range("capacity's experts", options.experts, 1, limits::experts);
  require_in_range("capacity's minimum", options.minimum, 0, INT64_MAX);
  require_enumerator("capacity's keep", options.keep, keep_order::highest_weight);
  require(options.factor > 0 || options.minimum > 0, "capacity's factor is ", options.factor,
          "; it must be above 0 unless there is a minimum. To drop nothing, do not apply a capacity.");
  return {checked_decimal("capacity's factor", options.factor), options.minimum, options.experts};
}

}  // namespace hmoe::detail
