// Moves a row per slot from one placement to another, or sums it over replicas. An expert crosses the network
// once per node either way, along a binary tree, so that no rank handles more than about log2(nodes) copies.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/callers_memory.hpp>
#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/placement/slot_map.hpp>

namespace hmoe::detail {

/// By term: one table of addresses for all of a round's sums. A sum's narrow terms are the last of the first
/// `narrow` entries, which count back from the end of its rows, and its wide ones follow.
struct list_terms {
  address* addresses;
  std::int32_t narrow;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    addresses[i] = {i < narrow ? 0 : 1, static_cast<std::int32_t>(i - narrow)};
  }
};

/// A placement with this rank's rows of it.
struct slot_rows {
  const placement& where;
  matrix_view<std::byte> rows;
};

/// Every rank walks all experts in the same order, so messages between two ranks match.
template <class Backend>
class expert_mover {
 public:
  explicit expert_mover(rank_context<Backend>& ranks)
      : context_(ranks), views_(ranks.peers(), Backend::host_can_read) {}

  void move(Backend& on, const slot_rows& from, const slot_rows& to) {
    list_holders(from, sources_);
    list_holders(to, targets_);
    views_.between_agreements([&] { spread(on, to.where.experts(), to.rows.columns); });
  }

  void sum(Backend& on, const slot_rows& from, const slot_rows& to, element_type type) {
    list_holders(from, sources_);
    list_holders(to, targets_);
    views_.between_agreements([&] {
      reduce(on, to.rows.columns / size_of(type), type);
      spread(on, to.where.experts(), to.rows.columns);
    });
  }

 private:
  static constexpr int within_nodes = -1;  // as a round
  static constexpr std::int64_t wide_element_bytes = sizeof(float);

  struct holder {
    std::int32_t expert;
    int node;
    int rank;
    std::int32_t slot;
    std::byte* row;        // on this rank only
    bool partial = false;  // a sum in scratch space
    bool wide = false;     // in float32
  };
  using holders = std::span<const holder>;
  struct hop {
    int round;
    const holder* from;
    const holder* to;
  };
  struct planned_sum {
    holders group;
    holder total;
  };
  struct pending_sum {
    matrix_view<std::byte> terms;
    matrix_view<std::byte> wide_terms;  // partial sums in float32, added last
    holder total;
  };

  void list_holders(const slot_rows& table, std::vector<holder>& list) const {
    list.clear();
    for (int rank = 0; rank < context_.size(); ++rank) {
      std::int32_t slot = 0;
      for (const std::int32_t expert : table.where.experts_of(rank)) {
        list.push_back({expert, context_.nodes().node_of(rank), rank, slot,
                        rank == context_.rank() ? table.rows.row(slot) : nullptr});
        ++slot;
      }
    }
    std::ranges::sort(list, {}, [](const holder& h) { return std::tuple(h.expert, h.node, h.rank, h.slot); });
  }

  static holders of_expert(holders all, std::int32_t expert) {
    return std::ranges::equal_range(all, expert, {}, &holder::expert);
  }
  static holders in_node(holders all, int node) {
    return std::ranges::equal_range(all, node, {}, &holder::node);
  }

  void pass(message_list& messages, const holder& from, int to_rank, std::byte* to_row,
            std::int64_t bytes) const {
    if (from.rank == to_rank && from.row == to_row) return;  // it stays where it is
    if (from.rank == context_.rank()) messages.send(to_rank, from.row, bytes);
    if (to_rank == context_.rank()) messages.receive(from.rank, to_row, bytes);
  }

  /// First to one target in each node that lacks the expert, and then within the nodes.
  void spread(Backend& on, std::int32_t experts, std::int64_t bytes) {
    hops_.clear();
    int last_round = 0;
    for (std::int32_t expert = 0; expert < experts; ++expert)
      last_round = std::max(last_round, list_hops(of_expert(sources_, expert), of_expert(targets_, expert)));
    const auto exchange = [&](int round) {
      message_list& messages = context_.messages();
      for (const hop& one : hops_) {
        if (one.round == round) pass(messages, *one.from, one.to->rank, one.to->row, bytes);
      }
      context_.exchange(on);
    };
    for (int round = 0; round <= last_round; ++round) exchange(round);
    exchange(within_nodes);
  }

