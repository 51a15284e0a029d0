// The two rounds in which ranks learn every size before a row moves.
//
// In the request, each source sends each rank a count block. For each hop it adds how many of its items and
// results will arrive there, and how many will leave. In the reply, the rank says whether all fits, where in
// its inbox the source's rows start, and for each hop how much it expects from that peer and where it will
// put that. A rank sends and keeps only words per slot and per rank.
#pragma once

#include <cstdint>

#include <hmoe/detail/dispatch/plan/inbox_cuts.hpp>

namespace hmoe::detail {

/// A count block for each rank, or from each.
struct rank_blocks {
  /// A hop's words are two pairs, each of items and results.
  static constexpr int pair = 2;

  std::int32_t* words;
  count_block block;

  HMOE_HOST_DEVICE std::int32_t* start(std::int64_t rank) const { return words + rank * block.words(); }
  HMOE_HOST_DEVICE block_words of(std::int64_t rank) const { return block_words::in(start(rank), block); }
  HMOE_HOST_DEVICE std::int32_t& word(std::int64_t rank, std::int32_t index) const {
    return start(rank)[index];
  }
  HMOE_HOST_DEVICE std::int32_t& count(std::int64_t rank, int hop, int kind) const {
    return word(rank, block.of_hop(hop) + kind);
  }
  /// What leaves, in a request; the start, in a reply.
  HMOE_HOST_DEVICE std::int32_t& other(std::int64_t rank, int hop, int kind) const {
    return count(rank, hop, pair + kind);
  }
  HMOE_HOST_DEVICE problem_kind kind(std::int64_t rank) const {
    return static_cast<problem_kind>(word(rank, count_block::kind));
  }
};

/// By rank, and then slot. The last column is for the block's other words.
struct write_request {
  own_blocks own;
  rank_blocks outbound;
  const std::int32_t* arriving[most_stages][rank_blocks::pair];  // by rank

  HMOE_HOST_DEVICE auto operator()(std::int32_t rank) const {
    return
        [this, rank, made = own.of(rank), place = outbound.start(rank)](std::int32_t column, bool is_last) {
          made.write(place, column, is_last);
          for (int hop = 0; is_last && hop < outbound.block.hops; ++hop) {
            for (int kind = 0; kind < rank_blocks::pair; ++kind) {
              outbound.count(rank, hop, kind) = arriving[hop][kind][rank];
              outbound.other(rank, hop, kind) = 0;
            }
          }
        };
  }
};

/// By rank and hop. Each hop's count goes to a peer that a table names, unless it is 0.
struct add_counts {
  rank_blocks from;
  const std::int32_t* peers[most_stages];  // by rank
  std::int32_t* totals[most_stages];
  std::int64_t peer_stride;
  std::int32_t kind_stride;
  plan_notes* departures;  // if given, it also gets the sums of the other words
  const std::int32_t* halted;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto [rank, hop] = split_index(i, from.block.hops);
    if (is_set(halted)) return;
    for (int kind = 0; kind < rank_blocks::pair; ++kind) {
      const std::int32_t count = from.count(rank, hop, kind);
      const std::int32_t leaving = departures == nullptr ? 0 : from.other(rank, hop, kind);
      if (count != 0) atomic_add(totals[hop] + peers[hop][rank] * peer_stride + kind * kind_stride, count);
      if (leaving != 0) atomic_add(&departures->departures[hop][kind], leaving);
    }
  }
};

/// By rank, and then word.
struct write_reply {
  inbox_cuts cuts;
  rank_blocks outbound;
  packet_counts arrived;
  const std::int32_t* upstream[most_stages];  // by rank
  // What it takes to see whether the buffers must grow.
  bool may_grow;
  room held;
  std::int64_t tokens;
  bool straight;
  hop_kind kinds[most_stages];
  bool results_stay[most_stages];

