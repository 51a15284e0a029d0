// A rank is lost, or its transport fails, at each stage of each call of each algorithm.
#include <array>

#include "faults/scene.hpp"

namespace hmoe::test {
namespace {

constexpr int stage_ranks = 4;

/// Every kind of collective call, on one rank's buffers, which outlive the objects.
class every_call {
 public:
  static constexpr std::array names{"construction",
                                    "plan",
                                    "dispatch",
                                    "combine",
                                    "combine_backward",
                                    "move_experts",
                                    "all_to_all",
                                    "all_to_all_v",
                                    "dispatch with a routing",
                                    "combine"};

  every_call(const executor& exec, const layer_case& layer, int rank)
      : exec_(exec),
        options_(layer.options),
        trip_(exec, layer, rank),
        weights_gradient_(exec, options_.max_tokens * options_.top_k),
        from_(exec, std::vector(stage_ranks, static_cast<float>(rank))),
        to_(exec, stage_ranks) {}

  /// Calls `enter(i)` before the call that `names[i]` names, and once more before a last barrier.
  template <class Enter>
  void run(tapped_transport& world, const Enter& enter) const {
    int index = 0;
    enter(index++);
    auto moe = make_dispatcher<float>(exec_, world, options_);
    auto comm = make_communicator(exec_, world, options_.exchange);
    const auto next = [&] {
      moe.synchronize();
      comm.synchronize();
      enter(index++);
    };
    next();
    const plan made = moe.plan(trip_.inputs.chosen());
    next();
    const inbox<float> arrived = moe.dispatch(made, trip_.inputs.x.view());
    next();
    moe.begin_combine(made, arrived.rows(), trip_.output.view()).wait();
    trip_.expect_output(moe);
    next();
    moe.combine_backward(made, trip_.inputs.x.view(), arrived.rows(),
                         weights_gradient_.matrix(options_.top_k));
    next();
    const placement everywhere(stage_ranks, std::vector(stage_ranks, std::vector<std::int32_t>{0, 1, 2, 3}));
    moe.move_experts(moe.placement(), from_.matrix(1).slice(0, 1), everywhere, to_.matrix(1));
    moe.synchronize();
    expect_each_ranks_number();
    next();
    comm.all_to_all(from_.view(), to_.view());
    comm.synchronize();
    expect_each_ranks_number();
    next();
    const std::vector<std::int64_t> ones(stage_ranks, 1);
    std::vector<std::int64_t> counts(stage_ranks);
    comm.all_to_all_v(from_.view(), ones, to_.view(), counts);
    comm.synchronize();
    expect_each_ranks_number();
    next();
    const inbox<float> direct = moe.dispatch(trip_.inputs.chosen(), trip_.inputs.x.view());
    next();
    moe.combine(direct.plan(), direct.rows(), trip_.output.view());
    trip_.expect_output(moe);
    next();
    comm.barrier();
  }

 private:
  void expect_each_ranks_number() const {
    EXPECT_EQ(to_.read(), (std::vector<float>{0, 1, 2, 3}));
    upload(exec_, to_.data(), std::vector<float>(stage_ranks, -1));
  }

  const executor& exec_;
  dispatcher_options options_;
  round_trip trip_;
  array<float> weights_gradient_, from_, to_;
};

struct stage_of_call {
  static constexpr int on_entry = -1;
  static constexpr int in_first_wait = -2;  // it has posted its messages, or entered the barrier

  layer_case layer;
  int victim = 0;
  int call = 0;
  int batch = 0;  // of the victim's in this call, before which the fault comes; or one of the above

