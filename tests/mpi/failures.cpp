// Ranks that stop, stay away or disagree under MPI.
#include <sys/resource.h>
#include <unistd.h>

#include <thread>

#include "support/mpi_job.hpp"
#include "support/parted_ranks.hpp"
#include "support/tapped_transport.hpp"
#include "support/transport_faults.hpp"

namespace hmoe::test {
namespace {

class MpiFailure : public testing::Test {
 protected:
  /// Long enough for healthy ranks that share a busy core.
  static constexpr detail::time_span timeout{1.5};
  static constexpr int lost = 1;

  void SetUp() override {
    if (world_size() == 1) GTEST_SKIP() << "needs two ranks";
  }

  /// The lost rank leads the second of two nodes.
  static topology two_nodes() {
    std::vector<std::string> names(world_size());
    for (int rank = 0; rank < world_size(); ++rank) names[rank] = rank % 2 == 0 ? "even" : "odd";
    return topology::from_names(names);
  }

  void rebuild_without_the_lost_rank() const {
    const survivors rest(lost);
    mpi_transport world(rest.comm());
    const layer_case layer = small_layer({}, world.size());
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    round_trip(exec, layer, world.rank()).check(moe);
  }

  executor exec;
};

TEST_F(MpiFailure, ARankThatNeverCallsIsNamedThroughWindows) {
  mpi_transport world(MPI_COMM_WORLD);
  check_absent_rank_is_named(world, lost);
  if (world.rank() != lost) rebuild_without_the_lost_rank();
}

TEST_F(MpiFailure, ARelayThatStopsHalfwayIsNamedAndItsLateMessagesHarmNobody) {
  // Whole messages past the eager limit, so that they are still under way when their sender stops.
  const layer_case layer = small_layer({.algorithm = algorithm::leader,
                                        .topology = two_nodes(),
                                        .timeout = timeout,
                                        .windows = false,
                                        .network_message_bytes = limits::bytes},
                                       world_size(), 4096);
  const round_trip trip(exec, layer, world_rank());
  const detail::stopwatch watch;
  {
    mpi_transport inner(MPI_COMM_WORLD);
    tapped_transport world(inner);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const plan made = moe.plan(trip.inputs.chosen());
    bool stopped = false;
    world.after_start = [&](const batch&) {
      if (world.rank() == lost && !std::exchange(stopped, true)) std::this_thread::sleep_for(timeout + grace);
    };
    EXPECT_TRUE(fails_with(errc::timeout, {"1.5 s for rank 1 (node odd) in "}, [&] {
      moe.combine(made, moe.dispatch(made, trip.inputs.x.view()).rows(), trip.output.view());
      trip.check(moe);
    }));
  }
  if (world_rank() != lost) {
    EXPECT_LT(watch.elapsed(), timeout + grace);
    rebuild_without_the_lost_rank();
  }
  gentle_barrier();
  mpi_transport world(MPI_COMM_WORLD);
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  trip.check(moe);
}

TEST_F(MpiFailure, BlocksOfDifferentSizesNeverMeet) {
  const std::int64_t block = world_rank() == lost ? 8000 : 4000;
  const array<float> from(exec, std::vector<float>(block * world_size(), 1));
  const array<float> to(exec, 2 * block * world_size());
  mpi_transport world(MPI_COMM_WORLD);
  auto comm =
      make_communicator(exec, world, {.algorithm = algorithm::flat, .timeout = timeout, .windows = false});
  EXPECT_TRUE(fails_with(errc::out_of_order, {"16000-byte blocks", "32000-byte blocks (call 1) on rank 1"},
                         [&] { comm.all_to_all(from.view(), to.view().slice(0, from.view().size)); }));
  gentle_barrier();
  EXPECT_EQ(to.read()[(world.rank() == lost ? 0 : lost) * block], 0);
  EXPECT_EQ(to.read()[from.view().size], 0);
}

TEST_F(MpiFailure, RanksOnDifferentPathsFailWithoutTheTimeout) {
  for (const auto& [others, last] : pairs_of_paths) {
    mpi_transport world(MPI_COMM_WORLD);
    expect_parting_found(exec, world, {.topology = two_nodes()}, others, last, [] { gentle_barrier(); });
  }
}

TEST_F(MpiFailure, ARankThatIsOnlySlowIsNotTakenForOneInAnotherCall) {
  mpi_transport world(MPI_COMM_WORLD);
  check_slow_rank_is_awaited(world, two_nodes(), lost);
}

TEST_F(MpiFailure, DisagreementsAndBadIdsLeaveTheTransportUsable) {
  mpi_transport world(MPI_COMM_WORLD);
  const layer_case layer = small_layer({.topology = two_nodes()}, world.size());
  dispatcher_options options = layer.options;
  options.top_k += world.rank() == lost ? 1 : 0;
  EXPECT_TRUE(fails_with(errc::disagreement, {"top_k: 3 on rank", "4 on rank 1"},
                         [&] { make_dispatcher<float>(exec, world, options); }));
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  const round_trip bad(exec, layer, world.rank());
  if (world.rank() == lost) bad.inputs.ids.view()(2, 1) = 99;
  EXPECT_TRUE(refuses({"on rank 1 (node odd), ids[2, 1] is 99"}, [&] { bad.check(moe); }));
  round_trip(exec, layer, world.rank()).check(moe);
}

TEST_F(MpiFailure, ATimeoutMentionsAPeerAtItsOpenFileLimit) {
  mpi_transport world(MPI_COMM_WORLD);
  auto comm = make_communicator(exec, world, {.timeout = timeout});
  if (world.rank() == lost) return;
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const int first_unused = dup(STDERR_FILENO);
  close(first_unused);
  const rlimit full{static_cast<rlim_t>(first_unused), usual.rlim_max};
  if (world.rank() == 0) setrlimit(RLIMIT_NOFILE, &full);
  const auto named = fails_with(errc::timeout, {"Note that rank 0", "open files", "raise ulimit -n"},
                                [&] { comm.barrier(); });
  setrlimit(RLIMIT_NOFILE, &usual);
  EXPECT_TRUE(named);
}

TEST_F(MpiFailure, MessagesToARankThatHasLetGoNeverReachALaterCommunicator) {
  {
    mpi_transport world(MPI_COMM_WORLD);
    if (world.rank() != lost) {
      gentle_barrier();
      world.notify("late");
      world.abandon();
    }
  }
  if (world_rank() == lost) gentle_barrier();
  gentle_barrier();
  // A communicator of one rank takes the lowest context that is free on it.
  mpi_transport alone(MPI_COMM_SELF);
  EXPECT_FALSE(alone.poll_notice().has_value());
}

TEST_F(MpiFailure, ConstructingTheTransportSleepsWhileARankIsLate) {
  const auto sleeps = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;  // yielding counts as involuntary
  };
  if (world_rank() == lost) std::this_thread::sleep_for(timeout / 2);
  const long before = sleeps();
  const mpi_transport world(MPI_COMM_WORLD);
  if (world_rank() != lost) {
    EXPECT_GT(sleeps() - before, 5);
  }
}

TEST_F(MpiFailure, ConstructingTheTransportHasADeadlineAndNamesTheMissingRank) {
  MPI_Comm doomed = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &doomed);
  if (world_rank() != lost) {
    EXPECT_TRUE(fails_with(errc::timeout, {"waited 0.2 s for rank 1 to construct an mpi_transport"},
                           [&] { const mpi_transport world(doomed, detail::time_span(0.2)); }));
  }
  gentle_barrier();
  // The duplication is still pending, and MPI may hold later ones up until it ends.
  if (world_rank() == lost) const mpi_transport world(doomed);
  gentle_barrier();
}

}  // namespace
}  // namespace hmoe::test
