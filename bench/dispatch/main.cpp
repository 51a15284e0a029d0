// hmoe-dispatch: plan, dispatch and combine, beside rivals and the limit.
#include <cctype>
#include <cstdio>
#include <numeric>

#include "common/models.hpp"
#include "common/report.hpp"
#include "common/tool.hpp"
#include "dispatch/recorded_routing.hpp"
#include "dispatch/settings.hpp"

namespace hmoe::bench {
namespace {

/// Each part is a plan and two messages per peer, so more than this is a typing mistake.
constexpr int most_parts = 4096;
/// Past it one expert has all the load anyway, and the others' weights overflow.
constexpr double most_skew = 32;

void add_flags(tool& command, layer_settings& settings, std::string& model) {
  CLI::App& flags = command.flags();
  std::map<std::string, std::string> models{{"deepseek", deepseek_shape.name}, {"qwen3", qwen3_shape.name}};
  for (const model_shape& shape : known_models) models[shape.name] = shape.name;
  const auto same_spelling = [](std::string name) {
    std::erase_if(name, [](char letter) { return letter == '-' || letter == '_' || letter == '.'; });
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return name;
  };
  const auto up_to = [](std::int64_t most, std::int64_t least = 1) { return CLI::Range(least, most); };
  std::string names;
  for (const model_shape& shape : known_models)
    names += (names.empty() ? "" : ", ") + std::string(shape.name);
  flags.add_option("--model", model, "Sets the three sizes below: " + names)
      ->transform(CLI::Transformer(models, same_spelling).description(""))
      ->default_str(deepseek_shape.name);
  flags.add_option("--experts", settings.experts, "Over all ranks")->check(up_to(limits::experts));
  flags.add_option("--top-k", settings.top_k, "Experts per token")->check(up_to(limits::top_k));
  flags.add_option("--hidden", settings.hidden, "Elements in a token")->check(up_to(limits::width));
  flags.add_option("--tokens", settings.tokens, "Per rank")
      ->check(up_to(limits::rows, 0))
      ->capture_default_str();
  CLI::Option* const first_rank =
      flags.add_option("--first-rank-tokens", settings.first_rank_tokens, "Rank 0's, if it has fewer")
          ->check(up_to(limits::rows, 0));
  CLI::Option* const max_tokens =
      flags
          .add_option("--max-tokens", settings.max_tokens, "The dispatcher's bound, if it is above --tokens")
          ->check(up_to(limits::rows));
  flags.add_flag("--step-bound", settings.step_bound, "Give each step --tokens as a bound of its own")
      ->needs(max_tokens);
  const std::map<std::string, std::string> types{{"bfloat16", "bf16"}, {"fp16", "f16"}, {"float16", "f16"},
                                                 {"half", "f16"},      {"fp32", "f32"}, {"float32", "f32"},
                                                 {"float", "f32"}};
  std::vector<std::string> dtypes{"bf16", "f16", "f32"};
  for (const row_format format : quantized_formats) dtypes.emplace_back(name_of(format));
  flags.add_option("--dtype", settings.dtype, "Of rows; from fp8 on, bf16 is quantised on the way out")
      ->transform(CLI::Transformer(types).description(""))
      ->check(CLI::IsMember(dtypes))
      ->capture_default_str();
  flags
      .add_option("--combine-dtype", settings.combine_dtype,
                  "Of the sums that return between nodes; the rows' own type by default")
      ->transform(CLI::Transformer(types).description(""))
      ->check(CLI::IsMember(dtypes));
  flags.add_option("--skew", settings.skew, "Zipf's exponent for the experts' popularity; 0 is uniform")
      ->check(CLI::Range(0.0, most_skew))
      ->capture_default_str();
  flags
      .add_option("--logits", settings.logits,
                  "Route by recorded [tokens, experts] logits, from a .npy or .safetensors file")
      ->check([](const std::string& path) { return path.empty() ? "the file's name is empty" : ""; })
      ->type_name("FILE");
  flags.add_option("--combine", settings.combine, "The order of summation")
      ->check(CLI::IsMember({"by-node", "by-choice"}))
      ->capture_default_str();
  flags
      .add_option(
          "--path", settings.path_name,
          "hmoe's calls: plan and dispatch, dispatch with a routing, dispatch_tokens or dispatch_shared")
      ->check(CLI::IsMember({"planned", "direct", "tokens", "shared"}))
      ->capture_default_str();
  command.add_timing_flags(settings.iterations, settings.warmup, settings.check);
  flags.add_flag("--fixed", settings.fixed, "Use fixed sizes, with no read-back");
  flags.add_flag("--graph", settings.graph, "Use fixed sizes, and replay CUDA graphs");
  flags.add_flag("--own-rows", settings.own_rows, "The experts write a buffer of their own, not the inbox");
  CLI::Option* const experts = flags
                                   .add_option("--expert-width", settings.expert_width,
                                               "Also time a layer of real experts of this inner width")
                                   ->check(up_to(limits::width))
                                   ->excludes("--fixed", "--graph")
                                   ->excludes(first_rank, max_tokens);
  flags.add_option("--parts", settings.parts, "Pipeline the layer in this many parts")
      ->check(CLI::Range(1, most_parts))
      ->needs(experts);
  flags.add_flag("--backward", settings.backward, "Time a training step")->needs(experts);
  CLI::Option* const shadow =
      flags.add_flag("--shadow", settings.shadow, "Copy hot experts to the emptiest ranks when that pays")
          ->needs(experts);
  flags.add_option("--shadow-slots", settings.shadow_slots, "The most shadows on one rank")
      ->check(up_to(limits::experts))
      ->needs(shadow)
      ->capture_default_str();
  flags
      .add_option("--flops-per-second", settings.flops_per_second,
                  "For shadowing's cost model; measured by default")
      ->check(CLI::PositiveNumber)
      ->needs(shadow);
  flags.add_option("--bytes-per-second", settings.bytes_per_second, "Likewise, of a rank's link")
      ->check(CLI::PositiveNumber)
      ->needs(shadow);
  flags.add_option("--replicas", settings.replicas, "Balance the load with this many extra slots")
      ->check(up_to(limits::experts, 0));
  flags.parse_complete_callback([&] { command.settings().uses_split_calls = settings.has_optimizations(); });
}

/// The file sets the number of experts. `model` gives what the flags leave out, and is null unless named.
array<float> take_logits(layer_settings& settings, const model_shape* model, const job_settings& job) {
  if (settings.skew != 0) refuse("--skew and --logits each set the routing; give one of them.");
  refuse_overwriting("--json", job.json, settings.logits);
  array<float> logits = read_recorded_logits(settings.logits);
  const std::int64_t experts = logits.shape[1];
  const std::string found = text(settings.logits, " has logits for ", experts, " experts");
  if (settings.experts != 0 && settings.experts != experts)
    refuse("--experts is ", settings.experts, ", but ", found, ".");
  if (settings.experts == 0 && model != nullptr && model->experts != experts) {
    refuse("--model ", model->name, " has ", model->experts, " experts, but ", found, "; add --experts ",
           experts, " to keep its other sizes.");
  }
  // The default would send every token to every expert, whatever the file holds.
  if (settings.top_k == 0 && model == nullptr && deepseek_shape.top_k >= experts)
    refuse(found, "; say with --top-k how many of them a token takes.");
  settings.experts = experts;
  return logits;
}

void check_mpi_rival(const std::string& name, const layer_settings& settings, const job_settings& job) {
  if (job.transport != "mpi" || job.on_gpu())
    refuse("--algorithm ", name, " is plain MPI on the host; it needs --transport mpi and --device host.");
  if (settings.quantizes()) refuse("--algorithm ", name, " does not quantise; use --dtype bf16, f16 or f32.");
  if (settings.first_rank_tokens != settings.tokens)
    refuse("--algorithm ", name, " cannot have --first-rank-tokens.");
  if (settings.backward) refuse("--algorithm ", name, " has no backward pass; compare with baseline.");
}

/// Fills in what the flags leave out, and checks them against each other.
void complete(layer_settings& settings, const std::string& model, const job_settings& job) {
  const auto* const shape =
      std::ranges::find(known_models, model.empty() ? deepseek_shape.name : model,
                        [](const model_shape& known) { return std::string(known.name); });
  if (shape == known_models.end()) refuse("--model: there is no model called ", model, "; see --help.");
  array<float> logits;
  if (!settings.logits.empty()) logits = take_logits(settings, model.empty() ? nullptr : shape, job);
  if (settings.experts == 0) settings.experts = shape->experts;
  if (settings.top_k == 0) settings.top_k = shape->top_k;
  if (settings.hidden == 0) settings.hidden = shape->hidden;
  if (settings.top_k > settings.experts)
    refuse("--top-k is ", settings.top_k, ", but there are only ", settings.experts, " experts.");
  if (const std::int64_t most = limits::rows / settings.top_k; settings.tokens > most)
    refuse("--tokens is ", settings.tokens, "; it must be from 0 to ", most, ".");
  if (settings.max_tokens == 0) settings.max_tokens = settings.tokens;
  if (settings.max_tokens < settings.tokens)
    refuse("--max-tokens is ", settings.max_tokens, ", less than --tokens.");
  if (settings.first_rank_tokens > settings.tokens)
    refuse("--first-rank-tokens is ", settings.first_rank_tokens, ", more than --tokens.");
  if (settings.first_rank_tokens < 0) settings.first_rank_tokens = settings.tokens;
  if (settings.first_rank_tokens != settings.tokens && settings.path() == dispatch_path::shared)
    refuse("--path shared gives all ranks the same tokens, so it cannot have --first-rank-tokens.");
  if (!(settings.skew >= 0)) refuse("--skew is ", settings.skew, "; it must be a number from 0 up.");
  if (settings.graph && !job.on_gpu()) refuse("--graph needs --device cuda.");
  if (settings.quantizes() && settings.expert_width > 0)
    refuse("--expert-width has no quantised experts; use --dtype bf16.");
  if (settings.combine_format() == row_format::none) {
    const std::string plain = settings.quantizes() ? "bf16" : settings.dtype;
    if (!settings.combine_dtype.empty() && settings.combine_dtype != plain)
      refuse("--combine-dtype is ", settings.combine_dtype, ", but the experts' rows are ", plain,
             "; give that, or a quantised format.");
    settings.combine_dtype = plain;
  } else if (settings.combine == "by-choice" || settings.expert_width > 0) {
    refuse("a quantised --combine-dtype cannot have --combine by-choice or --expert-width.");
  }
  if (settings.own_rows && settings.has_optimizations())
    refuse(
        "--own-rows is for the plain layer; with --parts, --shadow or --replicas the experts write an "
        "inbox.");
  if (settings.path() != dispatch_path::planned && settings.has_optimizations())
    refuse("--parts, --shadow and a layer with --replicas need --path planned.");
  if (settings.path() == dispatch_path::tokens && settings.expert_width > 0)
    refuse("--expert-width has no experts that take a row for each token; use --path direct.");
  if (settings.path() == dispatch_path::tokens && settings.combine == "by-choice")
    refuse("--path tokens sums on each rank, so it cannot have --combine by-choice.");
  for (const std::string& name : job.algorithms) {
    if (is_mpi_rival(name)) check_mpi_rival(name, settings, job);
  }
  settings.fixed |= settings.graph;
  if (!settings.logits.empty()) settings.recorded_ids = top_experts(logits, settings.top_k);
}

/// What the busiest link carries in one direction.
std::int64_t busiest_node_bytes(const traffic& sent, const topology& nodes) {
  std::vector<std::int64_t> out(nodes.nodes());
  std::vector<std::int64_t> in(nodes.nodes());
  for (const link_traffic& link : sent.links) {
    if (nodes.node_of(link.from) == nodes.node_of(link.to)) continue;
    out[nodes.node_of(link.from)] += link.bytes;
    in[nodes.node_of(link.to)] += link.bytes;
  }
  return std::max(std::ranges::max(out), std::ranges::max(in));
}

void print_table(const rank_context& context, const layer_settings& settings, const layer_findings& found) {
  std::puts(text("# ", context.size(), " ranks on ", context.nodes().nodes(), " nodes, ",
                 context.settings().transport, ", ", context.settings().device, "; ", settings.experts,
                 " experts, top ", settings.top_k, ", width ", settings.hidden, ", ", settings.dtype, ", ",
                 settings.tokens, " tokens per rank, ", settings.path_name, " path")
                .c_str());
  if (!settings.logits.empty()) {
    std::puts(text("# routed by the ", std::ssize(settings.recorded_ids) / settings.top_k, " tokens of ",
                   settings.logits)
                  .c_str());
  }
  std::printf("%-10s %13s %13s %14s %13s %6s", "algorithm", "dispatch (us)", "combine (us)", "network bytes",
              "busiest/mean", "wrong");
  if (settings.expert_width > 0) std::printf(" %13s", "layer (us)");
  if (settings.has_optimizations()) std::printf(" %13s %9s", "plain (us)", "shadowed");
  std::puts("");
  for (const layer_result& result : found.results) {
    const std::vector<std::int64_t>& rows = result.sent.rank_rows;
    const double mean_rows = std::max(1.0, std::accumulate(rows.begin(), rows.end(), 0.0)) / context.size();
    std::printf("%-10s %13.1f %13.1f %14lld %13.3f %6s", result.algorithm.c_str(), result.dispatch_us,
                result.combine_us, static_cast<long long>(result.sent.dispatch.network_bytes),
                static_cast<double>(std::ranges::max(result.sent.rank_rows)) / mean_rows,
                settings.check != 0 ? std::to_string(result.wrong).c_str() : "-");
    if (settings.expert_width > 0) std::printf(" %13.1f", result.layer_us);
    if (settings.has_optimizations())
      std::printf(" %13.1f %9lld", result.plain_layer_us, static_cast<long long>(result.shadowed));
    std::puts("");
  }
  for (const layer_result& result : found.results) {
    if (result.algorithm == "auto")
      std::printf("# auto chose %s: %s\n", name_of(result.choice.algorithm), result.choice.reason.c_str());
    if (!result.why_no_windows.empty() && context.nodes().nodes() < context.size())
      std::printf("# %s used no windows: %s\n", result.algorithm.c_str(), result.why_no_windows.c_str());
  }
}

json to_json(const layer_settings& settings) {
  return {{"experts", settings.experts},
          {"top_k", settings.top_k},
          {"hidden", settings.hidden},
          {"tokens", settings.tokens},
          {"first_rank_tokens", settings.first_rank_tokens},
          {"max_tokens", settings.max_tokens},
          {"step_bound", settings.step_bound},
          {"dtype", settings.dtype},
          {"combine_dtype", settings.combine_dtype},
          {"combine", settings.combine},
          {"path", settings.path_name},
          {"skew", settings.skew},
          {"logits", settings.logits.empty() ? json() : json(settings.logits)},
          {"recorded_tokens", std::ssize(settings.recorded_ids) / settings.top_k},
          {"fixed", settings.fixed},
          {"graph", settings.graph},
          {"own_rows", settings.own_rows},
          {"expert_width", settings.expert_width},
          {"parts", settings.parts},
          {"shadow", settings.shadow},
          {"shadow_slots", settings.shadow_slots},
          {"flops_per_second", settings.flops_per_second},
          {"bytes_per_second", settings.bytes_per_second},
          {"backward", settings.backward},
          {"replicas", settings.replicas},
          {"iterations", settings.iterations},
          {"warmup", settings.warmup},
          {"checked", settings.check != 0}};
}

json to_json(const rank_context& context, const layer_settings& settings, const layer_result& result) {
  json entry{{"algorithm", result.algorithm},
             {"dispatch_us", result.dispatch_us},
             {"combine_us", result.combine_us},
             {"network_bytes", result.sent.dispatch.network_bytes},
             {"wrong", result.wrong},
             {"combine_network_bytes", result.sent.combine.network_bytes},
             {"plan_network_bytes", result.sent.plan.network_bytes},
             {"busiest_node_bytes", busiest_node_bytes(result.sent.dispatch, context.nodes())},
             {"rank_rows", result.sent.rank_rows},
             {"rank_to_rank_bytes", rank_to_rank(result.sent.dispatch, context.size())}};
  if (!result.choice.reason.empty()) {
    entry.update({{"chosen", name_of(result.choice.algorithm)},
                  {"reason", result.choice.reason},
                  {"why_no_windows", result.why_no_windows},
                  {"memory_bytes",
                   {{"inboxes", result.memory.inboxes},
                    {"workspace", result.memory.workspace},
                    {"per_plan", result.memory.per_plan},
                    {"this_step", result.sent.memory.total()}}}});
  }
  if (settings.expert_width > 0)
    entry.update({{"layer_us", result.layer_us},
                  {"plain_layer_us", result.plain_layer_us},
                  {"shadowed", result.shadowed}});
  return entry;
}

exit_status run(rank_context& context, const layer_settings& settings) {
  layer_findings found;
#if HMOE_WITH_CUDA
  if (context.settings().on_gpu()) found = compare_on_gpu(context, settings);
#endif
  if (!context.settings().on_gpu()) found = compare_on_host(context, settings);
  if (context.rank() == 0) {
    print_table(context, settings, found);
    json results = json::array();
    for (const layer_result& result : found.results) results.push_back(to_json(context, settings, result));
    write_report(context, {{"settings", to_json(settings)},
                           {"expert_loads", found.expert_loads},
                           {"least_network_bytes", found.least_network_bytes},
                           {"results", results}});
  }
  return std::ranges::all_of(found.results, [](const layer_result& result) { return result.wrong == 0; })
             ? success
             : failure;
}

}  // namespace
}  // namespace hmoe::bench

int main(int argc, char** argv) {
  using namespace hmoe::bench;
  return guarded_main([&] {
    layer_settings settings;
    std::string model;
    tool command("hmoe-dispatch",
                 "Times plan, dispatch and combine. The algorithm baseline is what FastMoE and Megatron-LM "
                 "do; per-rank and allgather are plain MPI; copy is the limit.",
                 {"baseline", "per-rank", "allgather", "copy"});
    add_flags(command, settings, model);
    const auto prepare = [&](invocation& mine) {
      complete(settings, model, command.settings());
      mine.settings.update(to_json(settings));
      // Machines may keep the same file under different names.
      mine.settings["logits"] =
          settings.logits.empty() ? "none" : "a routing with " + checksum(settings.recorded_ids);
    };
    return command.run(argc, argv, prepare, [&](rank_context& context) { return run(context, settings); });
  });
}
