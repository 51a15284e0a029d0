/// @file
/// Ranks as threads of one process. It needs no launcher and no library.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/transport/thread_endpoint.hpp>

namespace hmoe {

/// One rank's end of a group of threads. A receiver copies straight out of the sender's buffer.
/// No member is collective or waits for a peer. Use each end from one thread at a time.
/// Every call on a moved-from end, except `features`, throws `errc::invalid_argument`.
class thread_transport {
 public:
  /// The ends of a new group, in rank order. Give each to its own thread.
  /// Throws `errc::invalid_argument` unless `ranks` is from 1 to `limits::ranks`.
  static std::vector<thread_transport> make_group(int ranks) {
    const auto shared = std::make_shared<detail::thread_group>(ranks);
    std::vector<thread_transport> group;
    group.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) group.push_back(thread_transport(shared, rank));
    return group;
  }

  /// This rank's end of a new group among some ranks of `job`, as `run_with_recovery` makes them.
  /// Throws `errc::invalid_argument` unless this rank is a member.
  thread_transport(const thread_transport& job, const member_list& members)
      : endpoint_(job.endpoint_, members) {}

  /// Takes over the rank. Move it only before a dispatcher or communicator is made on it.
  thread_transport(thread_transport&&) = default;
  /// An end keeps its group and rank for life.
  thread_transport& operator=(thread_transport&&) = delete;
  /// Withdraws the sends that no peer has received. The other ends stay valid.
  ~thread_transport() = default;

  /// This end's place in the group, from 0.
  int rank() const { return endpoint_.rank(); }
  /// The number of ranks in the group.
  int size() const { return endpoint_.size(); }
  /// It matches tags, takes only host memory, receives short messages, withdraws batches, and may be called
  /// from any thread.
  static transport_features features() {
    return {.matches_tags = true, .any_thread = true, .short_receives = true, .withdraws_batches = true};
  }

  /// Offers the batch's sends to the peers. It allocates only for a batch longer than any before.
  /// Throws `errc::poisoned` after `abandon`.
  void start(const batch& messages) { endpoint_.start(messages); }
  /// Copies the messages that are on offer, and says whether the batch is done. Throws `errc::out_of_order`
  /// for a message of another tag or size, and `errc::backend` soon after a rank of `run_thread_ranks` has
  /// thrown.
  bool test() { return endpoint_.test(); }
  /// Appends the peers whose messages are unfinished, some perhaps twice.
  void waiting_for(std::vector<int>& peers) { endpoint_.waiting_for(peers); }
  /// Withdraws the batch, and refuses later ones. Returns true, since its memory is never touched again.
  bool abandon() { return endpoint_.abandon(); }
  /// Queues a copy of `notice` for every other rank, and returns true.
  bool notify(std::string_view notice) { return endpoint_.notify(notice); }
  /// As `notify`, for one other rank.
  bool notify_one(int peer, std::string_view notice) { return endpoint_.notify_one(peer, notice); }
  /// Removes and returns the oldest notice that has arrived, if any.
  std::optional<std::string> poll_notice() { return endpoint_.poll_notice(); }

  /// @private
  friend std::shared_ptr<const std::atomic<bool>> rank_left_flag(const thread_transport& self) {
    return self.endpoint_.rank_left();
  }

 private:
  /// @private
  template <class Body>
  friend void run_thread_ranks(int ranks, const Body& body);

  thread_transport(std::shared_ptr<detail::thread_group> group, int rank)
      : endpoint_(std::move(group), rank) {}

  detail::thread_endpoint endpoint_;
};

/// Calls `body(thread_transport&)` on a new thread for each rank, and blocks until they have all returned.
/// If one throws, the others throw from their next wait on the transport, and the first exception is
/// rethrown. Throws `errc::invalid_argument` unless `ranks` is from 1 to `limits::ranks`.
template <class Body>
void run_thread_ranks(int ranks, const Body& body) {
  std::vector<thread_transport> ends = thread_transport::make_group(ranks);
  const auto group = ends.front().endpoint_.group();  // a copy, since the body may move its end
  detail::run_on_threads(group, [&](int rank) { body(ends[rank]); });
}

}  // namespace hmoe
