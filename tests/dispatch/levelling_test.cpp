// A plan splits each expert's rows among its replicas so that the ranks are level.
#include <cmath>
#include <random>

#include "support/levelling.hpp"

namespace hmoe::test {
namespace {

using Levelling = on_device;

TEST_F(Levelling, AStaleTableIsSplitNearlyAsWellAsItCanBe) {
  constexpr int ranks = 8, experts = 32, k = 4, step_tokens = 512;
  for (int seed = 0; seed < (on_gpu ? 2 : 12); ++seed) {
    std::mt19937_64 random(seed);
    std::lognormal_distribution<double> popularity(0, 0.4 + 0.3 * (seed % 4)), drift(0, 0.5);
    std::vector<double> loads(experts);
    for (double& load : loads) load = popularity(random);
    const topology nodes = topology::from_sizes(seed % 2 == 0 ? std::vector{8} : std::vector{4, 4});
    const placement table = balanced_placement(loads, nodes, {.slots = experts + ranks * (1 + seed % 3)});
    std::vector<std::int32_t> ids;
    for (int step = 0; step < (on_gpu ? 1 : 4); ++step) {
      std::vector<double> now = loads;
      for (double& load : now) load *= drift(random);
      std::discrete_distribution<std::int32_t> pick(now.begin(), now.end());
      for (int i = 0; i < step_tokens * k; ++i) ids.push_back(pick(random));
    }
    EXPECT_LT(excess_over_best(ids, k, step_tokens, table, nodes), 0.03) << "seed " << seed;
  }
}

}  // namespace
}  // namespace hmoe::test
