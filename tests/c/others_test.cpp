// The gate and the all-to-all, through the C API.
#include <cmath>

#include "c/ranks.hpp"

namespace hmoe::test {
namespace {

TEST_F(CApi, TheGateAndItsGradientFollowTheDefinition) {
  const executor exec = make_executor();
  const auto on = c_executor(exec);
  const c_array<float> logits(exec, {0, std::log(3.0F), -9, 0, 1, 2}, 3), bias(exec, {0, 0, 5}, 3);
  const c_array<std::int32_t> ids(exec, {9, 9, 9, 9}, 2, HMOE_INT32), mask(exec, {1, 0}, 2, HMOE_INT32);
  const c_array<float> weights(exec, {9, 9, 9, 9}, 2), of_weights(exec, {1, 0, 1, 1}, 2);
  const c_array<float> of_logits(exec, std::vector<float>(6, 9), 3);
  const hmoe_routing choices{ids.c, weights.c, nullptr, 0};
  auto gate = sized<hmoe_top_k>();
  gate.renormalize = 1;
  gate.scale = 2;
  gate.mask = mask.c;
  const auto expect_near = [](const std::vector<float>& got, const std::vector<float>& expected) {
    for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_NEAR(got[i], expected[i], 1e-5) << "at " << i;
  };
  succeed(hmoe_route(on, &gate, &logits.c, &choices));
  EXPECT_EQ(ids.read(), (std::vector<std::int32_t>{1, 0, HMOE_NO_EXPERT, HMOE_NO_EXPERT}));
  expect_near(weights.read(), {1.5, 0.5, 0, 0});
  // The first weight is 2p with p = 3 / 4, whose slope in its own logit is 2p(1 - p).
  succeed(hmoe_route_backward(on, &gate, &logits.c, &choices, &of_weights.c, &of_logits.c));
  expect_near(of_logits.read(), {-0.375, 0.375, 0, 0, 0, 0});

  gate.score = HMOE_SIGMOID;
  gate.renormalize = 0;
  gate.bias = bias.c;
  succeed(hmoe_route(on, &gate, &logits.c, &choices));
  EXPECT_EQ(ids.read()[0], 2);
  expect_near(weights.read(), {2 / (1 + std::exp(9.0F)), 1.5});
}

TEST_F(CApi, TheCollectivesFollowTheDefinition) {
  on_c_ranks(2, [](const c_rank& own) {
    const owned comm(hmoe_communicator_destroy, hmoe_communicator_create, c_executor(own.exec).get(),
                     own.world, two_nodes());
    using bytes = std::vector<std::uint8_t>;
    const array<std::uint8_t> mine(own.exec, own.rank == 0 ? bytes{1, 2} : bytes{3, 4});
    const array<std::uint8_t> blocks(own.exec, 2), all(own.exec, 4), ragged(own.exec, 4);
    const std::int64_t sent[] = {0, 2};
    std::vector<std::int64_t> received(2);
    succeed(hmoe_all_to_all(comm, mine.data(), blocks.data(), 2));
    succeed(hmoe_all_gather(comm, mine.data(), 2, all.data(), 4));
    EXPECT_TRUE(gives(HMOE_INVALID_ARGUMENT, "",
                      hmoe_all_to_all_v(comm, mine.data(), 2, nullptr, ragged.data(), 4, received.data())));
    succeed(hmoe_all_to_all_v(comm, mine.data(), 2, sent, ragged.data(), 4, received.data()));
    succeed(hmoe_barrier(comm));
    succeed(hmoe_communicator_synchronize(comm));
    EXPECT_EQ(blocks.read(), own.rank == 0 ? (bytes{1, 3}) : (bytes{2, 4}));
    EXPECT_EQ(all.read(), (bytes{1, 2, 3, 4}));
    EXPECT_EQ(ragged.read(), own.rank == 0 ? bytes(4) : (bytes{1, 2, 3, 4}));
    EXPECT_EQ(received, std::vector<std::int64_t>(2, 2 * own.rank));
  });
}

}  // namespace
}  // namespace hmoe::test
