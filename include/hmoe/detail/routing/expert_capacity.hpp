// Defines the one entry point of routing that needs no backend.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/capacity_formula.hpp>
#include <hmoe/detail/routing/entry_points.hpp>

namespace hmoe::detail {

// NOLINTNEXTLINE(misc-definitions-in-headers): it is inline unless one compiled source includes this file
HMOE_DETAIL_INLINE std::int64_t checked_capacity(const capacity_options& options, std::int64_t tokens,
                                                 std::int64_t k) {
  require_in_range("k", k, 1, limits::top_k);
  require_in_range("the number of tokens", tokens, 0, limits::rows * limits::ranks);
  return checked_formula(options)(tokens * k);
}

}  // namespace hmoe::detail
