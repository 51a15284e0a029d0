// The sizes that follow from a dispatcher's options, and are the same on every rank.
#pragma once

#include <algorithm>
#include <cstdint>

#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/dispatch/plan/packets.hpp>
#include <hmoe/detail/values/option_checks.hpp>

namespace hmoe::detail {

/// A product that stops just past the limit of bytes, where allocation refuses it.
inline std::int64_t bounded_product(std::int64_t a, std::int64_t b) {
  return b != 0 && a > limits::bytes / b ? limits::bytes + 1 : a * b;
}

struct dispatch_shape {
  dispatcher_options options;
  int ranks;
  std::int32_t k = 0;
  std::int32_t slots = 0;       // the most on one rank
  std::int64_t inbox_rows = 0;  // past which a plan overflows
  bool bounded = true;          // or else the inboxes start small, and grow
  // The bytes of the longest row that a call takes, of an item's records, and of a row's room in a window and
  // in a message.
  std::int64_t row_bytes = 0;
  std::int64_t record_bytes = 0;
  std::int64_t window_row_bytes = 0;
  std::int64_t staged_row_bytes = 0;

  dispatch_shape(const dispatcher_options& given, element_type type, int size) : options(given), ranks(size) {
    check_options(options);
    k = static_cast<std::int32_t>(options.top_k);
    // No format is longer than FP8. The weights' gradient travels as a row of k floats.
    row_bytes = std::max({options.hidden * size_of(type), options.max_row_bytes,
                          coded_row_bytes(row_format::fp8, options.hidden), k * std::int64_t{sizeof(float)}});
    record_bytes = round_up(std::int64_t{sizeof(item_record)} + k * std::int64_t{sizeof(choice_record)},
                            packet_alignment);
    window_row_bytes =
        round_up(std::max(row_bytes, options.hidden * size_of(returning_type(type))), packet_alignment);
    staged_row_bytes = std::max(record_bytes + round_up(row_bytes, packet_alignment), window_row_bytes);

    const std::int64_t most_slots = ceil_div(options.experts, ranks) + options.spare_slots;
    require(options.spare_slots == 0 || most_slots * ranks <= limits::experts, "spare_slots is ",
            options.spare_slots, ", which makes ", most_slots * ranks, " slots; the limit is ",
            limits::experts, ".");
    slots = static_cast<std::int32_t>(most_slots);
    require_in_range("rows_per_expert", options.rows_per_expert, 0, limits::rows / slots);
    inbox_rows = options.rows_per_expert != 0 ? slots * options.rows_per_expert : options.max_inbox_rows;
    bounded = inbox_rows != 0 || !exact();
    if (inbox_rows == 0) inbox_rows = most_rows(options.max_tokens);
  }

  bool exact() const { return options.sizing == sizing::exact; }
  bool by_choice() const { return options.summation == summation::by_choice; }
  /// The rows that come back for an item.
  std::int32_t results_per_item() const { return by_choice() ? k : 1; }
  std::int32_t all_slots() const { return slots * ranks; }

  /// The type in which rows of this type come back. Any rank's partial sum may need more range than the
  /// total.
  element_type returning_type(element_type type) const {
    return ranks > 1 && !by_choice() && needs_wide_partial_sums(type) ? element_type::f32 : type;
  }

  /// The rows past which the inbox of a step overflows, if no rank has more than `tokens`.
  std::int64_t capacity(dispatch_path path, std::int64_t tokens) const {
    if (path == dispatch_path::tokens) return std::min(inbox_rows, ranks * tokens);
    const bool whole = options.rows_per_expert != 0 || tokens == options.max_tokens;
    return whole ? inbox_rows : std::min(inbox_rows, most_rows(tokens));
  }

 private:
  std::int64_t most_rows(std::int64_t tokens) const {
    return std::min(ranks * tokens * k + slots * (options.row_alignment - 1), limits::rows);
  }
};

}  // namespace hmoe::detail
