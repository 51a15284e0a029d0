// Every bound that follows from a dispatcher's options. It is a pure function, so memory can be known in
// advance.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/dispatch/hops.hpp>
#include <hmoe/detail/values/option_checks.hpp>

namespace hmoe::detail {

/// Tokens go out merged: one row for all the choices that share a next rank. They come back the same way,
/// unless some rows must return unsummed, which takes a second set of paths.
enum path_set : std::uint8_t { merged_paths, return_paths };
inline constexpr int most_path_sets = 2;

/// Where the choices of a token share a row, and so are summed on the way back.
enum class merging : std::uint8_t {
  everywhere,
  between_nodes,  // messages in a node return each row, as windows do, so the sums have the same bits
  nowhere,
};

HMOE_HOST_DEVICE constexpr bool merges(merging rule, bool inside_owners_node) {
  return rule == merging::everywhere || (rule == merging::between_nodes && !inside_owners_node);
}

/// A product that stops just past the limit of bytes, where allocation refuses it.
inline std::int64_t bounded_product(std::int64_t a, std::int64_t b) {
  return b != 0 && a > limits::bytes / b ? limits::bytes + 1 : a * b;
}

/// How many columns of a row come back at once: all, unless widening makes them more than there is room for.
inline std::int64_t columns_at_once(std::int64_t width, std::int64_t room) {
  constexpr std::int64_t aligned_columns = 8;  // 16 bytes of float16, for the widest moves
  return width <= room ? width : room / aligned_columns * aligned_columns;
}

/// Rows in one hop of one set of paths.
struct hop_bounds {
  std::vector<std::int32_t> sent;      // by peer
  std::vector<std::int32_t> received;  // by peer
  std::int64_t all_sent = 0;
  std::int64_t all_received = 0;
};

/// A set-hop is one hop of one set of paths.
inline constexpr int most_set_hops = most_path_sets * most_stages;

/// The rows that a plan needs on one rank, or that its buffers have room for.
struct row_counts {
  std::int64_t inbox = 0;
  std::array<std::int64_t, most_set_hops> sent{};
  std::array<std::int64_t, most_set_hops> received{};
};

/// A count message is a flag, the caller's tag, the rows that arrive in each set-hop, the rows that leave in
/// each if buffers grow, and a word for each slot.
struct count_block {
  int set_hops;
  int departures;  // `set_hops` or 0
  std::int32_t slots;

  static constexpr int flag = 0;
  static constexpr int tag = 1;
  HMOE_HOST_DEVICE static int arrival(int index) { return tag + 1 + index; }
  HMOE_HOST_DEVICE int departure(int index) const { return arrival(set_hops) + index; }
  HMOE_HOST_DEVICE int slot(int index) const { return departure(departures) + index; }
  HMOE_HOST_DEVICE std::int64_t words() const { return slot(slots); }
  std::int64_t bytes() const { return words() * std::int64_t{sizeof(std::int32_t)}; }
};

/// The sizes that are the same on every rank, with or without windows.
struct inbox_shape {
  std::int64_t token_bytes = 0;
  std::int64_t row_bytes = 0;  // of the longest row
  std::int32_t slots = 0;      // the most on one rank
  std::int64_t rows = 0;       // past which a plan overflows
  bool grows = false;          // whether buffers start smaller than that

  inbox_shape(const dispatcher_options& options, element_type type, int ranks) {
    check_options(options);
    token_bytes = options.hidden * size_of(type);
    // No format is longer than FP8. The weights' gradient travels as a row of k floats.
    row_bytes =
        std::max({token_bytes, options.max_row_bytes, coded_row_bytes(row_format::fp8, options.hidden),
                  options.top_k * std::int64_t{sizeof(float)}});
    const std::int64_t most_slots = ceil_div(options.experts, ranks) + options.spare_slots;
    require(options.spare_slots == 0 || most_slots * ranks <= limits::experts, "spare_slots is ",
            options.spare_slots, ", which makes ", most_slots * ranks, " slots; the limit is ",
            limits::experts, ".");
    slots = static_cast<std::int32_t>(most_slots);
    rows = options.max_inbox_rows;
    grows = options.sizing == sizing::exact && rows == 0 && options.rows_per_expert == 0;
    if (options.rows_per_expert != 0) {
      require_in_range("rows_per_expert", options.rows_per_expert, 0, limits::rows / slots);
      rows = slots * options.rows_per_expert;
    } else if (rows == 0) {
      rows = std::min(ranks * options.max_tokens * options.top_k + slots * (options.row_alignment - 1),
                      limits::rows);
    }
  }

  std::int64_t largest_count_block_bytes() const {
    return count_block{most_set_hops, most_set_hops, slots}.bytes();
  }
};

/// A buffer is a weight per row, a gradient per row, and then the rows.
struct inbox_layout {
  std::int64_t rows;
  std::int64_t most_rows;  // of any rank, so that the offsets are the same on all
  std::int64_t row_bytes;

  std::int64_t gradients_offset() const {
    return round_up(most_rows * std::int64_t{sizeof(float)}, block_alignment);
  }
  std::int64_t rows_offset() const { return 2 * gradients_offset(); }
  std::int64_t buffer_bytes() const {
    return rows_offset() +
           round_up(std::max<std::int64_t>(1, bounded_product(rows, row_bytes)), block_alignment);
  }
  std::int64_t bytes(int buffers) const { return bounded_product(buffer_bytes(), buffers); }
};

struct dispatch_shape {
  dispatcher_options options;
  inbox_shape inbox;
  std::int64_t inbox_room;  // the rows that this rank's buffers hold
  int ranks;
  bool windows;
  algorithm_choice choice;
  bool sums_cross_nodes;
  std::int64_t staged_row_bytes;  // of the longest row in a message
  int sets;
  std::vector<hop_roles> roles;
  std::array<std::vector<hop_bounds>, most_path_sets> bounds;

