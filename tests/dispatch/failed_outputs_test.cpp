// A step that fails leaves NaN wherever it could not give the right value.
#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using FailedOutputs = on_device;

constexpr float was_nan = -1;

template <class T>
std::vector<float> read_marked(const executor& exec, matrix_view<T> view) {
  return nan_as(was_nan, as_floats(download(exec, view)));
}

/// Each rank's first token goes to rank 0, which overflows; its second has a bad id beside a good one; its
/// third is sound.
TEST_F(FailedOutputs, AnOverflowOrABadIdMarksExactlyItsTokens) {
  for (int variant = 0; variant < 8; variant += on_gpu ? 3 : 1) {
    const exchange_options exchange{.algorithm = variant < 4 ? algorithm::rail : algorithm::leader,
                                    .topology = topology::from_sizes({2, 1}),
                                    .windows = variant % 2 == 0};
    on_ranks(3, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float16>(exec, world,
                                          {.experts = 3,
                                           .top_k = 3,
                                           .hidden = 1,
                                           .max_tokens = 3,
                                           .summation = static_cast<summation>(variant / 2 % 2),
                                           .sizing = sizing::fixed,
                                           .max_inbox_rows = 5,
                                           .exchange = exchange});
      const array<std::int32_t> ids(exec, {0, 0, no_expert, 1, 7, no_expert, 2, no_expert, no_expert});
      const array<float> weights(exec, std::vector<float>(9, 2)), dw(exec, 9);
      const strided<float16> x(exec, 3, 1, [](int t, int) { return t + 1; }), y(exec, 3, 1, unwritten),
          dx(exec, 3, 1, unwritten);
      const plan made = moe.plan(routing{ids.matrix(3), weights.matrix(3)});
      const inbox<float16> arrived = moe.dispatch(made, x.view());
      moe.combine(made, arrived.rows(), y.view());
      const inbox<float16> gradient = moe.combine_backward(made, x.view(), arrived.rows(), dw.matrix(3));
      moe.dispatch_backward(made, gradient.rows(), dx.view());
      EXPECT_THROW(moe.synchronize(), error);
      EXPECT_EQ(read_marked(exec, y.view()), (std::vector<float>{was_nan, was_nan, 6}));
      EXPECT_EQ(read_marked(exec, dx.view()), (std::vector<float>{was_nan, was_nan, 6}));
      EXPECT_EQ(read_marked(exec, dw.matrix(3)),
                (std::vector<float>{was_nan, was_nan, 0, 4, was_nan, 0, 9, 0, 0}));
      if (world.rank() != 0) return;
      EXPECT_EQ(read_marked(exec, arrived.rows()), std::vector<float>(5, was_nan));
      EXPECT_EQ(read_marked(exec, gradient.rows()), std::vector<float>(5, was_nan));
      EXPECT_EQ(nan_as(was_nan, download(exec, arrived.weights())), std::vector<float>(5, was_nan));
    });
  }
}

/// Rank 1 makes another call, which fails rank 0's as a timeout would, but at once.
TEST_F(FailedOutputs, ACallThatFailsLeavesNaN) {
  enum which : std::uint8_t { dispatch, split_combine, combine_backward, sum_replicas, move_in_place, calls };
  const placement base = placement::even(2, 2), shadowed(2, {{0, 1}, {1, 0}});
  for (int call = 0; call < calls; ++call) {
    on_ranks(2, [&](const executor& exec, thread_transport& world) {
      auto moe =
          make_dispatcher<float>(exec, world, {.experts = 2, .top_k = 1, .hidden = 1, .max_tokens = 2});
      const array<std::int32_t> ids(exec, {0, 1});
      const array<float> x(exec, {3, 4}), rows(exec, {5, 6}), out(exec, {7, 8}), dw(exec, 2), wider(exec, 4);
      const plan made = moe.plan(routing{ids.matrix(1), x.matrix(1)});
      const auto stray = [&] {
        if (call < sum_replicas)
          moe.dispatch_backward(made, rows.matrix(1), out.matrix(1));
        else
          moe.move_experts(base, x.matrix(2), shadowed, wider.matrix(2));
        moe.synchronize();
      };
      const auto fail = [&] {
        if (call == dispatch) moe.dispatch(made, x.matrix(1), out.matrix(1));
        if (call == split_combine) std::ignore = moe.begin_combine(made, rows.matrix(1), out.matrix(1));
        if (call == combine_backward)
          moe.combine_backward(made, x.matrix(1), rows.matrix(1), dw.matrix(1), out.matrix(1));
        if (call == sum_replicas) moe.sum_replicas(shadowed, rows.matrix(1), shadowed, out.matrix(1));
        if (call == move_in_place) moe.move_experts(base, out.matrix(1).slice(0, 1), shadowed, out.matrix(1));
        moe.synchronize();
      };
      if (world.rank() == 1) {
        EXPECT_THROW(stray(), error);
        return;
      }
      EXPECT_THROW(fail(), error);
      EXPECT_EQ(read_marked(exec, out.matrix(1)), (std::vector{call == move_in_place ? 7 : was_nan, was_nan}))
          << "call " << call;
      EXPECT_EQ(read_marked(exec, dw.matrix(1)), std::vector(2, call == combine_backward ? was_nan : 0));
    });
  }
}

}  // namespace
}  // namespace hmoe::test
