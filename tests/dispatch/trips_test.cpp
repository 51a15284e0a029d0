// What a decoding step costs, as counts: one-way delays between nodes, and launches on a GPU.
#include <barrier>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>

#include "support/small_layer.hpp"
#include "support/tapped_transport.hpp"

namespace hmoe::test {
namespace {

using Trips = on_device;

/// A logical clock on each rank, which only a message between nodes advances.
class delay_counter {
 public:
  explicit delay_counter(topology nodes) : nodes_(std::move(nodes)), clocks_(nodes_.ranks()) {}

  void watch(tapped_transport& world) {
    const int rank = world.rank();
    const auto awaited = std::make_shared<std::vector<int>>();
    world.before_start = [=, this](const batch& messages) {
      const std::lock_guard lock(mutex_);
      for (const outgoing_message& message : messages.sends) {
        const bool crosses = nodes_.node_of(rank) != nodes_.node_of(message.peer);
        arrivals_[{rank, message.peer}].push_back(clocks_[rank] + (crosses ? 1 : 0));
      }
      for (const incoming_message& message : messages.receives) awaited->push_back(message.peer);
    };
    world.on_test = [=, this](bool done) {
      const std::lock_guard lock(mutex_);
      for (const int peer : done ? std::exchange(*awaited, {}) : std::vector<int>()) {
        clocks_[rank] = std::max(clocks_[rank], arrivals_[{peer, rank}].front());
        arrivals_[{peer, rank}].pop_front();
      }
      return done;
    };
  }

  /// While no rank is in a call. Starts again from 0.
  int take() {
    const int latest = std::ranges::max(clocks_);
    std::ranges::fill(clocks_, 0);
    return latest;
  }

 private:
  topology nodes_;
  std::mutex mutex_;
  std::vector<int> clocks_;
  std::map<std::pair<int, int>, std::deque<int>> arrivals_;
};

void step_on_its_path(const executor& exec, float_dispatcher& moe, const layer_case& layer) {
  const round_trip trip(exec, layer, moe.rank());
  if (layer.way != path::tokens) return trip.check(moe);
  const token_inbox<float> got = moe.dispatch_tokens(trip.inputs.chosen(), trip.inputs.x.view());
  moe.combine_tokens(got.plan(), got.rows(), trip.output.view());
  moe.synchronize();
}

/// Of the second step.
int count_delays(const layer_case& layer, bool four_members) {
  delay_counter counter(layer.options.exchange.topology);
  int delays = 0;
  std::barrier between_steps(layer.ranks(), [&]() noexcept { delays = counter.take(); });
  on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& inner) {
    tapped_transport world(inner);
    if (four_members) world.offered = {};
    counter.watch(world);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    for (int step = 0; step < 2; ++step) {
      step_on_its_path(exec, moe, layer);
      between_steps.arrive_and_wait();
    }
  });
  return delays;
}

TEST_F(Trips, ASteadyStepCrossesTheNetworkOnceEachWay) {
  // Windows would hide from the clocks what a rank waits for.
  for (const topology& nodes : {topology::from_sizes({1, 1}), topology::from_sizes({2, 1, 2})}) {
    for (const sizing sizes : {sizing::exact, sizing::fixed}) {
      layer_case layer = small_layer({.topology = nodes, .windows = false}, nodes.ranks());
      layer.options.sizing = sizes;
      for (const bool four_members : {false, true}) {
        SCOPED_TRACE(detail::text(layer.describe(), four_members ? ", four members" : ""));
        const int expected = four_members && sizes == sizing::exact ? 3 : 2;
        EXPECT_EQ(count_delays(layer.on(path::direct), four_members), expected);
        if (on_gpu && nodes.ranks() > 2) continue;
        EXPECT_EQ(count_delays(layer.on(path::tokens), four_members), expected);
        EXPECT_EQ(count_delays(layer.on(path::shared), four_members), expected - 1);
      }
    }
  }
}

TEST_F(Trips, TheTrafficQueryPredictsEveryByte) {
  for (int seed = 0; seed < (on_gpu ? 3 : 60) && !HasFailure(); ++seed) {
    layer_case layer = random_layer(seed).on(seed % 3 == 0 ? path::shared : path::direct);
    layer.options.weighting = weighting::output;
    layer.gap = layer.shift = 0;
    SCOPED_TRACE(layer.describe());
    std::vector<std::vector<std::int32_t>> ids;
    std::vector<matrix_view<const std::int32_t>> views;
    for (int rank = 0; rank < layer.ranks(); ++rank) {
      ids.push_back(tabulate<std::int32_t>(layer.tokens[rank], layer.k(),
                                           [&](int t, int j) { return layer.id(rank, t, j); }));
      views.push_back({ids.back().data(), layer.tokens[rank], layer.k()});
    }
    const layer_traffic predicted = dispatch_traffic<float>(layer.options, views, {.path = layer.way});
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      const round_trip trip(exec, layer, world.rank());
      trip.check(moe);
      dispatch_counters left = moe.counters();
      trip.check(moe);
      const dispatch_counters after = moe.counters();
      for (const traffic& part : {predicted.dispatch, predicted.combine}) {
        for (const link_traffic& link : part.links) {
          if (link.from == world.rank()) left.peers[link.to].bytes_sent += link.bytes;
          if (link.to == world.rank()) left.peers[link.from].bytes_received += link.bytes;
        }
      }
      for (int peer = 0; peer < world.size(); ++peer) {
        EXPECT_EQ(after.peers[peer].bytes_sent, left.peers[peer].bytes_sent);
        EXPECT_EQ(after.peers[peer].bytes_received, left.peers[peer].bytes_received);
      }
      EXPECT_EQ(std::reduce(after.rows_received.begin(), after.rows_received.end()),
                2 * predicted.rank_rows[world.rank()]);
      EXPECT_EQ(after.choices, 2 * std::ssize(ids[world.rank()]));
      EXPECT_EQ(after.dropped, 2 * std::ranges::count(ids[world.rank()], no_expert));
    });
  }
}

#if HMOE_TEST_CUDA
TEST_F(Trips, AStepOf128TokensOnOneNodeIsAFewLaunches) {
  constexpr int ranks = 2;
  for (const sizing sizes : {sizing::exact, sizing::fixed}) {
    layer_case layer = small_layer({}, ranks);
    layer.tokens.assign(ranks, 128);
    layer.options = {.experts = 256, .top_k = 8, .hidden = 8, .max_tokens = 128, .sizing = sizes};
    on_ranks(ranks, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, layer.options);
      if (!moe.why_no_windows().empty()) GTEST_SKIP() << moe.why_no_windows();
      for (const auto& [way, most] :
           {std::pair{path::direct, 4}, {path::tokens, 4}, {path::shared, 4}, {path::planned, 7}}) {
        step_on_its_path(exec, moe, layer.on(way));
        const std::int64_t before = backend_of(exec).launches();
        step_on_its_path(exec, moe, layer.on(way));
        EXPECT_LE(backend_of(exec).launches() - before, most) << layer.on(way).describe();
      }
    });
  }
}
#endif

}  // namespace
}  // namespace hmoe::test
