// The thread transport's machinery. A receiver copies straight out of the sender's buffer.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <exception>
#include <map>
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
#include <hmoe/detail/values/members.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

/// What a rank shows to the others. Receivers share the lock: each pops only its own queue.
struct posted_messages {
  explicit posted_messages(int ranks) : sends(ranks) {}

  std::shared_mutex mutex;
  std::uint64_t tag = 0;
  peer_queues<outgoing_message> sends;
  std::atomic<std::size_t> unreceived = 0;
  std::mutex notice_mutex;
  std::deque<std::string> notices;
};

struct thread_group {
  explicit thread_group(int ranks) {
    require_in_range("the number of thread ranks", ranks, 1, limits::ranks);
    for (int rank = 0; rank < ranks; ++rank) posted.emplace_back(ranks);
  }

  process_mark process;
  std::deque<posted_messages> posted;  // by rank
  std::atomic<int> first_to_notify = -1;
  std::atomic<bool> a_rank_threw = false;
  std::mutex members_mutex;
  std::map<std::uint64_t, std::weak_ptr<thread_group>> groups_of_members;  // by key
};

/// One rank's end of a group. `thread_transport` has the contracts.
class thread_endpoint {
 public:
  thread_endpoint(std::shared_ptr<thread_group> group, int rank)
      : group_(std::move(group)), rank_(rank), receives_(size()) {}
  thread_endpoint(const thread_endpoint& job, const member_list& members)
      : thread_endpoint(job.group_of(members), rank_among(members, job.rank(), job.size())) {}
  thread_endpoint(thread_endpoint&&) = default;
  thread_endpoint& operator=(thread_endpoint&&) = delete;
  ~thread_endpoint() {
    // In a forked child, a thread that is gone may hold the lock.
    if (group_ && !group_->process.inherited()) abandon();
  }

  int rank() const {
    check_not_moved();
    return rank_;
  }
  int size() const { return static_cast<int>(shared().posted.size()); }
  const std::shared_ptr<thread_group>& group() const { return group_; }
  std::shared_ptr<const std::atomic<bool>> rank_left() const { return {group_, &shared().a_rank_threw}; }

  void start(const batch& messages) {
    posted_messages& mine = posted_by(rank_);
    if (abandoned_)
      fail(errc::poisoned, "the transport was abandoned after an earlier failure; make a new group.");
    receives_.assign(messages.receives);
    open_sizes_ = messages.open_sizes;
    const std::lock_guard lock(mine.mutex);
    mine.tag = messages.tag;
    mine.sends.assign(messages.sends);
    mine.unreceived = messages.sends.size();
    since_a_rank_threw_.reset();
  }

  bool test() {
    const posted_messages& mine = posted_by(rank_);
    std::erase_if(receives_.peers(), [&](int peer) { return receive_from(peer); });
    if (receives_.peers().empty() && mine.unreceived == 0) return true;
    if (group_->a_rank_threw) fail_after_notice_wait();
    return false;
  }

  void waiting_for(std::vector<int>& peers) {
    posted_messages& mine = posted_by(rank_);
    peers.insert(peers.end(), receives_.peers().begin(), receives_.peers().end());
    const std::lock_guard lock(mine.mutex);
    for (const int peer : mine.sends.peers()) {
      if (mine.sends.front(peer) != nullptr) peers.push_back(peer);
    }
  }

  bool abandon() {
    posted_messages& mine = posted_by(rank_);
    abandoned_ = true;
    receives_.assign({});
    const std::lock_guard lock(mine.mutex);
    mine.sends.assign({});
    return true;
  }

  bool notify(std::string_view notice) {
    for (int peer = 0; peer < size(); ++peer) notify_one(peer, notice);
    return true;
  }

  bool notify_one(int peer, std::string_view bytes) {
    int nobody = -1;
    if (!notice::is_inquiry(bytes)) shared().first_to_notify.compare_exchange_strong(nobody, rank_);
    const std::lock_guard lock(posted_by(peer).notice_mutex);
    if (peer != rank_) posted_by(peer).notices.emplace_back(bytes);
    return true;
  }

