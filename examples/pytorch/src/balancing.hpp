// Capacity and the losses, on one rank or over a communicator's.
#pragma once

#include <cstdint>

#include "communicator.hpp"
#include "named_tensors.hpp"

namespace hmoe_torch {

inline hmoe::capacity_options read_capacity(nb::handle options) {
  using hmoe::keep_order;
  return {.experts = field<std::int64_t>(options, "experts"),
          .factor = field<double>(options, "factor"),
          .minimum = field<std::int64_t>(options, "minimum"),
          .keep = field<keep_order>(options, "keep",
                                    {{"token_order", keep_order::token_order},
                                     {"choice_order", keep_order::choice_order},
                                     {"highest_weight", keep_order::highest_weight}}),
          .renormalize_after_drop = field<bool>(options, "renormalize_after_drop")};
}

inline hmoe::losses::balance read_balance_loss(nb::handle options, const named_tensors& given) {
  using formula = hmoe::balance_formula;
  return {.formula = field<formula>(options, "formula",
                                    {{"all_choices", formula::all_choices},
                                     {"all_choices_times_k", formula::all_choices_times_k},
                                     {"first_choice", formula::first_choice}}),
          .score = read_score(options),
          .routed_ids = given.matrix<std::int32_t>("routed_ids"),
          .earlier_counts = given.vector<std::int64_t>("earlier_counts"),
          .running_counts = given.vector<std::int64_t>("running_counts")};
}

/// `ranks` may be null. A loss that is given "logits_gradient" adds its gradient there, and writes no "loss".
template <class Device>
class balancing {
 public:
  explicit balancing(nb::handle place) : context_(place) {}

  void apply_capacity(communicator<Device>* ranks, nb::handle options, const tensor_map& tensors) {
    const hmoe::capacity_options capacity = read_capacity(options);
    run(ranks, [&](auto& scope) { hmoe::apply_capacity(scope, capacity, named_tensors(tensors).routing()); });
  }

  void capacity_backward(nb::handle options, const tensor_map& tensors) {
    const hmoe::capacity_options capacity = read_capacity(options);
    const named_tensors given(tensors);
    context_.run([&] {
      hmoe::capacity_backward(context_.executor(), capacity, given.routing(), given.matrix<float>("weights"),
                              given.matrix<float>("weights_gradient"));
    });
  }

  void balance_loss(communicator<Device>* ranks, nb::handle options, const tensor_map& tensors) {
    const named_tensors given(tensors);
    run_loss(ranks, read_balance_loss(options, given), given);
  }

  void z_loss(communicator<Device>* ranks, const tensor_map& tensors) {
    run_loss(ranks, hmoe::losses::z{}, named_tensors(tensors));
  }

 private:
  template <class Work>
  void run(communicator<Device>* ranks, const Work& work) {
    if (ranks != nullptr) {
      ranks->run(work);
    } else {
      context_.run([&] { work(context_.executor()); });
    }
  }

  template <class Loss>
  void run_loss(communicator<Device>* ranks, const Loss& loss, const named_tensors& given) {
    const hmoe::route_options options{.mask = given.vector<std::int32_t>("mask")};
    with_element("logits", given["logits"], [&]<class T>(T) {
      const hmoe::matrix_view<T> logits = given.matrix<T>("logits");
      run(ranks, [&](auto& scope) {
        if (given["logits_gradient"].is_valid()) {
          hmoe::loss_backward(scope, loss, logits, given.routing(), 1, given.matrix<float>("logits_gradient"),
                              options);
        } else {
          hmoe::compute_loss(scope, loss, logits, given.routing(), given.vector<float>("loss").data, options);
        }
      });
    });
  }

  context<Device> context_;
};

template <class Device>
void define_balancing(nb::module_& scope) {
  constexpr auto given = nb::arg();
  const auto optional = nb::arg().none();
  nb::class_<balancing<Device>>(scope, "Balancing")
      .def(nb::init<nb::handle>())
      .def("apply_capacity", &balancing<Device>::apply_capacity, optional, given, given)
      .def("capacity_backward", &balancing<Device>::capacity_backward)
      .def("balance_loss", &balancing<Device>::balance_loss, optional, given, given)
      .def("z_loss", &balancing<Device>::z_loss, optional, given);
}

}  // namespace hmoe_torch
