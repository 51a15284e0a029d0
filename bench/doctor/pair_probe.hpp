// Exchanges checked data between every pair of ranks that the job would connect, and times it.
#pragma once

#include <algorithm>
#include <functional>
#include <iomanip>
#include <utility>
#include <vector>

#include "common/gather.hpp"
#include "doctor/diagnosis.hpp"
#include "doctor/pair_timer.hpp"

namespace hmoe::doctor {

class pair_probe {
 public:
  /// `measure(peer)` exchanges with one peer. `ranks` carries the barriers and the results.
  pair_probe(communicator<host_executor>& ranks, algorithm scheme, std::function<pair_result(int)> measure)
      : ranks_(ranks),
        peers_(peers_of(ranks.topology(), scheme, ranks.rank())),
        measure_(std::move(measure)) {}

  /// Collective. Throws if a pair cannot exchange at all.
  findings run() {
    std::vector<pair_result> mine;
    for (int round = 0; round < ranks_.size(); ++round) {
      // In each round, the ranks whose sum is the round's number exchange.
      const int peer = (round + ranks_.size() - ranks_.rank()) % ranks_.size();
      // If a pair is stuck, the others wait here, and the barrier's error names that pair's ranks.
      ranks_.barrier();
      if (peers_.contains(peer)) mine.push_back(measure_(peer));
    }
    findings found;
    std::vector<pair_result> all = bench::gather(ranks_, mine);
    report_wrong_bytes(all, found);
    std::erase_if(all, [](const pair_result& pair) { return pair.rank > pair.peer; });
    for (const bool network : {false, true}) report_speed(all, network, found);
    return found;
  }

 private:
  /// A pair is slow beyond both of these; less may be noise.
  static constexpr double slow_factor = 4;
  static constexpr double slow_margin_seconds = 5e-3;
  /// A longer list would name the same few nodes again.
  static constexpr std::size_t most_named = 8;

  std::string name(int rank) const { return bench::name_ranks({rank}, ranks_.topology()); }
  static std::string rate(double seconds) {
    constexpr double megabyte = 1e6;
    return bench::text(std::fixed, std::setprecision(1), pair_bytes / seconds / megabyte, " MB/s");
  }

  void report_wrong_bytes(const std::vector<pair_result>& all, findings& found) const {
    for (const pair_result& pair : all) {
      if (pair.intact || found.size() == most_named) continue;
      found.push_back({severity::problem, "pairs",
                       name(pair.rank) + " received wrong bytes from " + name(pair.peer) + ".",
                       "Check those nodes' network cards and memory, and try another MPI or NCCL network."});
    }
  }

  void report_speed(std::vector<pair_result> pairs, bool network, findings& found) {
    const topology& nodes = ranks_.topology();
    std::erase_if(pairs, [&](const pair_result& pair) {
      return (nodes.node_of(pair.rank) != nodes.node_of(pair.peer)) != network;
    });
    if (pairs.empty()) return;
    std::ranges::stable_sort(pairs, {}, &pair_result::seconds);
    // Not the median: one slow node of three is in two thirds of the pairs.
    const double usual = pairs[pairs.size() / 4].seconds;
    found.push_back({severity::ok, "pairs",
                     bench::text(pairs.size(), network ? " between nodes" : " inside nodes",
                                 " exchanged, typically at ", rate(usual), " each way.")});
    const auto slow = [&](double seconds) {
      return seconds > std::max(usual * slow_factor, usual + slow_margin_seconds);
    };
    for (std::size_t i = 0; i < most_named && !pairs.empty() && slow(pairs.back().seconds);
         ++i, pairs.pop_back()) {
      // Again and alone, since it may only have been sharing its link.
      const pair_result& pair = pairs.back();
      std::vector<pair_result> mine;
      if (ranks_.rank() == pair.rank || ranks_.rank() == pair.peer)
        mine.push_back(measure_(pair.rank + pair.peer - ranks_.rank()));
      const double seconds = std::ranges::min(bench::gather(ranks_, mine), {}, &pair_result::seconds).seconds;
      if (!slow(seconds)) continue;
      found.push_back(
          {severity::warning, "pairs",
           name(pair.rank) + " and " + name(pair.peer) + " are slow: " + rate(seconds) + ".",
           "Check their link speed, cables and other load, and which interface MPI or NCCL chose."});
    }
  }

  communicator<host_executor>& ranks_;
  std::set<int> peers_;
  std::function<pair_result(int)> measure_;
};

/// Collective. `options` must have a topology.
template <class Executor, transport Transport>
findings probe_pairs(const Executor& exec, Transport& world, exchange_options options) {
  options.windows = false;  // they have a check of their own
  auto ranks = make_communicator(host_executor(), world, options);
  pair_timer timer(exec, world, options);
  return pair_probe(ranks, options.algorithm, [&](int peer) { return timer.measure(peer); }).run();
}

}  // namespace hmoe::doctor
