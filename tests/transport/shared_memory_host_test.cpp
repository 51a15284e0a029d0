// Segments of /dev/shm: their names, the room that they leave, and who has them mapped.
#include <sched.h>
#include <sys/mount.h>

#include <filesystem>
#include <fstream>
#include <list>

#include <hmoe/detail/cuda/importer_list.hpp>
#include <hmoe/detail/host/sharing.hpp>

#include "support/child_process.hpp"
#include "support/errors.hpp"

namespace hmoe::test {
namespace {

using host_sharing = detail::host_sharing;
constexpr std::int64_t mebibyte = 1 << 20;

/// Gives this process a /dev/shm of its own, of a container's usual size.
bool mount_small_dev_shm() {
  const uid_t user = getuid();
  const gid_t group = getgid();
  if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) return false;
  std::ofstream("/proc/self/setgroups") << "deny";
  std::ofstream("/proc/self/uid_map") << detail::text("0 ", user, " 1");
  std::ofstream("/proc/self/gid_map") << detail::text("0 ", group, " 1");
  return mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=64m") == 0;
}

TEST(Segments, LeaveRoomInASmallDevShmAndNoFiles) {
  constexpr int not_allowed = 99;
  // Open MPI may touch 4 MiB for each rank.
  for (const int ranks : {4, 12}) {
    const child_process child([&] {
      if (!mount_small_dev_shm()) return not_allowed;
      detail::host_backend backend(1, false, std::pmr::new_delete_resource());
      std::list<host_sharing::block> claimed;
      const detail::block_terms terms{
          .bytes = mebibyte, .for_other_processes = true, .node_bytes = mebibyte, .node_ranks = ranks};
      const bool refused = fails_with(errc::backend, {"enlarge /dev/shm"}, [&] {
        while (true) claimed.emplace_back(backend, terms).claim();
      });
      if (!refused || claimed.empty() || !std::filesystem::is_empty("/dev/shm")) return 0;
      return static_cast<int>(std::filesystem::space("/dev/shm").available / mebibyte);
    });
    const int free_mebibytes = child.exit_status();
    if (free_mebibytes == not_allowed) GTEST_SKIP() << "needs a mount namespace";
    EXPECT_GE(free_mebibytes, 4 * ranks);
    EXPECT_LT(free_mebibytes, 64);
  }
}

TEST(Segments, OneThatProcDoesNotShowNeedsAName) {
  const detail::shared_segment nameless(mebibyte, false), other(mebibyte, false);
  detail::segment_name from_another_namespace = nameless.name();
  from_another_namespace.descriptor = other.name().descriptor;
  EXPECT_THROW(detail::shared_segment{from_another_namespace}, detail::name_needed);

  detail::shared_segment named(mebibyte, true);
  const detail::shared_segment peers(named.name());
  named.close_name();
  EXPECT_FALSE(std::filesystem::exists(named.name().path()));
  named.claim([](std::int64_t /*bytes*/) {});
  named.data()[mebibyte - 1] = std::byte{7};
  EXPECT_EQ(peers.data()[mebibyte - 1], std::byte{7});
}

TEST(Segments, AnImporterThatIsKilledLeavesTheList) {
  const detail::importer_list owner(detail::block_terms{.node_ranks = 3});
  {
    const detail::importer_list polite(owner.name());
    EXPECT_FALSE(owner.empty());
  }
  EXPECT_TRUE(owner.empty());
  const child_process child([&] {
    const detail::importer_list importer(owner.name());
    return pause();
  });
  EXPECT_TRUE(detail::poll_for(detail::default_timeout, [&] { return !owner.empty(); }));
  child.signal(SIGKILL);
  child.exit_status();
  EXPECT_TRUE(owner.empty());
}

}  // namespace
}  // namespace hmoe::test
