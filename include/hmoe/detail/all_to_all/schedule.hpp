// The three schemes as data: for one rank, the reorderings and messages of each stage of an all-to-all.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe::detail {

inline constexpr int most_stages = 3;

constexpr int stage_count(algorithm scheme) {
  if (scheme == algorithm::flat) return 1;
  return scheme == algorithm::rail ? 2 : most_stages;
}

/// The one definition of the schemes: where `holder` sends data for `destination` in this stage.
inline int next_holder(const topology& nodes, algorithm scheme, int stage, int holder, int destination) {
  if (stage == stage_count(scheme) - 1) return destination;
  const std::span<const int> their_node = nodes.ranks_of(nodes.node_of(destination));
  if (scheme == algorithm::rail) return their_node[nodes.local_index(holder) % their_node.size()];
  return stage == 0 ? nodes.ranks_of(nodes.node_of(holder)).front() : their_node.front();
}

/// Consecutive blocks that form one message.
struct block_run {
  int peer;
  std::int32_t first;
  std::int32_t count;
};

struct stage {
  std::vector<std::int32_t> order;  // which held block goes to each place before sending; empty if none moves
  std::vector<block_run> sends;
  std::vector<block_run> receives;
  std::int32_t blocks_before = 0;
  std::int32_t blocks_after = 0;
};

struct schedule {
  std::vector<stage> stages;
  std::vector<std::int32_t> final_order;  // from the last stage's arrivals to source-rank order
};

class schedule_builder {
 public:
  schedule_builder(const topology& nodes, algorithm scheme, int rank)
      : nodes_(nodes), scheme_(scheme), rank_(rank) {}

  schedule build() const {
    schedule made;
    std::vector<block> held;
    for (int destination = 0; destination < nodes_.ranks(); ++destination)
      held.push_back({rank_, destination});
    for (int index = 0; index < stage_count(scheme_); ++index) {
      stage& step = made.stages.emplace_back();
      step.blocks_before = static_cast<std::int32_t>(held.size());
      const auto receiver = [&](block b) { return holder(index + 1, b); };
      step.order = sort_by(held, [&](block b) { return wire_order(receiver(b), b); });
      step.sends = runs_of(held, receiver);

      held = held_after(index + 1);
      const auto sender = [&](block b) { return holder(index, b); };
      sort_by(held, [&](block b) { return wire_order(sender(b), b); });
      step.receives = runs_of(held, sender);
      step.blocks_after = static_cast<std::int32_t>(held.size());
    }
    made.final_order = sort_by(held, [](block b) { return b.source; });
    return made;
  }

 private:
  struct block {
    int source;
    int destination;
  };

  int holder(int stages_done, block b) const {
    int at = b.source;
    for (int index = 0; index < stages_done; ++index)
      at = next_holder(nodes_, scheme_, index, at, b.destination);
    return at;
  }

  /// What a rank holds is always some sources times some destinations, so two linear probes find it.
  std::vector<block> held_after(int stages_done) const {
    std::vector<int> destinations;
    for (int destination = 0; destination < nodes_.ranks(); ++destination) {
      if (holder(stages_done, {rank_, destination}) == rank_) destinations.push_back(destination);
    }
    std::vector<block> held;
    for (int source = 0; source < nodes_.ranks(); ++source) {
      if (holder(stages_done, {source, rank_}) != rank_) continue;
      for (const int destination : destinations) held.push_back({source, destination});
    }
    return held;
  }

  /// Both ends order a message's blocks alike: [destination][source].
  static std::tuple<int, int, int> wire_order(int peer, block b) { return {peer, b.destination, b.source}; }

  /// Sorts the blocks. Returns where each came from, or nothing if none moved.
  template <class Key>
  static std::vector<std::int32_t> sort_by(std::vector<block>& blocks, const Key& key) {
    std::vector<std::pair<decltype(key(block{})), std::int32_t>> keyed;
    keyed.reserve(blocks.size());
    for (const block b : blocks) keyed.emplace_back(key(b), static_cast<std::int32_t>(keyed.size()));
    if (std::is_sorted(keyed.begin(), keyed.end())) return {};
    std::sort(keyed.begin(), keyed.end());
    const std::vector<block> unsorted = blocks;
    std::vector<std::int32_t> order(blocks.size());
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      order[i] = keyed[i].second;
      blocks[i] = unsorted[order[i]];
    }
    return order;
  }

  /// Peers are visited in a rotating order, so that the ranks do not all start on the same one.
  template <class Peer>
  std::vector<block_run> runs_of(const std::vector<block>& blocks, const Peer& peer_of) const {
    std::vector<block_run> runs;
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const int peer = peer_of(blocks[i]);
      if (runs.empty() || runs.back().peer != peer) runs.push_back({peer, static_cast<std::int32_t>(i), 0});
      ++runs.back().count;
    }
    std::rotate(runs.begin(), std::ranges::upper_bound(runs, rank_, {}, &block_run::peer), runs.end());
    return runs;
  }

  const topology& nodes_;
  algorithm scheme_;
  int rank_;
};

/// A pure function, so tests and the traffic query need no transport.
inline schedule make_schedule(const topology& nodes, algorithm scheme, int rank) {
  return schedule_builder(nodes, scheme, rank).build();
}

}  // namespace hmoe::detail
