#include "support/layer_checks.hpp"

namespace hmoe::test {
namespace {

using Layer = on_device;

void check_on_threads(const layer_case& layer) {
  on_ranks(layer.ranks(),
           [&](const executor& exec, thread_transport& world) { check_layer(exec, world, layer); });
}

TEST_F(Layer, RandomShapesAndLayoutsMatchTheOracle) {
  for (int seed = 0; seed < (on_gpu ? 60 : 600) && !HasFailure(); ++seed)
    check_on_threads(random_layer(seed));
}

TEST_F(Layer, TheDirectPathsMatchTheOracle) {
  for (int seed = 0; seed < (on_gpu ? 20 : 200) && !HasFailure(); ++seed) {
    for (const path way : direct_paths)
      check_on_threads(random_layer(3 * seed + static_cast<int>(way) + seed / 3).on(way));
  }
}

TEST_F(Layer, WideRowsManyTokensAndManyChoices) {
  struct sizes {
    int tokens, top_k, hidden, experts;
  };
  std::uint64_t seed = 1000;
  for (const sizes size :
       {sizes{3, 2, 2600, 4}, {3, 2, 1203, 4}, {3, 2, 1048, 4}, {1100, 3, 8, 300}, {2, 40, 8, 5}}) {
    for (const int ranks : {1, 3}) {
      layer_case layer =
          random_layer(size.top_k > 5 ? 3 * ++seed : ++seed, ranks);  // long sums are exact only in float32
      layer.tokens.assign(ranks, size.tokens);
      layer.options = {.experts = size.experts,
                       .top_k = size.top_k,
                       .hidden = size.hidden,
                       .max_tokens = size.tokens,
                       .exchange = layer.options.exchange};
      layer.output_width = size.hidden;
      layer.gap = layer.shift = 0;
      check_on_threads(layer);
      check_on_threads(layer.on(direct_paths[seed % direct_paths.size()]));
    }
  }
}

}  // namespace
}  // namespace hmoe::test
