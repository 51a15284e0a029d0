// Runs a schedule on blocks of different sizes.
//
// The sizes travel first, along the same schedule, so every relay learns the size of each block it will hold.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/all_to_all/dense.hpp>

namespace hmoe::detail {

struct listed_block {
  const block_copy* list;
  HMOE_HOST_DEVICE block_copy operator()(std::int64_t i) const { return list[i]; }
};

template <class Backend>
class ragged_exchange {
 public:
  struct block_size {
    std::int64_t bytes;
    std::int64_t source_total;  // negative if the source's arguments were refused
  };

  ragged_exchange(rank_context<Backend>& ranks, dense_exchange<Backend>& dense)
      : context_(ranks), dense_(dense), lists_(ranks.host_memory()) {
    for (int i = 0; i < 2 * most_stages + 2; ++i) sizes_.emplace_back(ranks.peers().heap());
  }

  /// To be filled before `exchange_sizes`: a size per destination.
  std::span<block_size> outgoing() {
    sizes_.front().resize(context_.size());
    return sizes_.front();
  }

  /// Gives a size per source.
  std::span<const block_size> exchange_sizes() {
    scheme_ = dense_.scheme_for(sizeof(block_size));
    relay_sizes();
    std::int64_t largest = 0;
    for (const block_size& size : sizes_.back()) largest = std::max(largest, size.source_total);
    const algorithm for_payload = dense_.scheme_for(largest / context_.size());
    if (for_payload != std::exchange(scheme_, for_payload) && for_payload != algorithm::flat) relay_sizes();
    if (scheme_ == algorithm::flat) {
      sending(0) = sizes_.front();
      arrived(0) = sizes_.back();
    }
    return sizes_.back();
  }

  void exchange_payload(Backend& on, const std::byte* send, std::byte* receive) {
    const schedule& way = dense_.schedule_of(scheme_);
    // The previous call's kernels may still be reading its lists.
    if (scheme_ != algorithm::flat) context_.wait_for_stream(on);
    scratch_frame frame(context_.scratch());
    scratch_frame list_frame(lists_);
    const auto take = [&](const size_list& sizes) {
      return frame.take<std::byte>(starts_of(sizes).back(), "relaying an all-to-all").data;
    };
    const std::byte* held = send;
    const size_list* held_sizes = &sizes_.front();
    for (std::size_t i = 0; i < way.stages.size(); ++i) {
      const stage& step = way.stages[i];
      if (!step.order.empty())
        held = reorder(on, list_frame, step.order, *held_sizes, held, take(*held_sizes));
      std::byte* const arrivals =
          i + 1 == way.stages.size() && way.final_order.empty() ? receive : take(arrived(i));
      message_list& messages = context_.messages();
      starts_of(sending(i));
      for (const block_run& run : step.sends)
        messages.send(run.peer, held + starts_[run.first], bytes_of(run));
      starts_of(arrived(i));
      for (const block_run& run : step.receives)
        messages.receive(run.peer, arrivals + starts_[run.first], bytes_of(run));
      context_.exchange(on);
      held = arrivals;
      held_sizes = &arrived(i);
    }
    if (!way.final_order.empty()) reorder(on, list_frame, way.final_order, *held_sizes, held, receive);
  }

 private:
  using size_list = std::pmr::vector<block_size>;

  size_list& sending(std::size_t stage) { return sizes_[2 * stage + 1]; }
  size_list& arrived(std::size_t stage) { return sizes_[2 * stage + 2]; }

  static void permute(const std::vector<std::int32_t>& order, const size_list& from, size_list& to) {
    to.resize(from.size());
    for (std::size_t i = 0; i < from.size(); ++i) to[i] = from[order.empty() ? i : order[i]];
  }

  void relay_sizes() {
    constexpr std::int64_t bytes = sizeof(block_size);
    const schedule& way = dense_.schedule_of(scheme_);
    const size_list* held = &sizes_.front();
    for (std::size_t i = 0; i < way.stages.size(); ++i) {
      const stage& step = way.stages[i];
      permute(step.order, *held, sending(i));
      arrived(i).resize(step.blocks_after);
      message_list& messages = context_.messages();
      const block_size* kept = nullptr;
      for (const block_run& run : step.sends) {
        if (run.peer == context_.rank())
          kept = &sending(i)[run.first];
        else
          messages.send(run.peer, &sending(i)[run.first], run.count * bytes);
      }
      for (const block_run& run : step.receives) {
        if (run.peer == context_.rank())
          std::copy_n(kept, run.count, &arrived(i)[run.first]);
        else
          messages.receive(run.peer, &arrived(i)[run.first], run.count * bytes);
      }
      context_.peers().exchange(messages);
      held = &arrived(i);
    }
    permute(way.final_order, *held, sizes_.back());
  }

  const std::vector<std::int64_t>& starts_of(const size_list& sizes) {
    starts_.assign(1, 0);
    for (const block_size& size : sizes) starts_.push_back(starts_.back() + size.bytes);
    return starts_;
  }
  std::int64_t bytes_of(const block_run& run) const {
    return starts_[run.first + run.count] - starts_[run.first];
  }

  std::byte* reorder(Backend& on, scratch_frame& frame, const std::vector<std::int32_t>& order,
                     const size_list& sizes, const std::byte* from, std::byte* to) {
    const vector_view<block_copy> list = frame.take<block_copy>(std::ssize(order));
    starts_of(sizes);
    std::int64_t written = 0;
    std::int64_t largest = 0;
    for (std::int64_t i = 0; i < list.size; ++i) {
      list[i] = {to + written, from + starts_[order[i]], sizes[order[i]].bytes};
      written += list[i].bytes;
      largest = std::max(largest, list[i].bytes);
    }
    copy_blocks(on, list.size, largest, listed_block{list.data});
    return to;
  }

  rank_context<Backend>& context_;
  dense_exchange<Backend>& dense_;
  algorithm scheme_ = algorithm::flat;
  std::vector<size_list> sizes_;  // as given; before and after each stage; by source
  std::vector<std::int64_t> starts_;
  scratch_stack lists_;  // in host memory that kernels can read
};

}  // namespace hmoe::detail
