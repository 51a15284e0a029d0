// What ranks can do and learn once a peer is lost or slow.
#include <barrier>

#include "faults/scene.hpp"

namespace hmoe::test {
namespace {

using Aftermath = on_device;

TEST_F(Aftermath, SurvivorsArePoisonedAndThenRebuild) {
  if (share_a_gpu(3)) GTEST_SKIP() << "needs three GPUs";
  const layer_case layer = small_layer({.algorithm = algorithm::leader,
                                        .topology = topology::from_names({"a", "a", "b", "b", "c"}),
                                        .timeout = short_timeout},
                                       5);
  const layer_case smaller = small_layer({}, 3);
  std::vector<thread_transport> rest = thread_transport::make_group(3);
  on_ranks(5, [&](const executor& exec, thread_transport& world) {
    const round_trip trip(exec, layer, world.rank());
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    trip.check(moe);
    if (world.rank() >= 3) return;
    EXPECT_TRUE(fails_with(errc::timeout,
                           {"for rank 3 (node b) and rank 4 (node c) in plan; ranks 0-2 answered."},
                           [&] { trip.check(moe); }));
    EXPECT_TRUE(fails_with(errc::poisoned, {"build a new one", "rank 3 (node b)"}, [&] { trip.check(moe); }));
    EXPECT_TRUE(fails_with(errc::poisoned, {}, [&] { moe.status(); }));
    EXPECT_EQ(moe.counters().peers.size(), 5U);
    EXPECT_TRUE(fails_with(errc::poisoned, {"abandoned"}, [&] { make_communicator(exec, world); }));
    moe = make_dispatcher<float>(exec, rest[world.rank()], smaller.options);
    round_trip(exec, smaller, world.rank()).check(moe);
  });
}

TEST_F(Aftermath, ARankThatComesDuringTheRollCallIsCalledLate) {
  std::atomic<bool> roll_call_began = false;
  on_ranks(2, [&](const executor& exec, thread_transport& inner) {
    tapped_transport world(inner);
    world.after_notify = [&] { roll_call_began = true; };
    auto first = make_communicator(exec, world, {.timeout = short_timeout});
    auto second = make_communicator(exec, world, {.timeout = short_timeout});
    if (world.rank() == 1) detail::poll_for(detail::default_timeout, [&] { return roll_call_began.load(); });
    // Even from another object's call, since a rank that is merely late may be an object behind.
    EXPECT_TRUE(fails_with(errc::timeout, {"for rank 1 (node ", "came late"},
                           [&] { (world.rank() == 0 ? second : first).barrier(); }));
  });
}

TEST_F(Aftermath, WithoutARollCallTheMessageSaysSo) {
  on_ranks(2, [&](const executor& exec, thread_transport& inner) {
    tapped_transport world(inner);
    world.holds_roll_calls = false;
    auto comm = make_communicator(exec, world, {.timeout = short_timeout, .windows = false});
    if (world.rank() == 1) return;
    EXPECT_TRUE(fails_with(errc::timeout, {"for rank 1 (node ", "in barrier", "cannot hold a roll call"},
                           [&] { comm.barrier(); }));
  });
}

TEST_F(Aftermath, ASplitCallInFlightDoesNotHoldUpUnwinding) {
  const layer_case layer = small_layer({.timeout = short_timeout}, 2);
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const round_trip trip(exec, layer, world.rank());
    detail::stopwatch watch;
    try {
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      const plan made = moe.plan(trip.inputs.chosen());
      if (world.rank() == 1) return;
      watch = {};
      const auto unanswered = moe.begin_dispatch(made, trip.inputs.x.view());
      throw std::logic_error("the user's own");
    } catch (const std::logic_error&) {
      EXPECT_LT(watch.elapsed(), short_timeout + grace);
    }
  });
}

TEST_F(Aftermath, APipelinesExpertsThrowOnOneRank) {
  constexpr int parts = 3;
  for (const topology& nodes : {topology::from_sizes({3}), topology::from_sizes({1, 2})}) {
    for (int fatal_part = 0; fatal_part < parts; fatal_part += on_gpu ? 2 : 1) {
      layer_case layer = small_layer({.topology = nodes}, 3);
      layer.options.inboxes = pipeline_inboxes;
      starting_line planned(3);
      on_ranks(3, [&](const executor& exec, thread_transport& world) {
        const round_trip trip(exec, layer, world.rank());
        auto moe = make_dispatcher<float>(exec, world, layer.options);
        std::array<plan, parts> plans;
        plan_parts(moe, trip.inputs.chosen(), plans);
        planned.wait();
        const auto run = [&] {
          forward_parts(moe, plans, trip.inputs.x.view(), trip.output.view(),
                        [&](int part, const inbox<float>& /*input*/, matrix_view<float> output) {
                          if (world.rank() == 1 && part == fatal_part)
                            throw std::domain_error("no more room");
                          backend_of(exec).zero(output.data,
                                                output.rows * output.columns * std::int64_t{sizeof(float)});
                        });
          moe.synchronize();
        };
        if (world.rank() == 1) {
          EXPECT_THROW(run(), std::domain_error);
        } else {
          EXPECT_TRUE(fails_with(errc::backend, {"rank 1 (node ", "experts threw: no more room"}, run));
        }
        EXPECT_TRUE(fails_with(errc::poisoned, {"no more room"}, [&] { trip.check(moe); }));
      });
    }
  }
}

