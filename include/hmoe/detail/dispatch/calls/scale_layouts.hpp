// Puts scales in the orders that matrix products read.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/values/lease.hpp>

namespace hmoe::detail {

/// Where each scale of a matrix goes.
struct arranged_scales {
  /// Blocks in an int32, and in a tile's row.
  static constexpr std::int64_t blocks_together = 4;
  /// DeepGEMM's loads need 16 bytes.
  static constexpr std::int64_t aligned_rows = 4;
  static constexpr std::int64_t tile_rows = 128;
  /// A tile interleaves its rows in runs of this many.
  static constexpr std::int64_t run_rows = 32;

  scale_layout layout;
  std::int64_t rows;
  std::int64_t blocks;

  HMOE_HOST_DEVICE std::int64_t all_rows() const {
    return round_up(rows, layout == scale_layout::tiled ? +tile_rows : +aligned_rows);
  }
  HMOE_HOST_DEVICE std::int64_t all_blocks() const {
    return layout == scale_layout::by_block ? blocks : round_up(blocks, blocks_together);
  }
  HMOE_HOST_DEVICE std::int64_t scales() const { return all_rows() * all_blocks(); }
  std::int64_t bytes() const {
    return scales() * (layout == scale_layout::by_block ? std::int64_t{sizeof(float)} : 1);
  }

  HMOE_HOST_DEVICE std::int64_t index(std::int64_t row, std::int64_t block) const {
    if (layout == scale_layout::by_block) return block * all_rows() + row;
    const std::int64_t group = block / blocks_together;
    std::int64_t word = group * all_rows() + row;
    if (layout == scale_layout::tiled) {
      const std::int64_t tile = row / tile_rows * (all_blocks() / blocks_together) + group;
      word = tile * tile_rows + row % run_rows * (tile_rows / run_rows) + row % tile_rows / run_rows;
    }
    return word * blocks_together + block % blocks_together;
  }
};

/// Refuses a layout that cannot hold this format's scales.
inline arranged_scales arrangement(const coded_rows& rows, scale_layout layout) {
  return with_format(rows.format, [&]<class Format>(Format) {
    const bool fits = layout == scale_layout::by_block          ? true
                      : layout == scale_layout::packed_by_block ? has_e8m0_scales<Format>
                                                                : block_scale_bytes<Format> == 1;
    require(fits, "this layout holds scales of one byte", layout == scale_layout::tiled ? "" : " in E8M0",
            ", which ", Format::name, " does not have; use scale_layout::by_block.");
    constexpr std::int64_t scale_bytes = block_scale_bytes<Format>;
    return arranged_scales{layout, rows.codes.rows,
                           scale_bytes == 0 ? 1 : rows.scales.columns / larger<std::int64_t>(scale_bytes, 1)};
  });
}

/// Which of an inbox's rows hold tokens. With no plan, all do.
struct filled_rows {
  const std::int32_t* live_rows = nullptr;
  const std::int32_t* offsets = nullptr;  // null if there is no padding
  const std::int32_t* counts = nullptr;
  std::int64_t slots = 0;
  std::int64_t first = 0;  // of the rows that are asked about

  HMOE_HOST_DEVICE bool has(std::int64_t index) const {
    if (live_rows == nullptr) return true;
    const std::int64_t row = first + index;
    if (row >= *live_rows || offsets == nullptr) return row < *live_rows;
    std::int64_t slot = 0;
    for (std::int64_t end = slots; end - slot > 1;) {
      const std::int64_t middle = (slot + end) / 2;
      (offsets[middle] <= row ? slot : end) = middle;
    }
    return row < offsets[slot] + counts[slot];
  }
};

/// By row and block, with those that only fill the layout up.
template <class Format>
struct place_scale {
  decode_job from;
  filled_rows filled;
  arranged_scales order;
  std::byte* to;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto [row, block] = split_index(i, static_cast<std::uint32_t>(order.all_blocks()));
    const bool real = row < order.rows && block < order.blocks && filled.has(row);
    if (order.layout == scale_layout::by_block)
      reinterpret_cast<float*>(to)[order.index(row, block)] = real ? as_float(row, block) : 0;
    else
      to[order.index(row, block)] = real ? from.source.scales(row, block) : std::byte{0};
  }

  /// E8M0 has no zero, and gives a block of zeros a subnormal scale, on which DeepGEMM traps. Any scale suits
  /// it.
  HMOE_HOST_DEVICE float as_float(std::int64_t row, std::int64_t block) const {
    const float scale = from.scale<Format>(row, block);
    if (!has_e8m0_scales<Format> || from.source.scales(row, block) != std::byte{0}) return scale;
    using code = typename Format::code;
    bool zeros = true;
    const std::int64_t end =
        smaller((block + 1) * Format::block, from.source.codes.columns * CHAR_BIT / code::bits);
    for (std::int64_t column = block * Format::block; column < end; ++column)
      zeros &= code::decode(code_at<code>(from.source.codes.row(row), column)) == 0;
    return zeros ? 0 : scale;
  }
};

/// `made` is the rows' plan, if it is known, and `first` the first row that it brought.
template <class Backend>
void arrange_scales(Backend& on, const coded_rows& rows, const plan_summary* made, const std::byte* first,
                    const arranged_scales& order, std::byte* to) {
  filled_rows filled;
  if (made != nullptr && rows.codes.stride > 0) {
    filled =
        filled_rows{made->live_rows, made->token_slots == nullptr ? made->offsets : nullptr, made->counts,
                    std::ssize(made->experts), (rows.codes.data - first) / rows.codes.stride};
  }
  with_format(rows.format, [&]<class Format>(Format) {
    run(on, each(order.scales(), place_scale<Format>{{rows, {}}, filled, order, to}));
  });
}

}  // namespace hmoe::detail
