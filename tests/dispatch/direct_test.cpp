// What is particular to the direct paths: when they fail, how they grow, and which replica they pick.
#include "dispatch/plain_case.hpp"
#include "support/counted_memory.hpp"
#include "support/small_layer.hpp"

namespace hmoe::test {
namespace {

using Direct = on_device;

/// Calls `body(executor, dispatcher)` on five ranks, on every kind of route. Each rank has one expert.
template <class Body>
void on_every_route(dispatcher_options options, const Body& body) {
  const topology uneven = topology::from_sizes({3, 2});
  std::vector<exchange_options> routes{{.topology = uneven}, {.topology = uneven, .windows = false}};
  if (!on_gpu) routes.insert(routes.end(), {{}, {.algorithm = algorithm::flat, .topology = uneven}});
  options.experts = uneven.ranks();
  options.top_k = options.hidden = 1;
  for (const exchange_options& exchange : routes) {
    options.exchange = exchange;
    on_ranks(uneven.ranks(), [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, options);
      body(exec, moe);
    });
  }
}

/// Token t has the value t + 1 and one choice, and the experts change nothing.
struct tiny_step {
  tiny_step(const executor& exec, const std::vector<std::int32_t>& chosen)
      : ids(exec, chosen),
        weights(exec, std::vector<float>(chosen.size(), 1)),
        values(tabulate<float>(1, std::ssize(chosen), [](int, int t) { return t + 1; })),
        x(exec, values),
        y(exec, std::vector<float>(chosen.size(), unwritten(0, 0))) {}

  routing chosen() const { return {ids.matrix(1), weights.matrix(1)}; }
  inbox<float> send(float_dispatcher& moe, path way = path::direct, std::uint32_t tag = 0) const {
    layer_case layer;
    layer.way = way;
    layer.split = moe.rank() % 2 == 1;
    return dispatch_on(moe, layer, chosen(), x.matrix(1), tag);
  }
  void bring_back(float_dispatcher& moe, const inbox<float>& arrived) const {
    if (moe.rank() % 2 == 1)
      moe.begin_combine(arrived.plan(), arrived.rows(), y.matrix(1)).wait();
    else
      moe.combine(arrived.plan(), arrived.rows(), y.matrix(1));
  }
  void check(float_dispatcher& moe, path way = path::direct) const {
    bring_back(moe, send(moe, way));
    moe.synchronize();
    EXPECT_EQ(y.read(), values);
  }
  bool all_nan() const { return nan_as(-1, y.read()) == std::vector<float>(values.size(), -1); }

