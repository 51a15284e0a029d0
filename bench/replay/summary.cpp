#include "replay/summary.hpp"

#include <iomanip>
#include <numeric>

namespace hmoe::replay {
namespace {

using bench::json;

/// Logits say nothing of a token's width, so this assumes Mixtral's and Qwen3's.
constexpr std::int64_t usual_hidden = 4096;
/// Fits a heading, and any count of bytes under 1 PB.
constexpr int column_width = 16;

template <class T>
double sum_of(const std::vector<T>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

/// "least 3, mean 12, most 40 (expert 7, 3.33 x the mean)"
template <class T>
std::string spread_of(const std::vector<T>& loads, const char* holder) {
  const auto most = std::ranges::max_element(loads);
  const double mean = sum_of(loads) / static_cast<double>(loads.size());
  if (mean == 0) return "none";
  return bench::text("least ", std::ranges::min(loads), ", mean ", mean, ", most ", *most, " (", holder, " ",
                     most - loads.begin(), ", ", std::fixed, std::setprecision(3),
                     static_cast<double>(*most) / mean, " x the mean)");
}

template <class... Cells>
void print_row(std::ostream& out, const std::string& name, const Cells&... cells) {
  out << "  " << std::left << std::setw(column_width) << name << std::right;
  ((out << std::setw(column_width) << cells), ...) << '\n';
}

layer_traffic traffic_of(const routing_case& input, const batch_results& results,
                         const traffic_question& question, const exchange_options& exchange) {
  const int ranks = exchange.topology.ranks();
  std::vector<matrix_view<const std::int32_t>> ids_of_rank;
  for (int rank = 0; rank < ranks; ++rank) {
    const share tokens = dispatched_by(rank, ranks, input.tokens, question.path);
    ids_of_rank.push_back(
        matrix_view{results.ids.data(), input.tokens, input.top_k}.slice(tokens.first, tokens.size));
  }
  const dispatcher_options options =
      dispatcher_options_for(input, results, question.hidden, question.order, question.path, exchange);
  if (question.dtype == "f32") return dispatch_traffic<float>(options, ids_of_rank, {.path = question.path});
  return dispatch_traffic<bfloat16>(
      options, ids_of_rank,
      {.path = question.path,
       .format = question.dtype == "fp8" ? row_format::fp8 : row_format::none});  // float16 is as wide
}

/// The most bytes that one node sends or receives, which bounds the time on full-duplex links.
std::int64_t busiest_link_bytes(const traffic& sent, const topology& nodes) {
  std::vector<std::int64_t> out(nodes.nodes()), in(nodes.nodes());
  for (const link_traffic& link : sent.links) {
    if (nodes.node_of(link.from) == nodes.node_of(link.to)) continue;
    out[nodes.node_of(link.from)] += link.bytes;
    in[nodes.node_of(link.to)] += link.bytes;
  }
  return std::max(std::ranges::max(out), std::ranges::max(in));
}

/// Compares the algorithms on one cluster. The details are of the one that `exchange` asks for.
json summarize_cluster(std::ostream& out, const char* title, const routing_case& input,
                       const batch_results& results, const traffic_question& question,
                       exchange_options exchange) {
  const topology& nodes = exchange.topology;
  const layer_traffic chosen = traffic_of(input, results, question, exchange);
  out << '\n'
      << title << ": " << nodes.ranks() << (nodes.ranks() == 1 ? " rank" : " ranks") << " on "
      << nodes.nodes() << (nodes.nodes() == 1 ? " node\n" : " nodes\n")
      << "  rows per rank: " << spread_of(chosen.rank_rows, "rank") << '\n';
  if (nodes.nodes() == 1) {
    out << "  network traffic: none"
        << (question.other_clusters.empty() ? "; --what-if 16x8 counts it on 16 nodes of 8\n" : "\n");
  } else {
    out << "  algorithm: " << name_of(chosen.chosen_algorithm.algorithm) << " ("
        << chosen.chosen_algorithm.reason << ")\n"
        << "  network traffic on the " << name_of_path(question.path) << " path, for rows of "
        << question.hidden << " " << question.dtype << ":\n";
    print_row(out, "algorithm", "plan bytes", "dispatch bytes", "messages", "busiest link", "combine bytes");
  }

  json rows = json::array();
  for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail}) {
    exchange.algorithm = scheme;
    const layer_traffic sent =
        scheme == chosen.chosen_algorithm.algorithm ? chosen : traffic_of(input, results, question, exchange);
    const std::int64_t busiest = busiest_link_bytes(sent.dispatch, nodes);
    if (nodes.nodes() > 1) {
      print_row(out, name_of(scheme), sent.plan.network_bytes, sent.dispatch.network_bytes,
                sent.dispatch.network_messages, busiest, sent.combine.network_bytes);
    }
    rows.push_back({{"algorithm", name_of(scheme)},
                    {"network_bytes", sent.dispatch.network_bytes},
                    {"network_messages", sent.dispatch.network_messages},
                    {"busiest_link_bytes", busiest},
                    {"combine_network_bytes", sent.combine.network_bytes},
                    {"plan_network_bytes", sent.plan.network_bytes}});
  }
  return {{"nodes", nodes.nodes()},
          {"ranks", nodes.ranks()},
          {"algorithm", name_of(chosen.chosen_algorithm.algorithm)},
          {"results", rows},
          {"rank_rows", chosen.rank_rows},
          {"rank_to_rank", bench::rank_to_rank(chosen.dispatch, nodes.ranks())}};
}

}  // namespace

