// Threads that use one executor at the same time.
#include <atomic>
#include <barrier>
#include <thread>

#include "routing/batch.hpp"
#include "support/ranks.hpp"

namespace hmoe::test {
namespace {

using SharedExecutor = on_device;

constexpr int sharing_threads = 4;

class counting_memory : public std::pmr::memory_resource {
 public:
  explicit counting_memory(std::pmr::memory_resource* source) : source_(source) {}
  int allocations() const { return allocations_; }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    ++allocations_;
    return source_->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    source_->deallocate(data, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::pmr::memory_resource* source_;
  std::atomic<int> allocations_ = 0;
};

executor with_memory([[maybe_unused]] const executor& like, std::pmr::memory_resource* memory) {
#if HMOE_TEST_CUDA
  return executor(like.stream(), memory);
#else
  return executor({.memory = memory});
#endif
}

/// Each rank routes its own batch again and again, and must get what the oracle does.
void check_ranks_route_alone(const executor& exec) {
  run_thread_ranks(sharing_threads, [&](thread_transport& world) {
    const sample data = sample::random(on_gpu ? 8 : 256, 16, 2, world.rank());
    const capacity_options capacity{.experts = 16, .keep = keep_order::highest_weight};
    oracle::choices expected = expected_choices(
        data, widened(data.logits), [](std::int64_t, const reals& z) { return oracle::top_k({}, {}, z, 2); });
    oracle::drop(expected, 2, capacity, data.tokens / 8);
    const staged batch(exec, data);
    for (int round = 0; round < (on_gpu ? 3 : 100); ++round) {
      apply_capacity(exec, capacity, batch.run(gates::olmoe).choices);
      ASSERT_TRUE(batch.matches(expected));
    }
  });
}

TEST_F(SharedExecutor, ThreadsRouteAtOnce) { check_ranks_route_alone(make_executor()); }

#if HMOE_TEST_CUDA
TEST_F(SharedExecutor, ThreadsRouteOnTheirOwnStreams) {
  const executor exec(cudaStreamPerThread);
  check_ranks_route_alone(exec);
  check_ranks_route_alone(exec);  // with the scratch space of threads that have ended
}
#endif

TEST_F(SharedExecutor, ThreadsNeverHoldTheSameScratchSpace) {
  const executor exec = make_executor();
  std::vector<const void*> taken(sharing_threads);
  std::barrier all_have_taken(sharing_threads);
  run_thread_ranks(sharing_threads, [&](thread_transport& world) {
    taken[world.rank()] = detail::scratch_frame(backend_of(exec).scratch()).take<float>(1).data;
    all_have_taken.arrive_and_wait();
  });
  for (const void* const one : taken) EXPECT_EQ(std::ranges::count(taken, one), 1);
}

TEST_F(SharedExecutor, ThreadsThatComeAndGoReuseTheScratchSpace) {
  const executor plain = make_executor();
  counting_memory memory(backend_of(plain).memory());
  const executor exec = with_memory(plain, &memory);
  const staged batch(exec, sample::random(8, 16, 2));
  const auto on_new_thread = [&] { std::thread([&] { batch.loss(losses::z{}); }).join(); };
  on_new_thread();
  const int warm = memory.allocations();
  for (int thread = 0; thread < 5; ++thread) on_new_thread();
  EXPECT_EQ(memory.allocations(), warm);
}

TEST_F(SharedExecutor, RanksCommunicate) {
  const executor exec = make_executor();
  const sample data = sample::random(40, 12, 2);
  const float whole = staged(data).loss(losses::balance{});
  run_thread_ranks(sharing_threads, [&](thread_transport& world) {
    auto ranks = make_communicator(exec, world);
    const staged own(exec, data.slice(10 * std::int64_t{world.rank()}, 10));
    for (int round = 0; round < (on_gpu ? 2 : 20); ++round) {
      compute_loss(ranks, losses::balance{}, own.logits, own.choices, own.scalar.data(), own.options);
      ranks.synchronize();
      EXPECT_EQ(own.scalar.read()[0], whole);
    }
  });
}

}  // namespace
}  // namespace hmoe::test
