// Runs a schedule on equal blocks.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <hmoe/detail/all_to_all/schedule.hpp>
#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/exchange/cost_model.hpp>

namespace hmoe::detail {

struct reordered_block {
  const std::int32_t* order;  // null repeats the first block
  const std::byte* from;
  std::byte* to;
  std::int64_t bytes;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t i) const {
    return {to + i * bytes, order == nullptr ? from : from + order[i] * bytes, bytes};
  }
};

/// On one node, small blocks skip the transport: each rank posts them into its neighbours' windows, meets,
/// and collects its own. The two halves of the space alternate, so one barrier is enough.
struct posted_block {
  std::byte* const* peer_buffers;
  const std::uint64_t* barriers_entered;
  const std::int32_t* halted;
  std::int64_t half_bytes;
  std::int64_t bytes;
  int self;
  const std::byte* send;
  std::int64_t send_stride;
  std::byte* receive;
  bool collecting;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t peer) const {
    if (halted != nullptr && *halted != 0) return {};
    const std::uint64_t number = *barriers_entered + (collecting ? 0 : 1);
    const std::int64_t half = static_cast<std::int64_t>(number % 2) * half_bytes;
    // Slots of whole cache lines keep writers apart.
    const std::int64_t slot = round_up(bytes, cache_line_bytes);
    if (collecting)
      return {receive + peer * bytes,
              peer == self ? send + peer * send_stride : peer_buffers[self] + half + peer * slot, bytes};
    return peer == self
               ? block_copy{}
               : block_copy{peer_buffers[peer] + half + self * slot, send + peer * send_stride, bytes};
  }
};

/// The largest block that is posted, if there are windows; 0 for none.
inline std::int64_t posted_block_bytes(const topology& nodes, std::int64_t at_least) {
  // Above this, the second copy costs more than the handshake of MPI's single copy.
  constexpr std::int64_t worthwhile = std::int64_t{32} << 10;
  return nodes.nodes() == 1 ? round_up(std::max(at_least, worthwhile), cache_line_bytes) : 0;
}

template <class Backend>
class dense_exchange {
 public:
  /// Collective. On one node, blocks of up to `least_posted_bytes` are sure to go through the windows.
  dense_exchange(rank_context<Backend>& ranks, const exchange_options& options,
                 std::int64_t least_posted_bytes)
      : context_(ranks),
        asked_(options.algorithm),
        costs_(options.costs),
        cut_as_asked_(options.network_message_bytes != 0),
        shape_(ranks.nodes()),
        posted_bytes_(posted_block_bytes(ranks.nodes(), least_posted_bytes)) {
    ranks.open_barriers(2 * posted_bytes_ * ranks.size());
    if (!ranks.has_barriers()) posted_bytes_ = 0;
    succeed_together(ranks.peers(), [&] {
      for (const algorithm scheme : schemes) {
        if (scheme == asked_ || scheme == algorithm::flat ||
            (asked_ == algorithm::automatic && shape_.has_hierarchy())) {
          prepare(scheme);
        }
      }
      ranks.wait_for_stream(ranks.backend());
    });
  }

  const link_costs& costs() const { return costs_; }
  void set_costs(const link_costs& costs) { costs_ = costs; }
  const schedule& schedule_of(algorithm scheme) const { return routes_[static_cast<int>(scheme)].steps; }

  algorithm scheme_for(std::int64_t block_bytes) const {
    return all_to_all_scheme(asked_, shape_, costs_, block_bytes);
  }

  bool sends_messages(std::int64_t block_bytes) const {
    return context_.size() > 1 && (posted_bytes_ == 0 || block_bytes > posted_bytes_);
  }

  /// Part of a collective call. Both buffers hold a block per rank.
  void all_to_all(Backend& on, const std::byte* send, std::byte* receive, std::int64_t block_bytes) {
    exchange(on, send, block_bytes, receive, block_bytes);
  }

  /// As above, but every rank gets the one block in `mine`.
  void all_gather(Backend& on, const std::byte* mine, std::byte* receive, std::int64_t block_bytes) {
    exchange(on, mine, 0, receive, block_bytes);
  }

