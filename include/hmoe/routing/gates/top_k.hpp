/// @file
/// The top-k family, which most models use.
#pragma once

#include <cstdint>

#include <hmoe/core/view.hpp>
#include <hmoe/routing/options.hpp>

namespace hmoe {

/// How a group of experts is scored from its selection values.
enum class group_score : std::uint8_t {
  max,       ///< Its largest, as in DeepSeek-V2.
  sum_top2,  ///< The sum of its two largest, as in DeepSeek-V3. A group needs at least two experts.
};

/// What a bias is added to, to give the selection values.
enum class bias_target : std::uint8_t {
  scores,  ///< As in DeepSeek-V3.
  logits,  ///< As in Kolibri-1. The scores then play no part in the choice, of experts or of groups.
};

/// The built-in gates, which `route` and `route_backward` take. Their views are in the executor's memory.
namespace gates {

/// Takes the k experts with the largest `score + bias`, best first; ties go to the lowest id. A weight is its
/// expert's score, divided by the sum of the k if `renormalize`, times `scale`. In the shapes below,
/// `experts` is the number of columns of the logits.
///
/// Without a bias the logits themselves rank the experts, so scores that round to 0 or 1 make no false ties.
/// Minus infinity masks an expert. Under softmax, logits of plus infinity share the whole probability, and
/// under `sqrt_softplus` they count as the largest float. Renormalised weights keep their ratios however low
/// the finite logits are. Any other weight below about 3e-38 is 0, and weights that sum to 0 stay 0.
struct top_k {
  score_function score = score_function::softmax;  ///< How logits become scores.
  bool renormalize = false;                        ///< Whether a token's k scores are divided by their sum.
  float scale = 1;                                 ///< Multiplies every weight. It must be finite.
  /// The experts form this many equal runs, and only a token's `top_groups` best can be chosen from.
  std::int32_t groups = 1;
  std::int32_t top_groups = 1;  ///< From 1 to `groups`. Together they must hold at least k experts.
  hmoe::group_score group_score = hmoe::group_score::max;  ///< What makes a group one of the best.
  /// Optional, `[experts]`. It steers the choice and never enters a weight.
  vector_view<const float> bias{};
  bias_target bias_on = bias_target::scores;  ///< What `bias` is added to.

  /// Optional, `[tokens, k]`: the choices, in place of the top k. The weights still come from the logits. Ids
  /// may repeat, and a `no_expert` enters no sum. The host refuses any other id out of range; a GPU passes it
  /// on with a weight of NaN, and the plan reports it.
  matrix_view<const std::int32_t> given_ids{};
  /// Optional, `[tokens]`: makes `given_ids` a `[vocabulary, k]` table, and names each token's row of it. A
  /// row outside the table is treated as ids out of range are.
  vector_view<const std::int64_t> token_ids{};
  /// Optional, `[tokens, k]`: `route` also writes the choices here, with identity and skip experts still
  /// among them. This is what `given_ids` and `losses::balance::routed_ids` take.
  matrix_view<std::int32_t> chosen_ids{};

  /// Optional, `[experts]`: multiplies each expert's weights, after renormalising.
  vector_view<const float> expert_scales{};
  /// Optional, `[experts]`: `route_backward` overwrites it with the sum over this rank's tokens.
  vector_view<float> expert_scales_gradient{};

  /// This many columns, after those of the real experts, stand for experts that return their input. A choice
  /// of one becomes `no_expert` with weight 0, so it never travels, and its weight goes to
  /// `identity_weights`.
  std::int32_t identity_experts = 0;
  /// As `identity_experts`, for the last columns of all, whose experts return nothing.
  std::int32_t skip_experts = 0;
  /// `[tokens]`, which `route` writes if there are identity experts: the sum of each token's weights for
  /// them. Give combine the token times this as its addend.
  vector_view<float> identity_weights{};
  /// `[tokens]`, which `route_backward` reads if there are identity experts.
  vector_view<const float> identity_weights_gradient{};
};

/// Mixtral: a softmax, renormalised over the chosen experts.
inline constexpr top_k mixtral{.renormalize = true};
/// Qwen2-MoE: a softmax over all experts.
inline constexpr top_k qwen2_moe{};
/// Qwen3-MoE: a softmax, renormalised over the chosen experts.
inline constexpr top_k qwen3_moe{.renormalize = true};
/// OLMoE: a softmax over all experts.
inline constexpr top_k olmoe{};
/// gpt-oss: a softmax over the chosen logits.
inline constexpr top_k gpt_oss{.score = score_function::softmax_of_top_k};
/// Llama 4: sigmoids. They weight an expert's input, not its output: give the dispatcher `weighting::input`.
inline constexpr top_k llama4{.score = score_function::sigmoid};
/// GLM-4.5: sigmoids, renormalised and scaled. Copy it to set the model's bias.
inline constexpr top_k glm_4_5{.score = score_function::sigmoid, .renormalize = true, .scale = 2.5F};
/// Kimi K2: sigmoids, renormalised and scaled. Copy it to set the model's bias.
inline constexpr top_k kimi_k2{.score = score_function::sigmoid, .renormalize = true, .scale = 2.827F};
/// DeepSeek-V2: a scaled softmax, within the best 3 of 8 groups.
inline constexpr top_k deepseek_v2{.scale = 16, .groups = 8, .top_groups = 3};
/// DeepSeek-V3: sigmoids, renormalised and scaled, within the best 4 of 8 groups. Copy it to set the bias.
inline constexpr top_k deepseek_v3{.score = score_function::sigmoid,
                                   .renormalize = true,
                                   .scale = 2.5F,
                                   .groups = 8,
                                   .top_groups = 4,
                                   .group_score = group_score::sum_top2};
/// DeepSeek-V4: roots of softpluses, renormalised and scaled. Copy it to set the bias or, in the first
/// layers, `given_ids` and `token_ids`.
inline constexpr top_k deepseek_v4{
    .score = score_function::sqrt_softplus, .renormalize = true, .scale = 1.5F};
/// Kolibri-1: sigmoids, chosen by the logits plus a bias. Copy it to set the bias.
inline constexpr top_k kolibri1{.score = score_function::sigmoid, .bias_on = bias_target::logits};
/// Gemma 4: a softmax, renormalised over the chosen experts. Copy it to set `expert_scales`.
inline constexpr top_k gemma4{.renormalize = true};
/// LongCat-Flash: a scaled softmax, with 256 identity experts. Copy it to set the bias and
/// `identity_weights`.
inline constexpr top_k longcat_flash{.scale = 6, .identity_experts = 256};
/// ZAYA1: a softmax, with one skip expert. Copy it to set the bias.
inline constexpr top_k zaya1{.skip_experts = 1};

}  // namespace gates
}  // namespace hmoe
