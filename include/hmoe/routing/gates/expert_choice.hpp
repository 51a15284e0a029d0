/// @file
/// Expert-choice routing, of Zhou et al.
#pragma once

namespace hmoe::gates {

/// Each expert takes the `ceil(tokens * factor / experts)` tokens that give it the highest probability, which
/// is their weight; padding counts among the tokens. A token taken by more than k experts keeps its k best,
/// so k equal to the number of experts loses none.
struct expert_choice {
  double factor = 1;  ///< The mean number of experts per token.
};

}  // namespace hmoe::gates