  std::string describe() const {
    return detail::text(layer.describe(), "; rank ", victim, " in ", every_call::names.at(call), " at batch ",
                        batch);
  }
};

/// A run with no fault counts the victim's batches.
void add_stages(const exchange_options& exchange, int victim, int first_call, int last_call,
                std::vector<stage_of_call>& stages) {
  const layer_case layer = small_layer(exchange, stage_ranks);
  stage_of_call found{layer, victim};
  found.layer.options.exchange.timeout = short_timeout;
  on_ranks(stage_ranks, [&](const executor& exec, thread_transport& inner) {
    const auto note = [&](int batch) {
      found.batch = batch;
      if (first_call <= found.call && found.call <= last_call) stages.push_back(found);
    };
    tapped_transport world(inner);
    if (world.rank() == victim) world.before_start = [&](const batch&) { note(found.batch + 1); };
    every_call(exec, layer, world.rank()).run(world, [&](int call) {
      if (world.rank() != victim) return;
      found.call = call;
      note(stage_of_call::in_first_wait);
      note(stage_of_call::on_entry);
    });
  });
}

/// Rank 2 leads its node; rank 1 does not.
const std::vector<stage_of_call>& every_stage() {
  static const std::vector<stage_of_call> stages = [] {
    constexpr int last = every_call::names.size() - 1;
    const topology two_nodes = topology::from_sizes({2, 2});
    std::vector<stage_of_call> all;
    add_stages({.topology = topology::from_sizes({stage_ranks})}, 1, 1, last, all);
    add_stages({.topology = two_nodes}, 2, 0, 0, all);
    for (const bool windows : {true, false}) {
      for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail})
        add_stages({.algorithm = scheme, .topology = two_nodes, .windows = windows}, 2, 1, last, all);
      add_stages({.algorithm = algorithm::leader, .topology = two_nodes, .windows = windows}, 1, 1, last,
                 all);
    }
    return all;
  }();
  return stages;
}

/// The victim calls `suffer()` at the stage.
template <class Suffer>
void play_stage(scene& stage, const stage_of_call& where, bool late_messages, const Suffer& suffer) {
  on_ranks(stage_ranks, [&](const executor& exec, thread_transport& inner) {
    tapped_transport world(inner);
    const bool victim = world.rank() == where.victim;
    int call = 0;
    int batches = 0;
    const auto reach = [&](int batch) {
      if (victim && call == where.call && batch == where.batch && !stage.struck()) suffer();
    };
    world.before_start = [&](const batch&) { reach(batches++); };
    world.in_long_wait = [&] { reach(stage_of_call::in_first_wait); };
    const every_call calls(exec, where.layer, world.rank());
    stage.play(world, late_messages, [&] {
      calls.run(world, [&](int next) {
        call = next;
        batches = 0;
        reach(stage_of_call::on_entry);
        if (!victim && call == where.call && where.batch == stage_of_call::in_first_wait)
          detail::poll_for(short_timeout, [&] { return stage.struck(); });
      });
    });
  });
}

using EveryStage = on_device;

TEST_F(EveryStage, ALostRankIsNamedInTime) {
  // Scenes that shared a GPU would hold each other up, so there a sample runs, one at a time.
  constexpr int every = on_gpu ? 53 : 1;
  many_at_once(std::ssize(every_stage()) / every, on_gpu ? 1 : 32, [](std::int64_t index) {
    const stage_of_call& where = every_stage()[index * every + every / 8];
    SCOPED_TRACE(where.describe());
    std::optional<scene> played;
    for (int take = 0; take < takes && (!played || played->off_schedule()); ++take)
      play_stage(played.emplace(stage_ranks, where.victim), where, index % 2 == 0, [&] { played->freeze(); });
    const scene& stage = *played;
    stage.expect_blame(where.layer.options.exchange.topology);
    EXPECT_TRUE(
        fails_with(errc::timeout, {"because rank"}, [&] { stage.endings()[where.victim].rethrow(); }));
    std::string said;
    for (const ending& end : stage.endings()) said += end.failure ? end.failure->what() : "";
    EXPECT_TRUE(mentions(said, {detail::text(" in ", every_call::names.at(where.call))}));
  });
  RecordProperty("stages", static_cast<int>(every_stage().size()));
}

TEST_F(EveryStage, AFailingTransportIsQuotedOnEveryRank) {
  constexpr int every = on_gpu ? 17 : (sanitized ? 5 : 1);
  many_at_once(std::ssize(every_stage()) / every, on_gpu ? 1 : 2, [](std::int64_t index) {
    stage_of_call where = every_stage()[index * every];
    if (where.batch == stage_of_call::on_entry) return;
    SCOPED_TRACE(where.describe());
    where.layer.options.exchange.timeout = detail::default_timeout;  // nobody should wait for it
    scene stage(stage_ranks, where.victim);
    play_stage(stage, where, true, [&] {
      stage.strike();
      throw std::runtime_error("the cable broke.");
    });
    const std::string said = detail::text(stage.name(where.layer.options.exchange.topology), " failed in ",
                                          every_call::names.at(where.call), ": the cable broke.");
    stage.expect_survivors_fail(errc::backend, {said});
    EXPECT_TRUE(fails_with(errc::backend, {said}, [&] { stage.endings()[where.victim].rethrow(); }));
  });
}

}  // namespace
}  // namespace hmoe::test
