// Puts an MPI program's waits, clock and host name into SimGrid's simulation. simulate.py links each function
// here in place of its namesake, with the linker's --wrap. The ranks are coroutines of one thread, so windows
// are plain memory.
#include <mpi.h>
#include <pthread.h>
#include <simgrid/actor.h>
#include <simgrid/engine.h>
#include <simgrid/host.h>
#include <xbt/config.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <ctime>

#include "simulated/clock.hpp"

namespace {

using seconds = std::chrono::duration<double>;

/// About a cache miss: how long a rank that spins on a window takes to see a change.
constexpr seconds spin_period{0.25e-6};

}  // namespace

void hmoe::bench::set_eager_sends(bool eager) {
  constexpr int eager_bytes = 64 << 10;
  sg_cfg_set_int("smpi/send-is-detached-thresh", eager ? eager_bytes : 0);
}

extern "C" {

int __real_MPI_Test(MPI_Request* request, int* done, MPI_Status* status);

/// A poll is an event of the simulation, so by default a test waits instead, and no deadline ever passes.
int __wrap_MPI_Test(MPI_Request* request, int* done, MPI_Status* status) {
  if (hmoe::bench::tests_poll && *request != MPI_REQUEST_NULL) return __real_MPI_Test(request, done, status);
  *done = 1;
  return MPI_Wait(request, status);
}

/// SimGrid has only the blocking form.
int __wrap_MPI_Comm_idup(MPI_Comm comm, MPI_Comm* duplicate, MPI_Request* request) {
  *request = MPI_REQUEST_NULL;
  return MPI_Comm_dup(comm, duplicate);
}

int __wrap_sched_yield() {
  sg_actor_sleep_for(spin_period.count());
  return 0;
}

int __wrap_nanosleep(const timespec* length, timespec* /*left*/) {
  sg_actor_sleep_for(
      seconds(std::chrono::seconds(length->tv_sec) + std::chrono::nanoseconds(length->tv_nsec)).count());
  return 0;
}

/// `std::chrono::steady_clock::now`, in nanoseconds.
std::int64_t __wrap__ZNSt6chrono3_V212steady_clock3nowEv() {
  return std::chrono::round<std::chrono::nanoseconds>(seconds(simgrid_get_clock())).count();
}

// With one thread no lock is needed, and one would stay held while another rank runs.
int __wrap_pthread_mutex_lock(pthread_mutex_t* /*mutex*/) { return 0; }
int __wrap_pthread_mutex_unlock(pthread_mutex_t* /*mutex*/) { return 0; }

int __wrap_gethostname(char* name, std::size_t room) {
  std::snprintf(name, room, "%s", sg_host_self_get_name());
  return 0;
}
}
