// The counted planner: the ranks agree on every size, make room, and only then pass the records along the
// hops.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include <hmoe/detail/dispatch/plan/counted/counts.hpp>
#include <hmoe/detail/dispatch/plan/counted/levelling.hpp>
#include <hmoe/detail/dispatch/plan/counted/load_sums.hpp>
#include <hmoe/detail/dispatch/plan/planner.hpp>

namespace hmoe::detail {

/// Makes room for this rank's own tokens, and for `items` more. If it cannot, the job becomes a refusal.
template <class Backend>
void hold_tokens(dispatch_parts<Backend>& parts, transfer<Backend>& job, std::int64_t items = 0) {
  try {
    parts.memory.grow_alone({{job.choices.tokens, items}});
  } catch (const error& failure) {
    if (parts.ranks.peers().poisoned()) throw;
    job.outcome->refusal = failure;
    job.choices = no_choices(parts.shape, job.choices.most_tokens);
  }
}

template <class Backend>
class counted_planner {
 public:
  /// Part of a collective call. Gives null if the job's outcome has a refusal.
  static std::shared_ptr<plan_storage> make(dispatch_parts<Backend>& parts, Backend& on,
                                            transfer<Backend> job) {
    hold_tokens(parts, job);
    while (true) {
      std::optional<room> needed;
      if (std::shared_ptr<plan_storage> made = counted_planner(parts, on, job).attempt(needed); !needed)
        return made;
      if (!grow(parts, *needed, *job.outcome)) return nullptr;
    }
  }

 private:
  counted_planner(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job)
      : steps_(parts, on, job, planner_kind::counted, parts.memory.windows()),
        parts_(parts),
        on_(on),
        plan_(*steps_.made),
        hops_(plan_.layout.hop_count),
        outbound_{steps_.space().outbound, {parts.shape.slots, hops_}},
        inbound_{steps_.space().inbound, outbound_.block} {}

  static bool grow(dispatch_parts<Backend>& parts, const room& needed, call_outcome& outcome) {
    std::optional<error> failure;
    parts.memory.growing(outcome.buffer, [&] { failure = parts.memory.grow_together(needed, true); });
    if (!failure) return true;
    const std::vector<std::int64_t> rows = gather(parts.ranks.peers(), needed[room::inbox]);
    const auto most = std::ranges::max_element(rows);
    outcome.refusal =
        error(failure->code(),
              text("the buffers cannot grow for a plan that brings ", *most, " rows to ",
                   name_ranks({static_cast<int>(most - rows.begin())}, parts.ranks.nodes()), ": ",
                   cause_of(*failure), " Nothing has moved, and smaller plans still work."),
              failure->native_code());
    return false;
  }

  /// Sets `needed`, on all ranks, if any rank's buffers must grow first.
  std::shared_ptr<plan_storage> attempt(std::optional<room>& needed) {
    const bool alone = parts_.shape.ranks == 1;
    if (alone || !parts_.shape.exact()) plan_.lay_out(parts_.shape);
    const levelled_replica pick = level();
    if (alone)
      plan_alone(pick);
    else
      count(pick);
    const problem found = steps_.read_back();
    if (steps_.refuses(found, problem_kind::few_own_rows)) return nullptr;
    if (parts_.shape.exact()) {
      for (int index = 0; index < hops_; ++index) {
        plan_.layout.hops[index].sent = plan_.host.sent.total(index);
        plan_.layout.hops[index].arrived = plan_.host.arrived.total(index);
      }
      const room rows = room::for_plan(plan_.layout, plan_.tokens, plan_.inbox_rows);
      if (found.kind() == problem_kind::must_grow) {
        needed = rows;
        return nullptr;
      }
      // A lone rank's plan is complete already.
      if (!parts_.memory.held().holds(rows) && !grow(parts_, rows, *steps_.job.outcome)) return nullptr;
      plan_.lay_out(parts_.shape);
    }
    if (plan_.counts_on_host) plan_.note_live_items();
    if (!alone) pass_records();
    return steps_.job.outcome->refusal ? nullptr : steps_.made;
  }

  levelled_replica level() {
    const workspace& space = steps_.space();
    const nearest_replica nearest{parts_.ledger.map(), parts_.ranks.rank()};
    const replica_loads loads{nearest.map, space.load_totals, space.rank_loads, space.quotas};
    if (nearest.map.replica_count > 0) {
      const std::int32_t cells = load_cell::of(nearest.map, nearest.map.replica_count);
      run(on_, few(cells, fill_with<std::int32_t>{space.loads_before, 0}),
          rank_keys(steps_.choices.size(), cells, load_cell{steps_.choices, nearest}, space.ordinals,
                    space.load_totals));
      if (parts_.shape.ranks > 1) add_up_loads(parts_, on_, cells);
      level_replicas(on_, loads);
    }
    return {nearest, loads, space.loads_before, space.ordinals};
  }

  void plan_alone(const levelled_replica& pick) {
    run_all(on_, steps_.opening_steps(pick), steps_.cutting_steps(steps_.blocks()),
            std::tuple(steps_.closing_step(steps_.cuts()),
                       each(steps_.choices.size(), place_held{steps_.held(), steps_.inbox()})));
  }

