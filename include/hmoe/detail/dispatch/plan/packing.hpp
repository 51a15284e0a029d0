// One hop of a plan: sorts a level's items into packets, and lists those that arrive as the next level.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/plan/inbox_cuts.hpp>

namespace hmoe::detail {

/// By choice: writes its record, and where its row goes and its result comes back.
struct write_records {
  held_choices held;
  std::int32_t item_list;
  std::int32_t result_list;
  const std::int32_t* next;
  const std::int32_t* item_sources;  // null for this rank's own tokens
  std::int32_t self;
  row_places records;
  packet_starts item_starts;
  packet_starts result_starts;
  const std::int32_t*
      told_starts;  // in place of both, where the receivers have numbered them; -1 if they take none
  std::int32_t told_results;  // how far on in `told_starts` those of the results are, if they are told too
  hop_kind kind;
  bool weighs;  // whether the results are weighted here
  const std::int32_t* halted;
  const std::int32_t* too_large;
  address* onward;
  address* terms;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto [item, j] = split_index(i, held.k);
    const choice_record choice = held.record(i);
    const bool stopped = is_either_set(too_large, halted);
    const bool leaves = kind == hop_kind::leave && j == 0 && !stopped && has_any_owner(i);
    onward[i] = leaves ? address{0, static_cast<std::int32_t>(item)} : address{};
    terms[i] = {choice.has_owner() ? +address::failed : choice.owner};
    if (stopped || !choice.has_owner()) return;

    const std::int32_t peer = next[choice.owner];
    const std::int64_t lead = held.lead(i, item_list);
    const std::int32_t start = told_starts == nullptr ? item_starts[peer] : told_starts[peer];
    const std::int32_t result_start =
        told_results == 0 ? result_starts[peer] : told_starts[told_results + peer];
    const address at{peer, start + held.ordinal(lead, item_list)};
    const bool merges = result_list == item_list && lead != i;
    const std::int32_t result = merges ? 0 : held.ordinal(i, result_list);
    if (start < 0) return;
    auto* const head = reinterpret_cast<item_record*>(records.row(at));
    terms[i] = merges ? address{address::merged, static_cast<std::int32_t>(lead - (i - j))}
                      : address{peer, result_start + result, weighs ? choice.weight : 1};
    head->choices()[j] = choice;
    if (lead != i) return;
    if (kind != hop_kind::leave) onward[i] = at;
    // A message's results are numbered from its own start.
    *head = {item_sources == nullptr ? self : item_sources[item], static_cast<std::int32_t>(item),
             (kind == hop_kind::messages ? 0 : result_start) + result, j};
    const std::int32_t own_key = held.key(i, item_list);
    // A GPU loads a few keys before it stores anything.
    constexpr std::int32_t at_once = 8;
    for (std::int32_t first = 0; first < held.k; first += at_once) {
      bool elsewhere[at_once];
      for (std::int32_t n = 0; n < at_once; ++n)
        elsewhere[n] = held.key(i - j + smaller(first + n, held.k - 1), item_list) != own_key;
      for (std::int32_t n = 0; n < at_once; ++n) {
        if (first + n < held.k && elsewhere[n]) head->choices()[first + n] = {};
      }
    }
  }

  void list_tables(small_tables& tables, std::int32_t ranks, std::int32_t peers) const {
    tables.add(next, ranks);
    tables.add(result_starts.sums, peers + 1);
    tables.add(too_large);
    tables.add(records.windows.starts, std::int64_t{2} * records.windows.count);
  }

  HMOE_HOST_DEVICE bool has_any_owner(std::int64_t first) const {
    bool any = false;
    for (std::int32_t j = 0; j < held.k; ++j) any |= held.key(first + j, item_list) >= 0;
    return any;
  }
};

/// The items that a hop has brought, numbered by upstream peer.
struct arrived_items {
  row_places records;
  packet_starts items;
  packet_starts result_starts;  // only where messages have no gaps
  std::int32_t peers;
  divisor k;
  bool spaced;
  bool left;  // whether their rows are where the senders held them
  bool by_choice;
  address* sources;
  address* returns;
  const std::int32_t* halted;  // if it is set, the records may be anything

  struct arrival {
    item_record head;
    choice_record choice;
    choice_record* all;
    std::int32_t j;
  };

  /// Reads a choice, and notes where its item's row is and where its result must go.
  HMOE_HOST_DEVICE arrival take(std::int64_t i) const {
    const auto [item, j] = split_index(i, k);
    std::int32_t peer = 0;
    for (std::int32_t end = peers; end - peer > 1;) {
      const std::int32_t middle = (peer + end) / 2;
      (items[middle] <= item ? peer : end) = middle;
    }
    const address at{peer, static_cast<std::int32_t>(item) - (spaced ? items[peer] : 0)};
    auto* const place = reinterpret_cast<item_record*>(records.row(at));
    const arrival got{*place, place->choices()[j], place->choices(), j};
    address back{peer, result_starts[peer] + got.head.first_result};
    if (by_choice) {
      for (std::int32_t earlier = 0; earlier < j; ++earlier) back.row += got.all[earlier].has_owner() ? 1 : 0;
      returns[i] = got.choice.has_owner() ? back : address{};
    } else if (j == 0) {
      returns[item] = back;
    }
    if (j == 0) sources[item] = left ? address{peer, got.head.held_as} : at;
    return got;
  }
};

/// By choice that a relay has been sent: holds it, as a source holds its own.
struct hold_arrival {
  arrived_items arrived;
  key_lists lists;
  choice_record* records;
  std::int32_t* keys;
  std::int32_t* item_sources;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (is_set(arrived.halted)) return;
    const arrived_items::arrival got = arrived.take(i);
    lists.write(keys, i, got.choice);
    records[i] = got.choice;
    if (got.j == 0) item_sources[split_index(i, arrived.k).whole] = got.head.source;
  }
};

/// By choice that has reached its owner.
struct place_arrival {
  arrived_items arrived;
  inbox_addresses inbox;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (is_set(arrived.halted)) return;
    const arrived_items::arrival got = arrived.take(i);
    inbox.place(i, got.j, got.choice, got.head.source, got.head.first_choice,
                inbox.cuts.of_tokens ? got.all[got.head.first_choice].ordinal : 0);
  }

  void list_tables(small_tables& tables, std::int32_t /*ranks*/, std::int32_t peers) const {
    tables.add(arrived.items.sums, peers + 1);
    tables.add(inbox.cuts.cells, inbox.cuts.cell_count());
    tables.add(inbox.cuts.starts, inbox.cuts.slots);
    tables.add(arrived.records.windows.starts, std::int64_t{2} * arrived.records.windows.count);
  }
};

}  // namespace hmoe::detail
