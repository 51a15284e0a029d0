// Moves an executor's memory over a checked transport, and holds barriers. This is the host's; CUDA has its
// own.
#pragma once

#include <cstdint>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include <hmoe/detail/comm/checked_transport.hpp>
#include <hmoe/detail/comm/node_barrier.hpp>

namespace hmoe::detail {

template <class Backend>
class courier {
  static_assert(Backend::is_host, "include <hmoe/cuda.cuh>");

 public:
  /// Marks a call for profilers.
  struct range {
    explicit range(const char* /*name*/) {}
  };

  courier(const std::shared_ptr<Backend>& /*backend*/, checked_transport& peers,
          std::pmr::memory_resource* /*memory*/)
      : peers_(peers) {}

  /// The `resource_owner` of the executor's memory. The host never frees what it has deferred, so it needs
  /// none.
  static std::optional<std::weak_ptr<void>> resource_owner(const std::shared_ptr<Backend>& /*backend*/) {
    return {};
  }

  void exchange(Backend& /*on*/, const message_list& messages) { peers_.exchange(messages); }

  void barrier(Backend& /*on*/, const node_barrier& where) {
    for (int neighbour = 0; neighbour < where.neighbours; ++neighbour) where.post(neighbour);
    try {
      await(where);
    } catch (...) {
      for (int neighbour = 0; neighbour < where.neighbours; ++neighbour) {
        if (!where.arrived(neighbour)) where.withdraw(neighbour);
      }
      throw;
    }
  }

  // Host work is over when its call returns, and fails by throwing, so the rest has nothing to do.
  static bool can_capture() { return false; }
  static const std::int32_t* halted() { return nullptr; }
  static void wait_for_stream(Backend& /*on*/) {}
  static void check() {}
  static void begin_call(Backend& /*on*/) {}
  static void note_work(Backend& /*on*/) noexcept {}
  static bool ready_to_free() { return true; }
  static void finish_call(Backend& /*on*/) {}
  static void drain() noexcept {}
  static void add_waits(std::vector<peer_counters>& /*counters*/) {}

 private:
  void await(const node_barrier& where) {
    const std::span<const int> ranks = peers_.nodes().ranks_of(peers_.nodes().node_of(peers_.rank()));
    int next = 0;
    peers_.wait(
        [&] {
          for (; next < where.neighbours && where.arrived(next); ++next) {
            if (!where.read_arrival(next))
              peers_.give_up(stop_reason::mismatch, {ranks[next]}, peers_.current());
          }
          return next == where.neighbours;
        },
        [&](std::vector<int>& awaited) {
          for (int neighbour = next; neighbour < where.neighbours; ++neighbour) {
            if (!where.arrived(neighbour)) awaited.push_back(ranks[neighbour]);
          }
        });
  }

  checked_transport& peers_;
};

}  // namespace hmoe::detail
