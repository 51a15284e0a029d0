/// @file
/// The auxiliary losses, which `compute_loss` and `loss_backward` take.
#pragma once

#include <cstdint>

#include <hmoe/core/view.hpp>
#include <hmoe/routing/gates/noisy_top_k.hpp>
#include <hmoe/routing/gates/sam.hpp>
#include <hmoe/routing/options.hpp>

namespace hmoe {

/// The form of the balance loss. `P[e]` is the mean probability of expert e, `n[e]` counts the tokens that
/// have it among their k largest logits, and `n1[e]` those whose largest it is.
enum class balance_formula : std::uint8_t {
  all_choices,          ///< `experts * sum(P * n) / (tokens * k)`, as in Megatron-LM.
  all_choices_times_k,  ///< `experts * sum(P * n) / tokens`, as in transformers.
  first_choice,         ///< `experts * sum(P * n1) / tokens`, as in Switch and GShard.
};

/// The auxiliary losses. None carries a coefficient.
namespace losses {

/// Rewards an even load, with any gate. Without `routed_ids`, it ignores bias, groups and capacity.
struct balance {
  balance_formula formula = balance_formula::all_choices;  ///< Which choices are counted, and the scale.
  /// Probabilities are the scores over their sum for `sigmoid` and `sqrt_softplus`, and otherwise the softmax
  /// over all logits.
  score_function score = score_function::softmax;
  /// Optional, `[tokens, k]`: the choices to count, in place of the k largest logits. `first_choice` counts
  /// the first column. Ids out of range are not counted.
  matrix_view<const std::int32_t> routed_ids{};
  /// Optional, `[experts + 1]`: the `running_counts` of the micro-batch before, the same on every rank. Then
  /// `n / tokens` is that of all the micro-batches so far, while P stays this one's.
  vector_view<const std::int64_t> earlier_counts{};
  /// Optional, `[experts + 1]`: `compute_loss` writes each expert's n and then the number of real tokens,
  /// summed over the ranks and added to `earlier_counts`. The two must not overlap, since `loss_backward`
  /// reads the earlier ones again.
  vector_view<std::int64_t> running_counts{};
};

/// The mean over tokens of `logsumexp(logits)^2`, which keeps the logits of any gate small.
struct z {};

/// The SAM gate's loss: the sum, over tokens and the experts outside their group, of
/// `max(0, p - p of the k-th choice)`.
struct alignment {
  gates::sam gate{};  ///< The gate that `route` had.
};

/// The noisy top-k gate's loss: the squared coefficient of variation of the experts' summed weights, plus
/// that of their loads. In training a load is the sum over tokens of the chance of being chosen under fresh
/// noise; in evaluation it is a count.
struct importance_and_load {
  gates::noisy_top_k gate{};  ///< The gate that `route` had. `loss_backward` adds to its `noise_gradient`.
};

}  // namespace losses
}  // namespace hmoe
