// The features that work alike on every path: rows of the caller's own, formats, tags and pipelines.
#include <map>

#include "dispatch/plain_case.hpp"

namespace hmoe::test {
namespace {

using EveryPath = on_device;

constexpr std::array all_paths{path::planned, path::direct, path::tokens, path::shared};

/// Calls `body(executor, dispatcher, layer)` for a few random layers on each path.
template <class Body>
void on_every_path(const Body& body) {
  for (int seed = 0; seed < (on_gpu ? 4 : 48) && !testing::Test::HasFailure(); ++seed) {
    layer_case layer = plain_case(seed).on(all_paths[seed % all_paths.size()]);
    layer.options.inboxes = pipeline_inboxes;
    SCOPED_TRACE(layer.describe());
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      body(exec, moe, layer);
    });
  }
}

/// Calls `inspect(inbox)`, whichever kind that is.
template <class Tokens, class Extras, class Inspect>
void send(dispatcher<float, executor>& moe, path way, const routing& chosen, const Tokens& tokens,
          const Extras& also, const Inspect& inspect) {
  if (way == path::planned) return inspect(moe.dispatch(moe.plan(chosen), tokens, also));
  if (way == path::direct) return inspect(moe.begin_dispatch(chosen, tokens, also).wait());
  if (way == path::shared) return inspect(moe.dispatch_shared(chosen, tokens, also));
  inspect(moe.dispatch_tokens(chosen, tokens, also));
}

TEST_F(EveryPath, RowsArriveInTheCallersMatrix) {
  on_every_path([](const executor& exec, auto& moe, const layer_case& layer) {
    const layer_inputs<float> inputs(exec, layer, moe.rank());
    const std::int64_t hidden = layer.options.hidden;
    const auto from = layer.way == path::tokens ? layer.tokens_of(moe.local_experts())
                                                : layer.inbox_of(moe.local_experts()).rows;
    const std::int64_t live = std::ssize(from);
    std::int64_t rows = 0;
    send(moe, layer.way, inputs.chosen(), inputs.x.view(), 0U,
         [&](const auto& got) { rows = got.rows().rows; });
    const strided<float> own(exec, rows + (layer.way == path::planned ? 0 : 3), hidden, unwritten, layer.gap);
    send(moe, layer.way, inputs.chosen(), inputs.x.view(), own.view(), [&](const auto& got) {
      EXPECT_EQ(got.rows().rows, rows);
      if (rows > 0) {
        EXPECT_EQ(got.rows().data, own.view().data);
      }
    });
    moe.synchronize();
    std::vector<float> arrived = own.read();
    arrived.resize(live * hidden);
    EXPECT_EQ(arrived, tabulate<float>(live, hidden, [&](int row, int c) {
                return layer.x(from[row].rank, from[row].token, c);
              }));

    const std::int64_t row_bytes = coded_row_bytes(row_format::mxfp8, hidden);
    const array<std::byte> coded(exec, rows * row_bytes);
    const array<float> decoded(exec, live * hidden);
    send(moe, layer.way, inputs.chosen(), quantize(inputs.x.view(), row_format::mxfp8),
         coded.matrix(row_bytes), [&](const auto& got) {
           if (rows > 0) {
             EXPECT_EQ(got.coded().codes.data, coded.data());
           }
           moe.decode(got.coded().slice(0, live), decoded.matrix(hidden));
         });
    EXPECT_EQ(decoded.read(), arrived) << "small integers are exact in MXFP8";
  });
}

TEST_F(EveryPath, TooFewRowsOfTheCallersAreAnOverflowOnAllRanks) {
  for (const int tokens : {2, 200}) {
    on_ranks(2, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(
          exec, world,
          {.experts = 2, .top_k = 1, .hidden = 1, .max_tokens = tokens, .max_inbox_rows = 2 * tokens});
      const array<std::int32_t> ids(exec, tokens);
      const array<float> ones(exec, std::vector(tokens, 1.0F)), y(exec, tokens);
      const strided<float> own(exec, 2 * tokens, 1, unwritten);
      const auto step = [&](int rows) {
        const inbox<float> arrived =
            moe.dispatch(routing{ids.matrix(1), ones.matrix(1)}, ones.matrix(1), own.view().slice(0, rows));
        moe.combine(arrived.plan(), arrived.rows(), y.matrix(1));
        moe.synchronize();
      };
      EXPECT_TRUE(
          fails_with(errc::overflow, {"rank 0", "the matrix that it gave"}, [&] { step(2 * tokens - 1); }));
      EXPECT_EQ(own.read().back(), unwritten(0, 0));
      step(2 * tokens);
      EXPECT_EQ(y.read(), ones.read());
    });
  }
}

