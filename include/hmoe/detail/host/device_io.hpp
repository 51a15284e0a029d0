// The host's `device_io`: messages and barriers, done before each call returns.
#pragma once

#include <cstdint>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <thread>
#include <tuple>
#include <vector>

#include <hmoe/detail/comm/checked_transport.hpp>
#include <hmoe/detail/comm/node_barrier.hpp>
#include <hmoe/detail/host/backend.hpp>

namespace hmoe::detail {

class host_io {
 public:
  struct barrier_step {
    host_io* io;
    node_barrier where;

    friend void run_step(host_backend& on, const barrier_step& step) {
      if (step.where.neighbours > 0) step.io->barrier(on, step.where);
    }
  };
  struct no_step {
    friend void run_step(host_backend& /*on*/, no_step /*step*/) {}
  };

  /// Marks a call for profilers.
  struct profiler_range {
    explicit profiler_range(const char* /*name*/) {}
  };

  host_io(const std::shared_ptr<host_backend>& backend, checked_transport& peers,
          std::pmr::memory_resource* /*memory*/)
      : peers_(peers) {
    deferred_releases::sweep(deferred_release::any_device, backend);
  }

  /// The `resource_owner` of the executor's memory: none for the heap, which is never destroyed.
  static std::optional<std::weak_ptr<void>> resource_owner(const std::shared_ptr<host_backend>& backend) {
    if (backend->memory() == std::pmr::new_delete_resource()) return std::nullopt;
    return backend;
  }

  void exchange(host_backend& /*on*/, const message_list& messages) { peers_.exchange(messages); }

  void barrier(host_backend& /*on*/, const node_barrier& where) {
    for (int neighbour = 0; neighbour < where.neighbours; ++neighbour) where.post(neighbour);
    std::optional<int> in_another_call;
    try {
      in_another_call = await(where);
    } catch (...) {
      for (int neighbour = 0; neighbour < where.neighbours; ++neighbour) {
        if (!where.arrived(neighbour)) where.withdraw(neighbour);
      }
      throw;
    }
    // These posts stay. No rank can pass a barrier whose tags differ, and a late one needs them to see why.
    if (in_another_call) peers_.give_up(stop_reason::mismatch, {*in_another_call}, peers_.current());
  }

  std::tuple<barrier_step> barrier_steps(const node_barrier& where) { return {{this, where}}; }

  // Host work is over when its call returns, and fails by throwing, so the rest has nothing to do.
  static bool can_capture() { return false; }
  static no_step open_batch(const header_list& /*sent*/) { return {}; }
  static no_step close_batch(const header_list& /*received*/) { return {}; }
  static const std::int32_t* halted() { return nullptr; }
  static void wait_for_stream(host_backend& /*on*/) {}
  static void check() {}
  static void begin_call(host_backend& /*on*/) {}
  static void note_work(host_backend& /*on*/) noexcept {}
  static bool ready_to_free() { return true; }
  static void finish_call(host_backend& /*on*/) {}
  static void drain() noexcept {}
  static void add_waits(std::vector<peer_counters>& /*counters*/) {}

 private:
  /// A few microseconds, which covers most waits of a decoding step. A yield would see the last arrival late.
  /// It is short, since a container may give the ranks fewer cores than the machine has.
  static constexpr int spinning_polls = 2000;

  /// Returns the first rank that has arrived in another call, if one has.
  std::optional<int> await(const node_barrier& where) {
    const std::span<const int> ranks = peers_.nodes().ranks_of(peers_.nodes().node_of(peers_.rank()));
    int next = 0;
    const auto done = [&] {
      for (; next < where.neighbours && where.arrived(next); ++next) {
        if (!where.read_arrival(next)) return true;
      }
      return next == where.neighbours;
    };
    const bool spins = where.neighbours <= cores_ && !peers_.on_background_thread();
    bool over = false;
    for (int poll = 0; spins && poll < spinning_polls && !over; ++poll) over = done();
    if (!over) {
      peers_.wait(done, [&](std::vector<int>& awaited) {
        for (int neighbour = next; neighbour < where.neighbours; ++neighbour) {
          if (!where.arrived(neighbour)) awaited.push_back(ranks[neighbour]);
        }
      });
    }
    return next < where.neighbours ? std::optional(ranks[next]) : std::nullopt;
  }

  checked_transport& peers_;
  int cores_ = static_cast<int>(std::thread::hardware_concurrency());
};

}  // namespace hmoe::detail
