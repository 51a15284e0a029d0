// Lists of ranks, spelled as the library's errors spell them.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include <hmoe/core/topology.hpp>

#include "common/text.hpp"

namespace hmoe::bench {

/// "a", "a and b", "a, b and c".
inline std::string join_with_and(const std::vector<std::string>& items) {
  std::string joined;
  for (std::size_t i = 0; i < items.size(); ++i)
    joined += (i == 0 ? "" : (i + 1 == items.size() ? " and " : ", ")) + items[i];
  return joined;
}

/// "rank 5" or "ranks 0-4, 6 and 7", from rising ranks.
inline std::string name_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last == first + 1) last = first;
    runs.push_back(last == first ? text(ranks[first]) : text(ranks[first], "-", ranks[last]));
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + join_with_and(runs);
}

/// "rank 5 (node gpu-c) and ranks 8-11 (node gpu-d)". An empty topology leaves the nodes out.
inline std::string name_ranks(const std::vector<int>& ranks, const topology& nodes) {
  if (nodes.ranks() == 0) return name_ranks(ranks);
  std::map<int, std::vector<int>> by_node;
  for (const int rank : ranks) by_node[nodes.node_of(rank)].push_back(rank);
  std::vector<std::string> groups;
  groups.reserve(by_node.size());
  for (const auto& [node, members] : by_node)
    groups.push_back(text(name_ranks(members), " (node ", nodes.name_of(node), ")"));
  return join_with_and(groups);
}

/// The ranks whose entry is `value`.
inline std::vector<int> ranks_with(const std::vector<std::string>& value_of_rank, const std::string& value) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(value_of_rank); ++rank) {
    if (value_of_rank[rank] == value) ranks.push_back(rank);
  }
  return ranks;
}

/// "8 on ranks 0-6, 6 on rank 7"; empty if all ranks have the same value.
inline std::string name_differences(const std::vector<std::string>& value_of_rank) {
  if (std::ranges::count(value_of_rank, value_of_rank.front()) == std::ssize(value_of_rank)) return "";
  std::string said;
  for (auto value = value_of_rank.begin(); value != value_of_rank.end(); ++value) {
    if (std::find(value_of_rank.begin(), value, *value) == value)
      said += text(said.empty() ? "" : ", ", *value, " on ", name_ranks(ranks_with(value_of_rank, *value)));
  }
  return said;
}

}  // namespace hmoe::bench
