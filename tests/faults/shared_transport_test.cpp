// Several objects on one transport, and what one rank's exception does to the others.
#include <hmoe/detail/comm/agreement.hpp>

#include "faults/scene.hpp"
#include "support/shared_order_checks.hpp"

namespace hmoe::test {
namespace {

using SharedTransport = on_device;

/// The least that a user's transport has.
struct four_members {
  thread_transport& inner;

  int rank() const { return inner.rank(); }
  int size() const { return inner.size(); }
  void start(const batch& messages) { inner.start(messages); }
  bool test() { return inner.test(); }
};

TEST_F(SharedTransport, AllUsersShareOneOrder) {
  for (const topology& nodes : {topology::from_sizes({3}), topology::from_sizes({2, 1})}) {
    on_ranks(3, [&](const executor& exec, thread_transport& inner) {
      tapped_transport world(inner);
      std::atomic<bool> in_flight = false;
      world.before_start = [&](const batch&) { EXPECT_FALSE(in_flight.exchange(true)); };
      world.on_test = [&](bool done) {
        if (done) in_flight = false;
        return done;
      };
      check_shared_order(exec, world, world, {.topology = nodes});
      if (on_gpu) return;
      world.offered.matches_tags = false;
      check_shared_order(exec, world, world, {.topology = nodes, .windows = false});
    });
  }
}

TEST_F(SharedTransport, SoDoThoseOfAFourMemberTransport) {
  on_ranks(2, [&](const executor& exec, thread_transport& inner) {
    four_members world{inner};
    check_shared_order(exec, world, world, {.windows = false});
  });
}

TEST_F(SharedTransport, AFailurePoisonsEveryUserButNotANewTransportAtTheSameAddress) {
  std::vector<thread_transport> fresh = thread_transport::make_group(2);
  starting_line built(2);
  on_ranks(2, [&](const executor& exec, thread_transport& inner) {
    std::optional<tapped_transport> world(std::in_place, inner);
    auto failing = make_communicator(exec, *world, {.windows = false});
    auto bystander = make_communicator(exec, *world, {.windows = false});
    built.wait();
    world->before_start = [](const batch&) { throw std::runtime_error("the cable broke."); };
    EXPECT_TRUE(fails_with(errc::backend, {"the cable broke."}, [&] { failing.barrier(); }));
    EXPECT_TRUE(fails_with(errc::poisoned, {"the cable broke."}, [&] { bystander.barrier(); }));
    world.emplace(fresh[inner.rank()]);
    make_communicator(exec, *world, {.windows = false}).barrier();
  });
}

TEST_F(SharedTransport, OneThreadRanksExceptionEndsTheOthersWaitsAndIsRethrown) {
  if (share_a_gpu(3)) GTEST_SKIP() << "needs three GPUs";
  // A wait for the deadline would show as a timeout.
  for (const bool in_construction : {true, false}) {
    std::atomic<int> told = 0;
    starting_line built(3);
    const auto job = [&](const executor& exec, thread_transport& world) {
      std::optional<communicator<executor>> comm;
      if (!in_construction) comm.emplace(exec, world);
      built.wait();
      if (world.rank() == 2) throw std::domain_error("no data");
      try {
        if (in_construction) comm.emplace(exec, world);
        comm->barrier();
      } catch (const error& failure) {
        if (failure.code() == errc::backend && mentions(failure.what(), {"rank 2", "its own code: no data"}))
          ++told;
        throw;
      }
    };
    EXPECT_THROW(on_ranks(3, job), std::domain_error);
    EXPECT_EQ(told, 2);
  }
}

TEST_F(SharedTransport, ItEndsThoseOfAWrapperThatHearsNoNoticesToo) {
  const auto job = [&](const executor& exec, thread_transport& inner) {
    if (inner.rank() == 1) throw std::domain_error("no data");
    four_members world{inner};
    EXPECT_TRUE(
        fails_with(errc::backend, {"another thread rank threw"}, [&] { make_communicator(exec, world); }));
  };
  EXPECT_THROW(on_ranks(2, job), std::domain_error);
}

TEST_F(SharedTransport, TheRankThatFailedFirstIsRethrownEvenIfItUnwindsLast) {
  std::latch echoed(1);
  const auto job = [&](thread_transport& world) {
    detail::checked_transport peers(detail::erase(world), detail::default_timeout);
    if (world.rank() == 0) {
      const std::shared_ptr<void> on_unwinding(nullptr, [&](void*) { echoed.count_down(); });
      detail::gather(peers, 0);
    }
    peers.abort_call("no data");
    echoed.wait();
    std::this_thread::sleep_for(100 * detail::shortest_sleep);
    throw std::domain_error("no data");
  };
  EXPECT_THROW(run_thread_ranks(2, job), std::domain_error);
}

// NOLINTBEGIN(bugprone-use-after-move)
TEST_F(SharedTransport, MovedFromObjectsRefuseEveryCall) {
  const executor exec = make_executor();
  const layer_case layer = small_layer({}, 1);
  const round_trip trip(exec, layer, 0);
  const array<float> from(exec, 1), to(exec, 1);
  std::vector<std::int64_t> counts{1};
  std::vector<thread_transport> group = thread_transport::make_group(1);
  thread_transport& old_world = group.front();
  thread_transport world = std::move(old_world);
  auto old_comm = make_communicator(exec, world);
  auto comm = std::move(old_comm);
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  auto old_call = moe.begin_dispatch(moe.plan(trip.inputs.chosen()), trip.inputs.x.view());
  auto call = std::move(old_call);
  std::vector<int> peers;
  const std::vector<std::function<void()>> misuses{
      [&] { old_world.rank(); },
      [&] { old_world.size(); },
      [&] { old_world.start({}); },
      [&] { old_world.test(); },
      [&] { old_world.waiting_for(peers); },
      [&] { old_world.abandon(); },
      [&] { old_world.notify("x"); },
      [&] { old_world.poll_notice(); },
      [&] { make_communicator(exec, old_world); },
      [&] { old_comm.executor(); },
      [&] { old_comm.rank(); },
      [&] { old_comm.topology(); },
      [&] { old_comm.all_to_all(from.view(), to.view()); },
      [&] { old_comm.all_to_all_v(from.view(), counts, to.view(), counts); },
      [&] { old_comm.all_gather(from.view(), to.view()); },
      [&] { old_comm.barrier(); },
      [&] { old_comm.synchronize(); },
      [&] { old_comm.calibrate(); },
      [&] { old_comm.counters(); },
      [&] { old_call.wait(); }};
  for (std::size_t i = 0; i < misuses.size(); ++i) EXPECT_TRUE(refuses({"moved from"}, misuses[i])) << i;
  call.wait();
  old_comm = std::move(comm);
  old_comm.barrier();
}
// NOLINTEND(bugprone-use-after-move)

}  // namespace
}  // namespace hmoe::test
