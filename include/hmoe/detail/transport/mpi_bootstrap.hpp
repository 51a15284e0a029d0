// Shares an NCCL id among the ranks of an MPI communicator.
#pragma once

#include <cstring>

#include <hmoe/detail/comm/agreement.hpp>
#include <hmoe/detail/cuda/runtime.hpp>
#include <hmoe/detail/transport/mpi_endpoint.hpp>
#include <hmoe/detail/transport/nccl_communicator.hpp>

namespace hmoe::detail {

/// A base class, so that it is made before the NCCL communicator and destroyed after it.
struct mpi_bootstrap {
  mpi_bootstrap(MPI_Comm comm, time_span timeout) : mpi(comm, timeout) { share_id(timeout); }
  mpi_bootstrap(const mpi_endpoint& job, const member_list& members, time_span timeout) : mpi(job, members) {
    share_id(timeout);
  }

  void share_id(time_span timeout) {
    checked_transport peers(erase(mpi), timeout);
    succeed_together(peers, [&] {
      check_cuda(cudaFree(nullptr), "to start on this rank's GPU");
      if (mpi.rank() == 0) check_nccl(ncclGetUniqueId(&id), "to make an id");
    });
    // As bytes, because a vector of NCCL's unnamed struct crashes nvcc 13.0.
    std::memcpy(&id, gather_bytes(peers, &id, sizeof id).data(), sizeof id);
  }

  mpi_endpoint mpi;
  ncclUniqueId id{};
};

}  // namespace hmoe::detail
