// Statuses, structs that grow, handles and callbacks.
#include <barrier>
#include <cstddef>
#include <cstdlib>
#include <thread>

#include <hmoe/version.hpp>

#include "c/ranks.hpp"

#ifndef __SANITIZE_ADDRESS__
#include "support/counted_new.hpp"
#endif

namespace hmoe::test {
namespace {

TEST_F(CApi, CallbacksConform) {
  on_c_ranks(3, [](const c_rank& own) {
    std::int32_t rank = -1, size = -1;
    succeed(hmoe_transport_rank(own.world, &rank, &size));
    EXPECT_EQ(rank, own.rank);
    EXPECT_EQ(size, 3);
    succeed(hmoe_transport_check(own.world));
  });
}

TEST_F(CApi, ACallbacksFailureReachesEveryRankAndPoisons) {
  std::barrier line_up(2);
  on_c_ranks(2, [&](const c_rank& own) {
    hmoe_dispatcher_options options = c_layer::usual();
    options.exchange = two_nodes();
    const c_layer layer(own.exec, own.world, own.rank, options);
    line_up.arrive_and_wait();
    own.callbacks.broken = own.rank == 1;
    const auto dispatch = [&] {
      return hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &layer.x.c, nullptr, layer.inbox);
    };
    EXPECT_TRUE(gives(HMOE_BACKEND, "the callback start returned 42", dispatch()));
    std::int32_t suspect = -1;
    if (own.rank == 1) {
      EXPECT_EQ(hmoe_last_native_code(), thread_callbacks::failed);
    } else {
      EXPECT_EQ(hmoe_last_suspects(&suspect, 1), 1);
      EXPECT_EQ(suspect, 1);
    }
    EXPECT_TRUE(gives(HMOE_POISONED, "earlier failure", dispatch()));
    EXPECT_EQ(hmoe_dispatcher_status(layer.moe), HMOE_POISONED);
  });
}

TEST_F(CApi, StructsOfOlderAndNewerHeadersWork) {
  const executor exec;
  hmoe_dispatcher_options older = c_layer::usual();
  older.struct_size = offsetof(hmoe_dispatcher_options, type);
  older.sizing = 99;  // past its end
  const c_layer layer(exec, nullptr, 0, older);
  layer.check();

  struct {
    hmoe_dispatcher_options known = c_layer::usual();
    std::int64_t added = 0;
  } newer;
  newer.known.struct_size = sizeof newer;
  c_layer(exec, nullptr, 0, newer.known).check();
  hmoe_dispatcher* made = layer.moe;
  newer.added = 1;
  EXPECT_TRUE(gives(HMOE_INVALID_ARGUMENT, "use a newer one",
                    hmoe_dispatcher_create(c_executor(exec), nullptr, &newer.known, &made)));
  EXPECT_EQ(made, nullptr);
  older.struct_size = 0;
  EXPECT_TRUE(gives(HMOE_INVALID_ARGUMENT, "struct_size of 0",
                    hmoe_dispatcher_create(c_executor(exec), nullptr, &older, &made)));

  hmoe_plan_info info{};
  info.struct_size = offsetof(hmoe_plan_info, inbox_rows);
  info.inbox_rows = -5;
  succeed(hmoe_plan_describe(layer.arrived().plan, &info));
  EXPECT_EQ(info.tokens, c_layer::tokens);
  EXPECT_EQ(info.inbox_rows, -5);
}

TEST_F(CApi, MisuseGivesAStatusAndAMessage) {
  const c_layer layer(executor(), nullptr, 0);
  const auto refused = [](std::string_view phrase, hmoe_status status) {
    return gives(HMOE_INVALID_ARGUMENT, phrase, status);
  };
  auto info = sized<hmoe_inbox_info>();
  EXPECT_TRUE(refused("it is empty", hmoe_inbox_describe(layer.inbox, &info)));
  const hmoe_matrix* const x = &layer.x.c;
  const hmoe_routing* const choices = &layer.choices;
  EXPECT_TRUE(refused("the dispatcher is a null",
                      hmoe_dispatch(nullptr, HMOE_PATH_DIRECT, choices, x, nullptr, layer.inbox)));
  EXPECT_TRUE(refused("path is 0", hmoe_dispatch(layer.moe, 0, choices, x, nullptr, layer.inbox)));
  EXPECT_TRUE(refused("the routing is a null",
                      hmoe_dispatch(layer.moe, HMOE_PATH_SHARED, nullptr, x, nullptr, layer.inbox)));
  EXPECT_TRUE(refused("the inbox is a null",
                      hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, choices, x, nullptr, nullptr)));
  auto options = sized<hmoe_call_options>();
  options.format = 256;
  EXPECT_TRUE(refused("format is 256",
                      hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, choices, x, &options, layer.inbox)));

  layer.check();
  info = layer.arrived();
  options.format = HMOE_NO_FORMAT;
  options.tag = 1;
  EXPECT_TRUE(refused("takes no tag", hmoe_combine(layer.moe, info.plan, &info.rows, &layer.y.c, &options)));
  EXPECT_TRUE(
      refused("output is of int32", hmoe_combine(layer.moe, info.plan, &info.rows, &layer.ids.c, nullptr)));
  EXPECT_TRUE(refused("not quantised", hmoe_decode(layer.moe, layer.inbox, 0, &layer.y.c)));
  const owned plan(hmoe_plan_destroy, hmoe_plan_create);
  succeed(hmoe_plan_assign(plan, info.plan));
  succeed(hmoe_inbox_release(layer.inbox));
  EXPECT_TRUE(refused("let go", hmoe_combine(layer.moe, plan, &info.rows, &layer.y.c, nullptr)));

  std::jthread([] { EXPECT_STREQ(hmoe_last_error(), ""); }).join();
  EXPECT_STREQ(hmoe_status_name(HMOE_TIMEOUT), "timeout");
  EXPECT_STREQ(hmoe_status_name(-1), "unknown status");
  EXPECT_EQ(hmoe_version(), HMOE_VERSION);
}

