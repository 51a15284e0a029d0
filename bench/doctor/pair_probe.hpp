// Exchanges checked data between every pair of ranks that the job would connect, and times it.
#pragma once

#include <algorithm>
#include <iomanip>
#include <limits>
#include <vector>

#include <hmoe/detail/comm/rank_context.hpp>

#include "common/buffer.hpp"
#include "doctor/diagnosis.hpp"

namespace hmoe::doctor {

template <class Executor>
class pair_probe {
 public:
  /// Collective.
  pair_probe(const Executor& exec, std::unique_ptr<detail::any_transport> world,
             const exchange_options& options)
      : exec_(exec),
        link_(share_backend(exec), std::move(world), options, {{"what to construct", "a probe"}}),
        peers_(peers_of(link_.nodes(), options.algorithm, link_.rank())),
        outgoing_(exec, words),
        incoming_(exec, words) {}

  /// Collective. Throws if a pair cannot exchange at all.
  findings run() {
    findings found;
    link_.collective(link_.backend(), {.what = detail::operation::all_to_all_v}, [&] {
      // In each round, the ranks whose sum is the round's number meet.
      std::vector<result> mine;
      for (int round = 0; round < link_.size(); ++round) {
        const int peer = (round + link_.size() - link_.rank()) % link_.size();
        if (peers_.contains(peer)) mine.push_back(measure(peer));
      }
      std::vector<result> all = share(mine);
      report_wrong_bytes(all, found);
      std::erase_if(all, [](const result& pair) { return pair.rank > pair.peer; });
      for (const bool network : {false, true}) report_speed(all, network, found);
    });
    return found;
  }

 private:
  /// 256 KiB: past every eager limit, and still quick on a slow network.
  static constexpr std::int64_t words = std::int64_t{1} << 15;
  static constexpr std::int64_t bytes = words * sizeof(std::uint64_t);
  /// The best of these is free of connecting, and of a peer that came late.
  static constexpr int repeats = 5;
  /// A pair is slow beyond both of these; less may be noise.
  static constexpr double slow_factor = 4;
  static constexpr double slow_margin_seconds = 5e-3;
  /// A longer list would name the same few nodes again.
  static constexpr std::size_t most_named = 8;

  struct result {
    int rank;
    int peer;
    double seconds;
    bool intact;
  };

  static std::vector<std::uint64_t> pattern(int from, int to) {
    std::vector<std::uint64_t> values(words);
    for (std::int64_t i = 0; i < words; ++i) values[i] = detail::mix(detail::mix(from, to), i);
    return values;
  }

  result measure(int peer) {
    bench::upload(exec_, outgoing_.data(), pattern(link_.rank(), peer));
    double best = std::numeric_limits<double>::infinity();
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const detail::stopwatch watch;
      detail::message_list& messages = link_.messages();
      messages.send(peer, outgoing_.data(), bytes);
      messages.receive(peer, incoming_.data(), bytes);
      link_.exchange(link_.backend());
      link_.wait_for_stream(link_.backend());
      // The first may end at once, on a message that was already waiting.
      if (repeat > 0) best = std::min(best, watch.elapsed().count());
    }
    return {link_.rank(), peer, best,
            bench::download(exec_, incoming_.view()) == pattern(peer, link_.rank())};
  }

  std::vector<result> share(const std::vector<result>& mine) {
    std::vector<result> all;
    const std::string packed(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(result));
    for (const std::string& theirs : detail::gather_text(link_.peers(), packed)) {
      all.resize(all.size() + theirs.size() / sizeof(result));
      std::ranges::copy(theirs, reinterpret_cast<char*>(all.data() + all.size()) - theirs.size());
    }
    return all;
  }

  std::string name(int rank) const { return detail::name_ranks({rank}, link_.nodes()); }
  static std::string rate(double seconds) {
    constexpr double megabyte = 1e6;
    return detail::text(std::fixed, std::setprecision(1), bytes / seconds / megabyte, " MB/s");
  }

  void report_wrong_bytes(const std::vector<result>& all, findings& found) const {
    for (const result& pair : all) {
      if (pair.intact || found.size() == most_named) continue;
      found.push_back({severity::problem, "pairs",
                       name(pair.rank) + " received wrong bytes from " + name(pair.peer) + ".",
                       "Check those nodes' network cards and memory, and try another MPI or NCCL network."});
    }
  }

  void report_speed(std::vector<result> pairs, bool network, findings& found) {
    const topology& nodes = link_.nodes();
    std::erase_if(pairs, [&](const result& pair) {
      return (nodes.node_of(pair.rank) != nodes.node_of(pair.peer)) != network;
    });
    if (pairs.empty()) return;
    std::ranges::stable_sort(pairs, {}, &result::seconds);
    // Not the median: one slow node of three is in two thirds of the pairs.
    const double usual = pairs[pairs.size() / 4].seconds;
    found.push_back({severity::ok, "pairs",
                     detail::text(pairs.size(), network ? " between nodes" : " inside nodes",
                                  " exchanged, typically at ", rate(usual), " each way.")});
    const auto slow = [&](double seconds) {
      return seconds > std::max(usual * slow_factor, usual + slow_margin_seconds);
    };
    for (std::size_t i = 0; i < most_named && !pairs.empty() && slow(pairs.back().seconds);
         ++i, pairs.pop_back()) {
      // Again and alone, since it may only have been sharing its link.
      const result& pair = pairs.back();
      std::vector<result> mine;
      if (link_.rank() == pair.rank || link_.rank() == pair.peer)
        mine.push_back(measure(pair.rank + pair.peer - link_.rank()));
      const double seconds = std::ranges::min(share(mine), {}, &result::seconds).seconds;
      if (!slow(seconds)) continue;
      found.push_back(
          {severity::warning, "pairs",
           name(pair.rank) + " and " + name(pair.peer) + " are slow: " + rate(seconds) + ".",
           "Check their link speed, cables and other load, and which interface MPI or NCCL chose."});
    }
  }

  Executor exec_;
  detail::rank_context<typename Executor::backend_type> link_;
  std::set<int> peers_;
  bench::buffer<std::uint64_t> outgoing_;
  bench::buffer<std::uint64_t> incoming_;
};

}  // namespace hmoe::doctor
