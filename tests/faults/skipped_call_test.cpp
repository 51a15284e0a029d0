// One rank refuses a call and goes on to its next, which must not pass for the one that the others are in.
#include "faults/scene.hpp"

namespace hmoe::test {
namespace {

using SkippedCall = on_device;

/// `call(exec, communicator, dispatcher, bad)` gives a bad argument if `bad` is set.
template <class Call>
void expect_refusal_to_count(const Call& call) {
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    auto comm = make_communicator(exec, world);
    dispatcher_options options = small_layer({}, 2).options;
    options.inboxes = pipeline_inboxes;
    auto moe = make_dispatcher<float>(exec, world, options);
    const auto step = [&](bool bad) {
      call(exec, comm, moe, bad);
      comm.synchronize();
      moe.synchronize();
    };
    EXPECT_TRUE(refuses({}, [&] { step(true); }));
    step(false);
    if (world.rank() == 1) {
      EXPECT_TRUE(refuses({}, [&] { step(true); }));
    }
    EXPECT_TRUE(fails_with(errc::out_of_order, {"after refusing", "on rank 1"}, [&] { step(false); }));
  });
}

TEST_F(SkippedCall, FailsTheNextExchange) {
  expect_refusal_to_count([](const executor& exec, auto& comm, auto& /*moe*/, bool bad) {
    const array<float> from(exec, 2), to(exec, bad ? 3 : 2);
    comm.all_to_all(from.view(), to.view());
    comm.synchronize();
  });
  expect_refusal_to_count([](const executor& exec, auto& comm, auto& /*moe*/, bool bad) {
    const array<float> from(exec, 1), to(exec, bad ? 3 : 2);
    comm.all_gather(from.view(), to.view());
    comm.synchronize();
  });
}

TEST_F(SkippedCall, FailsTheNextMoveOfExperts) {
  expect_refusal_to_count([](const executor& exec, auto& /*comm*/, auto& moe, bool bad) {
    const array<float> from(exec, 1), to(exec, bad ? 2 : 1);
    moe.move_experts(moe.placement(), from.matrix(1), placement(2, {{1}, {0}}), to.matrix(1));
    moe.synchronize();
  });
}

TEST_F(SkippedCall, FailsTheNextCallAlongTheSamePlan) {
  std::array<plan, 2> plans;
  expect_refusal_to_count([&](const executor& exec, auto& /*comm*/, auto& moe, bool bad) {
    const layer_case layer = small_layer({}, 2);
    const layer_inputs<float> inputs(exec, layer, moe.rank());
    if (moe.counters().choices == 0) plans.at(moe.rank()) = moe.plan(inputs.chosen());
    moe.dispatch(plans.at(moe.rank()), inputs.x.view().slice(0, layer.tokens[0] - (bad ? 1 : 0)));
    moe.synchronize();
  });
}

TEST_F(SkippedCall, FailsTheNextPipeline) {
  expect_refusal_to_count([](const executor& exec, auto& /*comm*/, auto& moe, bool bad) {
    const layer_case layer = small_layer({}, 2);
    const round_trip trip(exec, layer, moe.rank());
    std::array<plan, 1> parts;
    forward_parts(moe, trip.inputs.chosen(), parts, trip.inputs.x.view(),
                  trip.output.view().slice(0, layer.tokens[0] - (bad ? 1 : 0)),
                  [](int /*part*/, const auto& /*input*/, matrix_view<float> /*output*/) {});
    moe.synchronize();
  });
}

TEST_F(SkippedCall, FailsTheNextCollectiveRoutingCall) {
  expect_refusal_to_count([](const executor& exec, auto& comm, auto& /*moe*/, bool bad) {
    const array<std::int32_t> loads(exec, 2);
    const array<float> bias(exec, bad ? 3 : 2);
    update_bias(comm, loads.view(), 1, bias.view());
    comm.synchronize();
  });
}

}  // namespace
}  // namespace hmoe::test