  void count(const levelled_replica& pick) {
    const workspace& space = steps_.space();
    const std::int32_t ranks = parts_.shape.ranks;
    const std::int32_t* const halted = parts_.ranks.halted();
    const packet_counts sizes{space.packet_sizes, plan_.head.arrived.peers};
    write_request request{steps_.blocks(), outbound_, {}};
    add_counts departures{outbound_, {}, {}, outbound_.block.words(), 1, nullptr, nullptr};
    add_counts arrivals{inbound_, {}, {}, 1, sizes.peers, steps_.notes, halted};
    write_reply reply{steps_.cuts(),        outbound_,    plan_.head.arrived,      {}, parts_.shape.exact(),
                      parts_.memory.held(), plan_.tokens, plan_.layout.straight(), {}, {}};
    count_expected expected{inbound_, {}, {}, sizes.peers, space.told_starts, halted};
    for (int index = 0; index < hops_; ++index) {
      const hop_tables& tables = parts_.tables.hops[index];
      const hop_lists ordered = steps_.add_lists(tables.holder, ranks);
      if (index == 0) first_lists_ = ordered;
      request.arriving[index][0] = steps_.counts_of(ordered.items);
      request.arriving[index][1] = steps_.counts_of(ordered.results);
      departures.peers[index] = tables.relay;
      departures.totals[index] = &outbound_.other(0, index, 0);
      arrivals.peers[index] = tables.via;
      arrivals.totals[index] = sizes.of_hop(index);
      reply.upstream[index] = tables.upstream;
      reply.kinds[index] = plan_.layout.hops[index].kind;
      reply.results_stay[index] = plan_.layout.hops[index].results_stay;
      expected.downstream[index] = tables.downstream;
      expected.downstream_count[index] =
          static_cast<std::int32_t>(plan_.layout.way->hops[index].downstream.size());
    }
    const auto by_rank = [&]<class Body>(const Body& body, std::int32_t columns) {
      return few(by_cell<Body>{body, ranks, columns, false});
    };
    const std::int64_t packets = std::int64_t{hops_} * sizes.per_hop();
    const bool last_in_window = hops_ > 0 && plan_.layout.hops[hops_ - 1].kind != hop_kind::messages;
    const auto asking = std::tuple_cat(steps_.opening_steps(pick),
                                       std::tuple(both(few(packets, fill_with<std::int32_t>{sizes.sums, 0}),
                                                       by_rank(request, parts_.shape.slots + 1)),
                                                  few(std::int64_t{ranks} * hops_, departures)));
    const auto answering =
        std::tuple_cat(std::tuple(few(std::int64_t{ranks} * hops_, arrivals),
                                  scan(packets, read_from{sizes.sums}, plan_.head.arrived.sums)),
                       steps_.cutting_steps(inbound_), std::tuple(by_rank(reply, outbound_.block.words())));
    const auto closing =
        std::tuple(both(few(hops_, note_live_items{plan_.head.arrived, outbound_,
                                                   last_in_window ? hops_ - 1 : -1, plan_.head.totals}),
                        few(ranks, read_reply{inbound_, steps_.notes, halted})),
                   scan(packets, expected, plan_.head.sent.sums), steps_.closing_step(steps_.cuts()));
    if (!parts_.dense.sends_messages(outbound_.block.bytes())) {
      const auto post = parts_.dense.posting_steps(outbound_.words, inbound_.words, outbound_.block.words());
      return run_all(on_, asking, post, answering, post, closing);
    }
    run_all(on_, asking);
    send_blocks();
    run_all(on_, answering);
    send_blocks();
    run_all(on_, closing);
  }

  void send_blocks() {
    parts_.dense.all_to_all(on_, reinterpret_cast<const std::byte*>(outbound_.words),
                            reinterpret_cast<std::byte*>(inbound_.words), outbound_.block.bytes());
  }

  void pass_records() {
    const std::int32_t k = parts_.shape.k;
    const auto by_choice = [&](int index, const auto& body) {
      const plan_level& level = plan_.levels[index];
      return limited(each(level.items * k, body), level.live, k);
    };
    hop_lists ordered = first_lists_;
    for (int index = 0; index < hops_; ++index) {
      const hop_areas areas(parts_, plan_, index, {.record_bytes = parts_.shape.record_bytes});
      run_all(on_, std::tuple(by_choice(index, steps_.packer(areas, ordered))), areas.barrier_steps());
      if (areas.by_messages())
        hop_messages(areas, on_, parts_.shape.exact() ? message_sizes::counts : message_sizes::padded)
            .exchange();
      if (index + 1 == hops_ && !plan_.layout.straight())
        return run(on_, by_choice(hops_, place_arrival{steps_.arrivals(areas), steps_.inbox()}));
      const auto [next, holding] = steps_.relay_steps(areas);
      run_all(on_, holding);
      ordered = next;
    }
    if constexpr (!Backend::windows_cross_links)
      run(on_, by_choice(hops_, place_held{steps_.held(), steps_.inbox()}));
  }

  planner<Backend> steps_;
  dispatch_parts<Backend>& parts_;
  Backend& on_;
  plan_storage& plan_;
  int hops_;
  rank_blocks outbound_;
  rank_blocks inbound_;
  hop_lists first_lists_;
};

}  // namespace hmoe::detail
