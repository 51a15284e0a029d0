// Misuse that is refused by name, limits, and running out of memory.
#include <sys/mman.h>

#include <limits>

#include "faults/scene.hpp"

namespace hmoe::test {
namespace {

class Refusal : public on_device {
 protected:
  layer_case layer = small_layer({}, 1);
};

TEST_F(Refusal, MemoryOfTheWrongKind) {
  const executor exec = make_executor();
  auto moe = make_dispatcher<float>(exec, layer.options);
  const round_trip trip(exec, layer, 0);
  const plan made = moe.plan(trip.inputs.chosen());
  // To the host, device memory is an address that it cannot read; to a GPU, this is host memory.
  constexpr std::size_t bytes = 4096;
  void* const foreign = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const char* const said = on_gpu ? "tokens is host memory" : "tokens is not host memory";
  EXPECT_TRUE(
      refuses({said, "_executor"}, [&] { moe.dispatch(made, {static_cast<float*>(foreign), 24, 8}); }));
  munmap(foreign, bytes);
  trip.check(moe);
}

TEST_F(Refusal, OverlapsAndStalePlansAndInboxes) {
  const executor exec = make_executor();
  auto moe = make_dispatcher<float>(exec, layer.options);
  auto other = make_dispatcher<float>(exec, layer.options);
  const round_trip trip(exec, layer, 0);
  const matrix_view<float> x = trip.inputs.x.view();
  const plan made = moe.plan(trip.inputs.chosen());
  EXPECT_TRUE(refuses({"the plan is stale", "another dispatcher"}, [&] { other.dispatch(made, x); }));
  EXPECT_TRUE(refuses({"the plan is stale", "empty"}, [&] { moe.dispatch(plan(), x); }));

  const matrix_view<float> let_go = moe.dispatch(made, x).rows();
  EXPECT_TRUE(refuses({"stale", "inbox that was let go"}, [&] { moe.dispatch(made, let_go.slice(0, 24)); }));
  const inbox<float> first = moe.dispatch(made, x);
  EXPECT_TRUE(refuses({"rows and output overlap"},
                      [&] { moe.combine(made, first.rows(), first.rows().slice(1, 24)); }));
  {
    const inbox<float> second = moe.dispatch(made, x), third = moe.dispatch(made, x);
    EXPECT_TRUE(
        refuses({"all 3 inboxes are in use", "raise the inboxes option"}, [&] { moe.dispatch(made, x); }));
  }
  EXPECT_TRUE(refuses({"raise max_row_bytes"}, [&] { moe.lease(made, 1000); }));
  trip.check(moe);
}

TEST_F(Refusal, AWorkspaceThatIsTooSmallOnOneRank) {
  layer = small_layer({.topology = topology::from_sizes({1, 1})}, 2);

  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    const std::int64_t needed =
        workspace_bytes<float>(layer.options, layer.options.exchange.topology, world.rank()).workspace;
    const array<std::byte> space(exec, needed);
    dispatcher_options options = layer.options;
    options.workspace = space.view().slice(0, world.rank() == 1 ? 100 : needed);
    EXPECT_TRUE(refuses({"on rank 1", "the workspace is too small: it has 100 bytes", "workspace_bytes"},
                        [&] { make_dispatcher<float>(exec, world, options); }));
    options.workspace = space.view();
    auto moe = make_dispatcher<float>(exec, world, options);
    round_trip(exec, layer, world.rank()).check(moe);
  });
}

TEST_F(Refusal, SizesPastTheLimits) {
  using options = dispatcher_options;
  const executor exec = make_executor();
  for (const auto& [name, field] : {std::pair{"experts is ", &options::experts},
                                    {"top_k is ", &options::top_k},
                                    {"hidden is ", &options::hidden},
                                    {"max_tokens is ", &options::max_tokens},
                                    {"row_alignment is ", &options::row_alignment},
                                    {"rows_per_expert is ", &options::rows_per_expert},
                                    {"max_inbox_rows is ", &options::max_inbox_rows},
                                    {"max_row_bytes is ", &options::max_row_bytes}}) {
    for (const std::int64_t value :
         {std::int64_t{-1}, limits::rows + 1, std::numeric_limits<std::int64_t>::max()}) {
      options given = layer.options;
      given.*field = value;
      EXPECT_TRUE(refuses({detail::text(name, value), "it must be from"},
                          [&] { make_dispatcher<float>(exec, given); }));
    }
  }
  EXPECT_TRUE(refuses({"65536"}, [] { topology::from_sizes({40000, 40000}); }));
  for (const double seconds : {0.0, 1e18, std::nan("")}) {
    layer.options.exchange.timeout = detail::time_span(seconds);
    EXPECT_TRUE(refuses({"timeout is"}, [&] { make_dispatcher<float>(exec, layer.options); }));
  }
}

TEST_F(Refusal, TheLargestSizesTogetherRunOutOfMemoryOnEveryRank) {
  const dispatcher_options largest{.experts = 4,
                                   .top_k = limits::top_k,
                                   .hidden = limits::width,
                                   .max_tokens = limits::rows / limits::top_k / 2,
                                   .max_inbox_rows = limits::rows,
                                   .inboxes = 1024};
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    EXPECT_TRUE(fails_with(errc::out_of_memory, {"asked for ", "max_inbox_rows"},
                           [&] { make_dispatcher<float>(exec, world, largest); }));
    dispatcher_options too_many = largest;
    too_many.max_tokens *= 2;
    EXPECT_TRUE(refuses({"a rank may be sent", "past the limit"},
                        [&] { make_dispatcher<float>(exec, world, too_many); }));
  });
}

TEST_F(Refusal, EachAllocationMayFailOnOneRank) {
  layer = small_layer({.algorithm = algorithm::leader, .topology = topology::from_sizes({2, 1})}, 3);
  std::atomic<bool> ran_out = true;
  int fatal = 0;
  for (; ran_out && !HasFailure(); fatal += on_gpu ? 3 : 1) {
    std::array<std::optional<error>, 3> failures;
    on_ranks(3, [&](const executor& exec, thread_transport& world) {
      failing_memory memory(backend_of(exec).memory(),
                            world.rank() == 1 ? fatal : std::numeric_limits<int>::max());
      const round_trip trip(exec, layer, world.rank());
      try {
        auto moe = make_dispatcher<float>(with_memory(exec, &memory), world, layer.options);
        const plan held = moe.plan(trip.inputs.chosen());  // so that the next plan allocates
        trip.check(moe);
      } catch (const error& failure) {
        failures.at(world.rank()) = failure;
      }
      if (world.rank() == 1) ran_out = memory.failed();
    });
    for (const std::optional<error>& failure : failures) {
      ASSERT_EQ(failure.has_value(), ran_out) << "allocation " << fatal;
      if (!failure) continue;
      EXPECT_TRUE(mentions(failure->what(), {"rank 1 (node 0)", "out of memory: asked for ", " bytes for "}));
      EXPECT_EQ(failures[1]->code(), errc::out_of_memory);
    }
  }
  EXPECT_GT(fatal, 3) << "the workspace and two plans, at least";
}

}  // namespace
}  // namespace hmoe::test
