// Ranks that wait for work, and the ranks that an error names as lost.
#include "faults/scene.hpp"

namespace hmoe::test {
namespace {

template <class Call>
std::vector<int> suspects_of(errc code, const Call& call) {
  try {
    call();
  } catch (const error& failure) {
    EXPECT_EQ(failure.code(), code) << failure.what();
    return failure.suspects();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

TEST(WorkSignal, GivesEveryRankTheLargestWork) {
  for (const int ranks : {1, 2, 3, 5}) {
    run_thread_ranks(ranks, [&](thread_transport& world) {
      work_signal signal(world);
      EXPECT_EQ(signal.wait(), 0);
      for (int busy = 0; busy < ranks; ++busy)
        EXPECT_EQ(signal.wait(world.rank() == busy ? busy + 7 : 0), busy + 7);
      EXPECT_EQ(signal.wait(world.rank()), ranks - 1);
    });
  }
}

TEST(WorkSignal, OutlastsTheTimeoutAsleep) {
  const layer_case layer = small_layer({.timeout = short_timeout}, 3);
  const detail::time_span pause = 1.5 * short_timeout;
  on_ranks(3, [&](const executor& exec, thread_transport& inner) {
    tapped_transport world(inner);
    work_signal signal(world, layer.options.exchange);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    int polls = 0;
    world.on_test = [&](bool done) {
      ++polls;
      return done;
    };
    if (world.rank() == 0) std::this_thread::sleep_for(pause);
    EXPECT_EQ(signal.wait(world.rank() == 0 ? 1 : 0), 1);
    EXPECT_LT(polls, 1000 * pause.count());  // a rank that spins polls a thousand times as often
    round_trip(exec, layer, world.rank()).check(moe);
  });
}

TEST(WorkSignal, AnIdleRankMayHaveADeadline) {
  std::latch failed(1);
  run_thread_ranks(2, [&](thread_transport& inner) {
    tapped_transport world(inner);
    world.holds_roll_calls = false;
    work_signal signal(world);
    if (world.rank() == 0) return failed.wait();
    EXPECT_TRUE(fails_with(errc::timeout, {"waited 0.05 s for rank 0", "in wait_for_work"},
                           [&] { signal.wait(0, detail::time_span(0.05)); }));
    EXPECT_EQ(suspects_of(errc::poisoned, [&] { signal.wait(); }), std::vector{0});
    failed.count_down();
  });
}

TEST(WorkSignal, AWaitThatOneRankRefusedFailsTheNext) {
  run_thread_ranks(2, [](thread_transport& world) {
    work_signal signal(world);
    if (world.rank() == 1) {
      EXPECT_TRUE(refuses({"negative"}, [&] { signal.wait(-1); }));
    }
    EXPECT_TRUE(fails_with(errc::out_of_order, {"after refusing 1 call"}, [&] { signal.wait(1); }));
  });
}

TEST(WorkSignal, RefusesBadInput) {
  run_thread_ranks(1, [](thread_transport& world) {
    work_signal signal(world);
    EXPECT_TRUE(refuses({"work is -1"}, [&] { signal.wait(-1); }));
    EXPECT_TRUE(refuses({"longest_idle is 0"}, [&] { signal.wait(0, detail::time_span(0)); }));
    work_signal other = std::move(signal);
    EXPECT_TRUE(refuses({"moved from"}, [&] { signal.wait(); }));  // NOLINT(bugprone-use-after-move)
    EXPECT_EQ(other.wait(2), 2);
  });
}

TEST(Suspects, APeerThatTheTransportBlamesIsNamedOnEveryRank) {
  starting_line built(3);
  run_thread_ranks(3, [&](thread_transport& inner) {
    tapped_transport world(inner);
    work_signal signal(world);
    built.wait();
    if (world.rank() == 2) return;
    if (world.rank() == 1)
      world.before_start = [](const batch&) { throw error(errc::backend, "no link.", 0, {2}); };
    EXPECT_EQ(suspects_of(errc::backend, [&] { signal.wait(); }), std::vector{2});
  });
}

TEST(Suspects, MisuseHasNone) {
  EXPECT_TRUE(suspects_of(errc::invalid_argument, [] { placement::even(0, 1); }).empty());
}

}  // namespace
}  // namespace hmoe::test
