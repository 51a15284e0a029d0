// Times work by the simulation's clock, which all ranks share.
#pragma once

#include <mpi.h>

#include <chrono>
#include <cstdio>
#include <functional>
#include <string>
#include <thread>

namespace hmoe::bench {

/// Whether `MPI_Test` returns at once, as it really does. That is slow to simulate.
inline bool tests_poll = false;

/// Whether sends of up to 64 KiB end before they are received, as they really do. SimGrid slows down with
/// each such message, so that is only for work that is measured.
void set_eager_sends(bool eager);

inline double simulated_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

/// Collective.
inline double over_ranks(double mine, MPI_Op operation) {
  MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_DOUBLE, operation, MPI_COMM_WORLD);
  return mine;
}

/// Rank 0 prints it, for simulate.py to read.
inline void report(const std::string& name, double value) {
  if (world_rank() == 0) std::printf("%s %.3f\n", name.c_str(), value);
}

/// Collective. After a first call, all ranks begin a second at the same instant. Gives the microseconds until
/// the last has ended it. The model has no noise, so one is enough.
inline double microseconds_of(const std::function<void()>& work) {
  // Longer than a sum over all ranks.
  constexpr double margin = 200e-6;
  constexpr double microseconds_per_second = 1e6;
  work();
  const double start = over_ranks(simulated_seconds(), MPI_MAX) + margin;
  std::this_thread::sleep_for(std::chrono::duration<double>(start - simulated_seconds()));
  set_eager_sends(true);
  work();
  const double elapsed = simulated_seconds() - start;
  // Or the sum's messages would be in the way of the ranks that are still at work.
  std::this_thread::sleep_for(std::chrono::duration<double>(margin));
  const double slowest = over_ranks(elapsed, MPI_MAX);
  set_eager_sends(false);
  return slowest * microseconds_per_second;
}

}  // namespace hmoe::bench
