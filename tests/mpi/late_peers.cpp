// A rank gives up, and its peer comes later: what the peer then gets, and what becomes of the memory.
#include <sys/mman.h>

#include <thread>

#include <hmoe/detail/comm/guarded_memory.hpp>

#include "support/counted_memory.hpp"
#include "support/mpi_job.hpp"
#include "support/served_layer.hpp"
#include "support/tapped_transport.hpp"
#include "support/transport_faults.hpp"

namespace hmoe::test {
namespace {

class LatePeer : public testing::Test {
 protected:
  static constexpr detail::time_span timeout{0.3};

  void SetUp() override {
    if (world_size() != 2) GTEST_SKIP() << "runs on two ranks";
  }

  /// Rank 1 is held up before one of the batches of `call(world, from, to)`, while rank 0 gives up and
  /// changes its `from`. For each batch in turn, rank 1 must then get an error, or rank 0's first values.
  /// `call` makes its object, calls `ready()`, and moves the first half of rank 0's `from` or its second to
  /// the start of `to`.
  template <class Call>
  static void expect_right_or_error(std::int64_t floats, const Call& call) {
    for (int late_batch = 0, batches = 1; late_batch < batches; ++late_batch) {
      std::vector<float> from(floats, 1), to(floats);
      mpi_transport inner(MPI_COMM_WORLD);
      tapped_transport world(inner);
      world.holds_roll_calls = false;  // as if the notice were still on its way
      bool met = false;
      const auto meet = [&] {
        if (!std::exchange(met, true)) gentle_barrier();
      };
      batches = 0;
      bool built = false;
      const auto ready = [&] {
        built = true;
        gentle_barrier();
        world.before_start = [&](const batch&) {
          if (batches++ == late_batch && world.rank() == 1) meet();
        };
      };
      int failed = 0;
      try {
        call(world, ready, vector_view{from.data(), floats}, vector_view{to.data(), floats});
      } catch (const error&) {
        failed = 1;
        if (!built) gentle_barrier();  // an overloaded machine
      }
      if (world.rank() == 0) std::ranges::fill(from, -1);
      meet();
      if (world.rank() == 1 && failed == 0) {
        EXPECT_EQ(std::ranges::count(to, -1), 0) << "late before batch " << late_batch;
        EXPECT_GE(to[0], 1);
      }
      batches += failed;  // the batches that it did not reach
      MPI_Bcast(&batches, 1, MPI_INT, 1, MPI_COMM_WORLD);
      gentle_barrier();
      if (late_batch == most_batches) break;
    }
  }

