// The messages of one hop.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include <hmoe/detail/dispatch/coded_messages.hpp>

namespace hmoe::detail {

/// Both buffers hold each peer's rows in rank order. Peers are visited in a rotating order, sending to the
/// next ranks and receiving from the previous ones, so that the ranks do not all start on one link.
template <class Backend>
void exchange_rows(rank_context<Backend>& ranks, Backend& on, const std::byte* send,
                   std::span<const std::int32_t> rows_sent, std::byte* receive,
                   std::span<const std::int32_t> rows_received, std::int64_t row_bytes,
                   const message_rows& form = {}) {
  message_list& messages = ranks.messages();
  for (int peer = 0; peer < ranks.size(); ++peer) {
    messages.send(peer, send, rows_sent[peer] * row_bytes);
    messages.receive(peer, receive, rows_received[peer] * row_bytes);
    send += rows_sent[peer] * row_bytes;
    receive += rows_received[peer] * row_bytes;
  }
  std::ranges::rotate(messages.sends,
                      std::ranges::upper_bound(messages.sends, ranks.rank(), {}, &outgoing_message::peer));
  std::ranges::rotate(messages.receives,
                      std::ranges::lower_bound(messages.receives, ranks.rank(), {}, &incoming_message::peer));
  std::ranges::reverse(messages.receives);
  exchange_results(ranks, on, messages, form);
}

}  // namespace hmoe::detail
