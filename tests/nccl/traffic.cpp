// NCCL, CUDA IPC and staging through MPI, when nothing goes wrong.
#include <hmoe/transport/conformance.hpp>

#include "nccl/fixture.hpp"
#include "support/exchange_checks.hpp"
#include "support/shared_order_checks.hpp"

namespace hmoe::test {
namespace {

class Nccl : public on_four_gpus {
 protected:
  static constexpr conformance_options quick{.large_message_bytes = 1 << 18};

  template <class Transport>
  void check_random_layers(Transport& world, int first_seed, int count) {
    for (int seed = first_seed; seed < first_seed + count; ++seed) {
      const layer_case layer = random_layer(seed, ranks).on(static_cast<path>(seed % 4));
      SCOPED_TRACE(layer.describe());
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      check_on_its_path(exec, moe, layer);
    }
  }
};

TEST_F(Nccl, ConformsOverMpi) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  check_conformance(exec, world, quick);
}

TEST_F(Nccl, ConformsOnTheUsersCommunicatorAndLeavesItAlone) {
  ncclUniqueId id{};
  if (rank == 0) ncclGetUniqueId(&id);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclComm_t users = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.splitShare = 1;  // so that a split would share its abort
  ASSERT_EQ(ncclCommInitRankConfig(&users, ranks, id, rank, &config), ncclSuccess);
  {
    nccl_transport world(users, {.max_multiprocessors = 2});
    check_conformance(exec, world, quick);  // which ends in an abort
  }
  const array<std::int32_t> number(exec, std::vector{rank + 1});
  EXPECT_EQ(ncclAllReduce(number.data(), number.data(), 1, ncclInt32, ncclSum, users, exec.stream()),
            ncclSuccess);
  EXPECT_EQ(number.read(), std::vector{1 + 2 + 3 + 4});
  ncclCommDestroy(users);
}

TEST_F(Nccl, AllToAllMatchesTheDefinition) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail}) {
    auto comm =
        make_communicator(exec, world, {.algorithm = scheme, .topology = topology::from_sizes({3, 1})});
    for (const std::int64_t block : {0, 301}) check_collectives(comm, block);
  }
}

TEST_F(Nccl, UsersOfOneTransportShareOneOrder) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  nccl_transport& base = world;
  EXPECT_EQ(detail::erase(world)->address(), detail::erase(base)->address());
  check_shared_order(exec, world, base, {.topology = two_by_two()});
}

TEST_F(Nccl, RandomLayersMatchTheOracle) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  check_random_layers(world, 0, 20);
}

TEST_F(Nccl, PlainMpiCarriesDeviceRowsButNoGraph) {
  mpi_transport world(MPI_COMM_WORLD);
  check_random_layers(world, 100, 8);
  layer_case layer = small_layer({.topology = two_by_two()}, ranks);
  layer.options.sizing = sizing::fixed;
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  const round_trip trip(exec, layer, rank);
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(exec.stream(), cudaStreamCaptureModeGlobal);
  EXPECT_TRUE(refuses({"plan cannot be captured", "Use NCCL"}, [&] { trip.enqueue(moe); }));
  EXPECT_EQ(cudaStreamEndCapture(exec.stream(), &graph), cudaSuccess);
  cudaGraphDestroy(graph);
  trip.check(moe);
}

TEST_F(Nccl, OneNodeUsesWindowsOrSaysWhyNot) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  const layer_case layer = small_layer({}, ranks);
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  const std::int64_t before = moe.counters().peers[rank ^ 1].bytes_sent;
  round_trip(exec, layer, rank).check(moe);
  EXPECT_EQ(moe.counters().peers[rank ^ 1].bytes_sent == before, peer_access());
  EXPECT_EQ(moe.why_no_windows().empty(), peer_access());
  if (!peer_access()) {
    EXPECT_TRUE(mentions(moe.why_no_windows(), {"has no peer access"}));
  }
}

TEST_F(Nccl, AWindowThatOutlivedItsOwnerIsFreedLater) {
  if (gpu_count() < ranks) GTEST_SKIP() << "needs a GPU for each rank, to measure its free memory";
  const auto free_bytes = [] {
    std::size_t unused = 0, total = 0;
    cudaMemGetInfo(&unused, &total);
    return static_cast<std::int64_t>(unused);
  };
  mpi_transport world(MPI_COMM_WORLD);
  dispatcher_options large = small_layer({}, ranks).options;
  large.max_inbox_rows = 1 << 18;
  const std::int64_t window_bytes = large.max_inbox_rows * large.hidden * std::int64_t{sizeof(float)};
  make_communicator(exec, world);
  const std::int64_t before = free_bytes();
  {
    auto moe = make_dispatcher<float>(exec, world, large);
    EXPECT_GT(before - free_bytes(), window_bytes);
    if (rank != 0) gentle_barrier();
  }
  if (rank == 0) gentle_barrier();
  make_communicator(exec, world);
  EXPECT_LT(before - free_bytes(), window_bytes);
}

/// Counts the batches on a stream, each of which is one NCCL group.
struct group_counter : nccl_over_mpi_transport {
  using nccl_over_mpi_transport::nccl_over_mpi_transport;

  void enqueue(const batch& messages, void* stream) {
    ++groups;
    nccl_transport::enqueue(messages, stream);
  }

  int groups = 0;
};

TEST_F(Nccl, ADirectStepAcrossNodesIsTwoGroupsAndAFewLaunches) {
  if (!peer_access()) GTEST_SKIP() << "needs windows";
  group_counter world(MPI_COMM_WORLD);
  for (const sizing sizes : {sizing::fixed, sizing::exact}) {
    layer_case layer = small_layer({}, ranks).on(path::direct);
    layer.tokens.assign(ranks, 128);
    layer.options = {.experts = 256,
                     .top_k = 8,
                     .hidden = 8,
                     .max_tokens = 128,
                     .sizing = sizes,
                     .exchange = {.topology = two_by_two()}};
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const round_trip trip(exec, layer, rank);
    trip.check(moe);
    const std::int64_t before = backend_of(exec).launches();
    world.groups = 0;
    trip.check(moe);
    EXPECT_LE(backend_of(exec).launches() - before, sizes == sizing::fixed ? 9 : 10);
    EXPECT_EQ(world.groups, sizes == sizing::fixed ? 2 : 3);
  }
}

TEST_F(Nccl, ALayerAcrossNodesReplaysInAGraphWithNewRoutings) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  for (const auto& [scheme, way] : {std::pair{algorithm::flat, path::planned},
                                    {algorithm::leader, path::planned},
                                    {algorithm::rail, path::planned},
                                    {algorithm::flat, path::direct},
                                    {algorithm::rail, path::direct},
                                    {algorithm::rail, path::shared}}) {
    layer_case layer = small_layer({.algorithm = scheme, .topology = two_by_two()}, ranks).on(way);
    layer.options.sizing = sizing::fixed;
    SCOPED_TRACE(layer.describe());
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    round_trip trip(exec, layer, rank);
    const captured_layer graph(exec, moe, trip);
    for (layer.seed = 1; layer.seed <= 3; ++layer.seed) {
      trip.refill(exec, layer, rank);
      graph.replay();
      trip.expect_output(moe);
    }
  }
}

}  // namespace
}  // namespace hmoe::test
