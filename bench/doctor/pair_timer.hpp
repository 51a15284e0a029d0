// Swaps checked data with one peer, straight through the transport, and times it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <thread>
#include <vector>

#include "common/buffer.hpp"
#include "common/clock.hpp"
#include "common/integers.hpp"
#include "common/rank_names.hpp"

namespace hmoe::doctor {

/// What a pair sends each way: past every eager limit, and still quick on a slow network.
inline constexpr std::int64_t pair_bytes = std::int64_t{256} << 10;

struct pair_result {
  int rank;
  int peer;
  double seconds;
  bool intact;
};

template <class Executor, transport Transport>
class pair_timer {
 public:
  /// `options` must have a topology.
  pair_timer(const Executor& exec, Transport& world, const exchange_options& options)
      : exec_(exec),
        world_(world),
        options_(options),
        outgoing_(exec, words),
        incoming_(exec, words),
        staged_(exec, bench::runs_on_host<Executor> ? 0 : 2 * words, bench::memory_kind::staging) {}

  /// The peer must call it too. Throws if the two cannot exchange at all.
  pair_result measure(int peer) {
    bench::upload(exec_, outgoing_.data(), pattern(world_.rank(), peer));
    double best = std::numeric_limits<double>::infinity();
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const bench::stopwatch watch;
      swap_with(peer);
      // The first may end at once, on a message that was already waiting.
      if (repeat > 0) best = std::min(best, watch.elapsed().count());
    }
    return {world_.rank(), peer, best,
            bench::download(exec_, incoming_.view()) == pattern(peer, world_.rank())};
  }

 private:
  static constexpr std::int64_t words = pair_bytes / sizeof(std::uint64_t);
  /// The best of these is free of connecting, and of a peer that came late.
  static constexpr int repeats = 5;
  /// The first rank to exit ends the job. Within this time of a deadline, rank 0 has written its report.
  static constexpr bench::time_span time_to_report{2};

  static std::vector<std::uint64_t> pattern(int from, int to) {
    std::vector<std::uint64_t> values(words);
    for (std::int64_t i = 0; i < words; ++i) values[i] = bench::mix(bench::mix(from, to), i);
    return values;
  }

  void swap_with(int peer) {
    const auto through_start = [&](const std::uint64_t* from, std::uint64_t* to) {
      world_.start(messages(peer, from, to));
      await(peer, [&] { return world_.test(); });
    };
    if constexpr (bench::runs_on_host<Executor>) {
      through_start(outgoing_.data(), incoming_.data());
    } else if constexpr (requires { world_.enqueue({}, nullptr); }) {
      world_.enqueue(messages(peer, outgoing_.data(), incoming_.data()), exec_.stream());
      await(peer, [&] { return world_.test() && bench::is_idle(exec_); });
    } else if (world_.features().device_memory) {
      through_start(outgoing_.data(), incoming_.data());
    } else {
      bench::copy_bytes(exec_, staged_.data(), outgoing_.data(), pair_bytes);
      bench::wait_for(exec_);
      through_start(staged_.data(), staged_.data() + words);
      bench::copy_bytes(exec_, incoming_.data(), staged_.data() + words, pair_bytes);
      bench::wait_for(exec_);
    }
  }

  /// Between nodes they are cut to the size that the job's own messages would have.
  batch messages(int peer, const void* from, void* to) {
    const bool cut = options_.network_message_bytes > 0 &&
                     options_.topology.node_of(peer) != options_.topology.node_of(world_.rank());
    const std::int64_t piece = cut ? options_.network_message_bytes : pair_bytes;
    sends_.clear();
    receives_.clear();
    for (std::int64_t start = 0; start < pair_bytes; start += piece) {
      const std::int64_t bytes = std::min(piece, pair_bytes - start);
      sends_.push_back({peer, static_cast<const std::byte*>(from) + start, bytes});
      receives_.push_back({peer, static_cast<std::byte*>(to) + start, bytes});
    }
    return {sends_, receives_};
  }

  template <class Done>
  void await(int peer, const Done& done) {
    if (bench::wait_until(options_.timeout, done)) return;
    world_.abandon();
    if (world_.rank() != 0) std::this_thread::sleep_for(time_to_report);
    throw error(errc::timeout,
                bench::text(bench::name_ranks({world_.rank()}, options_.topology), " waited ",
                            options_.timeout.count(), " s for ", bench::name_ranks({peer}, options_.topology),
                            " in an exchange between the two."));
  }

  Executor exec_;
  Transport& world_;
  const exchange_options& options_;
  bench::buffer<std::uint64_t> outgoing_;
  bench::buffer<std::uint64_t> incoming_;
  bench::buffer<std::uint64_t> staged_;  // the outgoing words, and then the incoming ones
  std::vector<outgoing_message> sends_;
  std::vector<incoming_message> receives_;
};

}  // namespace hmoe::doctor
