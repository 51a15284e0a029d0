// The plan of a shared dispatch. Every rank has the whole routing, so each works out all it needs alone.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/direct/receiving.hpp>
#include <hmoe/detail/dispatch/direct/sending.hpp>

namespace hmoe::detail {

/// As a ranking key: the slot of a choice that this rank owns.
struct own_slot_key {
  routed_choices all;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    return all.records[i].owner == all.self ? all.records[i].slot : -1;
  }
};

/// By token.
struct place_shared_token {
  routed_choices all;
  inbox_extent inbox;
  plan_notes* notes;
  const std::int32_t* ordinals;
  const std::int32_t* starts;
  direct_tables tables;
  source_route own;
  std::int32_t node_sums;
  bool by_choice;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    const std::int64_t first = token * all.k;
    std::uint64_t fingerprint = token;
    bool here = false;
    bool in_node = false;
    for (std::int64_t i = first; i < first + all.k; ++i) {
      const packet_record choice = all.records[i];
      const auto row = static_cast<std::int32_t>(by_choice ? i : token);
      const bool is_own = choice.owner == all.self;
      const bool is_near = choice.has_owner() && all.destinations[choice.owner].is_neighbour;
      here = here || is_own;
      in_node = in_node || is_near;
      place_choice(i, row, is_own, is_near);
      if (by_choice) place_result(row, is_own, is_near);
      fingerprint =
          mix(mix(mix(fingerprint, choice.owner), choice.slot), bits_as<std::uint32_t>(choice.weight));
    }
    if (!by_choice) place_result(static_cast<std::int32_t>(token), here, in_node);
    atomic_add(&notes->routing_fingerprint, static_cast<std::int32_t>(fingerprint));
  }

  /// Even this rank's own rows count only through its result, which is what the others see.
  HMOE_HOST_DEVICE void place_choice(std::int64_t i, std::int32_t row, bool is_own, bool is_near) const {
    const packet_record choice = all.records[i];
    tables.in_inbox[i] = {};
    if (is_own) {
      tables.in_inbox[i] = inbox.overflows() ? address{address::failed}
                                             : address{0, starts[choice.slot] + ordinals[i], choice.weight};
    }
    tables.final_terms[i] = {choice.has_owner() ? +address::nowhere : choice.owner};
    if (choice.has_owner() && (by_choice || all.starts_sum(i)))
      tables.final_terms[i] = region_address(all.results(i), row, by_choice ? choice.weight : 1);
    if (tables.message_terms == nullptr) return;
    std::int64_t first = by_choice ? i : all.first_of_token(i);
    while (all.records[first].owner != choice.owner) ++first;
    tables.message_terms[i] =
        is_near && first == i
            ? region_address(own.neighbours_results + all.destinations[choice.owner].local_index, row)
            : address{};
  }

  HMOE_HOST_DEVICE void place_result(std::int32_t row, bool here, bool in_node) const {
    tables.for_neighbour[row] = here ? region_address(own.results, row) : address{};
    if (tables.for_message != nullptr)
      tables.for_message[row] = in_node ? region_address(node_sums, row) : address{};
  }
};

/// Once. The rows of a shared dispatch count as coming from this rank itself.
struct count_shared_rows {
  const std::int32_t* totals;
  std::int32_t slots;
  std::int64_t* from_self;

  HMOE_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    for (std::int32_t slot = 0; slot < slots; ++slot) *from_self += totals[slot];
  }
};

}  // namespace hmoe::detail
