// The files that a replay writes.
#pragma once

#include <array>

#include "replay/files/output_files.hpp"
#include "replay/run.hpp"

namespace hmoe::replay {

/// Every file that any case can write.
inline constexpr std::array output_names{"slots.npy",
                                         "max_load.npy",
                                         "y.npy",
                                         "dx.npy",
                                         "drouter.npy",
                                         "dw_gate.npy",
                                         "dw_up.npy",
                                         "dw_down.npy",
                                         "z_loss.npy",
                                         "balance_loss.npy",
                                         "alignment_loss.npy",
                                         "importance_and_load_loss.npy",
                                         "total_score.npy",
                                         "ids.npy",
                                         "weights.npy",
                                         "identity_weights.npy",
                                         "counts.npy"};

/// Leaves these in the folder, and no output of an earlier replay. Files of other names stay.
void replace_outputs(const std::filesystem::path& folder, const output_files& files);

output_files outputs_of(const routing_case& input, const batch_results& results);
output_files outputs_of(const placement_case& input, const placement& table);

}  // namespace hmoe::replay
