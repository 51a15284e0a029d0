// Measures the links. All ranks exchange at once, as they do in use, and then each node's first rank alone.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include <hmoe/detail/all_to_all/cost_model.hpp>
#include <hmoe/detail/comm/rank_context.hpp>

namespace hmoe::detail {

template <class Backend>
class calibration {
 public:
  explicit calibration(rank_context<Backend>& ranks)
      : context_(ranks), buffer_(ranks.memory(), 2 * large_bytes, "calibrating the links") {
    ranks.backend().zero(buffer_.data(), buffer_.bytes());
  }

  /// Links that the job does not have keep their cost.
  link_costs measure(link_costs costs) {
    const topology& nodes = context_.nodes();
    const cluster_shape shape(nodes);
    if (shape.largest_node > 1) {
      const std::span<const int> ring = nodes.ranks_of(nodes.node_of(context_.rank()));
      const auto neighbour = [&](std::size_t step) {
        return ring[(context_.local_index() + step) % ring.size()];
      };
      fit(neighbour(1), neighbour(ring.size() - 1), static_cast<int>(shape.largest_node),
          costs.local_message_seconds, costs.local_bytes_per_second);
    }
    if (shape.nodes > 1) {
      int rails = context_.size();
      for (int node = 0; node < nodes.nodes(); ++node)
        rails = std::min(rails, static_cast<int>(nodes.ranks_of(node).size()));
      const auto partner = [&](int step) {
        if (context_.local_index() >= rails) return context_.rank();
        return nodes.ranks_of((nodes.node_of(context_.rank()) + step) %
                              nodes.nodes())[context_.local_index()];
      };
      fit(partner(1), partner(nodes.nodes() - 1), rails, costs.network_message_seconds,
          costs.network_bytes_per_second);
      if (rails > 1) {
        const bool leads = context_.local_index() == 0;
        const double alone = slowest_median(leads ? partner(1) : context_.rank(), partner(nodes.nodes() - 1),
                                            small_bytes, small_repeats);
        costs.parallel_speedup =
            std::clamp(alone / costs.network_message_seconds, 1.0, static_cast<double>(rails));
      }
    }
    return costs;
  }

 private:
  /// Small enough that only the message counts, and large enough that only the bytes do.
  static constexpr std::int64_t small_bytes = 64;
  static constexpr std::int64_t large_bytes = std::int64_t{1} << 20;
  /// The median of this many is steady, and the first, which connects, does not move it.
  static constexpr std::size_t rounds = 7;
  /// Exchanges per round, so that ranks that start a round late matter little.
  static constexpr int small_repeats = 16;

  /// `sharers` is how many ranks use one link at once.
  void fit(int to, int from, int sharers, double& message_seconds, double& bytes_per_second) {
    message_seconds = slowest_median(to, from, small_bytes, small_repeats) / sharers;
    bytes_per_second = static_cast<double>(large_bytes) * sharers / slowest_median(to, from, large_bytes, 1);
  }

  double slowest_median(int to, int from, std::int64_t bytes, int repeats) {
    std::array<double, rounds> times{};
    for (double& time : times) {
      const stopwatch watch;
      for (int repeat = 0; repeat < repeats && to != context_.rank(); ++repeat) {
        message_list& messages = context_.messages();
        messages.send(to, buffer_.data(), bytes);
        messages.receive(from, buffer_.data() + large_bytes, bytes);
        context_.exchange(context_.backend());
      }
      context_.wait_for_stream(context_.backend());
      time = watch.elapsed().count() / repeats;
    }
    std::ranges::sort(times);
    return std::ranges::max(gather(context_.peers(), times[rounds / 2]));
  }

  rank_context<Backend>& context_;
  memory_block buffer_;
};

}  // namespace hmoe::detail
