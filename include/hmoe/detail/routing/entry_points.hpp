// The functions that the public routing headers call. They are templates on the backend alone.
//
// definitions.hpp defines them, and instances.hpp lists them for the compiled libraries.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/any_scope.hpp>
#include <hmoe/detail/routing/arguments.hpp>
#include <hmoe/detail/routing/call.hpp>
#include <hmoe/detail/values/definitions.hpp>
#include <hmoe/dispatch/placement.hpp>
#include <hmoe/routing/capacity_options.hpp>
#include <hmoe/routing/losses.hpp>

namespace hmoe::detail {

// Checks of the arguments that all gates, or all losses, have.
template <class Backend>
gate_call checked_call(Backend& backend, const any_view& logits, const routing& choices,
                       const route_options& options, bool with_logits);
template <class Backend>
gradient_call checked_gradient_call(Backend& backend, const any_view& logits, const routing& choices,
                                    matrix_view<const float> weights_gradient,
                                    const any_view& logits_gradient, const route_options& options,
                                    bool with_logits);
template <class Backend>
gate_call checked_loss_call(Backend& backend, const any_view& logits, const routing& choices, float* result,
                            const route_options& options);
template <class Backend>
loss_gradient_call checked_loss_gradient_call(Backend& backend, const any_view& logits,
                                              const routing& choices, float coefficient,
                                              const any_view& logits_gradient, const route_options& options);

// The forward passes of the gates.
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::balanced& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::dense_to_sparse& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::expert_choice& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::gshard& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::hash& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::k_top_1& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::noisy_top_k& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::sam& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::sparsemixer& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::swipe& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::switch_top_1& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::top_k& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::topology_aware& gate, const gate_call& call);
template <class Backend>
void route_gate(const any_scope<Backend>& scope, const gates::zero& gate, const gate_call& call);

// Their backward passes. The last is for weights that are constants.
template <class Backend>
void differentiate_gate(Backend& backend, const gates::balanced& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::dense_to_sparse& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::expert_choice& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::gshard& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::hash& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::k_top_1& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::noisy_top_k& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::sam& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::sparsemixer& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::swipe& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::switch_top_1& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::top_k& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::topology_aware& gate, const gradient_call& call);
template <class Backend>
void differentiate_gate(Backend& backend, const gates::zero& gate, const gradient_call& call);
template <class Backend>
void differentiate_constant(Backend& backend, const gradient_call& call);

// The losses and their gradients.
template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::alignment& loss, const gate_call& call,
                   float* result);
template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::balance& loss, const gate_call& call,
                   float* result);
template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::importance_and_load& loss,
                   const gate_call& call, float* result);
template <class Backend>
void evaluate_loss(const any_scope<Backend>& scope, const losses::z& loss, const gate_call& call,
                   float* result);
template <class Backend>
void differentiate_loss(const any_scope<Backend>& scope, const losses::alignment& loss,
                        const loss_gradient_call& call);
template <class Backend>
void differentiate_loss(const any_scope<Backend>& scope, const losses::balance& loss,
                        const loss_gradient_call& call);
template <class Backend>
void differentiate_loss(const any_scope<Backend>& scope, const losses::importance_and_load& loss,
                        const loss_gradient_call& call);
template <class Backend>
void differentiate_loss(const any_scope<Backend>& scope, const losses::z& loss,
                        const loss_gradient_call& call);

// Counts and capacity. These check their own arguments.
template <class Backend>
void count_choices(const any_scope<Backend>& scope, const any_ids& ids, vector_view<std::int32_t> counts);
template <class Backend>
void send_counts_to_owners(const any_scope<Backend>& scope, const placement* table,
                           vector_view<const std::int32_t> local_expert_count,
                           matrix_view<std::int32_t> global_expert_count);
template <class Backend>
void adjust_biases(const any_scope<Backend>& scope, vector_view<const std::int32_t> loads, float rate,
                   vector_view<float> bias);
template <class Backend>
void drop_past_capacity(const any_scope<Backend>& scope, const capacity_options& options, const any_ids& ids,
                        matrix_view<float> weights, const capacity_counts& counts);
template <class Backend>
void differentiate_capacity(Backend& backend, const capacity_options& options, const any_ids& ids,
                            matrix_view<const float> weights_before, matrix_view<float> weights_gradient);
HMOE_DETAIL_INLINE std::int64_t checked_capacity(const capacity_options& options, std::int64_t tokens,
                                                 std::int64_t k);

}  // namespace hmoe::detail
