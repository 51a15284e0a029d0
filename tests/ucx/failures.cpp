// Ranks on UCX that stall, give up or disagree.
#include "support/parted_ranks.hpp"
#include "support/transport_faults.hpp"
#include "ucx/job.hpp"

namespace hmoe::test {
namespace {

/// One message from rank 0 to rank 1.
struct one_way {
  /// Far more than two sockets hold.
  static constexpr std::int64_t long_bytes = std::int64_t{64} << 20;

  one_way(ucx_transport& on, std::int64_t sent, std::int64_t room)
      : world(on),
        bytes(std::max(sent, room), on.rank() == 0 ? 1 : 0),
        send{1, bytes.data(), sent},
        receive{0, bytes.data(), room} {}

  void start() {
    world.start(world.rank() == 0 ? batch{.sends = {&send, 1}} : batch{.receives = {&receive, 1}});
  }
  bool finish() {
    return detail::poll_for(detail::default_timeout, [&] { return world.test(); });
  }
  bool holds_only(char value, std::size_t from = 0) const {
    return bytes.find_first_not_of(value, from) == std::string::npos;
  }

  ucx_transport& world;
  std::string bytes;
  outgoing_message send;
  incoming_message receive;
};

TEST(UcxFailure, ALatePeerGetsTheBytesThatWereSentBeforeTheirOwnerGaveUp) {
  std::atomic<bool> arrived = false;
  on_ucx_ranks(2, {.zero_copy = false}, [&](ucx_transport& world, const auto& line_up) {
    one_way message(world, one_way::long_bytes, one_way::long_bytes);
    if (world.rank() == 0) {
      message.start();
      EXPECT_FALSE(world.test());
      EXPECT_TRUE(world.abandon());
      message.bytes.assign(message.bytes.size(), 2);
      EXPECT_TRUE(fails_with(errc::poisoned, {"abandoned"}, [&] { message.start(); }));
    }
    line_up();
    if (world.rank() == 1) {
      message.start();
      EXPECT_TRUE(message.finish());
      EXPECT_TRUE(message.holds_only(1));
      arrived = true;
    }
    detail::poll_for(detail::default_timeout, [&] { return world.poll_notice(), arrived.load(); });
  });
}

TEST(UcxFailure, AReceiveThatHasBegunWritesNothingAfterAbandon) {
  on_ucx_ranks(2, {.zero_copy = false}, [&](ucx_transport& world, const auto& line_up) {
    one_way message(world, one_way::long_bytes, one_way::long_bytes);
    if (world.rank() == 0) message.start();
    line_up();
    if (world.rank() == 1) {
      message.start();
      EXPECT_TRUE(
          detail::poll_for(detail::default_timeout, [&] { return !world.test() && message.bytes[0] == 1; }));
      EXPECT_TRUE(world.abandon());
      message.bytes.assign(message.bytes.size(), 2);
    }
    line_up();
    if (world.rank() == 0) {
      EXPECT_TRUE(message.finish());
      world.notify("all sent");
    } else {
      EXPECT_TRUE(detail::poll_for(detail::default_timeout, [&] { return world.poll_notice().has_value(); }));
      EXPECT_TRUE(message.holds_only(2));
    }
  });
}

TEST(UcxFailure, WithZeroCopyASendsMemoryIsLateUntilThePeerLetsGo) {
  std::atomic<bool> released = false;
  on_ucx_ranks(2, {.zero_copy = true}, [&](ucx_transport& job, const auto& line_up) {
    std::optional<ucx_transport> world(std::in_place, job,
                                       member_list{.ranks = {0, 1}, .generation = 1, .key = 7});
    one_way message(*world, one_way::long_bytes, one_way::long_bytes);
    std::function<detail::byte_spans()> late;
    if (job.rank() == 0) {
      message.start();
      EXPECT_FALSE(world->abandon());
      late = world->late_memory();
      ASSERT_EQ(late().size(), 1);
      EXPECT_EQ(static_cast<const void*>(late()[0].data()), message.bytes.data());
    }
    world.reset();
    line_up();
    EXPECT_TRUE(detail::poll_for(detail::default_timeout, [&] {
      job.poll_notice();
      if (late && late().empty()) released = true;
      return released.load();
    }));
  });
}

TEST_P(UcxEitherWay, AMessageOfAnotherSizeIsRefusedAndOverrunsNothing) {
  for (const auto& [sent, room] : {std::pair{10, 9}, {9, 10}, {1 << 20, 100000}}) {
    std::atomic<bool> refused = false;
    on_ucx_ranks(2, options, [&, sent = sent, room = room](ucx_transport& world, const auto& /*line_up*/) {
      one_way message(world, sent, room);
      message.start();
      if (world.rank() == 1) {
        EXPECT_TRUE(fails_with(errc::out_of_order, {"rank 0 sent"}, [&] { message.finish(); }));
        EXPECT_TRUE(message.holds_only(0, room));
        refused = true;
      }
      detail::poll_for(detail::default_timeout, [&] { return world.poll_notice(), refused.load(); });
      world.abandon();
    });
  }
}

TEST(UcxFailure, ARankThatNeverCallsIsNamed) {
  on_ucx_ranks(3, {}, [](ucx_transport& world, const auto& line_up) {
    check_absent_rank_is_named(world, 1);
    line_up();
  });
}

TEST(UcxFailure, RanksOnDifferentPathsFailWithoutTheTimeout) {
  for (const auto& paths : pairs_of_paths) {
    on_ucx_ranks(3, {}, [&](ucx_transport& world, const auto& line_up) {
      expect_parting_found(executor(), world, {.topology = topology::from_sizes({2, 1})}, paths.first,
                           paths.second, line_up);
    });
  }
}

TEST(UcxFailure, ARankThatIsOnlySlowIsNotTakenForOneInAnotherCall) {
  on_ucx_ranks(3, {}, [](ucx_transport& world, const auto& /*line_up*/) {
    check_slow_rank_is_awaited(world, node_each(3), 1);
  });
}

TEST(UcxFailure, TheSameMembersGoOnAfterAStallAndFewerAfterALoss) {
  on_ucx_ranks(3, {}, [](ucx_transport& job, const auto& /*line_up*/) { check_stall_and_loss(job); });
}

}  // namespace
}  // namespace hmoe::test
