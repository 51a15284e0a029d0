// Ranks that disagree, on options or on what comes next, and bad input on one rank.
#include <barrier>
#include <functional>

#include "faults/scene.hpp"
#include "support/parted_ranks.hpp"

namespace hmoe::test {
namespace {

using Agreement = on_device;

/// Windows alone; then messages alone, and both, for each algorithm.
std::vector<exchange_options> every_path() {
  std::vector<exchange_options> paths{{.topology = topology::from_sizes({3})}};
  for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail}) {
    for (const bool windows : {true, false}) {
      if (on_gpu && windows != (scheme == algorithm::rail)) continue;
      paths.push_back({.algorithm = scheme, .topology = topology::from_sizes({1, 2}), .windows = windows});
    }
  }
  return paths;
}

TEST_F(Agreement, EveryOptionIsComparedAndAllGetTheSameError) {
  using options = dispatcher_options;
  const std::vector<std::pair<const char*, std::function<void(options&)>>> changes{
      {"experts: 3 on ranks 0 and 1, 4 on rank 2.", [](options& o) { o.experts = 4; }},
      {"top_k: 3 on ranks 0 and 1, -1 on rank 2.", [](options& o) { o.top_k = -1; }},
      {"hidden: 8", [](options& o) { ++o.hidden; }},
      {"max_tokens: 24", [](options& o) { ++o.max_tokens; }},
      {"summation: by_node", [](options& o) { o.summation = summation::by_choice; }},
      {"sizing: exact", [](options& o) { o.sizing = sizing::fixed; }},
      {"weighting: output", [](options& o) { o.weighting = weighting::input; }},
      {"row_alignment: 1", [](options& o) { o.row_alignment = 2; }},
      {"rows_per_expert: 0", [](options& o) { o.rows_per_expert = 2; }},
      {"max_inbox_rows: 0", [](options& o) { o.max_inbox_rows = 2; }},
      {"max_row_bytes: 0", [](options& o) { o.max_row_bytes = 64; }},
      {"inboxes: 3", [](options& o) { o.inboxes = 4; }},
      {"spare_slots: 0", [](options& o) { o.spare_slots = 1; }},
      {"algorithm: auto", [](options& o) { o.exchange.algorithm = algorithm::rail; }},
      {"topology: discovered", [](options& o) { o.exchange.topology = topology::from_sizes({2, 1}); }},
      {"windows: on", [](options& o) { o.exchange.windows = false; }},
      {"network_message_bytes: 0", [](options& o) { o.exchange.network_message_bytes = 99; }},
      {"costs: ", [](options& o) { o.exchange.costs.local_message_seconds *= 2; }}};
  const layer_case layer = small_layer({}, 3);
  on_ranks(3, [&](const executor& exec, thread_transport& world) {
    for (const auto& [said, change] : changes) {
      options mine = layer.options;
      if (world.rank() == 2) change(mine);
      EXPECT_TRUE(fails_with(errc::disagreement, {"ranks disagree on ", said},
                             [&] { make_dispatcher<float>(exec, world, mine); }));
    }
    EXPECT_TRUE(fails_with(errc::disagreement, {"the element type", "on rank 1."}, [&] {
      if (world.rank() == 1) make_dispatcher<bfloat16>(exec, world, layer.options);
      make_dispatcher<float>(exec, world, layer.options);
    }));
    EXPECT_TRUE(
        fails_with(errc::disagreement, {"a communicator on rank 0, a dispatcher on ranks 1 and 2"}, [&] {
          if (world.rank() == 0) make_communicator(exec, world);
          make_dispatcher<float>(exec, world, layer.options);
        }));
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const placement mine(3, {{world.rank() == 1 ? 1 : 0}, {world.rank() == 1 ? 0 : 1}, {2}});
    EXPECT_TRUE(
        fails_with(errc::disagreement, {"the placement", "on rank 1."}, [&] { moe.set_placement(mine); }));
    round_trip(exec, layer, world.rank()).check(moe);
  });
}

/// What one rank does in place of `dispatch` with the second of two plans.
enum class slip : std::uint8_t { other_call, other_plan, other_width, other_object };

