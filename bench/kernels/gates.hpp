// Each gate beside plain top-k at the same shape.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/batch.hpp"
#include "kernels/paired_benchmark.hpp"

namespace hmoe::bench {

template <class Executor>
struct gate_case {
  std::string name;
  gate_shape shape;
  std::function<void(const gate_batch<Executor>&)> run;
};

/// The same list for either executor.
template <class Executor>
std::vector<gate_case<Executor>> gate_cases(const suite_settings& settings) {
  std::vector<gate_case<Executor>> cases;
  const auto add = [&](const std::string& name, const gate_shape& shape, auto gate) {
    cases.push_back({name, shape, [gate](const gate_batch<Executor>& batch) { batch.route_with(gate); }});
  };
  const std::int64_t tokens = settings.tokens(8192);
  for (const gate_shape& shape : {gate_shape{tokens, 64, 2}, gate_shape{tokens, 256, 8}}) {
    add("top_k", shape, gates::top_k{});
    add("qwen3_moe", shape, gates::qwen3_moe);
    add("deepseek_v3", shape, gates::deepseek_v3);
    add("deepseek_v4", shape, gates::deepseek_v4);
    add("k_top_1", shape, gates::k_top_1{});
    add("sam", shape, gates::sam{.groups = 8});
    add("hash", shape, gates::hash{});
    add("zero", shape, gates::zero{});
    add("dense_to_sparse", shape, gates::dense_to_sparse{});
    add("noisy_top_k", shape, gates::noisy_top_k{});
    add("gshard", {tokens, shape.experts, 2}, gates::gshard{});
    add("sparsemixer", {tokens, shape.experts, 2}, gates::sparsemixer{});
    add("switch_top_1", {tokens, shape.experts, 1}, gates::switch_top_1{.jitter = 0.1F});
  }

  // These look at the whole batch, in several passes.
  add("topology_aware", {tokens, 64, 2}, gates::topology_aware{});
  add("swipe", {tokens, 64, 2}, gates::swipe{});
  add("expert_choice", {tokens, 64, 8}, gates::expert_choice{.factor = 2});
  add("balanced", {settings.tokens(4096), 64, 1}, gates::balanced{});
  const auto add_capacity = [&](const std::string& name, keep_order keep) {
    cases.push_back({"capacity_by_" + name, {tokens, 256, 8}, [keep](const gate_batch<Executor>& batch) {
                       batch.route_with(gates::top_k{});
                       apply_capacity(batch.exec, {.experts = batch.shape.experts, .keep = keep},
                                      batch.choices());
                     }});
  };
  add_capacity("token_order", keep_order::token_order);
  add_capacity("choice_order", keep_order::choice_order);
  add_capacity("highest_weight", keep_order::highest_weight);
  return cases;
}

/// What the case gives on the host without vector code, which every executor must match bit for bit.
chosen_experts portable_choices(const suite_settings& settings, std::size_t which);

/// The sum of the chosen logits, for a gate with one choice and no drops.
inline double total_score(const gate_shape& shape, const chosen_experts& chosen) {
  const std::vector<float> logits = skewed_logits(shape);
  double score = 0;
  for (std::int64_t token = 0; token < shape.tokens; ++token)
    score += logits[token * shape.experts + chosen.ids[token]];
  return score;
}

/// `Device` has a `name`, an executor `exec`, and `time(work)`, which runs the work once and gives its timer.
template <class Device>
void add_gate_benchmarks(const suite_settings& settings, const Device& device) {
  using executor_type = decltype(device.exec);
  const auto cases = gate_cases<executor_type>(settings);
  for (std::size_t which = 0; which < cases.size(); ++which) {
    const auto& gate = cases[which];
    const auto prepare = [=] {
      const auto batch = std::make_shared<gate_batch<executor_type>>(device.exec, gate.shape);
      paired_benchmark pair;
      pair.reference = device.time([=] { batch->route_with(gates::top_k{}); });
      pair.work = device.time([=] { gate.run(*batch); });
      pair.is_right = [=] { return batch->chosen() == portable_choices(settings, which); };
      if (gate.name == "balanced") pair.counters["score"] = total_score(gate.shape, batch->chosen());
      return pair;
    };
    add_benchmark(settings, text("gate/", device.name, "/", gate.name, "/", gate.shape.name()), time_vs_top_k,
                  prepare);
  }
}

}  // namespace hmoe::bench
