/// @file
/// The formats in which rows can travel. docs/formats.md defines each.
#pragma once

#include <array>
#include <cstdint>

namespace hmoe {

/// How a row is quantised. A value is its code times the scale of its block.
enum class row_format : std::uint8_t {
  none,      ///< Not by hmoe: rows keep their type, or are codes of your own.
  fp8,       ///< E4M3, and a float32 scale for each 128 values.
  fp8_pow2,  ///< E4M3, and an E8M0 scale for each 128 values.
  mxfp8,     ///< E4M3, and an E8M0 scale for each 32 values.
  mxfp4,     ///< E2M1, and an E8M0 scale for each 32 values.
  nvfp4,     ///< E2M1, an E4M3 scale for each 16 values, and a float32 divisor for the row.
  int8,      ///< int8, and a float32 scale for the row.
};

/// All but `none`.
inline constexpr std::array quantized_formats{row_format::fp8,   row_format::fp8_pow2, row_format::mxfp8,
                                              row_format::mxfp4, row_format::nvfp4,    row_format::int8};

/// An order of scales that a matrix product reads. Rows and blocks that only fill it up have zeros.
enum class scale_layout : std::uint8_t {
  /// DeepGEMM's on Hopper: float32 `[blocks, rows]`, with rows rounded up to 4.
  by_block,
  /// DeepGEMM's on Blackwell: four E8M0 bytes in each int32 of `[blocks / 4, rows]`, with rows rounded up
  /// to 4.
  packed_by_block,
  /// Blackwell's for MX and NVFP4: the scales' bytes, in tiles of 128 rows by 4 blocks.
  tiled,
};

}  // namespace hmoe
