// The UCX transport's machinery: batches and notices as tagged messages, which UCX matches in order.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/comm/election_notice.hpp>
#include <hmoe/detail/transport/late_messages.hpp>
#include <hmoe/detail/transport/ucx_network.hpp>
#include <hmoe/detail/values/members.hpp>

namespace hmoe::detail {

/// `ucx_transport` has the contracts.
class ucx_endpoint {
 public:
  ucx_endpoint(const std::string& address, int rank, int size, time_span timeout,
               std::optional<bool> zero_copy, std::string_view job_name)
      : ucx_endpoint(rank, size, timeout) {
    ucx_address resolved(address);
    network_ = ucx_network::make(rank, size, {zero_copy, resolved.is_loopback(), job_name});
    ucx_deadline deadline(timeout);
    const bool running = network_->meet_at(std::move(resolved), deadline);
    settle();
    if (!running) try_connections(deadline);
  }

  ucx_endpoint(const byte_gather& all_gather, int rank, int size, time_span timeout,
               std::optional<bool> zero_copy)
      : ucx_endpoint(rank, size, timeout) {
    require(all_gather != nullptr, "all_gather is empty.");
    const std::vector<ucx_card> cards = gather_cards(size, all_gather, [&] {
      network_ = ucx_network::make(rank, size, {.zero_copy = zero_copy});
      return network_->peers.own_card();
    });
    require(cards[rank].head.word == network_->peers.own_card().head.word, "another process is rank ", rank,
            " too.");
    for (const ucx_card& card : cards) network_->peers.enter(card);
    network_->peers.set_job_key(cards.front().head.word);
    settle();
    ucx_deadline deadline(timeout);
    try_connections(deadline);
  }

  ucx_endpoint(const ucx_endpoint& job, const member_list& members)
      : network_(job.network_),
        ranks_(members.ranks),
        rank_(rank_among(members, job.rank(), job.size())),
        tags_(ucx_tags::of_transport(members.key)),
        features_(job.features_),
        unconfirmed_(ranks_.size()) {
    require(!job.of_members(),
            "members are chosen from the transport of the whole job, not from other members'.");
    const auto lock = network_->lock();
    for (const int member : ranks_) processes_.push_back(network_->peers.cards()[member].head.word);
    network_->add_members(members);
  }