  /// Of one expert, those that this rank takes part in. In each round, all that have it send it to one more
  /// node. Gives the last round.
  int list_hops(holders sources, holders targets) {
    const auto list = [&](int round, const holder& from, const holder& to) {
      if (from.rank == context_.rank() || to.rank == context_.rank()) hops_.push_back({round, &from, &to});
    };
    reached_.clear();
    int round = 0;
    std::size_t senders = sources.size();
    std::size_t next_sender = 0;
    for (const holder& target : targets) {
      const holders near = in_node(sources, target.node);
      const holder& first_here = in_node(targets, target.node).front();
      if (!near.empty() || &target != &first_here) {
        list(within_nodes, near.empty() ? first_here : *nearest(near, target), target);
        continue;
      }
      if (next_sender == senders) {
        ++round;
        senders *= 2;
        next_sender = 0;
      }
      const std::size_t sender = next_sender++;
      // Starting at another source for other targets spreads the sends of many experts.
      list(round,
           sender < sources.size() ? sources[(sender + targets.back().node) % sources.size()]
                                   : *reached_[sender - sources.size()],
           target);
      reached_.push_back(&target);
    }
    return round;
  }

  static const holder* nearest(holders near, const holder& target) {
    const holders own = std::ranges::equal_range(near, target.rank, {}, &holder::rank);
    const auto same_slot = std::ranges::lower_bound(own, target.slot, {}, &holder::slot);
    if (same_slot != own.end() && same_slot->slot == target.slot) return &*same_slot;
    return own.empty() ? &near.front() : &own.front();
  }

  /// Replaces each expert's sources by their sum, in its first target: first within each node, and then two
  /// by two.
  void reduce(Backend& on, std::int64_t width, element_type type) {
    scratch_frame partial_sums(context_.scratch());
    for (bool by_node = true, unfinished = true; unfinished; by_node = false) {
      reduced_.clear();
      planned_.clear();
      unfinished = false;
      for (holders left = sources_; !left.empty();) {
        const holders terms = of_expert(left, left.front().expert);
        left = left.subspan(terms.size());
        const std::size_t before = reduced_.size();
        plan_sums(terms, by_node, partial_sums, width, type);
        unfinished = unfinished || reduced_.size() > before + 1 || reduced_.back().partial;
      }
      scratch_frame frame(context_.scratch());
      message_list& messages = context_.messages();
      sums_.clear();
      for (const planned_sum& sum : planned_) collect(messages, frame, sum, width, type);
      context_.exchange(on);
      add_up(on, frame, width, type);
      sources_.swap(reduced_);
    }
  }

  /// One round of one expert's sum. What is left of its terms goes to `reduced_`.
  void plan_sums(holders terms, bool by_node, scratch_frame& partial_sums, std::int64_t width,
                 element_type type) {
    const holder& root = of_expert(targets_, terms.front().expert).front();
    const holders later_nodes = terms.subspan(in_node(terms, terms.front().node).size());
    const bool on_two_nodes_at_most =
        later_nodes.empty() || later_nodes.front().node == later_nodes.back().node;
    if (!by_node && (on_two_nodes_at_most || terms.size() <= 2)) {
      const bool is_sum = terms.size() > 1 || terms.front().partial;
      if (is_sum) planned_.push_back({terms, root});
      reduced_.push_back(is_sum ? root : terms.front());
      return;
    }
    while (!terms.empty()) {
      const holders group =
          by_node ? in_node(terms, terms.front().node) : terms.first(std::min<std::size_t>(2, terms.size()));
      terms = terms.subspan(group.size());
      // With no tree, the root's own node sends straight to it, which saves a rounding.
      if (group.size() == 1 || (on_two_nodes_at_most && group.front().node == root.node)) {
        reduced_.insert(reduced_.end(), group.begin(), group.end());
        continue;
      }
      holder total = group.back().node == root.node && !by_node ? group.back() : group.front();
      total.wide = needs_wide_partial_sums(type);
      // Terms are copied before they are summed, so a partial sum's row serves again.
      if (!std::exchange(total.partial, true) && total.rank == context_.rank())
        total.row = take(partial_sums, width * (total.wide ? wide_element_bytes : size_of(type)));
      planned_.push_back({group, total});
      reduced_.push_back(total);
    }
  }

