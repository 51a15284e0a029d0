// The jobs of the row primitives, which each executor implements: `scatter_rows`, `gather_rows`,
// `weigh_rows`, `quantize_rows` and `decode_rows`.
//
// An item is a token, or a token that a rank has been sent. It has a few addresses, one per choice.
// Scattering copies the item's row to each address, and gathering sums the rows at them. Either may be given
// steps of steps.hpp to do afterwards, and scattering a body that first writes each item's addresses. A GPU
// does those in the same launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include <hmoe/core/view.hpp>
#include <hmoe/detail/core/nan_fill.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/values/any_view.hpp>
#include <hmoe/detail/values/coded_parts.hpp>
#include <hmoe/detail/values/element_type.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// Rows whose element type is a run-time value.
struct any_rows {
  std::byte* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t stride = 0;  // in bytes
  element_type type = element_type::f32;

  std::int64_t row_bytes() const { return width * size_of(type); }
  matrix_view<std::byte> bytes() const { return {data, rows, row_bytes(), stride}; }
  any_rows columns(std::int64_t first, std::int64_t count) const {
    return {data == nullptr ? data : data + first * size_of(type), rows, count, stride, type};
  }
  template <class T>
  HMOE_HOST_DEVICE T* row(std::int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
};

inline matrix_view<std::byte> bytes_of(const any_view& view) { return view.bytes(); }

/// The view has been checked, and its type is an `element`.
inline any_rows rows_of(const any_view& view) {
  const matrix_view<std::byte> raw = view.bytes();
  return {raw.data, view.rows, view.columns, raw.stride, view.type};
}

struct address {
  // A target that is not negative says whose packet, window or inbox holds the row.
  static constexpr std::int32_t nowhere = -1;
  static constexpr std::int32_t merged = -2;  // it shares the row of the item's choice number `row`
  static constexpr std::int32_t failed = -3;  // a bad id or an overflow: what it would return is NaN

  std::int32_t target = nowhere;
  std::int32_t row = 0;
  float weight = 0;

  HMOE_HOST_DEVICE bool has_row() const { return target >= 0; }
};

/// A place in the window of each of a node's ranks, by local index. If `barriers_entered` is given, there are
/// two, which barriers use in turn.
struct window_table {
  std::byte* const* starts = nullptr;  // [2][count]
  const std::uint64_t* barriers_entered = nullptr;
  std::int32_t count = 0;
  std::int32_t barriers_ahead = 0;  // 1 before the barrier that publishes the place, and 0 after it
  std::int32_t only = -1;           // if not negative, the window that all targets lie in

  HMOE_HOST_DEVICE std::byte* start(std::int32_t target) const {
    const std::int32_t window = only < 0 ? target : only;
    if (barriers_entered == nullptr) return starts[window];
    // A GPU loads all three at once.
    std::byte* const even = starts[window];
    std::byte* const odd = starts[count + window];
    return (*barriers_entered + barriers_ahead) % 2 == 0 ? even : odd;
  }
};

/// Turns addresses into pointers.
struct row_places {
  window_table windows{};
  std::byte* base = nullptr;  // if there are no windows
  std::int64_t gap = 0;       // between one target's rows and the next one's
  std::int64_t offset = 0;    // of a target's first row
  std::int64_t stride = 0;
  // One target's rows may lie elsewhere: in this rank's own inbox, say, or in a matrix of the user's.
  std::int32_t self = -1;
  std::byte* own_rows = nullptr;
  std::int64_t own_stride = 0;
  float* own_values = nullptr;  // only inboxes have a value for each row, and a window's come first

  HMOE_HOST_DEVICE std::byte* row(address at) const {
    if (at.target == self) return own_rows + at.row * own_stride;
    return (windows.starts == nullptr ? base : windows.start(at.target)) + at.target * gap + offset +
           at.row * stride;
  }
  HMOE_HOST_DEVICE bool in_inboxes() const { return own_values != nullptr; }
  HMOE_HOST_DEVICE float* value(address at) const {
    return (at.target == self ? own_values : reinterpret_cast<float*>(windows.start(at.target))) + at.row;
  }
  /// The same rows, without their first `bytes`.
  row_places past(std::int64_t bytes) const {
    row_places rest = *this;
    rest.offset += bytes;
    if (own_rows != nullptr) rest.own_rows += bytes;
    return rest;
  }
  /// Every address and stride or-ed together, to find their common alignment.
  std::uintptr_t alignment_bits() const {
    return reinterpret_cast<std::uintptr_t>(own_rows) | reinterpret_cast<std::uintptr_t>(base) |
           static_cast<std::uintptr_t>(own_stride | stride | gap | offset);
  }
};

/// The rows of one matrix, as those of target 0.
inline row_places places_of(matrix_view<const std::byte> rows) {
  return {.self = 0, .own_rows = const_cast<std::byte*>(rows.data), .own_stride = rows.stride};
}

struct item_addresses {
  const address* all = nullptr;
  std::int64_t items = 0;
  int per_item = 0;
  const std::int32_t* halted = nullptr;  // on a GPU: set after a failure, when the places cannot be trusted
  const std::int32_t* live = nullptr;    // how many of the items count, where the host does not know
  std::int32_t per_live = 1;             // if it counts groups of items

  HMOE_HOST_DEVICE std::int64_t live_items() const {
    return live == nullptr ? items : smaller(items, std::int64_t{*live} * per_live);
  }
  HMOE_HOST_DEVICE const address* of(std::int64_t item) const { return all + item * per_item; }
};

/// One row for each item. With no addresses, item i has row i of target 0.
struct item_rows {
  row_places places{};
  const address* all = nullptr;

