// The experts whose weights this process holds, from which a job's members rebuild their placements.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/agreement.hpp>
#include <hmoe/detail/recovery/surviving_table.hpp>

namespace hmoe::detail {

class held_slots {
 public:
  /// Counts the changes of placement.
  std::int64_t version() const { return version_; }

  bool has_table(int layer) const { return layers_.contains(layer); }

  placement table(int layer) const {
    require(has_table(layer), "layer ", layer, " has no placement yet; set one first.");
    return surviving_table(layers_.at(layer).experts, layers_.at(layer).of_rank);
  }

  /// This rank has the weights for `next`, but the others may not.
  void prepare(int layer, const placement& next, std::function<void()> adopt) {
    slot_lists lists{next.experts(), {}};
    for (int rank = 0; rank < next.ranks(); ++rank)
      lists.of_rank.emplace_back(next.experts_of(rank).begin(), next.experts_of(rank).end());
    prepared_ = {layer, std::move(lists), std::move(adopt)};
  }

  /// Every rank has prepared the same table.
  void commit() {
    change made = *std::exchange(prepared_, std::nullopt);
    layers_[made.layer] = std::move(made.lists);
    ++version_;
    if (made.adopt) made.adopt();
  }

  void cancel() { prepared_.reset(); }

  void forget_all() {
    layers_.clear();
    cancel();
  }

  /// Collective among new members. `newest` is their largest version: if any rank got that far, all had
  /// prepared it.
  void share(checked_transport& peers, std::int64_t newest) {
    if (prepared_ && version_ + 1 == newest) commit();
    cancel();
    if (std::exchange(version_, newest) != newest) forget_all();
    std::ostringstream mine;
    for (const auto& [layer, lists] : layers_) {
      mine << layer << ' ' << lists.experts;
      for (const std::int32_t expert : lists.of_rank[rank_]) mine << ' ' << expert;
      mine << '\n';
    }
    const std::vector<std::string> all = gather_text(peers, mine.str());
    rank_ = peers.rank();
    layers_.clear();
    for (int rank = 0; rank < peers.size(); ++rank) {
      std::istringstream lines(all[rank]);
      for (std::string line; std::getline(lines, line);) read_line(line, rank, peers.size());
    }
  }

 private:
  struct slot_lists {
    std::int32_t experts = 0;
    std::vector<std::vector<std::int32_t>> of_rank;
  };
  struct change {
    int layer;
    slot_lists lists;
    std::function<void()> adopt;
  };

  void read_line(const std::string& line, int rank, int ranks) {
    std::istringstream numbers(line);
    int layer = 0;
    numbers >> layer;
    slot_lists& lists = layers_[layer];
    numbers >> lists.experts;
    lists.of_rank.resize(ranks);
    for (std::int32_t expert = 0; numbers >> expert;) lists.of_rank[rank].push_back(expert);
  }

  std::map<int, slot_lists> layers_;
  int rank_ = 0;  // in those lists
  std::optional<change> prepared_;
  std::int64_t version_ = 0;
};

}  // namespace hmoe::detail
