// The rule of the hash gate.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/gate_parts.hpp>
#include <hmoe/routing/gates/hash.hpp>

namespace hmoe::detail {

struct hash_tokens {
  gates::hash gate;
  gate_call call;

  HMOE_HOST_DEVICE bool has_table() const { return gate.table.data != nullptr || gate.table.rows != 0; }
  HMOE_HOST_DEVICE bool in_table(std::int64_t word) const { return word >= 0 && word < gate.table.rows; }

  HMOE_HOST_DEVICE std::int32_t expert_of(std::int64_t word, std::int32_t choice) const {
    if (has_table()) return in_table(word) ? gate.table(word, choice) : INT32_MAX;
    const std::uint64_t fraction = mix(mix(mix(0, gate.seed), word), choice) >> 32;
    return static_cast<std::int32_t>((fraction * call.experts) >> 32);
  }

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    for (std::int32_t j = 0; j < call.k(); ++j) {
      const std::int32_t id = call.is_real(token) ? expert_of(gate.token_ids[token], j) : no_expert;
      call.write(token, j, id, id == no_expert ? 0.0F : 1.0F);
    }
  }
};

template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::hash& gate, const gate_call& call) {
  Backend& backend = scope.backend();
  const hash_tokens body{gate, call};
  check_view(backend, "token_ids", gate.token_ids, call.tokens());
  if (body.has_table()) check_view(backend, "table", gate.table, gate.table.rows, call.k());
  for (std::int64_t token = 0; backend.host_can_read && body.has_table() && token < call.tokens(); ++token) {
    require(!call.is_real(token) || body.in_table(gate.token_ids[token]), "token_ids[", token, "] is ",
            gate.token_ids[token], ", but the table has ", gate.table.rows, " rows.");
  }
  run(backend, each(call.tokens(), body));
}

template <class Backend>
void differentiate_gate(Backend& backend, const gates::hash& /*gate*/, const gradient_call& call) {
  differentiate_constant(backend, call);
}

}  // namespace hmoe::detail
