#include "replay/gate_settings.hpp"

#include <hmoe/core/limits.hpp>

namespace hmoe::replay {
namespace {

float read_float(const settings& keys, const std::string& key, float fallback) {
  return static_cast<float>(keys.number(key, fallback));
}

std::int32_t read_count(const settings& keys, const std::string& key) {
  return static_cast<std::int32_t>(keys.integer(key, 1, limits::experts));
}

any_gate read_top_k(const settings& keys) {
  keys.allow_only({"kind", "score", "renormalize", "scale", "groups", "top_groups", "group_score", "bias_on",
                   "ids", "expert_scales", "identity_experts", "skip_experts"});
  gates::top_k gate;
  gate.score = keys.choice<score_function>("score", {{"softmax", score_function::softmax},
                                                     {"sigmoid", score_function::sigmoid},
                                                     {"softmax_of_top_k", score_function::softmax_of_top_k},
                                                     {"sqrt_softplus", score_function::sqrt_softplus}});
  gate.renormalize = keys.flag("renormalize", gate.renormalize);
  gate.scale = read_float(keys, "scale", gate.scale);
  if (keys.has("groups") || keys.has("top_groups") || keys.has("group_score")) {
    gate.groups = read_count(keys, "groups");
    gate.top_groups = read_count(keys, "top_groups");
    gate.group_score = keys.choice<group_score>(
        "group_score", {{"max", group_score::max}, {"sum_top2", group_score::sum_top2}});
  }
  if (keys.has("bias_on")) {
    gate.bias_on = keys.choice<bias_target>(
        "bias_on", {{"scores", bias_target::scores}, {"logits", bias_target::logits}});
  }
  gate.identity_experts = static_cast<std::int32_t>(keys.integer("identity_experts", 0, limits::experts, 0));
  gate.skip_experts = static_cast<std::int32_t>(keys.integer("skip_experts", 0, limits::experts, 0));
  return gate;
}

/// The keys that say which arrays a top-k gate has, and how wide they are.
void read_top_k_arrays(const settings& keys, const gates::top_k& gate, routing_case& input) {
  input.columns += gate.identity_experts + gate.skip_experts;
  input.has_expert_scales = keys.flag("expert_scales", false);
  if (keys.has("ids")) {
    input.ids_from = keys.choice<id_source>(
        "ids", {{"logits", id_source::logits}, {"given", id_source::given}, {"table", id_source::table}});
  }
}

template <class Gate>
any_gate read_plain(const settings& keys) {
  keys.allow_only({"kind"});
  return Gate{};
}

any_gate read_hash(const settings& keys) {
  keys.allow_only({"kind", "seed"});
  return gates::hash{.seed = static_cast<std::uint64_t>(keys.integer("seed", 0, INT64_MAX, 0))};
}

any_gate read_sam(const settings& keys) {
  keys.allow_only({"kind", "groups"});
  return gates::sam{.groups = read_count(keys, "groups")};
}

any_gate read_dense_to_sparse(const settings& keys) {
  keys.allow_only({"kind", "temperature", "threshold"});
  const gates::dense_to_sparse usual;
  return gates::dense_to_sparse{.temperature = read_float(keys, "temperature", usual.temperature),
                                .threshold = read_float(keys, "threshold", usual.threshold)};
}

any_gate read_switch(const settings& keys) {
  keys.allow_only({"kind", "jitter"});
  return gates::switch_top_1{.jitter = read_float(keys, "jitter", gates::switch_top_1{}.jitter)};
}

any_gate read_sparsemixer(const settings& keys) {
  keys.allow_only({"kind", "jitter"});
  return gates::sparsemixer{.jitter = read_float(keys, "jitter", gates::sparsemixer{}.jitter)};
}

any_gate read_topology_aware(const settings& keys) {
  keys.allow_only({"kind", "share"});
  return gates::topology_aware{.share = keys.number("share", gates::topology_aware{}.share)};
}

any_gate read_expert_choice(const settings& keys) {
  keys.allow_only({"kind", "factor"});
  return gates::expert_choice{.factor = keys.number("factor", gates::expert_choice{}.factor)};
}

void read_gate(const settings& keys, routing_case& input) {
  using reader = any_gate (*)(const settings&);
  const std::vector<std::pair<std::string, reader>> kinds{{"top_k", read_top_k},
                                                          {"k_top_1", read_plain<gates::k_top_1>},
                                                          {"hash", read_hash},
                                                          {"sam", read_sam},
                                                          {"balanced", read_plain<gates::balanced>},
                                                          {"dense_to_sparse", read_dense_to_sparse},
                                                          {"noisy_top_k", read_plain<gates::noisy_top_k>},
                                                          {"gshard", read_plain<gates::gshard>},
                                                          {"switch_top_1", read_switch},
                                                          {"swipe", read_plain<gates::swipe>},
                                                          {"topology_aware", read_topology_aware},
                                                          {"zero", read_plain<gates::zero>},
                                                          {"expert_choice", read_expert_choice},
                                                          {"sparsemixer", read_sparsemixer}};
  input.gate = (keys.has("kind") ? keys.choice("kind", kinds) : read_top_k)(keys);
  input.gate_name = kinds[input.gate.index()].first;  // listed in the variant's order
  if (const auto* const top_k = std::get_if<gates::top_k>(&input.gate))
    read_top_k_arrays(keys, *top_k, input);
}

capacity_options read_capacity(const settings& keys, std::int64_t experts) {
  keys.allow_only({"factor", "minimum", "keep", "renormalize_after_drop"});
  capacity_options capacity{.experts = experts, .factor = keys.number("factor")};
  capacity.minimum = keys.integer("minimum", 0, INT64_MAX, capacity.minimum);
  capacity.renormalize_after_drop = keys.flag("renormalize_after_drop", capacity.renormalize_after_drop);
  if (keys.has("keep")) {
    capacity.keep = keys.choice<keep_order>("keep", {{"token_order", keep_order::token_order},
                                                     {"choice_order", keep_order::choice_order},
                                                     {"highest_weight", keep_order::highest_weight}});
  }
  return capacity;
}

losses::balance read_balance_loss(const settings& top, const any_gate& gate) {
  losses::balance loss;
  loss.formula = top.choice<balance_formula>("balance_loss",
                                             {{"all_choices", balance_formula::all_choices},
                                              {"all_choices_times_k", balance_formula::all_choices_times_k},
                                              {"first_choice", balance_formula::first_choice}});
  if (const auto* const top_k = std::get_if<gates::top_k>(&gate)) loss.score = top_k->score;
  return loss;
}

}  // namespace

routing_case read_routing_settings(const settings& top) {
  routing_case input;
  input.columns = input.experts = read_count(top, "experts");
  input.top_k = top.integer("top_k", 1, limits::top_k);
  read_gate(top.object("gate"), input);
  input.draws.training = top.flag("training", false);
  input.draws.seed = top.integer("seed", 0, INT64_MAX, 0);
  input.draws.step = top.integer("step", 0, INT64_MAX, 0);
  if (top.has("capacity")) input.capacity = read_capacity(top.object("capacity"), input.experts);
  if (top.has("balance_loss")) input.balance_loss = read_balance_loss(top, input.gate);
  if (top.has("balance_counts")) {
    if (!input.balance_loss) top.refuse("balance_counts", "needs balance_loss.");
    input.balances_routed_ids = top.choice<bool>("balance_counts", {{"logits", false}, {"routed", true}});
  }
  return input;
}

}  // namespace hmoe::replay
