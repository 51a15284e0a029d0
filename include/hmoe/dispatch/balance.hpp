/// @file
/// Placements made from measured loads: replicas that last, and shadows of one step's hottest experts.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/values/definitions.hpp>
#include <hmoe/dispatch/balance_options.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe {

/// Each rank's load, when an expert's load is split equally among its slots. Local; allocates.
HMOE_DETAIL_INLINE std::vector<double> rank_loads(std::span<const double> expert_loads,
                                                  const placement& table);

/// Replicates hot experts and spreads the slots so that the busiest rank's load (see `rank_loads`) is low,
/// and with `min_replicas` at 1 never above that of DeepSeek's EPLB. A rank holds an expert twice only if it
/// has more slots than there are experts for it, or if no other table was found that is as even as EPLB's.
/// Ranks' numbers of slots differ by at most one.
///
/// `expert_loads` are summed over all ranks, in any unit. Local, and allocates; equal arguments give every
/// rank the same table.
HMOE_DETAIL_INLINE placement balanced_placement(std::span<const double> expert_loads, const topology& nodes,
                                                const balance_options& options = {});

/// As `balanced_placement`, but changes few of the slots of `current`, and leaves the rest in their places.
/// It stops once the busiest rank has at most `options.tolerance` more than in a table made from scratch, or
/// when further moves gain little; `report`, if given, says which. `current` may have any number of slots on
/// a rank, such as none on a new one. Local; allocates.
HMOE_DETAIL_INLINE placement rebalanced_placement(std::span<const double> expert_loads, const topology& nodes,
                                                  const placement& current,
                                                  const balance_options& options = {},
                                                  rebalance_report* report = nullptr);

/// The slots of `to` whose rank lacks that expert in `from`: how many experts' weights `move_experts` sends
/// between ranks. Local; allocates.
HMOE_DETAIL_INLINE std::int64_t experts_to_move(const placement& from, const placement& to);

/// Copies experts from the busiest ranks to the few emptiest, nearest first, so that this step's time is
/// least:
///
///     (the busiest rank's rows) x (a row's work and transfers) + n x (an expert's weight transfers)
///
/// n is the most copies that one rank sends or receives. The table is for `plan`, which shares an expert's
/// rows so as to level the ranks. No choice beats the mean load, so an even load gives `base` back. Each rank
/// keeps its slots of `base`, in order, and then has its shadows, in rising order.
///
/// `expert_loads` are this step's rows, summed over all ranks. Local, and allocates; equal arguments give
/// every rank the same table.
HMOE_DETAIL_INLINE placement shadowed_placement(std::span<const double> expert_loads, const placement& base,
                                                const shadow_options& options);

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/placement/balance_impl.hpp>
#endif
