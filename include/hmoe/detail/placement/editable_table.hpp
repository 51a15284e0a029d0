// A table of slots that says what a small change would do to its loads and to its replicas' spread.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <hmoe/detail/placement/balance_problem.hpp>

namespace hmoe::detail {

/// A rank's load over the mean, under the two ways in which rows choose among replicas.
struct rank_load {
  double equal = 0;    ///< A plan shares an expert's rows equally.
  double nearest = 0;  ///< Without a plan, rows stay in their node if they can. It allows for uneven senders.
};

/// The parts of a `rank_load` that add up over a rank's slots.
struct load_sums {
  /// Nodes serve different text. On a trained model's routing, a node's demand for an expert was up to about
  /// this share away from the mean.
  static constexpr double node_difference = 0.8;
  /// What adding and removing shares may leave of a variance of 0. Its root would not be negligible.
  static constexpr double rounding = 1e-12;

  double equal = 0;
  double nearest = 0;   ///< If all ranks send alike.
  double variance = 0;  ///< Of `nearest`, if they do not.

  rank_load load() const {
    return {equal, nearest + node_difference * std::sqrt(std::max(0.0, variance - rounding))};
  }
  load_sums operator+(load_sums other) const {
    return {equal + other.equal, nearest + other.nearest, variance + other.variance};
  }
};

/// On `rank`, `in` takes the slot of `out`. In a swap, `out` also takes the slot of `in` on `partner`.
struct slot_change {
  static constexpr int no_partner = -1;

  int rank;
  std::int32_t out;
  std::int32_t in;
  int partner = no_partner;

  bool swaps() const { return partner != no_partner; }
};

class editable_table {
 public:
  /// An expert may have no slot yet.
  editable_table(const balance_problem& problem, slot_table start)
      : problem_(problem),
        table_(std::move(start)),
        holders_(problem.loads.size()),
        loads_(table_.size()),
        shifts_(table_.size()) {
    const double mean = problem.mean();
    for (const double load : problem.loads) weights_.push_back(mean > 0 ? load / mean : 0);
    for (int rank = 0; rank < std::ssize(table_); ++rank) {
      for (const std::int32_t expert : table_[rank]) holders_[expert].push_back(holder_at(rank));
    }
    for (std::int32_t expert = 0; expert < std::ssize(holders_); ++expert) {
      std::ranges::sort(holders_[expert]);
      add_shares(holders_[expert], weights_[expert], loads_);
    }
  }

  const slot_table& table() const { return table_; }
  const std::vector<load_sums>& loads() const { return loads_; }
  std::int64_t replicas(std::int32_t expert) const { return std::ssize(holders_[expert]); }
  double share(std::int32_t expert) const { return weights_[expert] / static_cast<double>(replicas(expert)); }
  rank_load peaks() const {
    rank_load most;
    for (const load_sums& sums : loads_)
      most = {std::max(most.equal, sums.equal), std::max(most.nearest, sums.load().nearest)};
    return most;
  }

  /// The expert's repeats on a rank, and the ranks and nodes that it lacks.
  std::int64_t faults(std::int32_t expert) const { return faults_of(holders_[expert]); }

  /// Where the expert has a slot too many: a rank that repeats it, or else two ranks of one node.
  std::vector<int> crowded_ranks(std::int32_t expert) const {
    const holder_list& all = holders_[expert];
    const auto repeat = std::ranges::adjacent_find(all);
    if (repeat != all.end()) return {repeat->rank};
    const auto pair = std::ranges::adjacent_find(all, {}, &holder::node);
    if (pair != all.end()) return {pair[0].rank, pair[1].rank};
    return {};
  }

  std::int64_t added_faults(const slot_change& change) {
    edit_copies(change);
    return faults_of(out_holders_) + faults_of(in_holders_) - faults(change.out) - faults(change.in);
  }

  /// Of one of the change's two experts.
  std::int64_t faults_after(const slot_change& change, std::int32_t expert) {
    edit_copies(change);
    return faults_of(expert == change.out ? out_holders_ : in_holders_);
  }