  array<std::int32_t> ids;
  array<float> weights;
  std::vector<float> values;
  array<float> x, y;
};

TEST_F(Direct, BadInputOnOneRankFailsAllAndLeavesItUsable) {
  on_every_route({.max_tokens = 2}, [](const executor& exec, float_dispatcher& moe) {
    const bool culprit = moe.rank() == 2;
    const tiny_step good(exec, {0, 4}), bad_id(exec, {0, 5}), too_many(exec, {0, 1, 2});
    EXPECT_TRUE(refuses({"on rank 2", "3 tokens, but max_tokens is 2"},
                        [&] { (culprit ? too_many : good).send(moe); }));
    EXPECT_TRUE(refuses({"on rank 2", "ids[1, 0] is 5"}, [&] { (culprit ? bad_id : good).send(moe); }));
    EXPECT_TRUE(refuses({"on rank 2", "no such layer"}, [&] {
      if (culprit) moe.refuse_dispatch("no such layer.", path::tokens);
      moe.dispatch_tokens(good.chosen(), good.x.matrix(1));
    }));
    EXPECT_TRUE(refuses({"on rank 2", "no such layer"}, [&] {
      if (culprit) moe.refuse_dispatch("no such layer.", coded_rows{.format = row_format::nvfp4});
      moe.dispatch(good.chosen(), quantize(good.x.matrix(1), row_format::nvfp4));
    }));
    EXPECT_TRUE(refuses({"on rank 2", "tokens has the shape [3, 1]"}, [&] {
      moe.dispatch(good.chosen(), quantize((culprit ? too_many : good).x.matrix(1), row_format::fp8));
    }));
    EXPECT_TRUE(fails_with(errc::disagreement, {"tag", "7 on rank 2"},
                           [&] { good.send(moe, path::direct, culprit ? 7 : 0); }));
    good.check(moe);
  });
}

TEST_F(Direct, AnOverflowComesBackWithTheCombineOnEveryRank) {
  on_every_route({.max_tokens = 3, .max_inbox_rows = 2}, [](const executor& exec, float_dispatcher& moe) {
    // Rank 2 relays for no one, and rank 3 sends it nothing.
    const tiny_step crowded(exec, {moe.rank() == 3 ? 3 : 2}), shared(exec, {2, 2, 2});
    const inbox<float> arrived = crowded.send(moe);
    EXPECT_EQ(arrived.rows().rows, moe.rank() == 3 ? 1 : 0);
    EXPECT_TRUE(
        fails_with(errc::overflow, {"rank 2", "needs 4 rows"}, [&] { crowded.bring_back(moe, arrived); }));
    EXPECT_TRUE(crowded.all_nan());
    std::ignore = moe.begin_combine(arrived.plan(), arrived.rows(), crowded.y.matrix(1));
    EXPECT_TRUE(fails_with(errc::overflow, {"rank 2"}, [&] { moe.synchronize(); }));
    const inbox<float> mine = shared.send(moe, path::shared);
    EXPECT_TRUE(
        fails_with(errc::overflow, {"rank 2", "needs 3 rows"}, [&] { shared.bring_back(moe, mine); }));
    tiny_step(exec, {moe.rank()}).check(moe);
  });
}

TEST_F(Direct, WithFixedSizesProblemsAreNanAndAStatus) {
  const dispatcher_options options{.max_tokens = 2, .sizing = sizing::fixed, .max_inbox_rows = 3};
  on_every_route(options, [](const executor& exec, float_dispatcher& moe) {
    const int rank = moe.rank();
    const tiny_step crowded(exec, {2, rank == 2 ? no_expert : rank}),
        bad(exec, {rank, rank == 4 ? -2 : rank});
    const inbox<float> arrived = crowded.send(moe);
    EXPECT_EQ(std::isnan(download(exec, arrived.rows())[0]), rank == 2);
    crowded.bring_back(moe, arrived);
    EXPECT_TRUE(fails_with(errc::overflow, {"rank 2", "needs 5 rows"}, [&] { moe.synchronize(); }));
    EXPECT_EQ(nan_as(-1, crowded.y.read()), (std::vector<float>{-1, rank == 2 ? 0.0F : 2}));
    bad.bring_back(moe, bad.send(moe));
    EXPECT_TRUE(refuses({"rank 4"}, [&] { moe.synchronize(); }));
    EXPECT_EQ(nan_as(-1, bad.y.read()), (std::vector<float>{1, rank == 4 ? -1.0F : 2}));
    tiny_step(exec, {rank}).check(moe);
  });
}

TEST_F(Direct, RanksThatDoNotShareTheirBatchFailTogether) {
  for (const sizing sizes : {sizing::exact, sizing::fixed}) {
    on_every_route({.max_tokens = 40, .sizing = sizes, .max_row_bytes = 32}, [](const executor& exec,
                                                                                float_dispatcher& moe) {
      const bool culprit = moe.rank() == 2;
      const tiny_step longer(exec, std::vector(40, 4));
      const tiny_step same(exec, {0, 4}), other(exec, {0, culprit ? 3 : 4}), bad(exec, {0, culprit ? 9 : 4});
      const auto run = [&](const tiny_step& step, std::uint32_t tag) {
        step.bring_back(moe, step.send(moe, path::shared, tag));
        moe.synchronize();
      };
      EXPECT_TRUE(fails_with(errc::disagreement, {"on the routing"}, [&] { run(other, 0); }));
      EXPECT_TRUE(other.all_nan());
      EXPECT_TRUE(fails_with(errc::disagreement, {"tag"}, [&] { run(same, culprit ? 1 : 0); }));
      EXPECT_TRUE(same.all_nan());
      EXPECT_TRUE(refuses({"rank 2"}, [&] { run(bad, 0); }));
      EXPECT_TRUE(
          fails_with(errc::disagreement, {"the number of tokens"}, [&] { run(culprit ? longer : same, 0); }));
      EXPECT_TRUE(refuses({culprit ? "tokens has the shape" : "rank 2"}, [&] {
        if (culprit) moe.dispatch_shared(same.chosen(), same.x.matrix(2));
        run(same, 0);
      }));
      const tiny_step drifted(exec, {0, 4});
      if (culprit) upload(exec, drifted.x.data() + 1, std::vector{200.0F});
      EXPECT_TRUE(fails_with(errc::disagreement, {"on the tokens"}, [&] { run(drifted, 0); }));
      EXPECT_TRUE(drifted.all_nan());
      EXPECT_TRUE(fails_with(errc::disagreement, {"on the tokens"}, [&] {
        const coded_rows only_scales_differ{as_bytes(same.x.matrix(1)), {}, drifted.x.matrix(1)};
        const plan made = moe.dispatch_shared(same.chosen(), only_scales_differ).plan();
        moe.combine(made, moe.lease(made, 1).rows(), same.y.matrix(1));
        moe.synchronize();
      }));
      EXPECT_TRUE(fails_with(errc::disagreement, {"the output's gradient"}, [&] {
        const plan made = same.send(moe, path::shared).plan();
        moe.dispatch_backward(made, moe.combine_backward(made, drifted.x.matrix(1)).rows(), same.y.matrix(1));
        moe.synchronize();
      }));
      same.check(moe, path::shared);
    });
  }
}

TEST_F(Direct, APlanOfTokensTakesOnlyItsOwnCalls) {
  const executor exec = make_executor();
  const tiny_step step(exec, {0});
  const auto make = [&](summation order, weighting weighs) {
    return make_dispatcher<float>(
        exec,
        {.experts = 1, .top_k = 1, .hidden = 1, .max_tokens = 1, .summation = order, .weighting = weighs});
  };
  auto moe = make(summation::by_node, weighting::output);
  const token_inbox<float> got = moe.dispatch_tokens(step.chosen(), step.x.matrix(1));
  const inbox<float> arrived = step.send(moe);
  const matrix_view<float> y = step.y.matrix(1);
  EXPECT_TRUE(
      refuses({"dispatch_tokens"}, [&] { moe.combine_backward(got.plan(), step.x.matrix(1)).by_expert(); }));
  EXPECT_TRUE(refuses({"dispatch_tokens"}, [&] { got.plan().offsets(); }));
  EXPECT_TRUE(refuses({"combine_tokens"}, [&] { moe.combine(got.plan(), got.rows(), y); }));
  EXPECT_TRUE(
      refuses({"a row for each choice"}, [&] { moe.combine_tokens(arrived.plan(), arrived.rows(), y); }));
  EXPECT_TRUE(refuses({"another plan's inbox"}, [&] { moe.combine(arrived.plan(), got.rows(), y); }));
  EXPECT_TRUE(refuses({"weighting::input"}, [&] {
    make(summation::by_node, weighting::input).dispatch_tokens(step.chosen(), step.x.matrix(1));
  }));
}

TEST_F(Direct, EarlierPlansAndInboxesOutliveGrowth) {
  // Rows this long start the inboxes with room for 16.
  on_every_route({.max_tokens = 1 << 20, .max_row_bytes = 1 << 16},
                 [](const executor& exec, float_dispatcher& moe) {
                   for (const path way : {path::direct, path::shared}) {
                     const bool large = way == path::shared || moe.rank() == 1;
                     const tiny_step first(exec, {4, 0}), second(exec, std::vector(large ? 40 : 1, 3));
                     const inbox<float> arrived = first.send(moe, way);
                     second.check(moe, way);
                     first.bring_back(moe, arrived);
                     moe.synchronize();
                     EXPECT_EQ(first.y.read(), first.values);
                   }
                   EXPECT_EQ(moe.counters().choices, 2 + (moe.rank() == 1 ? 40 : 1) + 2 + 40);
                 });
}

TEST_F(Direct, TheNearestReplicasTakeTokensInTurn) {
  const dispatcher_options options{.experts = 1,
                                   .top_k = 1,
                                   .hidden = 1,
                                   .max_tokens = 6,
                                   .exchange = {.topology = topology::from_sizes({3, 1, 1})}};
  on_ranks(5, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world, options);
    moe.set_placement({1, {{0}, {0}, {}, {0}, {}}});
    tiny_step(exec, std::vector(6, 0)).check(moe);
    const std::vector<std::vector<std::int64_t>> from{
        {6, 0, 3, 0, 2}, {0, 6, 3, 0, 2}, {0, 0, 0, 0, 0}, {0, 0, 0, 6, 2}, {0, 0, 0, 0, 0}};
    EXPECT_EQ(moe.counters().rows_received, from[world.rank()]);
  });
}