  static std::byte* take(scratch_frame& frame, std::int64_t bytes) {
    return bytes > 0 ? frame.take<std::byte>(bytes, "summing replicas").data : nullptr;
  }

  void add_up(Backend& on, scratch_frame& frame, std::int64_t width, element_type type) {
    if (sums_.empty()) return;
    std::int64_t most_narrow = 0;
    std::int64_t most_wide = 0;
    for (const pending_sum& sum : sums_) {
      most_narrow = std::max(most_narrow, sum.terms.rows);
      most_wide = std::max(most_wide, sum.wide_terms.rows);
    }
    const vector_view<address> table = frame.take<address>(most_narrow + most_wide);
    run(on, each(table.size, list_terms{table.data, static_cast<std::int32_t>(most_narrow)}));

    for (const auto& [terms, wide_terms, total] : sums_) {
      const item_addresses where{table.data + most_narrow - terms.rows, 1,
                                 static_cast<int>(terms.rows + wide_terms.rows)};
      const any_rows narrow{terms.slice(terms.rows, 0).data, 0, width, terms.stride, type};
      const any_rows wide{wide_terms.data, 0, width, wide_terms.stride, element_type::f32};
      const any_rows output{total.row, 1, width, 0, total.wide ? element_type::f32 : type};
      // An expert's weights may be wider than any token.
      for (std::int64_t first = 0; first < width; first += limits::width) {
        const std::int64_t count = std::min(limits::width, width - first);
        const row_places places{.base = wide.columns(first, count).data,
                                .stride = wide.stride,
                                .self = 0,
                                .own_rows = narrow.columns(first, count).data,
                                .own_stride = narrow.stride};
        gather_rows(on, gather_job{.where = where,
                                   .places = places,
                                   .output = {places_of(output.columns(first, count).bytes())},
                                   .width = count,
                                   .type = type,
                                   .first_wide = needs_wide_partial_sums(type) ? 1 : gather_job::none_wide,
                                   .wide_output = total.wide});
      }
    }
  }

  /// Lists the messages that bring a sum's terms to the rank of its total, and there the sum.
  void collect(message_list& messages, scratch_frame& frame, const planned_sum& sum, std::int64_t width,
               element_type type) {
    const bool mine = sum.total.rank == context_.rank();
    const auto rows = [&](std::int64_t count, std::int64_t bytes) {
      return matrix_view<std::byte>{mine ? take(frame, count * bytes) : nullptr, 0, bytes};
    };
    const std::int64_t wide_count = std::ranges::count(sum.group, true, &holder::wide);
    matrix_view<std::byte> terms = rows(std::ssize(sum.group) - wide_count, width * size_of(type));
    matrix_view<std::byte> wide_terms = rows(wide_count, width * wide_element_bytes);
    for (const holder& term : sum.group) {
      matrix_view<std::byte>& list = term.wide ? wide_terms : terms;
      pass(messages, term, sum.total.rank, list.slice(list.rows++, 1).data, list.columns);
    }
    if (mine) sums_.push_back({terms, wide_terms, sum.total});
  }

  rank_context<Backend>& context_;
  callers_memory views_;
  std::vector<holder> sources_;
  std::vector<holder> targets_;
  std::vector<holder> reduced_;
  std::vector<hop> hops_;
  std::vector<const holder*> reached_;  // the nodes that one expert has been sent to so far
  std::vector<planned_sum> planned_;
  std::vector<pending_sum> sums_;
};

}  // namespace hmoe::detail
