// Lays a batch's messages end to end in one block, for memory that a transport cannot use where it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <hmoe/core/transport.hpp>

namespace hmoe::detail {

/// The size of the block that `stage_batch` fills.
inline std::int64_t total_bytes(const batch& messages) {
  std::int64_t total = 0;
  for (const outgoing_message& message : messages.sends) total += message.bytes;
  for (const incoming_message& message : messages.receives) total += message.bytes;
  return total;
}

/// Rewrites `sends` and `receives`, which keep their capacity, as the same messages inside `block`: first the
/// sends, then the receives. `fill(offset, message)` is called for each original send, to copy its bytes.
/// Returns the offset of the receives.
template <class Fill>
std::int64_t stage_batch(const batch& messages, std::byte* block, std::vector<outgoing_message>& sends,
                         std::vector<incoming_message>& receives, const Fill& fill) {
  sends.clear();
  receives.clear();
  std::int64_t offset = 0;
  for (const outgoing_message& message : messages.sends) {
    fill(offset, message);
    sends.push_back({message.peer, block + std::exchange(offset, offset + message.bytes), message.bytes});
  }
  const std::int64_t sent_bytes = offset;
  for (const incoming_message& message : messages.receives)
    receives.push_back({message.peer, block + std::exchange(offset, offset + message.bytes), message.bytes});
  return sent_bytes;
}

}  // namespace hmoe::detail
