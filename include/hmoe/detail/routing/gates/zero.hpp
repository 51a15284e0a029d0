// The rule of the zero gate.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/zero.hpp>

namespace hmoe::detail {

struct send_to_zero {
  gate_call call;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    const bool real = call.is_real(token);
    for (std::int32_t j = 0; j < call.k(); ++j)
      call.write(token, j, real ? 0 : no_expert, real ? quotient(1.0F, to_float(call.k())) : 0);
  }
};

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::zero& /*gate*/, const gate_call& call) {
  run(scope.backend(), each(call.tokens(), send_to_zero{call}));
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::zero& /*gate*/, const gradient_call& call) {
  differentiate_constant(backend, call);
}

}  // namespace hmoe::detail
