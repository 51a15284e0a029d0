// What the UCX transport of a whole job shares with those of its members.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/core/limits.hpp>
#include <hmoe/core/transport.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/transport/ucx_meeting.hpp>

namespace hmoe::detail {

/// Its users hold its lock, since a split call's thread may use one transport while the caller's uses
/// another.
class ucx_network {
  static_assert(limits::ranks <= std::int64_t{1} << ucx_tags::sender_bits);

 public:
  struct settings {
    std::optional<bool> zero_copy;
    bool only_loopback = false;
    std::string_view job_name{};
  };

  ucx_network(int rank, int size, const settings& given)
      : worker(given.zero_copy, given.only_loopback),
        peers(worker, rank, size, given.job_name),
        loss_told_(size) {}
  ucx_network(const ucx_network&) = delete;
  ucx_network& operator=(const ucx_network&) = delete;
  ~ucx_network() {
    flush();
    // A late peer may still read these by itself, through the kernel or a GPU's link.
    for (const ucx_message& message : worker.strays()) {
      if (message.held && !message.receives && !message.ended())
        deferred_releases::add({.held = message.held});
    }
  }

  /// A forked child leaves its copy alone, since the connections are its parent's.
  static std::shared_ptr<ucx_network> make(int rank, int size, const settings& given) {
    return {new ucx_network(rank, size, given), [process = process_mark()](const ucx_network* network) {
              if (!process.inherited()) delete network;
            }};
  }

  /// Blocks until all ranks have met. Gives whether the job was already running.
  bool meet_at(ucx_address address, ucx_deadline& deadline) {
    return meeting_.emplace(worker, peers, std::move(address)).await(deadline);
  }

  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }
  void mark_failed() { failed_ = true; }

  /// Makes progress, drops what no batch will ask for, and lets restarted processes in.
  void tend() {
    worker.progress();
    worker.discard(ucx_tags::of(ucx_tags::filler), ucx_tags::all_bits);
    for (const ucp_tag_t transport : retired_) worker.discard(transport, ucx_tags::transport_mask);
    if (meeting_) meeting_->tend(members_);
  }

  void add_members(const member_list& members) {
    members_ = members.ranks;
    std::erase(retired_, ucx_tags::of_transport(members.key));
    // A rank that was lost during an election may be on its list.
    std::fill(loss_told_.begin(), loss_told_.end(), 0);
  }

  void retire(ucp_tag_t transport) {
    retired_.push_back(transport);
    if (retired_.size() > most_retired) retired_.pop_front();
  }

  /// Under recovery, each rank whose connection has broken, once for each list of members.
  std::optional<int> next_loss() {
    for (int peer = 0; !members_.empty() && peer < peers.size(); ++peer) {
      const std::uint64_t process = peers.cards()[peer].head.word;
      if (peers.is_lost(peer) && std::exchange(loss_told_[peer], process) != process) return peer;
    }
    return std::nullopt;
  }

  ucx_worker worker;
  ucx_directory peers;

 private:
  /// A stalled peer may send to a transport that is this many recoveries old.
  static constexpr std::size_t most_retired = 8;
  /// Closing a socket can drop what it has not delivered. A peer confirms delivery only while it polls.
  static constexpr time_span closing_wait{1};
  /// Enough for a failure's notices, and within the two seconds after a deadline.
  static constexpr time_span closing_wait_after_failure{0.25};

  void flush() {
    const ucp_request_param_t plainly{};
    std::vector<ucx_owner<void, ucp_request_free>> flushes;
    for (int peer = 0; peer < peers.size(); ++peer) {
      const ucx_link* const link = peers.used_link(peer);
      if (link == nullptr || link->broken()) continue;
      if (void* const request = ucp_ep_flush_nbx(link->handle(), &plainly); UCS_PTR_IS_PTR(request))
        flushes.emplace_back(request);
    }
    poll_for(failed_ ? closing_wait_after_failure : closing_wait, [&] {
      worker.progress();
      return std::ranges::none_of(flushes, [](const auto& request) {
        return ucp_request_check_status(request.get()) == UCS_INPROGRESS;
      });
    });
  }

  std::mutex mutex_;
  std::optional<ucx_meeting> meeting_;
  std::vector<int> members_;              // the latest
  std::vector<std::uint64_t> loss_told_;  // by rank, the word of the process
  std::deque<ucp_tag_t> retired_;
  bool failed_ = false;
};

}  // namespace hmoe::detail
