// Scratch space follows the largest call, not the sum of all that came before.
#include "support/counted_memory.hpp"
#include "support/ranks.hpp"

namespace hmoe::test {
namespace {

TEST(Scratch, GrowingCallsKeepLittleMoreThanTheLastNeeds) {
  constexpr int ranks = 4;
  constexpr std::int64_t largest_block = 1 << 17;
  constexpr std::int64_t result_bytes = ranks * largest_block * sizeof(std::int32_t);
  // A rail relays the result through two buffers, and a block may be half as large again as its need.
  for (const auto& [scheme, most_results] : {std::pair{algorithm::flat, 0}, {algorithm::rail, 3}}) {
    run_thread_ranks(ranks, [&, scheme = scheme, most_results = most_results](thread_transport& world) {
      counted_memory memory;
      auto comm = make_communicator(host_executor({.memory = &memory}), world,
                                    {.algorithm = scheme, .topology = topology::from_sizes({2, 2})});
      const std::int64_t before = memory.bytes();
      std::vector<std::int32_t> mine(largest_block, world.rank()), all(ranks * largest_block);
      for (std::int64_t block = largest_block / 32; block <= largest_block; block += largest_block / 32)
        comm.all_gather(vector_view{mine.data(), block}, vector_view{all.data(), ranks * block});
      EXPECT_EQ(all.back(), ranks - 1);
      EXPECT_LE(memory.bytes() - before, most_results * result_bytes);
    });
  }
}

TEST(Scratch, WhatHasFittedOnceFitsAgainAndLiveArraysStay) {
  counted_memory memory;
  detail::scratch_stack stack(&memory, detail::scratch_stack::always);
  const auto call = [&](std::uint64_t seed) {
    detail::scratch_frame frame(stack);
    std::vector<vector_view<std::uint64_t>> arrays;
    for (std::uint64_t i = 0; i <= seed % 4; ++i) {
      arrays.push_back(
          frame.take<std::uint64_t>(1 + static_cast<std::int64_t>(detail::mix(seed, i) % (seed * 999))));
      arrays.back()[0] = arrays.back()[arrays.back().size - 1] = i;
    }
    for (std::uint64_t i = 0; i < arrays.size(); ++i)
      EXPECT_EQ(arrays[i][0] + arrays[i][arrays[i].size - 1], 2 * i);
  };
  for (std::uint64_t seed = 1; seed < 200; ++seed) {
    call(seed);
    const std::int64_t warm = memory.allocations();
    for (std::uint64_t earlier = 1; earlier <= seed; ++earlier) call(earlier);
    ASSERT_EQ(memory.allocations(), warm) << seed;
  }
}

}  // namespace
}  // namespace hmoe::test
