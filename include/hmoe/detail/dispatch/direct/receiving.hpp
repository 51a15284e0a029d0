// The receiver's half of a direct plan: it orders the choices that it owns, as a single rank would, and finds
// where each result must go.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/direct/plan.hpp>
#include <hmoe/detail/dispatch/segments.hpp>

namespace hmoe::detail {

/// One packet of each source. Their items are numbered by source.
struct arrived_packets {
  const source_route* sources;
  region_table regions;
  packet_layout layout;
  const std::int32_t* first_item;
  std::int32_t* source_of;
  packet_record* copies;
  std::int32_t ranks;
  std::int32_t k;
  int self;

  HMOE_HOST_DEVICE std::int32_t items() const { return first_item[ranks]; }
  HMOE_HOST_DEVICE std::byte* start(std::int64_t source) const {
    return regions.start(sources[source].packet);
  }
  HMOE_HOST_DEVICE std::int32_t index_of(std::int64_t item) const {
    return static_cast<std::int32_t>(item - first_item[source_of[item]]);
  }
  HMOE_HOST_DEVICE const packet_record* records(std::int64_t item) const { return copies + item * k; }
};

/// To scan, by source: its items.
struct read_header {
  arrived_packets all;
  std::int32_t tag;
  const std::int32_t* halted;
  plan_notes* notes;
  std::int32_t* items;  // the plan's, by source
  std::int32_t* back_rows;
  std::int32_t* own_choices;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t source) const {
    if (source == 0) *own_choices = 0;
    items[source] = back_rows[source] = 0;
    // After a failure on a GPU, what was received means nothing.
    if (is_set(halted)) return 0;
    const packet_header header = *reinterpret_cast<const packet_header*>(all.start(source));
    const auto rank = static_cast<std::int32_t>(source);
    if (header.refused != 0) atomic_min(&notes->refusing_rank, rank);
    if (header.tag != tag) atomic_min(&notes->rank_with_other_tag, rank);
    atomic_min(&notes->negated_most_tokens, -header.tokens);
    back_rows[source] = header.back_rows;
    return items[source] = header.items;
  }
};

/// To scan, by item: the choices that this rank owns. It also finds the source, and copies the records.
struct count_own_choices {
  arrived_packets all;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t item) const {
    if (item >= all.items()) return 0;
    std::int32_t source = 0;
    for (std::int32_t end = all.ranks; end - source > 1;) {
      const std::int32_t middle = (source + end) / 2;
      (all.first_item[middle] <= item ? source : end) = middle;
    }
    all.source_of[item] = source;
    const packet_record* const records = all.layout.records(all.start(source), all.index_of(item));
    // A GPU has this many loads in flight before it stores any.
    constexpr int at_once = 4;
    std::int32_t own = 0;
    for (int first = 0; first < all.k; first += at_once) {
      packet_record some[at_once];
      for (int j = 0; j < at_once; ++j) some[j] = first + j < all.k ? records[first + j] : packet_record{};
      for (int j = 0; j < at_once; ++j) {
        if (first + j < all.k) all.copies[item * all.k + first + j] = some[j];
        own += some[j].owner == all.self ? 1 : 0;
      }
    }
    return own;
  }
};

/// To scan, by item: whether it has such a choice.
struct has_own_choice {
  const std::int32_t* first_choice;
  const std::int32_t* items;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t item) const {
    return item < *items && first_choice[item + 1] > first_choice[item] ? 1 : 0;
  }
};

/// By item. Ranking only these costs the same however many ranks there are.
struct list_own_choices {
  arrived_packets all;
  const std::int32_t* first_choice;
  std::int32_t* slot_of;
  std::int32_t* own_choices;

  HMOE_HOST_DEVICE void operator()(std::int64_t item) const {
    if (item >= all.items()) return;
    if (item + 1 == all.items()) *own_choices = first_choice[item + 1];
    const packet_record* const records = all.records(item);
    for (std::int32_t j = 0, next = first_choice[item]; next < first_choice[item + 1]; ++j) {
      if (records[j].owner == all.self) slot_of[next++] = records[j].slot;
    }
  }
};

struct listed_slot {
  const std::int32_t* slot_of;
  const std::int32_t* own_choices;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    return i < *own_choices ? slot_of[i] : -1;
  }
};

/// The inbox, once its segments are known. One of tokens has no segments, but still counts each slot's
/// choices.
struct inbox_extent {
  const std::int32_t* segments_end;
  const std::int32_t* token_row;  // by item; null for an inbox of choices
  const std::int32_t* items;
  std::int64_t capacity;

  HMOE_HOST_DEVICE std::int32_t rows() const {
    return token_row == nullptr ? *segments_end : token_row[*items];
  }
  HMOE_HOST_DEVICE bool overflows() const { return rows() > capacity; }
};

/// By item.
struct place_arrivals {
  arrived_packets all;
  inbox_extent inbox;
  const plan_notes* notes;
  const destination_route* destinations;
  const std::int32_t* first_choice;
  const std::int32_t* ordinals;
  const std::int32_t* starts;
  direct_tables tables;
  bool by_choice;

  HMOE_HOST_DEVICE void operator()(std::int64_t item) const {
    if (item >= all.items()) return;
    const source_route route = all.sources[all.source_of[item]];
    const packet_record* const records = all.records(item);
    tables.in_packet[item] = region_address(route.packet, all.index_of(item));
    place_in_inbox(item, records, route);
    const bool for_neighbour = route.held_by == source_route::holder::neighbour;
    const bool for_message = route.held_by == source_route::holder::self;
    if (by_choice) {
      for (int j = 0; j < all.k; ++j) {
        place_result(item * all.k + j, region_address(route.results, records[j].back_row),
                     for_neighbour && records[j].owner == all.self, for_message && records[j].has_owner());
      }
    } else {
      place_result(item, region_address(route.results, all.index_of(item)),
                   for_neighbour && first_choice[item + 1] > first_choice[item], for_message);
    }
    if (for_message) list_message_terms(item, records, route);
  }

