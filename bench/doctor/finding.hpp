// One line of the doctor's report.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/rank_names.hpp"

namespace hmoe::doctor {

enum class severity : std::uint8_t {
  ok,
  warning,  ///< The job would run, but slowly or not as meant.
  problem,  ///< The job would fail.
};

struct finding {
  severity level;
  std::string topic;
  std::string what;
  std::string remedy{};
};

using findings = std::vector<finding>;

inline bool has_problem(const findings& all) {
  return std::ranges::count(all, severity::problem, &finding::level) > 0;
}

inline std::string mebibytes(std::int64_t bytes) { return bench::text(bytes >> 20, " MiB"); }

/// Ranks by what `describe(rank)` says of them. Those of which it says nothing are left out.
template <class Describe>
std::map<std::string, std::vector<int>> group_ranks(int ranks, const Describe& describe) {
  std::map<std::string, std::vector<int>> groups;
  for (int rank = 0; rank < ranks; ++rank) {
    if (const std::string said = describe(rank); !said.empty()) groups[said].push_back(rank);
  }
  return groups;
}

}  // namespace hmoe::doctor
