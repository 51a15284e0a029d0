// MPI messages whose length only the sender knows.
//
// A message that is shorter than a piece travels alone. Any other is a whole piece, then its length, and then
// the other pieces, whose receives can thus all be posted at once.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/transport/mpi_requests.hpp>
#include <hmoe/detail/transport/peer_queues.hpp>

namespace hmoe::detail {

/// The caller holds the MPI lock. What has a known size goes to its `mpi_requests`.
class mpi_open_sizes {
 public:
  explicit mpi_open_sizes(int ranks) : rooms_(ranks) {}

  void start(const batch& messages, const mpi_route& route, mpi_requests& sized) {
    route_ = route;
    rooms_.assign(messages.receives);
    lengths_->resize(rooms_.peers().size() + messages.sends.size());
    std::int64_t* length = lengths_->data();
    for (const int peer : rooms_.peers())
      post_first_piece(
          heads_.emplace_back(head{.request = {.peer = peer, .receives = true}, .length = length++}));
    for (const auto& [peer, data, bytes] : messages.sends) {
      const std::span<const std::byte> whole = memory_at(data, bytes);
      sized.post(route, peer, false, whole.first(std::min(bytes, route.piece_bytes)));
      if (bytes < route.piece_bytes) continue;
      *length = bytes;
      sized.post(route, peer, false, memory_at(length++, sizeof bytes));
      sized.post_in_pieces(route, peer, false, whole.subspan(route.piece_bytes));
    }
  }

  /// Whether every receive has arrived, or has been posted with its size.
  bool test(mpi_requests& sized) {
    for (std::size_t i = 0; i < heads_.size();) {
      if (advance(heads_[i], sized)) {
        heads_[i] = heads_.back();
        heads_.pop_back();
      } else {
        ++i;
      }
    }
    return heads_.empty();
  }

  void waiting_for(std::vector<int>& peers) const {
    for (const head& one : heads_) peers.push_back(one.request.peer);
  }

  /// Moves the requests to `unfinished`, and gives the memory of ours that they and the sends may touch.
  std::shared_ptr<const void> give_up(std::vector<mpi_request>& unfinished) {
    for (const head& one : heads_) unfinished.push_back(one.request);
    heads_.clear();
    return lengths_;
  }

 private:
  /// The start of one peer's next message.
  struct head {
    mpi_request request;
    std::int64_t* length;
    bool awaits_length = false;
  };

  void post_first_piece(head& one) {
    const incoming_message& room = *rooms_.front(one.request.peer);
    one.awaits_length = false;
    one.request.memory = memory_at(room.data, std::min(room.bytes, route_.piece_bytes));
    route_.post(one.request);
  }

  /// Gives whether the sizes of all the peer's messages are known.
  bool advance(head& one, mpi_requests& sized) {
    const int peer = one.request.peer;
    while (true) {
      int done = 0;
      MPI_Status status;
      check_mpi(MPI_Test(&one.request.handle, &done, &status), "a message", peer);
      if (done == 0) return false;
      int bytes = 0;
      MPI_Get_count(&status, MPI_BYTE, &bytes);
      if (one.awaits_length) {
        const incoming_message& room = *rooms_.front(peer);
        if (*one.length < route_.piece_bytes || *one.length > room.bytes)
          fail(errc::out_of_order, "rank ", peer, " sent a message of another call.");
        sized.post_in_pieces(route_, peer, true,
                             memory_at(room.data, *one.length).subspan(route_.piece_bytes));
      } else if (bytes == route_.piece_bytes) {
        one.awaits_length = true;
        one.request.memory = memory_at(one.length, sizeof *one.length);
        route_.post(one.request);
        continue;
      }
      rooms_.pop(peer);
      if (rooms_.front(peer) == nullptr) return true;
      post_first_piece(one);
    }
  }

  mpi_route route_;
  peer_queues<incoming_message> rooms_;
  std::vector<head> heads_;
  std::shared_ptr<std::vector<std::int64_t>> lengths_ = std::make_shared<std::vector<std::int64_t>>();
};

}  // namespace hmoe::detail
