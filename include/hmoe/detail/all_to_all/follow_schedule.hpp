// The one walk through a schedule, for equal blocks, for unequal ones, and for the sizes of those.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/all_to_all/schedule.hpp>
#include <hmoe/detail/comm/message_list.hpp>

namespace hmoe::detail {

/// Where a run of blocks lies in its buffer, in bytes.
struct byte_range {
  std::int64_t start;
  std::int64_t size;
};

/// Moves this rank's blocks from `send`, through every stage, to `receive`. `blocks` knows their sizes and
/// their memory:
///
///     in_sending_order(stage, held)    gives the blocks in the stage's order, moving them if it must
///     room_for_arrivals(stage, held)   a buffer other than `held`
///     sent(run), arrived(run)          the `byte_range` of a run in that stage
///     messages(), exchange()           a cleared list, and the call that moves it
///     in_source_order(held, receive)   applies the schedule's final order
template <class Blocks>
void follow_schedule(const schedule& way, Blocks& blocks, const std::byte* send, std::byte* receive) {
  const std::byte* held = send;
  for (std::size_t i = 0; i < way.stages.size(); ++i) {
    held = blocks.in_sending_order(i, held);
    const bool arrives_in_place = i + 1 == way.stages.size() && way.final_order.empty();
    std::byte* const arrivals = arrives_in_place ? receive : blocks.room_for_arrivals(i, held);
    message_list& messages = blocks.messages();
    for (const block_run& run : way.stages[i].sends) {
      const byte_range range = blocks.sent(run);
      messages.send(run.peer, held + range.start, range.size);
    }
    for (const block_run& run : way.stages[i].receives) {
      const byte_range range = blocks.arrived(run);
      messages.receive(run.peer, arrivals + range.start, range.size);
    }
    blocks.exchange();
    held = arrivals;
  }
  if (!way.final_order.empty()) blocks.in_source_order(held, receive);
}

}  // namespace hmoe::detail
