// The jobs of the row primitives, which each executor implements: `scatter_rows`, `gather_rows`,
// `weigh_rows` and `decode_rows`.
//
// An item is a token, or a token that a relay holds. It has a few addresses, one per choice. Scattering
// copies the item's row to each address; gathering sums the rows at them. So dispatch and combine share their
// tables. `gather_rows` may be given `each` steps to do afterwards, which a GPU does in the same launch.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/core/view.hpp>
#include <hmoe/detail/core/nan_fill.hpp>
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
  // A target that is not negative is the local index of the neighbour whose inbox holds the row.
  static constexpr std::int32_t nowhere = -1;
  static constexpr std::int32_t staged = -2;        // the row is in a message
  static constexpr std::int32_t staged_again = -3;  // an earlier choice of the item already put it there
  static constexpr std::int32_t failed = -4;        // a bad id or an overflow: what it would return is NaN
  static constexpr std::int32_t first_region = -5;  // this and lower targets count through a `region_table`

  std::int32_t target = nowhere;
  std::int32_t row = 0;
  float weight = 0;

  HMOE_HOST_DEVICE bool in_inbox() const { return target >= 0; }
  HMOE_HOST_DEVICE bool in_region() const { return target <= first_region; }
  HMOE_HOST_DEVICE bool has_row() const { return in_inbox() || target == staged || in_region(); }
  HMOE_HOST_DEVICE std::int32_t region() const { return first_region - target; }
};

HMOE_HOST_DEVICE inline address region_address(std::int32_t region, std::int32_t row, float weight = 1) {
  return {address::first_region - region, row, weight};
}

/// The places of a direct call's messages. Those in windows have two copies, which barriers use in turn.
struct region_table {
  std::byte* const* starts = nullptr;  // [2][count]
  std::int32_t count = 0;
  std::int32_t barriers_ahead = 0;  // 1 before the call's barrier, and 0 after it
  const std::uint64_t* barriers_entered = nullptr;

  HMOE_HOST_DEVICE std::byte* start(std::int32_t region) const {
    const std::uint64_t barrier = barriers_entered == nullptr ? 0 : *barriers_entered + barriers_ahead;
    return starts[(barrier % 2 == 0 ? 0 : count) + region];
  }
};

/// Turns addresses into pointers. An inbox buffer starts with a float per row, and has its rows further on.
struct row_places {
  std::byte* const* buffers = nullptr;  // of the neighbours
  std::int64_t values_offset = 0;
  std::int64_t rows_offset = 0;
  std::int64_t stride = 0;  // in the neighbours' buffers
  std::byte* staging = nullptr;
  std::int64_t staging_stride = 0;  // also in the regions
  int self = 0;
  std::byte* own_rows = nullptr;  // perhaps the user's
  std::int64_t own_stride = 0;
  float* own_values = nullptr;
  region_table regions{};
  std::int64_t region_offset = 0;  // of a region's first row

  HMOE_HOST_DEVICE std::byte* row(address at) const {
    if (at.target == self) return own_rows + at.row * own_stride;
    if (at.in_region()) return regions.start(at.region()) + region_offset + at.row * staging_stride;
    return at.in_inbox() ? buffers[at.target] + rows_offset + at.row * stride
                         : staging + at.row * staging_stride;
  }
  HMOE_HOST_DEVICE float* value(address at) const {
    return (at.target == self ? own_values : reinterpret_cast<float*>(buffers[at.target] + values_offset)) +
           at.row;
  }
  /// Every address and stride or-ed together, to find their common alignment.
  std::uintptr_t alignment_bits() const {
    return reinterpret_cast<std::uintptr_t>(own_rows) | reinterpret_cast<std::uintptr_t>(staging) |
           static_cast<std::uintptr_t>(own_stride | stride | staging_stride | rows_offset | region_offset);
  }
};

struct item_addresses {
  const address* all = nullptr;
  std::int64_t items = 0;
  int per_item = 0;
  const std::int32_t* halted = nullptr;  // on a GPU: set after a failure, when the places cannot be trusted
  const std::int32_t* live = nullptr;    // how many of the items count, where the host does not know

  HMOE_HOST_DEVICE std::int64_t live_items() const {
    return live == nullptr ? items : smaller<std::int64_t>(items, *live);
  }
  HMOE_HOST_DEVICE const address* of(std::int64_t item) const { return all + item * per_item; }
};

/// Copies each item's bytes to its addresses, `column_offset` bytes into the rows, and its weights to their
/// values.
struct scatter_job {
  item_addresses where;
  row_places places;
  matrix_view<const std::byte> source;
  std::int64_t column_offset = 0;
  const address* sources = nullptr;  // by item: where its bytes are, if not in `source`
  std::int64_t inbox_rows = 0;       // that it writes, if they are far fewer than the addresses
  failed_rows failure{};

  HMOE_HOST_DEVICE const std::byte* source_of(std::int64_t item) const {
    return sources == nullptr ? source.row(item) : places.row(sources[item]);
  }
};

/// As above, but writes each row as its `coded_layout`. With no addresses, item i goes to staged row i.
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

/// `output[item]` is the sum of the rows at its addresses, then `addend[item]` if given: in float32, in
/// order, each term one fused multiply-add.
struct gather_job {
  item_addresses where;
  row_places places;
  any_rows output;
  any_rows addend;
  bool weighted = false;
  bool wide_staging = false;         // staged rows are float32, and the other terms float16
  const address* outputs = nullptr;  // by item: where its sum goes, if not to `output`
  failed_rows failure{};

  /// Null for an item that is left out.
  HMOE_HOST_DEVICE std::byte* output_of(std::int64_t item) const {
    if (outputs == nullptr) return output.row<std::byte>(item);
    return outputs[item].has_row() ? places.row(outputs[item]) : nullptr;
  }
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
