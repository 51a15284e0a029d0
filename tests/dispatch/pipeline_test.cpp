#include <atomic>

#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using Pipeline = on_device;

/// bfloat16 tokens, and float32 outputs of another width, with values that round.
class pipelined_rank {
 public:
  pipelined_rank(const executor& exec, thread_transport& world, const layer_case& layer)
      : exec_(exec),
        layer_(layer),
        tokens_(layer.tokens[world.rank()]),
        moe_(make_dispatcher<bfloat16>(exec, world, layer.options)),
        experts_(exec, moe_.placement().experts_of(world.rank())),
        ids_(exec, tokens_, layer.k(), [&](int t, int j) { return layer.id(world.rank(), t, j); }),
        weights_(exec, tokens_, layer.k(), [&](int t, int j) { return noise(world.rank(), t, -j); }),
        x_(
            exec, tokens_, layer.options.hidden, [&](int t, int c) { return noise(world.rank() + 10, t, c); },
            layer.gap),
        dy_(
            exec, tokens_, layer.output_width, [&](int t, int c) { return noise(world.rank() + 20, t, c); },
            layer.gap) {}

  /// The output, and the gradients of the tokens and the weights. 0 parts means the plain calls.
  std::array<std::vector<float>, 3> step(int parts) {
    const strided<float> y(exec_, tokens_, layer_.output_width, unwritten),
        dw(exec_, tokens_, layer_.k(), unwritten);
    const strided<bfloat16> dx(exec_, tokens_, layer_.options.hidden, unwritten);
    if (parts == 0)
      whole(y.view(), dx.view(), dw.view());
    else
      in_parts(parts, y.view(), dx.view(), dw.view());
    return {y.read(), dx.read(), dw.read()};
  }

 private:
  void whole(matrix_view<float> y, matrix_view<bfloat16> dx, matrix_view<float> dw) {
    const plan made = moe_.plan(routing{ids_.view(), weights_.view()});
    const inbox<float> outputs = moe_.lease<float>(made, layer_.output_width);
    experts_(made, moe_.dispatch(made, x_.view()).rows(), outputs.rows());
    moe_.combine(made, outputs.rows(), y);
    const inbox<bfloat16> gradient = moe_.lease(made, layer_.options.hidden);
    experts_(made, moe_.combine_backward(made, dy_.view(), outputs.rows(), dw).rows(), gradient.rows());
    moe_.dispatch_backward(made, gradient.rows(), dx);
    moe_.synchronize();
  }

  void in_parts(int count, matrix_view<float> y, matrix_view<bfloat16> dx, matrix_view<float> dw) {
    std::vector<plan> parts(count);
    plan_parts(moe_, routing{ids_.view(), weights_.view()}, parts);
    std::vector<array<float>> kept;
    std::vector<matrix_view<const float>> outputs;
    outputs.reserve(count);
    for (const plan& part : parts)
      outputs.push_back(
          kept.emplace_back(exec_, part.inbox_rows() * layer_.output_width).matrix(layer_.output_width));
    forward_parts(moe_, parts, x_.view(), y,
                  [&](int part, const inbox<bfloat16>& input, matrix_view<float> output) {
                    experts_(parts[part], input.rows(), output);
                    experts_(parts[part], input.rows(), kept[part].matrix(layer_.output_width));
                  });
    backward_parts(
        moe_, parts, dy_.view(), dx,
        [&](int part, const inbox<float>& gradient, matrix_view<bfloat16> input_gradient) {
          experts_(parts[part], gradient.rows(), input_gradient);
        },
        outputs, dw);
    moe_.synchronize();
  }

  executor exec_;
  const layer_case& layer_;
  int tokens_;
  dispatcher<bfloat16, executor> moe_;
  scaling_experts experts_;
  strided<std::int32_t> ids_;
  strided<float> weights_;
  strided<bfloat16> x_;
  strided<float> dy_;
};

