/// @file
/// The zero gate: the worst skew there is, for tests and benchmarks.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/parts.hpp>

namespace hmoe {
namespace gates {

/// Every choice is expert 0, with weight 1 / k. Only the shape of the logits is used, so their pointer may be
/// null.
struct zero {};

}  // namespace gates

namespace detail {

template <>
inline constexpr bool reads_logits<gates::zero> = false;

struct send_to_zero {
  gate_call call;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    const bool real = call.is_real(token);
    for (std::int32_t j = 0; j < call.k(); ++j)
      call.write(token, j, real ? 0 : no_expert, real ? quotient(1.0F, to_float(call.k())) : 0);
  }
};

template <class Scope>
void route_gate(Scope& scope, const gates::zero& /*gate*/, const gate_call& call) {
  run(backend_in(scope), each(call.tokens(), send_to_zero{call}));
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::zero& /*gate*/, const gradient_call& call) {
  differentiate_constant(backend, call);
}

}  // namespace detail
}  // namespace hmoe
