// Callers that go, or come together. One thread polls all parties, so it chooses the order of events.
#include <list>

#include "ucx/job.hpp"

namespace hmoe::test {
namespace {

struct party {
  party(const reserved_port& port, int rank, int size)
      : peers(worker, rank, size, ""), meeting(worker, peers, detail::ucx_address(port.address())) {}

  bool has_job() const { return peers.job_key() != 0; }
  bool knows(const party& other) const {
    return peers.cards()[other.peers.rank()].head.word == other.worker.word();
  }

  detail::ucx_worker worker{false, "lo"};
  detail::ucx_directory peers;
  detail::ucx_meeting meeting;
  std::vector<int> members;
};

class UcxMeeting : public testing::Test {
 protected:
  party& add(int rank, int size) { return parties.emplace_back(port, rank, size); }
  void end(const party& gone) {
    parties.remove_if([&](const party& one) { return &one == &gone; });
  }

  template <class Done>
  bool poll(const Done& done) {
    return detail::poll_for(detail::default_timeout, [&] {
      for (party& one : parties) {
        one.worker.progress();
        one.meeting.tend(one.members);
      }
      return done();
    });
  }
  bool all_join() {
    return poll([&] { return std::ranges::all_of(parties, &party::has_job); });
  }
  bool callers_become(std::size_t count) {
    return poll([&] { return parties.front().meeting.callers() == count; });
  }

  reserved_port port;
  std::list<party> parties;
};

TEST_F(UcxMeeting, ACallerThatHasGoneNeitherStartsAJobNorClashesWithItsSuccessor) {
  const party& host = add(0, 3);
  const party& first = add(1, 3);
  ASSERT_TRUE(callers_become(1));
  end(first);
  ASSERT_TRUE(callers_become(0));
  add(2, 3);
  ASSERT_TRUE(callers_become(1));
  EXPECT_FALSE(host.has_job());
  const party& second = add(1, 3);
  ASSERT_TRUE(all_join());
  EXPECT_TRUE(host.knows(second));
}

TEST_F(UcxMeeting, ACallerThatHasGoneReplacesNoRank) {
  party& host = add(0, 2);
  const party& member = add(1, 2);
  ASSERT_TRUE(all_join());
  const party& stray = add(1, 2);
  ASSERT_TRUE(callers_become(1));
  end(stray);
  ASSERT_TRUE(callers_become(0));
  host.meeting.tend(std::vector{0});
  EXPECT_TRUE(host.knows(member));
}

TEST_F(UcxMeeting, RanksAdmittedTogetherKnowEachOtherAtOnce) {
  party& host = add(0, 3);
  const std::array before{&add(1, 3), &add(2, 3)};
  ASSERT_TRUE(all_join());
  for (const party* const one : before) end(*one);
  const party& first = add(1, 3);
  add(2, 3);
  ASSERT_TRUE(callers_become(2));
  std::list<party> stalled;
  stalled.splice(stalled.end(), parties, std::prev(parties.end()));
  host.members = {0};
  ASSERT_TRUE(all_join());
  EXPECT_TRUE(first.knows(stalled.front()));
}

TEST_F(UcxMeeting, AnArrivalBeforeTheAdmissionIsKept) {
  using greeting = detail::ucx_greeting;
  party& first = add(1, 3);
  // One worker speaks for both, so that the greetings come in this order.
  detail::ucx_worker speaker(false, "lo"), other(false, "lo");
  detail::ucx_directory host(speaker, 0, 3, ""), second(other, 2, 3, "");
  host.enter(first.peers.own_card());
  host.enter(detail::ucx_card::of(speaker, 2, 3, ""));
  host.set_job_key(7);
  second.set_job_key(7);
  const ucp_tag_t tag = detail::ucx_tags::of(detail::ucx_tags::greeting);
  speaker.post(host.link(1), tag, greeting::encode(greeting::kind::arrival, second, false));
  speaker.post(host.link(1), tag, greeting::encode(greeting::kind::admission, host, true));
  ASSERT_TRUE(poll([&] { return speaker.progress(), first.has_job(); }));
  EXPECT_EQ(first.peers.cards()[2].head.word, other.word());
}

}  // namespace
}  // namespace hmoe::test
