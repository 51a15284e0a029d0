// The C API on MPI.
#include "support/c_api.hpp"

#include "support/mpi_job.hpp"

namespace hmoe::test {
namespace {

TEST(Mpi, CarriesALayerOfTheCApi) {
  const MPI_Comm all = MPI_COMM_WORLD;
  const owned world(hmoe_transport_destroy, hmoe_transport_create_mpi, &all, nullptr);
  c_layer(executor(), world, world_rank()).check();
}

}  // namespace
}  // namespace hmoe::test
