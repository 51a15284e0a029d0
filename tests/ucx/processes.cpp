// Processes on UCX that are killed, and started again.
#include <csignal>

#include "support/child_process.hpp"
#include "support/small_layer.hpp"
#include "ucx/job.hpp"

namespace hmoe::test {
namespace {

/// A test that waited for it would be stopped first.
constexpr detail::time_span never{600};

/// A process whose exit status says whether its expectations held.
template <class Body>
child_process start_rank(const Body& body) {
  std::fflush(stdout);
  return child_process([&] {
    body();
    std::fflush(stdout);
    return testing::Test::HasFailure() ? 1 : 0;
  });
}

TEST_P(UcxEitherWay, AKilledRankIsNamedWithoutTheTimeout) {
  const reserved_port port;
  const layer_case layer = small_layer({.topology = node_each(3), .timeout = never}, 3, 4096);
  std::vector<child_process> ranks;
  ranks.reserve(3);
  for (int rank = 0; rank < 3; ++rank) {
    ranks.push_back(start_rank([&] {
      ucx_transport world(port.address(), rank, 3, options);
      const round_trip trip(exec, layer, rank);
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      try {
        trip.check(moe);
        if (rank == 1) std::raise(SIGKILL);
        trip.check(moe);
        ADD_FAILURE() << "nothing was thrown";
      } catch (const error& failure) {
        EXPECT_TRUE(mentions(failure.what(), {"the connection to rank 1 failed"}));
        EXPECT_EQ(failure.suspects(), std::vector{1});
      }
    }));
  }
  for (int rank = 0; rank < 3; ++rank)
    EXPECT_EQ(ranks[rank].exit_status(), rank == 1 ? child_process::hung_or_crashed : 0);
}

/// Rank `first` dies in a step, and `second` once the survivors have agreed to go on without it. Both start
/// again, and the job ends when it has served a step with them.
void lose_two_and_take_them_in(int first, int second, const ucx_options& options) {
  constexpr int size = 4;
  constexpr detail::time_span timeout{5};
  const reserved_port port;
  const auto run = [&](int rank, bool restarted) {
    ucx_transport job(port.address(), rank, size, options);
    bool complete_before = false;
    const auto connect = [&](const member_list& members) {
      if (!restarted && rank == second && complete_before && std::ssize(members.ranks) < size)
        std::raise(SIGKILL);
      return ucx_transport(job, members);
    };
    const auto serve = [&](ucx_transport& world, job_state& state) {
      const executor exec;
      const layer_case layer =
          small_layer({.topology = node_each(world.size()), .timeout = timeout}, world.size());
      complete_before = complete_before || world.size() == size;
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      work_signal signal(world, layer.options.exchange);
      const round_trip trip(exec, layer, world.rank());
      for (std::int64_t step = state.step();; ++step) {
        state.begin_step(step);
        trip.check(moe);
        if (!restarted && rank == first && step == 3) std::raise(SIGKILL);
        if (signal.wait(restarted && world.size() == size ? 1 : 0) == 1) return;
      }
    };
    EXPECT_EQ(run_with_recovery(job, {.timeout = timeout}, connect, serve), std::vector<int>{});
  };
  std::vector<child_process> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) ranks.push_back(start_rank([&] { run(rank, false); }));
  for (const int rank : {first, second}) EXPECT_EQ(ranks[rank].exit_status(), child_process::hung_or_crashed);
  for (const int rank : {first, second}) ranks[rank] = start_rank([&] { run(rank, true); });
  for (const child_process& rank : ranks) EXPECT_EQ(rank.exit_status(), 0);
}

TEST_P(UcxEitherWay, AServerOutlivesTwoRanksAndTakesThemInAgain) { lose_two_and_take_them_in(2, 1, options); }

TEST(UcxRecovery, EvenRank0ComesBack) {
  lose_two_and_take_them_in(0, 3, {});
  lose_two_and_take_them_in(2, 0, {});
}

}  // namespace
}  // namespace hmoe::test
