// The UCX transport when nothing goes wrong.
#include <hmoe/transport/conformance.hpp>

#include "support/child_process.hpp"
#include "support/exchange_checks.hpp"
#include "support/shared_order_checks.hpp"
#include "ucx/job.hpp"

namespace hmoe::test {

INSTANTIATE_TEST_SUITE_P(ZeroCopy, UcxEitherWay, testing::Bool(), testing::PrintToStringParamName());

namespace {

TEST_P(UcxEitherWay, Conforms) {
  for (const int ranks : {1, 3}) {
    on_ucx_ranks(ranks, options, [&](ucx_transport& world, const auto& /*line_up*/) {
      EXPECT_EQ(world.features().withdraws_batches, !GetParam());
      check_conformance(world, {.large_message_bytes = 1 << 20});
    });
  }
}

TEST_P(UcxEitherWay, LayersAndCollectivesMatchTheOracle) {
  on_ucx_ranks(3, options, [&](ucx_transport& world, const auto& /*line_up*/) {
    const executor own;
    for (int seed = 0; seed < 12; ++seed) {
      layer_case layer = random_layer(seed, world.size());
      if (seed % 2 == 1) layer = layer.on(direct_paths[seed / 2 % direct_paths.size()]);
      SCOPED_TRACE(layer.describe());
      auto moe = make_dispatcher<float>(own, world, layer.options);
      check_on_its_path(own, moe, layer);
    }
    auto comm = make_communicator(own, world, {.topology = node_each(3)});
    for (const std::int64_t block : {0, 5, 100001}) check_collectives(comm, block);
  });
}

TEST(Ucx, UsersOfOneTransportShareOneOrder) {
  on_ucx_ranks(3, {}, [](ucx_transport& world, const auto& /*line_up*/) {
    check_shared_order(executor(), world, world, {.windows = false});
  });
}

TEST(Ucx, ZeroCopyNeedsEveryRank) {
  on_ranks(2, [](const executor& exec, thread_transport& inner) {
    auto threads = make_communicator(exec, inner);
    ucx_transport world(all_gather_on(threads), inner.rank(), 2, {.zero_copy = inner.rank() == 0});
    EXPECT_TRUE(world.features().withdraws_batches);
    auto comm = make_communicator(exec, world, {.windows = false});
    check_collectives(comm, 100001);
  });
}

TEST(Ucx, AFinishedSendNeedsNoMorePolls) {
  on_ucx_ranks(2, {}, [](ucx_transport& world, const auto& line_up) {
    for (int megabytes = 1; megabytes <= 16; ++megabytes) {
      std::vector<std::byte> bytes((megabytes << 20) - 100);
      const outgoing_message send{1, bytes.data(), std::ssize(bytes)};
      const incoming_message receive{0, bytes.data(), std::ssize(bytes)};
      world.start(world.rank() == 0 ? batch{.sends = {&send, 1}} : batch{.receives = {&receive, 1}});
      ASSERT_TRUE(detail::poll_for(detail::default_timeout, [&] { return world.test(); }));
      line_up();
    }
  });
}

TEST(Ucx, AForkedChildLeavesItsParentsConnectionsAlone) {
  on_ranks(2, [](const executor& exec, thread_transport& inner) {
    auto threads = make_communicator(exec, inner);
    auto world = std::make_unique<ucx_transport>(all_gather_on(threads), inner.rank(), 2);
    if (inner.rank() == 0) {
      EXPECT_EQ(child_process([&] { return world.reset(), 0; }).exit_status(), 0);
    }
    auto comm = make_communicator(exec, *world, {.windows = false});
    check_collectives(comm, 5);
  });
}

}  // namespace
}  // namespace hmoe::test