  HMOE_HOST_DEVICE problem own_problem() const {
    const problem found =
        cuts.own_problem().with(cuts.notes->heard.voids_step() ? cuts.notes->heard : problem{});
    if (!may_grow) return found;
    room needed = room::for_level(tokens, cuts.rows(), straight);
    for (int hop = 0; hop < outbound.block.hops; ++hop) {
      const std::int32_t* const leaving = cuts.notes->departures[hop];
      needed.add({.kind = kinds[hop],
                  .results_stay = results_stay[hop],
                  .sent = {leaving[0], leaving[1]},
                  .arrived = arrived.total(hop)},
                 hop == 0 ? tokens : arrived.total(hop - 1).items);
    }
    return held.holds(needed) ? found : found.with(problem::of(problem_kind::must_grow, cuts.self));
  }

  HMOE_HOST_DEVICE std::int32_t word(std::int64_t rank, std::int32_t index) const {
    if (index < count_block::first_slot) {
      const problem found = own_problem();
      return index == count_block::kind ? static_cast<std::int32_t>(found.kind()) : found.rows();
    }
    const std::int32_t slot = index - count_block::first_slot;
    const std::int32_t of_hops = index - outbound.block.of_hop(0);
    if (of_hops < 0) return slot < cuts.slots ? cuts.first_row(slot, rank) : 0;
    const int hop = of_hops / count_block::words_per_hop;
    const std::int32_t peer = upstream[hop][rank];
    if (peer == no_peer) return 0;
    const packet_starts starts = of_hops % rank_blocks::pair == 0 ? arrived.items(hop) : arrived.results(hop);
    return of_hops % count_block::words_per_hop < rank_blocks::pair ? starts.count(peer) : starts[peer];
  }

  HMOE_HOST_DEVICE auto operator()(std::int32_t rank) const {
    return [this, rank, place = outbound.start(rank)](std::int32_t index, bool /*is_last*/) {
      place[index] = word(rank, index);
    };
  }
};

/// By owner. Every rank has heard the other problems already.
struct read_reply {
  rank_blocks inbound;
  plan_notes* notes;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE void operator()(std::int64_t owner) const {
    if (is_set(halted) || inbound.kind(owner) < problem_kind::overflow) return;
    notes->heard.note(problem::of(inbound.kind(owner), owner, inbound.word(owner, count_block::tag)));
  }
};

/// To scan, as in `packet_counts`. It also notes where the last hop's receivers want their packets.
struct count_expected {
  rank_blocks inbound;
  const std::int32_t* downstream[most_stages];
  std::int32_t downstream_count[most_stages];
  std::int32_t peers;
  std::int32_t* told_starts;
  const std::int32_t* halted;

  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const {
    const auto [hop, index] = split_index(i, packet_counts{nullptr, peers}.per_hop());
    const auto [kind, peer] = split_index(index, peers);
    if (kind == rank_blocks::pair || peer >= downstream_count[hop] || is_set(halted)) return 0;
    const std::int32_t rank = downstream[hop][peer];
    const std::int32_t start = inbound.other(rank, static_cast<int>(hop), static_cast<int>(kind));
    if (hop + 1 == inbound.block.hops)
      told_starts[index] = inbound.kind(rank) == problem_kind::none ? start : -1;
    return inbound.count(rank, static_cast<int>(hop), static_cast<int>(kind));
  }
};

/// By hop. A rank that has said that it takes no rows gets none through its window.
struct note_live_items {
  packet_counts arrived;
  rank_blocks replied;
  std::int32_t through_window;  // the hop, or -1
  plan_totals* totals;

  HMOE_HOST_DEVICE void operator()(std::int64_t hop) const {
    const bool takes_none = hop == through_window && replied.kind(0) != problem_kind::none;
    totals->live_items[hop] =
        takes_none ? 0 : static_cast<std::int32_t>(arrived.total(static_cast<int>(hop)).items);
  }
};

}  // namespace hmoe::detail
