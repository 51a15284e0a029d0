// The doctor's judgement of clusters that this machine is not, and of links with a flaw.
#include <hmoe/hmoe.hpp>

#include "doctor/pair_probe.hpp"
#include "support/errors.hpp"
#include "support/sanitizers.hpp"
#include "support/tapped_transport.hpp"

namespace hmoe::doctor {
namespace {

using test::mentions;

/// The findings of one severity, a line each. Every one that is not `ok` must have a remedy.
std::string lines(const findings& found, severity level) {
  std::string all;
  for (const finding& one : found) {
    EXPECT_TRUE(one.level == severity::ok || !one.remedy.empty()) << one.what;
    if (one.level == level) all += one.what + " " + one.remedy + "\n";
  }
  return all;
}

/// A healthy cluster of 4 nodes of 4 GPUs, to spoil.
class Diagnosis : public testing::Test {
 protected:
  Diagnosis() {
    for (int rank = 0; rank < job.nodes.ranks(); ++rank) {
      facts.push_back({.versions = {{"hmoe", "1.0.0"}, {"nccl", "22809"}, {"driver", "13000"}},
                       .cores = 4,
                       .open_files = 20,
                       .open_file_limit = 1024,
                       .free_shared_bytes = 64 << 20,
                       .total_shared_bytes = 64 << 20,
                       .gpu = {.name = "H100", .bus_id = bench::text("bus ", rank % 4), .architecture = 90}});
    }
  }
  std::string problems() const { return lines(diagnosis(job, facts).all(), severity::problem); }
  std::string warnings() const { return lines(diagnosis(job, facts).all(), severity::warning); }

