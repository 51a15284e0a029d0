// Faults that every transport between processes must get through. Each check is collective.
#pragma once

#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "support/small_layer.hpp"

namespace hmoe::test {

/// The others wait for it in a window, and it returns at once.
template <class Transport>
void check_absent_rank_is_named(Transport& world, int absent) {
  constexpr detail::time_span timeout{1.5};  // long enough for healthy ranks that share a busy core
  const executor exec;
  const layer_case layer = small_layer({.timeout = timeout}, world.size());
  const round_trip trip(exec, layer, world.rank());
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  const plan made = moe.plan(trip.inputs.chosen());
  if (world.rank() == absent) return;
  const detail::stopwatch watch;
  const std::string blame =
      detail::text("1.5 s for rank ", absent, " (node ", detail::host_name(), ") in dispatch");
  EXPECT_TRUE(fails_with(errc::timeout, {blame}, [&] { moe.dispatch(made, trip.inputs.x.view()); }));
  EXPECT_LT(watch.elapsed(), timeout + grace);
  EXPECT_TRUE(fails_with(errc::poisoned, {blame}, [&] { trip.check(moe); }));
}

/// It is late enough to be sent inquiries.
template <class Transport>
void check_slow_rank_is_awaited(Transport& world, const topology& nodes, int slow) {
  const executor exec;
  const layer_case layer = small_layer({.topology = nodes}, world.size());
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  const round_trip trip(exec, layer, world.rank());
  for (int step = 0; step < 40; ++step) {
    if (step == 1 && world.rank() == slow) std::this_thread::sleep_for(detail::time_span{0.75});
    trip.check(moe);
  }
}

/// On three ranks. The same members go on after a stall, and fewer after a loss.
template <class Transport>
void check_stall_and_loss(Transport& job) {
  constexpr detail::time_span timeout{1};
  const executor exec;
  const layer_case whole = small_layer({.timeout = timeout, .windows = false}, 3, 4096);
  const layer_case smaller = small_layer({.windows = false}, 2, 4096);
  std::vector<int> sizes;
  const auto serve = [&](Transport& world, job_state& /*state*/) {
    sizes.push_back(world.size());
    const layer_case& layer = world.size() == 3 ? whole : smaller;
    const round_trip trip(exec, layer, world.rank());
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const plan made = moe.plan(trip.inputs.chosen());
    if (job.rank() == 0 && sizes.size() == 1) std::this_thread::sleep_for(timeout * 1.3);
    if (job.rank() == 0 && sizes.size() == 2) throw std::domain_error("it leaves");
    moe.dispatch(made, trip.inputs.x.view());
    trip.check(moe);
  };
  if (job.rank() == 0) {
    EXPECT_THROW(run_with_recovery(job, {.timeout = timeout}, serve), std::domain_error);
  } else {
    EXPECT_EQ(run_with_recovery(job, {.timeout = timeout}, serve), std::vector{0});
    EXPECT_EQ(sizes, (std::vector{3, 3, 2}));
  }
}

}  // namespace hmoe::test