json summarize(std::ostream& out, const bench::rank_context& context, const routing_case& input,
               const batch_results& results, traffic_question question) {
  if (question.hidden == 0) question.hidden = input.layer ? input.layer->hidden : usual_hidden;
  if (question.dtype.empty()) question.dtype = input.layer ? "f32" : "bf16";
  const auto requested = static_cast<std::int64_t>(sum_of(results.requested));
  const auto kept = static_cast<std::int64_t>(sum_of(results.kept));
  out << input.tokens << " tokens";
  if (!input.mask.empty()) out << " (" << std::ranges::count(input.mask, 0) << " of them padding)";
  out << ", " << input.experts << " experts, k = " << input.top_k << ", gate " << input.gate_name << '\n'
      << "  choices: " << requested << " requested, " << kept << " kept, " << requested - kept << " dropped";
  if (input.capacity)
    out << " (capacity " << expert_capacity(*input.capacity, input.tokens, input.top_k) << ")";
  out << "\n  expert load: " << spread_of(results.kept, "expert") << "; "
      << std::ranges::count(results.kept, 0) << " idle\n";
  for (const auto& [name, value] : results.scalars) out << "  " << name << ": " << value << '\n';

  json facts{{"settings",
              {{"hidden", question.hidden},
               {"dtype", question.dtype},
               {"combine", question.order == summation::by_node ? "by-node" : "by-choice"},
               {"path", name_of_path(question.path)}}},
             {"gate", input.gate_name},
             {"tokens", input.tokens},
             {"top_k", input.top_k},
             {"requested", requested},
             {"kept", kept},
             {"dropped", requested - kept},
             {"expert_load", results.kept},
             {"expert_requests", results.requested},
             {"scalars", results.scalars}};
  exchange_options exchange = context.exchange(bench::algorithm_named(context.settings().algorithms.front()));
  facts.update(summarize_cluster(out, "This job", input, results, question, exchange));
  for (const topology& nodes : question.other_clusters) {
    exchange.topology = nodes;
    facts["what_if"].push_back(summarize_cluster(out, "What if", input, results, question, exchange));
  }
  return facts;
}

json summarize(std::ostream& out, const placement_case& input, const placement& table) {
  const std::vector<double> before = rank_loads(input.loads, placement::even(table.experts(), table.ranks()));
  const std::vector<double> after = rank_loads(input.loads, table);
  out << table.experts() << " experts in " << input.slots << " slots; ranks: " << input.ranks
      << ", nodes: " << input.nodes << '\n'
      << "  expert load: " << spread_of(input.loads, "expert") << '\n'
      << "  rank load, with consecutive experts: " << spread_of(before, "rank") << '\n'
      << "  rank load, balanced: " << spread_of(after, "rank") << '\n';
  json slots = json::array();
  for (int rank = 0; rank < table.ranks(); ++rank)
    slots.push_back(std::vector(table.experts_of(rank).begin(), table.experts_of(rank).end()));
  return {{"expert_load", input.loads},
          {"rank_rows", after},
          {"max_load", std::ranges::max(after)},
          {"experts_of_rank", slots}};
}

}  // namespace hmoe::replay
