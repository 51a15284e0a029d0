// What lasts from one plan to the next: the placement, the counters, and the words that steps share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/dispatch/plan/inbox_cuts.hpp>

namespace hmoe::detail {

struct ledger_words {
  plan_notes notes;
  choice_tally tally;
  std::uint64_t placement_fingerprint = 0;
  block_signals signals;
  // Of the call that is bringing rows back.
  returned_verdict returned;
  plan_verdict conclusion;
};

template <class Backend>
class plan_ledger {
 public:
  plan_ledger(rank_context<Backend>& ranks, const dispatch_shape& shape, const rank_routes& routes)
      : context_(ranks),
        shape_(shape),
        placement_(placement::even(shape.options.experts, shape.ranks)),
        host_slots_(ranks.host_memory(), tables(nullptr).bytes(), "the placement"),
        slots_(ranks.memory(), host_slots_.bytes(), "the placement"),
        words_(ranks, std::vector<ledger_words>(1)),
        rows_received_(ranks, std::vector<std::int64_t>(shape.ranks)),
        read_back_(ranks.host_memory(),
                   std::max<std::int64_t>(plan_head(nullptr, shape, routes).bytes,
                                          std::int64_t{2} * routes.most_peers * sizeof(message_header)),
                   "a plan's counts") {
    use(placement_);
    ranks.wait_for_stream(ranks.backend());
  }

  ledger_words* words() const { return words_.data(); }
  std::int64_t* rows_received() const { return rows_received_.data(); }
  /// Host memory that work can write, with room for a plan's head, or for the headers on both sides of a hop.
  std::byte* read_back() const { return read_back_.data(); }
  const placement& current_placement() const { return placement_; }
  const slot_map& map() const { return map_; }

  /// The stream must be idle.
  void use(const placement& where) {
    placement_ = where;
    map_ = tables(host_slots_.data()).write(placement_, context_.nodes(), tables(slots_.data()));
    context_.backend().copy(slots_.data(), host_slots_.data(), slots_.bytes());
    fingerprint_ = fingerprint(placement_);
    run(context_.backend(), each(1, fill_with<std::uint64_t>{&words()->placement_fingerprint, fingerprint_}));
  }

  /// A graph that is being captured must notice when it is replayed with another placement.
  plan_input with_placement_check(Backend& on, plan_input choices) const {
    if (!shape_.exact() && on.capturing()) {
      choices.current_placement = &words()->placement_fingerprint;
      choices.captured_placement = fingerprint_;
    }
    return choices;
  }

 private:
  slot_tables tables(std::byte* base) const {
    return {base, shape_.options.experts, shape_.slots, shape_.ranks};
  }

  rank_context<Backend>& context_;
  const dispatch_shape& shape_;
  placement placement_;
  std::uint64_t fingerprint_ = 0;
  slot_map map_;
  memory_block host_slots_;
  memory_block slots_;
  table<ledger_words> words_;
  table<std::int64_t> rows_received_;
  memory_block read_back_;
};

}  // namespace hmoe::detail
