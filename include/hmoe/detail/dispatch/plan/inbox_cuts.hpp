// From the sources' count blocks to the rows of this rank's inbox, and the end of a plan.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/plan/ordering.hpp>

namespace hmoe::detail {

/// A cell is one source's rows for one slot. After the slots comes a column of each source's tokens. As a
/// functor to scan, it gives each slot's rows with their padding.
struct inbox_cuts {
  std::int32_t* cells;   // [column][source], as a scan
  std::int32_t* starts;  // by slot
  plan_notes* notes;
  std::int32_t sources;
  std::int32_t slots;  // of this rank
  std::int32_t self;
  bool of_tokens;
  std::int32_t row_alignment;
  std::int32_t rows_per_expert;
  std::int32_t capacity;
  // A second limit, and what it means to pass it.
  std::int32_t room = INT32_MAX;
  problem_kind lack_of_room = problem_kind::few_own_rows;

  HMOE_HOST_DEVICE std::int64_t cell_count() const { return (slots + std::int64_t{1}) * sources; }
  /// The rows of a column that come from earlier sources.
  HMOE_HOST_DEVICE std::int32_t before(std::int64_t column, std::int64_t source) const {
    return cells[column * sources + source] - cells[column * sources];
  }
  HMOE_HOST_DEVICE std::int32_t first_row(std::int32_t slot, std::int64_t source) const {
    const std::int32_t start = starts[slot];
    return saturating_add{}(of_tokens ? 0 : start, before(of_tokens ? slots : slot, source));
  }

  /// Too many for `rows_per_expert` count as more than any inbox holds.
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t slot) const {
    const std::int32_t rows = before(slot, sources);
    if (rows_per_expert == 0)
      return row_alignment == 1
                 ? rows
                 : static_cast<std::int32_t>(smaller<std::int64_t>(round_up(rows, row_alignment), INT32_MAX));
    if (rows <= rows_per_expert) return rows_per_expert;
    atomic_min(&notes->negated_largest_count, -rows);
    return INT32_MAX;
  }

  HMOE_HOST_DEVICE std::int32_t rows() const {
    const std::int32_t of_slots = starts[slots];
    const std::int32_t before_tokens = cells[std::int64_t{slots} * sources];
    const std::int32_t total = cells[cell_count()];
    return total == INT32_MAX ? INT32_MAX : of_tokens ? total - before_tokens : of_slots;
  }
  HMOE_HOST_DEVICE problem own_problem() const {
    const std::int32_t largest = -notes->negated_largest_count;
    const std::int32_t all = rows();
    if (all > capacity)
      return problem::of(problem_kind::overflow, self, rows_per_expert == 0 ? all : largest);
    return all > room ? problem::of(lack_of_room, self, all) : problem{};
  }
};

/// To scan, by source and then column. It also notes each source's problem. `Blocks` gives a source's words.
template <class Blocks>
struct read_cell {
  Blocks blocks;
  std::int32_t first_source;  // as a rank
  std::int32_t tag;
  plan_notes* notes;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE auto operator()(std::int32_t index) const {
    const std::int32_t source = first_source + index;
    // After a failure on a GPU, what was received means nothing.
    return [=, this, words = blocks.of(source), stopped = is_set(halted)](std::int32_t column, bool is_last) {
      const std::int32_t rows = is_last ? words.tokens : words.slot_counts[column];
      const auto said = static_cast<problem_kind>(words.kind);
      if (is_last && !stopped)
        notes->heard.note(
            problem::of(words.tag == tag ? said : smaller(said, problem_kind::other_tag), source));
      return stopped ? 0 : rows;
    };
  }
};

/// Running totals, in the executor's memory.
struct choice_tally {
  std::int64_t choices = 0;
  std::int64_t dropped = 0;
};

/// By source, and then column.
struct close_plan {
  inbox_cuts cuts;
  plan_input choices;
  std::int32_t* offsets;
  std::int32_t* counts;
  plan_totals* totals;
  plan_status* status;  // null if the host will throw instead
  choice_tally* tally;  // null if the plan has been counted already
  std::int64_t* rows_received;