TEST_F(EveryPath, APipelineNeedsNoPlansBeforehand) {
  on_every_path([](const executor& exec, auto& moe, const layer_case& layer) {
    const int rank = moe.rank(), tokens = layer.tokens[rank];
    const std::int64_t hidden = layer.options.hidden;
    const layer_inputs<float> inputs(exec, layer, rank);
    const strided<float> y(exec, tokens, hidden, unwritten);
    const auto coded = quantize(inputs.x.view(), row_format::mxfp8);
    const auto decode = [&](int /*part*/, const auto& input, matrix_view<float> output) {
      moe.decode(input.coded(), output);
    };
    std::array<plan, 3> parts;
    constexpr std::uint32_t tag = 5;
    if (layer.way == path::planned) {
      plan_parts(moe, inputs.chosen(), parts, tag);
      forward_parts(moe, parts, coded, y.view(), decode);
    }
    if (layer.way == path::direct) forward_parts(moe, inputs.chosen(), parts, coded, y.view(), decode, tag);
    if (layer.way == path::tokens)
      forward_parts<path::tokens>(moe, inputs.chosen(), parts, coded, y.view(), decode, tag);
    if (layer.way == path::shared)
      forward_parts<path::shared>(moe, inputs.chosen(), parts, coded, y.view(), decode, tag);
    moe.synchronize();
    EXPECT_EQ(y.read(), tabulate<float>(tokens, hidden, [&](int t, int c) {
                // These experts apply no weights, so a row of `dispatch_tokens` counts once.
                std::map<int, float> by_rank;
                for (int j = 0; j < layer.k(); ++j) {
                  int owner = 0;
                  while (owner < moe.size() &&
                         std::ranges::count(moe.placement().experts_of(owner), layer.id(rank, t, j)) == 0)
                    ++owner;
                  if (owner < moe.size())
                    by_rank[owner] =
                        layer.way == path::tokens ? 1 : by_rank[owner] + layer.weight(rank, t, j);
                }
                float sum = 0;
                for (const auto& [owner, weight] : by_rank) sum += weight * layer.x(rank, t, c);
                return sum;
              }));
  });
}

TEST_F(EveryPath, ABadIdFailsAPipelineOnAllRanksAndLeavesItUsable) {
  on_ranks(2, [](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(
        exec, world, {.experts = 2, .top_k = 1, .hidden = 1, .max_tokens = 4, .inboxes = pipeline_inboxes});
    const array<float> ones(exec, std::vector(4, 1.0F)), y(exec, 4);
    const auto step = [&](std::int32_t last_id) {
      const array<std::int32_t> ids(exec, std::vector{0, 1, 0, last_id});
      std::array<plan, 4> parts;
      forward_parts(moe, routing{ids.matrix(1), ones.matrix(1)}, parts,
                    quantize(ones.matrix(1), row_format::mxfp8), y.matrix(1),
                    [&](int /*part*/, const auto& input, matrix_view<float> output) {
                      moe.decode(input.coded(), output);
                    });
      moe.synchronize();
    };
    EXPECT_TRUE(refuses({"on rank 1", "is 7"}, [&] { step(world.rank() == 1 ? 7 : 1); }));
    step(1);
    EXPECT_EQ(y.read(), ones.read());
  });
}

