// Runs a user's gate, with a thread for each token. `Token` is the public class that the gate is given.
#pragma once

#include <cstdint>

#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/routing/entry_points.hpp>

namespace hmoe::detail {

template <class Token, class Gate>
struct choose_custom {
  Gate gate;
  gate_call call;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    for (std::int32_t j = 0; j < call.k(); ++j) call.write(token, j, no_expert, 0.0F);
    if (!call.is_real(token)) return;
    gate.choose(Token(call, token));
    if (!call.has_nan_logit(token)) return;
    for (std::int32_t j = 0; j < call.k(); ++j) {
      if (call.choices.ids(token, j) != no_expert) call.choices.weights(token, j) = float_nan;
    }
  }
};

template <class Token, class Gate>
struct differentiate_custom {
  Gate gate;
  gradient_call call;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    if (!call.is_real(token)) return;
    gate.backward(Token(call, token));
    if (!call.has_nan_logit(token)) return;
    for (std::int32_t e = 0; e < call.experts; ++e) call.logits_gradient.write(token, e, float_nan);
  }
};

template <class Backend, class Body>
void run_custom_gate(Backend& backend, const each_step<Body>& step) {
  static_assert(
      requires { run(backend, step); },
      "a custom gate needs <hmoe/host/routing.hpp>, or on a GPU <hmoe/cuda/routing.cuh> and nvcc");
  run(backend, step);
}

template <class Token, class Backend, class Gate>
void route_custom_gate(Backend& backend, const Gate& gate, const gate_call& call) {
  run_custom_gate(backend, each(call.tokens(), choose_custom<Token, Gate>{gate, call}));
}

template <class Token, class Backend, class Gate>
void differentiate_custom_gate(Backend& backend, const Gate& gate, const gradient_call& call) {
  differentiate_constant(backend, call);
  run_custom_gate(backend, each(call.tokens(), differentiate_custom<Token, Gate>{gate, call}));
}

}  // namespace hmoe::detail
