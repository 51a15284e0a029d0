// Chooses the experts whose copying to every rank takes less time than it saves.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/detail/placement/loads.hpp>
#include <hmoe/dispatch/balance_options.hpp>

namespace hmoe::detail {

struct shadow_costs {
  double seconds_per_row;     ///< On the busiest rank.
  double seconds_per_shadow;  ///< Its weights out, and in training its gradients back.
};

inline shadow_costs costs_of(const shadow_options& options) {
  const auto require_positive = [](const char* name, double value) {
    require(std::isfinite(value) && value > 0, name, " is ", value, "; it must be positive and finite.");
  };
  require_in_range("max_shadows", options.max_shadows, 0, limits::experts);
  require_in_range("hidden", options.hidden, 1, limits::width);
  require_in_range("expert_parameters", options.expert_parameters, 1, limits::bytes);
  require_in_range("element_bytes", options.element_bytes, 1, sizeof(double));
  require_in_range("parameter_bytes", options.parameter_bytes, 0, sizeof(double));
  const auto parameter_bytes =
      static_cast<double>(options.parameter_bytes == 0 ? options.element_bytes : options.parameter_bytes);
  const auto parameters = static_cast<double>(options.expert_parameters);
  const double flops = options.flops_per_row == 0 ? 2 * parameters : options.flops_per_row;
  require_positive("flops_per_row", flops);
  require_positive("flops_per_second", options.flops_per_second);
  require_positive("bytes_per_second", options.bytes_per_second);

  // A backward pass has twice the forward's work, and repeats each of its transfers in reverse.
  const double work = options.training ? 3 : 1;
  const double passes = options.training ? 2 : 1;
  const double seconds_per_element = static_cast<double>(options.element_bytes) / options.bytes_per_second;
  const double there_and_back = 2 * static_cast<double>(options.hidden) * seconds_per_element;
  return {.seconds_per_row = work * flops / options.flops_per_second + passes * there_and_back,
          .seconds_per_shadow = passes * parameters * parameter_bytes / options.bytes_per_second};
}

/// Takes the hottest expert off the busiest rank, again and again, and gives the cheapest point on that path.
/// It looks past a step that does not pay, since two ranks may be equally busy.
inline std::vector<std::int32_t> choose_shadows(std::span<const double> loads, const placement& base,
                                                const shadow_options& options) {
  const shadow_costs costs = costs_of(options);
  std::vector<double> unshadowed(loads.begin(), loads.end());
  std::vector<double> rows = loads_of_ranks(unshadowed, base);
  double mean = 0;
  for (const double load : rows) mean += load / base.ranks();

  std::vector<std::int32_t> path;
  double everywhere = 0;  // each rank's own rows for the shadowed experts
  double best_seconds = std::ranges::max(rows) * costs.seconds_per_row;
  std::size_t best_count = 0;
  while (std::ssize(path) < options.max_shadows) {
    const double weights_seconds = static_cast<double>(path.size() + 1) * costs.seconds_per_shadow;
    if (mean * costs.seconds_per_row + weights_seconds >= best_seconds) break;
    const auto busiest = std::ranges::max_element(rows);
    if (*busiest == 0) break;
    const std::int32_t hottest =
        std::ranges::max(base.experts_of(static_cast<int>(busiest - rows.begin())), {},
                         [&](std::int32_t expert) { return unshadowed[expert] / base.replicas_of(expert); });
    path.push_back(hottest);
    everywhere += loads[hottest] / base.ranks();
    unshadowed[hottest] = 0;
    rows = loads_of_ranks(unshadowed, base);
    const double seconds = (std::ranges::max(rows) + everywhere) * costs.seconds_per_row + weights_seconds;
    if (seconds < best_seconds) {
      best_seconds = seconds;
      best_count = path.size();
    }
  }
  path.resize(best_count);
  std::ranges::sort(path);
  return path;
}

}  // namespace hmoe::detail
