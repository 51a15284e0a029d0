#include <random>

#include "support/steps.hpp"

namespace hmoe::test {
namespace {

using Steps = on_device;

TEST_F(Steps, RankingIsStableAndScanSumsItsCounts) {
  const executor exec = make_executor();
  std::mt19937 random(1);
  for (const auto& [size, bins] :
       {std::pair{0, 3}, {1, 1}, {1024, 256}, {2048, 7}, {2049, 300}, {40000, 3000}}) {
    std::vector<std::int32_t> keys(size);
    for (auto& key : keys) key = static_cast<int>(random() % (bins + 1)) - 1;
    const array<std::int32_t> device_keys(exec, keys), ordinals(exec, size), counts(exec, bins),
        sums(exec, bins + 1);
    run(backend_of(exec),
        detail::rank_keys(size, bins, detail::read_from{device_keys.data()}, ordinals.data(), counts.data()),
        detail::scan(bins, detail::read_from{counts.data()}, sums.data()));

    const auto got = ordinals.read();
    std::vector<std::int32_t> seen(bins), starts(1);
    for (int i = 0; i < size; ++i) {
      if (keys[i] < 0) continue;
      ASSERT_EQ(got[i], seen[keys[i]]++) << "key " << i << " of " << size;
    }
    for (const int count : seen) starts.push_back(starts.back() + count);
    EXPECT_EQ(counts.read(), seen);
    EXPECT_EQ(sums.read(), starts);
  }
}

TEST_F(Steps, ScanSaturates) {
  const executor exec = make_executor();
  const array<std::int32_t> values(exec, {INT32_MAX - 1, 5, 5}), sums(exec, 4);
  run(backend_of(exec), detail::scan(3, detail::read_from{values.data()}, sums.data()));
  EXPECT_EQ(sums.read(), (std::vector{0, INT32_MAX - 1, INT32_MAX, INT32_MAX}));
}

}  // namespace
}  // namespace hmoe::test
