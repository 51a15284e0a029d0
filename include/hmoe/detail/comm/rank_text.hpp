// Lists of ranks, as errors name them.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include <hmoe/core/topology.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// "a", "a and b", "a, b and c".
inline std::string join_with_and(const std::vector<std::string>& items) {
  std::string joined;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (i > 0) joined += i + 1 == items.size() ? " and " : ", ";
    joined += items[i];
  }
  return joined;
}

/// "expert 5" or "experts 0-4, 6 and 7", from rising numbers.
inline std::string name_numbered(const char* noun, const std::vector<int>& numbers) {
  std::vector<std::string> runs;
  for (std::size_t first = 0; first < numbers.size();) {
    std::size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    if (last == first + 1) last = first;
    runs.push_back(last == first ? text(numbers[first]) : text(numbers[first], "-", numbers[last]));
    first = last + 1;
  }
  return text(noun, numbers.size() == 1 ? " " : "s ", join_with_and(runs));
}

inline std::string name_ranks(const std::vector<int>& ranks) { return name_numbered("rank", ranks); }

/// "rank 5 (node gpu-c) and ranks 8-11 (node gpu-d)". Nodes are left out while they are still unknown.
inline std::string name_ranks(const std::vector<int>& ranks, const topology& nodes) {
  if (nodes.ranks() == 0) return name_ranks(ranks);
  std::map<int, std::vector<int>> by_node;
  for (const int rank : ranks) by_node[nodes.node_of(rank)].push_back(rank);
  std::vector<std::string> groups;
  groups.reserve(by_node.size());
  for (const auto& [node, members] : by_node) {
    groups.push_back(text(name_ranks(members), " (node ", nodes.name_of(node), ")"));
  }
  return join_with_and(groups);
}

/// "8 on ranks 0-6, 6 on rank 7", in order of first rank.
inline std::string name_differences(const std::map<int, std::string>& value_of_rank) {
  std::vector<std::string> values;
  std::map<std::string, std::vector<int>> holders;
  for (const auto& [rank, value] : value_of_rank) {
    if (!holders.contains(value)) values.push_back(value);
    holders[value].push_back(rank);
  }
  std::string said;
  for (const std::string& value : values)
    said += text(said.empty() ? "" : ", ", value, " on ", name_ranks(holders[value]));
  return said;
}

}  // namespace hmoe::detail