  /// Calls `visit(load, shift)` for each rank whose load the change may shift.
  template <class Visit>
  void for_each_shift(const slot_change& change, const Visit& visit) {
    edit_copies(change);
    shift_loads(change, shifts_);
    // Between them, the two lists still name every rank that either expert had.
    for (const holder_list* const list : {&out_holders_, &in_holders_}) {
      for (const holder& at : *list) visit(loads_[at.rank], std::exchange(shifts_[at.rank], {}));
    }
  }

  void apply(const slot_change& change) {
    edit_copies(change);
    shift_loads(change, loads_);
    holders_[change.out] = out_holders_;
    holders_[change.in] = in_holders_;
    *std::ranges::find(table_[change.rank], change.out) = change.in;
    if (change.swaps()) *std::ranges::find(table_[change.partner], change.in) = change.out;
  }

 private:
  struct holder {
    int node;
    int rank;

    friend bool operator==(const holder&, const holder&) = default;  // nvcc does not derive it
    friend auto operator<=>(const holder&, const holder&) = default;
  };
  using holder_list = std::vector<holder>;  // in rising order

  holder holder_at(int rank) const { return {problem_.node_of[rank], rank}; }

  void edit_copies(const slot_change& change) {
    out_holders_ = holders_[change.out];
    in_holders_ = holders_[change.in];
    const auto pass = [](holder at, holder_list& from, holder_list& to) {
      from.erase(std::ranges::lower_bound(from, at));
      to.insert(std::ranges::lower_bound(to, at), at);
    };
    pass(holder_at(change.rank), out_holders_, in_holders_);
    if (change.swaps()) pass(holder_at(change.partner), in_holders_, out_holders_);
  }

  /// After `edit_copies`.
  void shift_loads(const slot_change& change, std::vector<load_sums>& loads) const {
    add_shares(holders_[change.out], -weights_[change.out], loads);
    add_shares(holders_[change.in], -weights_[change.in], loads);
    add_shares(out_holders_, weights_[change.out], loads);
    add_shares(in_holders_, weights_[change.in], loads);
  }

  /// A negative weight takes the shares away.
  void add_shares(std::span<const holder> all, double weight, std::vector<load_sums>& loads) const {
    const auto ranks = static_cast<double>(table_.size());
    const auto replicas = static_cast<double>(all.size());
    double far_senders = ranks;  // those whose node has no replica
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (i == 0 || all[i].node != all[i - 1].node) far_senders -= problem_.node_sizes[all[i].node];
    }
    for (std::size_t first = 0, last = 0; first < all.size(); first = last) {
      while (last < all.size() && all[last].node == all[first].node) ++last;
      const double node_size = problem_.node_sizes[all[first].node];
      const double near_senders = node_size / static_cast<double>(last - first);
      // What one node sends less of, the others with replicas send more of. So a node that has them all is
      // safe.
      const double at_stake = weight * near_senders / ranks * (1 - node_size / (ranks - far_senders));
      const load_sums each{weight / replicas, weight * (near_senders + far_senders / replicas) / ranks,
                           at_stake * std::abs(at_stake)};
      for (std::size_t i = first; i < last; ++i) loads[all[i].rank] = loads[all[i].rank] + each;
    }
  }

  std::int64_t faults_of(std::span<const holder> all) const {
    std::int64_t ranks = 0;
    std::int64_t nodes = 0;
    for (std::size_t i = 0; i < all.size(); ++i) {
      ranks += i == 0 || all[i].rank != all[i - 1].rank ? 1 : 0;
      nodes += i == 0 || all[i].node != all[i - 1].node ? 1 : 0;
    }
    return (may_repeat_ ? 0 : std::ssize(all) - ranks) +
           std::max<std::int64_t>(0, problem_.min_replicas - ranks) +
           std::max<std::int64_t>(0, problem_.min_nodes() - nodes);
  }

  const balance_problem& problem_;
  bool may_repeat_ = problem_.must_repeat();
  slot_table table_;
  std::vector<double> weights_;       // by expert: its load over a rank's mean
  std::vector<holder_list> holders_;  // by expert
  std::vector<load_sums> loads_;
  std::vector<load_sums> shifts_;  // zero between calls
  holder_list out_holders_;
  holder_list in_holders_;
};

}  // namespace hmoe::detail
