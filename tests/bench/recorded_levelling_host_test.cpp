// Levelling on a trained model's routing, from the folder that HMOE_TRACES names.
#include <cstdlib>

#include "arrays/array.hpp"
#include "support/levelling.hpp"

namespace hmoe::test {
namespace {

/// With two spare slots a rank, and weights that are cheap to send.
void expect_few_shadows_to_level(std::span<const std::int32_t> ids, int step_ids, std::int64_t experts,
                                 int ranks) {
  const placement even = placement::even(experts, ranks);
  const std::int64_t steps = std::ssize(ids) / step_ids;
  double busiest = 0;
  for (std::int64_t step = 0; step < steps; ++step) {
    const std::span<const std::int32_t> some = ids.subspan(step * step_ids, step_ids);
    std::vector<double> loads(experts);
    for (const std::int32_t id : some) ++loads[id];
    const placement table = shadowed_placement(loads, even,
                                               {.max_shadows = 2,
                                                .hidden = 1024,
                                                .expert_parameters = 1024,
                                                .flops_per_second = 1e9,
                                                .bytes_per_second = 1e10});
    EXPECT_LE(experts_to_move(even, table), 10);
    busiest += best_busiest_load(some, table) * ranks / step_ids / static_cast<double>(steps);
  }
  EXPECT_LT(busiest, 1.03);
  std::cout << "with shadows, the best split gives the busiest rank " << busiest << " of the mean\n";
}

TEST(RecordedRouting, TheFirstHalfsTableLevelsTheSecondHalf) {
  const char* const folder =
      std::getenv("HMOE_TRACES");  // NOLINT(concurrency-mt-unsafe): no thread has started
  if (folder == nullptr) GTEST_SKIP() << "HMOE_TRACES is not set";
  constexpr int k = 8, step_tokens = 256, slots = 48;
  const topology nodes = topology::from_sizes({8});
  int files = 0;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder)) {
    if (file.extension() != ".npy") continue;
    const auto logits = bench::read_array<float>(file);
    const std::int64_t experts = logits.shape.back(), half = std::ssize(logits.values) / experts / 2;
    std::vector<std::int32_t> ids, order(experts);
    for (std::int64_t token = 0; token < 2 * half; ++token) {
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater{},
                               [&](int expert) { return logits.values[token * experts + expert]; });
      ids.insert(ids.end(), order.begin(), order.begin() + k);
    }
    std::vector<double> loads(experts);
    for (const std::int32_t id : std::span(ids).first(half * k)) ++loads[id];
    const double excess = excess_over_best(std::span(ids).subspan(half * k), k, step_tokens,
                                           balanced_placement(loads, nodes, {.slots = slots}), nodes);
    EXPECT_LT(excess, 0.03) << file;
    std::cout << file.filename().string() << ": " << excess << " of the mean above the best split\n";
    expect_few_shadows_to_level(std::span(ids).subspan(half * k), k * step_tokens, experts, nodes.ranks());
    ++files;
  }
  EXPECT_GT(files, 0);
}

}  // namespace
}  // namespace hmoe::test
