// What hmoe assumes of CUDA and NCCL when a rank is lost, or a communicator ends.
#include <dlfcn.h>

#include <hmoe/detail/cuda/sharing.hpp>

#include "nccl/fixture.hpp"
#include "support/memory_in_use.hpp"
#include "support/served_layer.hpp"

namespace hmoe::test {
namespace {

bool hide_native_atomics = false;

class NcclRecovery : public on_four_gpus {};

TEST_F(NcclRecovery, SurvivorsGoOnWithMessagesAndNoWindows) {
  constexpr int lost = 1;
  const placement table = served_layer::replicated(two_by_two());
  const served_layer layer(exec, rank, table.experts_of(rank));
  mpi_transport job(MPI_COMM_WORLD);
  const auto connect = [&](const member_list& members) { return nccl_over_mpi_transport(job, members); };
  const auto serve = [&](nccl_over_mpi_transport& world, job_state& state) {
    auto moe = make_dispatcher<float>(
        exec, world, served_layer::options({.topology = topology_without(two_by_two(), state.lost())}));
    EXPECT_TRUE(mentions(moe.why_no_windows(), {"run_with_recovery"}));
    state.set_placement(moe, state.has_placement() ? state.placement() : table, {});
    if (!state.failure()) gentle_barrier();
    if (rank == lost) throw std::domain_error("it is gone.");
    layer.expect_near_definition(layer.step(moe, {}));
  };
  if (rank == lost)
    EXPECT_THROW(run_with_recovery(job, {}, connect, serve), std::domain_error);
  else
    EXPECT_EQ(run_with_recovery(job, {}, connect, serve), std::vector{lost});
  gentle_barrier();
}

TEST_F(NcclRecovery, ACommunicatorEndsOnItsOwnGpu) {
  static std::atomic<int> ended_on = -1;
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  detail::nccl_communicator alone(id, 0, 1, detail::nccl_config(0));
  alone.end(
      [](ncclComm_t comm) {
        ended_on = detail::current_device();
        return ncclCommAbort(comm);
      },
      detail::default_timeout);
  EXPECT_EQ(ended_on, rank % gpu_count());
}

TEST_F(NcclRecovery, WindowsNeedNativeAtomics) {
  if (share_a_gpu(ranks) || !peer_access()) GTEST_SKIP() << "needs four GPUs with peer access";
  mpi_transport world(MPI_COMM_WORLD);
  hide_native_atomics = true;
  const auto comm = make_communicator(exec, world);
  hide_native_atomics = false;
  EXPECT_TRUE(mentions(comm.why_no_windows(), {"has no native atomics"}));
}

TEST_F(NcclRecovery, WindowsAreExportedInWholeBlocks) {
  const std::int64_t before = memory_in_use();
  const detail::cuda_sharing::block window(backend_of(exec), {.bytes = 1000, .for_other_processes = true});
  EXPECT_GE(memory_in_use() - before, 2 << 20);
}

}  // namespace
}  // namespace hmoe::test

/// Stands before the CUDA runtime's, which is a shared library.
cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr attr, int srcDevice, int dstDevice) {
  static const auto real =
      reinterpret_cast<decltype(&cudaDeviceGetP2PAttribute)>(dlsym(RTLD_NEXT, "cudaDeviceGetP2PAttribute"));
  const cudaError_t status = real(value, attr, srcDevice, dstDevice);
  if (hmoe::test::hide_native_atomics && attr == cudaDevP2PAttrNativeAtomicSupported) *value = 0;
  return status;
}
