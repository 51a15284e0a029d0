/// @file
/// Gates of the user's own, which `route` runs on either executor.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/detail/routing/parts.hpp>

namespace hmoe {
namespace detail {

/// What both passes may ask about a token.
template <class Call>
class token_facts {
 public:
  HMOE_HOST_DEVICE token_facts(const Call& call, std::int64_t index) : call_(call), index_(index) {}

  /// The token's row on this rank.
  HMOE_HOST_DEVICE std::int64_t index() const { return index_; }
  HMOE_HOST_DEVICE std::int32_t experts() const { return call_.experts; }
  HMOE_HOST_DEVICE std::int32_t k() const { return call_.k(); }
  HMOE_HOST_DEVICE float logit(std::int32_t expert) const { return call_.logits.read(index_, expert); }
  HMOE_HOST_DEVICE bool training() const { return call_.options.training; }
  /// Strictly between 0 and 1, and a function of seed, step, global token and `draw` alone.
  HMOE_HOST_DEVICE float uniform(std::int32_t draw) const { return call_.draws(index_).uniform(draw); }

 protected:
  HMOE_HOST_DEVICE const Call& call() const { return call_; }

 private:
  const Call& call_;
  std::int64_t index_;
};

}  // namespace detail

/// One real token in `route`. It also has `index`, `experts`, `k`, `logit`, `training` and `uniform`.
class gate_token : public detail::token_facts<detail::gate_call> {
 public:
  using token_facts::token_facts;

  /// Sets one of the k choices. Those left unset are `no_expert`.
  HMOE_HOST_DEVICE void set_choice(std::int32_t choice, std::int32_t expert, float weight) const {
    call().write(index(), choice, expert, weight);
  }
};

/// One real token in `route_backward`, with the same facts as `gate_token`.
class gradient_token : public detail::token_facts<detail::gradient_call> {
 public:
  using token_facts::token_facts;

  /// `no_expert` if the choice was unset or dropped.
  HMOE_HOST_DEVICE std::int32_t expert(std::int32_t choice) const {
    return call().choices.ids(index(), choice);
  }
  HMOE_HOST_DEVICE float weights_gradient(std::int32_t choice) const {
    return call().weights_gradient(index(), choice);
  }
  /// The logits' gradient starts at 0.
  HMOE_HOST_DEVICE void add_logit_gradient(std::int32_t to_expert, float amount) const {
    const detail::any_matrix& gradient = call().logits_gradient;
    gradient.write(index(), to_expert, gradient.read(index(), to_expert) + amount);
  }
};

/// A trivially copyable struct with `HMOE_HOST_DEVICE void choose(const gate_token&) const`, and for
/// `route_backward` a like `backward(const gradient_token&)`. Tokens run in any order, on a GPU a thread
/// each. Whatever the gate writes, a token with a NaN logit ends with NaN weights and a NaN gradient.
template <class Gate>
concept custom_gate = std::is_trivially_copyable_v<Gate> &&
                      requires(const Gate& gate, const gate_token& token) { gate.choose(token); };

namespace detail {

template <class Gate>
struct choose_custom {
  Gate gate;
  gate_call call;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    for (std::int32_t j = 0; j < call.k(); ++j) call.write(token, j, no_expert, 0.0F);
    if (!call.is_real(token)) return;
    gate.choose(gate_token(call, token));
    if (!call.has_nan_logit(token)) return;
    for (std::int32_t j = 0; j < call.k(); ++j) {
      if (call.choices.ids(token, j) != no_expert) call.choices.weights(token, j) = float_nan;
    }
  }
};

template <class Gate>
struct differentiate_custom {
  Gate gate;
  gradient_call call;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    if (!call.is_real(token)) return;
    gate.backward(gradient_token(call, token));
    if (!call.has_nan_logit(token)) return;
    for (std::int32_t e = 0; e < call.experts; ++e) call.logits_gradient.write(token, e, float_nan);
  }
};

template <class Scope, custom_gate Gate>
void route_gate(Scope& scope, const Gate& gate, const gate_call& call) {
  run(backend_in(scope), each(call.tokens(), choose_custom<Gate>{gate, call}));
}

template <class Backend, custom_gate Gate>
void differentiate_gate(Backend& backend, const Gate& gate, const gradient_call& call) {
  differentiate_constant(backend, call);
  run(backend, each(call.tokens(), differentiate_custom<Gate>{gate, call}));
}

}  // namespace detail
}  // namespace hmoe
