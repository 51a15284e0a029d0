// Reads the library's gates and losses from the Python objects that mirror them, by their `kind`.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "named_tensors.hpp"
#include "options.hpp"

namespace hmoe_torch {

namespace gates = hmoe::gates;
namespace losses = hmoe::losses;

using any_gate =
    std::variant<gates::top_k, gates::balanced, gates::dense_to_sparse, gates::expert_choice, gates::gshard,
                 gates::hash, gates::k_top_1, gates::noisy_top_k, gates::sam, gates::sparsemixer,
                 gates::swipe, gates::switch_top_1, gates::topology_aware, gates::zero>;
using any_loss = std::variant<losses::balance, losses::z, losses::alignment, losses::importance_and_load>;

inline float real_field(nb::handle options, const char* name) {
  return static_cast<float>(field<double>(options, name));
}

inline hmoe::score_function read_score(nb::handle options) {
  using score = hmoe::score_function;
  return field<score>(options, "score",
                      {{"softmax", score::softmax},
                       {"sigmoid", score::sigmoid},
                       {"softmax_of_top_k", score::softmax_of_top_k},
                       {"sqrt_softplus", score::sqrt_softplus}});
}

inline gates::top_k read_top_k(nb::handle gate, const named_tensors& given) {
  return {
      .score = read_score(gate),
      .renormalize = field<bool>(gate, "renormalize"),
      .scale = real_field(gate, "scale"),
      .groups = field<std::int32_t>(gate, "groups"),
      .top_groups = field<std::int32_t>(gate, "top_groups"),
      .group_score = field<hmoe::group_score>(
          gate, "group_score", {{"max", hmoe::group_score::max}, {"sum_top2", hmoe::group_score::sum_top2}}),
      .bias = given.vector<float>("bias"),
      .bias_on = field<hmoe::bias_target>(
          gate, "bias_on", {{"scores", hmoe::bias_target::scores}, {"logits", hmoe::bias_target::logits}}),
      .given_ids = given.matrix<std::int32_t>("given_ids"),
      .token_ids = given.vector<std::int64_t>("token_ids"),
      .chosen_ids = given.matrix<std::int32_t>("chosen_ids"),
      .expert_scales = given.vector<float>("expert_scales"),
      .expert_scales_gradient = given.vector<float>("expert_scales_gradient"),
      .identity_experts = field<std::int32_t>(gate, "identity_experts"),
      .skip_experts = field<std::int32_t>(gate, "skip_experts"),
      .identity_weights = given.vector<float>("identity_weights"),
      .identity_weights_gradient = given.vector<float>("identity_weights_gradient")};
}

inline gates::noisy_top_k read_noisy_top_k(const named_tensors& given) {
  return {given.matrix<float>("noise_logits"), given.matrix<float>("noise_gradient")};
}

/// `table` may be null, for the even placement.
inline any_gate read_gate(nb::handle gate, const named_tensors& given, const hmoe::placement* table) {
  const auto kind = field<std::string>(gate, "kind");
  if (kind == "top_k") return read_top_k(gate, given);
  if (kind == "balanced") return gates::balanced{field<std::int64_t>(gate, "max_tokens")};
  if (kind == "dense_to_sparse")
    return gates::dense_to_sparse{real_field(gate, "temperature"), real_field(gate, "threshold")};
  if (kind == "expert_choice") return gates::expert_choice{field<double>(gate, "factor")};
  if (kind == "gshard") return gates::gshard{};
  if (kind == "hash") {
    return gates::hash{given.vector<std::int64_t>("token_ids"), field<std::uint64_t>(gate, "seed"),
                       given.matrix<std::int32_t>("given_ids")};
  }
  if (kind == "k_top_1") return gates::k_top_1{};
  if (kind == "noisy_top_k") return read_noisy_top_k(given);
  if (kind == "sam") return gates::sam{field<std::int32_t>(gate, "groups")};
  if (kind == "sparsemixer") return gates::sparsemixer{real_field(gate, "jitter")};
  if (kind == "swipe") return gates::swipe{table};
  if (kind == "switch_top_1") return gates::switch_top_1{real_field(gate, "jitter")};
  if (kind == "topology_aware")
    return gates::topology_aware{.share = field<double>(gate, "share"), .placement = table};
  require(kind == "zero", "the gate", "is unknown");
  return gates::zero{};
}

inline any_loss read_loss(nb::handle loss, const named_tensors& given) {
  const auto kind = field<std::string>(loss, "kind");
  if (kind == "z") return losses::z{};
  if (kind == "alignment") return losses::alignment{{field<std::int32_t>(loss, "groups")}};
  if (kind == "importance_and_load") return losses::importance_and_load{read_noisy_top_k(given)};
  require(kind == "balance", "the loss", "is unknown");
  using formula = hmoe::balance_formula;
  return losses::balance{.formula = field<formula>(loss, "formula",
                                                   {{"all_choices", formula::all_choices},
                                                    {"all_choices_times_k", formula::all_choices_times_k},
                                                    {"first_choice", formula::first_choice}}),
                         .score = read_score(loss),
                         .routed_ids = given.matrix<std::int32_t>("routed_ids"),
                         .earlier_counts = given.vector<std::int64_t>("earlier_counts"),
                         .running_counts = given.vector<std::int64_t>("running_counts")};
}

inline hmoe::capacity_options read_capacity(nb::handle options) {
  using hmoe::keep_order;
  return {.experts = field<std::int64_t>(options, "experts"),
          .factor = field<double>(options, "factor"),
          .minimum = field<std::int64_t>(options, "minimum"),
          .keep = field<keep_order>(options, "keep",
                                    {{"token_order", keep_order::token_order},
                                     {"choice_order", keep_order::choice_order},
                                     {"highest_weight", keep_order::highest_weight}}),
          .renormalize_after_drop = field<bool>(options, "renormalize_after_drop")};
}

}  // namespace hmoe_torch
