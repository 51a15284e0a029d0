// What a failed dispatcher leaves in /dev/shm.
#include <fstream>
#include <string>

#include "support/mpi_job.hpp"
#include "support/served_layer.hpp"
#include "support/tapped_transport.hpp"

namespace hmoe::test {
namespace {

/// A window's file has no name, so the kernel lists it by its number.
int mapped_windows() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) count += line.find("/dev/shm/#") != std::string::npos;
  return count;
}

TEST(MpiFailover, AFailedDispatchersWindowsAreUnmapped) {
  if (world_size() < 3) GTEST_SKIP() << "needs two nodes, and two ranks on one";
  constexpr int victim = 1;
  const executor exec;
  const topology nodes = topology::from_sizes({world_size() - 1, 1});
  const placement table = served_layer::replicated(nodes);
  const int before = mapped_windows();
  for (const dispatch_path calls : {dispatch_path::planned, dispatch_path::direct}) {
    const served_layer layer(exec, world_rank(), table.experts_of(world_rank()));
    {
      mpi_transport inner(MPI_COMM_WORLD);
      tapped_transport world(inner);
      auto moe = make_dispatcher<float>(
          exec, world, served_layer::options({.algorithm = algorithm::flat, .topology = nodes}));
      moe.set_placement(table);
      layer.step(moe, {calls});
      EXPECT_EQ(mapped_windows() > before, nodes.node_of(world.rank()) == 0);  // the last has no neighbour
      gentle_barrier();
      if (world.rank() == victim)
        world.before_start = [](const batch&) { throw std::runtime_error("the cable broke."); };
      EXPECT_TRUE(fails_with(errc::backend, {"the cable broke."}, [&] { layer.step(moe, {calls}); }));
    }
    EXPECT_EQ(mapped_windows(), before);
    gentle_barrier();
  }
}

}  // namespace
}  // namespace hmoe::test
