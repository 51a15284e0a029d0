// Messages whose contents the conformance suite can check.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/values/integer_math.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// A batch whose every byte says which message it belongs to, with a guard byte on both sides of each
/// message.
class marked_batch {
 public:
  /// Both sides list the same `label` and `bytes` for a message.
  struct item {
    int peer;
    std::int64_t bytes;
    std::uint64_t label = 0;
  };

  marked_batch(std::pmr::memory_resource* memory, int rank, const std::vector<item>& sends,
               const std::vector<item>& receives)
      : rank_(rank), expected_(receives) {
    std::int64_t total = 1;
    for (const item& message : sends) total += message.bytes + 1;
    for (const item& message : receives) total += message.bytes + 1;
    block_ = memory_block(memory, total, "the conformance suite; lower large_message_bytes");
    std::fill_n(block_.data(), total, guard);
    std::byte* next = block_.data() + 1;
    for (const item& message : sends) {
      for (std::int64_t i = 0; i < message.bytes; ++i) next[i] = mark(rank, message.peer, message.label, i);
      sends_.push_back({message.peer, std::exchange(next, next + message.bytes + 1), message.bytes});
    }
    sent_bytes_ = next - block_.data();
    for (const item& message : receives)
      receives_.push_back({message.peer, std::exchange(next, next + message.bytes + 1), message.bytes});
  }

  batch tagged(std::uint64_t tag) const { return {sends_, receives_, tag}; }
  /// As above, with receives that are longer than their messages. Only the guard after each may be used.
  batch with_open_sizes(std::uint64_t tag, std::int64_t piece_bytes) {
    for (incoming_message& message : receives_) ++message.bytes;
    return {sends_, receives_, tag, true, piece_bytes};
  }
  std::vector<std::byte> snapshot() const { return {block_.data(), block_.data() + block_.bytes()}; }

  /// Once the batch is done. Reuses the sent memory, and says what is wrong with the rest, if anything.
  std::string inspect() const {
    std::fill_n(block_.data(), sent_bytes_, guard);
    for (std::size_t index = 0; index < expected_.size(); ++index) {
      const auto [peer, bytes, label] = expected_[index];
      const auto* const data = static_cast<const std::byte*>(receives_[index].data);
      for (std::int64_t i = 0; i < bytes; ++i) {
        if (data[i] != mark(peer, rank_, label, i))
          return text("byte ", i, " of a ", bytes, "-byte message from rank ", peer, " is wrong.");
      }
      if (data[-1] != guard || data[bytes] != guard)
        return text("a byte beside a ", bytes, "-byte message from rank ", peer, " was overwritten.");
    }
    return "";
  }

 private:
  /// No mark has the top bit.
  static constexpr std::byte guard{0xEE};
  static constexpr std::uint64_t mark_bits = 0x7F;

  static std::byte mark(int from, int to, std::uint64_t label, std::int64_t index) {
    return static_cast<std::byte>(mix(mix(mix(from, to), label), index) & mark_bits);
  }

  int rank_;
  std::vector<item> expected_;
  memory_block block_;
  std::int64_t sent_bytes_ = 0;
  std::vector<outgoing_message> sends_;
  std::vector<incoming_message> receives_;
};

}  // namespace hmoe::detail
