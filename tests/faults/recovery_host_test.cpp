// The library's recovery loop, with ranks that stall, die, and come back.
#include <deque>
#include <map>

#include "faults/scene.hpp"
#include "support/served_layer.hpp"

namespace hmoe::test {
namespace {

struct process_killed {};

/// A server of thread ranks. The tests step in through the hooks.
class thread_server {
 public:
  static constexpr std::int64_t steps = 4;
  using rank_lists = std::vector<std::vector<int>>;

  explicit thread_server(int ranks) : ranks_(ranks), attempts(ranks), lost(ranks), first_steps(ranks) {}

  void run() {
    on_ranks(ranks_, [&](const executor& exec, thread_transport& job) {
      while (!process(exec, job) && restarts) {
        // A new process finds none of the old one's notices.
        detail::poll_for(detail::default_timeout, [&] { return recovered.load(); });
        while (job.poll_notice()) {
        }
      }
    });
  }

  /// It keeps a rank from finishing until the job has all its ranks again.
  bool waits_for_all = false;
  bool restarts = false;
  bool addresses_one = true;
  std::function<void(int rank, std::int64_t step)> before_step = [](int, std::int64_t) {};
  std::function<void(int rank, const member_list&)> before_connect = [](int, const member_list&) {};
  /// For each peer of a notice to all, after the first attempt.
  std::function<void(int rank)> before_notice = [](int) {};
  std::function<void(int rank)> after_attempt = [](int) {};
  std::function<void(int rank)> after_new_placement = [](int) {};

 private:
  int ranks_;

 public:
  std::atomic<bool> roll_call_began = false;
  std::atomic<bool> recovered = false;
  std::atomic<bool> finished = false;
  // By rank.
  std::vector<rank_lists> attempts;
  rank_lists lost;
  std::vector<std::vector<std::int64_t>> first_steps;

 private:
  struct members_transport : private std::optional<thread_transport>, tapped_transport {
    members_transport(const thread_transport& job, const member_list& members)
        : optional(std::in_place, job, members), tapped_transport(**this) {}
  };

  struct job_transport : tapped_transport {
    explicit job_transport(thread_transport& inner) : tapped_transport(inner), ends(inner) {}
    bool notify(std::string_view notice) {
      for (int peer = 0; peer < size() && holds_roll_calls; ++peer) {
        if (peer == rank()) continue;
        before_peer();
        ends.notify_one(peer, notice);
      }
      return holds_roll_calls;
    }

    thread_transport& ends;
    std::function<void()> before_peer;
  };

  /// Gives false if it was killed. It then tells nobody.
  bool process(const executor& exec, thread_transport& inner) {
    const int rank = inner.rank();
    job_transport job(inner);
    job.addresses_one = addresses_one;
    const auto mortal = [&](const std::function<void()>& body, tapped_transport& also) {
      try {
        body();
      } catch (const process_killed&) {
        job.holds_roll_calls = also.holds_roll_calls = false;
        throw;
      }
    };
    job.before_peer = [&] {
      if (!attempts[rank].empty()) mortal([&] { before_notice(rank); }, job);
    };
    std::optional<served_layer> layer;
    try {
      lost[rank] = run_with_recovery(
          job, {.timeout = short_timeout},
          [&](const member_list& members) {
            mortal([&] { before_connect(rank, members); }, job);
            return members_transport(inner, members);
          },
          [&](members_transport& world, job_state& state) {
            world.in_long_wait = [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); };
            world.after_notify = [&] { roll_call_began = true; };
            try {
              mortal([&] { serve(exec, world, state, rank, layer); }, world);
            } catch (const error&) {
              after_attempt(rank);
              throw;
            }
          });
      finished = true;
      return true;
    } catch (const process_killed&) {
      return false;
    }
  }

