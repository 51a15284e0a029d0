#include "replay/outputs.hpp"

#include "arrays/npy.hpp"

namespace hmoe::replay {

using bench::extents;
using bench::to_npy;

void replace_outputs(const std::filesystem::path& folder, const output_files& files) {
  const folder_lock lock(folder);
  const auto holds = [&](const char* name) {
    std::error_code absent;
    return std::filesystem::is_regular_file(folder / name, absent);
  };
  const bool holds_a_replay = (holds("ids.npy") && holds("weights.npy") && holds("counts.npy")) ||
                              (holds("slots.npy") && holds("max_load.npy"));
  std::vector<std::string> outdated;
  for (const char* name : output_names) {
    if (!holds(name)) continue;
    // Without the rest of a replay's outputs, a y.npy may well be the user's own.
    if (!holds_a_replay && !files.contains(name)) {
      bench::refuse("--out: ", (folder / name).string(),
                    " would pass for an output of this case; move it, or name another folder.");
    }
    outdated.emplace_back(name);
  }
  write_files(folder, files, outdated);
}

output_files outputs_of(const routing_case& input, const batch_results& results) {
  output_files files{{"ids.npy", to_npy<std::int32_t>({{input.tokens, input.top_k}, results.ids})},
                     {"counts.npy", to_npy<std::int32_t>({{input.experts}, results.kept})}};
  const auto add = [&](const std::string& name, const extents& shape, const std::vector<float>& values) {
    files[name + ".npy"] = to_npy<float>({shape, values});
  };
  add("weights", {input.tokens, input.top_k}, results.weights);
  if (results.identity_weights) add("identity_weights", {input.tokens}, *results.identity_weights);
  for (const auto& [name, value] : results.scalars) add(name, {}, {value});
  if (!input.layer) return files;

  const layer_inputs& layer = *input.layer;
  add("y", {input.tokens, layer.hidden}, results.y);
  if (!layer.dy) return files;
  add("dx", {input.tokens, layer.hidden}, results.dx);
  add("drouter", {input.columns, layer.hidden}, results.drouter);
  add("dw_gate", {input.experts, layer.inner, layer.hidden}, results.expert_gradients.gate);
  add("dw_up", {input.experts, layer.inner, layer.hidden}, results.expert_gradients.up);
  add("dw_down", {input.experts, layer.hidden, layer.inner}, results.expert_gradients.down);
  return files;
}

output_files outputs_of(const placement_case& input, const placement& table) {
  const auto busiest = static_cast<float>(std::ranges::max(rank_loads(input.loads, table)));
  return {{"slots.npy", to_npy<std::int32_t>({{input.slots}, {table.slots().begin(), table.slots().end()}})},
          {"max_load.npy", to_npy<float>({{}, {busiest}})}};
}

}  // namespace hmoe::replay
