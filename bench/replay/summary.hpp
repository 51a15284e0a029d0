// What a replay tells its user: load, drops and traffic.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "common/report.hpp"
#include "replay/run.hpp"

namespace hmoe::replay {

/// The rows whose traffic is counted, and the clusters to count it on besides the job's own.
struct traffic_question {
  std::int64_t hidden = 0;  ///< 0 takes the layer's, or a usual one.
  std::string dtype;        ///< Likewise when empty.
  summation order = summation::by_node;
  dispatch_path path = dispatch_path::planned;
  std::vector<topology> other_clusters;
};

/// Each prints a few lines, and gives the same facts in full for the JSON file.
bench::json summarize(std::ostream& out, const bench::rank_context& context, const routing_case& input,
                      const batch_results& results, traffic_question question);
bench::json summarize(std::ostream& out, const placement_case& input, const placement& table);

}  // namespace hmoe::replay
