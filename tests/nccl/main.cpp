// The entry point of the NCCL tests. Without a GPU, its status tells CTest that they were skipped.
#include <cstdlib>

#include "support/mpi_job.hpp"
#include "support/ranks.hpp"

int main(int argc, char** argv) {
  using namespace hmoe::test;
  constexpr int skipped = 125;
  MPI_Init(&argc, &argv);
  init_tests_under_mpi(&argc, argv);
  int status = skipped;
  if (gpu_count() > 0) {
    // NCCL refuses two ranks on one GPU unless it thinks that they are on different hosts.
    if (gpu_count() < world_size()) {
      setenv("NCCL_HOSTID", hmoe::detail::text("hmoe-rank-", world_rank()).c_str(), 0);
      setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    }
    cudaSetDevice(world_rank() % gpu_count());
    status = RUN_ALL_TESTS();
  }
  gentle_barrier();
  MPI_Finalize();
  return status;
}
