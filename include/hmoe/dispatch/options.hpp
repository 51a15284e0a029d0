/// @file
/// The options of a dispatcher.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/core/view.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe {

/// The order in which combine sums a token's rows. Either gives the same bits every time.
enum class summation : std::uint8_t {
  by_node,    ///< Each rank sums its rows, and each node its ranks'. Rounding depends on the layout.
  by_choice,  ///< Returns every row, and sums at the source: the same bits on any ranks and links.
};

/// How messages get their sizes.
enum class sizing : std::uint8_t {
  exact,  ///< Each plan reads its counts back once, and only live rows travel.
  fixed,  ///< No read-back, so a layer can be captured in a CUDA graph. Messages are padded to their bounds.
};

/// Where the routing's weights apply.
enum class weighting : std::uint8_t {
  output,  ///< Combine multiplies each expert's output.
  input,   ///< Dispatch multiplies each expert's input, as in Llama 4.
  expert,  ///< Nowhere: the expert applies `inbox::weights()` itself.
};

/// The ways of making a plan. docs/dispatch.md says which to use when.
enum class dispatch_path : std::uint8_t {
  planned,  ///< `plan`, and then `dispatch`.
  direct,   ///< `dispatch` with a routing.
  tokens,   ///< `dispatch_tokens`.
  shared,   ///< `dispatch_shared`.
};

/// The shape of a layer, and how a dispatcher moves it. All ranks must give the same values, except for
/// `workspace`, `max_multiprocessors`, `zero_spare_rows` and the timeout.
struct dispatcher_options {
  std::int64_t experts = 0;     ///< Over all ranks.
  std::int64_t top_k = 0;       ///< Columns of the routing.
  std::int64_t hidden = 0;      ///< Elements in a token.
  std::int64_t max_tokens = 0;  ///< The most tokens in one rank's plan.

  /// The order in which combine sums.
  hmoe::summation summation = hmoe::summation::by_node;
  /// Whether messages carry only live rows, or are padded so that a graph can replay them.
  hmoe::sizing sizing = hmoe::sizing::exact;
  /// Where the routing's weights apply.
  hmoe::weighting weighting = hmoe::weighting::output;

  /// Each expert's rows start at a multiple of this many rows. The padding is zero.
  std::int64_t row_alignment = 1;
  /// If not 0, every expert has exactly this many rows, padding included: an `[experts, rows, hidden]` inbox.
  std::int64_t rows_per_expert = 0;
  /// Bounds an inbox, padding included. A routing that needs more is an overflow on all ranks.
  /// With 0 and exact sizes, the buffers start small and grow when a plan needs more. With 0 and fixed sizes
  /// they hold the worst case, in which every choice of every rank comes to one.
  std::int64_t max_inbox_rows = 0;
  /// The longest row that combine or a backward call will carry, if it is longer than a token.
  std::int64_t max_row_bytes = 0;
  /// How many inboxes can be alive at once. A call that brings rows into a matrix of the caller's needs one
  /// free, and so on the host does one that takes them from there along a plan from `plan`. The default is
  /// for a training step: its inbox, their gradient, and that one.
  int inboxes = 3;
  /// Slots that a placement may give a rank, beyond experts / ranks rounded up.
  int spare_slots = 0;
  /// The most multiprocessors that a split call's kernels may use; 0 for all. NCCL has its own setting.
  int max_multiprocessors = 0;

  /// The algorithm, the nodes, the timeout and the use of windows.
  exchange_options exchange{};
  /// Optional: the executor's memory for staging and planning, of at least
  /// `workspace_bytes(...).initial_workspace` bytes. It serves one dispatcher at a time. One that outgrows
  /// it, or finds it taken, allocates its own. So does one whose transport cannot call a message back, such
  /// as MPI on the host.
  vector_view<std::byte> workspace{};
  /// Whether each call zeroes all of an expert's `rows_per_expert` that hold no token. With false, only those
  /// up to the next multiple of `row_alignment` are zeroed, and the rest may hold anything. Their weights are
  /// still 0.
  bool zero_spare_rows = true;
};

}  // namespace hmoe
