#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/cuda/device_io.cuh>
#include <hmoe/detail/cuda/sharing.hpp>

#include "support/ranks.hpp"

namespace hmoe::test {
namespace {

using WindowProbe = on_device;

TEST_F(WindowProbe, FindsAWindowWhoseWritesAreLost) {
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    detail::rank_context<detail::cuda_backend> ranks(share_backend(exec), detail::erase(world), {}, {});
    // Each rank's view of the other's mailboxes is memory that the other never sees.
    constexpr std::int64_t bytes = detail::node_barrier::mailbox_bytes(2);
    const array<std::byte> first(exec, bytes), second(exec, bytes);
    const array<std::byte*> mailboxes(exec, {first.data(), second.data()}), places(exec, 2);
    const array<std::uint64_t> held(exec, 2);
    const std::optional<error> lost =
        detail::probe_window(ranks, detail::node_barrier{2, world.rank(), mailboxes.data(), held.data(), 1, 0,
                                                         mailboxes.data(), places.data()});
    ASSERT_TRUE(lost.has_value());
    EXPECT_TRUE(mentions(lost->what(), {"on rank 0", "GPU of rank 1 was lost", "IOMMU"}));
  });
}

}  // namespace
}  // namespace hmoe::test
