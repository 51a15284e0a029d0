// Windows between processes grow, or give way to messages.
#include <sys/resource.h>

#include <deque>

#include "support/growing_layer.hpp"
#include "support/mpi_job.hpp"

namespace hmoe::test {
namespace {

TEST(SharedMemory, AWindowThatCannotGrowGivesWayToMessages) {
  if (world_size() == 1) GTEST_SKIP() << "needs two ranks";
  const executor exec;
  mpi_transport world(MPI_COMM_WORLD);
  auto moe = make_dispatcher<float>(exec, world, growing_options(world.size(), {}));
  std::deque<growing_step> steps;
  for (const int tokens : {1, 9}) steps.emplace_back(exec, moe, tokens).send();
  EXPECT_EQ(moe.why_no_windows(), "");

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{world.rank() == 1 ? rlim_t{1} << 20 : usual.rlim_cur, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &tight);
  steps.emplace_back(exec, moe, 40).send();
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_TRUE(mentions(moe.why_no_windows(), {"on rank 1", "bytes of shared memory"}));

  steps.emplace_back(exec, moe, 100).send();
  for (growing_step& step : steps) step.expect_return();
  for (growing_step& step : steps) {
    step.send();
    step.expect_return();
  }
}

}  // namespace
}  // namespace hmoe::test