  static constexpr int most_batches = 3;
  static exchange_options messages() { return {.timeout = timeout, .windows = false}; }
  executor exec;
};

TEST_F(LatePeer, NeverTakesWeightsThatTheirOwnerHasLetGo) {
  const placement owned(1, {{0}, {}}), moved(1, {{}, {0}});
  for (const bool summed : {false, true}) {
    expect_right_or_error(1 << 16, [&](tapped_transport& world, const auto& ready, auto from, auto to) {
      auto moe = make_dispatcher<float>(
          exec, world, {.experts = 1, .top_k = 1, .hidden = 1, .max_tokens = 1, .exchange = messages()});
      const matrix_view<float> from_rows{from.data, 1 - world.rank(), from.size},
          to_rows{to.data, world.rank(), to.size};
      ready();
      if (summed)
        moe.sum_replicas(owned, from_rows, moved, to_rows);
      else
        moe.move_experts(owned, from_rows, moved, to_rows);
    });
  }
}

TEST_F(LatePeer, NeverTakesBlocksThatTheirOwnerHasLetGo) {
  // Both are past the eager limit of shared memory. The first is copied, and the second is not.
  for (const std::int64_t floats : {1 << 13, 1 << 18}) {
    expect_right_or_error(floats, [&](tapped_transport& world, const auto& ready, auto from, auto to) {
      auto comm = make_communicator(exec, world, messages());
      ready();
      comm.all_to_all(from, to);
    });
  }
  expect_right_or_error(1 << 13, [&](tapped_transport& world, const auto& ready, auto from, auto to) {
    auto comm = make_communicator(exec, world, messages());
    ready();
    comm.all_gather(from.slice(0, from.size / 2), to);
  });
  expect_right_or_error(1 << 18, [&](tapped_transport& world, const auto& ready, auto from, auto to) {
    auto comm = make_communicator(exec, world, messages());
    const std::vector<std::int64_t> sent{0, world.rank() == 0 ? from.size : 0};
    std::vector<std::int64_t> received(2);
    ready();
    comm.all_to_all_v(from, sent, to, received);
  });
}

TEST_F(LatePeer, NeverReachesTheUsersWorkspace) {
  layer_case layer = small_layer(messages(), 2);
  std::vector<std::byte> workspace(
      workspace_bytes<float>(layer.options, topology::from_sizes({2}), world_rank()).workspace);
  layer.options.workspace = {workspace.data(), std::ssize(workspace)};
  layer.options.exchange.timeout = detail::default_timeout;
  mpi_transport inner(MPI_COMM_WORLD);
  tapped_transport world(inner);
  world.before_start = [&](const batch& all) {
    for (const auto& [peer, data, bytes] : all.sends)
      EXPECT_FALSE(detail::any_overlaps({detail::memory_at(data, bytes)}, workspace));
  };
  auto moe = make_dispatcher<float>(exec, world, layer.options);
  round_trip(exec, layer, world.rank()).check(moe);
}

TEST_F(LatePeer, AFailedCallsMemoryComesBackOnceThePeerLetsGo) {
  counted_memory memory(std::pmr::new_delete_resource());
  const executor counted({.memory = &memory});
  const layer_case layer = small_layer(messages(), 2, 4096);
  const round_trip trip(exec, layer, world_rank());
  {
    mpi_transport world(MPI_COMM_WORLD);
    {
      auto moe = make_dispatcher<float>(counted, world, layer.options);
      const plan made = moe.plan(trip.inputs.chosen());
      if (world.rank() == 0) {
        EXPECT_THROW(moe.dispatch(made, trip.inputs.x.view()), error);
      }
    }
    EXPECT_EQ(memory.bytes() > 0, world.rank() == 0);  // its sends go on
    gentle_barrier();
  }
  mpi_transport alone(MPI_COMM_SELF);
  const bool freed = detail::poll_for(detail::default_timeout, [&] {
    alone.poll_notice();
    make_communicator(counted, alone);
    return memory.bytes() == 0;
  });
  EXPECT_TRUE(freed);
}

TEST_F(LatePeer, OnlyThePagesOfUnfinishedMessagesStayInMemory) {
  const auto work = std::make_shared<detail::in_flight_work>();
  detail::guarded_memory heap(std::pmr::new_delete_resource(), work, false);
  const std::int64_t page = sysconf(_SC_PAGESIZE), pages = 64;
  std::byte* start = nullptr;
  {
    const detail::memory_block block(&heap, (pages + 1) * page, "a test");
    std::fill_n(block.data(), block.bytes(), std::byte{7});
    start = block.data() + (page - reinterpret_cast<std::int64_t>(block.data()) % page) % page;
    work->late_memory = [&] { return detail::byte_spans{{start + 10 * page - 1, 2}}; };
    work->late_messages = true;
  }
  std::vector<unsigned char> resident(pages);
  ASSERT_EQ(mincore(start, pages * page, resident.data()), 0);
  for (std::int64_t i = 0; i < pages; ++i) EXPECT_EQ(resident[i] % 2 == 1, i == 9 || i == 10) << "page " << i;
  EXPECT_EQ(start[10 * page - 1], std::byte{7});
}

TEST(MpiRecovery, TheSameMembersGoOnAfterAStallAndFewerAfterALoss) {
  if (world_size() != 3) GTEST_SKIP() << "runs on three ranks";
  mpi_transport job(MPI_COMM_WORLD);
  check_stall_and_loss(job);
  gentle_barrier();
}

}  // namespace
}  // namespace hmoe::test
