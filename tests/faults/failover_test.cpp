// Ranks are lost at each stage of a step, and the survivors repeat it.
#include "faults/scene.hpp"
#include "support/memory_in_use.hpp"
#include "support/served_layer.hpp"

namespace hmoe::test {
namespace {

constexpr int serving_ranks = 4;

struct loss {
  static constexpr int on_entry = -1;
  static constexpr int in_first_wait = -2;
  static constexpr int never = -1;

  serving_path way;
  exchange_options exchange;
  std::vector<int> victims;  // the first is lost at the stage, and the others with it
  int call = never;          // the wait for work is 0, and the step's calls follow
  int batch = on_entry;      // of the victim's in this call, before which it is lost; or one of the above
  bool silent = true;        // or else its transport throws

  std::string describe() const {
    return detail::text("path ", static_cast<int>(way.calls), way.split ? " split, " : ", ",
                        name_of(exchange.algorithm), " on ", exchange.topology.nodes(), " nodes, windows ",
                        exchange.windows, ", ", victims.size(), " lost from rank ", victims[0], " in call ",
                        call, " at batch ", batch);
  }
};

/// Plays one loss. The test stands in for the launcher, which says who is left and gives them a transport.
class failover {
 public:
  explicit failover(loss what) : loss_(std::move(what)) {
    loss_.exchange.timeout =
        loss_.silent && loss_.call != loss::never ? short_timeout : detail::default_timeout;
    on_ranks(serving_ranks, [&](const executor& exec, thread_transport& world) { play(exec, world); });
  }

  /// The first victim's stages, up to the loss.
  const std::vector<loss>& stages() const { return stages_; }
  /// On an overloaded machine, a healthy rank may miss a deadline or a roll call.
  bool all_named_the_victims() const { return named_ == std::ssize(survivors_); }

 private:
  /// Keeps the ranks of many scenes from spinning through their deadlines.
  static constexpr std::chrono::milliseconds gentle_poll{10};

  void play(const executor& exec, thread_transport& inner) {
    const int rank = inner.rank();
    served_layer layer(exec, loss_.way.client_of(rank), table_.experts_of(rank));
    std::vector<float> whole_jobs;
    const bool victim = std::ranges::count(loss_.victims, rank) > 0;
    const std::optional<error> failure = serve(exec, inner, layer, victim, whole_jobs);
    if (victim || loss_.call == loss::never) return;
    const std::unique_ptr<std::latch, void (*)(std::latch*)> at_end(
        &recovered_, [](std::latch* all) { all->count_down(); });
    ASSERT_TRUE(failure.has_value());
    if (struck_ && failure->suspects() == loss_.victims) ++named_;

    exchange_options exchange = loss_.exchange;
    exchange.topology = topology_without(exchange.topology, loss_.victims);
    exchange.timeout = detail::default_timeout;
    const auto lost_below = std::ranges::count_if(loss_.victims, [&](int lost) { return lost < rank; });
    auto moe = make_dispatcher<float>(exec, survivors_[rank - lost_below],
                                      served_layer::options(exchange, loss_.way));
    moe.set_placement(placement_without(table_, loss_.victims));
    const std::vector<float> repeated = layer.step(moe, loss_.way);
    layer.expect_near_definition(repeated);
    if (!whole_jobs.empty() && loss_.way.repeats_bits()) {
      EXPECT_EQ(repeated, whole_jobs);
    }
  }

