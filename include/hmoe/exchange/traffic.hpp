/// @file
/// What an exchange would send, without running it.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include <hmoe/detail/all_to_all/dense.hpp>
#include <hmoe/detail/comm/agreement.hpp>

namespace hmoe {

/// What one rank sends another. The transport's own headers are not counted.
struct link_traffic {
  int from = 0;
  int to = 0;
  std::int64_t messages = 0;
  std::int64_t bytes = 0;         ///< In those messages.
  std::int64_t window_bytes = 0;  ///< Written or read through shared memory instead.
};

/// The links that carry anything, ordered by sender and then receiver.
struct traffic {
  std::vector<link_traffic> links{};
  std::int64_t network_messages = 0;  ///< Between nodes, over all links.
  std::int64_t network_bytes = 0;
};

namespace detail {

class traffic_meter {
 public:
  explicit traffic_meter(const exchange_options& options) : options_(options) {
    require(options.topology.ranks() > 0,
            "the options have no topology; a traffic query cannot discover one.");
    check_options(options, options.topology.ranks());
  }

  void message(int from, int to, std::int64_t bytes) {
    if (from == to || bytes == 0) return;
    link_traffic& link = at(from, to);
    link.messages += crosses(from, to) && options_.network_message_bytes > 0
                         ? ceil_div(bytes, options_.network_message_bytes)
                         : 1;
    link.bytes += bytes;
  }

  void through_window(int from, int to, std::int64_t bytes) {
    if (from != to && bytes != 0) at(from, to).window_bytes += bytes;
  }

  void all_to_all(std::int64_t block_bytes, std::int64_t least_posted_bytes) {
    const topology& nodes = options_.topology;
    const bool posted = options_.windows && block_bytes <= posted_block_bytes(nodes, least_posted_bytes);
    const algorithm scheme =
        posted ? algorithm::flat
               : all_to_all_scheme(options_.algorithm, cluster_shape(nodes), options_.costs, block_bytes);
    for (int rank = 0; rank < nodes.ranks(); ++rank) {
      for (const stage& step : make_schedule(nodes, scheme, rank).stages) {
        for (const block_run& run : step.sends) {
          if (posted)
            through_window(rank, run.peer, run.count * block_bytes);
          else
            message(rank, run.peer, run.count * block_bytes);
        }
      }
    }
  }

  traffic total() const {
    traffic sum;
    for (const auto& [ends, link] : links_) {
      sum.links.push_back(link);
      if (!crosses(link.from, link.to)) continue;
      sum.network_messages += link.messages;
      sum.network_bytes += link.bytes;
    }
    return sum;
  }

 private:
  bool crosses(int from, int to) const {
    return options_.topology.node_of(from) != options_.topology.node_of(to);
  }
  link_traffic& at(int from, int to) {
    return links_.try_emplace({from, to}, link_traffic{from, to}).first->second;
  }

  const exchange_options& options_;
  std::map<std::pair<int, int>, link_traffic> links_;
};

}  // namespace detail

/// The traffic of an all-to-all with `block_bytes` per pair, on `options.topology`. Local.
inline traffic all_to_all_traffic(const exchange_options& options, std::int64_t block_bytes) {
  detail::traffic_meter meter(options);
  const std::int64_t ranks = options.topology.ranks();
  detail::require_in_range("block_bytes", block_bytes, 0, limits::bytes / ranks);
  meter.all_to_all(block_bytes, 0);
  return meter.total();
}

}  // namespace hmoe