  ucx_endpoint(const ucx_endpoint&) = delete;
  ucx_endpoint& operator=(const ucx_endpoint&) = delete;
  ~ucx_endpoint() {
    if (!network_ || process_.inherited()) return;
    const auto lock = network_->lock();
    give_up_messages();
    if (of_members() && tags_ != ucx_tags::of_transport(network_->peers.job_key())) network_->retire(tags_);
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  transport_features features() const { return features_; }

  void start(const batch& messages) {
    if (abandoned_)
      fail(errc::poisoned, "the transport was abandoned after an earlier failure; make a new one.");
    const auto lock = network_->lock();
    ucx_worker& worker = network_->worker;
    worker.discard(ucx_tags::of(ucx_tags::filler), ucx_tags::all_bits);
    open_sizes_ = messages.open_sizes;
    since_break_.reset();
    for (const auto& [peer, data, bytes] : messages.receives) {
      link(peer);  // so that the peer's death is noticed
      worker.receive(worker.add(batch_, ucx_tags::of_data(tags_, peer, messages.tag), peer, data, bytes),
                     copies());
    }
    const ucp_tag_t tag = ucx_tags::of_data(tags_, rank_, messages.tag);
    for (const auto& [peer, data, bytes] : messages.sends) {
      const ucx_link& to = link(peer);
      worker.send(to, worker.add(batch_, tag, peer, data, bytes), copies());
      unconfirmed_[peer] += bytes + socket_bytes_per_message;
    }
    // A send ends once its last segment is in UCX's buffer, where it stays until the next poll if the socket
    // is full. An empty message behind it ends only when that segment has left.
    for (const auto& [peer, data, bytes] : messages.sends) {
      if (unconfirmed_[peer] < least_socket_bytes) continue;
      unconfirmed_[peer] = 0;
      worker.send(link(peer), worker.add(batch_, ucx_tags::of(ucx_tags::filler), peer), false);
    }
  }

  bool test() {
    const auto lock = network_->lock();
    do {
      while (!batch_.empty() && succeeded(batch_.front())) network_->worker.recycle(batch_, batch_.begin());
      if (batch_.empty()) return true;
    } while (network_->worker.progress_once());
    check_connection(batch_.front());
    return false;
  }

  void waiting_for(std::vector<int>& peers) {
    const auto lock = network_->lock();
    for (const ucx_message& message : batch_) {
      if (message.status != UCS_OK && (peers.empty() || peers.back() != message.peer))
        peers.push_back(message.peer);
    }
  }

  bool abandon() {
    const auto lock = network_->lock();
    abandoned_ = true;
    network_->mark_failed();
    give_up_messages();
    return late_.empty();
  }

  std::function<byte_spans()> late_memory() const { return list_late_memory(late_); }

  bool notify(std::string_view notice) {
    for (int peer = 0; peer < size(); ++peer) notify_one(peer, notice);
    return true;
  }

  bool notify_one(int peer, std::string_view notice) {
    require_in_range("the peer", peer, 0, size() - 1);
    const auto lock = network_->lock();
    if (peer != rank_)
      network_->worker.post(link(peer), ucx_tags::of(ucx_tags::notice, tags_), std::string(notice));
    return true;
  }

  std::optional<std::string> poll_notice() {
    const auto lock = network_->lock();
    network_->tend();
    std::optional<std::string> notice = network_->worker.take(ucx_tags::of(ucx_tags::notice, tags_));
    if (notice || of_members()) return notice;
    // So that an election need not wait for a process that is known to be gone.
    const std::optional<int> lost = network_->next_loss();
    if (!lost) return std::nullopt;
    return election_notice{{.what = election_notice::kind::leaving, .from = *lost}}.encode();
  }

 private:
  /// Time enough for a peer's last messages, and for the notice that says why it went.
  static constexpr time_span notice_wait{0.2};
  /// Half of what Linux gives a new connection to send from.
  static constexpr std::int64_t least_socket_bytes = std::int64_t{40} << 10;
  /// Linux charges that for its own records too.
  static constexpr std::int64_t socket_bytes_per_message = std::int64_t{1} << 10;

  ucx_endpoint(int rank, int size, time_span timeout) : rank_(rank) {
    check_timeout(timeout);
    require_in_range("size", size, 1, limits::ranks);
    require_in_range("rank", rank, 0, size - 1);
    ranks_.resize(size);
    std::iota(ranks_.begin(), ranks_.end(), 0);
    unconfirmed_.resize(size);
  }

  bool copies() const { return features_.withdraws_batches; }
  const ucx_link& link(int peer) {
    ucx_directory& all = network_->peers;
    return of_members() ? all.link(ranks_.at(peer), processes_.at(peer)) : all.link(peer);
  }
  bool of_members() const { return !processes_.empty(); }

  /// Once every card is known.
  void settle() {
    const auto all = [&](auto flag) {
      return std::ranges::all_of(network_->peers.cards(),
                                 [&](const ucx_card& card) { return card.head.*flag != 0; });
    };
    const bool zero_copy = all(&ucx_card::fixed_part::zero_copy);
    features_ = {.matches_tags = true,
                 .device_memory = zero_copy && all(&ucx_card::fixed_part::takes_cuda),
                 .any_thread = true,
                 .short_receives = true,
                 .withdraws_batches = !zero_copy};
    tags_ = ucx_tags::of_transport(network_->peers.job_key());
  }

  /// A barrier, over the connections that every object's construction uses.
  void try_connections(ucx_deadline& deadline) {
    for (int distance = 1; distance < size(); distance *= 2) {
      const outgoing_message send{(rank_ + size() - distance) % size(), &probe_[0], 1};
      const incoming_message receive{(rank_ + distance) % size(), &probe_[1], 1};
      start({.sends = {&send, 1}, .receives = {&receive, 1}, .tag = network_->peers.job_key()});
      if (deadline.poll([&] { return test(); })) continue;
      const int peer = batch_.front().peer;
      throw error(errc::timeout,
                  text("rank ", rank_, " waited ", deadline.limit().count(), " s for rank ", peer,
                       " to construct a ucx_transport. If all ranks run, check the firewall, and name the "
                       "network with UCX_NET_DEVICES."),
                  0, {peer});
    }
  }

  bool succeeded(const ucx_message& message) const {
    if (!message.receives)
      return message.status == UCS_OK || (message.ended() && message.tag == ucx_tags::of(ucx_tags::filler));
    if (message.status == UCS_ERR_MESSAGE_TRUNCATED ||
        (message.status == UCS_OK && !open_sizes_ && message.received != message.bytes))
      fail(errc::out_of_order, "rank ", message.peer, " sent a message of another call.");
    return message.status == UCS_OK;
  }

  /// The first unfinished message will do: every chain of waits ends at a rank whose first is the lost one's.
  void check_connection(const ucx_message& awaited) {
    const ucs_status_t status = awaited.ended() ? awaited.status : link(awaited.peer).status();
    if (status == UCS_OK) return since_break_.reset();
    if (!since_break_) since_break_.emplace(notice_wait);
    if (!since_break_->expired()) return;
    throw error(errc::backend,
                text("the connection to rank ", awaited.peer, " failed: ", ucs_status_string(status),
                     ". See why that rank ended, or check the network and UCX_NET_DEVICES."),
                status, {awaited.peer});
  }

  /// Cancels what it can, and leaves the rest to the worker.
  void give_up_messages() {
    for (ucx_message& message : batch_) {
      if (message.receives && !message.ended())
        ucp_request_cancel(network_->worker.handle(), message.request());
      if (message.ended() || message.bytes == 0) continue;
      network_->mark_failed();
      if (copies() && message.withdraw()) continue;
      message.held = std::make_shared<std::shared_ptr<const void>>(probe_);  // which it may be in
      late_.push_back({{message.data, message.bytes}, message.held});
    }
    network_->worker.adopt(batch_);
  }

  process_mark process_;
  std::shared_ptr<ucx_network> network_;
  std::vector<int> ranks_;  // in the whole job
  int rank_;
  std::vector<std::uint64_t> processes_;  // of members, the words on their cards
  ucp_tag_t tags_ = 0;
  transport_features features_;
  std::vector<std::int64_t> unconfirmed_;  // by peer, the bytes since the last filler
  std::shared_ptr<std::byte[]> probe_{new std::byte[2]{}};
  ucx_messages batch_;
  bool open_sizes_ = false;
  bool abandoned_ = false;
  std::optional<wait_clock> since_break_;
  std::vector<late_message> late_;
};

}  // namespace hmoe::detail
