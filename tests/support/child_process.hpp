// A forked child, for tests of what happens to a whole process.
#pragma once

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>

#include <hmoe/detail/core/deadline.hpp>

namespace hmoe::test {

class child_process {
 public:
  static constexpr int threw = 100;
  static constexpr int hung_or_crashed = -1;

  /// The child exits with `body()`.
  template <class Body>
  explicit child_process(const Body& body) : id_(fork()) {
    if (id_ < 0) detail::fail(errc::backend, "could not fork.");
    if (id_ > 0) return;
    try {
      _exit(body());
    } catch (const std::exception& failure) {
      std::fprintf(stderr, "%s\n", failure.what());
    }
    _exit(threw);
  }

  void signal(int number) const { kill(id_, number); }

  /// Once.
  int exit_status() const {
    int status = 0;
    if (!detail::poll_for(detail::default_timeout, [&] { return waitpid(id_, &status, WNOHANG) == id_; })) {
      signal(SIGKILL);
      waitpid(id_, &status, 0);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : hung_or_crashed;
  }

 private:
  pid_t id_;
};

}  // namespace hmoe::test
