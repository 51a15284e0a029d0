// A quantised combine: the sums in messages between nodes are coded on their way, and decoded where they
// arrive.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/core/rows.hpp>

namespace hmoe::detail {

/// What a hop's messages hold: a header, and then rows with no gaps.
struct message_rows {
  std::int64_t width = 0;
  element_type type = element_type::f32;
  row_format between_nodes = row_format::none;
  std::int64_t header_bytes = 0;

  std::int64_t row_bytes() const { return width * size_of(type); }
};

template <class Backend>
class coded_messages {
 public:
  coded_messages(rank_context<Backend>& ranks, Backend& on, const message_rows& form)
      : context_(ranks),
        on_(on),
        form_(form),
        layout_(coded_layout::of(form.between_nodes, form.width)),
        frame_(ranks.scratch()) {}

  /// `rank_context::exchange`, of the list that has been filled.
  void exchange(message_list& messages) {
    std::int64_t bytes = 0;
    for (const outgoing_message& message : messages.sends) bytes += room_for(message);
    for (const incoming_message& message : messages.receives) bytes += room_for(message);
    std::byte* next = take(bytes);
    for (outgoing_message& message : messages.sends) {
      if (!crosses(message.peer)) continue;
      const std::int64_t room = room_for(message);
      encode(static_cast<const std::byte*>(message.data), message.bytes, next);
      message = {message.peer, std::exchange(next, next + room), coded_bytes(message.bytes)};
    }
    std::byte* const arrived = next;
    messages.decoded.assign(messages.receives.begin(), messages.receives.end());
    for (incoming_message& message : messages.receives) {
      if (crosses(message.peer))
        message = {message.peer, std::exchange(next, next + room_for(message)), coded_bytes(message.bytes)};
    }
    context_.exchange(on_);
    next = arrived;
    for (const incoming_message& message : messages.decoded) {
      if (crosses(message.peer))
        decode(std::exchange(next, next + room_for(message)), static_cast<std::byte*>(message.data),
               message.bytes);
    }
  }

  /// Makes a message what its receivers in other nodes take it to be.
  void round_in_place(std::byte* message, std::int64_t bytes) {
    std::byte* const coded = take(coded_bytes(bytes));
    encode(message, bytes, coded);
    decode(coded, message, bytes);
  }

 private:
  bool crosses(int peer) const {
    return context_.nodes().node_of(peer) != context_.nodes().node_of(context_.rank());
  }
  std::int64_t rows_in(std::int64_t bytes) const { return (bytes - form_.header_bytes) / form_.row_bytes(); }
  std::int64_t coded_bytes(std::int64_t bytes) const {
    return form_.header_bytes + rows_in(bytes) * layout_.bytes();
  }
  template <class Message>
  std::int64_t room_for(const Message& message) const {
    return crosses(message.peer) ? coded_bytes(message.bytes) : 0;
  }

  /// Whole powers of two, so that the chance differences between steps do not make the scratch space grow.
  std::byte* take(std::int64_t bytes) {
    const auto room = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
    return frame_.template take<std::byte>(room, "the messages of a quantised combine").data;
  }

  any_rows rows_of_message(const std::byte* message, std::int64_t bytes) const {
    return {const_cast<std::byte*>(message) + form_.header_bytes, rows_in(bytes), form_.width,
            form_.row_bytes(), form_.type};
  }

  void encode(const std::byte* message, std::int64_t bytes, std::byte* coded) {
    on_.copy(coded, message, form_.header_bytes);
    scatter_rows(on_, quantize_job{.where = {nullptr, rows_in(bytes), 1},
                                   .places = {.staging = coded + form_.header_bytes,
                                              .staging_stride = layout_.bytes()},
                                   .source = rows_of_message(message, bytes),
                                   .format = form_.between_nodes});
  }

  void decode(const std::byte* coded, std::byte* message, std::int64_t bytes) {
    on_.copy(message, coded, form_.header_bytes);
    decode_rows(on_,
                decode_job{parts_of(coded + form_.header_bytes, rows_in(bytes), layout_, form_.between_nodes),
                           rows_of_message(message, bytes)});
  }

  rank_context<Backend>& context_;
  Backend& on_;
  message_rows form_;
  coded_layout layout_;
  scratch_frame frame_;
};

/// Moves the list that has been filled.
template <class Backend>
void exchange_results(rank_context<Backend>& ranks, Backend& on, message_list& messages,
                      const message_rows& form) {
  if (form.between_nodes == row_format::none)
    ranks.exchange(on);
  else
    coded_messages(ranks, on, form).exchange(messages);
}

}  // namespace hmoe::detail
