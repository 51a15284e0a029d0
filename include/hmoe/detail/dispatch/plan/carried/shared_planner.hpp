// The plan of a batch that all ranks share. Every rank has the whole routing, so each works out all it needs
// alone.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

#include <hmoe/detail/dispatch/plan/carried/planner.hpp>

namespace hmoe::detail {

/// The rows in which a shared batch's sums make their hops.
struct shared_rows {
  shared_roles roles;
  const std::int32_t* node_of;
  const std::int32_t* local_index;
  std::int32_t results_per_token;
  std::int32_t rows_per_giver;  // in a lane's window; 0 for messages, each of which is numbered from 0

  /// The downstream peer whose sum at this level has this owner's rows. At the last level, 0 stands for the
  /// inbox.
  HMOE_HOST_DEVICE std::int32_t giver(int level, std::int32_t token, std::int32_t owner) const {
    if (owner < 0) return no_peer;
    if (level == roles.hop_count) return owner == roles.self ? 0 : no_peer;
    return roles.giver(roles.hops[level], token, node_of[owner], local_index[owner]);
  }
  /// `from` is the giver's local index, and `j` the number of the choice.
  HMOE_HOST_DEVICE std::int32_t row(int hop, std::int32_t token, std::int32_t j, std::int32_t from) const {
    return token / roles.spacing(roles.hops[hop]) * results_per_token + (results_per_token > 1 ? j : 0) +
           (roles.hops[hop] == shared_hop::to_lanes ? from * rows_per_giver : 0);
  }
};

/// By choice.
struct place_shared {
  held_choices held;
  inbox_addresses inbox;
  shared_rows rows;
  divisor tokens_at_once;
  bool by_choice;
  plan_totals* totals;
  packet_counts negated_rows;  // not a scan: how far the sums for each upstream peer reach
  address* terms[most_hops];
  address* returns[most_hops];

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto [number, j] = split_index(i, held.k);
    const std::int32_t token = split_index(number, tokens_at_once).rest;
    const choice_record choice = held.record(i);
    for (int level = 0; level <= rows.roles.hop_count; ++level) {
      const std::int32_t from = rows.giver(level, token, choice.owner);
      std::int32_t lead = j;
      bool any = from != no_peer;
      for (std::int32_t other = held.k - 1; other >= 0 && !by_choice; --other) {
        const std::int32_t giver = rows.giver(level, token, held.records[i - j + other].owner);
        lead = giver == from ? other : lead;
        any |= giver != no_peer;
      }
      if (level > 0 && (by_choice || j == 0))
        returns[level - 1][by_choice ? i : number] = any ? sum_address(level - 1, token, j) : address{};
      if (level == rows.roles.hop_count) break;
      const address term = lead == j ? address{from, rows.row(level, token, j, from),
                                               level == 0 && by_choice ? choice.weight : 1}
                                     : address{address::merged, lead};
      terms[level][i] = from != no_peer
                            ? term
                            : address{level == 0 && !choice.has_owner() ? choice.owner : +address::nowhere};
    }
    inbox.place(i, j, choice.owner == rows.roles.self ? choice : choice_record{}, 0, 0, 0);
    const std::uint64_t print =
        mix(mix(i, std::int64_t{choice.owner} << 32 | choice.slot), bits_as<std::uint32_t>(choice.weight));
    if (choice.has_owner())
      atomic_add(&totals->prints.words[batch_prints::routing], static_cast<std::uint32_t>(print));
  }

  HMOE_HOST_DEVICE address sum_address(int hop, std::int32_t token, std::int32_t j) const {
    const address at{rows.roles.taker(rows.roles.hops[hop], token), rows.row(hop, token, j, rows.roles.lane)};
    if (negated_rows.sums != nullptr) atomic_min(&negated_rows.of_hop(hop)[at.target], -1 - at.row);
    return at;
  }
};

/// Gives the job's outcome a plan, and unless it has a refusal, an inbox with the rows.
template <class Backend>
void dispatch_shared_batch(dispatch_parts<Backend>& parts, Backend& on, transfer<Backend> job, bool windows) {
  planner<Backend> steps(parts, on, job, planner_kind::shared, windows);
  plan_storage& plan = *steps.made;
  plan.lay_out(parts.shape);
  job.plan = &plan;
  const int hops = plan.layout.hop_count;
  const bool sizes_in_headers = parts.shape.exact() && (!windows || parts.routes.roles.nodes > 1);
  const auto tables = [&] {
    place_shared place{
        steps.held(),
        steps.inbox(),
        {parts.routes.roles, parts.ledger.map().node_of, parts.tables.local_index,
         parts.shape.results_per_item(),
         static_cast<std::int32_t>(windows ? plan.layout.hops[hops - 1].room_sent.results : 0)},
        std::max<std::int64_t>(plan.layout.room.tokens, 1),
        parts.shape.by_choice(),
        plan.head.totals,
        sizes_in_headers ? plan.head.arrived : packet_counts{},
        {},
        {}};
    for (int index = 0; index < hops; ++index) {
      place.terms[index] = plan.levels[index].terms;
      place.returns[index] = plan.levels[index + 1].returns;
    }
    const batch_prints prints{
        {static_cast<std::uint32_t>(job.choices.tag), static_cast<std::uint32_t>(plan.tokens)}};
    return std::tuple_cat(std::tuple(both(few(1, fill_with<batch_prints>{&plan.head.totals->prints, prints}),
                                          few(sizes_in_headers ? hops * plan.head.arrived.per_hop() : 0,
                                              fill_with<std::int32_t>{plan.head.arrived.sums, 0})),
                                     each(steps.choices.size(), place)),
                          outward_mover(parts, on, job).sampling_steps());
  };
  run_all(on, steps.opening_steps(nearest_replica{parts.ledger.map(), every_rank}),
          steps.cutting_steps(steps.blocks()), std::tuple(steps.closing_step(steps.cuts())), tables());
  steps.read_back();
  if (job.outcome->refusal) {
    job.outcome->made = hmoe::plan(steps.made);
    return;
  }
  const std::int64_t rows = plan.inbox_rows;
  adopt_uncounted_plan(steps, job);
  // An inbox that could not be had leaves the addresses wrong.
  if (plan.inbox_rows != rows) run_all(on, tables());
  outward_mover(parts, on, job).fill_inbox({});
}

}  // namespace hmoe::detail
