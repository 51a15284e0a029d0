// Moves a row per slot from one placement to another, or sums it over replicas. An expert crosses the network
// once per node either way, along a binary tree, so that no rank handles more than about log2(nodes) copies.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/callers_memory.hpp>
#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/core/rows.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/placement/expert_copies.hpp>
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

/// Every rank walks all experts in the same order, so messages between two ranks match.
template <class Backend>
class expert_mover {
 public:
  explicit expert_mover(rank_context<Backend>& ranks)
      : context_(ranks), copier_(ranks), views_(ranks.peers(), Backend::host_can_read) {}

  void move(Backend& on, const slot_rows& from, const slot_rows& to) {
    list_holders(context_.nodes(), context_.rank(), from, sources_);
    list_holders(context_.nodes(), context_.rank(), to, targets_);
    views_.between_agreements(
        [&] { copier_.copy(on, sources_, targets_, to.where.experts(), to.rows.columns); });
  }

  void sum(Backend& on, const slot_rows& from, const slot_rows& to, element_type type) {
    list_holders(context_.nodes(), context_.rank(), from, sources_);
    list_holders(context_.nodes(), context_.rank(), to, targets_);
    views_.between_agreements([&] {
      reduce(on, to.rows.columns / size_of(type), type);
      copier_.copy(on, sources_, targets_, to.where.experts(), to.rows.columns);
    });
  }

 private:
  static constexpr std::int64_t wide_element_bytes = sizeof(float);

  using holder = slot_holder;
  using holders = slot_holders;
  struct planned_sum {
    holders group;
    holder total;
  };
  struct pending_sum {
    matrix_view<std::byte> terms;
    matrix_view<std::byte> wide_terms;  // partial sums in float32, added last
    holder total;
  };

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
      pass_row(messages, context_.rank(), term, sum.total.rank, list.slice(list.rows++, 1).data,
               list.columns);
    }
    if (mine) sums_.push_back({terms, wide_terms, sum.total});
  }

  rank_context<Backend>& context_;
  expert_copier<Backend> copier_;
  callers_memory views_;
  std::vector<holder> sources_;
  std::vector<holder> targets_;
  std::vector<holder> reduced_;
  std::vector<planned_sum> planned_;
  std::vector<pending_sum> sums_;
};

}  // namespace hmoe::detail