  /// A good step, and then the one with the loss.
  std::optional<error> serve(const executor& exec, thread_transport& inner, const served_layer& layer,
                             bool victim, std::vector<float>& first_output) {
    const bool first_victim = inner.rank() == loss_.victims[0];
    loss at = loss_;
    at.call = loss::never;
    int batches = 0;
    const auto reach = [&](int batch) {
      if (first_victim && at.call != loss::never) {
        at.batch = batch;
        if (batch != loss::in_first_wait) stages_.push_back(at);
        if (at.call == loss_.call && batch == loss_.batch) struck_ = true;
      }
      if (victim && struck_ && !loss_.silent) throw error(errc::backend, "the cable broke.");
      if (victim && struck_) recovered_.wait();
    };
    const auto enter = [&] {
      ++at.call;
      batches = 0;
      reach(loss::on_entry);
      if (!first_victim && at.call == loss_.call && loss_.batch == loss::in_first_wait)
        detail::poll_for(short_timeout / 2, [&] { return struck_.load(); });
    };
    tapped_transport world(inner);
    world.before_start = [&](const batch&) { reach(batches++); };
    world.in_long_wait = [&] {
      reach(loss::in_first_wait);
      if (struck_ && loss_.silent) std::this_thread::sleep_for(gentle_poll);
    };
    bool lined_up = false;
    try {
      ready_.wait();
      work_signal signal(world, loss_.exchange);
      auto moe = make_dispatcher<float>(exec, world, served_layer::options(loss_.exchange, loss_.way));
      moe.set_placement(table_);
      first_output = layer.step(moe, loss_.way);
      lined_up = true;
      warm_.wait();
      enter();
      signal.wait(world.rank() == 0 ? 1 : 0);
      layer.step(moe, loss_.way, enter);
      // A rank whose own part is over hears of the loss here, and one that no stage has struck is lost here.
      if (first_victim && loss_.call != loss::never) struck_ = true;
      at.call = loss::never;
      signal.wait(world.rank() == 0 ? 1 : 0);
    } catch (const error& failure) {
      if (!lined_up) warm_.wait();
      return failure;
    }
    return std::nullopt;
  }

