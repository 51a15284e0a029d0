/// @file
/// Limits on sizes. They sit far above today's models, and keep every product of sizes within 64 bits.
#pragma once

#include <cstdint>

/// Larger sizes are refused with `errc::invalid_argument`.
namespace hmoe::limits {

/// Experts, and slots with replicas. Counts and tables of this length stay cheap to clear and to send.
inline constexpr std::int64_t experts = std::int64_t{1} << 20;

/// Choices per token. A token's destinations must fit in a GPU block's shared memory.
inline constexpr std::int64_t top_k = 1024;

/// Ranks of one transport. Every rank keeps a few tables of this length.
inline constexpr std::int64_t ranks = std::int64_t{1} << 16;

/// Choices (tokens x k) on one rank, and rows in one buffer: row numbers are 32-bit, byte offsets 64-bit.
inline constexpr std::int64_t rows = (std::int64_t{1} << 31) - 2;

/// Elements in a row.
inline constexpr std::int64_t width = std::int64_t{1} << 24;

/// Bytes of one view or workspace: 256 TiB, a whole 48-bit address space.
inline constexpr std::int64_t bytes = std::int64_t{1} << 48;

}  // namespace hmoe::limits
