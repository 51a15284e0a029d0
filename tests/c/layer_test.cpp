// The dispatcher, through the C API.

#include "c/ranks.hpp"

namespace hmoe::test {
namespace {

constexpr int hidden = c_layer::hidden, tokens = c_layer::tokens, k = c_layer::k;

TEST_F(CApi, EveryPathGivesTheDefinition) {
  on_c_ranks(2, [](const c_rank& own) {
    for (const bool apart : {false, true}) {
      hmoe_dispatcher_options options = c_layer::usual();
      options.exchange = apart ? two_nodes() : nullptr;
      options.sizing = apart ? HMOE_FIXED_SIZES : HMOE_EXACT_SIZES;
      const c_layer layer(own.exec, own.world, own.rank, options);
      layer.check(HMOE_PATH_DIRECT);
      layer.check(HMOE_PATH_TOKENS);
      EXPECT_EQ(layer.planned().offsets, nullptr);

      const owned plan(hmoe_plan_destroy, hmoe_plan_create);
      const c_array<std::int64_t> wide(
          own.exec, layer.table(k, [&](int t, int j) { return std::int64_t{layer.id(t, j)}; }), k,
          HMOE_INT64);
      const hmoe_routing choices{wide.c, layer.weights.c, nullptr, 0};
      succeed(hmoe_make_plan(layer.moe, &choices, 0, plan));
      succeed(hmoe_dispatch_along(layer.moe, plan, &layer.x.c, nullptr, layer.inbox));
      layer.finish(layer.arrived().rows);

      c_layer(own.exec, own.world, 0, options).check(HMOE_PATH_SHARED);
    }
  });
}

TEST_F(CApi, SplitCallsTakeRowsOfTheCallersAndAnAddend) {
  on_c_ranks(2, [](const c_rank& own) {
    const c_layer layer(own.exec, own.world, own.rank);
    const owned pending(hmoe_pending_destroy, hmoe_pending_create);
    const c_array<float> room(own.exec, std::vector<float>(2 * tokens * k * hidden), hidden);
    auto options = sized<hmoe_call_options>();
    options.split = pending;
    options.rows = room.c;
    succeed(hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &layer.x.c, &options, nullptr));
    succeed(hmoe_wait(pending, layer.inbox));
    const hmoe_inbox_info arrived = layer.arrived();
    EXPECT_EQ(arrived.rows.data, room.data());
    layer.run_experts(arrived.rows);

    options.rows = {};
    options.addend = layer.x.c;
    succeed(hmoe_combine(layer.moe, arrived.plan, &arrived.rows, &layer.y.c, &options));
    succeed(hmoe_wait(pending, nullptr));
    std::vector<float> expected = layer.expected();
    for (int i = 0; i < tokens * hidden; ++i) expected[i] += layer.value(i / hidden, i % hidden);
    EXPECT_EQ(layer.read(layer.y.c), expected);
    EXPECT_TRUE(gives(HMOE_INVALID_ARGUMENT, "already waited for", hmoe_wait(pending, nullptr)));
  });
}

TEST_F(CApi, EveryFormatCarriesItsValues) {
  on_c_ranks(2, [](const c_rank& own) {
    hmoe_dispatcher_options layer_options = c_layer::usual();
    layer_options.exchange = two_nodes();
    const c_layer layer(own.exec, own.world, own.rank, layer_options);
    const owned values(hmoe_inbox_destroy, hmoe_inbox_create);
    for (hmoe_format format = HMOE_FP8; format <= HMOE_INT8; ++format) {
      auto options = sized<hmoe_call_options>();
      options.format = format;
      succeed(hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &layer.x.c, &options, layer.inbox));
      const hmoe_inbox_info coded = layer.arrived();
      std::int64_t row_bytes = 0;
      succeed(hmoe_coded_row_bytes(format, hidden, &row_bytes));
      EXPECT_EQ(coded.rows.stride, row_bytes);
      EXPECT_EQ(coded.rows.columns, format == HMOE_MXFP4 || format == HMOE_NVFP4 ? hidden / 2 : hidden);
      EXPECT_EQ(coded.row_scales.data != nullptr, format == HMOE_INT8 || format == HMOE_NVFP4);
      succeed(hmoe_lease(layer.moe, coded.plan, hidden, HMOE_FLOAT32, values));
      const hmoe_matrix rows = layer.arrived(values).rows;
      succeed(hmoe_decode(layer.moe, layer.inbox, 0, &rows));
      layer.run_experts(rows);
      options.format = HMOE_INT8;
      succeed(hmoe_combine(layer.moe, coded.plan, &rows, &layer.y.c, &options));
      const std::vector<float> output = layer.read(layer.y.c), expected = layer.expected();
      // Two roundings to int8, each by at most 1 / 254 of a row's largest value, which is below 12.
      for (int i = 0; i < tokens * hidden; ++i)
        ASSERT_NEAR(output[i], expected[i], 0.1) << "format " << format;
      succeed(hmoe_inbox_release(values));
    }
  });
}

