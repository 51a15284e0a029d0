// A fixed layer whose buffers outlive its calls, as they must after a timeout.
#pragma once

#include "support/layer_checks.hpp"

namespace hmoe::test {

using float_dispatcher = dispatcher<float, executor>;

/// With this many tokens, every pair of ranks has rows to exchange.
inline layer_case small_layer(const exchange_options& exchange, int ranks, int hidden = 8) {
  constexpr int tokens = 24;
  layer_case made;
  made.tokens.assign(ranks, tokens);
  made.options = {.experts = ranks, .top_k = 3, .hidden = hidden, .max_tokens = tokens, .exchange = exchange};
  made.output_width = hidden;
  return made;
}

/// A layer whose experts change nothing.
class round_trip {
 public:
  round_trip(const executor& exec, const layer_case& layer, int rank)
      : inputs(exec, layer, rank),
        output(exec, layer.tokens[rank], layer.options.hidden, unwritten),
        layer_(layer) {
    refill(exec, layer, rank);
  }

  /// Another seed's inputs, in the same memory.
  void refill(const executor& exec, const layer_case& layer, int rank) {
    const int tokens = layer.tokens[rank];
    upload(exec, inputs.ids.view().data,
           tabulate<std::int32_t>(tokens, layer.k(), [&](int t, int j) { return layer.id(rank, t, j); }));
    upload(exec, inputs.weights.view().data,
           tabulate<float>(tokens, layer.k(), [&](int t, int j) { return layer.weight(rank, t, j); }));
    upload(exec, inputs.x.view().data,
           tabulate<float>(tokens, layer.options.hidden, [&](int t, int c) { return layer.x(rank, t, c); }));
    expected_ = tabulate<float>(tokens, layer.options.hidden, [&](int token, int column) {
      float weight = 0;
      for (int j = 0; j < layer.k(); ++j)
        weight += layer.id(rank, token, j) == no_expert ? 0 : layer.weight(rank, token, j);
      return weight * layer.x(rank, token, column);
    });
  }

  /// Does not wait for the stream.
  plan enqueue(float_dispatcher& moe) const {
    const inbox<float> arrived = dispatch_on(moe, layer_, inputs.chosen(), inputs.x.view());
    moe.combine(arrived.plan(), arrived.rows(), output.view());
    return arrived.plan();
  }

  void expect_output(float_dispatcher& moe) const {
    moe.synchronize();
    EXPECT_EQ(output.read(), expected_);
  }

  void check(float_dispatcher& moe) const {
    enqueue(moe);
    expect_output(moe);
  }

  layer_inputs<float> inputs;
  strided<float> output;

 private:
  layer_case layer_;
  std::vector<float> expected_;
};

/// The promise: an error, and the destructors, within this long after the deadline.
inline constexpr detail::time_span grace{2};

}  // namespace hmoe::test
