// For each pair of experts, the token that loses least by moving from the first to the second.
//
// An expert's tokens sit in slots, and a tournament over the slots has a winner for each destination. So a
// token's leaving or coming costs the logarithm of the expert's tokens, however alike they are.
#pragma once

#include <cstdint>

#include <hmoe/core/view.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/steps.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// Every member of a team calls the functions that take it, and keeps the winners of its own destinations.
/// Which slot a token has never decides a result.
class cheapest_moves {
 public:
  static constexpr std::int32_t no_token = -1;

  /// `scores` is `[most tokens, experts]`.
  cheapest_moves(scratch_frame& frame, matrix_view<const std::int64_t> scores)
      : scores_(scores),
        parts_(frame.take<expert_part>(scores.columns).data),
        slot_of_(frame.take<std::int32_t>(scores.rows).data),
        tokens_(frame.take<std::int32_t>(most_leaves() * leaf_slots).data),
        free_slots_(frame.take<std::int32_t>(most_leaves() * leaf_slots).data),
        winners_(frame.take_matrix<std::int32_t>(2 * most_leaves() - scores.columns, scores.columns)) {}

  /// The step to run before `build`, which then need not visit experts that have no token.
  auto clearing() const {
    return each(winners_.rows * winners_.columns, fill_with<std::int32_t>{winners_.data, no_token});
  }

  /// `room(e)` is the most tokens that expert e will ever hold. The sum of these is at most twice the tokens,
  /// plus one for each expert.
  template <class Team, class Room>
  HMOE_HOST_DEVICE void build(Team team, const std::int32_t* expert_of, std::int32_t tokens,
                              const Room& room) const {
    std::int64_t leaves = 0;
    for (std::int32_t e = 0; team.member() == 0 && e < experts(); ++e) {
      parts_[e] = {leaves * leaf_slots, 2 * leaves - e, ceil_div(room(e), leaf_slots), 0};
      leaves += parts_[e].leaves;
    }
    team.sync();
    for (std::int32_t e = 0; e < experts(); ++e) {
      for (std::int64_t slot = team.member(); slot < parts_[e].leaves * leaf_slots; slot += team.size()) {
        tokens_[parts_[e].first_slot + slot] = no_token;
        free_slots_[parts_[e].first_slot + slot] = static_cast<std::int32_t>(slot);
      }
    }
    team.sync();
    for (std::int64_t token = team.member(); token < tokens; token += team.size()) {
      expert_part& own = parts_[expert_of[token]];
      slot_of_[token] = team.claim(&own.tokens);
      tokens_[own.first_slot + slot_of_[token]] = static_cast<std::int32_t>(token);
    }
    team.sync();
    for (std::int32_t from = 0; from < experts(); ++from) {
      if (parts_[from].tokens == 0) continue;
      for (std::int64_t match = 2 * parts_[from].leaves - 1; match > 0; --match) {
        for (std::int32_t to = team.member(); to < experts(); to += team.size())
          decide_match(from, match, to);
      }
    }
    team.sync();
  }

  /// `no_token` if `from` has none.
  HMOE_HOST_DEVICE std::int32_t token(std::int32_t from, std::int32_t to) const {
    return winner(from, 1, to);
  }

  HMOE_HOST_DEVICE std::int64_t loss(std::int32_t token, std::int32_t from, std::int32_t to) const {
    return scores_(token, from) - scores_(token, to);
  }

  /// Makes the cheapest move from one expert to another, and gives the token. It ends with a barrier.
  template <class Team>
  HMOE_HOST_DEVICE std::int32_t move(Team team, std::int32_t from, std::int32_t to) const {
    expert_part& source = parts_[from];
    expert_part& destination = parts_[to];
    const std::int32_t moved = token(from, to);
    const std::int32_t old_slot = slot_of_[moved];
    const std::int32_t new_slot = free_slots_[destination.first_slot + destination.tokens];
    team.sync();
    if (team.member() == 0) {
      tokens_[source.first_slot + old_slot] = no_token;
      free_slots_[source.first_slot + --source.tokens] = old_slot;
      tokens_[destination.first_slot + new_slot] = moved;
      ++destination.tokens;
      slot_of_[moved] = new_slot;
    }
    team.sync();
    for (std::int32_t e = team.member(); e < experts(); e += team.size()) {
      std::int64_t match = source.leaves + old_slot / leaf_slots;
      for (; match > 0 && winner(from, match, e) == moved; match /= 2) decide_match(from, match, e);
      match = destination.leaves + new_slot / leaf_slots;
      for (; match > 0 && cheaper(moved, winner(to, match, e), to, e) == moved; match /= 2)
        winner(to, match, e) = moved;
    }
    team.sync();
    return moved;
  }

 private:
  /// Slots in a match of the first round. With this many, the winners take a quarter of the scores' memory.
  static constexpr std::int64_t leaf_slots = 8;

  /// An expert's part of the arrays. Match 1 is the final, matches 2m and 2m + 1 feed match m, and the last
  /// `leaves` are among slots.
  struct expert_part {
    std::int64_t first_slot;
    std::int64_t first_match;
    std::int64_t leaves;
    std::int32_t tokens;  ///< Its free slots are listed from this place on.
  };

  HMOE_HOST_DEVICE std::int32_t experts() const { return static_cast<std::int32_t>(scores_.columns); }
  std::int64_t most_leaves() const { return 2 * scores_.rows / leaf_slots + scores_.columns; }

  HMOE_HOST_DEVICE std::int32_t& winner(std::int32_t from, std::int64_t match, std::int32_t to) const {
    return winners_(parts_[from].first_match + match - 1, to);
  }

  /// Ties go to different tokens for different destinations, so that one token's leaving undoes few matches.
  HMOE_HOST_DEVICE std::int32_t cheaper(std::int32_t a, std::int32_t b, std::int32_t from,
                                        std::int32_t to) const {
    if (a == no_token || b == no_token) return larger(a, b);
    const std::int64_t gap = loss(a, from, to) - loss(b, from, to);
    return (gap != 0 ? gap < 0 : mix(to, a) < mix(to, b)) ? a : b;
  }

  HMOE_HOST_DEVICE void decide_match(std::int32_t from, std::int64_t match, std::int32_t to) const {
    const expert_part& own = parts_[from];
    std::int32_t best = no_token;
    if (match < own.leaves) {
      best = cheaper(winner(from, 2 * match, to), winner(from, 2 * match + 1, to), from, to);
    } else {
      const std::int32_t* const candidates = tokens_ + own.first_slot + (match - own.leaves) * leaf_slots;
      for (int i = 0; i < leaf_slots; ++i) best = cheaper(candidates[i], best, from, to);
    }
    winner(from, match, to) = best;
  }

  matrix_view<const std::int64_t> scores_;
  expert_part* parts_;
  std::int32_t* slot_of_;
  std::int32_t* tokens_;
  std::int32_t* free_slots_;
  matrix_view<std::int32_t> winners_;  ///< `[match, destination]`
};

}  // namespace hmoe::detail
