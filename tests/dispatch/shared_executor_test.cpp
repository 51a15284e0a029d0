#include "support/ranks.hpp"
#include "support/small_layer.hpp"

namespace hmoe::test {
namespace {

using SharedExecutor = on_device;

TEST_F(SharedExecutor, ThreadRanksRunALayer) {
  constexpr int ranks = 4;
  const executor exec = make_executor();
  run_thread_ranks(ranks, [&](thread_transport& world) {
    const layer_case layer = small_layer({}, ranks);
    const round_trip trip(exec, layer, world.rank());
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    for (int step = 0; step < 3; ++step) trip.check(moe);
  });
}

}  // namespace
}  // namespace hmoe::test
