// Sends and receives in the caller's own views, on a transport that cannot call a message back.
//
// A rank that has given up returns to its caller, who may free or change the views, while a late peer can
// still read them. So no rank hands its views to the transport before all have come, and no rank returns
// before all have finished their messages.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/comm/checked_transport.hpp>

namespace hmoe::detail {

/// A barrier of messages in host memory, which allocates nothing after its first use.
class message_barrier {
 public:
  explicit message_barrier(checked_transport& peers) : peers_(peers), bytes_(peers.heap(), 2, "a barrier") {
    bytes_.data()[0] = {};
  }

  int rounds() const { return static_cast<int>(std::bit_width(static_cast<unsigned>(peers_.size() - 1))); }

  /// Part of a collective call. Its peers are those of `gather_bytes`, so that it opens no more connections.
  void pass() {
    const int size = peers_.size();
    for (int distance = 1; distance < size; distance *= 2) {
      messages_.clear();
      messages_.send((peers_.rank() + size - distance) % size, bytes_.data(), 1);
      messages_.receive((peers_.rank() + distance) % size, bytes_.data() + 1, 1);
      peers_.exchange(messages_);
    }
  }

 private:
  checked_transport& peers_;
  memory_block bytes_;
  message_list messages_;
};

class callers_memory {
 public:
  /// `on_host` says where the executor's memory is.
  callers_memory(checked_transport& peers, bool on_host)
      : peers_(peers), barrier_(peers), exposed_(peers.may_touch_after_failure(on_host)) {}

  bool exposed() const { return exposed_; }

  /// Whether copying this much to memory of ours costs less than `between_agreements`.
  bool cheaper_to_copy(std::int64_t bytes) const {
    return bytes <= 2 * barrier_.rounds() *
                        (peers_.nodes().nodes() > 1 ? bytes_per_network_round : bytes_per_local_round);
  }

  /// Part of a collective call. `exchange()` may put the caller's views in messages.
  template <class Exchange>
  void between_agreements(const Exchange& exchange) {
    if (!exposed_) return exchange();
    barrier_.pass();
    peers_.set_in_callers_memory(true);
    exchange();
    peers_.set_in_callers_memory(false);
    barrier_.pass();
  }

 private:
  /// What a core copies in about the time of a round of the barrier.
  static constexpr std::int64_t bytes_per_network_round = std::int64_t{64} << 10;
  static constexpr std::int64_t bytes_per_local_round = std::int64_t{16} << 10;

  checked_transport& peers_;
  message_barrier barrier_;
  bool exposed_;
};

}  // namespace hmoe::detail