 private:
  struct route {
    schedule steps;
    std::array<table<std::int32_t>, most_stages> orders;
    table<std::int32_t> final_order;
  };

  void prepare(algorithm scheme) {
    route& made = routes_[static_cast<int>(scheme)];
    made.steps = make_schedule(context_.nodes(), scheme, context_.rank());
    for (std::size_t i = 0; i < made.steps.stages.size(); ++i)
      made.orders[i] = {context_, made.steps.stages[i].order};
    made.final_order = {context_, made.steps.final_order};
  }

  /// `send_stride` is the block's size, or 0 to send one block to all.
  void exchange(Backend& on, const std::byte* send, std::int64_t send_stride, std::byte* receive,
                std::int64_t bytes) {
    if (context_.size() == 1) {
      on.copy(receive, send, bytes);
    } else if (!sends_messages(bytes)) {
      post_and_collect(on, send, send_stride, receive, bytes);
    } else {
      follow(on, routes_[static_cast<int>(scheme_for(bytes))], send, send_stride, receive, bytes);
    }
  }

  void post_and_collect(Backend& on, const std::byte* send, std::int64_t send_stride, std::byte* receive,
                        std::int64_t bytes) {
    posted_block block{context_.extras(),
                       context_.barriers_entered(),
                       context_.io().halted(),
                       posted_bytes_ * context_.size(),
                       bytes,
                       context_.local_index(),
                       send,
                       send_stride,
                       receive,
                       false};
    copy_blocks(on, context_.size(), bytes, block);
    context_.barrier(on, context_.extras(), 0);
    block.collecting = true;
    copy_blocks(on, context_.size(), bytes, block);
  }

  void follow(Backend& on, const route& way, const std::byte* send, std::int64_t send_stride,
              std::byte* receive, std::int64_t bytes) {
    const std::vector<stage>& stages = way.steps.stages;
    std::int64_t most_blocks = 0;
    for (const stage& step : stages) most_blocks = std::max<std::int64_t>(most_blocks, step.blocks_after);
    scratch_frame frame(context_.scratch());
    const std::int64_t spare_bytes = round_up(most_blocks * bytes, block_alignment);
    std::byte* const spares =
        stages.size() == 1
            ? nullptr
            : frame.take<std::byte>(2 * spare_bytes, "relaying an all-to-all; the flat algorithm needs none")
                  .data;
    const std::byte* held = send;
    const auto spare = [&] { return held == spares ? spares + spare_bytes : spares; };

    for (std::size_t i = 0; i < stages.size(); ++i) {
      const stage& step = stages[i];
      // With one stage, each message is one block, so a repeated block needs no copies.
      const std::int64_t stride = stages.size() == 1 ? send_stride : bytes;
      const bool repeat = i == 0 && stride != send_stride;
      if (repeat || !step.order.empty()) {
        copy_blocks(on, step.blocks_before, bytes,
                    reordered_block{repeat ? nullptr : way.orders[i].data(), held, spare(), bytes});
        held = spare();
      }
      std::byte* const arrivals = i + 1 == stages.size() && way.steps.final_order.empty() ? receive : spare();
      message_list& messages = context_.messages();
      messages.left_whole = !cut_as_asked_ && better_left_whole(costs_, bytes);
      for (const block_run& run : step.sends)
        messages.send(run.peer, held + run.first * stride, run.count * bytes);
      for (const block_run& run : step.receives)
        messages.receive(run.peer, arrivals + run.first * bytes, run.count * bytes);
      context_.exchange(on);
      held = arrivals;
    }
    if (!way.steps.final_order.empty()) {
      copy_blocks(on, context_.size(), bytes, reordered_block{way.final_order.data(), held, receive, bytes});
    }
  }

  rank_context<Backend>& context_;
  algorithm asked_;
  link_costs costs_;
  bool cut_as_asked_;
  cluster_shape shape_;
  std::int64_t posted_bytes_;
  std::array<route, schemes.size() + 1> routes_;  // by algorithm
};

}  // namespace hmoe::detail
