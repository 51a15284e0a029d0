// A case, read and checked. docs/replay.md gives the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <hmoe/routing/routing.hpp>

namespace hmoe::replay {

/// A gate with its settings. Its views are set on each rank.
using any_gate =
    std::variant<gates::top_k, gates::k_top_1, gates::hash, gates::sam, gates::balanced,
                 gates::dense_to_sparse, gates::noisy_top_k, gates::gshard, gates::switch_top_1, gates::swipe,
                 gates::topology_aware, gates::zero, gates::expert_choice, gates::sparsemixer>;

/// Where a top-k gate's ids come from.
enum class id_source : std::uint8_t { logits, given, table };

/// Gate, up and down matrices of consecutive experts, or their gradients.
struct swiglu_weights {
  std::vector<float> gate, up, down;
};

struct layer_inputs {
  std::int64_t hidden = 0;
  std::int64_t inner = 0;
  std::vector<float> x, router;
  swiglu_weights experts;
  std::optional<std::vector<float>> dy;  ///< Without it there is no backward pass.
};

/// A router, or a whole layer. Arrays cover the whole batch, and are empty when the case has none.
struct routing_case {
  std::string settings_file;
  std::int64_t tokens = 0;
  std::int64_t experts = 0;
  std::int64_t columns = 0;  ///< Of the logits: the experts, and any identity and skip experts.
  std::int64_t top_k = 0;
  std::string gate_name;
  any_gate gate;
  route_options draws;  ///< Only training, seed and step are set.
  std::optional<capacity_options> capacity;
  std::optional<losses::balance> balance_loss;
  bool balances_routed_ids = false;
  id_source ids_from = id_source::logits;
  bool has_expert_scales = false;

  bool has_logits = true;  ///< The hash gate can do without.
  std::vector<float> logits, bias, expert_scales, noise_logits;
  std::vector<std::int32_t> mask;
  std::vector<std::int32_t> table, given_ids;
  std::vector<std::int64_t> token_ids;
  std::optional<layer_inputs> layer;
};

struct placement_case {
  std::vector<double> loads;
  std::int64_t slots = 0;
  std::int64_t groups = 1;
  int nodes = 1;
  int ranks = 1;
};

struct loaded_case {
  std::variant<routing_case, placement_case> content;
  std::vector<std::string> unused_files;        ///< Arrays in the folder that nothing read; perhaps misspelt.
  std::vector<std::string> files;               ///< case.json and every array, used or not.
  std::map<std::string, std::string> contents;  ///< A checksum of case.json and of each array that was read.
};

/// Errors name the file and the cause.
loaded_case load_case(const std::filesystem::path& folder);

}  // namespace hmoe::replay
