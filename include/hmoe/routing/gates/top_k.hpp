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

/// The built-in gates, which `route` and `route_backward` take. Their views are in the executor's memory.
namespace gates {

/// Takes the k experts with the largest `score + bias`, best first; ties go to the lowest id. A weight is its
/// expert's score, divided by the sum of the k if `renormalize`, times `scale`.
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

}  // namespace gates
}  // namespace hmoe