  void serve(const executor& exec, members_transport& world, job_state& state, int rank,
             std::optional<served_layer>& layer) {
    attempts[rank].push_back(state.members().ranks);
    first_steps[rank].push_back(state.step());
    auto moe = make_dispatcher<float>(exec, world, served_layer::options({.timeout = short_timeout}));
    const auto change_to = [&](const placement& table) {
      state.set_placement(moe, table, [&layer, exec, rank, table, own = world.rank()] {
        layer.emplace(exec, rank, table.experts_of(own));
      });
    };
    if (!state.has_placement()) {
      change_to(balanced_placement(served_layer::loads(), moe.topology(), {.min_replicas = 3}));
    } else {
      moe.set_placement(state.placement());
      if (moe.local_experts().empty()) layer.emplace(exec, rank, moe.local_experts());
      recovered = true;
    }
    for (std::int64_t step = state.step(); step < steps || (waits_for_all && world.size() < ranks_); ++step) {
      state.begin_step(step);
      before_step(rank, step);
      layer->expect_near_definition(layer->step(moe, {}));
      if (step != 0 || attempts[rank].size() > 1) continue;
      // The same experts in other slots, so that weights which do not suit the table show.
      std::vector<std::vector<std::int32_t>> reversed;
      reversed.reserve(world.size());
      for (int peer = 0; peer < world.size(); ++peer)
        reversed.emplace_back(moe.placement().experts_of(peer).rbegin(),
                              moe.placement().experts_of(peer).rend());
      world.on_test = [&](bool done) {
        if (done) after_new_placement(rank);
        return done;
      };
      change_to({served_layer::experts, reversed});
      world.on_test = [](bool done) { return done; };
    }
  }
};

/// A hook that acts once, when its rank reaches the step.
auto once_at(int victim, std::int64_t fatal_step, const std::function<void()>& act) {
  return [=, done = std::make_shared<bool>(false)](int rank, std::int64_t step) {
    if (rank == victim && step == fatal_step && !std::exchange(*done, true)) act();
  };
}
auto killed_at(int victim, std::int64_t step) {
  return once_at(victim, step, [] { throw process_killed(); });
}
auto stalled_at(int victim, std::int64_t step, const std::atomic<bool>& until) {
  return once_at(victim, step,
                 [&until] { detail::poll_for(detail::default_timeout, [&] { return until.load(); }); });
}

void expect_ending(const thread_server& server, const std::vector<int>& members,
                   const std::vector<int>& lost) {
  for (const int rank : members) {
    ASSERT_FALSE(server.attempts[rank].empty());
    EXPECT_EQ(server.attempts[rank].back(), members) << "on rank " << rank;
    EXPECT_EQ(server.lost[rank], lost) << "on rank " << rank;
  }
}

void lose_the_inviter_after(int notices) {
  thread_server server(4);
  server.before_step = killed_at(2, 1);
  server.before_notice = [&](int rank) {
    if (rank == 0 && notices-- == 0) throw process_killed();
  };
  // So the next inviter speaks while this rank is still waiting for the first.
  server.after_attempt = [](int rank) {
    if (rank == 3) std::this_thread::sleep_for(short_timeout / 2);
  };
  server.run();
  expect_ending(server, {1, 3}, {0, 2});
}

const std::map<std::string, std::function<void()>> recovery_cases{
    {"no failure",
     [] {
       thread_server server(4);
       server.run();
       expect_ending(server, {0, 1, 2, 3}, {});
       EXPECT_EQ(server.attempts[0].size(), 1U);
     }},
    {"a short stall keeps the members, which repeat the step",
     [] {
       thread_server server(4);
       server.before_step = stalled_at(2, 2, server.roll_call_began);
       server.run();
       expect_ending(server, {0, 1, 2, 3}, {});
       for (const auto& steps : server.first_steps) EXPECT_EQ(steps, (std::vector<std::int64_t>{0, 2}));
     }},
    {"the first rank is lost, on a transport that can only tell all",
     [] {
       thread_server server(4);
       server.addresses_one = false;
       server.before_step = killed_at(0, 2);
       server.run();
       expect_ending(server, {1, 2, 3}, {0});
     }},
    {"a second rank is lost before it connects",
     [] {
       thread_server server(4);
       server.before_step = killed_at(2, 1);
       server.before_connect = [](int rank, const member_list& members) {
         if (rank == 1 && members.ranks.size() == 3) throw process_killed();
       };
       server.run();
       expect_ending(server, {0, 3}, {1, 2});
     }},
    {"the inviter is lost halfway through its invitation", [] { lose_the_inviter_after(1); }},
    {"the inviter is lost before its list", [] { lose_the_inviter_after(3); }},
    {"the inviter is lost halfway through its list", [] { lose_the_inviter_after(4); }},
    {"a rank is lost while some have a new placement",
     [] {
       thread_server server(4);
       server.after_new_placement = [](int rank) {
         if (rank == 3) throw process_killed();
       };
       server.run();
       expect_ending(server, {0, 1, 2}, {3});
     }},
    {"a rank that was left out joins again",
     [] {
       thread_server server(4);
       server.waits_for_all = true;
       server.before_step = stalled_at(0, 1, server.recovered);
       server.run();
       expect_ending(server, {0, 1, 2, 3}, {});
       EXPECT_EQ(server.attempts[1], (thread_server::rank_lists{{0, 1, 2, 3}, {1, 2, 3}, {0, 1, 2, 3}}));
     }},
    {"a rank that wakes after the job has finished returns",
     [] {
       thread_server server(4);
       server.before_step = stalled_at(1, 1, server.finished);
       server.run();
       expect_ending(server, {0, 2, 3}, {1});
       EXPECT_EQ(server.attempts[1].size(), 1U);
       EXPECT_EQ(server.lost[1], std::vector{1});
     }},
    {"a restarted process is taken in",
     [] {
       thread_server server(4);
       server.waits_for_all = server.restarts = true;
       server.before_step = killed_at(0, 2);
       server.run();
       expect_ending(server, {0, 1, 2, 3}, {});
       EXPECT_GE(server.first_steps[0].back(), 2);
     }},
    {"a job starts without a rank that never comes",
     [] {
       on_ranks(3, [](const executor& /*exec*/, thread_transport& job) {
         if (job.rank() == 0) return;
         const auto serve = [](thread_transport& world, job_state& /*state*/) { EXPECT_EQ(world.size(), 2); };
         EXPECT_EQ(run_with_recovery(job, {.timeout = short_timeout}, serve), std::vector{0});
       });
     }},
};

/// They are asleep for most of their time, so they run side by side.
TEST(Recovery, TheServerGoesOnWithRightOutputs) {
  many_at_once(std::ssize(recovery_cases), static_cast<int>(recovery_cases.size()), [](std::int64_t index) {
    const auto& [name, play] = *std::next(recovery_cases.begin(), index);
    SCOPED_TRACE(name);
    EXPECT_NO_THROW(play());
  });
}

TEST(Recovery, ARanksOwnExceptionPassesOnAndTheOthersGoOnAtOnce) {
  on_ranks(3, [](const executor& exec, thread_transport& job) {
    const auto run = [&] {
      return run_with_recovery(job, {}, [&](thread_transport& world, job_state& state) {
        auto comm = make_communicator(exec, world);
        if (job.rank() == 0) throw std::domain_error("a bad request");
        comm.barrier();
        EXPECT_TRUE(mentions(state.failure()->what(), {"rank 0", "a bad request"}));
      });
    };
    if (job.rank() == 0)
      EXPECT_THROW(run(), std::domain_error);
    else
      EXPECT_EQ(run(), std::vector{0});
  });
}

TEST(Recovery, AFailureThatKeepsComingPassesOn) {
  on_ranks(2, [](const executor& exec, thread_transport& job) {
    int attempts = 0;
    EXPECT_TRUE(fails_with(errc::out_of_order, {"which call comes next"}, [&] {
      run_with_recovery(job, {}, [&](thread_transport& world, job_state& /*state*/) {
        ++attempts;
        const array<float> from(exec, 2 + 2 * world.rank()), to(exec, 2 + 2 * world.rank());
        make_communicator(exec, world).all_to_all(from.view(), to.view());
      });
    }));
    EXPECT_EQ(attempts, 3);
  });
}

TEST(Recovery, AnIdleServerOutlivesAnyNumberOfStalls) {
  static constexpr int stalls = 4;
  std::deque<starting_line> idle;  // a stall finds both ranks idle, and times both out
  for (int attempt = 0; attempt <= stalls; ++attempt) idle.emplace_back(2);
  on_ranks(2, [&](const executor& /*exec*/, thread_transport& job) {
    int attempts = 0;
    run_with_recovery(job, {}, [&](thread_transport& /*world*/, job_state& state) {
      for (int beat = 0; beat < 2; ++beat) state.begin_step(0);
      idle.at(attempts).wait();
      if (attempts++ < stalls) throw error(errc::timeout, "a stall.");
    });
    EXPECT_EQ(attempts, stalls + 1);
  });
}

TEST(Recovery, AFailedMoveOfExpertsKeepsTheOldWeights) {
  on_ranks(2, [](const executor& exec, thread_transport& job) {
    std::vector<float> weights{static_cast<float>(job.rank())};
    const placement swapped(2, {{1}, {0}});
    run_with_recovery(job, {}, [&](thread_transport& world, job_state& state) {
      auto moe =
          make_dispatcher<float>(exec, world, {.experts = 2, .top_k = 1, .hidden = 1, .max_tokens = 1});
      EXPECT_EQ(weights, std::vector{static_cast<float>(job.rank())});
      const bool disagrees = !state.failure() && job.rank() == 1;
      state.move_experts(moe, disagrees ? placement(2, {{0, 1}, {0}}) : swapped, weights, 1);
    });
    EXPECT_EQ(weights, std::vector{static_cast<float>(1 - job.rank())});
  });
}

TEST(Recovery, ExpertsWithNoReplicaLeftAreNamed) {
  starting_line placed(2);
  on_ranks(2, [&](const executor& exec, thread_transport& job) {
    const auto serve = [&](thread_transport& world, job_state& state) {
      auto moe = make_dispatcher<float>(exec, world, served_layer::options({}));
      if (state.has_placement(1)) moe.set_placement(state.placement(1));
      state.set_placement(moe, moe.placement(), {}, 1);
      placed.wait();
      if (job.rank() == 1) throw error(errc::invalid_argument, "it leaves.");
      make_communicator(exec, world).barrier();
    };
    EXPECT_TRUE(
        refuses({job.rank() == 1 ? "it leaves"
                                 : "lost rank 1, and the ranks that are left have no replica of experts 4-7"},
                [&] { run_with_recovery(job, {}, serve); }));
  });
}

}  // namespace
}  // namespace hmoe::test
