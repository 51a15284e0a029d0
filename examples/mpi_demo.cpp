// A layer of DeepSeek-V3's shape on ranks that are treated as two nodes: checked, and timed beside the flat
// exchange.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include <hmoe/hmoe.hpp>
#include <hmoe/transport/mpi.hpp>

namespace {

using hmoe::bfloat16;

constexpr std::int64_t experts = 256, k = 8, hidden = 7168, tokens = 128;  // tokens on each rank
constexpr int expert_bits = 8;
constexpr int rounds = 11;  // odd, for the median

struct batch {
  explicit batch(int rank) {
    std::mt19937 random(rank);
    std::normal_distribution<float> normal;
    std::vector<float> logits(tokens * experts);
    for (float& logit : logits) logit = normal(random);
    for (bfloat16& value : x) value = bfloat16(normal(random));
    hmoe::route(cpu, hmoe::gates::deepseek_v3, hmoe::matrix_view{logits.data(), tokens, experts}, routing);
  }

  hmoe::host_executor cpu;
  std::vector<bfloat16> x = std::vector<bfloat16>(tokens * hidden), y = x;
  std::vector<std::int32_t> ids = std::vector<std::int32_t>(tokens * k);
  std::vector<float> weights = std::vector<float>(tokens * k);
  hmoe::routing routing{{ids.data(), tokens, k}, {weights.data(), tokens, k}};
};

/// Stands in for an expert: it negates a set of columns that no other expert does.
float expert_sign(int expert, std::int64_t column) {
  return (expert >> column % expert_bits) % 2 == 0 ? 1 : -1;
}

std::int64_t wrong_values(const batch& data) {
  constexpr float tolerance = 0.03F;  // three roundings to bfloat16, with weights that add up to 2.5
  std::int64_t wrong = 0;
  for (std::int64_t i = 0; i < tokens * hidden; ++i) {
    const auto x = static_cast<float>(data.x[i]);
    float expected = 0;
    for (std::int64_t j = i / hidden * k; j < (i / hidden + 1) * k; ++j)
      expected += data.weights[j] * expert_sign(data.ids[j], i % hidden) * x;
    wrong += std::abs(static_cast<float>(data.y[i]) - expected) <= tolerance * std::abs(x) ? 0 : 1;
  }
  return wrong;
}

template <class Work>
double slowest_milliseconds(const Work& work) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  work();
  double milliseconds = (MPI_Wtime() - start) * std::milli::den;
  MPI_Allreduce(MPI_IN_PLACE, &milliseconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return milliseconds;
}

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Prints a line of the table, and returns how many values are wrong on all ranks.
std::int64_t run_layer(hmoe::mpi_transport& world, batch& data, const hmoe::dispatcher_options& options,
                       const hmoe::layer_traffic& traffic) {
  auto moe = hmoe::make_dispatcher<bfloat16>(data.cpu, world, options);
  std::vector<double> out(rounds), back(rounds);
  for (int round = 0; round < rounds; ++round) {
    hmoe::inbox<bfloat16> inbox;
    out[round] =
        slowest_milliseconds([&] { inbox = moe.dispatch(data.routing, {data.x.data(), tokens, hidden}); });
    for (const auto [expert, rows] : inbox.by_expert()) {
      for (std::int64_t i = 0; i < rows.rows * hidden; ++i)
        rows.data[i] = bfloat16(expert_sign(expert, i % hidden) * static_cast<float>(rows.data[i]));
    }
    back[round] = slowest_milliseconds(
        [&] { moe.combine(inbox.plan(), inbox.rows(), hmoe::matrix_view{data.y.data(), tokens, hidden}); });
  }
  std::int64_t wrong = wrong_values(data);
  std::ranges::fill(data.y, bfloat16(0));
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  if (world.rank() != 0) return wrong;
  std::printf("%-9s %12.2f %13.2f %12.2f %7lld\n", name_of(moe.chosen_algorithm().algorithm),
              static_cast<double>(traffic.dispatch.network_bytes) / std::mega::num, median(out), median(back),
              static_cast<long long>(wrong));
  if (!moe.why_no_windows().empty()) std::printf("  (no shared memory: %s)\n", moe.why_no_windows().c_str());
  return wrong;
}

bool run_demo() {
  hmoe::mpi_transport world{MPI_COMM_WORLD};
  batch data(world.rank());
  std::vector<std::int32_t> all_ids(world.size() * tokens * k);
  MPI_Allgather(data.ids.data(), tokens * k, MPI_INT32_T, all_ids.data(), tokens * k, MPI_INT32_T,
                MPI_COMM_WORLD);
  std::vector<hmoe::matrix_view<const std::int32_t>> ids_of_rank;
  std::vector<int> node_of_rank;
  for (int rank = 0; rank < world.size(); ++rank) {
    ids_of_rank.push_back({&all_ids[rank * tokens * k], tokens, k});
    node_of_rank.push_back(2 * rank / world.size());
  }
  hmoe::dispatcher_options options{.experts = experts,
                                   .top_k = k,
                                   .hidden = hidden,
                                   .max_tokens = tokens,
                                   .inboxes = 1,
                                   .exchange = {.topology = hmoe::topology::from_labels(node_of_rank)}};
  const std::vector<std::int64_t> load = hmoe::dispatch_traffic<bfloat16>(options, ids_of_rank).rank_rows;
  options.max_inbox_rows = std::ranges::max(load);
  if (world.rank() == 0) {
    std::printf(
        "DeepSeek-V3's layer (256 experts, top 8, width 7168, bfloat16), 128 tokens on each of %d ranks.\n"
        "The ranks are treated as two nodes, but share one machine: bytes matter here, more than "
        "times.\n\nRows per rank:",
        world.size());
    for (const std::int64_t rows : load) std::printf(" %lld", static_cast<long long>(rows));
    std::puts("\n\nexchange  network (MB) dispatch (ms) combine (ms)   wrong");
  }
  std::int64_t wrong = 0;
  for (const auto scheme : {hmoe::algorithm::flat, hmoe::algorithm::leader, hmoe::algorithm::rail}) {
    options.exchange.algorithm = scheme;
    wrong += run_layer(
        world, data, options,
        hmoe::dispatch_traffic<bfloat16>(options, ids_of_rank, {.path = hmoe::dispatch_path::direct}));
  }
  if (world.rank() == 0) std::puts(wrong == 0 ? "\nEvery output is right." : "\nSome outputs are WRONG.");
  return wrong == 0;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const bool right = run_demo();
  MPI_Finalize();
  return right ? 0 : 1;
}
