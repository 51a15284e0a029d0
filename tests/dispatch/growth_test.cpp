// With exact sizes and no bound, buffers start small and grow when a plan needs more.
#include <deque>
#include <numeric>

#include "dispatch/plain_case.hpp"
#include "support/growing_layer.hpp"

namespace hmoe::test {
namespace {

using Growth = on_device;

TEST_F(Growth, RandomLayersThatOutgrowTheirBuffersMatchTheOracle) {
  for (int seed = 0; seed < (on_gpu ? 10 : 150) && !HasFailure(); ++seed) {
    layer_case layer = random_layer(seed);
    layer.options.sizing = sizing::exact;
    layer.options.rows_per_expert = layer.options.max_inbox_rows = 0;
    layer.options.max_row_bytes = row_bytes_for_room(2 + seed % 7);
    SCOPED_TRACE(layer.describe());
    on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
      const array<std::byte> space(
          exec,
          seed % 4 == 0 ? workspace_bytes<float>(layer.options, {}, world.rank()).initial_workspace : 0);
      dispatcher_options options = layer.options;
      options.workspace = space.view();
      auto moe = make_dispatcher<float>(exec, world, options);
      layer_check<float>(exec, moe, layer).run();
      const dispatch_counters counted = moe.counters();
      EXPECT_EQ(counted.choices, layer.tokens[world.rank()] * layer.k());
      const std::vector<std::int32_t> counts = layer.inbox_of(moe.local_experts()).counts;
      EXPECT_EQ(std::reduce(counted.rows_received.begin(), counted.rows_received.end()),
                std::reduce(counts.begin(), counts.end()));
    });
  }
}

TEST_F(Growth, LiveInboxesAndOlderPlansStayValid) {
  for (const exchange_options& exchange :
       {exchange_options{},
        {.algorithm = algorithm::leader, .topology = topology::from_sizes({2, 1}), .windows = false}}) {
    on_ranks(3, [&](const executor& exec, thread_transport& world) {
      auto moe = make_dispatcher<float>(exec, world, growing_options(3, exchange));
      std::deque<growing_step> steps;
      for (const int tokens : {1, 10, 40}) steps.emplace_back(exec, moe, tokens).send();
      for (growing_step& step : steps) step.expect_return();
      for (growing_step& step : steps) {
        step.send();
        step.expect_return();
      }
    });
  }
}

#if !HMOE_TEST_CUDA
/// Counts what is taken from the executor's memory, and refuses blocks above a size.
class watched_memory final : public std::pmr::memory_resource {
 public:
  std::int64_t allocations = 0;
  std::int64_t bytes_held = 0;
  std::int64_t largest_block = INT64_MAX;

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (std::cmp_greater(bytes, largest_block)) throw std::bad_alloc();
    ++allocations;
    bytes_held += static_cast<std::int64_t>(bytes);
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    bytes_held -= static_cast<std::int64_t>(bytes);
    std::pmr::new_delete_resource()->deallocate(data, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

TEST_F(Growth, ASecondPassAllocatesNothingAndOutgrownMemoryIsFreed) {
  run_thread_ranks(3, [](thread_transport& world) {
    watched_memory memory;
    const executor exec, watched({.memory = &memory});
    auto moe = make_dispatcher<float>(watched, world, growing_options(3, {.windows = false}));
    const auto pass = [&] {
      std::deque<growing_step> layers;
      for (const int tokens : {1, 10, 40}) layers.emplace_back(exec, moe, tokens).send();
      for (growing_step& layer : layers) layer.expect_return();
    };
    pass();
    const std::int64_t allocations = memory.allocations;
    pass();
    EXPECT_EQ(memory.allocations, allocations);
    // Three inboxes and two staging buffers, each with up to 80 rows and a quarter to spare.
    EXPECT_LT(memory.bytes_held, 5 * 101 * moe.options().max_row_bytes);
  });
}

TEST_F(Growth, RunningOutOnOneRankFailsThePlanOnAllAndLosesNothing) {
  std::array<std::string, 3> said;
  run_thread_ranks(3, [&](thread_transport& world) {
    watched_memory memory;
    const executor exec, watched({.memory = &memory});
    auto moe = make_dispatcher<float>(watched, world, growing_options(3, {.windows = false}));
    if (world.rank() == 1) memory.largest_block = 3 * 41 * moe.options().max_row_bytes;
    growing_step earlier(exec, moe, 1);
    earlier.send();
    try {
      growing_step(exec, moe, 21);
    } catch (const error& failure) {
      EXPECT_EQ(failure.code(), errc::out_of_memory);
      said.at(world.rank()) = failure.what();
    }
    earlier.expect_return();
    growing_step just_fits(exec, moe, 20);
    just_fits.send();
    just_fits.expect_return();
  });
  EXPECT_TRUE(mentions(said[0], {"cannot grow", "42 rows", "on rank 1", "bytes for the inboxes"}));
  EXPECT_EQ(said[1], said[0]);
  EXPECT_EQ(said[2], said[0]);
}
#else
TEST_F(Growth, AGraphKeepsTheBuffersThatItCaptured) {
  on_ranks(2, [](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<float>(exec, world, growing_options(2, {}));
    growing_step captured(exec, moe, 1);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(exec.stream(), cudaStreamCaptureModeThreadLocal), cudaSuccess);
    captured.send();
    captured.bring_back();
    ASSERT_EQ(cudaStreamEndCapture(exec.stream(), &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);
    const growing_step larger(exec, moe, 40);
    ASSERT_EQ(cudaGraphLaunch(replay, exec.stream()), cudaSuccess);
    captured.expect_output();
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
  });
}
#endif

}  // namespace
}  // namespace hmoe::test
