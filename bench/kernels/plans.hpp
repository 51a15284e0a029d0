// A gate and its plan together: at the models' shapes, and as the batch grows.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/models.hpp"
#include "kernels/layer.hpp"
#include "kernels/paired_benchmark.hpp"

namespace hmoe::bench {

/// A plan moves no rows, so they may as well be short.
inline constexpr std::int64_t unused_hidden = 8;

/// Sends each token's index through the plan, and looks where it lands.
template <class Executor>
bool plan_is_right(single_rank_layer<Executor>& layer) {
  const Executor& exec = layer.batch.exec;
  std::vector<bfloat16> labels(layer.batch.shape.tokens * unused_hidden);
  const auto digit = [](std::int64_t token, std::int64_t place) {
    return static_cast<float>((token >> (place * 4)) % 16);
  };
  for (std::int64_t i = 0; i < std::ssize(labels); ++i)
    labels[i] = bfloat16(digit(i / unused_hidden, i % unused_hidden));
  const buffer<bfloat16> tokens(exec, labels);
  const inbox<bfloat16> arrivals = layer.moe.dispatch(layer.made, tokens.matrix(unused_hidden));
  labels = download(exec, vector_view{arrivals.rows().data, arrivals.rows().rows * unused_hidden});
  return layer.every_row([&](std::int64_t token, std::int64_t row) {
    for (std::int64_t place = 0; place < unused_hidden; ++place) {
      if (static_cast<float>(labels[row * unused_hidden + place]) != digit(token, place)) return false;
    }
    return true;
  });
}

template <class Device>
auto make_layer(const Device& device, const gate_shape& shape, std::int64_t hidden = unused_hidden) {
  return std::make_shared<single_rank_layer<decltype(device.exec)>>(device.exec, shape, hidden);
}

/// Without its reference.
template <class Device, class Layer>
paired_benchmark gate_and_plan(const Device& device, const std::shared_ptr<Layer>& layer,
                               const gates::top_k& gate) {
  return {.work = device.time([=] { layer->route_and_plan(gate); }), .reference = {}, .is_right = [=] {
            return plan_is_right(*layer);
          }};
}

template <class Device>
void add_plan_benchmarks(const suite_settings& settings, const Device& device) {
  const std::pair<model_shape, gates::top_k> models[]{{switch_shape, {}},
                                                      {mixtral_shape, gates::mixtral},
                                                      {qwen3_shape, gates::qwen3_moe},
                                                      {deepseek_shape, gates::deepseek_v3}};
  for (const auto& [model, its_gate] : models) {
    for (const std::int64_t tokens : {128, 8192}) {
      const gate_shape shape{settings.tokens(tokens), model.experts, model.top_k};
      add_benchmark(settings, text("gate_and_plan/", device.name, "/", model.name, "/", shape.name()),
                    time_vs_gate, [=, gate = its_gate] {
                      const auto layer = make_layer(device, shape);
                      paired_benchmark pair = gate_and_plan(device, layer, gate);
                      pair.reference = device.time([=] { layer->batch.route_with(gate); });
                      return pair;
                    });
    }
  }
}

template <class Layer>
double planning_bytes(const Layer& layer) {
  const memory_needs needs = workspace_bytes<bfloat16>(layer.moe.options());
  return static_cast<double>(needs.workspace + needs.per_plan);
}

/// Ten times the tokens, or the experts, beside the smaller batch.
template <class Device>
void add_growth_benchmarks(const suite_settings& settings, const Device& device) {
  const gate_shape small{settings.tokens(8192), 256, 8};
  const auto add = [&](const char* what, const gate_shape& large) {
    add_benchmark(settings, text("growth/", device.name, "/", what, "/", large.name()), time_growth, [=] {
      const auto before = make_layer(device, small);
      const auto after = make_layer(device, large);
      paired_benchmark pair = gate_and_plan(device, after, {});
      pair.reference = gate_and_plan(device, before, {}).work;
      pair.counters["memory_growth"] = planning_bytes(*after) / planning_bytes(*before);
      return pair;
    });
  };
  add("tokens", {10 * small.tokens, small.experts, small.k});
  add("experts", {small.tokens, 10 * small.experts, small.k});
}

}  // namespace hmoe::bench