  dispatch_shape(const dispatcher_options& given, element_type type, const topology& nodes, int rank,
                 bool use_windows)
      : options(given),
        inbox(given, type, nodes.ranks()),
        inbox_room(inbox.rows),
        ranks(nodes.ranks()),
        windows(use_windows),
        choice(choose_for_tokens(nodes, given, inbox.token_bytes)),
        sums_cross_nodes(given.summation == summation::by_node && nodes.nodes() > 1),
        staged_row_bytes(std::max(inbox.row_bytes, given.hidden * size_of(returning_type(type)))) {
    const token_paths paths(nodes, choice.algorithm, windows);
    const bool messages_in_a_node = !windows && nodes.nodes() < ranks;
    sets = paths.hops() > 0 && (options.summation == summation::by_choice || messages_in_a_node) ? 2 : 1;
    for (int hop = 0; hop < paths.hops(); ++hop) roles.push_back(find_roles(nodes, paths, hop, rank));
    const auto largest_node = static_cast<std::int64_t>(cluster_shape(nodes).largest_node);
    for (int set = 0; set < sets; ++set) {
      for (int hop = 0; hop < hops(); ++hop)
        bounds[set].push_back(bound_hop(nodes, rank, set, hop, inboxes_served(hop, largest_node)));
    }
  }

  int hops() const { return static_cast<int>(roles.size()); }
  bool exact() const { return options.sizing == sizing::exact; }
  int top_k() const { return static_cast<int>(options.top_k); }
  int set_hops() const { return sets * hops(); }
  int set_hop_of(int set, int hop) const { return set * hops() + hop; }
  /// Fixed sizes need no counts of rows per hop.
  count_block block() const { return {exact() ? set_hops() : 0, inbox.grows ? set_hops() : 0, inbox.slots}; }
  std::int64_t all_slots() const { return std::int64_t{inbox.slots} * ranks; }
  std::int64_t most_replicated() const { return std::min(options.experts, all_slots() - options.experts); }

  // Level 0 is the rank's own tokens; level h + 1 is what arrived in hop h.
  std::int64_t most_items(int set, int level) const {
    return level == 0 ? options.max_tokens : bounds[set][level - 1].all_received;
  }
  int choices_per_item(int set, int level) const {
    return level == 0 || merging_of(set) != merging::nowhere ? top_k() : 1;
  }
  merging merging_of(int set) const {
    if (set == merged_paths) return merging::everywhere;
    return sums_cross_nodes ? merging::between_nodes : merging::nowhere;
  }

  /// The type in which messages bring back rows of this type.
  element_type returning_type(element_type type) const {
    return sums_cross_nodes && needs_wide_partial_sums(type) ? element_type::f32 : type;
  }
  std::int64_t returning_columns(std::int64_t width, element_type staged) const {
    return columns_at_once(width, staged_row_bytes / size_of(staged));
  }

  row_counts room() const {
    row_counts rows{.inbox = inbox_room};
    for (int index = 0; index < set_hops(); ++index) {
      rows.sent[index] = bounds[index / hops()][index % hops()].all_sent;
      rows.received[index] = bounds[index / hops()][index % hops()].all_received;
    }
    return rows;
  }

  /// This shape, with no more room than `most`.
  dispatch_shape within(const row_counts& most) const {
    dispatch_shape limited = *this;
    limited.inbox_room = std::min(inbox_room, most.inbox);
    for (int index = 0; index < set_hops(); ++index) {
      hop_bounds& hop = limited.bounds[index / hops()][index % hops()];
      hop.all_sent = std::min(hop.all_sent, most.sent[index]);
      hop.all_received = std::min(hop.all_received, most.received[index]);
    }
    return limited;
  }

 private:
  /// Every row that a rank receives ends in an inbox that it serves, which bounds how many there can be.
  std::int64_t inboxes_served(int hop, std::int64_t largest_node) const {
    if (choice.algorithm == algorithm::leader && hop == 0) return ranks;
    return choice.algorithm == algorithm::flat || hop == stage_count(choice.algorithm) - 1 ? 1 : largest_node;
  }

  hop_bounds bound_hop(const topology& nodes, int rank, int set, int hop, std::int64_t inboxes) const {
    const std::int64_t ceiling = inboxes * inbox.rows;
    hop_bounds made;
    const auto add = [&](std::vector<std::int32_t>& list, std::int64_t& total, std::int32_t sources) {
      const int peer = static_cast<int>(list.size());
      const bool neighbour = peer != rank && nodes.node_of(peer) == nodes.node_of(rank);
      const std::int64_t per_token = merges(merging_of(set), neighbour) ? 1 : options.top_k;
      const std::int64_t rows = std::min(sources * options.max_tokens * per_token, ceiling);
      list.push_back(static_cast<std::int32_t>(std::min(rows, limits::rows)));
      total += rows;
    };
    for (const std::int32_t sources : roles[hop].sources_out) add(made.sent, made.all_sent, sources);
    for (const std::int32_t sources : roles[hop].sources_in) add(made.received, made.all_received, sources);
    if (exact()) {
      made.all_sent = std::min(made.all_sent, most_items(set, hop) * choices_per_item(set, hop));
      made.all_received = std::min(made.all_received, ceiling);
    }
    const std::int64_t most = std::max(made.all_sent, made.all_received);
    require(most <= limits::rows, "a rank may have to relay ", most, " rows, past the limit of ",
            limits::rows, "; lower max_tokens or max_inbox_rows.");
    return made;
  }
};

}  // namespace hmoe::detail
