// Copies each expert from the slots that have it to those that need it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/dispatch/placement.hpp>

namespace hmoe::detail {

/// A placement with this rank's rows of it.
struct slot_rows {
  const placement& where;
  matrix_view<std::byte> rows;
};

struct slot_holder {
  std::int32_t expert;
  int node;
  int rank;
  std::int32_t slot;
  std::byte* row;        // on this rank only
  bool partial = false;  // a sum in scratch space
  bool wide = false;     // in float32
};
using slot_holders = std::span<const slot_holder>;

/// By expert, node, rank and slot.
inline void list_holders(const topology& nodes, int own_rank, const slot_rows& table,
                         std::vector<slot_holder>& list) {
  list.clear();
  for (int rank = 0; rank < nodes.ranks(); ++rank) {
    std::int32_t slot = 0;
    for (const std::int32_t expert : table.where.experts_of(rank)) {
      list.push_back(
          {expert, nodes.node_of(rank), rank, slot, rank == own_rank ? table.rows.row(slot) : nullptr});
      ++slot;
    }
  }
  std::ranges::sort(list, {},
                    [](const slot_holder& h) { return std::tuple(h.expert, h.node, h.rank, h.slot); });
}

inline slot_holders of_expert(slot_holders all, std::int32_t expert) {
  return std::ranges::equal_range(all, expert, {}, &slot_holder::expert);
}
inline slot_holders in_node(slot_holders all, int node) {
  return std::ranges::equal_range(all, node, {}, &slot_holder::node);
}

inline void pass_row(message_list& messages, int own_rank, const slot_holder& from, int to_rank,
                     std::byte* to_row, std::int64_t bytes) {
  if (from.rank == to_rank && from.row == to_row) return;  // it stays where it is
  if (from.rank == own_rank) messages.send(to_rank, from.row, bytes);
  if (to_rank == own_rank) messages.receive(from.rank, to_row, bytes);
}

/// Every rank walks all experts in the same order, so messages between two ranks match.
template <class Backend>
class expert_copier {
 public:
  explicit expert_copier(rank_context<Backend>& ranks) : context_(ranks) {}

  /// First to one target in each node that lacks the expert, and then within the nodes.
  void copy(Backend& on, slot_holders sources, slot_holders targets, std::int32_t experts,
            std::int64_t bytes) {
    hops_.clear();
    int last_round = 0;
    for (std::int32_t expert = 0; expert < experts; ++expert)
      last_round = std::max(last_round, list_hops(of_expert(sources, expert), of_expert(targets, expert)));
    const auto exchange = [&](int round) {
      message_list& messages = context_.messages();
      for (const hop& one : hops_) {
        if (one.round == round)
          pass_row(messages, context_.rank(), *one.from, one.to->rank, one.to->row, bytes);
      }
      context_.exchange(on);
    };
    for (int round = 0; round <= last_round; ++round) exchange(round);
    exchange(within_nodes);
  }

 private:
  static constexpr int within_nodes = -1;  // as a round

  struct hop {
    int round;
    const slot_holder* from;
    const slot_holder* to;
  };

  /// Of one expert, those that this rank takes part in. In each round, all that have it send it to one more
  /// node. Gives the last round.
  int list_hops(slot_holders sources, slot_holders targets) {
    const auto list = [&](int round, const slot_holder& from, const slot_holder& to) {
      if (from.rank == context_.rank() || to.rank == context_.rank()) hops_.push_back({round, &from, &to});
    };
    reached_.clear();
    int round = 0;
    std::size_t senders = sources.size();
    std::size_t next_sender = 0;
    for (const slot_holder& target : targets) {
      const slot_holders near = in_node(sources, target.node);
      const slot_holder& first_here = in_node(targets, target.node).front();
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

  static const slot_holder* nearest(slot_holders near, const slot_holder& target) {
    const slot_holders own = std::ranges::equal_range(near, target.rank, {}, &slot_holder::rank);
    const auto same_slot = std::ranges::lower_bound(own, target.slot, {}, &slot_holder::slot);
    if (same_slot != own.end() && same_slot->slot == target.slot) return &*same_slot;
    return own.empty() ? &near.front() : &own.front();
  }

  rank_context<Backend>& context_;
  std::vector<hop> hops_;
  std::vector<const slot_holder*> reached_;  // the nodes that one expert has been sent to so far
};

}  // namespace hmoe::detail
