// Which processes have a GPU block mapped. They must close it before its owner frees it, and they say so in
// shared host memory, so that no destructor needs the transport.
#pragma once

#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

#include <hmoe/detail/comm/shared_segment.hpp>

namespace hmoe::detail {

class importer_list {
 public:
  /// The owner's. It is a page, so it may come out of the reserve.
  explicit importer_list(const block_terms& terms)
      : segment_((first_importer + terms.node_ranks) * std::int64_t{sizeof(std::int64_t)}, terms.named) {
    segment_.claim([](std::int64_t /*bytes*/) {});
    word(owners_namespace) = pid_namespace();
  }

  /// An importer's, which is on the list while this lives.
  explicit importer_list(segment_name name) : segment_(name), place_(first_importer + word(places_taken)++) {
    const std::int64_t own_namespace = pid_namespace();
    word(place_) = own_namespace != 0 && own_namespace == word(owners_namespace) ? getpid() : unknown_process;
  }
  importer_list(const importer_list&) = delete;
  importer_list& operator=(const importer_list&) = delete;
  ~importer_list() {
    if (place_ >= first_importer) word(place_) = 0;
  }

  segment_name name() const { return segment_.name(); }
  void close_name() { segment_.close_file(); }

  /// Whether every importer has left the list, or died.
  bool empty() const {
    for (std::int64_t place = first_importer; place < first_importer + word(places_taken); ++place) {
      const auto process = static_cast<pid_t>(word(place));
      if (process == unknown_process || (process != 0 && (kill(process, 0) == 0 || errno != ESRCH)))
        return false;
    }
    return true;
  }

 private:
  // The segment's words.
  static constexpr std::int64_t owners_namespace = 0;
  static constexpr std::int64_t places_taken = 1;
  static constexpr std::int64_t first_importer = 2;

  /// An importer whose process id would mean nothing to the owner.
  static constexpr pid_t unknown_process = -1;

  /// 0 if it is not known.
  static std::int64_t pid_namespace() {
    struct stat status{};
    return stat("/proc/self/ns/pid", &status) == 0 ? static_cast<std::int64_t>(status.st_ino) : 0;
  }

  std::atomic_ref<std::int64_t> word(std::int64_t index) const {
    return std::atomic_ref(reinterpret_cast<std::int64_t*>(segment_.data())[index]);
  }

  shared_segment segment_;
  std::int64_t place_ = 0;
};

}  // namespace hmoe::detail
