// Moves a row per slot from one placement to another, or sums it over replicas. An expert crosses the network
// once per node either way.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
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
    addresses[i] = {i < narrow ? 0 : +address::staged, static_cast<std::int32_t>(i - narrow)};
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
    scratch_frame frame(context_.scratch());
    views_.between_agreements([&] {
      reduce(on, frame, to.where.experts(), to.rows.columns, type, true);
      reduce(on, frame, to.where.experts(), to.rows.columns, type, false);
      spread(on, to.where.experts(), to.rows.columns);
    });
  }

 private:
  struct holder {
    std::int32_t expert;
    int node;
    int rank;
    std::int32_t slot;
    std::byte* row;     // on this rank only
    bool wide = false;  // a partial sum in float32
  };
  using holders = std::span<const holder>;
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
    for (const bool across_nodes : {true, false}) {
      message_list& messages = context_.messages();
      for (std::int32_t expert = 0; expert < experts; ++expert) {
        const holders sources = of_expert(sources_, expert);
        const holders targets = of_expert(targets_, expert);
        for (const holder& target : targets) {
          const holders near = in_node(sources, target.node);
          const holder& first_here = in_node(targets, target.node).front();
          if ((near.empty() && &target == &first_here) != across_nodes) continue;
          const holder* source = &first_here;
          if (across_nodes)
            source = &sources[target.node % sources.size()];
          else if (!near.empty())
            source = nearest(near, target);
          pass(messages, *source, target.rank, target.row, bytes);
        }
      }
      context_.exchange(on);
    }
  }

  static const holder* nearest(holders near, const holder& target) {
    const holders own = std::ranges::equal_range(near, target.rank, {}, &holder::rank);
    const auto same_slot = std::ranges::lower_bound(own, target.slot, {}, &holder::slot);
    if (same_slot != own.end() && same_slot->slot == target.slot) return &*same_slot;
    return own.empty() ? &near.front() : &own.front();
  }

  /// Replaces each expert's sources, or those of each of its nodes, by their sum. The last sum is in its
  /// first target.
  void reduce(Backend& on, scratch_frame& frame, std::int32_t experts, std::int64_t bytes, element_type type,
              bool by_node) {
    message_list& messages = context_.messages();
    reduced_.clear();
    sums_.clear();
    const std::int64_t width = bytes / size_of(type);
    for (std::int32_t expert = 0; expert < experts; ++expert) {
      const holder& root = of_expert(targets_, expert).front();
      for (holders left = of_expert(sources_, expert); !left.empty();) {
        const holders group = by_node ? in_node(left, left.front().node) : left;
        left = left.subspan(group.size());
        // The root's own node sends straight to it, in the second round.
        if ((group.size() == 1 && !group.front().wide) || (by_node && group.front().node == root.node)) {
          reduced_.insert(reduced_.end(), group.begin(), group.end());
          continue;
        }
        reduced_.push_back(
            collect(messages, frame, group, by_node ? group.front() : root, by_node, width, type));
      }
    }
    context_.exchange(on);
    add_up(on, frame, width, type);
    sources_.swap(reduced_);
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
        const row_places places{.staging = wide.columns(first, count).data,
                                .staging_stride = wide.stride,
                                .own_rows = narrow.columns(first, count).data,
                                .own_stride = narrow.stride};
        gather_rows(
            on, gather_job{
                    where, places, output.columns(first, count), {}, false, needs_wide_partial_sums(type)});
      }
    }
  }

  /// Lists the messages that bring `group` to the rank of `total`, and there its sum. A partial sum gets a
  /// row of scratch.
  holder collect(message_list& messages, scratch_frame& frame, holders group, holder total, bool partial,
                 std::int64_t width, element_type type) {
    const bool mine = total.rank == context_.rank();
    const auto take = [&](std::int64_t bytes) {
      return mine && bytes > 0 ? frame.take<std::byte>(bytes, "summing replicas").data : nullptr;
    };
    const std::int64_t bytes = width * size_of(type);
    const std::int64_t wide_bytes = width * std::int64_t{sizeof(float)};
    if (partial) {
      total.wide = needs_wide_partial_sums(type);
      total.row = take(total.wide ? wide_bytes : bytes);
    }
    const std::int64_t wide_count = std::ranges::count(group, true, &holder::wide);
    matrix_view<std::byte> terms{take((std::ssize(group) - wide_count) * bytes), 0, bytes};
    matrix_view<std::byte> wide_terms{take(wide_count * wide_bytes), 0, wide_bytes};
    for (const holder& term : group) {
      matrix_view<std::byte>& list = term.wide ? wide_terms : terms;
      pass(messages, term, total.rank, list.slice(list.rows++, 1).data, list.columns);
    }
    if (mine) sums_.push_back({terms, wide_terms, total});
    return total;
  }

  rank_context<Backend>& context_;
  callers_memory views_;
  std::vector<holder> sources_;
  std::vector<holder> targets_;
  std::vector<holder> reduced_;
  std::vector<pending_sum> sums_;
};

}  // namespace hmoe::detail
