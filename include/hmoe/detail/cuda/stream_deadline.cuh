// The deadline of one object's barriers and batches on its streams, replayed graphs included.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <hmoe/detail/comm/checked_transport.hpp>
#include <hmoe/detail/comm/watchdog.hpp>
#include <hmoe/detail/kernels/watch.cuh>

namespace hmoe::detail {

class stream_deadline final : public watched {
 public:
  stream_deadline(checked_transport& peers, kernels::fault_report& report,
                  std::span<const kernels::neighbour_report> neighbours)
      : order_(peers.order()),
        timeout_(peers.timeout()),
        interrupt_(peers.transport().interrupter()),
        rank_left_(peers.transport().rank_left()),
        report_(report),
        neighbours_(neighbours) {
    order_.add_stop_word(&report_.stop);
    try {
      watchdog::add(*this);
    } catch (...) {
      order_.remove_stop_word(&report_.stop);
      throw;
    }
  }
  stream_deadline(const stream_deadline&) = delete;
  stream_deadline& operator=(const stream_deadline&) = delete;
  ~stream_deadline() {
    if (order_.inherited()) return;
    watchdog::remove(*this);
    order_.remove_stop_word(&report_.stop);
  }

  void look() noexcept override {
    std::uint64_t barrier_number = 0;
    for (const kernels::neighbour_report& neighbour : neighbours_)
      barrier_number = std::max(barrier_number, load_acquire(&neighbour.awaited));
    if (barrier_.outlasts(barrier_number, timeout_) || (rank_left_ && *rank_left_))
      store_release(&report_.stop, 1);
    if (interrupt_ &&
        batch_.outlasts(load_acquire(&report_.open_batch), timeout_ + roll_call::longest_wait)) {
      order_.batch_overdue = true;
      order_.stop_kernels();
      std::exchange(interrupt_, nullptr)();
    }
  }

  void watch_ended() noexcept override { store_release(&report_.unwatched, 1); }

 private:
  /// Times how long one numbered wait stays the current one. Number 0 is no wait.
  class numbered_wait {
   public:
    bool outlasts(std::uint64_t number, time_span limit) {
      if (std::exchange(number_, number) != number) clock_.emplace(limit);
      return number != 0 && clock_->expired();
    }

   private:
    std::uint64_t number_ = 0;
    std::optional<wait_clock> clock_;
  };

  call_order& order_;
  time_span timeout_;
  std::function<void()> interrupt_;
  std::shared_ptr<const std::atomic<bool>> rank_left_;
  kernels::fault_report& report_;
  std::span<const kernels::neighbour_report> neighbours_;
  numbered_wait barrier_;
  numbered_wait batch_;  // gets a little longer, so that a host that is waiting holds its roll call first
};

}  // namespace hmoe::detail
