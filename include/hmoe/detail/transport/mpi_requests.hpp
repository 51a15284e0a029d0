// The requests of one batch under MPI.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/detail/transport/mpi_calls.hpp>

namespace hmoe::detail {

/// Where a batch's messages go.
struct mpi_route {
  /// MPI's counts are `int`.
  static constexpr std::int64_t largest_piece = std::int64_t{1} << 30;

  MPI_Comm comm = MPI_COMM_NULL;
  std::span<const int> ranks{};  // each peer's in `comm`
  int tag = 0;
  std::int64_t piece_bytes = largest_piece;

  void post(mpi_request& request) const {
    const int bytes = static_cast<int>(request.memory.size());
    auto* const data = const_cast<std::byte*>(request.memory.data());
    const int other = ranks[request.peer];
    if (request.receives)
      check_mpi(MPI_Irecv(data, bytes, MPI_BYTE, other, tag, comm, &request.handle), "MPI_Irecv",
                request.peer);
    else
      check_mpi(MPI_Isend(data, bytes, MPI_BYTE, other, tag, comm, &request.handle), "MPI_Isend",
                request.peer);
  }
};

inline std::span<const std::byte> memory_at(const void* data, std::int64_t bytes) {
  return {static_cast<const std::byte*>(data), static_cast<std::size_t>(bytes)};
}

/// The caller holds the MPI lock.
class mpi_requests {
 public:
  void post_in_pieces(const mpi_route& route, int peer, bool receives, std::span<const std::byte> memory) {
    while (!memory.empty()) {
      const std::size_t piece = std::min<std::size_t>(route.piece_bytes, memory.size());
      post(route, peer, receives, memory.first(piece));
      memory = memory.subspan(piece);
    }
  }

  void post(const mpi_route& route, int peer, bool receives, std::span<const std::byte> memory) {
    route.post(requests_.emplace_back(mpi_request{.peer = peer, .receives = receives, .memory = memory}));
  }

  /// Whether all have ended. Testing one request advances them all, and keeps a poll cheap however long the
  /// batch is.
  bool test() {
    for (; finished_ < requests_.size(); ++finished_) {
      if (!request_done(requests_[finished_])) return false;
    }
    clear();
    return true;
  }

  void waiting_for(std::vector<int>& peers) {
    // A peer's pieces finish in order, so its last one tells.
    for (std::size_t i = finished_; i < requests_.size(); ++i) {
      mpi_request& one = requests_[i];
      const bool last = i + 1 == requests_.size() || requests_[i + 1].peer != one.peer ||
                        requests_[i + 1].receives != one.receives;
      if (last && !request_done(one)) peers.push_back(one.peer);
    }
  }

  /// Moves the requests to `unfinished`.
  void give_up(std::vector<mpi_request>& unfinished) {
    unfinished.insert(unfinished.end(), requests_.begin(), requests_.end());
    clear();
  }

 private:
  void clear() {
    requests_.clear();
    finished_ = 0;
  }

  std::vector<mpi_request> requests_;
  std::size_t finished_ = 0;
};

}  // namespace hmoe::detail
