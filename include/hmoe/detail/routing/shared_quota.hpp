// A capacity for all ranks' items together.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/admission.hpp>
#include <hmoe/detail/routing/capacity_formula.hpp>

namespace hmoe::detail {

struct store_capacity {
  capacity_formula formula;
  std::int64_t* items;
  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const { *items = formula(*items); }
};

/// The formula's value for the items of all ranks. They must agree on the formula and on `other_options`, a
/// fingerprint; `names` says what those are.
template <class Backend>
quota shared_quota(const any_scope<Backend>& scope, scratch_frame& frame, const capacity_formula& formula,
                   std::int64_t own_items, const char* names, std::int64_t other_options = 0) {
  if (!scope.is_collective()) return {.value = formula(own_items)};
  const auto items = frame.take<std::int64_t>(2);
  run(scope.backend(), each(1, fill_with<std::int64_t>{items.data, own_items}));
  const exchange_check check =
      sum_with_same_options(scope, items,
                            fingerprint_of(formula.factor.digits, formula.factor.places, formula.minimum,
                                           formula.experts, other_options),
                            names);
  run(scope.backend(), each(1, store_capacity{formula, items.data}));
  return {.stored = items.data, .check = check};
}

}  // namespace hmoe::detail
