// Placements cross to Python as lists, which ops/placement.py wraps.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <vector>

#include "options.hpp"

namespace hmoe_torch {

using expert_lists = std::vector<std::vector<std::int32_t>>;

inline hmoe::placement read_placement(nb::handle table) {
  return {field<std::int64_t>(table, "experts"), field<expert_lists>(table, "experts_of_rank")};
}

inline expert_lists lists_of(const hmoe::placement& table) {
  expert_lists lists;
  for (int rank = 0; rank < table.ranks(); ++rank)
    lists.emplace_back(table.experts_of(rank).begin(), table.experts_of(rank).end());
  return lists;
}

inline hmoe::balance_options read_balance(nb::handle options) {
  return {.slots = field<std::int64_t>(options, "slots"),
          .groups = field<std::int64_t>(options, "groups"),
          .min_replicas = field<std::int64_t>(options, "min_replicas"),
          .tolerance = field<double>(options, "tolerance"),
          .planned_only = field<bool>(options, "planned_only")};
}

inline hmoe::shadow_options read_shadow_costs(nb::handle costs) {
  return {.max_shadows = field<std::int64_t>(costs, "max_shadows"),
          .hidden = field<std::int64_t>(costs, "hidden"),
          .expert_parameters = field<std::int64_t>(costs, "expert_parameters"),
          .element_bytes = field<std::int64_t>(costs, "element_bytes"),
          .parameter_bytes = field<std::int64_t>(costs, "parameter_bytes"),
          .flops_per_row = field<double>(costs, "flops_per_row"),
          .flops_per_second = field<double>(costs, "flops_per_second"),
          .bytes_per_second = field<double>(costs, "bytes_per_second"),
          .training = field<bool>(costs, "training"),
          .topology = hmoe::topology::from_labels(field<std::vector<int>>(costs, "nodes"))};
}

inline void define_placements(nb::module_& scope) {
  using loads = const std::vector<double>&;
  using ranks = const std::vector<int>&;
  scope.def("check_placement", [](nb::handle table) { read_placement(table); });
  scope.def("even_placement",
            [](std::int64_t experts, int count) { return lists_of(hmoe::placement::even(experts, count)); });
  scope.def("balanced_placement", [](loads given, ranks nodes, nb::handle options) {
    return lists_of(
        hmoe::balanced_placement(given, hmoe::topology::from_labels(nodes), read_balance(options)));
  });
  scope.def("rebalanced_placement", [](loads given, ranks nodes, nb::handle current, nb::handle options) {
    hmoe::rebalance_report report;
    const hmoe::placement table = hmoe::rebalanced_placement(
        given, hmoe::topology::from_labels(nodes), read_placement(current), read_balance(options), &report);
    return nb::make_tuple(lists_of(table), report.within_tolerance, report.busiest_load,
                          report.busiest_from_scratch);
  });
  scope.def("shadowed_placement", [](loads given, nb::handle base, nb::handle costs) {
    return lists_of(hmoe::shadowed_placement(given, read_placement(base), read_shadow_costs(costs)));
  });
  scope.def("placement_without", [](nb::handle table, ranks lost) {
    return lists_of(hmoe::placement_without(read_placement(table), lost));
  });
  scope.def("placement_with", [](nb::handle table, int count) {
    return lists_of(hmoe::placement_with(read_placement(table), count));
  });
  scope.def("rank_loads",
            [](loads given, nb::handle table) { return hmoe::rank_loads(given, read_placement(table)); });
  scope.def("experts_to_move", [](nb::handle from, nb::handle to) {
    return hmoe::experts_to_move(read_placement(from), read_placement(to));
  });
}

}  // namespace hmoe_torch
