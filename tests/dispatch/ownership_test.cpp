// Memory that belongs to another plan, to another dispatcher, or to nobody any more.
#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using Ownership = on_device;

/// Rank 1 receives nothing, and must refuse all the same.
TEST_F(Ownership, RowsOfAnotherPlansInboxOrOfOneLetGoAreRefusedOnEveryRank) {
  for (const bool windows : {true, false}) {
    on_ranks(2, [&](const executor& exec, thread_transport& world) {
      const dispatcher_options options{.experts = 4,
                                       .top_k = 1,
                                       .hidden = 1,
                                       .max_tokens = 2,
                                       .inboxes = 4,
                                       .exchange = {.windows = windows}};
      auto moe = make_dispatcher<float>(exec, world, options),
           other = make_dispatcher<float>(exec, world, options);
      const array<std::int32_t> ids(exec, {0, 1}), swapped(exec, {1, 0});
      const array<float> values(exec, {2, 3}), sums(exec, 2), gradients(exec, 2);
      const matrix_view<float> x = values.matrix(1), y = sums.matrix(1), dw = gradients.matrix(1);
      const plan made = moe.plan(routing{ids.matrix(1), x});
      const inbox<float> own = moe.dispatch(made, x);
      const auto expect_refused = [&](matrix_view<float> rows, const char* why) {
        EXPECT_TRUE(refuses({"rows ", why}, [&] { moe.combine(made, rows, y); }));
        EXPECT_TRUE(refuses({"rows ", why}, [&] { std::ignore = moe.begin_combine(made, rows, y); }));
        EXPECT_TRUE(refuses({"rows ", why}, [&] { moe.dispatch(made, x, rows); }));
        EXPECT_TRUE(refuses({"rows ", why}, [&] { moe.combine_backward(made, x, rows, dw); }));
        EXPECT_TRUE(refuses({"rows_gradient ", why}, [&] { moe.dispatch_backward(made, rows, y); }));
      };
      for (auto* const source : {&moe, &other}) {
        const plan second = source->plan(routing{swapped.matrix(1), x});
        expect_refused(source->dispatch(second, x).rows(), "another plan's inbox");
        expect_refused(source->lease(second, 1).rows(), "another plan's inbox");
        const matrix_view<float> let_go = source->dispatch(second, x).rows();
        expect_refused(let_go, "inbox that was let go");
      }
      const matrix_view<float> let_go = moe.dispatch(made, x).rows();
      expect_refused(let_go, "inbox that was let go");
      moe.combine(made, own.rows(), y);
      moe.synchronize();
      other.synchronize();
      EXPECT_EQ(sums.read(), (std::vector<float>{4, 9}));
    });
  }
}

TEST_F(Ownership, DispatchersGivenOneWorkspaceDoNotDisturbEachOther) {
  dispatcher_options options{.experts = 4,
                             .top_k = 1,
                             .hidden = 1,
                             .max_tokens = 1,
                             .exchange = {.topology = topology::from_sizes({1, 1})}};
  std::vector<thread_transport> second_world = thread_transport::make_group(2);
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const int rank = world.rank();
    const std::int64_t bytes = workspace_bytes<float>(options, {}, rank).workspace;
    const array<std::byte> space(exec, 2 * bytes);
    dispatcher_options own = options;
    own.workspace = space.view().slice(0, bytes);
    auto first = make_dispatcher<float>(exec, world, own);
    own.workspace = space.view().slice(0, 2 * bytes);
    auto second = make_dispatcher<float>(exec, second_world[rank], own);
    second.set_placement({4, {{2, 3}, {0, 1}}});
    upload(exec, space.data(), std::vector(2 * bytes, std::byte{0x55}));  // it holds nothing between calls

    const array<std::int32_t> ids(exec, {2 - 2 * rank, 2 * rank});
    const array<float> x(exec, {10.0F + static_cast<float>(rank), 20.0F + static_cast<float>(rank)});
    const auto row = [](const auto& all, int index) { return all.matrix(1).slice(index, 1); };
    const plan plans[] = {first.plan(routing{row(ids, 0), row(x, 0)}),
                          second.plan(routing{row(ids, 1), row(x, 1)})};
    auto in_flight = first.begin_dispatch(plans[0], row(x, 0));
    const inbox<float> arrived = second.dispatch(plans[1], row(x, 1));
    EXPECT_EQ(download(exec, in_flight.wait().rows()), std::vector{11.0F - static_cast<float>(rank)});
    EXPECT_EQ(download(exec, arrived.rows()), std::vector{21.0F - static_cast<float>(rank)});
    EXPECT_EQ(download(exec, plans[0].counts()), (std::vector{1, 0}));
    EXPECT_EQ(first.counters().choices, 1);
    EXPECT_TRUE(refuses({"tokens and the workspace overlap"},
                        [&] { first.dispatch(plans[0], {reinterpret_cast<float*>(space.data()), 1, 1}); }));
  });
}

}  // namespace
}  // namespace hmoe::test