TEST_F(CApi, AnInboxOfHalfPrecisionCountsElements) {
  hmoe_dispatcher_options options = c_layer::usual();
  options.type = HMOE_BFLOAT16;
  const c_layer layer(executor(), nullptr, 0, options);
  constexpr std::uint16_t four = 0x4080, three = 0x4040;
  const c_array<std::uint16_t> x(layer.exec, std::vector(c_layer::tokens * c_layer::hidden, four),
                                 c_layer::hidden, HMOE_BFLOAT16);
  succeed(hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &x.c, nullptr, layer.inbox));
  const hmoe_inbox_info arrived = layer.arrived();
  EXPECT_EQ(arrived.rows.stride, c_layer::hidden);
  succeed(hmoe_combine(layer.moe, arrived.plan, &arrived.rows, &x.c, nullptr));
  EXPECT_EQ(x.read(), std::vector(c_layer::tokens * c_layer::hidden, three));
}

TEST_F(CApi, ALayerOnUcxOutlivesItsTransportsHandleAndItsStepsAllocateNothing) {
  if ((hmoe_backends() & HMOE_HAS_UCX) == 0) GTEST_SKIP() << "no UCX";
  setenv("UCX_NET_DEVICES", "lo", 1);
  on_c_ranks(2, [](const c_rank& own) {
    const owned comm(hmoe_communicator_destroy, hmoe_communicator_create, c_executor(own.exec).get(),
                     own.world, nullptr);
    const hmoe_all_gather_function gather = [](void* user, const void* mine, void* all, std::size_t bytes) {
      const auto length = static_cast<std::int64_t>(bytes);
      return hmoe_all_gather(static_cast<hmoe_communicator*>(user), mine, length, all, 2 * length);
    };
    hmoe_dispatcher_options options = c_layer::usual();
    options.exchange = two_nodes();
    const c_layer layer(own.exec,
                        owned(hmoe_transport_destroy, hmoe_transport_create_ucx_by_gather, gather, comm.get(),
                              own.rank, 2, nullptr),
                        own.rank, options);
    layer.check();
#ifndef __SANITIZE_ADDRESS__
    // The fewest, since a long wait on a busy machine sends a notice.
    std::int64_t fewest = INT64_MAX;
    for (int step = 0; step < 20; ++step) {
      const std::int64_t before = allocations;
      succeed(hmoe_dispatch(layer.moe, HMOE_PATH_DIRECT, &layer.choices, &layer.x.c, nullptr, layer.inbox));
      const hmoe_inbox_info arrived = layer.arrived();
      succeed(hmoe_combine(layer.moe, arrived.plan, &arrived.rows, &layer.y.c, nullptr));
      fewest = std::min(fewest, allocations - before);
    }
    EXPECT_EQ(fewest, 0);
#endif
  });
}

}  // namespace
}  // namespace hmoe::test
