// The C API on NCCL.
#include "support/c_api.hpp"

#include "nccl/fixture.hpp"

namespace hmoe::test {
namespace {

class NcclInC : public on_four_gpus {
 protected:
  void check_layer_on(hmoe_transport* world) const {
    const std::int32_t labels[ranks] = {0, 0, 1, 1};
    auto exchange = sized<hmoe_exchange_options>();
    exchange.node_labels = labels;
    hmoe_dispatcher_options options = c_layer::usual();
    options.exchange = &exchange;
    c_layer(exec, world, rank, options).check();
  }
};

TEST_F(NcclInC, StartsOverAnotherTransport) {
  const MPI_Comm all = MPI_COMM_WORLD;
  const owned world(hmoe_transport_destroy, hmoe_transport_create_nccl_over,
                    owned(hmoe_transport_destroy, hmoe_transport_create_mpi, &all, nullptr).get(), nullptr);
  check_layer_on(world);
}

TEST_F(NcclInC, StartsFromTheUsersCommunicator) {
  ncclUniqueId id{};
  if (rank == 0) ncclGetUniqueId(&id);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclComm_t comm = nullptr;
  ASSERT_EQ(ncclCommInitRank(&comm, ranks, id, rank), ncclSuccess);
  check_layer_on(owned(hmoe_transport_destroy, hmoe_transport_create_nccl, comm, nullptr));
  ncclCommDestroy(comm);
}

}  // namespace
}  // namespace hmoe::test
