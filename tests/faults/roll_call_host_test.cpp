// Roll calls among more ranks than can all tell each other.
#include <hmoe/detail/comm/agreement.hpp>

#include "faults/scene.hpp"

namespace hmoe::test {
namespace {

class counting_transport : public tapped_transport {
 public:
  counting_transport(thread_transport& inner, std::atomic<int>& notices)
      : tapped_transport(inner), notices_(notices) {
    in_long_wait = [] { std::this_thread::sleep_for(std::chrono::microseconds(200)); };
  }
  bool notify(std::string_view notice) {
    notices_ += size() - 1;
    return tapped_transport::notify(notice);
  }
  bool notify_one(int peer, std::string_view notice) {
    if (!detail::notice::is_inquiry(notice)) ++notices_;
    return tapped_transport::notify_one(peer, notice);
  }

 private:
  std::atomic<int>& notices_;
};

/// All but `lost` make a call, and must name those. Gives the notices for each rank.
double notices_after_losing(const std::vector<int>& lost, int ranks, bool addresses_one = true) {
  std::atomic<int> notices = 0;
  starting_line built(ranks);
  on_ranks(ranks, [&](const executor& /*exec*/, thread_transport& inner) {
    counting_transport world(inner, notices);
    world.addresses_one = addresses_one;
    detail::checked_transport peers(detail::erase(world), short_timeout);
    built.wait();
    if (std::ranges::count(lost, world.rank()) > 0) return;
    try {
      detail::gather(peers, 0);
      ADD_FAILURE() << "nothing was thrown";
    } catch (const error& failure) {
      EXPECT_EQ(failure.code(), errc::timeout);
      EXPECT_EQ(failure.suspects(), lost) << failure.what();
      EXPECT_TRUE(mentions(failure.what(),
                           {detail::text("rank ", world.rank()), " s for " + detail::name_ranks(lost)}));
    }
  });
  return static_cast<double>(notices) / ranks;
}

TEST(RollCall, AllNameTheLostRanksWithAFewNoticesEach) {
  if (sanitized) GTEST_SKIP() << "so many slow threads would miss the roll call";
  static constexpr int three_rounds_of_three_collectors = 9;
  std::jthread plain([] { EXPECT_LE(notices_after_losing({7}, 48), three_rounds_of_three_collectors); });
  std::jthread a_collector(
      [] { EXPECT_LE(notices_after_losing({0}, 18), three_rounds_of_three_collectors); });
  std::jthread all_collectors([] { notices_after_losing({0, 6, 12}, 18); });
  std::jthread all_tell_all([] { notices_after_losing({5}, 18, false); });
}

TEST(RollCall, RanksThatAllBlameOnePeerSendAFewNoticesEach) {
  static constexpr int ranks = 48, lost = 5;
  std::atomic<int> notices = 0;
  on_ranks(ranks, [&](const executor& /*exec*/, thread_transport& inner) {
    counting_transport world(inner, notices);
    if (world.rank() == lost) return;
    if (world.rank() % 2 == 1)
      world.before_start = [](const batch&) { throw error(errc::backend, "a reset.", 0, {lost}); };
    detail::checked_transport peers(detail::erase(world), detail::default_timeout);
    EXPECT_TRUE(fails_with(errc::backend, {"a reset."}, [&] { detail::gather(peers, 0); }));
    EXPECT_EQ(peers.order().suspects(), std::vector{lost});
  });
  EXPECT_LE(notices, 9 * ranks);
}

}  // namespace
}  // namespace hmoe::test
