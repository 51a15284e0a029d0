// The top-k gate with all its arrays, and SparseMixer.
#pragma once

#include <cstdint>

#include "context.hpp"
#include "named_tensors.hpp"
#include "options.hpp"

namespace hmoe_torch {

/// A call that is given "logits_gradient" is the backward pass.
template <class Device>
class gates {
 public:
  explicit gates(nb::handle place) : context_(place) {}

  void top_k(nb::handle options, const tensor_map& tensors) {
    const named_tensors given(tensors);
    hmoe::gates::top_k gate = read_gate(options, given["bias"]);
    gate.given_ids = given.matrix<std::int32_t>("given_ids");
    gate.token_ids = given.vector<std::int64_t>("token_ids");
    gate.chosen_ids = given.matrix<std::int32_t>("chosen_ids");
    gate.expert_scales = given.vector<float>("expert_scales");
    gate.expert_scales_gradient = given.vector<float>("expert_scales_gradient");
    gate.identity_weights = given.vector<float>("identity_weights");
    gate.identity_weights_gradient = given.vector<float>("identity_weights_gradient");
    run(gate, given, {});
  }

  void sparsemixer(nb::handle options, const tensor_map& tensors) {
    run(hmoe::gates::sparsemixer{static_cast<float>(field<double>(options, "jitter"))},
        named_tensors(tensors),
        {.training = field<bool>(options, "training"),
         .seed = field<std::uint64_t>(options, "seed"),
         .first_token = field<std::int64_t>(options, "first_token")});
  }

 private:
  template <class Gate>
  void run(const Gate& gate, const named_tensors& given, hmoe::route_options options) {
    options.mask = given.vector<std::int32_t>("mask");
    with_element("logits", given["logits"], [&]<class T>(T) {
      context_.run([&] {
        if (given["logits_gradient"].is_valid()) {
          hmoe::route_backward(context_.executor(), gate, given.matrix<T>("logits"), given.routing(),
                               given.matrix<float>("weights_gradient"), given.matrix<T>("logits_gradient"),
                               options);
        } else {
          hmoe::route(context_.executor(), gate, given.matrix<T>("logits"), given.routing(), options);
        }
      });
    });
  }

  context<Device> context_;
};

template <class Device>
void define_gates(nb::module_& scope) {
  nb::class_<gates<Device>>(scope, "Gates")
      .def(nb::init<nb::handle>())
      .def("top_k", &gates<Device>::top_k)
      .def("sparsemixer", &gates<Device>::sparsemixer);
}

}  // namespace hmoe_torch
