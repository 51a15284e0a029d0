#include "replay/case.hpp"

#include <algorithm>
#include <cmath>

#include <hmoe/core/limits.hpp>

#include "common/text.hpp"
#include "replay/files/array_folder.hpp"
#include "replay/files/settings.hpp"
#include "replay/gate_settings.hpp"

namespace hmoe::replay {
namespace {

layer_inputs read_layer(array_folder& arrays, std::int64_t experts, std::int64_t columns) {
  layer_inputs layer;
  array<float> x = arrays.read_per_token<float>("x", {any_extent}, "[tokens, hidden]");
  const std::int64_t hidden = layer.hidden = x.shape[1];
  arrays.require(1 <= hidden && hidden <= limits::width, "x", "has rows of ", hidden,
                 " elements; they must have from 1 to ", limits::width, ".");
  layer.x = std::move(x.values);
  layer.router = arrays.read<float>("router", {columns, hidden}, "[experts, hidden]").values;
  if (arrays.has("dy")) layer.dy = arrays.read_per_token<float>("dy", {hidden}, "[tokens, hidden]").values;

  array<float> gate = arrays.read<float>("w_gate", {experts, any_extent, hidden}, "[experts, inner, hidden]");
  layer.inner = gate.shape[1];
  layer.experts = {
      .gate = std::move(gate.values),
      .up = arrays.read<float>("w_up", {experts, layer.inner, hidden}, "[experts, inner, hidden]").values,
      .down =
          arrays.read<float>("w_down", {experts, hidden, layer.inner}, "[experts, hidden, inner]").values};
  return layer;
}

/// Any number but 0 marks a real token, as a packed batch's sequence numbers do. An additive mask, which
/// attention adds to its scores, means the opposite.
std::vector<std::int32_t> read_mask(array_folder& arrays) {
  // Additive masks use 10,000 or more. A true is 1, or 255 in some bytes.
  constexpr double least_additive_size = 1000;
  const array<double> values = arrays.read_per_token<double>("mask", {}, "[tokens]");
  const char* const remedy =
      " A mask is 1 for a real token and 0 for padding, so save an additive one as mask == 0.";
  std::vector<std::int32_t> mask;
  double largest = 0;
  for (const double value : values.values) {
    arrays.require(!(value < 0), "mask", "holds ", value, ", as an additive mask does.", remedy);
    arrays.require(std::trunc(value) == value, "mask", "holds ", value, "; it must hold whole numbers.");
    largest = std::max(largest, value);
    mask.push_back(value != 0 ? 1 : 0);
  }
  const bool is_uniform =
      std::ranges::all_of(values.values, [&](double value) { return value == 0 || value == largest; });
  arrays.require(!is_uniform || largest < least_additive_size, "mask", "holds ", largest,
                 ", as an additive mask or the bits of a bfloat16 one may.", remedy);
  arrays.require(mask.empty() || largest > 0 || values.stored_as_integers, "mask",
                 "holds only floating-point zeros, as an additive mask without padding does.", remedy,
                 " If every token is padding, save it as integers.");
  return mask;
}

std::vector<std::int32_t> checked_ids(const array_folder& arrays, const char* name,
                                      const array<std::int64_t>& ids, std::int64_t experts) {
  std::vector<std::int32_t> narrow;
  for (const std::int64_t expert : ids.values) {
    arrays.require(no_expert <= expert && expert < experts, name, "holds ", expert,
                   "; it must hold experts from 0 to ", experts - 1, ", or -1.");
    narrow.push_back(static_cast<std::int32_t>(expert));
  }
  return narrow;
}

/// The hash gate can do without the table.
void read_token_ids_and_table(array_folder& arrays, routing_case& input) {
  input.token_ids = arrays.read_per_token<std::int64_t>("token_ids", {}, "[tokens]").values;
  if (input.ids_from != id_source::table && !arrays.has_optional("table")) return;
  const auto table = arrays.read<std::int64_t>("table", {any_extent, input.top_k}, "[vocabulary, top_k]");
  input.table = checked_ids(arrays, "table", table, input.columns);
  for (std::size_t token = 0; token < input.token_ids.size(); ++token) {
    const std::int64_t id = input.token_ids[token];
    const bool is_padding = !input.mask.empty() && input.mask[token] == 0;
    arrays.require(is_padding || (0 <= id && id < table.shape[0]), "token_ids", "holds ", id, ", but ",
                   arrays.file_of("table"), " has ", table.shape[0], " rows.");
  }
}

void read_top_k_inputs(array_folder& arrays, routing_case& input) {
  if (arrays.has_optional("bias"))
    input.bias = arrays.read<float>("bias", {input.columns}, "[experts]").values;
  if (input.has_expert_scales)
    input.expert_scales = arrays.read<float>("expert_scales", {input.columns}, "[experts]").values;
  if (input.ids_from == id_source::given) {
    input.given_ids = checked_ids(
        arrays, "given_ids",
        arrays.read_per_token<std::int64_t>("given_ids", {input.top_k}, "[tokens, top_k]"), input.columns);
  }
}

routing_case read_routing(const settings& top, array_folder& arrays) {
  routing_case input = read_routing_settings(top);
  const bool is_hash = std::holds_alternative<gates::hash>(input.gate);
  if (arrays.has("x")) {
    input.layer = read_layer(arrays, input.experts, input.columns);
  } else if (is_hash && !arrays.has("logits") && !input.balance_loss) {
    input.has_logits = false;
  } else {
    input.logits = arrays.read_per_token<float>("logits", {input.columns}, "[tokens, experts]").values;
  }

  if (arrays.has_optional("mask")) input.mask = read_mask(arrays);
  if (std::holds_alternative<gates::top_k>(input.gate)) read_top_k_inputs(arrays, input);
  if (std::holds_alternative<gates::noisy_top_k>(input.gate) && input.draws.training) {
    input.noise_logits =
        arrays.read_per_token<float>("noise_logits", {input.experts}, "[tokens, experts]").values;
  }
  if (is_hash || input.ids_from == id_source::table) read_token_ids_and_table(arrays, input);

  if (!arrays.has("mask")) arrays.refuse_unread_mask();

  input.tokens = arrays.tokens();
  if (input.tokens > limits::rows / input.top_k) {
    top.refuse("top_k",
               bench::text("times the ", input.tokens, " tokens is past the limit of ", limits::rows, "."));
  }
  return input;
}

placement_case read_placement(const settings& top, array_folder& arrays) {
  top.allow_only({"source", "experts", "placement"});
  const std::int64_t experts = top.integer("experts", 1, limits::experts);
  const settings keys = top.object("placement");
  keys.allow_only({"replicas", "groups", "nodes", "ranks"});
  placement_case input;
  input.slots = keys.integer("replicas", experts, limits::experts);
  input.groups = keys.integer("groups", 1, experts, input.groups);
  input.ranks = static_cast<int>(keys.integer("ranks", 1, limits::ranks));
  input.nodes = static_cast<int>(keys.integer("nodes", 1, input.ranks, input.nodes));
  if (input.ranks % input.nodes != 0) {
    keys.refuse("nodes", bench::text("is ", input.nodes, "; it must divide the ", input.ranks, " ranks."));
  }
  if (input.groups % input.nodes != 0) input.groups = 1;  // such groups are not kept together
  if (experts % input.groups != 0) {
    keys.refuse("groups", bench::text("is ", input.groups, "; it must divide the ", experts, " experts."));
  }

  input.loads = arrays.read<double>("loads", {experts}, "[experts]").values;
  for (const double load : input.loads) {
    arrays.require(std::isfinite(load) && load >= 0, "loads", "holds ", load,
                   "; loads must be finite and not negative.");
  }
  return input;
}

}  // namespace

loaded_case load_case(const std::filesystem::path& folder) {
  const settings top(folder / "case.json");
  top.allow_only({"source", "experts", "top_k", "gate", "capacity", "balance_loss", "balance_counts",
                  "training", "seed", "step", "placement"});
  array_folder arrays(folder);
  loaded_case loaded;
  if (top.has("placement")) {
    loaded.content = read_placement(top, arrays);
  } else {
    loaded.content.emplace<routing_case>(read_routing(top, arrays)).settings_file = folder / "case.json";
  }
  loaded.unused_files = arrays.unread_files();
  loaded.files = arrays.array_files();
  loaded.files.emplace_back("case.json");
  loaded.contents = arrays.contents();
  loaded.contents["case.json"] = bench::checksum(top.text_without("source"));
  return loaded;
}

}  // namespace hmoe::replay
