// The server of server.hpp, under MPI.
//
//     mpirun --mca orte_allowed_exit_without_sync 1 -n 4 hmoe-survivable mpi_serving [STEPS [TIMEOUT [IDLE]]]
#include <hmoe/transport/mpi.hpp>

#include "server.hpp"

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  const settings given(std::span(argv, argc).subspan(1));
  hmoe::mpi_transport job(MPI_COMM_WORLD, given.timeout);
  server rank(given, job.rank());
  const std::vector<int> lost = hmoe::run_with_recovery(
      job, {.timeout = given.timeout},
      [&](hmoe::mpi_transport& world, hmoe::job_state& state) { rank.serve(world, state); });
  if (lost.empty()) MPI_Finalize();  // it would wait for a lost rank
  return rank.all_right() ? 0 : 1;
} catch (const hmoe::error& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
