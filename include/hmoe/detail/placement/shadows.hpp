// Chooses the copies of experts that take less time than they save.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/loads.hpp>
#include <hmoe/detail/placement/shadow_round.hpp>
#include <hmoe/dispatch/balance_options.hpp>

namespace hmoe::detail {

struct shadow_costs {
  double seconds_per_row;     ///< On the busiest rank.
  double seconds_per_shadow;  ///< Its weights over a rank's link, and in training its gradients back.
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

/// The lowest level that the limits allow, from `floor` up, and its copies.
inline shadow_choice lowest_level(const row_shares& start, const topology& nodes, const shadow_limits& limits,
                                  double floor) {
  // They leave the level within a thousandth of the excess.
  constexpr int halvings = 10;
  const auto attempt = [&](double level) {
    std::optional<shadow_choice> near = shadow_round(start, nodes, limits, level, true).run();
    return near || nodes.nodes() <= 1 ? near : shadow_round(start, nodes, limits, level, false).run();
  };
  if (std::optional<shadow_choice> even = attempt(floor)) return *std::move(even);
  shadow_choice best{.busiest = start.busiest()};
  for (int i = 0; i < halvings; ++i) {
    const double level = (floor + best.busiest) / 2;
    if (std::optional<shadow_choice> found = attempt(level))
      best = *std::move(found);
    else
      floor = level;
  }
  return best;
}

/// Allows each rank's link more and more copies, and gives the cheapest result. It looks past a number that
/// does not pay, since two ranks may be equally busy.
inline shadow_choice choose_shadows(std::span<const double> loads, const placement& base,
                                    const shadow_options& options) {
  // A rank's rows are whole, and a step's time varies by more than this.
  constexpr double level_enough = 1.005;
  const shadow_costs costs = costs_of(options);
  require(options.topology.ranks() == 0 || options.topology.ranks() == base.ranks(), "the topology has ",
          options.topology.ranks(), " ranks, but the placement has ", base.ranks(), ".");
  const row_shares start(loads, base);
  const double floor = start.mean() * level_enough;
  const auto seconds = [&](double busiest, std::int64_t transfers) {
    return busiest * costs.seconds_per_row + static_cast<double>(transfers) * costs.seconds_per_shadow;
  };
  shadow_choice best{.busiest = start.busiest()};
  // No rank could use more: it would be sending each of its experts to every rank.
  const std::int64_t most_transfers =
      options.max_shadows == 0 ? 0
                               : std::max(std::min<std::int64_t>(options.max_shadows, base.experts()),
                                          start.most_slots() * doublings(base.ranks() - 1));
  for (std::int64_t allowed = 1; allowed < 2 * most_transfers;
       allowed += std::max<std::int64_t>(1, allowed / 2)) {
    if (best.busiest <= floor || seconds(floor, allowed) >= seconds(best.busiest, best.transfers)) break;
    shadow_choice tried =
        lowest_level(start, options.topology, {std::min(allowed, options.max_shadows), allowed}, floor);
    if (seconds(tried.busiest, tried.transfers) < seconds(best.busiest, best.transfers))
      best = std::move(tried);
  }
  return best;
}

}  // namespace hmoe::detail
