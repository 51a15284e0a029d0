// Ranks that stay away or disagree under NCCL.
#include <cmath>

#include "nccl/fixture.hpp"

namespace hmoe::test {
namespace {

class NcclFailure : public on_four_gpus {
 protected:
  /// Long enough for NCCL to connect, and for a simulated GPU on a busy core.
  static constexpr detail::time_span timeout{4};
  static constexpr int lost = 2;

  static layer_case across_nodes(algorithm scheme, sizing sizes) {
    layer_case layer =
        small_layer({.algorithm = scheme, .topology = two_by_two(), .timeout = timeout}, ranks);
    layer.options.sizing = sizes;
    return layer;
  }

  /// The lost rank keeps its objects until the others have failed.
  template <class Call>
  void expect_blame(std::string_view phrase, const Call& call) const {
    const detail::stopwatch watch;
    if (rank != lost) {
      EXPECT_TRUE(fails_with(errc::timeout, {phrase}, call));
    }
    EXPECT_LT(watch.elapsed(), timeout + grace);
    gentle_barrier();
  }
};

TEST_F(NcclFailure, ASilentLeaderIsNamedAndTheRestRebuild) {
  const layer_case layer = across_nodes(algorithm::leader, sizing::exact);
  const round_trip trip(exec, layer, rank);
  {
    nccl_over_mpi_transport world(MPI_COMM_WORLD);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    trip.check(moe);
    expect_blame("waited 4 s for rank 2 (node 1) in plan", [&] { trip.check(moe); });
    if (rank != lost) {
      EXPECT_TRUE(fails_with(errc::poisoned, {"rank 2"}, [&] { trip.check(moe); }));
    }
  }
  if (rank == lost) return;
  const survivors rest(lost);
  nccl_over_mpi_transport world(rest.comm());
  const layer_case smaller = small_layer({}, world.size());
  auto moe = make_dispatcher<float>(exec, world, smaller.options);
  round_trip(exec, smaller, world.rank()).check(moe);
}

TEST_F(NcclFailure, ARankThatSkipsAReplayIsNamed) {
  layer_case layer = across_nodes(algorithm::rail, sizing::fixed);
  layer.options.exchange.windows = false;
  const round_trip trip(exec, layer, rank);
  {
    nccl_over_mpi_transport world(MPI_COMM_WORLD);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const captured_layer graph(exec, moe, trip);
    graph.replay();
    trip.expect_output(moe);
    expect_blame("waited 4 s for rank 2 (node 1)", [&] {
      graph.replay();
      moe.synchronize();
    });
  }
  // With the graph gone, the abort ends NCCL's kernels.
  EXPECT_TRUE(detail::poll_for(detail::default_timeout, [&] { return backend_of(exec).idle(); }));
}

TEST_F(NcclFailure, ADirectReplayWithoutARankLeavesNaN) {
  const layer_case layer = across_nodes(algorithm::rail, sizing::fixed).on(path::direct);
  const round_trip trip(exec, layer, rank);
  {
    nccl_over_mpi_transport world(MPI_COMM_WORLD);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const captured_layer graph(exec, moe, trip);
    graph.replay();
    trip.expect_output(moe);
    expect_blame("waited 4 s for rank 2 (node 1)", [&] {
      graph.replay();
      moe.synchronize();
    });
  }
  EXPECT_TRUE(detail::poll_for(detail::default_timeout, [&] { return backend_of(exec).idle(); }));
  for (const float value : rank == lost ? std::vector<float>() : trip.output.read())
    ASSERT_TRUE(std::isnan(value));
}

TEST_F(NcclFailure, AStuckKernelEndsWithoutTheHostWaitingAndLeavesNaN) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  const array<float> from(exec, ranks), to(exec, ranks);
  auto comm =
      make_communicator(exec, world, {.algorithm = algorithm::flat, .timeout = timeout, .windows = false});
  comm.barrier();
  gentle_barrier();
  if (rank != lost) {
    comm.all_to_all(from.view(), to.view());
    // As a full launch queue would, this blocks the caller inside CUDA.
    for (const float value : to.read()) EXPECT_TRUE(std::isnan(value));
    EXPECT_TRUE(
        fails_with(errc::timeout, {"waited 4 s for rank 2", "in all_to_all"}, [&] { comm.synchronize(); }));
  }
  gentle_barrier();
}

TEST_F(NcclFailure, WithoutARollCallTheMessageSaysSo) {
  const detail::mpi_bootstrap start(MPI_COMM_WORLD, detail::default_timeout);
  nccl_transport world(start.id, rank, ranks);
  const array<float> from(exec, ranks), to(exec, ranks);
  auto comm =
      make_communicator(exec, world, {.algorithm = algorithm::flat, .timeout = timeout, .windows = false});
  expect_blame("cannot hold a roll call", [&] {
    comm.all_to_all(from.view(), to.view());
    comm.synchronize();
  });
}

TEST_F(NcclFailure, DifferentCallsOfEqualSizesAreCaught) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  const array<float> from(exec, ranks), to(exec, ranks);
  auto comm = make_communicator(exec, world, {.algorithm = algorithm::flat, .windows = false});
  gentle_barrier();  // or a rank that lags could hear of the mismatch while it is constructing
  EXPECT_TRUE(fails_with(errc::out_of_order, {"all_gather of 4-byte blocks (call 1) on rank 2"}, [&] {
    if (rank == lost)
      comm.all_gather(from.view().slice(0, 1), to.view());
    else
      comm.all_to_all(from.view(), to.view());
    comm.synchronize();
  }));
}

TEST_F(NcclFailure, ConstructingTheTransportHasADeadline) {
  const detail::mpi_bootstrap start(MPI_COMM_WORLD, detail::default_timeout);
  expect_blame("construct an nccl_transport", [&] {
    const nccl_transport world(start.id, rank, ranks, {.timeout = detail::time_span(0.3)});
  });
}

TEST(NcclSettings, AnOldLibraryIsRefusedByItsVersion) {
  EXPECT_TRUE(
      fails_with(errc::backend, {"2.17.1", "2.18 or newer"}, [] { detail::check_nccl_version(21701); }));
  EXPECT_TRUE(fails_with(errc::backend, {"2.8.4"}, [] { detail::check_nccl_version(2804); }));
  EXPECT_NO_THROW(detail::check_nccl_version(21801));
}

TEST(NcclSettings, TheCapOnMultiprocessorsSurvivesRoundingUp) {
  for (const auto& [asked, given] : {std::pair{1, 1}, {3, 2}, {16, 16}, {20, 16}})
    EXPECT_EQ(detail::nccl_config(asked).maxCTAs, given);
}

TEST(NcclErrors, NameALikelyCauseAndKeepTheNativeCode) {
  try {
    detail::check_nccl(ncclSystemError, "to enqueue messages");
    ADD_FAILURE() << "nothing was thrown";
  } catch (const error& failure) {
    EXPECT_EQ(failure.native_code(), ncclSystemError);
    EXPECT_TRUE(mentions(failure.what(), {"to enqueue messages", "open-file limit", "ulimit -n"}));
  }
}

}  // namespace
}  // namespace hmoe::test
