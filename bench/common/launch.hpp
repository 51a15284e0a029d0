// Starts a tool's ranks, and ends them with one message and one exit status.
#pragma once

#include <exception>

#include "common/job.hpp"

namespace hmoe::bench {

/// Call `compare_invocations` first.
int launch(const job_settings& settings, const rank_main& body);

bool started_by_mpirun();
/// From the launcher's environment; 0 without one.
int mpirun_rank();
/// Likewise; 1 without one.
int mpirun_size();

exit_status status_for(const std::exception& trouble);
/// Prints it, and returns its exit status.
exit_status announce(const std::exception& trouble);

/// Reports the trouble and ends the process, from a thread other than the rank's own, which is blocked.
[[noreturn]] void exit_blocked_rank(int rank, const error& trouble);

/// Makes current the GPU of the rank at this position on its machine. Ranks wrap around the GPUs.
void choose_gpu(int position);
int gpu_count();

// One for each way to start.
int launch_threads(const job_settings& settings, const rank_main& body);
int launch_mpi(const job_settings& settings, const rank_main& body);
int launch_processes(const job_settings& settings, const rank_main& body);

#if HMOE_WITH_NCCL
/// NCCL refuses two ranks on one GPU unless it thinks that they are on different hosts.
void let_nccl_share_gpus(int rank);
#endif

}  // namespace hmoe::bench
