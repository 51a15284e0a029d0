// The carried planner: each hop's packets take the routing along with the rows, so a step is one trip.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>

#include <hmoe/detail/dispatch/move/outward.hpp>
#include <hmoe/detail/dispatch/plan/carried/packets.hpp>
#include <hmoe/detail/dispatch/plan/planner.hpp>

namespace hmoe::detail {

/// Gives the job's outcome its plan, and an inbox with room for it. If there is no memory for that, the plan
/// becomes one that has overflowed, since no other rank is waiting to hear of it.
template <class Backend>
void adopt_uncounted_plan(planner<Backend>& steps, transfer<Backend>& job) {
  buffers<Backend>& memory = steps.parts.memory;
  try {
    const room needed = room::for_level(0, steps.made->inbox_rows, false);
    if (!memory.held().holds(needed)) memory.growing(job.outcome->buffer, [&] { memory.grow_alone(needed); });
    memory.enlarge(job.outcome->buffer, steps.made->inbox_rows);
  } catch (const error& failure) {
    if (failure.code() != errc::out_of_memory) throw;
    inbox_cuts without = steps.cuts();
    without.room = 0;
    without.lack_of_room = problem_kind::no_memory;
    run(steps.on, steps.closing_step(without, false));
    steps.read_back();
  }
  job.deliver(steps.made);
}

template <class Backend>
class carried_planner {
 public:
  carried_planner(dispatch_parts<Backend>& parts, Backend& on, const transfer<Backend>& job, bool windows)
      : job_(job),
        steps_(parts, on, job_, planner_kind::carried, windows),
        plan_(*steps_.made),
        parts_(parts) {}

  /// Gives false, on all ranks, if some source's step is too large. Otherwise the job's outcome has a plan
  /// and its inbox, or a refusal.
  bool dispatch() {
    if (plan_.tokens > plan_.layout.room.tokens) {
      steps_.known = std::min(steps_.known, problem_kind::too_large);
      plan_.tokens = steps_.choices.tokens = 0;
    }
    steps_.choices.first_row = job_.sent_rows().data;
    steps_.choices.first_row_bytes = job_.sent_rows().columns;
    plan_.lay_out(parts_.shape);
    job_.plan = &plan_;
    const int hops = plan_.layout.hop_count;
    auto [ordered, opening] = open();
    for (int index = 0; index < hops; ++index) {
      if (index > 0) ordered = relay(index);
      cross(index, ordered, index == 0 ? std::optional(opening) : std::nullopt);
    }

    const problem found = steps_.read_back();
    if (steps_.refuses(found, problem_kind::bad_id) || job_.outcome->refusal) return true;
    if (found.kind() == problem_kind::too_large) return false;
    if (plan_.counts_on_host) plan_.note_live_items();
    adopt_uncounted_plan(steps_, job_);
    outward_mover(parts_, steps_.on, job_)
        .fill_inbox(form(hops - 1), place_arrival{steps_.arrivals(areas(hops - 1)), steps_.inbox()});
    return true;
  }

 private:
  packet_form form(int index) const {
    return {.prefix_bytes = first_prefix_bytes(parts_.shape, plan_.layout.way->hops[index].most_blocks),
            .record_bytes = parts_.shape.record_bytes,
            .row_bytes = job_.wire_bytes()};
  }
  hop_areas<Backend> areas(int index) const { return {parts_, plan_, index, form(index)}; }

  auto counting_step(int index, hop_lists ordered) const {
    const packet_counts& sent = plan_.head.sent;
    return scan(2 * sent.peers,
                count_sent{steps_.counts_of(ordered.items), steps_.counts_of(ordered.results), sent.peers,
                           steps_.notes},
                sent.of_hop(index));
  }