TEST_F(CApi, CodesTravelAsTheyAreAndTheirScalesCanBeArranged) {
  const c_layer layer(make_executor(), nullptr, 0);
  constexpr std::uint8_t one_in_e4m3 = 0x38;
  const c_array<std::uint8_t> codes(layer.exec, std::vector(tokens * hidden, one_in_e4m3), hidden, HMOE_BYTE);
  const array<float> scales(layer.exec, std::vector<float>(tokens, 3));
  auto options = sized<hmoe_call_options>();
  options.format = HMOE_FP8;
  options.scales = {scales.data(), tokens, sizeof(float), HMOE_BYTE, 0};
  succeed(hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &codes.c, &options, layer.inbox));
  succeed(hmoe_decode(layer.moe, layer.inbox, 2, &layer.y.c));
  EXPECT_EQ(layer.read(layer.y.c), std::vector<float>(tokens * hidden, 3));
  EXPECT_TRUE(gives(HMOE_INVALID_ARGUMENT, "rows is 6", hmoe_decode(layer.moe, layer.inbox, 7, &layer.y.c)));

  std::int64_t bytes = 0;
  succeed(hmoe_arranged_bytes(layer.moe, layer.inbox, 1, 3, HMOE_SCALES_BY_BLOCK, &bytes));
  const c_array<float> arranged(layer.exec, std::vector<float>(bytes / sizeof(float), -1), 1);
  succeed(hmoe_arrange_scales(layer.moe, layer.inbox, 1, 3, HMOE_SCALES_BY_BLOCK, arranged.data(), bytes));
  EXPECT_EQ(layer.read(arranged.c), (std::vector<float>{3, 3, 3, 0}));
}

TEST_F(CApi, BackwardCallsGiveTheGradientsOfIdentityExperts) {
  on_c_ranks(2, [](const c_rank& own) {
    for (const int weighting : {HMOE_WEIGH_OUTPUT, HMOE_WEIGH_INPUT, HMOE_WEIGH_IN_EXPERT}) {
      hmoe_dispatcher_options options = c_layer::usual();
      options.weighting = weighting;
      const c_layer layer(own.exec, own.world, own.rank, options);
      const owned gradients(hmoe_inbox_destroy, hmoe_inbox_create);
      const c_array<float> ones(own.exec, std::vector<float>(tokens * hidden, 1), hidden);
      const c_array<float> of_weights(own.exec, std::vector<float>(tokens * k), k);
      succeed(hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &layer.x.c, nullptr, layer.inbox));
      const hmoe_inbox_info arrived = layer.arrived();
      const bool in_combine = weighting == HMOE_WEIGH_OUTPUT;
      succeed(hmoe_combine_backward(layer.moe, arrived.plan, &ones.c, in_combine ? &arrived.rows : nullptr,
                                    in_combine ? &of_weights.c : nullptr, nullptr, gradients));
      const hmoe_matrix of_rows = layer.arrived(gradients).rows;
      // The output is the sum of weight x token, so a weight's gradient is the sum of its token.
      std::vector<float> expected = layer.table(k, [&](int token, int) {
        float sum = 0;
        for (int column = 0; column < hidden; ++column) sum += layer.value(token, column);
        return sum;
      });
      if (weighting == HMOE_WEIGH_INPUT)
        succeed(hmoe_weights_backward(layer.moe, arrived.plan, &layer.x.c, &of_rows, &of_weights.c));
      if (weighting == HMOE_WEIGH_IN_EXPERT) {
        // Each row's number goes back to its choice, so the weights themselves must come home.
        succeed(hmoe_weights_backward(layer.moe, arrived.plan, nullptr, &arrived.weights, &of_weights.c));
        expected = layer.weights.read();
      }
      EXPECT_EQ(layer.read(of_weights.c), expected);
      succeed(hmoe_dispatch_backward(layer.moe, arrived.plan, &of_rows, &layer.y.c, nullptr));
      EXPECT_EQ(layer.read(layer.y.c),
                std::vector<float>(tokens * hidden, weighting == HMOE_WEIGH_IN_EXPERT ? k : 0.75F));

      if (weighting == HMOE_WEIGH_INPUT) continue;
      succeed(hmoe_dispatch(layer.moe, HMOE_PATH_TOKENS, &layer.choices, &layer.x.c, nullptr, layer.inbox));
      const hmoe_inbox_info by_token = layer.arrived();
      succeed(hmoe_weights_backward(layer.moe, by_token.plan, nullptr, &by_token.weights, &of_weights.c));
      EXPECT_EQ(layer.read(of_weights.c), layer.weights.read());
    }
  });
}