  loss loss_;
  placement table_ = served_layer::replicated(loss_.exchange.topology);
  std::vector<thread_transport> survivors_ =
      thread_transport::make_group(serving_ranks - static_cast<int>(loss_.victims.size()));
  starting_line ready_{serving_ranks};
  starting_line warm_{serving_ranks};
  std::latch recovered_{std::ssize(survivors_)};
  std::atomic<bool> struck_ = false;
  std::atomic<int> named_ = 0;
  std::vector<loss> stages_;
};

/// A run with no loss finds the stages.
void add_losses(const loss& healthy, std::vector<loss>& all) {
  const failover dry(healthy);
  for (loss stage : dry.stages()) {
    all.push_back(stage);
    if (std::exchange(stage.batch, loss::in_first_wait) == loss::on_entry) all.push_back(stage);
  }
}

void play_losses(const std::vector<loss>& all, int on_gpu_count) {
  // Scenes that shared a GPU would hold each other up, so there a sample runs, one at a time.
  const std::int64_t count = on_gpu ? std::min<std::int64_t>(on_gpu_count, std::ssize(all)) : std::ssize(all);
  many_at_once(count, on_gpu ? 1 : (sanitized ? 24 : 64), [&](std::int64_t index) {
    const loss& what = all[(2 * index + 1) * std::ssize(all) / (2 * count)];
    SCOPED_TRACE(what.describe());
    bool named = false;
    for (int take = 0; take < takes && !named; ++take) named = failover(what).all_named_the_victims();
    EXPECT_TRUE(named);
  });
  testing::Test::RecordProperty("losses", static_cast<int>(count));
}

/// Rank 2 leads its node.
std::vector<loss> losses_of_a_rank() {
  const topology two_nodes = topology::from_sizes({2, 2});
  const exchange_options rail{.algorithm = algorithm::rail, .topology = two_nodes};
  std::vector<loss> all;
  for (const dispatch_path calls : serving_calls) {
    add_losses({{calls}, {.topology = topology::from_sizes({serving_ranks})}, {1}}, all);
    add_losses({{calls}, rail, {3}}, all);
    add_losses({{calls}, {.algorithm = algorithm::flat, .topology = two_nodes, .windows = false}, {1}}, all);
  }
  for (const dispatch_path calls : {dispatch_path::planned, dispatch_path::direct})
    add_losses({{calls, true}, rail, {1}}, all);
  add_losses({{}, {.algorithm = algorithm::leader, .topology = two_nodes}, {2}}, all);
  return all;
}

std::vector<loss> losses_of_a_node() {
  std::vector<loss> all;
  for (const dispatch_path calls : serving_calls) {
    const algorithm scheme = calls == dispatch_path::planned ? algorithm::leader : algorithm::rail;
    add_losses({{calls}, {.algorithm = scheme, .topology = topology::from_sizes({2, 2})}, {2, 3}}, all);
  }
  return all;
}

void expect_memory_back(int rounds, bool silent) {
  std::vector<loss> stages;
  for (const dispatch_path calls : serving_calls) {
    for (const bool windows : {true, false})
      add_losses({{calls}, {.topology = topology::from_sizes({2, 2}), .windows = windows}, {1}}, stages);
  }
  // Only inside a call does a transport that throws tell the others.
  if (!silent) std::erase_if(stages, [](const loss& stage) { return stage.batch < 0; });
  std::vector<std::int64_t> in_use(rounds);
  for (int round = 0; round < rounds; ++round) {
    loss what = stages[round * stages.size() / rounds];
    what.silent = silent;
    EXPECT_TRUE(failover(what).all_named_the_victims()) << what.describe();
    in_use[round] = memory_in_use();
  }
  expect_no_growth(in_use);
}

using Failover = on_device;

TEST_F(Failover, SurvivorsRepeatTheStepWhereverARankIsLost) { play_losses(losses_of_a_rank(), 2); }

TEST_F(Failover, SurvivorsRepeatTheStepWhereverANodeIsLost) { play_losses(losses_of_a_node(), 1); }

TEST_F(Failover, MemoryComesBack) {
  if (sanitized) GTEST_SKIP() << "a sanitizer has its own heap";
  if (share_a_gpu(most_ranks)) GTEST_SKIP() << "with few GPUs, memory is freed only when a test ends";
  expect_memory_back(on_gpu ? 6 : 50, false);
}

// These wait out a deadline for each loss, and so take minutes: `.ci/run failover` runs them.
// The first is in parts, so that several processes can share it.
class FailoverPart : public on_device, public testing::WithParamInterface<int> {};
constexpr int failover_parts = 4;
INSTANTIATE_TEST_SUITE_P(, FailoverPart, testing::Range(0, failover_parts));

TEST_P(FailoverPart, DISABLED_EveryStageRunsOnAGpuToo) {
  std::vector<loss> all = losses_of_a_rank(), part;
  std::ranges::copy(losses_of_a_node(), std::back_inserter(all));
  for (std::size_t i = GetParam(); i < all.size(); i += failover_parts) part.push_back(all[i]);
  play_losses(part, INT32_MAX);
}

TEST_F(Failover, DISABLED_MemoryComesBackFromFiftySilentLosses) { expect_memory_back(50, true); }

TEST_F(Failover, SurvivorsRestoreReplicasAndTakeInANewRank) {
  const topology nodes = topology::from_sizes({2, 2});
  const topology three = topology_without(nodes, {3});
  const placement left = placement_without(served_layer::replicated(nodes), {3});
  const placement restored = rebalanced_placement(served_layer::loads(), three, left, {.min_replicas = 2});
  const placement joined = placement_with(restored, 1);
  const placement whole = rebalanced_placement(served_layer::loads(), nodes, joined,
                                               {.slots = 2 * served_layer::experts, .min_replicas = 2});
  std::vector<thread_transport> survivors = thread_transport::make_group(three.ranks());
  on_ranks(serving_ranks, [&](const executor& exec, thread_transport& world) {
    const int rank = world.rank();
    served_layer layer(exec, rank, placement_with(left, 1).experts_of(rank));
    std::vector<float> before;
    if (rank < three.ranks()) {
      auto moe = make_dispatcher<float>(exec, survivors[rank], served_layer::options({.topology = three}));
      layer.move_weights(moe, left, restored);
      before = layer.step(moe, {});
    }
    auto moe = make_dispatcher<float>(exec, world, served_layer::options({.topology = nodes}));
    layer.move_weights(moe, joined, whole);
    const std::vector<float> after = layer.step(moe, {});
    layer.expect_near_definition(after);
    EXPECT_TRUE(before.empty() || before == after);
  });
  EXPECT_NO_THROW(placement_without(restored, {0, 1}));
  EXPECT_NO_THROW(placement_without(whole, {0, 1}));
}

}  // namespace
}  // namespace hmoe::test
