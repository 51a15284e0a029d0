// With values that round, by_choice must give the bits of one fused multiply-add per choice, in order.
#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using Repeatable = on_device;

struct noisy_batch {
  static constexpr int experts = 11, k = 4;
  int tokens, hidden;
  path way = path::planned;

  static int id(int token, int choice) {
    return static_cast<int>(detail::mix(token, choice) % (experts + 1)) - 1;
  }
  static float weight(int token, int choice) { return noise(1, token, choice); }
  static float x(int token, int column) { return static_cast<float>(bfloat16(noise(2, token, column))); }

  static float by_choice(int token, int column) {
    float sum = 0;
    for (int j = 0; j < k; ++j) {
      if (id(token, j) != no_expert)
        sum = std::fma(weight(token, j), expert_factor(id(token, j)) * x(token, column), sum);
    }
    return static_cast<float>(bfloat16(sum));
  }
  std::vector<float> expected() const { return tabulate<float>(tokens, hidden, by_choice); }

  /// This rank's consecutive share of the output, or on the shared path all of it.
  std::vector<float> run(const executor& exec, thread_transport& world, summation order,
                         const exchange_options& exchange) const {
    const int parts = way == path::shared ? 1 : world.size();
    const int first = static_cast<int>(detail::run_start(tokens, parts, world.rank() % parts));
    const std::int64_t count = detail::run_start(tokens, parts, world.rank() % parts + 1) - first;
    auto moe = make_dispatcher<bfloat16>(exec, world,
                                         {.experts = experts,
                                          .top_k = k,
                                          .hidden = hidden,
                                          .max_tokens = tokens,
                                          .summation = order,
                                          .exchange = exchange});
    const strided<std::int32_t> ids(exec, count, k, [&](int t, int j) { return id(first + t, j); });
    const strided<float> weights(exec, count, k, [&](int t, int j) { return weight(first + t, j); });
    const strided<bfloat16> input(exec, count, hidden, [&](int t, int c) { return x(first + t, c); });
    const strided<bfloat16> output(exec, count, hidden, unwritten);
    const scaling_experts scale(exec, moe.placement().experts_of(world.rank()));
    layer_case layer;
    layer.way = way;
    const inbox<bfloat16> arrived =
        dispatch_on(moe, layer, routing{ids.view(), weights.view()}, input.view());
    const plan& made = arrived.plan();
    scale(made, arrived.rows(), arrived.rows());
    moe.combine(made, arrived.rows(), output.view());
    moe.synchronize();
    return output.read();
  }

  template <class MakeExecutor>
  std::vector<float> run_all(summation order, const exchange_options& exchange,
                             const MakeExecutor& make) const {
    std::vector<std::vector<float>> shares(exchange.topology.ranks());
    run_thread_ranks(exchange.topology.ranks(), [&](thread_transport& world) {
      shares[world.rank()] = run(make(world.rank()), world, order, exchange);
    });
    std::vector<float> all;
    for (const std::vector<float>& share : shares) {
      if (way == path::shared && !all.empty())
        EXPECT_EQ(share, all);
      else
        all.insert(all.end(), share.begin(), share.end());
    }
    return all;
  }
};

TEST_F(Repeatable, ByChoiceHasTheSameBitsOnEveryLayoutAndAlgorithm) {
  const noisy_batch batch{.tokens = 19, .hidden = 45};
  for (const topology& nodes : sample_layouts()) {
    for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail}) {
      for (const bool windows : {true, false}) {
        EXPECT_EQ(batch.run_all(summation::by_choice,
                                {.algorithm = scheme, .topology = nodes, .windows = windows}, make_executor),
                  batch.expected())
            << nodes.ranks() << " ranks, " << name_of(scheme) << ", windows " << windows;
      }
    }
  }
}

TEST_F(Repeatable, ByNodeRepeatsItsBitsAndStaysWithinRounding) {
  const noisy_batch batch{.tokens = 19, .hidden = 45};
  const exchange_options exchange{.algorithm = algorithm::rail, .topology = topology::from_sizes({3, 2})};
  const std::vector<float> first = batch.run_all(summation::by_node, exchange, make_executor);
  EXPECT_EQ(batch.run_all(summation::by_node, exchange, make_executor), first);
  const std::vector<float> expected = batch.expected();
  // Sums are below 16, and are rounded to bfloat16 twice.
  for (std::size_t i = 0; i < first.size(); ++i) ASSERT_NEAR(first[i], expected[i], 16 * 0x1p-8);
}

TEST_F(Repeatable, TheDirectPathsKeepBothPromises) {
  for (const path way : {path::direct, path::shared}) {
    const noisy_batch batch{.tokens = 19, .hidden = 45, .way = way};
    const std::vector<float> expected = batch.expected();
    for (const topology& nodes : on_gpu ? std::vector{topology::from_sizes({2, 1})} : sample_layouts()) {
      for (const algorithm scheme : {algorithm::flat, algorithm::rail}) {
        const auto run = [&](summation order, bool windows) {
          return batch.run_all(order, {.algorithm = scheme, .topology = nodes, .windows = windows},
                               make_executor);
        };
        EXPECT_EQ(run(summation::by_choice, true), expected);
        EXPECT_EQ(run(summation::by_choice, false), expected);
        const std::vector<float> summed = run(summation::by_node, true);
        EXPECT_EQ(run(summation::by_node, false), summed);
        // Sums are below 16, and are rounded to bfloat16 three times.
        for (std::size_t i = 0; i < summed.size(); ++i) ASSERT_NEAR(summed[i], expected[i], 24 * 0x1p-8);
      }
    }
  }
}

#if !HMOE_TEST_CUDA
TEST_F(Repeatable, VectorCodeAndThreadsChangeNoBit) {
  const noisy_batch batch{.tokens = 1100, .hidden = 1001};  // enough for stores that bypass the cache
  const std::vector<float> expected = batch.expected();
  std::vector<host_options> variants{{.vectorize = false}, {.vectorize = true}};
#ifdef _OPENMP
  variants.push_back({.threads = 3});
#endif
  for (const host_options& variant : variants) {
    EXPECT_TRUE(batch.run_all(summation::by_choice, {.topology = topology::from_sizes({1})},
                              [&](int) { return host_executor(variant); }) == expected)
        << variant.threads << " threads, vectorize " << variant.vectorize;
  }
}
#endif

}  // namespace
}  // namespace hmoe::test
