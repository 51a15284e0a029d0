/// @file
/// Gates of the user's own, which `route` runs on either executor. For a GPU, nvcc must compile the call.
#pragma once

#include <cstdint>
#include <type_traits>

#include <hmoe/detail/routing/call.hpp>

namespace hmoe {

/// One real token in `route`. It is valid only during the gate's `choose`, and checks no argument.
class gate_token {
 public:
  /// @private
  HMOE_HOST_DEVICE gate_token(const detail::gate_call& call, std::int64_t index)
      : call_(call), index_(index) {}

  /// The token's row on this rank.
  HMOE_HOST_DEVICE std::int64_t index() const { return index_; }
  /// The number of experts, which is that of the logits' columns.
  HMOE_HOST_DEVICE std::int32_t experts() const { return call_.experts; }
  /// The number of choices, which is that of the routing's columns.
  HMOE_HOST_DEVICE std::int32_t k() const { return call_.k(); }
  /// The token's logit for an expert below `experts()`.
  HMOE_HOST_DEVICE float logit(std::int32_t expert) const { return call_.logits.read(index_, expert); }
  /// The call's `route_options::training`.
  HMOE_HOST_DEVICE bool training() const { return call_.options.training; }
  /// A random number strictly between 0 and 1, and a function of seed, step, global token and `draw` alone.
  HMOE_HOST_DEVICE float uniform(std::int32_t draw) const { return call_.draws(index_).uniform(draw); }

  /// Sets a choice below `k()`. Those left unset are `no_expert`, with weight 0.
  HMOE_HOST_DEVICE void set_choice(std::int32_t choice, std::int32_t expert, float weight) const {
    call_.write(index_, choice, expert, weight);
  }

 private:
  const detail::gate_call& call_;
  std::int64_t index_;
};

/// One real token in `route_backward`. It is valid only during the gate's `backward`, and checks no argument.
class gradient_token {
 public:
  /// @private
  HMOE_HOST_DEVICE gradient_token(const detail::gradient_call& call, std::int64_t index)
      : call_(call), index_(index) {}

  /// The token's row on this rank.
  HMOE_HOST_DEVICE std::int64_t index() const { return index_; }
  /// The number of experts, which is that of the logits' columns.
  HMOE_HOST_DEVICE std::int32_t experts() const { return call_.experts; }
  /// The number of choices, which is that of the routing's columns.
  HMOE_HOST_DEVICE std::int32_t k() const { return call_.k(); }
  /// The token's logit for an expert below `experts()`.
  HMOE_HOST_DEVICE float logit(std::int32_t expert) const { return call_.logits.read(index_, expert); }
  /// The call's `route_options::training`.
  HMOE_HOST_DEVICE bool training() const { return call_.options.training; }
  /// The number that `gate_token::uniform` gave for this `draw`, given the same options.
  HMOE_HOST_DEVICE float uniform(std::int32_t draw) const { return call_.draws(index_).uniform(draw); }

  /// The expert of a choice below `k()`; `no_expert` if the choice was unset or dropped.
  HMOE_HOST_DEVICE std::int32_t expert(std::int32_t choice) const {
    return call_.choices.ids(index_, choice);
  }
  /// The gradient of the weight of a choice below `k()`.
  HMOE_HOST_DEVICE float weights_gradient(std::int32_t choice) const {
    return call_.weights_gradient(index_, choice);
  }
  /// Adds to the gradient of the logit for an expert below `experts()`. That gradient starts at 0.
  HMOE_HOST_DEVICE void add_logit_gradient(std::int32_t to_expert, float amount) const {
    call_.logits_gradient.write(index_, to_expert, call_.logits_gradient.read(index_, to_expert) + amount);
  }

 private:
  const detail::gradient_call& call_;
  std::int64_t index_;
};

/// A trivially copyable struct with `HMOE_HOST_DEVICE void choose(const gate_token&) const`, and for
/// `route_backward` a like `backward(const gradient_token&)`. Tokens run in any order, on a GPU a thread
/// each. Whatever the gate writes, a token with a NaN logit ends with NaN weights and a NaN gradient.
template <class Gate>
concept custom_gate = std::is_trivially_copyable_v<Gate> &&
                      requires(const Gate& gate, const gate_token& token) { gate.choose(token); };

}  // namespace hmoe
