// The collective calls that change the placement, and move experts to suit it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/dispatch/move/transfer.hpp>
#include <hmoe/detail/placement/expert_mover.hpp>

namespace hmoe::detail {

inline void check_placement(const dispatch_shape& shape, const char* name, const placement& where) {
  require(where.experts() == shape.options.experts && where.ranks() == shape.ranks, name, " has ",
          where.experts(), " experts on ", where.ranks(), " ranks, but the dispatcher has ",
          shape.options.experts, " on ", shape.ranks, ".");
}

template <class Backend>
void set_placement(dispatch_parts<Backend>& parts, const placement& where) {
  rank_context<Backend>& ranks = parts.ranks;
  std::uint64_t own_fingerprint = 0;
  ranks.peers().counting_refusal([&] {
    require(!ranks.backend().capturing(), "set_placement cannot be captured in a graph.");
    own_fingerprint = fingerprint(where);
  });
  std::optional<error> refusal;
  ranks.collective(ranks.backend(), {.what = operation::set_placement}, [&] {
    ranks.wait_for_stream(ranks.backend());
    const std::vector<std::uint64_t> prints = gather(ranks.peers(), own_fingerprint);
    if (std::ranges::count(prints, prints.front()) == ranks.size()) return;
    std::map<int, std::string> tables;
    for (int rank = 0; rank < ranks.size(); ++rank)
      tables[rank] = text("fingerprint ", static_cast<std::uint32_t>(prints[rank]));
    refusal.emplace(errc::disagreement,
                    text("ranks disagree on the placement: ", name_differences(tables), "."));
  });
  if (refusal) throw error(*refusal);
  check_placement(parts.shape, "the placement", where);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    require(std::ssize(where.experts_of(rank)) <= parts.shape.slots, "the placement gives rank ", rank, " ",
            where.experts_of(rank).size(), " slots, but a rank has room for ", parts.shape.slots,
            "; raise spare_slots.");
  }
  parts.ledger.use(where);
}

inline void check_slot_rows(const slot_rows& from, const slot_rows& to, int rank) {
  if (!overlap(from.rows, to.rows)) return;
  const std::span<const std::int32_t> before = from.where.experts_of(rank);
  const std::span<const std::int32_t> after = to.where.experts_of(rank);
  const auto [old_slot, new_slot] = std::ranges::mismatch(before, after);
  require(from.rows.data == to.rows.data && from.rows.stride == to.rows.stride &&
              (old_slot == before.end() || new_slot == after.end()),
          "from_rows and to_rows overlap; they may share memory only where a row keeps its expert and its "
          "place.");
}

/// Sums if given a type; otherwise copies.
template <class Backend>
void move_experts(rank_context<Backend>& ranks, expert_mover<Backend>& experts, const slot_rows& from,
                  const slot_rows& to, std::optional<element_type> summed) {
  check_slot_rows(from, to, ranks.rank());
  Backend& on = ranks.backend();
  const operation what = summed ? operation::sum_replicas : operation::move_experts;
  ranks.check_usable();
  ranks.check_capture(on, name_of(what), ranks.size() > 1);
  const std::uint64_t form = mix(mix(fingerprint(from.where), fingerprint(to.where)),
                                 static_cast<std::uint64_t>(summed.value_or(element_type{})));
  // Rows that stay in place are the only copy of their weights.
  const std::int64_t kept =
      !summed && overlap(from.rows, to.rows) ? std::min(from.rows.rows, to.rows.rows) : 0;
  const call_outputs outputs{.rows = to.rows.slice(kept, to.rows.rows - kept)};
  collective_or_nan(ranks, on, {.what = what, .bytes = to.rows.columns, .form = form}, outputs, nullptr, [&] {
    if (summed)
      experts.sum(on, from, to, *summed);
    else
      experts.move(on, from, to);
  });
}

}  // namespace hmoe::detail
