// What a placement asks of each rank.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/detail/values/require.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::detail {

inline void check_loads(std::span<const double> loads) {
  double total = 0;
  for (std::size_t expert = 0; expert < loads.size(); ++expert) {
    require(std::isfinite(loads[expert]) && loads[expert] >= 0, "the load of expert ", expert, " is ",
            loads[expert], "; it must be finite and not negative.");
    total += loads[expert];
  }
  require(std::isfinite(total), "the loads' sum is too large for a double; scale them down.");
}

inline std::vector<double> loads_of_ranks(std::span<const double> expert_loads, const placement& table) {
  require(std::ssize(expert_loads) == table.experts(), "there are ", expert_loads.size(),
          " loads, but the placement has ", table.experts(), " experts.");
  check_loads(expert_loads);
  std::vector<double> loads(table.ranks());
  for (int rank = 0; rank < table.ranks(); ++rank) {
    for (const std::int32_t expert : table.experts_of(rank)) {
      loads[rank] += expert_loads[expert] / table.replicas_of(expert);
    }
  }
  return loads;
}

}  // namespace hmoe::detail