  std::optional<std::string> poll_notice() {
    posted_messages& mine = posted_by(rank_);
    const std::lock_guard lock(mine.notice_mutex);
    if (mine.notices.empty()) return std::nullopt;
    std::string notice = std::move(mine.notices.front());
    mine.notices.pop_front();
    return notice;
  }

  /// Ends the other ranks' waits. Call it while handling the exception.
  void announce_exception() {
    notice mine{
        .from = {.rank = rank_, .why = stop_reason::failure, .during = {.what = operation::users_code}},
        .awaited = {},
        .cause = "an exception of unknown type."};
    try {
      throw;
    } catch (const std::exception& failure) {
      mine.cause = cause_of(failure);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the cause above says so
    }
    notify(mine.encode());
    group_->a_rank_threw = true;
  }

 private:
  /// Time enough for a caller that listens for notices to hear the cause there.
  static constexpr time_span notice_wait{0.2};

  void check_not_moved() const { require(group_ != nullptr, "this thread_transport was moved from."); }
  thread_group& shared() const {
    check_not_moved();
    return *group_;
  }
  posted_messages& posted_by(int rank) const { return shared().posted.at(rank); }

  /// The first member to ask makes it.
  std::shared_ptr<thread_group> group_of(const member_list& members) const {
    const std::lock_guard lock(shared().members_mutex);
    std::erase_if(group_->groups_of_members, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<thread_group>& known = group_->groups_of_members[members.key];
    std::shared_ptr<thread_group> found = known.lock();
    if (!found) known = found = std::make_shared<thread_group>(static_cast<int>(members.ranks.size()));
    return found;
  }

  /// Copies what the peer offers. Returns whether nothing more is awaited from it.
  bool receive_from(int peer) {
    posted_messages& theirs = posted_by(peer);
    if (theirs.unreceived == 0) return false;
    const std::shared_lock lock(theirs.mutex);
    while (const incoming_message* const wanted = receives_.front(peer)) {
      const outgoing_message* const offered = theirs.sends.front(rank_);
      if (offered == nullptr) return false;
      const bool fits = open_sizes_ ? offered->bytes <= wanted->bytes : offered->bytes == wanted->bytes;
      if (theirs.tag != posted_by(rank_).tag || !fits)
        fail(errc::out_of_order, "rank ", peer, " sent a message of another call.");
      std::memcpy(wanted->data, offered->data, offered->bytes);
      receives_.pop(peer);
      theirs.sends.pop(rank_);
      --theirs.unreceived;
    }
    return true;
  }

  void fail_after_notice_wait() {
    if (!since_a_rank_threw_) since_a_rank_threw_.emplace(notice_wait);
    if (since_a_rank_threw_->expired()) fail(errc::backend, "another thread rank threw an exception.");
  }

  std::shared_ptr<thread_group> group_;
  int rank_;
  bool abandoned_ = false;
  bool open_sizes_ = false;
  peer_queues<incoming_message> receives_;
  std::optional<wait_clock> since_a_rank_threw_;
};

/// Calls `body(rank)` on a thread for each rank of the group, joins them, and rethrows the first failure.
template <class Body>
void run_on_threads(const std::shared_ptr<thread_group>& group, const Body& body) {
  const int ranks = static_cast<int>(group->posted.size());
  std::vector<std::exception_ptr> failures(ranks);
  std::atomic<int> first_to_throw = -1;
  const auto note_failure = [&](int rank) {
    failures[rank] = std::current_exception();
    int nobody = -1;
    first_to_throw.compare_exchange_strong(nobody, rank);
    // With an end of its own, since the body may have moved the rank's.
    thread_endpoint(group, rank).announce_exception();
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      try {
        threads.emplace_back([&, rank] {
          try {
            body(rank);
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
  const std::exception_ptr& origin = failures[group->first_to_notify];
  std::rethrow_exception(origin ? origin : failures[first_to_throw]);
}

}  // namespace hmoe::detail
