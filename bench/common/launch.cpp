#include "common/launch.hpp"

#include <atomic>
#include <cstdlib>
#include <iostream>

#if HMOE_WITH_CUDA
#include "common/cuda_error.hpp"
#endif

namespace hmoe::bench {
namespace {

const char* first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return value;
  }
  return nullptr;
}

const char* launcher_rank() { return first_variable({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}); }

}  // namespace

bool started_by_mpirun() { return launcher_rank() != nullptr; }
int mpirun_rank() { return started_by_mpirun() ? std::stoi(launcher_rank()) : 0; }

int mpirun_size() {
  const char* const size = first_variable({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
  return started_by_mpirun() && size != nullptr ? std::stoi(size) : 1;
}

exit_status status_for(const std::exception& trouble) {
  const auto* const ours = dynamic_cast<const error*>(&trouble);
  return ours != nullptr && (ours->code() == errc::invalid_argument || ours->code() == errc::disagreement)
             ? bad_usage
             : failure;
}

exit_status announce(const std::exception& trouble) {
  const bool out_of_memory = dynamic_cast<const std::bad_alloc*>(&trouble) != nullptr;
  std::cout.flush();
  std::cerr << "hmoe: " + (out_of_memory ? "out of memory; try smaller sizes." : cause_of(trouble)) + "\n";
  return status_for(trouble);
}

void exit_blocked_rank(int rank, const error& trouble) {
  // The ranks cannot settle who prints. This is time for mpirun to end the others once rank 0 has.
  constexpr std::chrono::seconds time_for_rank_0{3};
  if (rank != 0) std::this_thread::sleep_for(time_for_rank_0);
  std::_Exit(announce(trouble));
}

#if HMOE_WITH_CUDA
int gpu_count() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "to find a GPU");
  return count;
}

void choose_gpu(int position) { check_cuda(cudaSetDevice(position % gpu_count()), "to start on a GPU"); }
#else
int gpu_count() { return 0; }
void choose_gpu(int /*position*/) {}
#endif

#if HMOE_WITH_NCCL
void let_nccl_share_gpus(int rank) {
  setenv("NCCL_HOSTID", text("hmoe-rank-", rank).c_str(), 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}
#endif

int launch_threads(const job_settings& settings, const rank_main& body) {
  // Threads that share a GPU wait for each other in kernels: no load, and no other stream, may queue behind
  // those.
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  std::atomic<int> status = success;
  std::atomic_flag announced;
  const auto run_rank = [&](thread_transport& world) {
    try {
      if (settings.starts_gpus && settings.on_gpu()) choose_gpu(world.rank());
      rank_context context(settings, &world, &world);
      if (const exit_status result = body(context); result != success) status = result;
      context.barrier();
    } catch (const std::exception& trouble) {
      if (!announced.test_and_set()) status = announce(trouble);
      throw;  // which ends the other ranks' waits
    }
  };
  try {
    run_thread_ranks(settings.ranks, run_rank);
  } catch (const std::exception&) {
    if (!announced.test()) throw;
  }
  return status;
}

int launch(const job_settings& settings, const rank_main& body) {
  if (settings.ranks == 0) return launch_mpi(settings, body);
  return settings.ranks_are_threads() ? launch_threads(settings, body) : launch_processes(settings, body);
}

}  // namespace hmoe::bench
