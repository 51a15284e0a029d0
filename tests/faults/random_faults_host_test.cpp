// Random layers, layouts and faults. Whatever a call returns without an error must match the oracle.
#include <limits>

#include "faults/scene.hpp"

namespace hmoe::test {
namespace {

enum class mishap : std::uint8_t {
  jitter,
  broken_transport,
  out_of_memory,
  other_options,
  bad_id,
  // These wait for the deadline, or may.
  freeze,
  walk_away,
  extra_call,
};

class random_scene {
 public:
  random_scene(std::uint64_t seed, mishap kind)
      : kind_(kind),
        layer_(random_layer(seed, 2 + static_cast<int>(detail::mix(seed, 0) % 5))),
        victim_(static_cast<int>(detail::mix(seed, 1) % layer_.ranks())),
        stage_(layer_.ranks(), victim_) {
    if (kind >= mishap::freeze) layer_.options.exchange.timeout = short_timeout;
  }

  /// Returns false, having judged nothing, if it timed out early and may be played again.
  bool check(bool last_take) {
    SCOPED_TRACE(detail::text(layer_.describe(), ", mishap ", static_cast<int>(kind_), " on rank ", victim_));
    run_thread_ranks(layer_.ranks(), [&](thread_transport& inner) {
      tapped_transport world(inner);
      world.offered.matches_tags = draw(2, 4) != 0;
      world.offered.any_thread = draw(3, 4) != 0;
      const bool starved = world.rank() == victim_ && kind_ == mishap::out_of_memory;
      failing_memory memory(std::pmr::new_delete_resource(),
                            starved ? draw(4, 4) : std::numeric_limits<int>::max());
      std::mt19937_64 random(layer_.seed + world.rank());
      // Most of the first batches are construction's, so a fault skips them three times in four.
      int batches_left = draw(5, 4) == 0 ? draw(6, 30) : -1;
      world.before_start = [&](const batch&) {
        if (kind_ == mishap::jitter && random() % 16 == 0)
          std::this_thread::sleep_for(detail::shortest_sleep);
        if (world.rank() == victim_ && batches_left-- == 0) suffer();
      };
      stage_.play(world, false, [&] { run_rank(world, memory, batches_left); });
      if (memory.failed()) ran_out_ = true;
    });
    if (!last_take && stage_.off_schedule()) return false;
    judge();
    return true;
  }

 private:
  int draw(int what, int bound) const { return static_cast<int>(detail::mix(layer_.seed, what) % bound); }

  void suffer() {
    if (kind_ == mishap::freeze) stage_.freeze();
    if (kind_ != mishap::broken_transport) return;
    stage_.strike();
    throw std::runtime_error("the cable broke.");
  }

  void run_rank(tapped_transport& world, failing_memory& memory, int& batches_left) {
    const executor exec;
    const bool victim = world.rank() == victim_;
    const layer_inputs<float> inputs(exec, layer_, world.rank());
    if (kind_ == mishap::other_options) {
      dispatcher_options options = layer_.options;
      options.hidden += victim ? 1 : 0;
      EXPECT_TRUE(
          fails_with(errc::disagreement, {"hidden"}, [&] { make_dispatcher<float>(exec, world, options); }));
    }
    auto moe = make_dispatcher<float>(with_memory(exec, &memory), world, layer_.options);
    if (batches_left < 0) batches_left = draw(7, 12);
    if (kind_ == mishap::bad_id) plan_a_bad_id(moe);
    if (victim && (kind_ == mishap::walk_away || kind_ == mishap::extra_call)) stage_.strike();
    if (victim && kind_ == mishap::walk_away) return;
    if (victim && kind_ == mishap::extra_call) moe.plan(inputs.chosen());
    if (kind_ == mishap::extra_call) {
      const plan made = moe.plan(inputs.chosen());
      moe.dispatch(made, inputs.x.view());
    }
    layer_check<float>(exec, moe, layer_).run();
    batches_left = -1;
    if (victim && kind_ == mishap::freeze) stage_.freeze();
    moe.plan(inputs.chosen());  // needs every rank, so none ends unaware
  }

  void plan_a_bad_id(float_dispatcher& moe) const {
    const std::int64_t tokens = moe.rank() == victim_ ? 1 : 0;
    std::vector<std::int32_t> ids(layer_.k(), static_cast<std::int32_t>(layer_.options.experts));
    std::vector<float> weights(layer_.k());
    EXPECT_TRUE(refuses({stage_.name(moe.topology())}, [&] {
      moe.plan(routing{{ids.data(), tokens, layer_.k()}, {weights.data(), tokens, layer_.k()}});
      moe.synchronize();
    }));
  }

  void judge() const {
    const topology& nodes = layer_.options.exchange.topology;
    if (kind_ == mishap::freeze || kind_ == mishap::walk_away) {
      stage_.expect_blame(nodes);
    } else if (kind_ == mishap::extra_call) {
      stage_.expect_survivors_fail(errc::out_of_order, {"which call comes next"});
    } else if (stage_.struck()) {
      stage_.expect_survivors_fail(errc::backend, {stage_.name(nodes) + " failed in ", "the cable broke."});
    } else {
      for (const ending& end : stage_.endings()) {
        const std::string said = end.failure ? end.failure->what() : "";
        if (ran_out_) {
          EXPECT_TRUE(mentions(said, {stage_.name(nodes), "out of memory"}));
        } else {
          EXPECT_EQ(said, "");
        }
      }
    }
  }

  mishap kind_;
  layer_case layer_;
  int victim_;
  scene stage_;
  std::atomic<bool> ran_out_ = false;
};

TEST(RandomFaults, TwoThousandLayersEndAsTheyShould) {
  constexpr int quick_cases = 1800;
  constexpr int slow_cases = 200;
  constexpr int quick_kinds = static_cast<int>(mishap::freeze);
  constexpr std::array slow_kinds{mishap::freeze, mishap::freeze, mishap::walk_away, mishap::extra_call};
  many_at_once(quick_cases, 2, [](std::int64_t seed) {
    random_scene(seed, static_cast<mishap>(seed % quick_kinds)).check(true);
  });
  many_at_once(slow_cases, 20, [&](std::int64_t index) {
    const mishap kind = slow_kinds.at(index % slow_kinds.size());
    for (int take = 1; !random_scene(quick_cases + index, kind).check(take == takes);) ++take;
  });
}

}  // namespace
}  // namespace hmoe::test
