// Ranks that take different paths by mistake.
#pragma once

#include "support/small_layer.hpp"

namespace hmoe::test {

/// The last rank takes another path than the others. Both have been used, since making their buffers would
/// already show the difference.
template <class Transport, class Barrier>
void expect_parting_found(const executor& exec, Transport& world, exchange_options exchange, path others,
                          path last, const Barrier& line_up) {
  exchange.timeout = detail::time_span{600};  // the test would be stopped long before
#ifdef __SANITIZE_THREAD__
  // Two paths may write the same bytes of a window. Nobody reads them, since the call fails on all ranks.
  exchange.windows = false;
#endif
  layer_case layer = small_layer(exchange, world.size());
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  const auto trip_on = [&](path way) {
    layer.way = way;
    return round_trip(exec, layer, way == path::shared ? 0 : world.rank());
  };
  const round_trip trips[] = {trip_on(others), trip_on(last)};
  for (const round_trip& trip : trips) trip.check(moe);
  line_up();
  const auto name = [](path way) {
    return way == path::planned  ? "plan (call"
           : way == path::direct ? "dispatch with a routing"
                                 : "dispatch_shared";
  };
  EXPECT_TRUE(fails_with(errc::out_of_order, {name(others), name(last)},
                         [&] { trips[world.rank() == world.size() - 1 ? 1 : 0].check(moe); }));
}

inline constexpr std::pair<path, path> pairs_of_paths[] = {
    {path::planned, path::direct}, {path::direct, path::shared}, {path::shared, path::planned}};

}  // namespace hmoe::test