TEST_F(Direct, SpareRowsCanBeLeftAlone) {
  const executor exec = make_executor();
  auto moe = make_dispatcher<float>(exec, {.experts = 2,
                                           .top_k = 1,
                                           .hidden = 1,
                                           .max_tokens = 1,
                                           .row_alignment = 2,
                                           .rows_per_expert = 4,
                                           .zero_spare_rows = false});
  const tiny_step step(exec, {1});
  for (const path way : {path::planned, path::direct}) {
    upload(exec, step.send(moe, way).rows().data, std::vector<float>(8, 9));
    const inbox<float> arrived = step.send(moe, way);
    moe.synchronize();
    EXPECT_EQ(download(exec, arrived.rows()), (std::vector<float>{9, 9, 9, 9, 1, 0, 9, 9}));
    EXPECT_EQ(download(exec, arrived.weights()), (std::vector<float>{0, 0, 0, 0, 1, 0, 0, 0}));
  }
}

#if !HMOE_TEST_CUDA
/// Refuses every block past a size.
class capped_memory final : public std::pmr::memory_resource {
 public:
  std::atomic<std::size_t> most = SIZE_MAX;

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (bytes > most) throw std::bad_alloc();
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    std::pmr::new_delete_resource()->deallocate(data, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

TEST_F(Direct, MemoryFollowsUseAndItsLackFailsAllRanks) {
  run_thread_ranks(3, [](thread_transport& world) {
    capped_memory capped;
    counted_memory counted(&capped);
    const executor exec({.memory = &counted});
    constexpr std::int64_t row_bytes = 1 << 16;
    auto moe = make_dispatcher<float>(exec, world,
                                      {.experts = 3,
                                       .top_k = 1,
                                       .hidden = 1,
                                       .max_tokens = 10'000,
                                       .max_row_bytes = row_bytes,
                                       .exchange = {.topology = topology::from_sizes({2, 1})}});
    const tiny_step few(exec, {0}), many(exec, std::vector(16, 2)),
        more(exec, std::vector(200, world.rank()));
    few.check(moe, path::shared);
    few.check(moe);
    EXPECT_LT(counted.bytes(), 1000 * row_bytes);
    if (world.rank() == 2) capped.most = row_bytes;
    const inbox<float> arrived = many.send(moe);
    EXPECT_TRUE(
        fails_with(errc::out_of_memory, {"rank 2", "48 rows"}, [&] { many.bring_back(moe, arrived); }));
    EXPECT_TRUE(many.all_nan());
    EXPECT_TRUE(fails_with(errc::out_of_memory, {"rank 2"}, [&] { more.send(moe); }));
    EXPECT_TRUE(fails_with(errc::out_of_memory, {"rank 2"}, [&] {
      const tiny_step shared(exec, std::vector(200, 2));
      shared.check(moe, path::shared);
    }));
    few.check(moe, path::shared);
    few.check(moe);
    capped.most = SIZE_MAX;
    more.check(moe);
  });
}

TEST_F(Direct, TwoMicroBatchesAreBegunBeforeEitherHasArrived) {
  std::atomic<bool> begun = false;
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(
        exec, world, {.experts = 2, .top_k = 1, .hidden = 1, .max_tokens = 100, .max_row_bytes = 1 << 16});
    const tiny_step first(exec, {0, 1}), second(exec, std::vector(100, 1));
    if (world.rank() == 1) {
      EXPECT_TRUE(detail::poll_for(detail::default_timeout, [&] { return begun.load(); }));
    }
    auto one = moe.begin_dispatch(first.chosen(), first.x.matrix(1));
    auto two = moe.begin_dispatch(second.chosen(), second.x.matrix(1));
    begun = true;
    first.bring_back(moe, one.wait());
    second.bring_back(moe, two.wait());
    EXPECT_EQ(first.y.read(), first.values);
    EXPECT_EQ(second.y.read(), second.values);
  });
}
#endif

}  // namespace
}  // namespace hmoe::test
