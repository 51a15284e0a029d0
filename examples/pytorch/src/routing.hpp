// Gates, capacity, losses and counts, on one rank or over a communicator's.
#pragma once

#include <nanobind/stl/optional.h>

#include <cstdint>
#include <optional>
#include <variant>

#include "communicator.hpp"
#include "gates.hpp"
#include "placement.hpp"

namespace hmoe_torch {

/// `ranks` may be null. A gate or a loss that is given "logits_gradient" runs its backward pass. One that is
/// given a `seed` is in training.
template <class Device>
class routing {
  using scope = communicator<Device>*;
  using seed_type = std::optional<std::uint64_t>;

 public:
  explicit routing(nb::handle place) : context_(place) {}

  void gate(scope ranks, nb::handle options, const tensor_map& tensors, seed_type seed,
            std::int64_t first_token, nb::handle placement) {
    const named_tensors given(tensors);
    std::optional<hmoe::placement> table;
    if (!placement.is_none()) table = read_placement(placement);
    const any_gate chosen = read_gate(options, given, table ? &*table : nullptr);
    const hmoe::route_options batch = read_batch(given, seed, first_token);
    with_element("logits", given["logits"], [&]<class T>(T) {
      const hmoe::matrix_view<T> logits = given.matrix<T>("logits");
      const hmoe::routing choices = given.routing();
      if (!given["logits_gradient"].is_valid()) {
        return run(ranks, [&](auto& over) {
          std::visit([&](const auto& rule) { hmoe::route(over, rule, logits, choices, batch); }, chosen);
        });
      }
      const hmoe::matrix_view<const float> of_weights = given.matrix<float>("weights_gradient");
      const hmoe::matrix_view<T> of_logits = given.matrix<T>("logits_gradient");
      const auto differentiate = [&](const auto& rule) {
        hmoe::route_backward(context_.executor(), rule, logits, choices, of_weights, of_logits, batch);
      };
      context_.run([&] { std::visit(differentiate, chosen); });
    });
  }

  void loss(scope ranks, nb::handle options, const tensor_map& tensors, seed_type seed,
            std::int64_t first_token) {
    const named_tensors given(tensors);
    const any_loss chosen = read_loss(options, given);
    const hmoe::route_options batch = read_batch(given, seed, first_token);
    const hmoe::routing choices = given.routing();
    const hmoe::matrix_view<float> gradient = given.matrix<float>("logits_gradient");
    float* const result = given.vector<float>("loss").data;
    with_element("logits", given["logits"], [&]<class T>(T) {
      const hmoe::matrix_view<T> logits = given.matrix<T>("logits");
      run(ranks, [&](auto& over) {
        const auto compute = [&](const auto& rule) {
          if (result != nullptr) {
            hmoe::compute_loss(over, rule, logits, choices, result, batch);
          } else {
            hmoe::loss_backward(over, rule, logits, choices, 1, gradient, batch);
          }
        };
        std::visit(compute, chosen);
      });
    });
  }

  void capacity(scope ranks, nb::handle options, const tensor_map& tensors) {
    const named_tensors given(tensors);
    const hmoe::capacity_options limit = read_capacity(options);
    if (!given["weights_gradient"].is_valid())
      return run(ranks, [&](auto& over) { hmoe::apply_capacity(over, limit, given.routing()); });
    context_.run([&] {
      hmoe::capacity_backward(context_.executor(), limit, given.routing(), given.matrix<float>("weights"),
                              given.matrix<float>("weights_gradient"));
    });
  }

  void count_experts(scope ranks, nb::handle /*options*/, const tensor_map& tensors) {
    const named_tensors given(tensors);
    run(ranks, [&](auto& over) {
      hmoe::count_experts(over, given.routing(), given.vector<std::int32_t>("counts"));
    });
  }

  void update_bias(scope ranks, float rate, const tensor_map& tensors) {
    const named_tensors given(tensors);
    run(ranks, [&](auto& over) {
      hmoe::update_bias(over, given.vector<std::int32_t>("loads"), rate, given.vector<float>("bias"));
    });
  }

 private:
  static hmoe::route_options read_batch(const named_tensors& given, seed_type seed,
                                        std::int64_t first_token) {
    return {.mask = given.vector<std::int32_t>("mask"),
            .training = seed.has_value(),
            .seed = seed.value_or(0),
            .first_token = first_token};
  }

  template <class Work>
  void run(scope ranks, const Work& work) {
    if (ranks != nullptr) {
      ranks->run(work);
    } else {
      context_.run([&] { work(context_.executor()); });
    }
  }

  context<Device> context_;
};

template <class Device>
void define_routing(nb::module_& scope) {
  using self = routing<Device>;
  constexpr auto given = nb::arg();
  const auto optional = nb::arg().none();
  nb::class_<self>(scope, "Routing")
      .def(nb::init<nb::handle>())
      .def("gate", &self::gate, optional, given, given, optional, given, optional)
      .def("loss", &self::loss, optional, given, given, optional, given)
      .def("capacity", &self::capacity, optional, given, given)
      .def("count_experts", &self::count_experts, optional, optional, given)
      .def("update_bias", &self::update_bias, optional, given, given);
}

}  // namespace hmoe_torch
