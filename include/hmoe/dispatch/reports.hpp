/// @file
/// What dispatchers and the queries about them report.
#pragma once

#include <cstdint>
#include <vector>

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

/// Bytes of the executor's memory on one rank. docs/dispatch.md gives the formula. Where buffers grow with
/// use, the first three are the most that they can reach.
struct memory_needs {
  std::int64_t inboxes = 0;    ///< All of them. With windows, in /dev/shm or a `cudaMalloc` block.
  std::int64_t workspace = 0;  ///< Staging and planning. It covers a fall-back from windows to messages.
  std::int64_t per_plan = 0;   ///< For each plan that is alive.
  std::int64_t initial_inboxes = 0;    ///< What a new dispatcher has of `inboxes`.
  std::int64_t initial_workspace = 0;  ///< What it has of `workspace`, and enough for `options.workspace`.
};

/// What all ranks send in one layer's forward pass.
struct layer_traffic {
  algorithm_choice chosen_algorithm{};    ///< The algorithm that tokens follow, and why.
  traffic plan{};                         ///< Counts, and each travelling token's ids and weights.
  traffic dispatch{};                     ///< The rows on their way out.
  traffic combine{};                      ///< The rows and partial sums on their way back.
  std::vector<std::int64_t> rank_rows{};  ///< The rows that each rank's experts receive.
};

}  // namespace hmoe
