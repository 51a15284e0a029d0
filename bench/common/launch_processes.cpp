// NCCL ranks as child processes, for a machine without MPI.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>

#include "common/launch.hpp"

namespace hmoe::bench {

#if HMOE_WITH_NCCL
namespace {

/// Shared by the children.
struct shared_state {
  std::atomic<bool> id_ready = false;
  std::atomic_flag announced;
  ncclUniqueId id{};
};

exit_status run_child(const job_settings& settings, const rank_main& body, int rank, shared_state& shared) {
  try {
    const std::chrono::duration<double> timeout(settings.timeout);
    choose_gpu(rank);
    if (settings.ranks > gpu_count()) let_nccl_share_gpus(rank);
    if (rank == 0) {
      if (const ncclResult_t status = ncclGetUniqueId(&shared.id); status != ncclSuccess) {
        throw error(errc::backend,
                    text("NCCL failed to make an id: ", ncclGetErrorString(status), " (code ",
                         static_cast<int>(status), "). NCCL_DEBUG=WARN shows more."),
                    status);
      }
      shared.id_ready = true;
    }
    if (!wait_until(timeout, [&] { return shared.id_ready.load(); }, untimed_pause)) {
      throw error(errc::timeout,
                  text("rank ", rank, " waited ", settings.timeout, " s for rank 0 to start NCCL."));
    }
    nccl_transport world(shared.id, rank, settings.ranks, {.timeout = timeout});
    rank_context context(settings, &world, &world);
    const exit_status status = body(context);
    std::cout.flush();
    context.barrier();
    return status;
  } catch (const std::exception& trouble) {
    if (!shared.announced.test_and_set()) return announce(trouble);
    std::this_thread::sleep_for(
        std::chrono::seconds(1));  // the first exit ends the job, so the message goes first
    return status_for(trouble);
  }
}

}  // namespace

int launch_processes(const job_settings& settings, const rank_main& body) {
  void* const mapping =
      mmap(nullptr, sizeof(shared_state), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  auto* const shared = new (mapping) shared_state;
  std::vector<pid_t> children;
  int status = success;
  // Before CUDA starts, which does not survive a fork.
  for (int rank = 0; rank < settings.ranks && status == success; ++rank) {
    const pid_t child = fork();
    if (child == 0) _exit(run_child(settings, body, rank, *shared));
    if (child > 0)
      children.push_back(child);
    else
      status = announce(error(errc::backend, "could not start a process; check ulimit -u."));
  }
  while (!children.empty()) {
    if (status != success) {
      for (const pid_t child : children) kill(child, SIGKILL);
    }
    int outcome = 0;
    const pid_t ended = wait(&outcome);
    if (ended < 0) break;
    std::erase(children, ended);
    if (status != success) continue;
    status = WIFEXITED(outcome)
                 ? WEXITSTATUS(outcome)
                 : announce(error(errc::backend, text("a rank died of signal ", WTERMSIG(outcome), ".")));
  }
  return status;
}
#else
int launch_processes(const job_settings& /*settings*/, const rank_main& /*body*/) {
  refuse("this program was built without NCCL.");
}
#endif

}  // namespace hmoe::bench
