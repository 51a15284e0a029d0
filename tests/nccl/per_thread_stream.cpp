// NCCL launches from a thread of its own, where cudaStreamPerThread would name another stream.
#include "nccl/fixture.hpp"

namespace hmoe::test {
namespace {

using PerThreadStream = on_four_gpus;

TEST_F(PerThreadStream, OrdersNcclWithTheCallersWork) {
  nccl_over_mpi_transport world(MPI_COMM_WORLD);
  const executor own(cudaStreamPerThread);
  layer_case layer = small_layer({.topology = two_by_two(), .windows = false}, ranks);
  auto moe = make_dispatcher<float>(own, world, layer.options);
  for (layer.seed = 0; layer.seed < 3; ++layer.seed) round_trip(own, layer, rank).check(moe);
}

}  // namespace
}  // namespace hmoe::test
