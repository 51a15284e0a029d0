/// @file
/// Which ranks share a node.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include <hmoe/core/limits.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe {

/// The node of each rank. Nodes may be uneven and interleaved; they are numbered in order of their first
/// rank.
class topology {
 public:
  /// No ranks. As an option, it means "discover the nodes".
  topology() = default;

  /// Ranks with equal names share a node.
  static topology from_names(const std::vector<std::string>& name_of_rank) {
    detail::require_in_range("the number of ranks", std::ssize(name_of_rank), 1, limits::ranks);
    topology made;
    std::map<std::string, int> numbers;
    for (const std::string& name : name_of_rank) {
      const auto [entry, is_new] = numbers.try_emplace(name, made.nodes());
      if (is_new) made.nodes_.push_back({.name = name, .ranks = {}});
      std::vector<int>& neighbours = made.nodes_[entry->second].ranks;
      neighbours.push_back(made.ranks());
      made.places_.push_back({.node = entry->second, .local_index = static_cast<int>(neighbours.size()) - 1});
    }
    return made;
  }

  /// Ranks with equal labels share a node: `{0, 1, 0, 1}` interleaves two nodes.
  static topology from_labels(const std::vector<int>& label_of_rank) {
    std::vector<std::string> names;
    names.reserve(label_of_rank.size());
    for (const int label : label_of_rank) names.push_back(std::to_string(label));
    return from_names(names);
  }

  /// Consecutive ranks fill nodes of these sizes: `{3, 2}` puts ranks 0 to 2 on one node, and 3 and 4 on
  /// another.
  static topology from_sizes(const std::vector<int>& node_sizes) {
    std::vector<int> labels;
    int node = 0;
    for (const int size : node_sizes) {
      detail::require_in_range("a node's size", size, 1, limits::ranks);
      detail::require_in_range("the number of ranks", std::ssize(labels) + size, 1, limits::ranks);
      labels.insert(labels.end(), size, node++);
    }
    return from_labels(labels);
  }

  /// The number of ranks.
  int ranks() const { return static_cast<int>(places_.size()); }
  /// The number of nodes.
  int nodes() const { return static_cast<int>(nodes_.size()); }
  /// The rank's node, from 0. Like the members below, it throws `std::out_of_range` for a bad index.
  int node_of(int rank) const { return places_.at(rank).node; }
  /// The rank's position among those of its node.
  int local_index(int rank) const { return places_.at(rank).local_index; }
  /// The node's ranks, in rising order.
  std::span<const int> ranks_of(int node) const { return nodes_.at(node).ranks; }
  /// The node's name as errors give it: its host name, or its label.
  const std::string& name_of(int node) const { return nodes_.at(node).name; }

 private:
  struct place {
    int node;
    int local_index;
  };
  struct members {
    std::string name;
    std::vector<int> ranks;
  };

  std::vector<place> places_;
  std::vector<members> nodes_;
};

}  // namespace hmoe