TEST_F(Pipeline, AnyNumberOfPartsGivesTheUnpipelinedBits) {
  for (int seed = 0; seed < (on_gpu ? 6 : 60) && !HasFailure(); ++seed) {
    layer_case layer = plain_case(seed);
    layer.options.summation = summation::by_choice;
    layer.options.inboxes = pipeline_inboxes;
    layer.options.max_multiprocessors = seed % 2;
    SCOPED_TRACE(layer.describe());
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      pipelined_rank rank(exec, world, layer);
      const auto whole = rank.step(0);
      EXPECT_EQ(rank.step(1 + seed % 7), whole);
    });
  }
}

TEST_F(Pipeline, TheFirstAndLastPartsAreHalfSizeWhereMaxTokensAllows) {
  const executor exec = make_executor();
  const array<std::int32_t> ids(exec, 24);
  const array<float> weights(exec, 24);
  const auto sizes = [&](std::size_t count, std::int64_t max_tokens) {
    auto moe =
        make_dispatcher<float>(exec, {.experts = 1, .top_k = 1, .hidden = 1, .max_tokens = max_tokens});
    std::vector<plan> parts(count);
    plan_parts(moe, routing{ids.matrix(1), weights.matrix(1)}, parts);
    return tabulate<int>(1, std::ssize(parts), [&](int, int part) { return parts[part].tokens(); });
  };
  EXPECT_EQ(sizes(4, 24), (std::vector{4, 8, 8, 4}));
  EXPECT_EQ(sizes(4, 7), (std::vector{5, 7, 7, 5}));
  EXPECT_EQ(sizes(4, 6), (std::vector{6, 6, 6, 6}));
  EXPECT_EQ(sizes(2, 24), (std::vector{12, 12}));
  EXPECT_TRUE(refuses({"max_tokens"}, [&] { sizes(4, 5); }));
}

TEST_F(Pipeline, RefusesTooFewInboxesAndNoParts) {
  const executor exec = make_executor();
  auto moe = make_dispatcher<float>(exec, {.experts = 1, .top_k = 1, .hidden = 1});
  const auto forward = [&](std::size_t count) {
    forward_parts(moe, std::vector<plan>(count), {}, matrix_view<float>{}, [](int, const auto&, auto) {});
  };
  EXPECT_TRUE(refuses({"no parts"}, [&] { forward(0); }));
  EXPECT_TRUE(refuses({"inboxes is 3", "needs 6"}, [&] { forward(2); }));
}

#if !HMOE_TEST_CUDA
// Rank 0 stays inside its first part until rank 1 has its third, which only a background transfer can bring.
TEST_F(Pipeline, TransfersAdvanceWhileTheExpertsRun) {
  std::atomic<bool> third_part_arrived = false;
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world,
                                      {.experts = 2,
                                       .top_k = 1,
                                       .hidden = 1,
                                       .max_tokens = 1,
                                       .inboxes = pipeline_inboxes,
                                       .exchange = {.topology = topology::from_sizes({1, 1})}});
    const array<std::int32_t> ids(exec, std::vector(3, 1 - world.rank()));
    const array<float> weights(exec, {1, 1, 1}), x(exec, {3, 4, 5}), y(exec, 3);
    std::vector<plan> parts(3);
    plan_parts(moe, routing{ids.matrix(1), weights.matrix(1)}, parts);
    forward_parts(moe, parts, x.matrix(1), y.matrix(1),
                  [&](int part, const inbox<float>& input, matrix_view<float> output) {
                    if (world.rank() == 1 && part == 2) third_part_arrived = true;
                    if (world.rank() == 0) {
                      EXPECT_TRUE(detail::poll_for(std::chrono::seconds(20),
                                                   [&] { return third_part_arrived.load(); }));
                    }
                    output(0, 0) = input.rows()(0, 0);
                  });
    EXPECT_EQ(y.read(), x.read());
  });
}
#endif

}  // namespace
}  // namespace hmoe::test