  HMOE_HOST_DEVICE void place_in_inbox(std::int64_t item, const packet_record* records,
                                       const source_route& route) const {
    const bool failed = inbox.overflows() || notes->rank_with_other_tag != unset;
    const bool has_token_row =
        inbox.token_row != nullptr && !failed && first_choice[item + 1] > first_choice[item];
    for (std::int32_t j = 0, next = first_choice[item]; j < all.k; ++j) {
      const packet_record choice = records[j];
      const bool own = choice.owner == all.self;
      address at{own && failed ? +address::failed : +address::nowhere};
      if (has_token_row) {
        const std::int64_t row = inbox.token_row[item];
        if (own && next == first_choice[item]) at = {0, inbox.token_row[item], 1};
        tables.slots[row * all.k + j] = own ? choice.slot : no_expert;
        tables.weights[row * all.k + j] = own ? choice.weight : 0;
      } else if (own && !failed) {
        at = {0, starts[choice.slot] + ordinals[next], choice.weight};
      }
      tables.in_inbox[item * all.k + j] = at;
      if (!own) continue;
      if (route.held_by == source_route::holder::self_as_source) tables.final_terms[choice.back_row] = at;
      ++next;
    }
  }

  HMOE_HOST_DEVICE void place_result(std::int64_t index, address at, bool for_neighbour,
                                     bool for_message) const {
    tables.for_neighbour[index] = for_neighbour ? at : address{};
    if (tables.for_message != nullptr) tables.for_message[index] = for_message ? at : address{};
  }

  /// This rank's own rows, and each neighbour's result.
  HMOE_HOST_DEVICE void list_message_terms(std::int64_t item, const packet_record* records,
                                           const source_route& route) const {
    for (int j = 0; j < all.k; ++j) {
      const packet_record choice = records[j];
      int first = by_choice ? j : 0;
      while (records[first].owner != choice.owner) ++first;
      address at = tables.in_inbox[item * all.k + j];
      if (choice.has_owner() && choice.owner != all.self && first == j)
        at = region_address(route.neighbours_results + destinations[choice.owner].local_index,
                            choice.back_row);
      tables.message_terms[item * all.k + j] = at;
    }
  }
};

/// By row and choice. With fixed sizes, the rows past the last token choose nothing.
struct clear_spare_tokens {
  inbox_extent inbox;
  const plan_notes* notes;
  std::int64_t k;
  std::int32_t* slots;
  float* weights;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (i < inbox.rows() * k && !inbox.overflows() && notes->rank_with_other_tag == unset) return;
    slots[i] = no_expert;
    weights[i] = 0;
  }
};

/// By slot, and once more. The one after the last slot closes the plan.
struct finish_direct_plan {
  segments cut;
  inbox_extent inbox;
  plan_finisher finisher;
  direct_totals* totals;
  std::int64_t room;
  std::int32_t results_per_item;
  int self;
  bool shared_tokens;

  HMOE_HOST_DEVICE void operator()(std::int64_t slot) const {
    const bool overflows = inbox.overflows();
    cut.offsets[slot] = overflows ? 0 : cut.starts[slot];
    if (slot < cut.slots)
      cut.counts[slot] = overflows ? 0 : cut.totals[slot];
    else
      close(overflows);
  }

  HMOE_HOST_DEVICE void close(bool overflows) const {
    plan_notes& notes = *cut.notes;
    returned_verdict own{.sender = self};
    if (overflows) {
      own.overflowing_rank = self;
      own.rows_needed = cut.rows_per_expert == 0 ? inbox.rows() : -notes.negated_largest_count;
    }
    if (shared_tokens) {
      own.tag = finisher.choices.tag;
      own.routing = notes.routing_fingerprint;
      if (notes.first_bad_choice != unset) own.refusing_rank = notes.refusing_rank = self;
    }
    totals->own_verdict = own;
    totals->inbox_failed =
        overflows || notes.rank_with_other_tag != unset || finisher.choices.stale() ? 1 : 0;
    totals->live_rows = overflows ? 0 : inbox.rows();
    totals->live_items = *inbox.items;
    totals->live_results = *inbox.items * results_per_item;
    totals->most_tokens = -notes.negated_most_tokens;
    const bool must_grow = totals->most_tokens > room;
    notes.kept += static_cast<std::int32_t>(finisher.choices.live_size());
    plan_finisher once = finisher;
    if (must_grow) once.tally = nullptr;
    once.close(notes.refusing_rank, own.overflowing_rank, own.rows_needed, must_grow);
  }
};

/// By source.
struct count_rows_received {
  const std::int32_t* first_item;
  const std::int32_t* first_choice;
  const plan_notes* notes;
  std::int64_t room;
  std::int64_t* rows_received;

  HMOE_HOST_DEVICE void operator()(std::int64_t source) const {
    if (-notes->negated_most_tokens > room) return;  // they will come again
    rows_received[source] += first_choice[first_item[source + 1]] - first_choice[first_item[source]];
  }
};

/// By address: for an inbox that could not be had.
struct fail_inbox_address {
  address* addresses;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (addresses[i].in_inbox()) addresses[i] = {address::failed};
  }
};

}  // namespace hmoe::detail
