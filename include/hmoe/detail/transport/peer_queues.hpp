// A batch's messages as a queue for each peer, so that matching costs the same however long the batch is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace hmoe::detail {

/// Different peers' queues may be read and popped from different threads.
template <class Message>
class peer_queues {
 public:
  explicit peer_queues(int ranks) : first_(ranks, none) {}

  void assign(std::span<const Message> messages) {
    for (const Message& old : messages_) first_[old.peer] = none;
    messages_.clear();
    peers_.clear();
    for (const Message& message : messages) first_.at(message.peer) = none;  // throws for a bad peer
    messages_.assign(messages.begin(), messages.end());
    next_.resize(messages.size());
    for (std::size_t i = messages.size(); i-- > 0;) next_[i] = std::exchange(first_[messages[i].peer], i);
    for (std::size_t i = 0; i < messages.size(); ++i) {
      if (first_[messages[i].peer] == i) peers_.push_back(messages[i].peer);
    }
  }

  /// Null if the peer's queue is empty.
  const Message* front(int peer) const { return first_[peer] == none ? nullptr : &messages_[first_[peer]]; }
  void pop(int peer) { first_[peer] = next_[first_[peer]]; }

  /// The peers that had messages. The caller may remove those that it has finished with.
  std::vector<int>& peers() { return peers_; }

 private:
  static constexpr std::size_t none = SIZE_MAX;

  std::vector<Message> messages_;
  std::vector<std::size_t> next_;   // by message: the same peer's next
  std::vector<std::size_t> first_;  // by peer
  std::vector<int> peers_;
};

}  // namespace hmoe::detail
