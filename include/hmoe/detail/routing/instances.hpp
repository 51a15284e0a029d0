// Lists the entry points of routing for one backend.
//
// `prefix` is `template` in a compiled library's source, and `extern template` for its users.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/entry_points.hpp>

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are keywords and types
#define HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, Gate)                                  \
  prefix void route_gate(const any_scope<Backend>&, const gates::Gate&, const gate_call&); \
  prefix void differentiate_gate(Backend&, const gates::Gate&, const gradient_call&);

#define HMOE_DETAIL_LOSS_INSTANCES(prefix, Backend, Loss)                                              \
  prefix void evaluate_loss(const any_scope<Backend>&, const losses::Loss&, const gate_call&, float*); \
  prefix void differentiate_loss(const any_scope<Backend>&, const losses::Loss&, const loss_gradient_call&);

#define HMOE_DETAIL_ROUTING_INSTANCES(prefix, Backend)                                                   \
  namespace hmoe::detail {                                                                               \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, balanced)                                                  \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, dense_to_sparse)                                           \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, expert_choice)                                             \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, gshard)                                                    \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, hash)                                                      \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, k_top_1)                                                   \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, noisy_top_k)                                               \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, sam)                                                       \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, sparsemixer)                                               \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, swipe)                                                     \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, switch_top_1)                                              \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, top_k)                                                     \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, topology_aware)                                            \
  HMOE_DETAIL_GATE_INSTANCES(prefix, Backend, zero)                                                      \
  HMOE_DETAIL_LOSS_INSTANCES(prefix, Backend, alignment)                                                 \
  HMOE_DETAIL_LOSS_INSTANCES(prefix, Backend, balance)                                                   \
  HMOE_DETAIL_LOSS_INSTANCES(prefix, Backend, importance_and_load)                                       \
  HMOE_DETAIL_LOSS_INSTANCES(prefix, Backend, z)                                                         \
  prefix gate_call checked_call(Backend&, const any_view&, const routing&, const route_options&, bool);  \
  prefix gradient_call checked_gradient_call(Backend&, const any_view&, const routing&,                  \
                                             matrix_view<const float>, const any_view&,                  \
                                             const route_options&, bool);                                \
  prefix gate_call checked_loss_call(Backend&, const any_view&, const routing&, float*,                  \
                                     const route_options&);                                              \
  prefix loss_gradient_call checked_loss_gradient_call(Backend&, const any_view&, const routing&, float, \
                                                       const any_view&, const route_options&);           \
  prefix void differentiate_constant(Backend&, const gradient_call&);                                    \
  prefix void count_choices(const any_scope<Backend>&, const any_ids&, vector_view<std::int32_t>);       \
  prefix void send_counts_to_owners(const any_scope<Backend>&, const placement*,                         \
                                    vector_view<const std::int32_t>, matrix_view<std::int32_t>);         \
  prefix void adjust_biases(const any_scope<Backend>&, vector_view<const std::int32_t>, float,           \
                            vector_view<float>);                                                         \
  prefix void drop_past_capacity(const any_scope<Backend>&, const capacity_options&, const any_ids&,     \
                                 matrix_view<float>, const capacity_counts&);                            \
  prefix void differentiate_capacity(Backend&, const capacity_options&, const any_ids&,                  \
                                     matrix_view<const float>, matrix_view<float>);                      \
  }
// NOLINTEND(bugprone-macro-parentheses)
