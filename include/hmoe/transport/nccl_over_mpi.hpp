/// @file
/// An NCCL transport for jobs that `mpirun` starts.
#pragma once

#include <hmoe/detail/transport/mpi_bootstrap.hpp>
#include <hmoe/transport/mpi.hpp>
#include <hmoe/transport/nccl.hpp>

namespace hmoe {

/// NCCL among the ranks of an MPI communicator, each on its current GPU. MPI carries only the start-up and
/// roll calls.
class nccl_over_mpi_transport : private detail::mpi_bootstrap, public nccl_transport {
 public:
  /// Collective over `comm`, and blocking. Call `cudaSetDevice` first. It throws as the constructors of
  /// `mpi_transport` and `nccl_transport` do, and on every rank if one rank cannot start CUDA on its GPU.
  explicit nccl_over_mpi_transport(MPI_Comm comm, const nccl_options& options = {})
      : mpi_bootstrap(comm, options.timeout), nccl_transport(id, mpi.rank(), mpi.size(), options) {
    use_for_roll_calls(mpi);
  }

  /// As above, among some ranks of `job`, for `run_with_recovery`. Give it the same timeout.
  nccl_over_mpi_transport(const mpi_transport& job, const member_list& members,
                          const nccl_options& options = {})
      : mpi_bootstrap(endpoint_of(job), members, options.timeout),
        nccl_transport(id, mpi.rank(), mpi.size(), options) {
    use_for_roll_calls(mpi);
  }
};

}  // namespace hmoe
