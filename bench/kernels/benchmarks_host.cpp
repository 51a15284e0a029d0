// The benchmarks on one host thread, and the standard library's way to route and plan.
#include <algorithm>
#include <cmath>

#include "common/clock.hpp"
#include "kernels/gates.hpp"
#include "kernels/rows.hpp"

namespace hmoe::bench {
namespace {

struct host_device {
  const char* name = "host";
  host_executor exec;

  static timer time(const std::function<void()>& work) {
    work();
    return [work] {
      const stopwatch watch;
      work();
      return watch.elapsed().count();
    };
  }
};

/// Softmax, `std::partial_sort` and `std::stable_sort`, with its arrays kept between calls.
class standard_router {
 public:
  explicit standard_router(const gate_shape& shape)
      : shape_(shape),
        logits_(skewed_logits(shape)),
        mass_(shape.experts),
        experts_(shape.experts),
        chosen_{std::vector<std::int32_t>(shape.tokens * shape.k),
                std::vector<float>(shape.tokens * shape.k)} {}

  void route_and_plan() {
    for (std::int64_t token = 0; token < shape_.tokens; ++token) choose(token);
    sort_by_expert(chosen_.ids, order_);
  }

  /// `std::partial_sort` breaks ties as it likes, so this compares the chosen logits rather than the ids.
  bool agrees_with(const chosen_experts& other) const {
    constexpr float tolerance = 1e-5F;
    for (std::int64_t i = 0; i < std::ssize(other.ids); ++i) {
      const float* const logits = &logits_[i / shape_.k * shape_.experts];
      if (logits[other.ids[i]] != logits[chosen_.ids[i]]) return false;
      if (!(std::abs(other.weights[i] / chosen_.weights[i] - 1) <= tolerance)) return false;
    }
    return true;
  }

 private:
  void choose(std::int64_t token) {
    const float* const logits = &logits_[token * shape_.experts];
    const float peak = *std::max_element(logits, logits + shape_.experts);
    float total = 0;
    for (std::int64_t e = 0; e < shape_.experts; ++e) total += mass_[e] = std::exp(logits[e] - peak);
    std::iota(experts_.begin(), experts_.end(), 0);
    std::partial_sort(experts_.begin(), experts_.begin() + shape_.k, experts_.end(),
                      [&](int a, int b) { return mass_[a] > mass_[b]; });
    for (std::int64_t j = 0; j < shape_.k; ++j) {
      chosen_.ids[token * shape_.k + j] = experts_[j];
      chosen_.weights[token * shape_.k + j] = mass_[experts_[j]] / total;
    }
  }

  gate_shape shape_;
  std::vector<float> logits_, mass_;
  std::vector<std::int32_t> experts_, order_;
  chosen_experts chosen_;
};

void add_baseline_benchmark(const suite_settings& settings, const host_device& device) {
  const gate_shape shape{settings.tokens(8192), 256, 8};
  add_benchmark(settings, "gate_and_plan/host/vs_standard_library/" + shape.name(), speedup, [=] {
    const auto layer = make_layer(device, shape);
    const auto standard = std::make_shared<standard_router>(shape);
    paired_benchmark pair = gate_and_plan(device, layer, {});
    pair.reference = host_device::time([=] { standard->route_and_plan(); });
    pair.is_right = [=] { return plan_is_right(*layer) && standard->agrees_with(layer->batch.chosen()); };
    return pair;
  });
}

}  // namespace

chosen_experts portable_choices(const suite_settings& settings, std::size_t which) {
  const gate_case<host_executor> gate = gate_cases<host_executor>(settings)[which];
  const gate_batch batch(host_executor({.vectorize = false}), gate.shape);
  gate.run(batch);
  return batch.chosen();
}

void add_host_benchmarks(const suite_settings& settings) {
  const host_device device;
  add_gate_benchmarks(settings, device);
  add_plan_benchmarks(settings, device);
  add_baseline_benchmark(settings, device);
  add_growth_benchmarks(settings, device);
  add_scaling_benchmarks(settings);
  add_row_benchmarks(settings, device, 1024);
  add_step_benchmark(settings, device);
  add_layout_benchmarks(settings, device);
}

}  // namespace hmoe::bench
