// Executors, and the gate, which needs nothing else.
#include "handles.hpp"

namespace hmoe::c {
namespace {

gates::top_k read_gate(const hmoe_top_k& gate) {
  return {.score = read_enum("score", gate.score, score_function::sqrt_softplus),
          .renormalize = gate.renormalize != 0,
          .scale = or_default(gate.scale, 1.0F),
          .groups = or_default(gate.groups, 1),
          .top_groups = or_default(gate.top_groups, 1),
          .group_score = read_enum("group_score", gate.group_score, group_score::sum_top2),
          .bias = read_vector<const float>("bias", gate.bias),
          .bias_on = gate.bias_on_logits != 0 ? bias_target::logits : bias_target::scores,
          .given_ids = read_matrix<const std::int32_t>("given_ids", gate.given_ids),
          .token_ids = read_vector<const std::int64_t>("token_ids", gate.token_ids),
          .chosen_ids = read_matrix<std::int32_t>("chosen_ids", gate.chosen_ids),
          .expert_scales = read_vector<const float>("expert_scales", gate.expert_scales),
          .expert_scales_gradient = read_vector<float>("expert_scales_gradient", gate.expert_scales_gradient),
          .identity_experts = gate.identity_experts,
          .skip_experts = gate.skip_experts,
          .identity_weights = read_vector<float>("identity_weights", gate.identity_weights),
          .identity_weights_gradient =
              read_vector<const float>("identity_weights_gradient", gate.identity_weights_gradient)};
}

/// Calls `body(backend, gate, logits, choices, options)`.
template <class Body>
hmoe_status with_gate(hmoe_executor* executor, const hmoe_top_k* from, const hmoe_matrix* logits,
                      const hmoe_routing* choices, const Body& body) {
  return guarded([&] {
    const hmoe_top_k gate = read_struct("the gate", from);
    const hmoe_routing& views = given("the routing", choices);
    const routing chosen{read_matrix<std::int32_t>("ids", views.ids),
                         read_matrix<float>("weights", views.weights), views.live_tokens, views.max_tokens};
    const route_options options{.mask = read_vector<const std::int32_t>("mask", gate.mask)};
    std::visit(
        [&](const auto& exec) {
          body(backend_of(exec), read_gate(gate), read_floating("logits", logits), chosen, options);
        },
        given("the executor", executor).any);
  });
}

}  // namespace
}  // namespace hmoe::c

using namespace hmoe::c;

hmoe_status hmoe_executor_create_host(int32_t threads, hmoe_executor** made) {
  return create(made, [&] { return hmoe::host_executor({.threads = or_default(threads, 1)}); });
}

#if HMOE_WITH_CUDA
hmoe_status hmoe_executor_create_cuda(void* stream, hmoe_executor** made) {
  return create(made, [&] { return hmoe::cuda_executor(static_cast<cudaStream_t>(stream)); });
}

hmoe_status hmoe_executor_set_stream(hmoe_executor* executor, void* stream) {
  return guarded([&] {
    const auto* const on_gpu = std::get_if<hmoe::cuda_executor>(&given("the executor", executor).any);
    require(on_gpu != nullptr, "the host's executor has no stream.");
    on_gpu->set_stream(static_cast<cudaStream_t>(stream));
  });
}
#else
hmoe_status hmoe_executor_create_cuda(void* /*stream*/, hmoe_executor** made) {
  return create(made, []() -> hmoe_executor { built_without("CUDA"); });
}

hmoe_status hmoe_executor_set_stream(hmoe_executor* /*executor*/, void* /*stream*/) {
  return guarded([] { built_without("CUDA"); });
}
#endif

void hmoe_executor_destroy(hmoe_executor* executor) { delete executor; }

hmoe_status hmoe_route(hmoe_executor* executor, const hmoe_top_k* gate, const hmoe_matrix* logits,
                       const hmoe_routing* choices) {
  return with_gate(
      executor, gate, logits, choices,
      [](auto& backend, const auto& top_k, const auto& scores, const auto& chosen, const auto& options) {
        hmoe::detail::route_gate(hmoe::detail::any_scope(backend), top_k,
                                 hmoe::detail::checked_call(backend, scores, chosen, options, true));
      });
}

hmoe_status hmoe_route_backward(hmoe_executor* executor, const hmoe_top_k* gate, const hmoe_matrix* logits,
                                const hmoe_routing* choices, const hmoe_matrix* weights_gradient,
                                const hmoe_matrix* logits_gradient) {
  return with_gate(
      executor, gate, logits, choices,
      [&](auto& backend, const auto& top_k, const auto& scores, const auto& chosen, const auto& options) {
        const auto from =
            read_matrix<const float>("weights_gradient", given("weights_gradient", weights_gradient));
        const any_view to = read_floating("logits_gradient", logits_gradient);
        hmoe::detail::differentiate_gate(
            backend, top_k,
            hmoe::detail::checked_gradient_call(backend, scores, chosen, from, to, options, true));
      });
}
