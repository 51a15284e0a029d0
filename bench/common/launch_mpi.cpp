// Ranks that mpirun started.
#include <unistd.h>

#include <iostream>
#include <optional>

#include "common/invocation.hpp"
#include "common/launch.hpp"

#if HMOE_WITH_MPI && HMOE_WITH_NCCL
#include <hmoe/transport/nccl_over_mpi.hpp>
#endif

namespace hmoe::bench {

#if HMOE_WITH_MPI
namespace {

/// Ranks that fail for one reason do so within this of each other.
constexpr std::chrono::duration<double> failing_together{0.4};

/// The lowest rank that has failed prints. It works with peers that are dead, or have not failed.
int end_with(const std::exception& trouble) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  std::vector<MPI_Request> requests(size, MPI_REQUEST_NULL);
  std::vector<MPI_Request> sends(size, MPI_REQUEST_NULL);
  for (int peer = 0; peer < size; ++peer) {
    MPI_Irecv(nullptr, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[peer]);
    MPI_Isend(nullptr, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &sends[peer]);
  }
  const auto has_failed = [](MPI_Request& request) {
    int done = 0;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  };
  const bool all_failed =
      wait_until(failing_together, [&] { return std::ranges::all_of(requests, has_failed); }, untimed_pause);
  const bool lowest = std::none_of(requests.begin(), requests.begin() + rank, has_failed);
  const int status = lowest ? announce(trouble) : status_for(trouble);
  if (all_failed && status == bad_usage) {
    MPI_Waitall(size, sends.data(), MPI_STATUSES_IGNORE);
    MPI_Finalize();
    return status;
  }
  // MPI_Finalize could wait for ever. The first exit ends the job, so the message goes first.
  if (!lowest) std::this_thread::sleep_for(failing_together);
  std::cout.flush();
  _exit(status);
}

/// Gives every rank the same reason not to run, if there is one.
std::optional<error> difference_between_ranks(const invocation& mine, time_span timeout) {
  mpi_transport world(MPI_COMM_WORLD, timeout);
  return first_difference(gather_over_few_connections(world, describe(mine), timeout));
}

exit_status run_rank(const job_settings& settings, const rank_main& body) {
  const std::chrono::duration<double> timeout(settings.timeout);
  mpi_transport world(MPI_COMM_WORLD, timeout);
  transport_pointer data = &world;
#if HMOE_WITH_NCCL
  std::optional<nccl_over_mpi_transport> nccl;
#endif
  if (settings.starts_gpus && (settings.on_gpu() || settings.transport == "nccl")) {
    const topology machines =
        make_communicator(host_executor(), world, {.timeout = timeout, .windows = false}).topology();
    choose_gpu(machines.local_index(world.rank()));
#if HMOE_WITH_NCCL
    if (settings.transport == "nccl") {
      if (machines.nodes() == 1 && world.size() > gpu_count()) let_nccl_share_gpus(world.rank());
      data = static_cast<nccl_transport*>(&nccl.emplace(MPI_COMM_WORLD, nccl_options{.timeout = timeout}));
    }
#endif
  }
  rank_context context(settings, &world, data);
  const exit_status status = body(context);
  std::cout.flush();
  context.barrier();
  return status;
}

}  // namespace

std::optional<int> compare_invocations(const invocation& mine, const job_settings& job, bool will_launch) {
  const bool has_mpi_ranks = will_launch && job.ranks == 0;
  // Even a process with no use for MPI joins in, since its peers may be waiting for it.
  if (!has_mpi_ranks && mpirun_size() == 1)
    return mine.mistake ? std::optional<int>(announce(*mine.mistake)) : std::nullopt;
  int provided = 0;
  // Any level above the lowest makes Open MPI take locks, in its own collectives too.
  MPI_Init_thread(nullptr, nullptr,
                  job.uses_split_calls || job.threads > 1 ? MPI_THREAD_SERIALIZED : MPI_THREAD_SINGLE,
                  &provided);
  try {
    std::optional<int> status;
    if (const std::optional<error> difference = difference_between_ranks(mine, time_span(job.timeout))) {
      int rank = 0;
      MPI_Comm_rank(MPI_COMM_WORLD, &rank);
      status = rank == 0 ? announce(*difference) : status_for(*difference);
    }
    if (status || !has_mpi_ranks) MPI_Finalize();
    return status;
  } catch (const std::exception& trouble) {
    return end_with(mine.mistake ? *mine.mistake : trouble);
  }
}

int launch_mpi(const job_settings& settings, const rank_main& body) {
  try {
    const exit_status status = run_rank(settings, body);
    MPI_Finalize();
    return status;
  } catch (const std::exception& trouble) {
    return end_with(trouble);
  }
}
#else
int launch_mpi(const job_settings& /*settings*/, const rank_main& /*body*/) {
  refuse("this program was built without MPI.");
}

std::optional<int> compare_invocations(const invocation& mine, const job_settings& /*job*/,
                                       bool /*will_launch*/) {
  return mine.mistake ? std::optional<int>(announce(*mine.mistake)) : std::nullopt;
}
#endif

}  // namespace hmoe::bench