  HMOE_HOST_DEVICE auto operator()(std::int32_t source) const {
    const problem heard = cuts.notes->heard;
    const problem own = cuts.own_problem();
    const problem found =
        heard.with(own).with(choices.stale() ? problem::of(problem_kind::stale_graph, cuts.self) : problem{});
    const bool is_final = tally != nullptr && found.kind() != problem_kind::too_large &&
                          found.kind() != problem_kind::must_grow;
    return [=, this, all = cuts, failed = own.is_failure()](std::int32_t slot, bool is_last) {
      // A GPU waits for all of these loads at once.
      const std::int32_t from_source = all.before(slot, source + 1) - all.before(slot, source);
      const std::int32_t start = all.starts[slot];
      const std::int32_t rows = all.before(slot, all.sources);
      if (from_source != 0 && !is_last && is_final) atomic_add(&rows_received[source], from_source);
      if (source != 0) return;
      offsets[slot] = failed ? 0 : start;
      if (!is_last)
        counts[slot] = failed ? 0 : rows;
      else
        conclude(own, heard, found, is_final);
    };
  }

  HMOE_HOST_DEVICE void conclude(problem own, problem heard, problem found, bool is_final) const {
    plan_notes& notes = *cuts.notes;
    const std::int32_t bad = notes.first_bad_choice;
    const std::int32_t dropped = notes.dropped;
    const std::int32_t rows = cuts.rows();
    const plan_verdict verdict{found, bad, bad == unset ? 0 : choices.id(bad)};
    totals->verdict = verdict;
    // A rank that is its own only source has told nobody of its input.
    totals->own = cuts.sources == 1 ? own.with(heard) : own;
    totals->inbox_failed = own.is_failure() || found.voids_step() ? 1 : 0;
    totals->live_rows = own.is_failure() ? 0 : rows;
    notes.first_bad_choice = unset;
    notes.dropped = notes.too_large = 0;
    if (status != nullptr) status->raise_if_failed(verdict);
    if (!is_final) return;
    atomic_add(&tally->choices, choices.live_size());
    atomic_add(&tally->dropped, dropped);
  }
};

/// Gives the last level's choices their rows.
struct inbox_addresses {
  inbox_cuts cuts;
  const std::int32_t* inbox_failed;
  const std::int32_t* local_index;  // by rank; only for a straight plan, whose ordinals are rows already
  std::int32_t k;
  address* onward;
  // Only for an inbox of tokens.
  std::int32_t* token_slots;
  float* token_weights;

  /// Choice i is number j of its item, whose first that this rank owns is number `lead`, or k if there is
  /// none.
  HMOE_HOST_DEVICE void place(std::int64_t i, std::int32_t j, const choice_record& choice,
                              std::int32_t source, std::int32_t lead, std::int32_t leads_ordinal) const {
    if (local_index != nullptr) {
      const bool placed = choice.has_owner() && choice.ordinal >= 0;
      onward[i] = placed ? address{local_index[choice.owner], choice.ordinal, choice.weight}
                         : address{choice.has_owner() ? +address::failed : choice.owner};
      return;
    }
    const bool failed = *inbox_failed != 0;
    const std::int32_t first_row = cuts.first_row(choice.slot, source);
    address at{0, saturating_add{}(first_row, choice.ordinal), choice.weight};
    if (cuts.of_tokens)
      at = j == lead ? address{0, first_row + leads_ordinal, 1} : address{address::merged, lead};
    onward[i] = !choice.has_owner() ? address{choice.owner} : failed ? address{address::failed} : at;
    if (!cuts.of_tokens || failed || lead == k) return;
    const std::int64_t entry = std::int64_t{first_row + leads_ordinal} * k + j;
    token_slots[entry] = choice.has_owner() ? choice.slot : no_expert;
    token_weights[entry] = choice.has_owner() ? choice.weight : 0;
  }
};

/// By choice of a level that no hop follows, and whose records are in the workspace.
struct place_held {
  held_choices held;
  inbox_addresses inbox;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (!inbox.cuts.of_tokens) return inbox.place(i, 0, held.record(i), 0, 0, 0);
    const std::int32_t j = split_index(i, held.k).rest;
    std::int32_t lead = 0;
    while (lead < inbox.k && !held.records[i - j + lead].has_owner()) ++lead;
    inbox.place(i, j, held.records[i], 0, lead, lead < inbox.k ? held.record(i - j + lead).ordinal : 0);
  }
};

/// By worker. With fixed sizes, the rows past the last token must choose nothing.
struct clear_token_tables {
  static constexpr std::int64_t entries_per_worker = 8;

  std::int64_t entries;
  std::int32_t* slots;
  float* weights;

  HMOE_HOST_DEVICE std::int64_t workers() const { return ceil_div(entries, entries_per_worker); }
  HMOE_HOST_DEVICE void operator()(std::int64_t worker) const {
    for (std::int64_t i = worker; i < entries; i += workers()) {
      slots[i] = no_expert;
      weights[i] = 0;
    }
  }
};

}  // namespace hmoe::detail
