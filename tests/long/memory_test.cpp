// A real model's shape needs memory for the batches that it sees, not for the worst that it could.
#include <sys/resource.h>

#include "support/ranks.hpp"

namespace hmoe::test {
namespace {

/// DeepSeek-V3's layer on 8 thread ranks, whose tokens choose among the first `used_experts`.
void run_deepseek(const exchange_options& exchange, int used_experts) {
  constexpr std::int64_t k = 8, hidden = 7168;
  run_thread_ranks(8, [&](thread_transport& world) {
    auto moe = make_dispatcher<bfloat16>(
        host_executor(), world,
        {.experts = 256, .top_k = k, .hidden = hidden, .max_tokens = 4096, .exchange = exchange});
    for (const std::int64_t tokens : {1, 300, 2}) {
      std::vector<std::int32_t> ids(tokens * k);
      for (std::size_t i = 0; i < ids.size(); ++i)
        ids[i] = static_cast<std::int32_t>(detail::mix(world.rank(), i) % used_experts);
      std::vector<float> weights(ids.size(), 0.25F);
      std::vector<bfloat16> x(tokens * hidden, bfloat16(static_cast<float>(world.rank()))), y(x.size());
      const plan made = moe.plan(routing{{ids.data(), tokens, k}, {weights.data(), tokens, k}});
      moe.combine(made, moe.dispatch(made, {x.data(), tokens, hidden}).rows(),
                  matrix_view{y.data(), tokens, hidden});
      EXPECT_TRUE(
          std::ranges::all_of(y, [&](bfloat16 sum) { return static_cast<float>(sum) == 2 * world.rank(); }));
    }
    EXPECT_EQ(moe.why_no_windows().empty(), exchange.windows) << moe.why_no_windows();
  });
}

TEST(Memory, EightRanksOfDeepSeekFitInTwelveGibibytesOfAddressSpace) {
  rlimit usual{};
  getrlimit(RLIMIT_AS, &usual);
  const rlimit tight{rlim_t{12} << 30, usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
  EXPECT_NO_THROW(run_deepseek({}, 256));
  EXPECT_NO_THROW(run_deepseek({.windows = false}, 256));
  EXPECT_NO_THROW(run_deepseek({.topology = topology::from_sizes({4, 4})}, 32));  // all on one rank
  setrlimit(RLIMIT_AS, &usual);
}

}  // namespace
}  // namespace hmoe::test
