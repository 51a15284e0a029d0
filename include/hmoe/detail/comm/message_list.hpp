// The messages of one exchange.
#pragma once

#include <cstdint>
#include <vector>

#include <hmoe/core/transport.hpp>

namespace hmoe::detail {

/// A batch being put together. It keeps its capacity, so a steady loop allocates nothing.
struct message_list {
  std::vector<outgoing_message> sends;
  std::vector<incoming_message> receives;
  bool left_whole = false;  // rather than cut for the network

  void clear() {
    left_whole = false;
    sends.clear();
    receives.clear();
  }
  bool empty() const { return sends.empty() && receives.empty(); }
  void send(int peer, const void* data, std::int64_t bytes) {
    if (bytes > 0) sends.push_back({peer, data, bytes});
  }
  void receive(int peer, void* data, std::int64_t bytes) {
    if (bytes > 0) receives.push_back({peer, data, bytes});
  }

  /// Takes out the messages that a rank sends to itself, and calls `copy(to, from, bytes)` for each.
  template <class Copy>
  void copy_own(int rank, const Copy& copy) {
    auto arrival = receives.begin();
    for (const outgoing_message& message : sends) {
      if (message.peer != rank) continue;
      while (arrival->peer != rank) ++arrival;
      copy((arrival++)->data, message.data, message.bytes);
    }
    std::erase_if(sends, [&](const outgoing_message& message) { return message.peer == rank; });
    std::erase_if(receives, [&](const incoming_message& message) { return message.peer == rank; });
  }
};

}  // namespace hmoe::detail