  topology cluster = topology::from_sizes({4, 4, 4, 4});
  intent job{
      .machines = cluster, .nodes = cluster, .transport = "nccl", .on_gpu = true, .window_bytes = 1 << 20};
  std::vector<rank_facts> facts;
};

TEST_F(Diagnosis, FindsNothingWrongWithAHealthyCluster) { EXPECT_EQ(problems() + warnings(), ""); }

TEST_F(Diagnosis, SaysWhereVersionsDiffer) {
  facts[15].versions["nccl"] = "21903";
  facts[0].versions.erase("driver");
  EXPECT_TRUE(mentions(problems(), {"nccl differs: 22809 on ranks 0-14, 21903 on rank 15."}));
  EXPECT_TRUE(mentions(warnings(), {"driver differs: none on rank 0, 13000 on ranks 1-15."}));
}

TEST_F(Diagnosis, NamesOldBusyAndIsolatedGpus) {
  facts[1].gpu.architecture = 70;
  facts[2].gpu.trouble = "The GPU is busy.";
  facts[5].gpu.used_bytes = std::int64_t{40} << 30;
  facts[8].gpu.unreachable = {"bus 3"};
  facts[12].gpu.unreachable = {"a GPU that no rank has"};
  EXPECT_TRUE(
      mentions(problems(), {"rank 1 (node 0): sm_70 is too old", "rank 2 (node 0): The GPU is busy."}));
  EXPECT_TRUE(mentions(warnings(),
                       {"rank 5 (node 1): the GPU is busy: 40960 MiB", "\nrank 8 (node 2): no peer access"}));
  job.on_gpu = false;
  EXPECT_EQ(problems(), "");
}

TEST_F(Diagnosis, ASharedGpuIsFatalUnderNcclOrInExclusiveMode) {
  facts[5].gpu.bus_id = facts[4].gpu.bus_id;
  EXPECT_TRUE(mentions(problems(), {"ranks 4 and 5 (node 1): the GPU is shared, which NCCL refuses"}));
  job.transport = "mpi";
  EXPECT_EQ(problems(), "");
  EXPECT_TRUE(mentions(warnings(), {"ranks 4 and 5 (node 1): the GPU is shared by 2 ranks"}));
  facts[4].gpu.exclusive = facts[5].gpu.exclusive = true;
  EXPECT_TRUE(mentions(problems(), {"ranks 4 and 5 (node 1)", "exclusive mode"}));
}

TEST_F(Diagnosis, TheOpenFileLimitDependsOnTheAlgorithm) {
  // Rank 6 has 15 peers under flat and 6 under rail, at 4 descriptors each, beside 20 open and 4 spare.
  facts[6].open_file_limit = 60;
  EXPECT_TRUE(mentions(problems(),
                       {"84 for flat", "48 for rail", "too few on rank 6 (node 1)", "algorithm to rail"}));
  job.scheme = algorithm::rail;
  EXPECT_EQ(problems(), "");
}

TEST_F(Diagnosis, LittleSharedMemoryIsOnlyAWarning) {
  for (const int rank : cluster.ranks_of(2)) facts[rank].free_shared_bytes = 3 << 20;
  EXPECT_EQ(problems(), "");
  EXPECT_TRUE(mentions(warnings(), {"ranks 8-11 (node 2): 3 MiB free", "--shm-size"}));
}

TEST_F(Diagnosis, SharedMemoryMustHoldTheWindowsBesideWhatTheyLeaveFree) {
  const auto warnings_with = [&](std::int64_t free_mebibytes, std::int64_t total_mebibytes) {
    for (rank_facts& rank : facts) {
      rank.free_shared_bytes = free_mebibytes << 20;
      rank.total_shared_bytes = total_mebibytes << 20;
    }
    return warnings();
  };
  // A node's 4 ranks need 1 MiB each. Windows leave half of /dev/shm up to 256 MiB, and 5 MiB for each rank.
  for (const auto& [total, left] : {std::pair{64, 32}, {4096, 256}, {30, 20}}) {
    EXPECT_EQ(warnings_with(left + 4, total), "") << total;
    EXPECT_TRUE(
        mentions(warnings_with(left + 3, total), {bench::text("the ", left, " MiB that windows leave")}));
  }
}

TEST(Peers, CoverEveryMessageOfTheSchedule) {
  const topology nodes = topology::from_labels({0, 1, 0, 2, 1, 0});
  for (const algorithm scheme : {algorithm::flat, algorithm::leader, algorithm::rail}) {
    const traffic sent = all_to_all_traffic({.algorithm = scheme, .topology = nodes}, 1);
    for (const link_traffic& link : sent.links) {
      EXPECT_TRUE(peers_of(nodes, scheme, link.from).contains(link.to));
      EXPECT_TRUE(peers_of(nodes, scheme, link.to).contains(link.from));
    }
  }
}

/// What rank 0 finds when rank 3 calls `flaw(transport, message)` before each large message from rank 1.
template <class Flaw>
findings probe_with(const Flaw& flaw, bench::time_span timeout = exchange_options{}.timeout) {
  findings found;
  run_thread_ranks(4, [&](thread_transport& inner) {
    [[maybe_unused]] const test::abandoning_on_purpose leaks;
    test::tapped_transport world(inner);
    world.before_start = [&](const batch& messages) {
      for (const incoming_message& message : messages.receives) {
        if (world.rank() == 3 && message.peer == 1 && message.bytes > 10'000) flaw(world, message);
      }
    };
    try {
      const exchange_options options{.topology = topology::from_sizes({2, 2}), .timeout = timeout};
      const findings mine = probe_pairs(host_executor(), world, options);
      if (world.rank() == 0) found = mine;
    } catch (const error& failure) {
      if (world.rank() == 0) found = {{severity::problem, "", failure.what(), "none"}};
    }
  });
  return found;
}

TEST(PairProbe, NamesASlowPair) {
  const findings found =
      probe_with([](auto&, auto&) { std::this_thread::sleep_for(std::chrono::milliseconds(100)); });
  EXPECT_TRUE(mentions(lines(found, severity::warning), {"rank 1 (node 0) and rank 3 (node 1) are slow"}));
  EXPECT_TRUE(mentions(lines(found, severity::ok), {"2 inside nodes", "4 between nodes"}));
}

TEST(PairProbe, NamesAPairThatCorruptsData) {
  const findings found = probe_with([](test::tapped_transport& world, const incoming_message& message) {
    world.on_test = [data = static_cast<char*>(message.data)](bool done) mutable {
      if (done && data != nullptr) std::exchange(data, nullptr)[99] ^= 1;
      return done;
    };
  });
  EXPECT_TRUE(mentions(lines(found, severity::problem),
                       {"rank 3 (node 1) received wrong bytes from rank 1 (node 0)"}));
}

TEST(PairProbe, NamesAPairThatGetsStuck) {
  const findings found = probe_with(
      [](auto&, auto&) { std::this_thread::sleep_for(std::chrono::seconds(3)); }, bench::time_span(1));
  EXPECT_TRUE(mentions(lines(found, severity::problem), {"for rank 1 (node 0) and rank 3 (node 1) in"}));
}

}  // namespace
}  // namespace hmoe::doctor
