// What the planners have in common: the steps that order a rank's choices, pass them on, and close the plan.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include <hmoe/detail/dispatch/move/hop_messages.hpp>
#include <hmoe/detail/dispatch/plan/packing.hpp>

namespace hmoe::detail {

/// The numbers of the lists that order a level's choices for one hop.
struct hop_lists {
  std::int32_t items = 0;
  std::int32_t results = 0;
};

/// One attempt at one plan.
template <class Backend>
class planner {
 public:
  /// The job's outcome has this rank's refusal, if it has one.
  planner(dispatch_parts<Backend>& all, Backend& backend, const transfer<Backend>& asked, planner_kind kind,
          bool windows)
      : parts(all),
        on(backend),
        job(asked),
        shape(all.shape),
        notes(&all.ledger.words()->notes),
        choices(all.ledger.with_placement_check(on, job.choices)),
        made(all.memory.free_plan()),
        raised_before_(all.errors.raised()) {
    const std::span<const std::int32_t> experts =
        parts.ledger.current_placement().experts_of(parts.ranks.rank());
    made->owner = parts.ranks.peers().current().object;
    made->number = parts.ranks.peers().current().number;
    made->name = mix(made->owner, made->number);
    made->captured = !shape.exact() && on.capturing();
    made->path = job.path;
    made->layout = parts.memory.bounds().layout(job.path, kind, windows, choices.most_tokens);
    made->tokens = choices.tokens;
    made->inbox_rows = shape.capacity(job.path, choices.most_tokens);
    made->experts.assign(experts.begin(), experts.end());
    made->counts_on_host = shape.exact() || Backend::host_can_read;
    lists.slots_per_rank = shape.slots;
    lists.of_slots = numbering_ = lists.add(nullptr, shape.all_slots(), false);
    if (of_tokens()) numbering_ = lists.add(nullptr, shape.ranks, true);
    if (job.outcome->refusal) known = problem_kind::refused;
  }

  dispatch_parts<Backend>& parts;
  Backend& on;
  const transfer<Backend>& job;
  const dispatch_shape& shape;
  plan_notes* const notes;
  plan_input choices;
  const std::shared_ptr<plan_storage> made;
  key_lists lists;  // of the level that is being passed on
  problem_kind known = problem_kind::none;

  const workspace& space() const { return parts.memory.space(); }
  bool of_tokens() const { return job.path == dispatch_path::tokens; }
  const std::int32_t* counts_of(std::int32_t list) const {
    return space().key_counts + lists.first_bin[list];
  }

  hop_lists add_lists(const std::int32_t* groups, std::int32_t group_count) {
    const std::int32_t items = lists.add(groups, group_count, true);
    return {items, shape.by_choice() ? lists.add(groups, group_count, false) : items};
  }
  /// Starts on the choices that a relay holds.
  void clear_lists() {
    lists = key_lists{};
    numbering_ = key_lists::none;
  }
  held_choices held() const {
    return {space().records,
            space().keys,
            space().ordinals,
            shape.k,
            lists.count,
            lists.merged,
            numbering_,
            made->layout.straight() ? space().inbound : nullptr,
            count_block{shape.slots, made->layout.hop_count}.words()};
  }

  auto ranking(std::int64_t items, const std::int32_t* live) const {
    const std::int64_t per_item = std::int64_t{shape.k} * lists.count;
    return limited(rank_keys(items * per_item, lists.bins, held(), space().ordinals, space().key_counts),
                   live, per_item);
  }

  /// Finds each of this rank's choices its slot, and ranks them in all the lists that have been added.
  template <class Pick>
  auto opening_steps(const Pick& pick) const {
    const clear_token_tables clear{of_tokens() && !shape.exact() ? made->inbox_rows * shape.k : 0,
                                   made->token_slots, made->token_weights};
    return std::tuple(each(clear.workers(), clear),
                      each(std::max<std::int64_t>(choices.size(), 1),
                           find_slots<Pick>{choices, pick, lists, space().records, space().keys, notes}),
                      ranking(choices.tokens, nullptr));
  }
  own_blocks blocks() const {
    return {counts_of(lists.of_slots),
            of_tokens() ? counts_of(numbering_) : nullptr,
            notes,
            {shape.slots},
            choices.tag,
            known};
  }

  inbox_cuts cuts() const {
    const auto narrow = [](std::int64_t rows) { return static_cast<std::int32_t>(rows); };
    return {space().cells,
            space().starts,
            notes,
            made->layout.planner == planner_kind::shared ? 1 : shape.ranks,
            narrow(std::ssize(made->experts)),
            parts.ranks.rank(),
            of_tokens(),
            narrow(of_tokens() ? 1 : shape.options.row_alignment),
            narrow(of_tokens() ? 0 : shape.options.rows_per_expert),
            narrow(shape.capacity(job.path, choices.most_tokens)),
            job.into_own_rows() ? narrow(std::min(job.rows.rows, limits::rows)) : INT32_MAX};
  }