void check_slip(exchange_options exchange, slip kind, bool with_tags) {
  exchange.timeout = short_timeout;
  const layer_case layer = small_layer(exchange, 3);
  SCOPED_TRACE(detail::text(layer.describe(), ", slip ", static_cast<int>(kind)));
  starting_line planned(3);
  on_ranks(3, [&](const executor& exec, thread_transport& inner) {
    tapped_transport world(inner);
    world.offered.matches_tags = with_tags;
    const round_trip trip(exec, layer, world.rank());
    const matrix_view<float> x = trip.inputs.x.view();
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    auto twin = make_dispatcher<float>(exec, world, layer.options);
    const plan first = moe.plan(trip.inputs.chosen());
    const plan second = moe.plan(trip.inputs.chosen());
    const plan twins = twin.plan(trip.inputs.chosen());
    twin.synchronize();
    planned.wait();
    EXPECT_TRUE(fails_with(errc::out_of_order, {"ranks disagree on which call comes next", "on rank 1"}, [&] {
      const bool slips = world.rank() == 1;
      if (slips && kind == slip::other_call) {
        moe.plan(trip.inputs.chosen());
      } else if (slips && kind == slip::other_object) {
        twin.dispatch(twins, x);
        twin.synchronize();
      } else if (kind == slip::other_width) {
        moe.combine_backward(second, matrix_view<float>{x.data, x.rows, slips ? 4 : x.columns, x.stride});
      } else {
        moe.dispatch(slips ? first : second, x);
      }
      moe.synchronize();
    }));
  });
}

TEST_F(Agreement, RanksInDifferentCallsAllFail) {
  const std::vector<exchange_options> paths = every_path();
  constexpr int slips = 4;
  constexpr int every = on_gpu ? 3 : 1;
  many_at_once(std::ssize(paths) * slips / every, on_gpu ? 1 : 4, [&](std::int64_t index) {
    check_slip(paths[index * every / slips], static_cast<slip>(index * every % slips), index % 3 != 0);
  });
}

TEST_F(Agreement, RanksOnDifferentPathsFailWithoutTheTimeout) {
  for (const auto& sizes : {std::vector{4}, {2, 2}}) {
    for (const auto& [others, last] : pairs_of_paths) {
      std::barrier together(4);
      on_ranks(4, [&, others = others, last = last](const executor& exec, thread_transport& world) {
        expect_parting_found(exec, world, {.topology = topology::from_sizes(sizes)}, others, last,
                             [&] { together.arrive_and_wait(); });
      });
    }
  }
}

TEST_F(Agreement, BadInputToAPlanOnOneRankFailsAllAndLeavesItUsable) {
  for (const exchange_options& exchange : every_path()) {
    const layer_case layer = small_layer(exchange, 3);
    on_ranks(3, [&](const executor& exec, thread_transport& world) {
      const round_trip good(exec, layer, world.rank()), bad(exec, layer, world.rank());
      const routing usual = good.inputs.chosen();
      upload(exec, &bad.inputs.ids.view()(5, 2), std::vector{-2});
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      const auto expect_refusal = [&](const routing& chosen, std::string_view phrase) {
        EXPECT_TRUE(
            refuses({"on rank 1 (node ", phrase}, [&] { moe.plan(world.rank() == 1 ? chosen : usual); }));
      };
      expect_refusal(bad.inputs.chosen(), "ids[5, 2] is -2");
      expect_refusal({{usual.ids.data, 25, 3}, usual.weights}, "25 tokens, but max_tokens is 24");
      expect_refusal({usual.ids, usual.weights.slice(0, 3)}, "weights has the shape [3, 3]");
      expect_refusal({{nullptr, 24, 3}, usual.weights}, "ids is a null pointer");
      good.check(moe);
    });
  }
}

TEST_F(Agreement, AnOverflowTellsEveryRankTheBoundThatWouldDo) {
  for (const exchange_options& exchange : every_path()) {
    const layer_case layer = small_layer(exchange, 3);
    const std::int64_t needed = std::ssize(layer.inbox_of(std::vector{0}).rows);  // the ids favour expert 0
    on_ranks(3, [&](const executor& exec, thread_transport& world) {
      const round_trip trip(exec, layer, world.rank());
      dispatcher_options options = layer.options;
      options.sizing = exchange.windows ? sizing::exact : sizing::fixed;
      options.max_inbox_rows = needed - 1;
      auto moe = make_dispatcher<float>(exec, world, options);
      EXPECT_TRUE(fails_with(errc::overflow,
                             {detail::text("rank 0 (node 0) needs ", needed, " rows, but max_inbox_rows")},
                             [&] { trip.check(moe); }));
      const routing chosen = trip.inputs.chosen();
      EXPECT_EQ(moe.plan(routing{chosen.ids.slice(0, 2), chosen.weights.slice(0, 2)}).tokens(), 2);
      moe.synchronize();
      options.max_inbox_rows = needed;
      auto larger = make_dispatcher<float>(exec, world, options);
      trip.check(larger);
    });
  }
}

}  // namespace
}  // namespace hmoe::test
