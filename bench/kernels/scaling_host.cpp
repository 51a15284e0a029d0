// Two calls whose time could grow much faster than their input, each beside a tenth of that input.
#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include <hmoe/hmoe.hpp>

#include "common/clock.hpp"
#include "kernels/batch.hpp"
#include "kernels/paired_benchmark.hpp"

namespace hmoe::bench {
namespace {

/// The balanced gate on logits `a[t] b[e] + 0.01 noise`, where most tokens want the same few experts.
class correlated_batch {
 public:
  explicit correlated_batch(std::int64_t tokens)
      : logits_(skewed_logits({tokens * experts, 1, 1})), ids_(tokens), weights_(tokens) {
    const std::vector<float> by_token = skewed_logits({1, tokens, 1}, 1);
    const std::vector<float> by_expert = skewed_logits({1, experts, 1}, 2);
    for (std::int64_t i = 0; i < std::ssize(logits_); ++i)
      logits_[i] = by_token[i / experts] * by_expert[i % experts] + noise * logits_[i];
  }

  double seconds() {
    const std::int64_t tokens = std::ssize(ids_);
    const stopwatch watch;
    route(cpu_, gates::balanced{}, matrix_view{logits_.data(), tokens, experts},
          {{ids_.data(), tokens, 1}, {weights_.data(), tokens, 1}}, {.training = true});
    return watch.elapsed().count();
  }

  bool is_right() const {
    std::array<std::int64_t, experts> loads{};
    for (const std::int32_t expert : ids_) ++loads.at(expert);
    return std::ranges::max(loads) <= (std::ssize(ids_) + experts - 1) / experts;
  }

 private:
  static constexpr std::int64_t experts = 64;
  static constexpr float noise = 0.01F;

  host_executor cpu_;
  std::vector<float> logits_;
  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
};

/// Two thread ranks trade all their experts, each of which is one number.
class expert_swap {
 public:
  explicit expert_swap(std::int64_t experts) : experts_(experts / 2 * 2) {}

  double seconds() {
    const placement from = placement::even(experts_, 2);
    const auto held = [&](int rank) {
      return std::vector(from.experts_of(rank).begin(), from.experts_of(rank).end());
    };
    const placement to(experts_, {held(1), held(0)});
    std::array<double, 2> times{};
    run_thread_ranks(2, [&](thread_transport& world) {
      auto moe = make_dispatcher<float>(host_executor{}, world,
                                        {.experts = experts_, .top_k = 1, .hidden = 1, .max_tokens = 1});
      const std::vector<std::int32_t> before = held(world.rank());
      std::vector<std::int32_t> after(before.size());
      const stopwatch watch;
      moe.move_experts(from, {before.data(), experts_ / 2, 1}, to,
                       matrix_view{after.data(), experts_ / 2, 1});
      times.at(world.rank()) = watch.elapsed().count();
      arrived_.at(world.rank()) = after == held(1 - world.rank());
    });
    return std::ranges::max(times);
  }

  bool is_right() const { return arrived_[0] && arrived_[1]; }

 private:
  std::int64_t experts_;
  std::array<bool, 2> arrived_{};
};

template <class Work>
void add_scaling_benchmark(const suite_settings& settings, const char* name, std::int64_t size) {
  add_benchmark(settings, text("scaling/host/", name, "/", 10 * size), time_growth, [=] {
    const auto small = std::make_shared<Work>(size);
    const auto large = std::make_shared<Work>(10 * size);
    return paired_benchmark{.work = [=] { return large->seconds(); },
                            .reference = [=] { return small->seconds(); },
                            .is_right = [=] { return large->is_right(); }};
  });
}

}  // namespace

void add_scaling_benchmarks(const suite_settings& settings) {
  add_scaling_benchmark<correlated_batch>(settings, "balanced_gate", settings.tokens(1638));
  add_scaling_benchmark<expert_swap>(settings, "move_experts", settings.tokens(16384));
}

}  // namespace hmoe::bench
