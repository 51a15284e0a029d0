// Several objects on one transport, with split calls in flight.
#pragma once

#include "support/small_layer.hpp"

namespace hmoe::test {

/// The two transports are the same ranks, and usually the same object.
template <class First, class Second>
void check_shared_order(const executor& exec, First& world, Second& other_world,
                        const exchange_options& exchange) {
  const int rank = world.rank();
  layer_case layer = small_layer(exchange, world.size());
  layer.options.inboxes = pipeline_inboxes;
  layer_case other_layer = small_layer(exchange, world.size(), 12);
  other_layer.seed = layer.seed + 1;
  const round_trip trip(exec, layer, rank), other_trip(exec, other_layer, rank);
  const round_trip pipelined(exec, layer, rank);
  const array<std::int32_t> counts(exec, layer.options.experts);
  std::vector<std::int32_t> expected_counts(layer.options.experts);
  for (int source = 0; source < world.size(); ++source) {
    for (int choice = 0; choice < layer.tokens[source] * layer.k(); ++choice) {
      const std::int32_t id = layer.id(source, choice / layer.k(), choice % layer.k());
      if (id != no_expert) ++expected_counts[id];
    }
  }

  auto moe = make_dispatcher<float>(exec, world, layer.options);
  auto other_moe = make_dispatcher<float>(exec, other_world, other_layer.options);
  std::optional<communicator<executor>> comm;
  for (int step = 0; step < (on_gpu ? 1 : 20); ++step) {
    const plan made = moe.plan(trip.inputs.chosen());
    const plan other_made = other_moe.plan(other_trip.inputs.chosen());
    auto arriving = moe.begin_dispatch(made, trip.inputs.x.view());
    auto other_arriving = other_moe.begin_dispatch(other_made, other_trip.inputs.x.view());
    if (!comm) comm.emplace(exec, other_world, exchange);
    // Waiting is local, so ranks may do it in different orders.
    inbox<float> rows, other_rows;
    if (rank % 2 == 0) rows = arriving.wait();
    other_rows = other_arriving.wait();
    if (rank % 2 != 0) rows = arriving.wait();
    const auto returning = moe.begin_combine(made, rows.rows(), trip.output.view());
    other_moe.combine(other_made, other_rows.rows(), other_trip.output.view());
  }
  trip.expect_output(moe);
  other_trip.expect_output(other_moe);

  std::array<plan, 3> parts;
  plan_parts(moe, pipelined.inputs.chosen(), parts);
  forward_parts(moe, parts, pipelined.inputs.x.view(), pipelined.output.view(),
                [&](int /*part*/, const inbox<float>& input, matrix_view<float> output) {
                  count_experts(*comm, pipelined.inputs.chosen(), counts.view());
                  EXPECT_EQ(counts.read(), expected_counts);
                  backend_of(exec).copy(output.data, input.rows().data,
                                        output.rows * output.columns * std::int64_t{sizeof(float)});
                });
  pipelined.expect_output(moe);
}

}  // namespace hmoe::test
