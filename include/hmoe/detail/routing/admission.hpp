// Admits the best few items of each bin, over all ranks: those of highest priority, and the earliest on a
// tie.
//
// A radix selection finds each bin's cutoff from histograms, so ranks exchange counts and never items.
// `Items` has `size()`, `bin(i)`, negative to leave an item out, and an unsigned `priority(i)`.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/exchange_check.hpp>
#include <hmoe/detail/routing/lanes.hpp>
#include <hmoe/detail/routing/rank_sums.hpp>

namespace hmoe::detail {

/// Wider digits would save passes, but the histograms are cleared and exchanged in each.
inline constexpr int digit_bits = 4;
inline constexpr int digit_values = 1 << digit_bits;
inline constexpr int float_priority_bits = 32;

HMOE_HOST_DEVICE inline std::uint32_t priority_of(float value) {
  return static_cast<std::uint32_t>(key_of(value)) - static_cast<std::uint32_t>(excluded_key);
}

/// Items above the cutoff are admitted, and the first `room` of those on it.
struct bin_cutoff {
  std::uint32_t priority;
  std::int64_t room;
};

/// How many items a bin admits, in the executor's memory or else known to the host.
struct quota {
  std::int64_t value = 0;
  const std::int64_t* stored = nullptr;
  exchange_check check{};

  HMOE_HOST_DEVICE std::int64_t get() const { return stored == nullptr ? value : *stored; }
};

struct start_cutoffs {
  bin_cutoff* cutoffs;
  quota room;
  HMOE_HOST_DEVICE void operator()(std::int64_t bin) const { cutoffs[bin] = {0, room.get()}; }
};

template <class Items>
struct count_digits {
  Items items;
  const bin_cutoff* cutoffs;
  std::int32_t* histograms;
  int shift;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const std::int32_t bin = items.bin(i);
    if (bin < 0) return;
    const std::uint32_t digit = (items.priority(i) ^ cutoffs[bin].priority) >> shift;
    if (digit < digit_values) atomic_add(histograms + (std::int64_t{bin} * digit_values + digit), 1);
  }
};

/// Fixes one more digit of the cutoff, and clears the histogram for the next.
struct refine_cutoff {
  bin_cutoff* cutoffs;
  std::int32_t* histograms;
  int shift;

  HMOE_HOST_DEVICE void operator()(std::int64_t bin) const {
    std::int32_t* const counts = histograms + bin * digit_values;
    bin_cutoff cutoff = cutoffs[bin];
    std::uint32_t digit = digit_values - 1;
    for (; digit > 0 && counts[digit] < cutoff.room; --digit) cutoff.room -= counts[digit];
    cutoffs[bin] = {cutoff.priority | (digit << shift), cutoff.room};
    for (int other = 0; other < digit_values; ++other) counts[other] = 0;
  }
};

template <class Items>
struct bin_if_at_cutoff {
  Items items;
  const bin_cutoff* cutoffs;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const std::int32_t bin = items.bin(i);
    return bin >= 0 && items.priority(i) == cutoffs[bin].priority ? bin : -1;
  }
};

struct subtract_earlier_ties {
  bin_cutoff* cutoffs;
  matrix_view<std::int32_t> ties;
  int rank;
  HMOE_HOST_DEVICE void operator()(std::int64_t bin) const {
    cutoffs[bin].room -= column_sum(ties, bin, rank);
  }
};

/// The outcome. It lasts as long as the frame it was made in.
template <class Items>
struct admission {
  Items items;
  const bin_cutoff* cutoffs;
  const std::int32_t* tie_ordinals;
  exchange_check check;

  /// For an item that has a bin.
  HMOE_HOST_DEVICE bool admits(std::int64_t i) const {
    const bin_cutoff cutoff = cutoffs[items.bin(i)];
    const std::uint32_t priority = items.priority(i);
    return priority == cutoff.priority ? tie_ordinals[i] < cutoff.room : priority > cutoff.priority;
  }
};

/// Priorities are below 2^`priority_bits`.
template <class Backend, class Items>
admission<Items> admit_best(const any_scope<Backend>& scope, scratch_frame& frame, const Items& items,
                            std::int32_t bins, int priority_bits, quota room) {
  Backend& backend = scope.backend();
  bin_cutoff* const cutoffs = frame.take<bin_cutoff>(bins).data;
  run(backend, each(bins, start_cutoffs{cutoffs, room}));
  if (priority_bits > 0) {
    const auto histograms = frame.take<std::int32_t>(std::int64_t{bins} * digit_values);
    clear(backend, histograms);
    for (int shift = (priority_bits - 1) / digit_bits * digit_bits; shift >= 0; shift -= digit_bits) {
      run(backend, each(items.size(), count_digits<Items>{items, cutoffs, histograms.data, shift}));
      sum_over_ranks(scope, histograms);
      run(backend, each(bins, refine_cutoff{cutoffs, histograms.data, shift}));
    }
  }
  std::int32_t* const ordinals = frame.take<std::int32_t>(items.size()).data;
  const auto ties = frame.take<std::int32_t>(bins);
  run(backend, rank_keys(items.size(), bins, bin_if_at_cutoff<Items>{items, cutoffs}, ordinals, ties.data));
  if (scope.is_collective()) {
    const matrix_view<std::int32_t> all_ties = gather_ranks(scope, frame, ties);
    room.check.last_gathered = all_ties.data;
    run(backend, each(bins, subtract_earlier_ties{cutoffs, all_ties, scope.rank()}));
  }
  return {items, cutoffs, ordinals, room.check};
}

}  // namespace hmoe::detail
