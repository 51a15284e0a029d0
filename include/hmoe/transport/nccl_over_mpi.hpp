/// @file
/// An NCCL transport for jobs that `mpirun` starts.
#pragma once

#include <cstring>

#include <hmoe/detail/comm/agreement.hpp>
#include <hmoe/transport/mpi.hpp>
#include <hmoe/transport/nccl.hpp>

namespace hmoe {
namespace detail {

/// A base class, so that it is made before the NCCL communicator and destroyed after it.
struct mpi_bootstrap {
  mpi_bootstrap(MPI_Comm comm, time_span timeout) : mpi(comm, timeout) {
    checked_transport peers(erase(mpi), timeout);
    succeed_together(peers, [&] {
      check_cuda(cudaFree(nullptr), "to start on this rank's GPU");
      if (mpi.rank() == 0) check_nccl(ncclGetUniqueId(&id), "to make an id");
    });
    // As bytes, because a vector of NCCL's unnamed struct crashes nvcc 13.0.
    std::memcpy(&id, gather_bytes(peers, &id, sizeof id).data(), sizeof id);
  }

  mpi_transport mpi;
  ncclUniqueId id{};
};

}  // namespace detail

/// NCCL among the ranks of an MPI communicator, each on its current GPU. MPI carries only the start-up and
/// roll calls.
class nccl_over_mpi_transport : private detail::mpi_bootstrap, public nccl_transport {
 public:
  /// Collective and blocking.
  explicit nccl_over_mpi_transport(MPI_Comm comm, const nccl_options& options = {})
      : mpi_bootstrap(comm, options.timeout), nccl_transport(id, mpi.rank(), mpi.size(), options) {
    use_for_roll_calls(mpi);
  }
};

}  // namespace hmoe