  /// Gives the first hop's lists, and the steps that order them.
  auto open() {
    const rank_routes& routes = parts_.routes;
    const source_room& room = plan_.layout.room;
    const slot_map& map = parts_.ledger.map();
    const hop_lists ordered = steps_.add_lists(parts_.tables.hops[0].next, routes.most_peers);
    // Most steps are too small to need the checks.
    const std::int64_t choices = steps_.choices.size();
    const std::int32_t ranks =
        limits_each_rank(plan_.layout, map.replica_count > 0) && !room.fits(plan_.tokens, choices, 1)
            ? map.ranks
            : 0;
    const std::int32_t nodes =
        routes.hops() > 1 && choices > room.choices(routes.roles.lanes) ? routes.roles.nodes : 0;
    const auto count_by = [&](const std::int32_t* groups, std::int32_t count) {
      return count == 0 ? nullptr : steps_.counts_of(steps_.lists.add(groups, count, false));
    };
    const check_room check{room,
                           plan_.tokens,
                           ranks,
                           count_by(nullptr, ranks),
                           count_by(map.node_of, nodes),
                           parts_.tables.node_size,
                           steps_.notes};
    own_ = steps_.blocks();
    return std::pair(ordered,
                     std::tuple_cat(steps_.opening_steps(nearest_replica{map, parts_.ranks.rank()}),
                                    std::tuple(few(ranks + nodes, check), counting_step(0, ordered))));
  }

  hop_lists relay(int index) {
    const auto [ordered, holding] = steps_.relay_steps(areas(index - 1));
    run_all(steps_.on, holding, std::tuple(counting_step(index, ordered)));
    return ordered;
  }

  template <class Steps>
  void cross(int index, hop_lists ordered, const std::optional<Steps>& opening) {
    Backend& on = steps_.on;
    const hop_areas<Backend> here = areas(index);
    const hop_tables& tables = parts_.tables.hops[index];
    const std::int32_t* const halted = parts_.ranks.halted();
    const count_block block{parts_.shape.slots};
    const int before = std::max(index - 1, 0);
    const pass_block pass{own_,
                          {areas(before).headers(access::reading), tables.blocks_from, block},
                          {here.headers(access::writing), tables.blocks_to, block},
                          index == 0,
                          halted};
    const write_header header{pass.to.headers, plan_.head.sent.items(index), plan_.head.sent.results(index),
                              here.form(),     parts_.ranks.peers().tag(),   halted};
    const auto prefixes = both(
        few(std::ssize(here.peers().downstream), header),
        few(by_cell<pass_block>{pass, std::ssize(here.peers().blocks_to), parts_.shape.slots + 1, false}));

    const packet_counts& arrived = plan_.head.arrived;
    const row_places headers = here.headers(access::reading);
    const auto count =
        std::tuple(scan(2 * arrived.peers,
                        count_arrived{headers, static_cast<std::int32_t>(here.peers().upstream.size()),
                                      arrived.peers, halted},
                        arrived.of_hop(index)));
    const auto close =
        std::tuple_cat(steps_.cutting_steps(packet_blocks{headers, parts_.tables.arrivals, block}),
                       std::tuple(steps_.closing_step(steps_.cuts())));
    const auto fill = [&](const auto&... afterwards) {
      outward_mover(parts_, on, job_)
          .fill_packets(here, form(before),
                        after_steps<write_records, Steps>{steps_.packer(here, ordered), opening},
                        meanwhile(prefixes), afterwards...);
    };
    if (!here.by_messages()) return std::apply(fill, std::tuple_cat(here.barrier_steps(), count, close));
    hop_messages messages(here, on, parts_.shape.exact() ? message_sizes::headers : message_sizes::padded);
    fill(messages.open());
    messages.exchange();
    if (index + 1 < plan_.layout.hop_count)
      run_all(on, std::tuple(messages.close()), count);
    else
      run_all(on, std::tuple(messages.close()), count, close);
  }

  transfer<Backend> job_;
  planner<Backend> steps_;
  plan_storage& plan_;
  dispatch_parts<Backend>& parts_;
  own_blocks own_{};
};

}  // namespace hmoe::detail
