// Schedules are data, so all ranks' can be run here on labels, with no transport.
#pragma once

#include <numeric>
#include <utility>
#include <vector>

#include <hmoe/detail/all_to_all/schedule.hpp>

namespace hmoe::test {

/// A block's source times the number of ranks, plus its destination.
using labels = std::vector<std::int32_t>;

inline labels reordered(const labels& held, const std::vector<std::int32_t>& order) {
  labels moved = held;
  for (std::size_t i = 0; i < order.size(); ++i) moved[i] = held[order[i]];
  return moved;
}

struct dry_run {
  std::vector<labels> first_rank;  // before and after each stage's messages
  std::int64_t network_messages = 0;
  std::int64_t unmatched = 0;
  std::int64_t misplaced = 0;

  dry_run(const topology& nodes, algorithm scheme) {
    const int ranks = nodes.ranks();
    std::vector<detail::schedule> schedules;
    std::vector<labels> held(ranks, labels(ranks));
    for (int rank = 0; rank < ranks; ++rank) {
      schedules.push_back(detail::make_schedule(nodes, scheme, rank));
      std::iota(held[rank].begin(), held[rank].end(), rank * ranks);
    }
    for (std::size_t stage = 0; stage < schedules[0].stages.size(); ++stage)
      run_stage(nodes, schedules, stage, held);
    for (int rank = 0; rank < ranks; ++rank) {
      const labels arrived = reordered(held[rank], schedules[rank].final_order);
      for (int source = 0; source < ranks; ++source)
        misplaced += arrived.at(source) != source * ranks + rank ? 1 : 0;
    }
  }

  void run_stage(const topology& nodes, const std::vector<detail::schedule>& schedules, std::size_t stage,
                 std::vector<labels>& held) {
    const int ranks = nodes.ranks();
    std::vector<detail::block_run> sends(std::int64_t{ranks} * ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      held[rank] = reordered(held[rank], schedules[rank].stages[stage].order);
      for (const detail::block_run& run : schedules[rank].stages[stage].sends) {
        sends[rank * ranks + run.peer] = run;
        ++unmatched;
        network_messages += nodes.node_of(rank) != nodes.node_of(run.peer) ? 1 : 0;
      }
    }
    first_rank.push_back(held[0]);
    std::vector<labels> next(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      next[rank].assign(schedules[rank].stages[stage].blocks_after, -1);
      for (const detail::block_run& run : schedules[rank].stages[stage].receives) {
        const detail::block_run sent = std::exchange(sends[run.peer * ranks + rank], {});
        unmatched += sent.count == run.count ? -1 : 1;
        if (sent.count == run.count)
          std::copy_n(held[run.peer].begin() + sent.first, run.count, next[rank].begin() + run.first);
      }
    }
    held = std::move(next);
    first_rank.push_back(held[0]);
  }
};

}  // namespace hmoe::test