TEST_F(EveryPath, AMixThatCannotWorkIsRefusedBeforeRowsMove) {
  const executor exec = make_executor();
  auto moe = make_dispatcher<float>(exec, {.experts = 1,
                                           .top_k = 1,
                                           .hidden = 1,
                                           .max_tokens = 1,
                                           .summation = summation::by_choice,
                                           .inboxes = pipeline_inboxes});
  const array<std::int32_t> ids(exec, 1);
  const array<float> x(exec, 1), y(exec, 1);
  const routing chosen{ids.matrix(1), x.matrix(1)};
  std::array<plan, 1> parts;
  EXPECT_TRUE(refuses({"by_choice"}, [&] { moe.dispatch_tokens(chosen, x.matrix(1)); }));
  EXPECT_TRUE(refuses({"by_choice"}, [&] {
    forward_parts(
        moe, chosen, parts, x.matrix(1), y.matrix(1), [](int, const inbox<float>&, matrix_view<float>) {}, 0,
        row_format::fp8);
  }));
  EXPECT_EQ(moe.counters().choices, 0);
}

TEST_F(EveryPath, TheRowsOfAnInboxThatIsGoneCannotBeDecoded) {
  const executor exec = make_executor();
  constexpr int hidden = 32;
  auto moe = make_dispatcher<float>(exec, {.experts = 1, .top_k = 1, .hidden = hidden, .max_tokens = 1});
  const array<std::int32_t> ids(exec, 1);
  const array<float> x(exec, hidden);
  const coded_rows gone = moe.dispatch(routing{ids.matrix(1), x.matrix(1).slice(0, 1)},
                                       quantize(x.matrix(hidden), row_format::mxfp8))
                              .coded();
  const array<std::byte> scales(exec, moe.arranged_bytes(gone, scale_layout::by_block));
  const auto expect_refused = [&] {
    EXPECT_TRUE(refuses({"inbox"}, [&] { moe.decode(gone.slice(0, 1), x.matrix(hidden)); }));
    EXPECT_TRUE(refuses({"inbox"}, [&] { moe.arrange_scales(gone, scale_layout::by_block, scales.view()); }));
  };
  expect_refused();
  const coded_inbox next = moe.dispatch(routing{ids.matrix(1), x.matrix(1).slice(0, 1)},
                                        quantize(x.matrix(hidden), row_format::mxfp8));
  ASSERT_EQ(next.coded().codes.data, gone.codes.data);
  expect_refused();
}

TEST_F(EveryPath, RowsThatHoldNoTokenHaveCleanScales) {
  const executor exec = make_executor();
  constexpr int hidden = 32, most = 6, rows = 8;
  for (const row_format format : {row_format::fp8_pow2, row_format::mxfp8}) {
    auto moe = make_dispatcher<float>(exec, {.experts = 1,
                                             .top_k = 1,
                                             .hidden = hidden,
                                             .max_tokens = most,
                                             .sizing = sizing::fixed,
                                             .row_alignment = 4,
                                             .max_inbox_rows = rows,
                                             .inboxes = 1});
    const array<std::int32_t> ids(exec, most);
    const array<float> weights(exec, most), scales(exec, rows);
    const std::int64_t row_bytes = coded_row_bytes(format, hidden);
    const array<std::byte> own(exec, rows * row_bytes);
    const auto send = [&](int tokens, float value, const dispatch_extras<std::byte>& where) {
      const array<float> x(exec, std::vector(tokens * hidden, value));
      const coded_inbox arrived =
          moe.dispatch(routing{ids.matrix(1).slice(0, tokens), weights.matrix(1).slice(0, tokens)},
                       quantize(x.matrix(hidden), format), where);
      moe.synchronize();
      return arrived;
    };
    const auto arranged = [&](const coded_rows& coded) {
      moe.arrange_scales(coded, scale_layout::by_block,
                         {reinterpret_cast<std::byte*>(scales.data()), rows * sizeof(float)});
      return scales.read();
    };
    for (const dispatch_extras<std::byte>& where :
         {dispatch_extras<std::byte>{}, {own.data(), rows, row_bytes}}) {
      send(most, NAN, where);
      EXPECT_EQ(arranged(send(1, 448, where).coded()), (std::vector<float>{1, 0, 0, 0, 0, 0, 0, 0}))
          << name_of(format);
    }
    const coded_rows without_plan = send(1, 448, {own.matrix(row_bytes), most}).coded();
    EXPECT_TRUE(refuses({"plan of these rows"}, [&] { arranged(without_plan); }));
  }
}

}  // namespace
}  // namespace hmoe::test
