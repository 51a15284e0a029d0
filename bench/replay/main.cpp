// hmoe-replay: runs a captured router, layer or set of loads through the library.
#include <iostream>
#include <sstream>

#include "common/tool.hpp"
#include "replay/outputs.hpp"
#include "replay/summary.hpp"

namespace hmoe::replay {
namespace {

/// Counting, and the rank-to-rank matrix, grow with the square of the ranks.
constexpr int most_imagined_ranks = 1024;

struct request {
  std::string case_folder;
  std::string out;
  traffic_question question;
};

/// "16x8" is 16 nodes of 8 ranks.
topology parse_cluster(const std::string& shape) {
  std::istringstream words(shape);
  int nodes = 0;
  int ranks = 0;
  char times = 0;
  const bool parsed = words >> nodes >> times >> ranks && words.eof() && times == 'x';
  if (!parsed || nodes < 1 || ranks < 1 || nodes > most_imagined_ranks / ranks) {
    bench::refuse("--what-if is ", shape, "; it must be NODESxRANKS, such as 16x8, with at most ",
                  most_imagined_ranks, " ranks in all.");
  }
  return topology::from_sizes(std::vector(nodes, ranks));
}

void add_flags(CLI::App& flags, request& asked) {
  traffic_question& question = asked.question;
  flags.add_option("CASE_DIR", asked.case_folder, "A folder with case.json, and .npy or .safetensors inputs")
      ->required()
      ->check(CLI::ExistingDirectory);
  flags.add_option("--out", asked.out, "The folder for the .npy outputs; without it, none are written");
  flags
      .add_option_function<std::string>(
          "--combine",
          [&](const std::string& name) {
            question.order = name == "by-node" ? summation::by_node : summation::by_choice;
          },
          "The order of summation; by-choice gives the same bits on any ranks")
      ->check(CLI::IsMember({"by-node", "by-choice"}))
      ->default_str("by-node");
  flags
      .add_option_function<std::string>(
          "--path",
          [&](const std::string& name) {
            const std::vector<std::string> names = path_names();
            question.path = static_cast<dispatch_path>(std::ranges::find(names, name) - names.begin());
          },
          "How a layer's rows travel: plan and dispatch, dispatch with a routing, dispatch_tokens or "
          "dispatch_shared")
      ->check(CLI::IsMember(path_names()))
      ->default_str("planned");
  flags
      .add_option_function<std::vector<std::string>>(
          "--what-if",
          [&](const std::vector<std::string>& shapes) {
            for (const std::string& shape : shapes) question.other_clusters.push_back(parse_cluster(shape));
          },
          "Also count the traffic on these clusters: 16x8 is 16 nodes of 8 ranks")
      ->delimiter(',')
      ->allow_extra_args(false);
  flags
      .add_option("--hidden", question.hidden,
                  "Count traffic for rows this wide; by default the layer's, or 4096")
      ->check(CLI::Range(std::int64_t{1}, limits::width));
  flags
      .add_option("--dtype", question.dtype,
                  "Count traffic for this type; by default f32 for a layer, or bf16")
      ->check(CLI::IsMember({"f32", "f16", "bf16", "fp8"}));
}

void check_flags(const traffic_question& question) {
  if (question.path == dispatch_path::tokens && question.order == summation::by_choice) {
    bench::refuse(
        "--path tokens sums a token's choices on the experts' rank, so it cannot --combine by-choice; use "
        "by-node, or another path.");
  }
}

batch_results run_on_device(bench::rank_context& context, const routing_case& input, summation order,
                            dispatch_path path) {
#if HMOE_WITH_CUDA
  if (context.settings().on_gpu()) return run_on_gpu(context, input, order, path);
#endif
  return run_on_host(context, input, order, path);
}

/// Writes the outputs and the summary.
void finish(bench::rank_context& context, const request& asked, const loaded_case& loaded,
            const batch_results& results) {
  std::ostringstream text;
  bench::json facts;
  output_files files;
  if (const auto* const input = std::get_if<placement_case>(&loaded.content)) {
    const topology nodes = topology::from_sizes(std::vector(input->nodes, input->ranks / input->nodes));
    const placement table =
        balanced_placement(input->loads, nodes, {.slots = input->slots, .groups = input->groups});
    facts = summarize(text, *input, table);
    files = outputs_of(*input, table);
  } else {
    facts = summarize(text, context, std::get<routing_case>(loaded.content), results, asked.question);
    files = outputs_of(std::get<routing_case>(loaded.content), results);
  }
  if (!asked.out.empty()) replace_outputs(asked.out, files);
  facts["case"] = asked.case_folder;
  bench::write_report(context, facts);
  std::cout << text.str() << std::flush;
  for (const std::string& name : loaded.unused_files)
    std::cerr << "hmoe: note: this case has no use for " << name << ".\n";
}

void protect_inputs(const request& asked, const loaded_case& loaded, const std::filesystem::path& report) {
  const std::filesystem::path folder = asked.case_folder;
  const std::filesystem::path out = asked.out;
  if (!out.empty()) bench::refuse_overwriting("--out", out, folder);
  for (const std::string& input : loaded.files) {
    bench::refuse_overwriting("--json", report, folder / input);
    if (out.empty()) continue;
    // An input may be a link to an earlier output.
    for (const char* output : output_names) bench::refuse_overwriting("--out", out / output, folder / input);
  }
  if (report.extension() == ".npy" || report.extension() == ".safetensors")
    bench::refuse("--json is ", report.string(), ", which is the name of an array; name a .json file.");
}

/// Machines may keep the same case under different names, so its contents stand for it.
void describe(bench::invocation& mine, const request& asked, const loaded_case& loaded) {
  const traffic_question& question = asked.question;
  bench::json clusters = bench::json::array();
  for (const topology& nodes : question.other_clusters)
    clusters.push_back(bench::text(nodes.nodes(), "x", nodes.ranks() / nodes.nodes()));
  bench::json names = bench::json::array();
  for (const auto& [name, content] : loaded.contents) names.push_back(name);
  mine.settings.update({{"combine", question.order == summation::by_node ? "by-node" : "by-choice"},
                        {"path", name_of_path(question.path)},
                        {"what_if", clusters},
                        {"hidden", question.hidden == 0 ? "the default" : std::to_string(question.hidden)},
                        {"dtype", question.dtype.empty() ? "the default" : question.dtype},
                        {"the case's inputs", names}});
  for (const auto& [name, content] : loaded.contents) mine.settings["the case's " + name] = content;
  mine.outputs["--out"] = asked.out;
}

bench::exit_status replay(bench::rank_context& context, const request& asked, const loaded_case& loaded) {
  batch_results results;
  if (const auto* const input = std::get_if<routing_case>(&loaded.content)) {
    results = run_on_device(context, *input, asked.question.order, asked.question.path);
  }
  if (context.rank() == 0) finish(context, asked, loaded, results);
  return bench::success;
}

}  // namespace
}  // namespace hmoe::replay

int main(int argc, char** argv) {
  return hmoe::bench::guarded_main([&] {
    hmoe::bench::tool tool(
        "hmoe-replay",
        "Runs a captured router or layer through hmoe, and prints its load, drops and traffic.");
    hmoe::replay::request asked;
    hmoe::replay::add_flags(tool.flags(), asked);
    hmoe::replay::loaded_case loaded;  // thread ranks share it
    const auto prepare = [&](hmoe::bench::invocation& mine) {
      hmoe::replay::check_flags(asked.question);
      loaded = hmoe::replay::load_case(asked.case_folder);
      hmoe::replay::protect_inputs(asked, loaded, tool.settings().json);
      hmoe::replay::describe(mine, asked, loaded);
    };
    return tool.run(argc, argv, prepare, [&](hmoe::bench::rank_context& context) {
      return hmoe::replay::replay(context, asked, loaded);
    });
  });
}
