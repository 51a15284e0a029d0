// Shared memory in /dev/shm, between the processes of a node.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <system_error>
#include <utility>

#include <hmoe/detail/core/random_word.hpp>
#include <hmoe/detail/core/sharing.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// How a peer finds a segment. Its file has no name, so nothing is left however the processes end, and peers
/// open it through its owner's descriptor in /proc. Only where they cannot does it have a name, for a moment.
struct segment_name {
  std::uint64_t token = 0;  // of the name; 0 if there is none
  std::int64_t bytes = 0;
  std::int64_t process = 0;
  std::int64_t descriptor = -1;
  std::uint64_t device = 0;
  std::uint64_t inode = 0;

  std::string path() const {
    return token != 0 ? text("/dev/shm/hmoe-", std::hex, token) : text("/proc/", process, "/fd/", descriptor);
  }
};

/// The bytes that windows leave free in a /dev/shm of `total_bytes`. MPI and NCCL claim their pages there
/// only as they touch them, and die of SIGBUS if there are none.
inline std::int64_t shared_memory_reserve(std::int64_t total_bytes, int node_ranks) {
  // Open MPI's segment of 4 MiB, and a margin.
  constexpr std::int64_t each_rank = std::int64_t{5} << 20;
  // For ranks of other communicators, and other libraries; a small /dev/shm gives them half.
  constexpr std::int64_t ample = std::int64_t{256} << 20;
  return std::max(node_ranks * each_rank, std::min(total_bytes / 2, ample));
}

/// One mapping of a segment. The kernel keeps the memory until the last mapping goes, so a late write by a
/// peer is always safe.
class shared_segment {
 public:
  /// Creates a zeroed segment. It takes no memory, and must not be touched, until `claim`.
  shared_segment(std::int64_t bytes, bool named) : name_{.bytes = bytes, .process = getpid()}, owner_(true) {
    // Growing a file past this limit would kill the process with SIGXFSZ.
    rlimit size{};
    if (getrlimit(RLIMIT_FSIZE, &size) == 0 && size.rlim_cur < static_cast<rlim_t>(bytes)) refuse(EFBIG);
    if (named) name_.token = random_word() | 1;
    file_ = named ? open(name_.path().c_str(), O_RDWR | O_CLOEXEC | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR)
                  : open("/dev/shm", O_RDWR | O_CLOEXEC | O_TMPFILE, S_IRUSR | S_IWUSR);
    if (file_ < 0) refuse_to_open(errno);
    linked_ = named;
    struct stat status{};
    if (ftruncate(file_, bytes) != 0 || fstat(file_, &status) != 0) refuse(errno);
    name_.descriptor = file_;
    name_.device = status.st_dev;
    name_.inode = status.st_ino;
    map();
  }
  /// Opens a peer's.
  explicit shared_segment(segment_name name) : name_(name), owner_(false) {
    // In another PID namespace, the path may lead to some other process's file.
    struct stat status{};
    if (stat(name.path().c_str(), &status) != 0) refuse_to_open(errno);
    if (status.st_dev != name.device || status.st_ino != name.inode) refuse_to_open(ENOENT);
    file_ = open(name.path().c_str(), O_RDWR | O_CLOEXEC);
    if (file_ < 0) refuse_to_open(errno);
    map();
    close_file();
  }
  shared_segment(const shared_segment&) = delete;
  shared_segment& operator=(const shared_segment&) = delete;
  ~shared_segment() {
    close_file();
    munmap(data_, name_.bytes);
  }

  std::byte* data() const { return static_cast<std::byte*>(data_); }
  segment_name name() const { return name_; }

  /// Refuses unless /dev/shm has `bytes` beyond the reserve for this many ranks.
  void check_room(std::int64_t bytes, int node_ranks) {
    struct statvfs space{};
    if (fstatvfs(file_, &space) != 0 || space.f_blocks == 0) return;  // it has no limit
    const auto size = [&](fsblkcnt_t blocks) { return static_cast<std::int64_t>(blocks * space.f_frsize); };
    if (size(space.f_bavail) - bytes < shared_memory_reserve(size(space.f_blocks), node_ranks))
      refuse(ENOSPC);
  }

  /// Takes the pages, which turns a full /dev/shm into an error here, rather than SIGBUS on a later write.
  /// `before_piece(bytes)` may throw.
  template <class BeforePiece>
  void claim(const BeforePiece& before_piece) {
    for (std::int64_t start = 0; start < name_.bytes;) {
      const std::int64_t bytes = std::min(piece_bytes, name_.bytes - start);
      before_piece(bytes);
      const int failure = posix_fallocate(file_, start, bytes);
      if (failure != 0 && failure != EINTR) refuse(failure);
      if (failure == 0) start += bytes;
    }
  }

  /// Once the peers have mapped it.
  void close_name() {
    if (std::exchange(linked_, false)) unlink(name_.path().c_str());
  }
  /// Once the peers have mapped it, and it is claimed.
  void close_file() {
    close_name();
    if (file_ >= 0) close(std::exchange(file_, -1));
  }

 private:
  /// Small beside the reserve, so that jobs that claim at once cannot together use it up.
  static constexpr std::int64_t piece_bytes = std::int64_t{1} << 20;

  void map() {
    data_ = mmap(nullptr, name_.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
    if (data_ == MAP_FAILED) refuse(errno);
  }

  std::string explain(int failure) const {
    const char* remedy = "";
    if (failure == ENOSPC)
      remedy =
          " beyond what MPI and NCCL need; enlarge /dev/shm (docker run --shm-size), or lower max_inbox_rows";
    if (failure == ENOENT) remedy = "; the ranks of a node must see the same /dev/shm";
    if (failure == EFBIG) remedy = "; raise ulimit -f";
    if (failure == EMFILE) remedy = "; raise ulimit -n";
    return text("could not ", owner_ ? "create " : "open a peer's ", name_.bytes,
                " bytes of shared memory in /dev/shm: ", std::generic_category().message(failure), remedy,
                ".");
  }

  [[noreturn]] void refuse(int failure) {
    close_file();
    throw error(errc::backend, explain(failure), failure);
  }

  [[noreturn]] void refuse_to_open(int failure) {
    if (name_.token != 0 || failure == EMFILE || failure == ENOSPC) refuse(failure);
    throw name_needed(errc::backend, explain(failure), failure);
  }

  segment_name name_;
  bool owner_;
  bool linked_ = false;
  int file_ = -1;
  void* data_ = nullptr;
};

}  // namespace hmoe::detail
