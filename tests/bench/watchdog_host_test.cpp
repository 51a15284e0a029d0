#include "common/watchdog.hpp"

#include <gtest/gtest.h>

#include <future>

namespace hmoe::test {
namespace {

TEST(Watchdog, ExpiresOnlyDuringACall) {
  using namespace std::chrono_literals;
  std::promise<void> expiry;
  const std::future<void> expired = expiry.get_future();
  bench::watchdog deadline(1ms, [&] { expiry.set_value(); });
  EXPECT_EQ(expired.wait_for(50ms), std::future_status::timeout);
  deadline.guard([&] { EXPECT_EQ(expired.wait_for(60s), std::future_status::ready); });
}

TEST(Watchdog, EndsWithoutWaitingForItsTimeout) {
  bool called = false;
  bool expired = false;
  bench::watchdog(std::chrono::hours(24), [&] { expired = true; }).guard([&] { called = true; });
  EXPECT_TRUE(called);
  EXPECT_FALSE(expired);
}

}  // namespace
}  // namespace hmoe::test
