// Runs a schedule on blocks of different sizes.
//
// The sizes travel first, along the same schedule, so every relay learns the size of each block it will hold.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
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
    unequal_blocks blocks(*this, on, way);
    follow_schedule(way, blocks, send, receive);
  }

 private:
  using size_list = std::pmr::vector<block_size>;

  size_list& before(std::size_t stage) { return sizes_[2 * stage]; }
  size_list& sending(std::size_t stage) { return sizes_[2 * stage + 1]; }
  size_list& arrived(std::size_t stage) { return sizes_[2 * stage + 2]; }

  static void permute(const std::vector<std::int32_t>& order, const size_list& from, size_list& to) {
    to.resize(from.size());
    for (std::size_t i = 0; i < from.size(); ++i) to[i] = from[order.empty() ? i : order[i]];
  }

  static std::byte* bytes_of(size_list& sizes) { return reinterpret_cast<std::byte*>(sizes.data()); }

  /// For `follow_schedule`: the sizes, in host memory. It keeps every stage's lists, which the payload then
  /// needs.
  struct size_blocks {
    ragged_exchange& owner;
    const schedule& way;
    message_list* list = nullptr;

    const std::byte* in_sending_order(std::size_t index, const std::byte* /*held*/) {
      permute(way.stages[index].order, owner.before(index), owner.sending(index));
      owner.arrived(index).resize(way.stages[index].blocks_after);
      return bytes_of(owner.sending(index));
    }

    std::byte* room_for_arrivals(std::size_t index, const std::byte* /*held*/) {
      return bytes_of(owner.arrived(index));
    }

    static byte_range sent(const block_run& run) {
      constexpr std::int64_t bytes = sizeof(block_size);
      return {run.first * bytes, run.count * bytes};
    }
    static byte_range arrived(const block_run& run) { return sent(run); }

    message_list& messages() { return *(list = &owner.context_.messages()); }

    void exchange() {
      list->copy_own(owner.context_.rank(),
                     [](void* to, const void* from, std::int64_t bytes) { std::memcpy(to, from, bytes); });
      owner.context_.peers().exchange(*list);
    }

    void in_source_order(const std::byte* /*held*/, std::byte* /*receive*/) {
      permute(way.final_order, owner.before(way.stages.size()), owner.sizes_.back());
    }
  };

  void relay_sizes() {
    const schedule& way = dense_.schedule_of(scheme_);
    size_blocks blocks{*this, way};
    sizes_.back().resize(context_.size());
    follow_schedule(way, blocks, bytes_of(sizes_.front()), bytes_of(sizes_.back()));
    if (way.final_order.empty()) arrived(way.stages.size() - 1) = sizes_.back();
  }

  /// For `follow_schedule`: the payload, once every stage's sizes are known.
  class unequal_blocks {
   public:
    unequal_blocks(ragged_exchange& owner, Backend& on, const schedule& way)
        : owner_(owner), on_(on), way_(way), frame_(owner.context_.scratch()), list_frame_(owner.lists_) {}

    const std::byte* in_sending_order(std::size_t index, const std::byte* held) {
      if (const std::vector<std::int32_t>& order = way_.stages[index].order; !order.empty()) {
        find_starts(owner_.before(index), owner_.arrived_starts_);
        held = reorder(order, held, room_for_arrivals(index, held));
      }
      find_starts(owner_.sending(index), owner_.sent_starts_);
      find_starts(owner_.arrived(index), owner_.arrived_starts_);
      return held;
    }

    std::byte* room_for_arrivals(std::size_t /*index*/, const std::byte* /*held*/) {
      return frame_.take<std::byte>(owner_.arrived_starts_.back(), "relaying an all-to-all").data;
    }

    byte_range sent(const block_run& run) const {
      return range_in(owner_.sent_starts_, run.first, run.count);
    }
    byte_range arrived(const block_run& run) const {
      return range_in(owner_.arrived_starts_, run.first, run.count);
    }
    message_list& messages() { return owner_.context_.messages(); }
    void exchange() { owner_.context_.exchange(on_); }
    void in_source_order(const std::byte* held, std::byte* receive) {
      reorder(way_.final_order, held, receive);
    }

   private:
    static void find_starts(const size_list& sizes, std::vector<std::int64_t>& starts) {
      starts.assign(1, 0);
      for (const block_size& size : sizes) starts.push_back(starts.back() + size.bytes);
    }

    static byte_range range_in(const std::vector<std::int64_t>& starts, std::int32_t first,
                               std::int32_t count) {
      return {starts[first], starts[first + count] - starts[first]};
    }

    /// `from` holds the blocks that `arrived_starts_` describes.
    std::byte* reorder(const std::vector<std::int32_t>& order, const std::byte* from, std::byte* to) {
      const vector_view<block_copy> list = list_frame_.take<block_copy>(std::ssize(order));
      std::int64_t written = 0;
      std::int64_t largest = 0;
      for (std::int64_t i = 0; i < list.size; ++i) {
        const byte_range block = range_in(owner_.arrived_starts_, order[i], 1);
        list[i] = {to + written, from + block.start, block.size};
        written += block.size;
        largest = std::max(largest, block.size);
      }
      copy_blocks(on_, list.size, largest, listed_block{list.data});
      return to;
    }

    ragged_exchange& owner_;
    Backend& on_;
    const schedule& way_;
    scratch_frame frame_;
    scratch_frame list_frame_;
  };

  rank_context<Backend>& context_;
  dense_exchange<Backend>& dense_;
  algorithm scheme_ = algorithm::flat;
  std::vector<size_list> sizes_;  // as given; before and after each stage; by source
  std::vector<std::int64_t> sent_starts_;
  std::vector<std::int64_t> arrived_starts_;
  scratch_stack lists_;  // in host memory that kernels can read
};

}  // namespace hmoe::detail
