// Reads hmoe's options from the Python objects that mirror them. An enumerator arrives as its name.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/hmoe.hpp>

#include "tensors.hpp"

namespace hmoe_torch {

template <class T>
T field(nb::handle options, const char* name) {
  const nb::object given = options.attr(name);
  T value{};
  if (nb::try_cast(given, value)) return value;
  throw std::invalid_argument(std::string("hmoe: ") + name + " cannot be " + nb::repr(given).c_str() + ".");
}

template <class Enum>
Enum field(nb::handle options, const char* name,
           std::initializer_list<std::pair<const char*, Enum>> choices) {
  const auto given = field<std::string>(options, name);
  std::string known;
  for (const auto& [spelling, value] : choices) {
    if (given == spelling) return value;
    known += std::string(known.empty() ? "" : ", ") + spelling;
  }
  throw std::invalid_argument(std::string("hmoe: ") + name + " is '" + given + "'; it must be one of " +
                              known + ".");
}

inline hmoe::dispatch_path read_path(const std::string& name) {
  if (name == "direct") return hmoe::dispatch_path::direct;
  if (name == "tokens") return hmoe::dispatch_path::tokens;
  if (name == "shared") return hmoe::dispatch_path::shared;
  require(name == "planned", "the path", "is unknown");
  return hmoe::dispatch_path::planned;
}

inline hmoe::exchange_options read_exchange(nb::handle options) {
  using hmoe::algorithm;
  const auto nodes = field<std::vector<int>>(options, "nodes");
  return {.algorithm = field<algorithm>(options, "algorithm",
                                        {{"automatic", algorithm::automatic},
                                         {"flat", algorithm::flat},
                                         {"leader", algorithm::leader},
                                         {"rail", algorithm::rail}}),
          .topology = nodes.empty() ? hmoe::topology{} : hmoe::topology::from_labels(nodes),
          .timeout = std::chrono::duration<double>(field<double>(options, "timeout")),
          .windows = field<bool>(options, "windows")};
}

inline hmoe::dispatcher_options read_dispatcher(nb::handle options) {
  using hmoe::sizing, hmoe::summation, hmoe::weighting;
  return {.experts = field<std::int64_t>(options, "experts"),
          .top_k = field<std::int64_t>(options, "top_k"),
          .hidden = field<std::int64_t>(options, "hidden"),
          .max_tokens = field<std::int64_t>(options, "max_tokens"),
          .summation = field<summation>(
              options, "summation", {{"by_node", summation::by_node}, {"by_choice", summation::by_choice}}),
          .sizing = field<sizing>(options, "sizing", {{"exact", sizing::exact}, {"fixed", sizing::fixed}}),
          .weighting = field<weighting>(
              options, "weighting",
              {{"output", weighting::output}, {"input", weighting::input}, {"expert", weighting::expert}}),
          .row_alignment = field<std::int64_t>(options, "row_alignment"),
          .rows_per_expert = field<std::int64_t>(options, "rows_per_expert"),
          .max_inbox_rows = field<std::int64_t>(options, "max_inbox_rows"),
          .max_row_bytes = field<std::int64_t>(options, "max_row_bytes"),
          .inboxes = field<int>(options, "inboxes"),
          .spare_slots = field<int>(options, "spare_slots"),
          .exchange = read_exchange(options.attr("exchange"))};
}

}  // namespace hmoe_torch
