// MPI receives of messages whose length only the sender knows.
//
// A message comes as whole pieces, and then one that is shorter, perhaps empty. The sender posts them all at
// once. The receiver posts each when it has seen that the previous one was whole, so none is left over.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/transport/mpi_calls.hpp>

namespace hmoe::detail {

/// The caller holds the MPI lock.
class mpi_open_receives {
 public:
  bool empty() const { return unfinished_.empty(); }

  void start(std::span<const incoming_message> messages, std::int64_t piece_bytes, int tag, MPI_Comm comm) {
    piece_bytes_ = piece_bytes;
    tag_ = tag;
    comm_ = comm;
    for (const incoming_message& message : messages) {
      const bool is_first = next_from(message.peer) == unfinished_.end();
      unfinished_.push_back({message});
      if (is_first) post(unfinished_.back());
    }
  }

  /// Whether all have arrived.
  bool test() {
    for (std::size_t i = 0; i < unfinished_.size();) {
      if (!advance(unfinished_[i])) {
        ++i;
        continue;
      }
      const int peer = unfinished_[i].room.peer;
      unfinished_.erase(unfinished_.begin() + static_cast<std::ptrdiff_t>(i));
      if (const auto next = next_from(peer); next != unfinished_.end()) post(*next);
    }
    return empty();
  }

  void waiting_for(std::vector<int>& peers) const {
    for (const receive& one : unfinished_) peers.push_back(one.room.peer);
  }

  void abandon() {
    for (receive& one : unfinished_) {
      if (one.request == MPI_REQUEST_NULL || !mpi_running()) continue;
      MPI_Cancel(&one.request);
      MPI_Request_free(&one.request);
    }
    unfinished_.clear();
  }

 private:
  struct receive {
    incoming_message room;                   // what is left of it
    MPI_Request request = MPI_REQUEST_NULL;  // null until the peer's earlier messages have arrived
  };

  std::vector<receive>::iterator next_from(int peer) {
    return std::ranges::find_if(unfinished_, [&](const receive& one) { return one.room.peer == peer; });
  }

  void post(receive& one) const {
    check_mpi(MPI_Irecv(one.room.data, static_cast<int>(std::min(piece_bytes_, one.room.bytes)), MPI_BYTE,
                        one.room.peer, tag_, comm_, &one.request),
              "MPI_Irecv", one.room.peer);
  }

  /// Gives whether the whole message has arrived.
  bool advance(receive& one) const {
    while (one.request != MPI_REQUEST_NULL) {
      int done = 0;
      MPI_Status status;
      check_mpi(MPI_Test(&one.request, &done, &status), "a message", one.room.peer);
      if (done == 0) return false;
      int bytes = 0;
      MPI_Get_count(&status, MPI_BYTE, &bytes);
      if (bytes < piece_bytes_) return true;
      one.room.data = static_cast<char*>(one.room.data) + bytes;
      one.room.bytes -= bytes;
      post(one);
    }
    return false;
  }

  std::vector<receive> unfinished_;
  std::int64_t piece_bytes_ = 0;
  int tag_ = 0;
  MPI_Comm comm_ = MPI_COMM_NULL;
};

}  // namespace hmoe::detail
