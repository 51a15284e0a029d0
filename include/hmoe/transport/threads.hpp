/// @file
/// Ranks as threads of one process. It needs no launcher and no library.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <hmoe/core/limits.hpp>
#include <hmoe/core/transport.hpp>
#include <hmoe/detail/comm/notice.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/transport/peer_queues.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe {

/// One rank's end of a group of threads. A receiver copies straight out of the sender's buffer.
/// Every call on a moved-from one throws `invalid_argument`.
class thread_transport {
 public:
  /// The ends of a new group, in rank order. Give each to its own thread.
  static std::vector<thread_transport> make_group(int ranks) {
    detail::require_in_range("the number of thread ranks", ranks, 1, limits::ranks);
    const auto shared = std::make_shared<group_state>();
    for (int rank = 0; rank < ranks; ++rank) shared->desks.emplace_back(ranks);
    std::vector<thread_transport> group;
    group.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) group.push_back(thread_transport(shared, rank));
    return group;
  }

  thread_transport(thread_transport&&) = default;
  thread_transport& operator=(thread_transport&&) = delete;
  ~thread_transport() {
    // In a forked child, a thread that is gone may hold the lock.
    if (group_ && !group_->process.inherited()) abandon();
  }

  int rank() const {
    check_not_moved();
    return rank_;
  }
  int size() const { return static_cast<int>(shared().desks.size()); }
  static transport_features features() { return {.matches_tags = true, .any_thread = true}; }

  void start(const batch& messages) {
    desk& mine = desk_of(rank_);
    if (abandoned_)
      detail::fail(errc::poisoned, "the transport was abandoned after an earlier failure; make a new group.");
    receives_.assign(messages.receives);
    const std::lock_guard lock(mine.mutex);
    mine.tag = messages.tag;
    mine.sends.assign(messages.sends);
    mine.untaken = messages.sends.size();
    since_a_rank_threw_.reset();
  }

  bool test() {
    const desk& mine = desk_of(rank_);
    std::erase_if(receives_.peers(), [&](int peer) { return take_from(peer); });
    if (receives_.peers().empty() && mine.untaken == 0) return true;
    if (group_->a_rank_threw) give_up_soon();
    return false;
  }

  void waiting_for(std::vector<int>& peers) {
    desk& mine = desk_of(rank_);
    peers.insert(peers.end(), receives_.peers().begin(), receives_.peers().end());
    const std::lock_guard lock(mine.mutex);
    for (const int peer : mine.sends.peers()) {
      if (mine.sends.front(peer) != nullptr) peers.push_back(peer);
    }
  }

  bool abandon() {
    desk& mine = desk_of(rank_);
    abandoned_ = true;
    receives_.assign({});
    const std::lock_guard lock(mine.mutex);
    mine.sends.assign({});
    return true;
  }

  bool notify(std::string_view notice) {
    int nobody = -1;
    shared().first_to_notify.compare_exchange_strong(nobody, rank_);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_) continue;
      const std::lock_guard lock(desk_of(peer).notice_mutex);
      desk_of(peer).notices.emplace_back(notice);
    }
    return true;
  }

  std::optional<std::string> poll_notice() {
    desk& mine = desk_of(rank_);
    const std::lock_guard lock(mine.notice_mutex);
    if (mine.notices.empty()) return std::nullopt;
    std::string notice = std::move(mine.notices.front());
    mine.notices.pop_front();
    return notice;
  }

  /// @private
  friend std::shared_ptr<const std::atomic<bool>> rank_left_flag(const thread_transport& self) {
    return {self.group_, &self.shared().a_rank_threw};
  }

 private:
  template <class Body>
  friend void run_thread_ranks(int ranks, const Body& body);

  /// Time enough for a caller that listens for notices to hear the cause there.
  static constexpr detail::time_span notice_wait{0.2};

  /// What a rank shows to the others. Receivers share the lock: each pops only its own queue.
  struct desk {
    explicit desk(int ranks) : sends(ranks) {}

    std::shared_mutex mutex;
    std::uint64_t tag = 0;
    detail::peer_queues<outgoing_message> sends;
    std::atomic<std::size_t> untaken = 0;
    std::mutex notice_mutex;
    std::deque<std::string> notices;
  };

  struct group_state {
    detail::process_mark process;
    std::deque<desk> desks;
    std::atomic<int> first_to_notify = -1;
    std::atomic<bool> a_rank_threw = false;
  };

  thread_transport(std::shared_ptr<group_state> group, int rank)
      : group_(std::move(group)), rank_(rank), receives_(size()) {}

  void check_not_moved() const {
    detail::require(group_ != nullptr, "this thread_transport was moved from.");
  }
  group_state& shared() const {
    check_not_moved();
    return *group_;
  }
  desk& desk_of(int rank) const { return shared().desks.at(rank); }

  /// Copies what the peer offers. Returns whether nothing more is awaited from it.
  bool take_from(int peer) {
    desk& theirs = desk_of(peer);
    if (theirs.untaken == 0) return false;
    const std::shared_lock lock(theirs.mutex);
    while (const incoming_message* const wanted = receives_.front(peer)) {
      const outgoing_message* const offered = theirs.sends.front(rank_);
      if (offered == nullptr) return false;
      if (theirs.tag != desk_of(rank_).tag || offered->bytes != wanted->bytes)
        detail::fail(errc::out_of_order, "rank ", peer, " sent a message of another call.");
      std::memcpy(wanted->data, offered->data, wanted->bytes);
      receives_.pop(peer);
      theirs.sends.pop(rank_);
      --theirs.untaken;
    }
    return true;
  }

  void give_up_soon() {
    if (!since_a_rank_threw_) since_a_rank_threw_.emplace(notice_wait);
    if (since_a_rank_threw_->expired())
      detail::fail(errc::backend, "another thread rank threw an exception.");
  }

  /// Ends the other ranks' waits. Call it while handling the exception.
  void announce_exception() {
    detail::notice mine{.from = {.rank = rank_,
                                 .why = detail::stop_reason::failure,
                                 .during = {.what = detail::operation::users_code}},
                        .awaited = {},
                        .cause = "an exception of unknown type."};
    try {
      throw;
    } catch (const std::exception& failure) {
      mine.cause = detail::cause_of(failure);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the cause above says so
    }
    notify(mine.encode());
    group_->a_rank_threw = true;
  }

  std::shared_ptr<group_state> group_;
  int rank_;
  bool abandoned_ = false;
  detail::peer_queues<incoming_message> receives_;
  std::optional<detail::wait_clock> since_a_rank_threw_;
};

/// Calls `body(thread_transport&)` on a thread per rank, and waits for them all. If one throws, the others'
/// waits on the transport throw too, and its exception is rethrown.
template <class Body>
void run_thread_ranks(int ranks, const Body& body) {
  std::vector<thread_transport> group = thread_transport::make_group(ranks);
  const auto shared = group.front().group_;
  std::vector<std::exception_ptr> failures(ranks);
  std::atomic<int> first_to_throw = -1;
  const auto note_failure = [&](int rank) {
    failures[rank] = std::current_exception();
    int nobody = -1;
    first_to_throw.compare_exchange_strong(nobody, rank);
    // With an end of its own, since the body may have moved the rank's.
    thread_transport(shared, rank).announce_exception();
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      try {
        threads.emplace_back([&, rank] {
          try {
            body(group[rank]);
          } catch (...) {
            note_failure(rank);
          }
        });
      } catch (...) {
        note_failure(rank);
        break;
      }
    }
  }
  if (first_to_throw < 0) return;
  // A rank that told its peers of its failure may still have been unwinding when they threw.
  const std::exception_ptr& origin = failures[shared->first_to_notify];
  std::rethrow_exception(origin ? origin : failures[first_to_throw]);
}

}  // namespace hmoe
