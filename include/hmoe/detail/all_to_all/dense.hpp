// Runs a schedule on equal blocks.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <utility>

#include <hmoe/detail/all_to_all/cost_model.hpp>
#include <hmoe/detail/all_to_all/follow_schedule.hpp>
#include <hmoe/detail/all_to_all/posted_blocks.hpp>
#include <hmoe/detail/comm/rank_context.hpp>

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

template <class Backend>
class dense_exchange {
 public:
  /// Collective. On one node, blocks of up to `least_posted_bytes` are sure to go through the windows.
  dense_exchange(rank_context<Backend>& ranks, const exchange_options& options,
                 std::int64_t least_posted_bytes)
      : context_(ranks),
        asked_(options.algorithm),
        costs_(options.costs == link_costs{} ? ranks.peers().features().costs : options.costs),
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

  /// `all_to_all` of whole words as a tuple of steps. Only for blocks that need no messages.
  auto posting_steps(const std::int32_t* send, std::int32_t* receive, std::int64_t words) {
    const std::int64_t bytes = words * std::int64_t{sizeof(std::int32_t)};
    posted_block block =
        posted(reinterpret_cast<const std::byte*>(send), bytes, reinterpret_cast<std::byte*>(receive), bytes);
    const auto post = few(context_.size() * words, posted_word{block, words});
    block.collecting = true;
    return std::tuple_cat(std::tuple(post), context_.barrier_steps(context_.extras(), 0),
                          std::tuple(few(post.size, posted_word{block, words})));
  }

 private:
  struct route {
    schedule steps;
    std::array<table<std::int32_t>, most_stages> orders;
    table<std::int32_t> final_order;
  };

  /// For `follow_schedule`. Relayed blocks alternate between two spare buffers.
  class equal_blocks {
   public:
    equal_blocks(rank_context<Backend>& ranks, Backend& on, const route& way, std::int64_t bytes,
                 std::int64_t send_stride, bool left_whole)
        : context_(ranks),
          on_(on),
          way_(way),
          bytes_(bytes),
          stride_(send_stride),
          left_whole_(left_whole),
          frame_(ranks.scratch()) {
      if (way.steps.stages.size() == 1) return;
      const std::int64_t most_blocks =
          std::ranges::max_element(way.steps.stages, {}, &stage::blocks_after)->blocks_after;
      spare_bytes_ = round_up(most_blocks * bytes, block_alignment);
      spares_ =
          frame_.take<std::byte>(2 * spare_bytes_, "relaying an all-to-all; the flat algorithm needs none")
              .data;
    }

    const std::byte* in_sending_order(std::size_t index, const std::byte* held) {
      const stage& step = way_.steps.stages[index];
      // With one stage, each message is one block, so a repeated block needs no copies.
      const bool repeats = way_.steps.stages.size() > 1 && std::exchange(stride_, bytes_) != bytes_;
      if (!repeats && step.order.empty()) return held;
      std::byte* const ordered = room_for_arrivals(index, held);
      copy_blocks(on_, step.blocks_before, bytes_,
                  reordered_block{repeats ? nullptr : way_.orders[index].data(), held, ordered, bytes_});
      return ordered;
    }

    std::byte* room_for_arrivals(std::size_t /*index*/, const std::byte* held) const {
      return held == spares_ ? spares_ + spare_bytes_ : spares_;
    }
    byte_range sent(const block_run& run) const { return {run.first * stride_, run.count * bytes_}; }
    byte_range arrived(const block_run& run) const { return {run.first * bytes_, run.count * bytes_}; }

    message_list& messages() {
      message_list& list = context_.messages();
      list.left_whole = left_whole_;
      return list;
    }
    void exchange() { context_.exchange(on_); }

    void in_source_order(const std::byte* held, std::byte* receive) {
      copy_blocks(on_, context_.size(), bytes_,
                  reordered_block{way_.final_order.data(), held, receive, bytes_});
    }

   private:
    rank_context<Backend>& context_;
    Backend& on_;
    const route& way_;
    std::int64_t bytes_;
    std::int64_t stride_;  // between the blocks that are held
    bool left_whole_;
    scratch_frame frame_;
    std::byte* spares_ = nullptr;
    std::int64_t spare_bytes_ = 0;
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
      const route& way = routes_[static_cast<int>(scheme_for(bytes))];
      equal_blocks blocks(context_, on, way, bytes, send_stride,
                          !cut_as_asked_ && better_left_whole(costs_, bytes));
      follow_schedule(way.steps, blocks, send, receive);
    }
  }

  posted_block posted(const std::byte* send, std::int64_t send_stride, std::byte* receive,
                      std::int64_t bytes) const {
    return {context_.extras(),
            context_.barriers_entered(),
            context_.io().halted(),
            posted_bytes_ * context_.size(),
            bytes,
            context_.local_index(),
            send,
            send_stride,
            receive,
            false};
  }

  void post_and_collect(Backend& on, const std::byte* send, std::int64_t send_stride, std::byte* receive,
                        std::int64_t bytes) {
    posted_block block = posted(send, send_stride, receive, bytes);
    copy_blocks(on, context_.size(), bytes, block);
    context_.barrier(on, context_.extras(), 0);
    block.collecting = true;
    copy_blocks(on, context_.size(), bytes, block);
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