TEST_F(CApi, ExpertsMoveToAPlacementAndTheirReplicasAreSummed) {
  on_c_ranks(2, [](const c_rank& own) {
    hmoe_dispatcher_options options = c_layer::usual();
    options.spare_slots = 1;
    const c_layer layer(own.exec, own.world, own.rank, options);
    const owned even(hmoe_placement_destroy, hmoe_placement_create_current, layer.moe.get());
    const std::int32_t counts[] = {3, 2}, slots[] = {3, 0, 2, 1, 3};
    const owned table(hmoe_placement_destroy, hmoe_placement_create, c_layer::experts, 2, counts, slots);
    using floats = std::vector<float>;
    const c_array<float> before(own.exec, own.rank == 0 ? floats{10, 11} : floats{12, 13}, 1);
    const c_array<float> after(own.exec, floats(counts[own.rank]), 1);
    succeed(hmoe_move_experts(layer.moe, even, &before.c, table, &after.c));
    EXPECT_EQ(layer.read(after.c), own.rank == 0 ? (floats{13, 10, 12}) : (floats{11, 13}));
    succeed(hmoe_sum_replicas(layer.moe, table, &after.c, even, &before.c));
    EXPECT_EQ(layer.read(before.c), own.rank == 0 ? (floats{10, 11}) : (floats{12, 26}));
    succeed(hmoe_set_placement(layer.moe, table));
    layer.check();
    EXPECT_EQ(layer.planned().slots, counts[own.rank]);

    const double loads[] = {1, 100, 1, 1};
    auto balance = sized<hmoe_balance_options>();
    balance.slots = 6;
    for (balance.from_scratch = 0; balance.from_scratch < 2; ++balance.from_scratch) {
      const owned balanced(hmoe_placement_destroy, hmoe_placement_create_balanced, layer.moe.get(), loads,
                           c_layer::experts, &balance);
      const std::int32_t* held = nullptr;
      std::int64_t count = 0;
      succeed(hmoe_placement_experts_of(balanced, own.rank, &held, &count));
      EXPECT_EQ(std::count(held, held + count, 1), 1);
    }
  });
}

TEST_F(CApi, AWrongTypeOnOneRankFailsAllAndLeavesTheDispatcherUsable) {
  on_c_ranks(2, [](const c_rank& own) {
    const c_layer layer(own.exec, own.world, own.rank);
    for (const hmoe_format format : {HMOE_NO_FORMAT, HMOE_INT8}) {
      hmoe_matrix x = layer.x.c;
      if (own.rank == 1) x.type = HMOE_BFLOAT16;
      auto options = sized<hmoe_call_options>();
      options.format = format;
      EXPECT_TRUE(gives(
          HMOE_INVALID_ARGUMENT, own.rank == 1 ? "tokens is of bfloat16; it must be of float32" : "rank 1",
          hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &x, &options, layer.inbox)));
      layer.check();
    }
  });
}

TEST_F(CApi, ABadOptionOnOneRankFailsOnlyThatQuantisedDispatch) {
  on_c_ranks(2, [](const c_rank& own) {
    hmoe_dispatcher_options layer_options = c_layer::usual();
    layer_options.exchange = two_nodes();
    layer_options.sizing = HMOE_FIXED_SIZES;
    const c_layer layer(own.exec, own.world, own.rank, layer_options);
    const c_array<std::uint8_t> codes(own.exec, std::vector<std::uint8_t>(tokens * hidden), hidden,
                                      HMOE_BYTE);
    for (const bool own_codes : {false, true}) {
      for (const std::string_view phrase : {"takes no addend", "32 bits", "use a newer one", "scales"}) {
        struct {
          hmoe_call_options known = sized<hmoe_call_options>();
          std::int64_t added = 0;
        } options;
        options.known.struct_size = sizeof options;
        if (own_codes)
          options.known.scales = codes.c;
        else
          options.known.format = HMOE_FP8;
        if (own.rank == 1) {
          if (phrase == "takes no addend") options.known.addend = layer.x.c;
          if (phrase == "32 bits") options.known.tag = UINT64_MAX;
          if (phrase == "use a newer one") options.added = 1;
          if (phrase == "scales") options.known.scales = layer.x.c;
        }
        hmoe_status status = hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices,
                                           own_codes ? &codes.c : &layer.x.c, &options.known, layer.inbox);
        // With fixed sizes, a GPU's host does not wait to hear from its peers.
        if (on_gpu && own.rank != 1 && status == HMOE_SUCCESS)
          status = hmoe_dispatcher_synchronize(layer.moe);
        EXPECT_TRUE(gives(HMOE_INVALID_ARGUMENT, own.rank == 1 ? phrase : "rank 1", status));
        layer.check();
      }
    }
  });
}

TEST_F(CApi, ARefusedSplitDispatchFailsInItsWaitOnEveryRank) {
  on_c_ranks(2, [](const c_rank& own) {
    const c_layer layer(own.exec, own.world, own.rank);
    const owned first(hmoe_pending_destroy, hmoe_pending_create),
        second(hmoe_pending_destroy, hmoe_pending_create);
    hmoe_matrix x = layer.x.c;
    if (own.rank == 1) x.type = HMOE_BFLOAT16;
    auto options = sized<hmoe_call_options>();
    options.split = first;
    succeed(hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &x, &options, nullptr));
    options.split = second;
    succeed(hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &layer.x.c, &options, nullptr));
    EXPECT_TRUE(gives(HMOE_INVALID_ARGUMENT, own.rank == 1 ? "tokens is of bfloat16" : "rank 1",
                      hmoe_wait(first, layer.inbox)));
    succeed(hmoe_wait(second, layer.inbox));
    layer.finish(layer.arrived().rows);
  });
}

}  // namespace
}  // namespace hmoe::test
