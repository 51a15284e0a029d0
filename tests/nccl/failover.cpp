// Survivors repeat a step under NCCL, and get the failed dispatcher's memory back.
#include "nccl/fixture.hpp"
#include "support/memory_in_use.hpp"
#include "support/served_layer.hpp"

namespace hmoe::test {
namespace {

class NcclFailover : public on_four_gpus {
 protected:
  /// Long enough for NCCL to connect, and for a simulated GPU on a busy core.
  static constexpr detail::time_span timeout{4};
  static constexpr int lost = 1;

  /// The lost rank leaves before the step's call of that number. If it is `silent`, it tells nobody.
  void lose_and_recover(serving_path way, int fatal_call, bool silent) {
    const placement table = served_layer::replicated(two_by_two());
    const served_layer layer(exec, way.client_of(rank), table.experts_of(rank));
    std::vector<float> whole_jobs;
    {
      nccl_over_mpi_transport world(MPI_COMM_WORLD);
      const exchange_options exchange{.topology = two_by_two(),
                                      .timeout = silent ? timeout : detail::default_timeout};
      auto moe = make_dispatcher<float>(exec, world, served_layer::options(exchange, way));
      moe.set_placement(table);
      whole_jobs = layer.step(moe, way);
      gentle_barrier();
      try {
        layer.step(moe, way, [&] {
          if (rank == lost && fatal_call-- == 0) throw error(errc::backend, "it is gone.");
        });
        layer.step(moe, way);  // for a rank whose own part was over
        ADD_FAILURE() << "nothing was thrown";
      } catch (const error& failure) {
        if (rank == lost && !silent) engine_of(moe).abort_call("it is gone.");
        EXPECT_EQ(failure.suspects(), rank == lost ? std::vector<int>() : std::vector{lost})
            << failure.what();
      }
      if (silent) gentle_barrier();
    }
    if (rank != lost) {
      const survivors rest(lost);
      nccl_over_mpi_transport world(rest.comm());
      auto moe = make_dispatcher<float>(
          exec, world, served_layer::options({.topology = topology_without(two_by_two(), {lost})}, way));
      moe.set_placement(placement_without(table, {lost}));
      const std::vector<float> repeated = layer.step(moe, way);
      layer.expect_near_definition(repeated);
      EXPECT_TRUE(!way.repeats_bits() || repeated == whole_jobs);
    }
    gentle_barrier();
  }

  void expect_memory_back(int rounds, bool silent) {
    constexpr int paths = serving_calls.size();
    std::vector<std::int64_t> in_use(rounds);
    for (int round = 0; round < rounds; ++round) {
      lose_and_recover({serving_calls[round % paths]}, round / paths % 2, silent);
      in_use[round] = memory_in_use();
    }
    expect_no_growth(in_use);
  }
};

TEST_F(NcclFailover, SurvivorsRepeatTheStepAndMemoryComesBack) { expect_memory_back(6, false); }

// It waits out a deadline in each round, and so takes minutes: `.ci/run failover` runs it.
TEST_F(NcclFailover, DISABLED_MemoryComesBackFromFiftySilentLosses) { expect_memory_back(50, true); }

}  // namespace
}  // namespace hmoe::test
