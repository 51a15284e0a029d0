// One rank of a server whose experts have weights, so that a misplaced expert shows in the output.
#pragma once

#include <array>
#include <functional>

#include "support/small_layer.hpp"

namespace hmoe::test {

/// The calls that take tokens to their experts.
enum class serving_path : std::uint8_t { planned, split };
inline constexpr std::array every_serving_path{serving_path::planned, serving_path::split};

/// Expert e multiplies its rows by its one weight. Sums round, so equal bits need an equal order.
class served_layer {
 public:
  static constexpr int experts = 8, k = 3, hidden = 8, tokens = 12;

  static dispatcher_options options(const exchange_options& exchange) {
    return {.experts = experts,
            .top_k = k,
            .hidden = hidden,
            .max_tokens = tokens,
            .summation = summation::by_choice,
            .spare_slots = experts,
            .exchange = exchange};
  }
  static std::vector<double> loads() {
    return tabulate<double>(1, experts, [](int, int e) { return experts - e; });
  }
  static placement replicated(const topology& nodes) {
    return balanced_placement(loads(), nodes, {.min_replicas = 2});
  }

  /// `client` picks the tokens. `held` are the experts whose weights it loads, the only time that it does.
  served_layer(const executor& exec, int client, std::span<const std::int32_t> held)
      : exec_(exec),
        client_(client),
        inputs_(exec, layer_, client),
        output_(exec, tokens, hidden, unwritten),
        weights_(exec,
                 tabulate<float>(1, std::ssize(held), [&](int, int slot) { return weight_of(held[slot]); })) {
  }

  /// Calls `enter()` before each call on the dispatcher, and gives the output.
  std::vector<float> step(
      float_dispatcher& moe, serving_path path, const std::function<void()>& enter = [] {}) const {
    enter();
    const plan made = moe.plan(inputs_.chosen());
    enter();
    const inbox<float> arrived = path == serving_path::split
                                     ? moe.begin_dispatch(made, inputs_.x.view()).wait()
                                     : moe.dispatch(made, inputs_.x.view());
    moe.synchronize();
    run_experts(made, arrived.rows());
    enter();
    if (path == serving_path::split)
      moe.begin_combine(made, arrived.rows(), output_.view()).wait();
    else
      moe.combine(made, arrived.rows(), output_.view());
    moe.synchronize();
    return output_.read();
  }

  void move_weights(float_dispatcher& moe, const placement& from, const placement& to) {
    array<float> moved(exec_, std::ssize(to.experts_of(moe.rank())));
    moe.move_experts(from, weights_.matrix(1), to, moved.matrix(1));
    moe.set_placement(to);
    std::swap(weights_, moved);
  }

  void expect_near_definition(const std::vector<float>& output) const {
    for (int i = 0; i < tokens * hidden; ++i) {
      const int token = i / hidden;
      double factor = 0;
      for (int j = 0; j < k; ++j) {
        const int expert = layer_.id(client_, token, j);
        if (expert != no_expert) factor += layer_.weight(client_, token, j) * weight_of(expert);
      }
      ASSERT_NEAR(output[i], factor * layer_.x(client_, token, i % hidden), 1e-5) << "token " << token;
    }
  }

 private:
  static float weight_of(int expert) { return 1 / static_cast<float>(expert + 3); }

  void run_experts(const plan& made, matrix_view<float> rows) const {
    const std::vector<std::int32_t> offsets = download(exec_, made.offsets());
    const std::vector<float> weights = weights_.read();
    std::vector<float> values = download(exec_, rows);
    for (std::size_t slot = 0; slot < weights.size(); ++slot) {
      for (int i = offsets[slot] * hidden; i < offsets[slot + 1] * hidden; ++i) values[i] *= weights[slot];
    }
    upload(exec_, rows.data, values);
  }

  executor exec_;
  int client_;
  layer_case layer_{.options = options({}), .tokens = std::vector(client_ + 1, tokens)};
  layer_inputs<float> inputs_;
  strided<float> output_;
  array<float> weights_;
};

}  // namespace hmoe::test
