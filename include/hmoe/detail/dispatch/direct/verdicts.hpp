// Carries the verdicts of a direct plan back with its rows, so that every rank hears of every other's.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/direct/plan.hpp>

namespace hmoe::detail {

/// Once, between two hops: merges the verdicts that have come, and passes the result on.
struct pass_verdicts {
  region_table regions;
  const std::int32_t* halted;
  const direct_totals* plan;
  direct_state* state;
  bool is_first = false;
  region_range heard{};
  region_range told{};
  bool is_last = false;
  plan_status* status = nullptr;  // null if the host will throw instead

  HMOE_HOST_DEVICE returned_verdict& in(std::int32_t region) const {
    return reinterpret_cast<return_header*>(regions.start(region))->verdict;
  }

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    if (is_set(halted)) return;
    returned_verdict all = is_first ? plan->own_verdict : state->verdict;
    for (std::int32_t i = 0; i < heard.count; ++i) all.merge(in(heard.first + i));
    for (std::int32_t i = 0; i < told.count; ++i) in(told.first + i) = all;
    state->verdict = all;
    if (is_last) conclude(all);
  }

  HMOE_HOST_DEVICE void conclude(const returned_verdict& all) const {
    plan_verdict verdict = plan->verdict;
    verdict.refusing_rank = all.refusing_rank;
    verdict.overflowing_rank = all.overflowing_rank;
    verdict.rows_needed = all.rows_needed;
    verdict.rank_with_other_tag = all.rank_with_other_tag;
    verdict.rank_with_other_routing = all.rank_with_other_routing;
    verdict.stale_graph = false;  // the plan has said so already
    state->conclusion = verdict;
    state->ranks_differ = all.rank_with_other_tag != unset || all.rank_with_other_routing != unset ? 1 : 0;
    if (status != nullptr) status->raise_if_failed(verdict);
  }
};

}  // namespace hmoe::detail
