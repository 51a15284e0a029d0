// One rank of a server whose experts have weights, so that a misplaced expert shows in the output.
#pragma once

#include <array>
#include <functional>

#include "support/small_layer.hpp"

namespace hmoe::test {

/// The calls that take tokens to their experts and back.
struct serving_path {
  dispatch_path calls = dispatch_path::planned;
  bool split = false;  // for the planned and direct paths

  /// `combine_tokens` has no `by_choice`, so its bits depend on the placement.
  bool repeats_bits() const { return calls != dispatch_path::tokens; }
  int client_of(int rank) const { return calls == dispatch_path::shared ? 0 : rank; }
};

inline constexpr std::array serving_calls{dispatch_path::planned, dispatch_path::direct,
                                          dispatch_path::tokens, dispatch_path::shared};

/// Expert e multiplies its rows by its one weight. Sums round, so equal bits need an equal order.
class served_layer {
 public:
  static constexpr int experts = 8, k = 3, hidden = 8, tokens = 12;

  static dispatcher_options options(const exchange_options& exchange, serving_path way = {}) {
    return {.experts = experts,
            .top_k = k,
            .hidden = hidden,
            .max_tokens = tokens,
            .summation = way.repeats_bits() ? summation::by_choice : summation::by_node,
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
      float_dispatcher& moe, serving_path way, const std::function<void()>& enter = [] {}) const {
    enter();
    if (way.calls == dispatch_path::tokens) {
      const token_inbox<float> arrived = moe.dispatch_tokens(inputs_.chosen(), inputs_.x.view());
      moe.synchronize();
      run_experts(arrived);
      enter();
      moe.combine_tokens(arrived.plan(), arrived.rows(), output_.view());
    } else {
      const inbox<float> arrived = dispatch(moe, way, enter);
      moe.synchronize();
      run_experts(arrived);
      enter();
      if (way.split)
        moe.begin_combine(arrived.plan(), arrived.rows(), output_.view()).wait();
      else
        moe.combine(arrived.plan(), arrived.rows(), output_.view());
    }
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

  inbox<float> dispatch(float_dispatcher& moe, serving_path way, const std::function<void()>& enter) const {
    const routing chosen = inputs_.chosen();
    const matrix_view<float> x = inputs_.x.view();
    if (way.calls == dispatch_path::shared) return moe.dispatch_shared(chosen, x);
    if (way.calls == dispatch_path::direct)
      return way.split ? moe.begin_dispatch(chosen, x).wait() : moe.dispatch(chosen, x);
    const plan made = moe.plan(chosen);
    enter();
    return way.split ? moe.begin_dispatch(made, x).wait() : moe.dispatch(made, x);
  }

  void run_experts(const token_inbox<float>& arrived) const {
    const std::vector<std::int32_t> slots = download(exec_, arrived.slots());
    const std::vector<float> gates = download(exec_, arrived.weights()), weights = weights_.read();
    std::vector<float> values = download(exec_, arrived.rows());
    for (std::int64_t row = 0; row < arrived.rows().rows; ++row) {
      float factor = 0;
      for (std::int64_t i = row * k; i < (row + 1) * k; ++i)
        factor += slots[i] == no_expert ? 0 : gates[i] * weights[slots[i]];
      for (float& value : std::span(values).subspan(row * hidden, hidden)) value *= factor;
    }
    upload(exec_, arrived.rows().data, values);
  }

  void run_experts(const inbox<float>& arrived) const {
    const matrix_view<float> rows = arrived.rows();
    const std::vector<std::int32_t> offsets = download(exec_, arrived.plan().offsets());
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