  /// From the sources' count blocks, to where each one's rows start.
  template <class Blocks>
  auto cutting_steps(const Blocks& blocks) const {
    const inbox_cuts all = cuts();
    const read_cell<Blocks> cell{blocks, all.sources == 1 ? all.self : 0, choices.tag, notes,
                                 parts.ranks.halted()};
    return std::tuple(
        scan(all.cell_count(), by_cell<read_cell<Blocks>>{cell, all.sources, all.slots + 1, true}, all.cells),
        scan(all.slots, all, all.starts));
  }

  few_step<by_cell<close_plan>> closing_step(const inbox_cuts& all, bool tallies = true) const {
    const close_plan close{all,
                           choices,
                           made->head.offsets,
                           made->head.counts,
                           made->head.totals,
                           shape.exact() || job.outcome->refusal ? nullptr : parts.errors.status(),
                           tallies ? &parts.ledger.words()->tally : nullptr,
                           parts.ledger.rows_received() + (all.sources == 1 ? all.self : 0)};
    return few(by_cell<close_plan>{close, all.sources, all.slots + 1, true});
  }

  /// Gives the plan's problem, as far as the host can know it.
  problem read_back() const {
    if (!made->counts_on_host) return {};
    if constexpr (!Backend::host_can_read) {
      on.copy(parts.ledger.read_back(), made->block.data(), made->head.bytes);
      parts.ranks.wait_for_stream(on);
      std::memcpy(made->host_copy.data(), parts.ledger.read_back(), made->head.bytes);
    }
    if (shape.exact()) made->inbox_rows = made->host.totals->live_rows;
    return made->host.totals->verdict.found;
  }

  /// Whether the call ends here, on all ranks. With fixed sizes only bad arguments and unequal tags end it,
  /// since the ranks cannot go on together. `last_known` is the last kind of problem that they all know of.
  bool refuses(problem found, problem_kind last_known) const {
    if (!found.is_failure() || found.kind() > (shape.exact() ? last_known : problem_kind::other_tag))
      return false;
    job.outcome->refusal =
        parts.errors.describe_together(made->host.totals->verdict, job.outcome->refusal, choices.tag, 0);
    // The problem is thrown instead.
    store_release(&parts.errors.status()->raised, raised_before_);
    return true;
  }

  write_records packer(const hop_areas<Backend>& areas, hop_lists ordered) const {
    const hop_layout& layout = areas.layout();
    const int index = areas.index();
    const bool told = !layout.spaced && !areas.by_messages();
    const bool spaced_messages = layout.spaced && areas.by_messages();
    return {held(),
            ordered.items,
            ordered.results,
            parts.tables.hops[index].next,
            index == 0 ? nullptr : space().item_sources,
            parts.ranks.rank(),
            areas.records(access::writing),
            layout.spaced ? packet_starts{} : made->head.sent.items(index),
            spaced_messages ? packet_starts{} : made->head.sent.results(index),
            told ? space().told_starts : nullptr,
            layout.results_stay ? parts.routes.most_peers : 0,
            layout.kind,
            index == 0 && shape.by_choice(),
            parts.ranks.halted(),
            &notes->too_large,
            made->levels[index].onward,
            made->levels[index].terms};
  }

  arrived_items arrivals(const hop_areas<Backend>& areas) const {
    const hop_layout& layout = areas.layout();
    const plan_level& level = made->levels[areas.index() + 1];
    return {
        areas.records(access::reading),
        made->head.arrived.items(areas.index()),
        areas.by_messages() && !layout.spaced ? made->head.arrived.results(areas.index()) : packet_starts{},
        static_cast<std::int32_t>(areas.peers().upstream.size()),
        shape.k,
        layout.spaced,
        layout.kind == hop_kind::leave,
        shape.by_choice(),
        level.sources,
        level.returns,
        parts.ranks.halted()};
  }

  /// Gives the lists of the next hop, if the plan has one, and the steps that hold and rank what this one has
  /// brought.
  auto relay_steps(const hop_areas<Backend>& areas) {
    const int next = areas.index() + 1;
    const plan_level& level = made->levels[next];
    clear_lists();
    const hop_lists ordered = next < made->layout.hop_count
                                  ? add_lists(parts.tables.hops[next].next, parts.routes.most_peers)
                                  : hop_lists{};
    const hold_arrival hold{arrivals(areas), lists, space().records, space().keys, space().item_sources};
    return std::pair(ordered, std::tuple(limited(each(level.items * shape.k, hold), level.live, shape.k),
                                         ranking(level.items, level.live)));
  }

  inbox_addresses inbox() const {
    return {cuts(),
            &made->head.totals->inbox_failed,
            made->layout.straight() ? parts.tables.local_index : nullptr,
            shape.k,
            made->last_level().onward,
            made->token_slots,
            made->token_weights};
  }

 private:
  std::int32_t numbering_ = key_lists::none;
  std::uint64_t raised_before_;
};

}  // namespace hmoe::detail
