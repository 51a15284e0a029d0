// Adds up a short vector over all ranks, and gives each the sum over the ranks before it too.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/dispatch/move/transfer.hpp>

namespace hmoe::detail {

/// One round among consecutive ranks, which form a few groups of nearly one size. Each group knows its own
/// sum already, and each rank hears every other group's from one of its members.
struct sum_round {
  int first;
  int ranks;
  int rank;

  int groups() const { return std::min(ranks, load_sum_radix); }
  int start(int group) const { return first + static_cast<int>(run_start(ranks, groups(), group)); }
  int size(int group) const { return start(group + 1) - start(group); }
  int own() const {
    int group = 0;
    while (start(group + 1) <= rank) ++group;
    return group;
  }

  /// Calls `send(rank)` and `receive(rank, group)`.
  template <class Send, class Receive>
  void list_messages(const Send& send, const Receive& receive) const {
    const int offset = rank - start(own());
    for (int turn = 1; turn < groups(); ++turn) {
      const int group = (own() + turn) % groups();
      for (int member = offset; member < size(group); member += size(own())) send(start(group) + member);
      receive(start(group) + offset % size(group), group);
    }
  }

  /// Calls `visit(round)` for this rank's rounds up to this one.
  template <class Visit>
  void for_each_up_to_here(const Visit& visit) const {  // NOLINT(misc-no-recursion): log8 of the ranks deep
    if (ranks == 1) return;
    sum_round{start(own()), size(own()), rank}.for_each_up_to_here(visit);
    visit(*this);
  }
};

/// By cell.
struct add_groups {
  const std::int32_t* parts;  // [group][cell], but for this rank's own
  std::int64_t cells;
  std::int32_t groups;
  std::int32_t own;
  std::int32_t* totals;
  std::int32_t* before;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE void operator()(std::int64_t cell) const {
    if (is_set(halted)) return;
    std::int32_t total = totals[cell];
    std::int32_t earlier = before[cell];
    for (std::int32_t group = 0; group < groups; ++group) {
      const std::int32_t part = group == own ? 0 : parts[group * cells + cell];
      total = saturating_add{}(total, part);
      earlier = saturating_add{}(earlier, group < own ? part : 0);
    }
    totals[cell] = total;
    before[cell] = earlier;
  }
};

/// Part of a collective call, on the workspace's `load_totals` and `loads_before`. The latter starts as
/// zeros.
template <class Backend>
void add_up_loads(dispatch_parts<Backend>& parts, Backend& on, std::int64_t cells) {
  const workspace& space = parts.memory.space();
  rank_context<Backend>& ranks = parts.ranks;
  const std::int64_t bytes = cells * std::int64_t{sizeof(std::int32_t)};
  const auto add = [&](int groups, int own) {
    run(on, each(cells, add_groups{space.load_parts, cells, groups, own, space.load_totals,
                                   space.loads_before, ranks.halted()}));
  };
  if (parts.routes.roles.nodes == 1) {
    parts.dense.all_gather(on, reinterpret_cast<const std::byte*>(space.load_totals),
                           reinterpret_cast<std::byte*>(space.load_parts), bytes);
    return add(ranks.size(), ranks.rank());
  }
  sum_round{0, ranks.size(), ranks.rank()}.for_each_up_to_here([&](const sum_round& round) {
    message_list& messages = ranks.messages();
    round.list_messages(
        [&](int peer) { messages.send(peer, space.load_totals, bytes); },
        [&](int peer, int group) { messages.receive(peer, space.load_parts + group * cells, bytes); });
    ranks.exchange(on);
    add(round.groups(), round.own());
  });
}

}  // namespace hmoe::detail
