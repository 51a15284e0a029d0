// The messages of one exchange.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <hmoe/core/config.hpp>
#include <hmoe/core/transport.hpp>

namespace hmoe::detail {

/// How a message starts if its list has `open_sizes` or `tags_in_headers`.
struct message_header {
  std::uint64_t tag;
  std::int64_t bytes;  // of the whole message; only with `open_sizes`
};

/// Equally spaced messages in the executor's memory.
struct header_list {
  std::byte* first = nullptr;
  std::int64_t gap = 0;
  std::int32_t count = 0;
  std::int32_t own = -1;  // one that does not travel

  HMOE_HOST_DEVICE message_header& operator[](std::int64_t i) const {
    return *reinterpret_cast<message_header*>(first + i * gap);
  }
};

/// A batch being put together. It keeps its capacity, so a steady loop allocates nothing.
struct message_list {
  std::vector<outgoing_message> sends;
  std::vector<incoming_message> receives;
  std::vector<incoming_message> decoded;  // for a caller that recodes messages: where the receives end up
  bool left_whole = false;                // rather than cut for the network
  bool open_sizes = false;                // see `batch::open_sizes`
  bool tags_in_headers = false;           // the caller runs `open_batch` and `close_batch` around it

  void clear() {
    left_whole = open_sizes = tags_in_headers = false;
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
