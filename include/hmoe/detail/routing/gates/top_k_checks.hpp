// Checks of a top-k gate's given ids, expert scales, and identity and skip experts.
#pragma once

#include <cstdint>
#include <initializer_list>

#include <hmoe/detail/routing/checks.hpp>
#include <hmoe/routing/gates/top_k.hpp>

namespace hmoe::detail {

/// A token's given ids; null if its row is outside the table.
HMOE_HOST_DEVICE inline const std::int32_t* given_row(const gates::top_k& gate, std::int64_t token) {
  const std::int64_t row = gate.token_ids.data == nullptr ? token : gate.token_ids[token];
  return row >= 0 && row < gate.given_ids.rows ? gate.given_ids.row(row) : nullptr;
}

template <class Backend>
void check_given_ids(Backend& backend, const gates::top_k& gate, const gate_call& call) {
  check_optional(backend, "token_ids", gate.token_ids, call.tokens());
  if (!is_given(gate.given_ids)) {
    require(gate.token_ids.size == 0, "token_ids is set, but not given_ids, the table whose rows it names.");
    return;
  }
  // An empty batch cannot show whether it has token ids.
  const bool is_table = gate.token_ids.size != 0 || call.tokens() == 0;
  check_view(backend, "given_ids", gate.given_ids, is_table ? gate.given_ids.rows : call.tokens(), call.k());
  // The backward pass reads the given ids again, after capacity may have changed the routing.
  check_apart("given_ids", gate.given_ids, "routing.ids", call.choices.ids);
  for (std::int64_t token = 0; backend.host_can_read && token < call.tokens(); ++token) {
    if (!call.is_real(token)) continue;
    const std::int32_t* const ids = given_row(gate, token);
    if (ids == nullptr) {
      fail(errc::invalid_argument, "token_ids[", token, "] is ", gate.token_ids[token],
           ", but given_ids has ", gate.given_ids.rows, " rows.");
    }
    for (std::int32_t j = 0; j < call.k(); ++j) {
      require(no_expert <= ids[j] && ids[j] < call.experts, "given_ids has ", ids[j], " for token ", token,
              "; it must hold experts from 0 to ", call.experts - 1, ", or -1.");
    }
  }
}

/// What both passes read.
template <class Backend>
void check_shared_arrays(Backend& backend, const gates::top_k& gate, const gate_call& call) {
  require_in_range("identity_experts", gate.identity_experts, 0, limits::experts);
  require_in_range("skip_experts", gate.skip_experts, 0, limits::experts);
  require(gate.identity_experts + gate.skip_experts < call.experts, "identity_experts (",
          gate.identity_experts, ") and skip_experts (", gate.skip_experts,
          ") leave no real expert among the ", call.experts, " columns of logits.");
  check_optional(backend, "expert_scales", gate.expert_scales, call.experts);
  check_given_ids(backend, gate, call);
}

struct named_view {
  const char* name;
  any_view view;
};

/// Refuses an output of the gate's own that overlaps an array which either pass uses.
inline void check_own_output(const char* name, const any_view& output, const gates::top_k& gate,
                             const gate_call& call) {
  if (output.data == nullptr) return;
  for (const named_view& other :
       std::initializer_list<named_view>{{"logits", call.logits.view(call.tokens(), call.experts)},
                                         {"routing.ids", call.choices.ids},
                                         {"routing.weights", call.choices.weights},
                                         {"mask", as_row(call.options.mask)},
                                         {"bias", as_row(gate.bias)},
                                         {"given_ids", gate.given_ids},
                                         {"expert_scales", as_row(gate.expert_scales)}}) {
    check_apart(name, output, other.name, other.view);
  }
}

template <class Backend>
void check_forward_arrays(Backend& backend, const gates::top_k& gate, const gate_call& call) {
  check_shared_arrays(backend, gate, call);
  if (is_given(gate.chosen_ids)) {
    check_view(backend, "chosen_ids", gate.chosen_ids, call.tokens(), call.k());
    check_own_output("chosen_ids", gate.chosen_ids, gate, call);
  }
  if (gate.identity_experts > 0) {
    check_view(backend, "identity_weights", gate.identity_weights, call.tokens());
    check_own_output("identity_weights", as_row(gate.identity_weights), gate, call);
  } else {
    require(gate.identity_weights.size == 0, "identity_weights is set, but identity_experts is 0.");
  }
}

template <class Backend>
void check_backward_arrays(Backend& backend, const gates::top_k& gate, const gradient_call& call) {
  check_shared_arrays(backend, gate, call);
  if (gate.identity_experts > 0)
    check_view(backend, "identity_weights_gradient", gate.identity_weights_gradient, call.tokens());
  check_optional(backend, "expert_scales_gradient", gate.expert_scales_gradient, call.experts);
  require(gate.expert_scales_gradient.size == 0 || gate.expert_scales.size != 0,
          "expert_scales_gradient is set, but not expert_scales.");
  check_own_output("expert_scales_gradient", as_row(gate.expert_scales_gradient), gate, call);
}

}  // namespace hmoe::detail
