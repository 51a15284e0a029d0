/// @file
/// What dispatchers report, and what the queries about them take and give.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <hmoe/core/row_format.hpp>
#include <hmoe/dispatch/options.hpp>
#include <hmoe/dispatch/placement.hpp>
#include <hmoe/exchange/options.hpp>
#include <hmoe/exchange/traffic.hpp>

namespace hmoe {

/// What a dispatcher has done on one rank since construction.
struct dispatch_counters {
  std::int64_t choices = 0;                   ///< Of this rank's live tokens.
  std::int64_t dropped = 0;                   ///< Those among them with no expert.
  std::vector<std::int64_t> rows_received{};  ///< By source rank, over all plans.
  std::vector<peer_counters> peers{};         ///< Messages, bytes and waits, by rank.
};

/// Bytes of the executor's memory on one rank, whichever paths and executor it uses. Where buffers grow with
/// use, the first three are the most that they can reach.
struct memory_needs {
  std::int64_t inboxes = 0;  ///< All of them.
  std::int64_t workspace =
      0;  ///< Messages, the window and planning. It covers a fall-back from windows to messages.
  std::int64_t per_plan = 0;         ///< For each plan that is alive.
  std::int64_t initial_inboxes = 0;  ///< What a new dispatcher has of `inboxes`.
  std::int64_t initial_workspace =
      0;  ///< What it has for messages and planning, and enough for `options.workspace`.
  std::int64_t initial_window = 0;  ///< What it has in /dev/shm, or a `cudaMalloc` block, beside any inboxes.
};

/// The bytes that a rank holds.
struct step_memory {
  std::int64_t inboxes = 0;    ///< All of them.
  std::int64_t window = 0;     ///< For the rows that cross its node.
  std::int64_t workspace = 0;  ///< For messages and planning.
  std::int64_t per_plan = 0;   ///< For each plan that is alive.

  /// With one plan.
  std::int64_t total() const { return inboxes + window + workspace + per_plan; }
};

/// What `dispatch_traffic` needs to know beyond the dispatcher's options.
struct traffic_options {
  /// Left empty, `placement::even`.
  std::optional<hmoe::placement> placement{};
  /// The path. A step that is not counted has no traffic of a plan, since its dispatch carries the ids and
  /// weights. A shared one reads the first rank's ids.
  dispatch_path path = dispatch_path::planned;
  /// The format in which dispatch sends.
  row_format format = row_format::none;
  /// The format in which combine sends between nodes.
  row_format combine_format = row_format::none;
  /// As the routing's.
  std::int64_t max_tokens = 0;
  /// Whether the executor is a GPU's, which uses its windows in another way than the host's.
  bool on_gpus = false;
};

/// What all ranks send in one layer's forward pass.
struct layer_traffic {
  algorithm_choice chosen_algorithm{};    ///< The algorithm that tokens follow, and why.
  traffic plan{};                         ///< Counts, and each travelling token's ids and weights.
  traffic dispatch{};                     ///< The rows on their way out.
  traffic combine{};                      ///< The rows and partial sums on their way back.
  std::vector<std::int64_t> rank_rows{};  ///< The rows that each rank's experts receive.
  step_memory memory{};  ///< Of the rank that holds the most, once a new dispatcher has run the step.
};

}  // namespace hmoe
