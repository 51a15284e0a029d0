// A process that is suspended, or forks.
#include <sys/mman.h>

#include "faults/scene.hpp"
#include "support/child_process.hpp"

namespace hmoe::test {
namespace {

TEST(Process, AJobThatIsSuspendedPastItsTimeoutGoesOn) {
  struct flags {
    std::atomic<bool> waiting, continued;
  };
  void* const page = mmap(nullptr, sizeof(flags), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  flags& shared = *new (page) flags{};
  const detail::time_span timeout = 2 * short_timeout;
  const child_process job([&] {
    on_ranks(2, [&](const executor& exec, thread_transport& inner) {
      tapped_transport world(inner);
      auto comm = make_communicator(exec, world, {.timeout = timeout});
      comm.barrier();
      if (world.rank() == 0) world.in_long_wait = [&] { shared.waiting = true; };
      if (world.rank() == 1)
        detail::poll_for(detail::default_timeout, [&] { return shared.continued.load(); });
      comm.barrier();
    });
    return 0;
  });
  EXPECT_TRUE(detail::poll_for(detail::default_timeout, [&] { return shared.waiting.load(); }));
  job.signal(SIGSTOP);
  std::this_thread::sleep_for(1.1 * timeout);
  job.signal(SIGCONT);
  std::this_thread::sleep_for(timeout / 20);  // so that rank 0 looks at its clock before rank 1 comes
  shared.continued = true;
  EXPECT_EQ(job.exit_status(), 0);
  munmap(page, sizeof(flags));
}

TEST(Process, ATransportWhoseEveryPollIsSlowStillHasADeadline) {
  constexpr detail::time_span limit{0.02};
  EXPECT_FALSE(detail::poll_for(limit, [&] {
    std::this_thread::sleep_for(2 * limit);
    return false;
  }));
}

TEST(Process, AForkedChildDropsEverythingWithASplitCallInFlight) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's own locks may be held in the child";
  const layer_case layer = small_layer({.topology = topology::from_sizes({2, 1})}, 3);
  std::latch child_ended(1);
  on_ranks(3, [&](const executor& exec, thread_transport& given) {
    const round_trip trip(exec, layer, given.rank());
    std::optional<thread_transport> world(std::move(given));
    std::optional comm = make_communicator(exec, *world);
    std::optional moe = make_dispatcher<float>(exec, *world, layer.options);
    const plan made = moe->plan(trip.inputs.chosen());
    if (world->rank() != 0) child_ended.wait();
    auto arriving = moe->begin_dispatch(made, trip.inputs.x.view());
    if (world->rank() == 0) {
      const child_process child([&] {
        const bool refused =
            refuses({"forked"}, [&] { comm->barrier(); }) && refuses({"forked"}, [&] { trip.check(*moe); });
        arriving = {};
        moe.reset();
        comm.reset();
        world.reset();
        return refused ? 0 : 1;
      });
      EXPECT_EQ(child.exit_status(), 0);
      child_ended.count_down();
    }
    moe->combine(made, arriving.wait().rows(), trip.output.view());
    trip.expect_output(*moe);
  });
}

TEST(Process, AForkedChildMayUseADispatcherThatHasNoPeers) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's own locks may be held in the child";
  const executor exec;
  const layer_case layer = small_layer({}, 1);
  const round_trip trip(exec, layer, 0), again(exec, layer, 0);
  std::optional moe = make_dispatcher<float>(exec, layer.options);
  const auto run_split = [&](const round_trip& which) {
    const plan made = moe->plan(which.inputs.chosen());
    moe->combine(made, moe->begin_dispatch(made, which.inputs.x.view()).wait().rows(), which.output.view());
  };
  run_split(trip);
  trip.expect_output(*moe);
  const child_process child([&] {
    run_split(again);
    moe.reset();
    return again.output.read() == trip.output.read() ? 0 : 1;
  });
  EXPECT_EQ(child.exit_status(), 0);
}

}  // namespace
}  // namespace hmoe::test
