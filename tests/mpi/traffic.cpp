// The MPI transport and shared memory between processes, when nothing goes wrong.
#include <sys/resource.h>

#include <filesystem>
#include <fstream>

#include <hmoe/transport/conformance.hpp>

#include "support/exchange_checks.hpp"
#include "support/large.hpp"
#include "support/mpi_job.hpp"
#include "support/shared_order_checks.hpp"
#include "support/tapped_transport.hpp"

namespace hmoe::test {
namespace {

void check_float_layer(mpi_transport& world, const layer_case& layer) {
  SCOPED_TRACE(layer.describe());
  const executor exec;
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  const exchange_options& exchange = layer.options.exchange;
  EXPECT_EQ(moe.why_no_windows().empty(), exchange.windows && moe.topology().nodes() < world.size())
      << moe.why_no_windows();
  check_on_its_path(exec, moe, layer);
}

/// The lines of this process's memory map that are hmoe's shared memory, whose files have a number for a
/// name.
std::vector<std::string> mapped_segments() {
  std::vector<std::string> lines;
  std::ifstream map("/proc/self/maps");
  for (std::string line; std::getline(map, line);) {
    if (mentions(line, {"/dev/shm/#"}) || mentions(line, {"/dev/shm/hmoe-"})) lines.push_back(line);
  }
  return lines;
}

std::int64_t open_files() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

TEST(Mpi, Conforms) {
  mpi_transport world(MPI_COMM_WORLD);
  check_conformance(world, {.large_message_bytes = 1 << 20});
}

TEST(Mpi, ThePiecesOfAMessageOfOpenSizeArePostedTogether) {
  constexpr std::int64_t piece = 64, pieces = 30;
  const std::vector<std::byte> sent(pieces * piece, std::byte{7});
  std::vector<std::byte> room(sent.size() + piece);
  const std::array<outgoing_message, 1> sends{{{0, sent.data(), std::ssize(sent)}}};
  const std::array<incoming_message, 1> receives{{{0, room.data(), std::ssize(room)}}};
  const std::array<int, 1> self{0};
  const detail::mpi_route route{MPI_COMM_SELF, self, 0, piece};
  detail::mpi_open_sizes open(1);
  detail::mpi_requests sized;
  open.start({sends, receives}, route, sized);
  ASSERT_TRUE(detail::poll_for(detail::default_timeout, [&] { return open.test(sized); }));
  std::vector<detail::mpi_request> posted;
  sized.give_up(posted);
  EXPECT_EQ(std::ranges::count(posted, true, &detail::mpi_request::receives), pieces - 1);
  for (detail::mpi_request& one : posted) MPI_Wait(&one.handle, MPI_STATUS_IGNORE);
  EXPECT_EQ(std::ranges::count(room, std::byte{7}), std::ssize(sent));
}

TEST(Mpi, AllToAllMatchesTheDefinition) {
  mpi_transport world(MPI_COMM_WORLD);
  for (const int nodes : {1, 2}) {
    std::vector<int> labels(world.size());
    for (int rank = 0; rank < world.size(); ++rank) labels[rank] = rank % nodes;
    for (const algorithm scheme : every_algorithm) {
      auto comm = make_communicator(executor(), world,
                                    {.algorithm = scheme,
                                     .topology = topology::from_labels(labels),
                                     .windows = scheme != algorithm::rail});
      // The last is past the eager limit, and is cut between nodes.
      for (const std::int64_t block : {0, 5, 20001}) check_collectives(comm, block);
    }
  }
}

TEST_F(Large, AMessagePastWhatAnMpiCountHolds) {
  if (world_size() != 2) GTEST_SKIP() << "runs on two ranks";
  mpi_transport world(MPI_COMM_WORLD);
  check_message_past_2_gib(world);
}

TEST(Mpi, RandomLayersMatchTheOracle) {
  mpi_transport world(MPI_COMM_WORLD);
  for (int seed = 0; seed < 40; ++seed) check_float_layer(world, random_layer(seed, world.size()));
}

TEST(Mpi, TheDirectPathsMatchTheOracle) {
  mpi_transport world(MPI_COMM_WORLD);
  for (int seed = 0; seed < 36; ++seed)
    check_float_layer(world, random_layer(seed, world.size()).on(direct_paths[seed % direct_paths.size()]));
}

TEST(Mpi, UsersOfOneTransportShareOneOrder) {
  mpi_transport world(MPI_COMM_WORLD);
  for (const bool windows : {true, false}) check_shared_order(executor(), world, world, {.windows = windows});
}

TEST(Mpi, SplitCallsOnTwoTransportsTakeTurnsInMpi) {
  mpi_transport first(MPI_COMM_WORLD);
  mpi_transport second(MPI_COMM_WORLD);
  check_shared_order(executor(), first, second, {.windows = false});
}

TEST(Mpi, DeviceMemoryIsStagedUnlessTheUserOptsIn) {
#if !defined(OPEN_MPI) || OMPI_MAJOR_VERSION < 5
  EXPECT_FALSE(mpi_transport(MPI_COMM_SELF).features().device_memory);
#endif
  EXPECT_FALSE(mpi_transport(MPI_COMM_SELF, {.cuda_aware = false}).features().device_memory);
  EXPECT_TRUE(mpi_transport(MPI_COMM_SELF, {.cuda_aware = true}).features().device_memory);
}

TEST(Mpi, SubCommunicatorsWorkSideBySideInTheirOwnOrder) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank() % 2, -world_rank(), &half);
  mpi_transport world(half);
  MPI_Comm_free(&half);
  EXPECT_EQ(world.rank(), (world_size() - 1 - world_rank()) / 2);
  for (int seed = 0; seed < 4; ++seed)
    check_float_layer(world, random_layer(2 * seed + world_rank() % 2, world.size()));
}

