// Thread ranks, one of which suffers a fault.
#pragma once

#include <atomic>
#include <chrono>
#include <cstring>
#include <latch>
#include <optional>
#include <thread>
#include <vector>

#include <hmoe/detail/comm/message_list.hpp>

#include "support/sanitizers.hpp"
#include "support/small_layer.hpp"
#include "support/tapped_transport.hpp"

namespace hmoe::test {

/// For tests that wait the deadline out: long enough for healthy ranks that share a busy core.
inline constexpr detail::time_span short_timeout{on_gpu ? 3 : (sanitized ? 2 : 1)};

/// How often a scene is played if it is off schedule. A fault of the library's would do so every time.
inline constexpr int takes = 3;

/// Calls `body(index)` on several threads, since most of a lost rank's case is spent asleep.
template <class Body>
void many_at_once(std::int64_t count, int threads, const Body& body) {
  std::atomic<std::int64_t> next = 0;
  std::vector<std::jthread> workers(threads);
  for (std::jthread& worker : workers) {
    worker = std::jthread([&] {
      for (std::int64_t i = next++; i < count && !testing::Test::HasFailure(); i = next++) body(i);
    });
  }
}

/// Ranks wait here between their set-up and a fault. A rank that lags would otherwise hear of the fault in
/// its set-up. It has a deadline, so that a rank that never comes fails the test rather than hanging it.
class starting_line {
 public:
  explicit starting_line(int ranks) : missing_(ranks) {}

  void wait() {
    --missing_;
    EXPECT_TRUE(detail::poll_for(detail::default_timeout, [&] { return missing_ == 0; }));
  }

 private:
  std::atomic<int> missing_;
};

/// How a rank's part ended.
struct ending {
  std::optional<error> failure;
  std::chrono::steady_clock::time_point when;

  void rethrow() const {
    if (failure) throw error(*failure);
  }
};

class scene {
 public:
  scene(int ranks, int victim) : victim_(victim), endings_(ranks), ready_(ranks), survivors_(ranks - 1) {}

  bool struck() const { return struck_; }
  const std::vector<ending>& endings() const { return endings_; }

  /// Whether a deadline passed before the fault came, or a survivor ended late, as on an overloaded machine.
  bool off_schedule() const {
    return std::ranges::any_of(endings_, [&](const ending& end) {
      if (!end.failure || end.failure->code() != errc::timeout) return false;
      if (!struck_ || end.when < struck_at_) return true;
      return &end != &endings_[victim_] && end.when - struck_at_ >= short_timeout + grace;
    });
  }

  /// On the victim: marks the moment of the fault.
  void strike() {
    struck_at_ = std::chrono::steady_clock::now();
    struck_ = true;
  }

  /// On the victim: it is dead to the others until they have destroyed their objects, and then it goes on.
  void freeze() {
    if (struck_) return;
    strike();
    survivors_.wait();
  }

  /// Taps a rank's transport, and runs `part()` on it. With `late_messages`, the batch that was in flight
  /// lands after `part` has destroyed its objects.
  template <class Part>
  void play(tapped_transport& world, bool late_messages, const Part& part) {
    std::optional<abandoning_on_purpose> leaks;
    if (late_messages) leaks.emplace();
    detail::message_list in_flight;
    world.after_start = [&](const batch& messages) {
      in_flight.sends.assign(messages.sends.begin(), messages.sends.end());
      in_flight.receives.assign(messages.receives.begin(), messages.receives.end());
    };
    world.on_test = [&](bool done) {
      if (done) in_flight.clear();
      return done;
    };
    world.on_abandon = [&](bool promised) { return promised && !late_messages; };
    world.in_long_wait = [this, also = world.in_long_wait] {
      also();
      if (struck_) std::this_thread::sleep_for(gentle_poll);
    };
    ending& mine = endings_[world.rank()];
    ready_.arrive_and_wait();
    try {
      part();
    } catch (const error& failure) {
      mine.failure = failure;
    }
    mine.when = std::chrono::steady_clock::now();
    if (late_messages) land(in_flight);
    if (world.rank() != victim_) survivors_.count_down();
  }

  /// Of every rank but the victim.
  void expect_survivors_fail(errc code, std::initializer_list<std::string_view> phrases) const {
    for (int rank = 0; rank < std::ssize(endings_); ++rank) {
      if (rank == victim_) continue;
      EXPECT_TRUE(fails_with(code, phrases, [&] { endings_[rank].rethrow(); })) << "on rank " << rank;
      EXPECT_LT(detail::time_span(endings_[rank].when - struck_at_).count(), (short_timeout + grace).count());
    }
  }

  /// The victim, and no healthy rank beside it.
  void expect_blame(const topology& nodes) const {
    expect_survivors_fail(errc::timeout,
                          {detail::text("waited ", short_timeout.count(), " s for ", name(nodes), " in ")});
  }

  std::string name(const topology& nodes) const {
    return detail::text("rank ", victim_, " (node ", nodes.name_of(nodes.node_of(victim_)), ")");
  }

 private:
  /// Keeps the ranks of many scenes from spinning through their deadlines.
  static constexpr std::chrono::milliseconds gentle_poll{10};

  /// The address sanitizer objects if any of this memory was freed.
  static void land(const detail::message_list& messages) {
    for (const auto& [peer, data, bytes] : messages.receives) std::memset(data, -1, bytes);
    for (const auto& [peer, data, bytes] : messages.sends)
      std::ignore = static_cast<char>(static_cast<const volatile char*>(data)[bytes - 1]);
  }

  int victim_;
  std::vector<ending> endings_;
  std::latch ready_;
  std::latch survivors_;
  std::atomic<bool> struck_ = false;
  std::chrono::steady_clock::time_point struck_at_;
};

/// Host or device memory that runs out at one allocation.
class failing_memory final : public std::pmr::memory_resource {
 public:
  failing_memory(std::pmr::memory_resource* source, int fatal_allocation)
      : source_(source), left_(fatal_allocation) {}

  bool failed() const { return left_ < 0; }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (left_-- == 0) throw std::bad_alloc();
    return source_->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    source_->deallocate(data, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::pmr::memory_resource* source_;
  int left_;
};

inline executor with_memory([[maybe_unused]] const executor& exec, std::pmr::memory_resource* memory) {
#if HMOE_TEST_CUDA
  return executor(exec.stream(), memory);
#else
  return executor({.memory = memory});
#endif
}

}  // namespace hmoe::test
