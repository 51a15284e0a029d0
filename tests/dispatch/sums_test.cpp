// What by_node sums do not depend on: windows, and the range of a partial sum.
#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using Sums = on_device;

/// The output and both gradients, with values that round, by rank.
template <class T>
std::vector<std::vector<float>> noisy_step(const layer_case& layer) {
  std::vector<std::vector<float>> results(layer.ranks());
  on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
    const int rank = world.rank();
    const auto matrix = [&]<class U>(U, std::uint64_t what, std::int64_t rows, std::int64_t columns) {
      return strided<U>(exec, rows, columns, [&](int r, int c) { return noise(10 * rank + what, r, c); });
    };
    const std::int64_t tokens = layer.tokens[rank], hidden = layer.options.hidden;
    auto moe = make_dispatcher<T>(exec, world, layer.options);
    const layer_inputs<T> inputs(exec, layer, rank);
    const strided<float> weights = matrix(0.0F, 0, tokens, layer.k()),
                         dw = matrix(0.0F, 1, tokens, layer.k());
    const plan made = moe.plan(routing{inputs.ids.view(), weights.view()});
    const strided<T> rows = matrix(T{}, 2, made.inbox_rows(), hidden), y = matrix(T{}, 3, tokens, hidden),
                     dx = matrix(T{}, 4, tokens, hidden);
    moe.combine(made, rows.view(), y.view(), y.view());
    moe.combine_backward(made, y.view(), rows.view(), dw.view());
    moe.dispatch_backward(made, rows.view(), dx.view());
    moe.synchronize();
    for (const std::vector<float>& part : {y.read(), dx.read(), dw.read()})
      results[rank].insert(results[rank].end(), part.begin(), part.end());
  });
  return results;
}

TEST_F(Sums, MessagesGiveTheBitsOfWindows) {
  for (int seed = 0; seed < (on_gpu ? 12 : 96) && !HasFailure(); ++seed) {
    layer_case layer = plain_case(seed, 3 + seed % 4);
    layer.options.summation = summation::by_node;
    layer.options.exchange.algorithm = every_algorithm[seed / 3 % 4];
    detail::with_element(static_cast<detail::element_type>(seed % 3), [&]<class T>(T) {
      layer.options.exchange.windows = true;
      const auto with_windows = noisy_step<T>(layer);
      layer.options.exchange.windows = false;
      EXPECT_EQ(noisy_step<T>(layer), with_windows) << layer.describe();
    });
  }
}

TEST_F(Sums, TheAutomaticAlgorithmIgnoresWindows) {
  const std::vector<matrix_view<const std::int32_t>> no_ids(16, {nullptr, 0, 2});
  for (std::int64_t tokens = 1; tokens < 100'000; tokens += 1 + tokens / 4) {
    dispatcher_options options{.experts = 16, .top_k = 2, .hidden = 64, .max_tokens = tokens};
    options.exchange.topology = topology::from_sizes({4, 4, 4, 4});
    const algorithm with_windows = dispatch_traffic<float>(options, no_ids).chosen_algorithm.algorithm;
    options.exchange.windows = false;
    EXPECT_EQ(dispatch_traffic<float>(options, no_ids).chosen_algorithm.algorithm, with_windows) << tokens;
  }
}

/// Two ranks give 40,000 each, and two about -35,000. The wider rows are too long to return at once.
TEST_F(Sums, Float16PartialSumsMayPassItsRange) {
  constexpr int hidden = 40;
  const std::vector<float> terms{40'000, 40'000, -35'008, -34'976};  // multiples of float16's step there
  for (const topology& nodes :
       {topology::from_sizes({4}), topology::from_sizes({2, 2}), topology::from_labels({0, 0, 1, 2})}) {
    for (int variant = 0; variant < 6; ++variant) {
      const exchange_options exchange{
          .algorithm = every_algorithm[variant / 2], .topology = nodes, .windows = variant % 2 == 0};
      on_ranks(4, [&](const executor& exec, thread_transport& world) {
        auto moe = make_dispatcher<float16>(exec, world,
                                            {.experts = 4,
                                             .top_k = 5,
                                             .hidden = hidden,
                                             .max_tokens = 1,
                                             .max_row_bytes = 202,
                                             .exchange = exchange});
        const array<std::int32_t> ids(exec, {0, 1, no_expert, 2, 3});
        const array<float> weights(exec, std::vector<float>(5, 1));
        const plan made = moe.plan(routing{ids.matrix(5), weights.matrix(5)});
        const auto sign = [](int column) { return column % 3 == 0 ? -1.0F : 1.0F; };
        for (const int width : {hidden, 101}) {
          const strided<float16> rows(exec, 4, width,
                                      [&](int, int c) { return sign(c) * terms[world.rank()]; }),
              sum(exec, 1, width, unwritten);
          if (width == hidden)
            moe.dispatch_backward(made, rows.view(), sum.view());
          else
            moe.combine(made, rows.view(), sum.view());
          moe.synchronize();
          EXPECT_EQ(sum.read(), tabulate<float>(1, width, [&](int, int c) { return sign(c) * 10'016; }))
              << nodes.nodes() << " nodes, variant " << variant;
        }
      });
    }
  }
}

TEST_F(Sums, Float16ReplicasMayPassItsRangeInANode) {
  const placement everywhere(1, {{0}, {0}, {0}, {0}, {0}}), away(1, {{}, {0, 0}, {0}, {}, {}}),
      first(1, {{0}, {}, {}, {}, {}});
  const std::vector<float> terms{16, 40'000, 40'000, -35'008, -34'976};
  on_ranks(5, [&](const executor& exec, thread_transport& world) {
    const int rank = world.rank();
    auto moe = make_dispatcher<float16>(
        exec, world,
        {.experts = 1, .top_k = 1, .hidden = 1, .exchange = {.topology = topology::from_sizes({1, 2, 2})}});
    const auto sum = [&](const placement& from, const auto& term) {
      const strided<float16> rows(exec, std::ssize(from.experts_of(rank)), 3, term),
          total(exec, rank == 0 ? 1 : 0, 3, unwritten);
      moe.sum_replicas(from, rows.view(), first, total.view());
      moe.synchronize();
      return total.read();
    };
    const std::size_t values = rank == 0 ? 3 : 0;
    EXPECT_EQ(sum(everywhere, [&](int, int) { return terms[rank]; }), std::vector<float>(values, 10'032));
    EXPECT_EQ(sum(away, [&](int, int) { return terms[rank + 1]; }), std::vector<float>(values, 44'992));
  });
}

}  // namespace
}  // namespace hmoe::test
