// How level a table of replicas could make the ranks, and how level a plan does.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/ranks.hpp"

namespace hmoe::test {

/// The optimum of the linear program that splits each expert's load among its slots so that the busiest rank
/// has least. Its dual has a corner for each set of ranks: they must share the experts that only they hold.
inline double best_busiest_load(std::span<const std::int32_t> ids, const placement& table) {
  std::vector<unsigned> holders(table.experts());
  for (int rank = 0; rank < table.ranks(); ++rank) {
    for (const std::int32_t expert : table.experts_of(rank)) holders[expert] |= 1U << rank;
  }
  std::vector<double> loads(table.experts());
  for (const std::int32_t id : ids) ++loads[id];
  double best = 0;
  for (unsigned set = 1; set < 1U << table.ranks(); ++set) {
    double confined = 0;
    for (std::size_t expert = 0; expert < loads.size(); ++expert)
      confined += (holders[expert] & ~set) == 0 ? loads[expert] : 0;
    best = std::max(best, confined / std::popcount(set));
  }
  return best;
}

/// Plans steps of `step_tokens`, which the ranks share equally. Gives how much more the busiest rank has than
/// it need, as a part of the mean load, averaged over the steps.
inline double excess_over_best(std::span<const std::int32_t> ids, int k, int step_tokens,
                               const placement& table, const topology& nodes) {
  const int ranks = table.ranks(), tokens = step_tokens / ranks, step_ids = step_tokens * k;
  const std::int64_t steps = std::ssize(ids) / step_ids;
  std::vector<std::vector<std::int64_t>> rows(steps, std::vector<std::int64_t>(ranks));
  on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world,
                                      {.experts = table.experts(),
                                       .top_k = k,
                                       .hidden = 1,
                                       .max_tokens = tokens,
                                       .spare_slots = static_cast<int>(table.experts()),
                                       .exchange = {.topology = nodes}});
    moe.set_placement(table);
    const array<float> weights(exec, std::int64_t{tokens} * k);
    const array<std::int32_t> all(exec, std::vector(ids.begin(), ids.end()));
    for (std::int64_t step = 0; step < steps; ++step)
      rows[step][world.rank()] =
          moe.plan(routing{all.matrix(k).slice((step * ranks + world.rank()) * tokens, tokens),
                           weights.matrix(k)})
              .inbox_rows();
  });
  double excess = 0;
  for (std::int64_t step = 0; step < steps; ++step) {
    EXPECT_EQ(std::reduce(rows[step].begin(), rows[step].end()), step_ids);
    excess += static_cast<double>(std::ranges::max(rows[step])) -
              best_busiest_load(ids.subspan(step * step_ids, step_ids), table);
  }
  return excess * ranks / step_ids / static_cast<double>(steps);
}

}  // namespace hmoe::test
