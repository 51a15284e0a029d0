// How UCX's ranks find each other, or fail to.
#include <latch>
#include <thread>

#include "support/exchange_checks.hpp"
#include "ucx/job.hpp"

namespace hmoe::test {
namespace {

TEST(UcxStart, RanksMeetAtAnAddressInAnyOrderAndAgainAfterwards) {
  const reserved_port port;
  on_ranks(3, [&](const executor& exec, thread_transport& inner) {
    for (const int last : {0, 2}) {
      if (inner.rank() == last) std::this_thread::sleep_for(detail::time_span{0.2});
      ucx_transport world(port.address(), inner.rank(), 3);
      EXPECT_EQ(world.rank(), inner.rank());
      auto comm = make_communicator(exec, world, {.windows = false});
      check_collectives(comm, 5);
    }
  });
}

TEST(UcxStart, RefusesBadArguments) {
  for (const char* address :
       {"", "127.0.0.1", ":5", "127.0.0.1:", "127.0.0.1:0", "127.0.0.1:65536", "127.0.0.1:5x"})
    EXPECT_TRUE(refuses({"HOST:PORT"}, [&] { const ucx_transport world(address, 0, 1); })) << address;
  EXPECT_TRUE(refuses({"rank is 2"}, [] { const ucx_transport world("127.0.0.1:5", 2, 2); }));
  EXPECT_TRUE(refuses({"size is 0"}, [] { const ucx_transport world("127.0.0.1:5", 0, 0); }));
  EXPECT_TRUE(refuses({"all_gather must"}, [] { const ucx_transport world([](auto, auto) {}, 0, 2); }));
}

TEST(UcxStart, NamesTheRanksThatNeverCame) {
  const reserved_port port;
  const ucx_options brief{.timeout = detail::time_span{0.2}};
  EXPECT_TRUE(fails_with(errc::timeout, {"waited 0.2 s for ranks 1 and 2 at " + port.address()},
                         [&] { const ucx_transport world(port.address(), 0, 3, brief); }));
  EXPECT_TRUE(fails_with(errc::timeout, {"rank 1 waited 0.2 s for rank 0 at " + port.address()},
                         [&] { const ucx_transport world(port.address(), 1, 3, brief); }));
}

TEST(UcxStart, StrayProcessesFailAndTheJobGoesOn) {
  const reserved_port port;
  std::latch strays_gone(1);
  on_ranks(2, [&](const executor& exec, thread_transport& inner) {
    if (inner.rank() == 1) {
      EXPECT_TRUE(fails_with(errc::disagreement, {"2 on rank 0, 3 on rank 1"},
                             [&] { const ucx_transport stray(port.address(), 1, 3); }));
      EXPECT_TRUE(fails_with(errc::backend, {"cannot listen at " + port.address()},
                             [&] { const ucx_transport stray(port.address(), 0, 2); }));
    }
    ucx_transport job(port.address(), inner.rank(), 2);
    ucx_transport world(job, {.ranks = {0, 1}, .generation = 1, .key = 7});
    if (inner.rank() == 1) {
      EXPECT_TRUE(fails_with(errc::timeout, {"once this rank's place is free"}, [&] {
        const ucx_transport stray(port.address(), 1, 2, {.timeout = detail::time_span{0.5}});
      }));
      strays_gone.count_down();
    }
    detail::poll_for(detail::default_timeout, [&] { return job.poll_notice(), strays_gone.try_wait(); });
    auto comm = make_communicator(exec, world, {.windows = false});
    check_collectives(comm, 5);
  });
}

TEST(UcxStart, SaysWhenANameGaveALoopbackAddress) {
  const reserved_port port;
  const std::string named = port.on("localhost");
  for (const int rank : {0, 1}) {
    EXPECT_TRUE(
        fails_with(errc::timeout, {named + " (127.0.0.1)", "localhost gives a loopback address"},
                   [&] { const ucx_transport world(named, rank, 2, {.timeout = detail::time_span{0.05}}); }));
  }
  for (const char* loopback : {"127.0.0.1:5", "127.0.1.1:5", "[::1]:5"}) {
    EXPECT_TRUE(detail::ucx_address(loopback).is_loopback());
    EXPECT_EQ(detail::ucx_address(loopback).advice(0), "");
  }
  for (const char* other : {"0.0.0.0:5", "[::]:5"}) EXPECT_FALSE(detail::ucx_address(other).is_loopback());
}

TEST(UcxStart, RanksMeetAtAnyLoopbackAddress) {
  for (const char* host : {"127.0.1.1", "[::1]"}) {
    const reserved_port port;
    on_ranks(2, [&](const executor& /*exec*/, thread_transport& inner) {
      EXPECT_NO_THROW(ucx_transport(port.on(host), inner.rank(), 2)) << host;
    });
  }
}

TEST(UcxStart, AProcessOfAnotherJobIsRefused) {
  const reserved_port port;
  on_ranks(2, [&](const executor& /*exec*/, thread_transport& inner) {
    for (const char* name : {"", "serve-b"}) {
      if (inner.rank() == 0) break;
      EXPECT_TRUE(fails_with(errc::disagreement, {"another job_name"},
                             [&] { const ucx_transport stray(port.address(), 1, 2, {.job_name = name}); }));
    }
    const ucx_transport world(port.address(), inner.rank(), 2, {.job_name = "serve-a"});
  });
}

TEST(UcxStart, TwoClaimsToOneRankFailAll) {
  const reserved_port port;
  on_ranks(3, [&](const executor& /*exec*/, thread_transport& inner) {
    EXPECT_TRUE(fails_with(errc::disagreement, {"two processes claim rank 1"},
                           [&] { const ucx_transport world(port.address(), std::min(inner.rank(), 1), 3); }));
  });
}

TEST(UcxStart, AllWaitsShareOneTimeout) {
  detail::ucx_deadline deadline(detail::time_span{0.02});
  EXPECT_FALSE(deadline.poll([] { return false; }));
  int polls = 0;
  EXPECT_FALSE(deadline.poll([&] { return ++polls > 3; }));
}

TEST(UcxStart, IfOneRankCannotStartAllSayWhy) {
  on_ranks(2, [](const executor& exec, thread_transport& inner) {
    auto threads = make_communicator(exec, inner);
    const auto own_card = [&]() -> detail::ucx_card {
      if (inner.rank() == 1) detail::check_ucx(UCS_ERR_NO_DEVICE, "start");
      return {{.size = 2}, ""};
    };
    EXPECT_TRUE(fails_with(errc::backend, {"on rank 1, UCX failed to start: No such device"},
                           [&] { detail::gather_cards(2, all_gather_on(threads), own_card); }));
  });
}

}  // namespace
}  // namespace hmoe::test
