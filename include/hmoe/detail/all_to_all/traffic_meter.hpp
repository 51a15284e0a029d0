// Adds up the messages of an exchange that is not run.
#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include <hmoe/detail/all_to_all/cost_model.hpp>
#include <hmoe/detail/all_to_all/posted_blocks.hpp>
#include <hmoe/detail/all_to_all/schedule.hpp>
#include <hmoe/detail/values/option_checks.hpp>
#include <hmoe/exchange/traffic.hpp>

namespace hmoe::detail {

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

}  // namespace hmoe::detail