TEST_F(Aftermath, ARankThatLagsHearsOfALaterCallsFailure) {
  on_ranks(2, [&](const executor& exec, thread_transport& inner) {
    tapped_transport world(inner);
    const array<float> from(exec, {1, 2}), to(exec, 2);
    auto comm = make_communicator(exec, world, {.algorithm = algorithm::flat, .windows = false});
    const auto expect_failure = [](const auto& call) {
      EXPECT_TRUE(
          fails_with(errc::backend, {"rank 1 (node ", "failed in all_to_all: the cable broke."}, call));
    };
    if (world.rank() == 0) {
      world.on_test = [](bool /*done*/) { return false; };
      expect_failure([&] { comm.barrier(); });
    } else {
      comm.barrier();
      world.before_start = [](const batch&) { throw std::runtime_error("the cable broke."); };
      expect_failure([&] { comm.all_to_all(from.view(), to.view()); });
    }
  });
}

#if !HMOE_TEST_CUDA
TEST_F(Aftermath, WithoutARollCallALateRankStillSeesThatCallsDiffer) {
  std::barrier others_failed(3);
  on_ranks(3, [&](const executor& exec, thread_transport& inner) {
    tapped_transport world(inner);
    world.holds_roll_calls = false;
    auto comm = make_communicator(exec, world, {.topology = topology::from_sizes({3})});
    const array<float> from(exec, world.rank() == 1 ? 6 : 3), to(exec, world.rank() == 1 ? 6 : 3);
    if (world.rank() == 2) others_failed.arrive_and_wait();
    EXPECT_TRUE(fails_with(errc::out_of_order, {"ranks disagree on which call comes next"},
                           [&] { comm.all_to_all(from.view(), to.view()); }));
    if (world.rank() != 2) others_failed.arrive_and_wait();
  });
}

TEST_F(Aftermath, ASplitCallsFailureKeepsItsCodeIfTheNextOneMeetsItFirst) {
  const layer_case layer = small_layer({.timeout = short_timeout}, 2);
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const round_trip trip(exec, layer, world.rank());
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const plan made = moe.plan(trip.inputs.chosen());
    if (world.rank() == 1) return;
    const auto first = moe.begin_dispatch(made, trip.inputs.x.view());
    moe.counters();  // returns once the first has failed
    const auto next = [&] { moe.begin_dispatch(made, trip.inputs.x.view()).wait(); };
    EXPECT_TRUE(fails_with(errc::timeout, {"for rank 1"}, next));
    EXPECT_TRUE(fails_with(errc::poisoned, {"for rank 1"}, next));
  });
}
#endif

TEST_F(Aftermath, WaitCountersPointAtAStraggler) {
  constexpr detail::time_span delay{on_gpu ? 1 : 0.4};
  for (const bool windows : {true, false}) {
    const layer_case layer = small_layer({.windows = windows}, 3);
    std::barrier together(3);
    on_ranks(3, [&](const executor& exec, thread_transport& world) {
      const round_trip trip(exec, layer, world.rank());
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      const dispatch_counters before = moe.counters();
      const detail::stopwatch watch;
      together.arrive_and_wait();
      if (world.rank() == 2) std::this_thread::sleep_for(delay);
      trip.check(moe);
      const dispatch_counters after = moe.counters();
      const auto waited = [&](int peer) {
        return after.peers[peer].wait_seconds - before.peers[peer].wait_seconds;
      };
      if (world.rank() == 2) return;
      EXPECT_GT(waited(2), waited(1 - world.rank()));
      EXPECT_GT(waited(2), delay.count() / 2);
      EXPECT_LT(waited(2), watch.elapsed().count());
    });
  }
}

TEST_F(Aftermath, CountersHoldDropsRowsAndBytes) {
  const layer_case layer =
      small_layer({.algorithm = algorithm::flat, .topology = topology::from_sizes({1, 1})}, 2);
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const int rank = world.rank();
    const int peer = 1 - rank;
    std::int64_t dropped = 0, tokens_for_peer = 0, choices_from_peer = 0;
    for (int token = 0; token < layer.tokens[rank]; ++token) {
      bool for_peer = false;
      for (int j = 0; j < layer.k(); ++j) {
        dropped += layer.id(rank, token, j) == no_expert ? 1 : 0;
        choices_from_peer += layer.id(peer, token, j) == rank ? 1 : 0;
        for_peer = for_peer || layer.id(rank, token, j) == peer;
      }
      tokens_for_peer += for_peer ? 1 : 0;
    }
    const round_trip trip(exec, layer, rank);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const plan made = moe.plan(trip.inputs.chosen());
    const peer_counters before = moe.counters().peers[peer];
    moe.dispatch(made, trip.inputs.x.view());
    const dispatch_counters after = moe.counters();
    EXPECT_EQ(after.choices, layer.tokens[rank] * layer.k());
    EXPECT_EQ(after.dropped, dropped);
    EXPECT_EQ(after.rows_received[peer], choices_from_peer);
    EXPECT_EQ(after.peers[peer].messages_sent - before.messages_sent, 1);
    EXPECT_EQ(after.peers[peer].bytes_sent - before.bytes_sent,
              tokens_for_peer * layer.options.hidden * std::int64_t{sizeof(float)});
  });
}

}  // namespace
}  // namespace hmoe::test
