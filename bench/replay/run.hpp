// Runs a routing or layer case on the job's ranks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/job.hpp"
#include "replay/case.hpp"

namespace hmoe::replay {

/// Of the whole batch.
struct batch_results {
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
  std::optional<std::vector<float>> identity_weights;  ///< By token, if the gate has identity experts.
  std::vector<std::int32_t> requested, kept;           ///< By expert: choices before and after capacity.
  std::map<std::string, float> scalars;                ///< By the name of the output.
  std::vector<float> y, dx, drouter;
  swiglu_weights expert_gradients;
};

/// One of `parts` consecutive, near-equal runs. The longer ones come first.
struct share {
  share(std::int64_t total, int parts, int part)
      : first(part * (total / parts) + std::min<std::int64_t>(part, total % parts)),
        size(total / parts + (part < total % parts ? 1 : 0)) {}

  std::int64_t first;
  std::int64_t size;
};

/// As `--path` spells them, in the order of `dispatch_path`.
inline std::vector<std::string> path_names() { return {"planned", "direct", "tokens", "shared"}; }

inline std::string name_of_path(dispatch_path path) { return path_names()[static_cast<std::size_t>(path)]; }

/// The tokens that a rank gives its dispatcher: on the shared path, all of them.
inline share dispatched_by(int rank, int ranks, std::int64_t tokens, dispatch_path path) {
  return path == dispatch_path::shared ? share(tokens, 1, 0) : share(tokens, ranks, rank);
}

/// For the routed batch on the topology of `exchange`, with an inbox no larger than the busiest rank needs.
inline dispatcher_options dispatcher_options_for(const routing_case& input, const batch_results& routed,
                                                 std::int64_t hidden, summation order, dispatch_path path,
                                                 const exchange_options& exchange) {
  const int ranks = exchange.topology.ranks();
  const std::vector<double> loads(routed.kept.begin(), routed.kept.end());
  const double busiest = std::ranges::max(rank_loads(loads, placement::even(input.experts, ranks)));
  return {.experts = input.experts,
          .top_k = input.top_k,
          .hidden = hidden,
          .max_tokens = dispatched_by(0, ranks, input.tokens, path).size,
          .summation = order,
          .max_inbox_rows = static_cast<std::int64_t>(busiest),
          .exchange = exchange};
}

/// Collective; every rank gets the results.
batch_results run_on_host(bench::rank_context& context, const routing_case& input, summation order,
                          dispatch_path path);
batch_results run_on_gpu(bench::rank_context& context, const routing_case& input, summation order,
                         dispatch_path path);

}  // namespace hmoe::replay