TEST(Mpi, TheUsersWildcardReceiveSeesNoneOfOurMessages) {
  int received = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  mpi_transport world(MPI_COMM_WORLD);
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
  check_float_layer(world, small_layer({.windows = false}, world.size()));
  const int sent = 77;
  MPI_Send(&sent, 1, MPI_INT, world.rank(), 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_EQ(received, sent);
}

TEST(Mpi, TransportsGiveTheirCommunicatorsBack) {
  constexpr int more_than_mpich_has = 2100;
  for (int i = 0; i < more_than_mpich_has; ++i) ASSERT_NO_THROW(const mpi_transport world(MPI_COMM_SELF));
}

TEST(Mpi, RefusesCommunicatorsThatItCannotUse) {
  EXPECT_TRUE(refuses({"MPI_COMM_NULL"}, [] { const mpi_transport world(MPI_COMM_NULL); }));
  if (world_size() != 2) return;
  MPI_Comm bridge = MPI_COMM_NULL;
  MPI_Intercomm_create(MPI_COMM_SELF, 0, MPI_COMM_WORLD, 1 - world_rank(), 0, &bridge);
  EXPECT_TRUE(refuses({"joins two groups"}, [&] { const mpi_transport world(bridge); }));
  MPI_Comm_free(&bridge);
}

TEST(SharedMemory, CarriesEveryRowOnOneNodeAndLeavesNothingBehind) {
  if (world_size() == 1) GTEST_SKIP() << "needs two ranks";
  const executor exec;
  mpi_transport world(MPI_COMM_WORLD);
  const layer_case layer = small_layer({}, world.size());
  check_float_layer(world, layer);
  const std::int64_t files = open_files();
  {
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    const std::vector<peer_counters> before = moe.counters().peers;
    round_trip(exec, layer, world.rank()).check(moe);
    for (int peer = 0; peer < world.size(); ++peer)
      EXPECT_EQ(moe.counters().peers[peer].bytes_sent, before[peer].bytes_sent);
    EXPECT_FALSE(mapped_segments().empty());
    // Unlinked already, so that even a crash leaves no file.
    for (const std::string& line : mapped_segments()) EXPECT_TRUE(line.ends_with("(deleted)")) << line;
  }
  EXPECT_EQ(mapped_segments(), std::vector<std::string>{});
  EXPECT_EQ(open_files(), files);
}

TEST(SharedMemory, NeverHasANameThatAKilledProcessWouldLeave) {
  if (world_size() == 1) GTEST_SKIP() << "needs two ranks";
  mpi_transport inner(MPI_COMM_WORLD);
  tapped_transport world(inner);
  int seen = 0;
  world.before_start = [&](const batch&) {
    for (const std::string& line : mapped_segments()) {
      EXPECT_TRUE(mentions(line, {"/dev/shm/#", "(deleted)"}));
      ++seen;
    }
  };
  make_dispatcher<float>(executor(), world, small_layer({}, world.size()).options);
  EXPECT_GT(seen, 0);
}

TEST(SharedMemory, TooLittleOnOneRankMakesAllUseMessages) {
  if (world_size() == 1) GTEST_SKIP() << "needs two ranks";
  const executor exec;
  mpi_transport world(MPI_COMM_WORLD);
  const layer_case layer = small_layer({}, world.size(), 2048);
  // The first leaves no room at all; the second, room for the barriers but not for the inboxes.
  for (const rlim_t room : {rlim_t{1}, rlim_t{1} << 19}) {
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit tight{world.rank() == 1 ? room : usual.rlim_cur, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &tight);
    auto moe = make_dispatcher<float>(exec, world, layer.options);
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_TRUE(mentions(moe.why_no_windows(), {"on rank 1", "bytes of shared memory", "ulimit -f"}));
    round_trip(exec, layer, world.rank()).check(moe);
  }
}

}  // namespace
}  // namespace hmoe::test