  HMOE_HOST_DEVICE address at(std::int64_t item) const {
    return all == nullptr ? address{0, static_cast<std::int32_t>(item)} : all[item];
  }
  /// Null for an item that is left out.
  HMOE_HOST_DEVICE std::byte* of(std::int64_t item) const {
    return at(item).has_row() ? places.row(at(item)) : nullptr;
  }
};

/// Short tables that a job or its steps will read. It is a hint: a GPU loads their first kilobytes early.
struct small_tables {
  static constexpr int most = 12;

  const std::byte* starts[most] = {};
  std::int32_t bytes[most] = {};
  int count = 0;

  /// Its values are whole words.
  template <class T>
  void add(const T* start, std::int64_t values = 1) {
    if (start == nullptr) return;
    starts[count] = reinterpret_cast<const std::byte*>(start);
    bytes[count++] = static_cast<std::int32_t>(smaller<std::int64_t>(values * sizeof(T), INT32_MAX));
  }
  void add(const window_table& windows) {
    add(windows.starts, (windows.barriers_entered == nullptr ? 1 : 2) * std::int64_t{windows.count});
    add(windows.barriers_entered);
  }
};

/// How the blocks of a GPU's job keep in step, if it has steps before or after it. Both are 0 between jobs.
struct block_signals {
  /// Apart, so that the polls of one do not delay the other.
  static constexpr std::size_t sector_bytes = 32;

  alignas(sector_bytes) std::int32_t opened = 0;
  alignas(sector_bytes) std::int32_t finished = 0;
};

/// Copies each item's bytes to its addresses, and in inboxes its weights to their values.
struct scatter_job {
  item_addresses where{};
  row_places places{};
  item_rows source{};
  std::int64_t bytes = 0;
  std::int64_t rows_written = 0;  // if they are known, and far fewer than the addresses
  failed_rows failure{};
  block_signals* signals = nullptr;
  small_tables tables{};
};

/// In place of a body that writes a job's addresses.
struct addresses_ready {
  HMOE_HOST_DEVICE void operator()(std::int64_t /*choice*/) const {}
};

/// Runs such a body by itself, for each choice of the live items.
template <class Backend, class Prepare>
void prepare_addresses(Backend& on, const item_addresses& where, const Prepare& prepare) {
  if constexpr (!std::is_same_v<Prepare, addresses_ready>)
    run(on, limited(each(where.items * where.per_item, prepare), where.live, where.per_item));
}

/// Such a body, with a tuple of steps that must come first, unless they have run.
template <class Prepare, class Steps>
struct after_steps : Prepare {
  std::optional<Steps> steps;
};

template <class Backend, class Prepare, class Steps>
void prepare_addresses(Backend& on, const item_addresses& where, const after_steps<Prepare, Steps>& prepare) {
  if (prepare.steps) run_all(on, *prepare.steps);
  prepare_addresses(on, where, static_cast<const Prepare&>(prepare));
}

/// As a `scatter_job`, but writes each row as its `coded_layout`. With no addresses, item i goes to row i of
/// target 0.
struct quantize_job {
  item_addresses where;
  row_places places;
  any_rows source;
  row_format format;
  float largest_magnitude = 0;  // if above 0, in place of each row's own
  failed_rows failure{};
};

/// Each value becomes its code times its scale, rounded to the output's type.
struct decode_job {
  coded_rows source;
  any_rows output;

  template <class Format>
  HMOE_HOST_DEVICE float scale(std::int64_t row, std::int64_t block) const {
    return scale_of_block<Format>(block_scale_bytes<Format> > 0 ? source.scales.row(row) : nullptr,
                                  scales_rows<Format> ? source.row_scales.row(row) : nullptr, block);
  }
};

/// An item's output is the sum of the rows at its addresses, and then of `addend[item]` if given: in float32,
/// in order, each term one fused multiply-add.
struct gather_job {
  static constexpr std::int32_t none_wide = INT32_MAX;

  item_addresses where;
  row_places places;
  item_rows output;
  std::int64_t width = 0;
  element_type type = element_type::f32;  // of the terms, the addend and the output, unless they are wide
  any_rows addend{};
  bool weighted = false;
  // With float16, the rows of this target and later ones are float32, and so may the output be.
  std::int32_t first_wide = none_wide;
  bool wide_output = false;
  /// Only on the host: each target's rows are first summed apart, and rounded as a message would round them.
  bool by_target = false;
  failed_rows failure{};
  block_signals* signals = nullptr;
  small_tables tables{};

  HMOE_HOST_DEVICE bool mixed() const { return first_wide != none_wide || wide_output; }
};

/// Whether partial sums of this type must travel as float32. One may exceed float16's range although the
/// total does not; bfloat16 has float32's range.
constexpr bool needs_wide_partial_sums(element_type type) { return type == element_type::f16; }

/// The NaN that a GPU's arithmetic gives.
HMOE_HOST_DEVICE inline float failed_value() { return bits_as<float>(+float_magnitude_mask); }

/// What a sum starts from: adding to -0 changes no value, so a sum of one term is an exact copy. An empty sum
/// is +0.
inline constexpr float sum_start = -0.0F;

/// For each row below `*live_rows`: `dots` gets its dot product with `others`, if given; then the row is
/// multiplied by its weight.
struct weigh_job {
  any_rows rows;
  const std::int32_t* live_rows = nullptr;
  const float* weights = nullptr;
  any_rows others;
  float* dots = nullptr;
};

}  // namespace hmoe::detail
