// Duplicates the user's communicator, with a deadline. If that passes, a roll call names the missing ranks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <hmoe/detail/comm/open_files.hpp>
#include <hmoe/detail/comm/roll_call.hpp>
#include <hmoe/detail/transport/mpi_notices.hpp>

namespace hmoe::detail {

/// There is no private communicator yet, so this roll call uses the user's, with its largest tag but one.
class construction_roll_call {
 public:
  construction_roll_call(MPI_Comm comm, time_span timeout) : notices_(borrow(comm)), timeout_(timeout) {}

  /// Joins another rank's roll call, if there is one.
  void listen() {
    if (verdict_) return;
    if (const std::optional<std::string> heard = notices_.poll_notice()) hold(heard);
  }

  [[noreturn]] void fail() {
    if (!verdict_) hold(std::nullopt);
    const std::vector<int> missing = verdict_->suspects();
    const std::string trouble = open_file_problem();
    throw error(
        errc::timeout,
        text("rank ", notices_.rank(), " waited ", timeout_.count(), " s for ",
             missing.empty() ? "the other ranks" : name_ranks(missing),
             " to construct an mpi_transport. Every rank of the communicator must; if all do, check the "
             "network and ulimit -n.",
             trouble.empty() ? "" : " This rank " + trouble),
        0, missing);
  }

 private:
  /// Tells these notices from the user's messages.
  static constexpr std::uint64_t key = 0x686d6f652d647570;

  /// A transport for nothing but notices.
  struct only_notices : mpi_notices {
    static void start(const batch& /*messages*/) {}
    static bool test() { return true; }
  };

  static only_notices borrow(MPI_Comm comm) {
    auto lock = lock_mpi();
    const auto channel = std::make_shared<mpi_channel>(comm);
    channel->add_user(nullptr);  // for good, so that it is never closed
    lock.unlock();
    const mpi_notices all = notices_of_all(channel);
    return {{channel, all.ranks(), all.rank(), key}};
  }

  void hold(const std::optional<std::string>& heard) {
    erased_transport<only_notices> peers(notices_);
    const topology unknown;
    verdict_ =
        roll_call(peers, unknown, {.from = {.rank = notices_.rank()}, .awaited = {}, .cause = {}}, heard)
            .verdict();
  }

  only_notices notices_;
  time_span timeout_;
  std::optional<error> verdict_;
};

/// Collective, and blocks for at most `timeout` and a roll call. It takes the MPI lock.
inline std::shared_ptr<mpi_channel> duplicate_communicator(MPI_Comm comm, time_span timeout) {
  // Duplicating takes several rounds, and MPI may attend to its sockets only every few polls.
  constexpr int polls_between_sleeps = 8;
  // Short beside a roll call. Until then the user's communicator is left alone.
  constexpr time_span usual_wait{0.25};
  check_timeout(timeout);
  require(mpi_running(), "MPI is not running; call MPI_Init first, and MPI_Finalize last.");
  require(comm != MPI_COMM_NULL, "the MPI communicator is MPI_COMM_NULL.");
  auto lock = lock_mpi();
  int two_groups = 0;
  check_mpi(MPI_Comm_test_inter(comm, &two_groups), "MPI_Comm_test_inter");
  require(two_groups == 0, "the MPI communicator joins two groups; call MPI_Intercomm_merge first.");
  const auto copy = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
  mpi_request pending{.peer = -1};
  check_mpi(MPI_Comm_idup(comm, copy.get(), &pending.handle), "MPI_Comm_idup");
  lock.unlock();

  const auto made = [&] {
    auto held = lock_mpi();
    untidy_channels::tidy_if_due(held);
    for (int poll = 0; poll < polls_between_sleeps; ++poll) {
      if (request_done(pending)) return true;
    }
    return false;
  };
  try {
    if (!poll_for(std::min(timeout, usual_wait), made)) {
      construction_roll_call others(comm, timeout);
      if (!poll_for(timeout - usual_wait, [&] { return made() || (others.listen(), false); })) others.fail();
    }
  } catch (...) {
    deferred_releases::add({.held = copy});  // MPI may yet write it
    throw;
  }
  lock.lock();
  check_mpi(MPI_Comm_set_errhandler(*copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return std::make_shared<mpi_channel>(*copy);
}

}  // namespace hmoe::detail
