// Long runs allocate nothing, and leave nothing behind. The sanitizers have their own operator new.
#include <barrier>
#include <cstdlib>
#include <filesystem>

#include "faults/scene.hpp"

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

namespace {

std::atomic<std::int64_t> allocations = 0;
std::atomic<std::int64_t> releases = 0;

[[gnu::noinline]] void* counted_allocation(std::size_t bytes, std::size_t alignment) {
  void* data = nullptr;
  if (posix_memalign(&data, std::max(alignment, alignof(std::max_align_t)), bytes) != 0)
    throw std::bad_alloc();
  ++allocations;
  return data;
}

[[gnu::noinline]] void counted_release(void* data) {
  if (data != nullptr) ++releases;
  std::free(data);
}

}  // namespace

void* operator new(std::size_t bytes) { return counted_allocation(bytes, 1); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return counted_allocation(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* data) noexcept { counted_release(data); }
void operator delete(void* data, std::size_t /*bytes*/) noexcept { counted_release(data); }
void operator delete(void* data, std::align_val_t /*alignment*/) noexcept { counted_release(data); }
void operator delete(void* data, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  counted_release(data);
}

namespace hmoe::test {
namespace {

std::int64_t open_files() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

/// Forward and backward. Some steps are direct, some use split calls, and in some a rank is slow.
void train_step(float_dispatcher& moe, const round_trip& trip, int step) {
  constexpr int now_and_then = 101;
  if (step % now_and_then == now_and_then - 1 && moe.rank() == 0)
    std::this_thread::sleep_for(20 * detail::shortest_sleep);
  const matrix_view<float> x = trip.inputs.x.view();
  layer_case layer;
  layer.split = step % now_and_then < 2;
  layer.way = step % 3 == 1 ? path::direct : path::planned;
  const inbox<float> arrived = dispatch_on(moe, layer, trip.inputs.chosen(), x);
  const plan& made = arrived.plan();
  moe.dispatch_backward(made, moe.combine_backward(made, x).rows(), trip.output.view());
  moe.combine(made, arrived.rows(), trip.output.view());
}

void check_steady(const exchange_options& exchange, int steps) {
  constexpr int ranks = 3;
  constexpr int routings = 4;
  std::vector<std::int64_t> readings;
  readings.reserve(2);
  std::barrier read_count(ranks, [&]() noexcept { readings.push_back(allocations); });
  on_ranks(ranks, [&](const executor& exec, thread_transport& inner) {
    // On a busy machine, a rank could wait long enough to send an inquiry.
    tapped_transport world(inner);
    world.addresses_one = false;
    layer_case layer = small_layer(exchange, ranks);
    std::vector<round_trip> trips;
    for (layer.seed = 0; layer.seed < routings; ++layer.seed) trips.emplace_back(exec, layer, world.rank());
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    for (int step = 0; step < 3 * routings; ++step) train_step(moe, trips[step % routings], step);
    read_count.arrive_and_wait();
    for (int step = 0; step < steps; ++step) train_step(moe, trips[step % routings], step);
    read_count.arrive_and_wait();
    for (const round_trip& trip : trips) trip.expect_output(moe);
  });
  EXPECT_EQ(readings[1] - readings[0], 0) << name_of(exchange.algorithm);
}

TEST(SteadyState, TenThousandStepsAllocateNothingAndLeakNothing) {
  const topology nodes = topology::from_sizes({2, 1});
  check_steady({}, 1);  // whatever the process keeps once it has run a layer
  const std::int64_t files = open_files();
  const std::int64_t live = allocations - releases;
  check_steady({.algorithm = algorithm::rail, .topology = nodes}, 10'000);
  check_steady({}, 300);
  check_steady({.algorithm = algorithm::leader, .topology = nodes, .windows = false}, 300);
  check_steady({.algorithm = algorithm::flat, .topology = nodes, .network_message_bytes = 100}, 300);
  EXPECT_EQ(allocations - releases, live);
  EXPECT_EQ(open_files(), files);
}

}  // namespace
}  // namespace hmoe::test

#endif
