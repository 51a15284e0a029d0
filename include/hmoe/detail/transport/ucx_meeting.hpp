// How processes that know only rank 0's address find each other, at the start and after a restart.
//
// Each calls at that address with its card, and rank 0 answers with everyone's. A process that is let into a
// running job shows its card to all, ahead of any notice. If rank 0 is lost, the survivors call at its
// address until a new one listens there, and give that one the cards.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/rank_text.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/transport/ucx_address.hpp>
#include <hmoe/detail/transport/ucx_directory.hpp>

namespace hmoe::detail {

/// One timeout for all the waits of a construction.
class ucx_deadline {
 public:
  explicit ucx_deadline(time_span limit) : limit_(limit), clock_(limit) {}

  time_span limit() const { return limit_; }

  /// As `poll_for`, with the time that is left.
  template <class Done>
  bool poll(const Done& done) {
    bool finished = false;
    poll_for(limit_, [&] {
      const bool expired = clock_.expired();
      finished = done();
      return finished || expired;
    });
    return finished;
  }

 private:
  time_span limit_;
  wait_clock clock_;
};

struct ucx_greeting {
  enum class kind : std::int64_t { call, refusal, start, admission, arrival, clash };

  struct fixed_part {
    kind what;
    std::uint64_t job_key;  // 0 from a process that has no job yet
  };

  fixed_part head;
  std::vector<ucx_card> cards{};  // the sender's first

  static std::string encode(kind what, const ucx_directory& from, bool with_all_cards) {
    const fixed_part head{what, from.job_key()};
    std::string bytes =
        std::string(reinterpret_cast<const char*>(&head), sizeof head) + from.own_card().encode();
    for (int peer = 0; with_all_cards && peer < from.size(); ++peer) bytes += from.cards()[peer].encode();
    return bytes;
  }

  static std::optional<ucx_greeting> decode(std::string_view bytes) {
    ucx_greeting heard{};
    if (bytes.size() <= sizeof head) return std::nullopt;
    std::memcpy(&heard.head, bytes.data(), sizeof head);
    for (bytes.remove_prefix(sizeof head); !bytes.empty();) {
      std::optional<ucx_card> card = ucx_card::decode(bytes);
      if (!card) return std::nullopt;
      heard.cards.push_back(std::move(*card));
    }
    return heard;
  }
};

class ucx_meeting {
  using kind = ucx_greeting::kind;

 public:
  ucx_meeting(ucx_worker& worker, ucx_directory& peers, ucx_address address)
      : worker_(worker), peers_(peers), address_(std::move(address)) {
    if (peers.rank() == 0 && peers.size() > 1) listen();
  }
  ucx_meeting(const ucx_meeting&) = delete;
  ucx_meeting& operator=(const ucx_meeting&) = delete;

  /// Blocks until every card is known. Gives whether the job was already running.
  bool await(ucx_deadline& deadline) {
    const auto met = [&] {
      worker_.progress();
      tend({});
      return has_job();
    };
    if (deadline.poll(met)) return joined_late_;
    if (const ucx_card* const rival = second_claim()) end_in_clash(*rival);
    give_up(deadline.limit());
  }

  /// Does what can be done without waiting. Until recovery has given `members`, no rank is replaced.
  void tend(std::span<const int> members) {
    while (const std::optional<std::string> bytes = worker_.take(tag())) {
      if (const std::optional<ucx_greeting> heard = ucx_greeting::decode(*bytes)) hear(*heard);
    }
    if (peers_.rank() == 0) {
      forget_the_gone();
      if (has_job())
        admit(members);
      else
        start_if_complete();
    } else if (!has_job() || (!members.empty() && peers_.is_lost(0))) {
      call();
    } else {
      call_.reset();
    }
  }

  /// How many processes wait for rank 0's answer.
  std::size_t callers() const { return callers_.size(); }

 private:
  /// A call that nobody takes costs little, but UCX may log it.
  static constexpr time_span between_first_calls{0.05};
  static constexpr time_span between_later_calls{0.5};
  /// Time enough to notice that a caller has gone, so that it does not clash with its own successor.
  static constexpr time_span hang_up_wait{1};

  static ucp_tag_t tag() { return ucx_tags::of(ucx_tags::greeting); }
  bool has_job() const { return peers_.job_key() != 0; }

  void greet(const ucx_link& link, kind what, bool with_all_cards) {
    worker_.post(link, tag(), ucx_greeting::encode(what, peers_, with_all_cards));
  }

  void listen() {
    ucp_listener_params_t wanted{};
    wanted.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    wanted.sockaddr = address_.socket_address();
    wanted.conn_handler = {[](ucp_conn_request_h request, void* self) noexcept {
                             static_cast<ucx_meeting*>(self)->accept(request);
                           },
                           this};
    ucp_listener_h made = nullptr;
    const ucs_status_t status = ucp_listener_create(worker_.handle(), &wanted, &made);
    if (status != UCS_OK) {
      throw error(
          errc::backend,
          text("rank 0 cannot listen at ", address_.description(), ": ", ucs_status_string(status),
               ". It must be an address of this machine, with a port that is free.", address_.advice(0)),
          status);
    }
    listener_.reset(made);
  }

  void accept(ucp_conn_request_h request) {
    ucp_ep_params_t where{};
    where.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
    where.conn_request = request;
    ucp_conn_request_attr_t caller{};
    caller.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID;
    ucp_conn_request_query(request, &caller);
    lines_.erase(caller.client_id);  // it calls again only once it has given up that one
    lines_.try_emplace(caller.client_id, worker_.handle(), where);
  }

  void forget_the_gone() {
    std::erase_if(lines_, [](const auto& line) { return line.second.broken(); });
    std::erase_if(callers_, [&](const auto& caller) { return !lines_.contains(caller.second.head.word); });
  }

  /// The line stays open until it is answered, so that either side notices if the other goes meanwhile.
  void call() {
    if (call_ && (!call_->broken() || since_call_.elapsed() < pause_)) return;
    ucp_ep_params_t where{};
    where.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
    where.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    where.sockaddr = address_.socket_address();
    if (call_) last_trouble_ = call_->status();
    greet(call_.emplace(worker_.handle(), where), kind::call, has_job());
    since_call_ = {};
    pause_ = std::min(2 * pause_, between_later_calls);
  }

  void hear(const ucx_greeting& heard) {
    const ucx_card& sender = heard.cards.front();
    const kind what = heard.head.what;
    if (sender.head.size != peers_.size() || sender.head.name_hash != peers_.own_card().head.name_hash) {
      // A stray process must not end the job, so only the caller fails.
      if (const auto line = lines_.find(sender.head.word); what == kind::call && line != lines_.end())
        greet(line->second, kind::refusal, false);
      if (what == kind::refusal && !has_job()) fail_as_stray(sender);
    } else if (what == kind::call && heard.head.job_key == 0) {
      const auto [first, last] = callers_.equal_range(sender.head.rank);
      const auto same = [&](const auto& caller) { return caller.second.head.word == sender.head.word; };
      if (sender.head.rank != 0 && std::none_of(first, last, same))
        callers_.emplace(sender.head.rank, sender);
    } else if (what == kind::clash) {
      if (!has_job()) fail_in_clash(heard.cards.back().head.rank);
    } else if (what == kind::arrival) {
      if (!has_job())
        early_arrivals_.push_back(heard);
      else if (heard.head.job_key == peers_.job_key())
        peers_.enter(sender);
    } else if (!has_job() && std::ssize(heard.cards) == 1 + peers_.size()) {
      join(heard);
    }
  }

  void join(const ucx_greeting& heard) {
    for (const ucx_card& card : heard.cards) peers_.enter(card);
    peers_.set_job_key(heard.head.job_key);
    // Their senders knew this process, so they were let in no sooner, and their cards are no older.
    for (const ucx_greeting& arrival : std::exchange(early_arrivals_, {})) {
      if (arrival.head.job_key == peers_.job_key()) peers_.enter(arrival.cards.front());
    }
    joined_late_ = heard.head.what != kind::start;
    for (int peer = 0; joined_late_ && peer < peers_.size(); ++peer) {
      if (peer != peers_.rank()) greet(peers_.link(peer), kind::arrival, false);
    }
  }

  /// The card of a caller whose rank another claims too, if any.
  const ucx_card* second_claim() const {
    const auto found =
        std::ranges::adjacent_find(callers_, {}, [](const auto& caller) { return caller.first; });
    return found == callers_.end() ? nullptr : &found->second;
  }

  void start_if_complete() {
    if (const ucx_card* const rival = second_claim()) {
      if (!since_clash_) since_clash_.emplace(hang_up_wait);
      if (since_clash_->expired()) end_in_clash(*rival);
      return;
    }
    since_clash_.reset();
    if (std::ssize(callers_) < peers_.size() - 1) return;
    for (const auto& [rank, card] : std::exchange(callers_, {})) peers_.enter(card);
    peers_.set_job_key(peers_.own_card().head.word);
    for (int peer = 1; peer < peers_.size(); ++peer) greet(peers_.link(peer), kind::start, true);
  }

  /// A caller waits while its rank is a member that can be reached, since it may be of another job.
  void admit(std::span<const int> members) {
    if (members.empty()) return;
    std::vector<int> admitted;
    for (auto next = callers_.begin(); next != callers_.end();) {
      const int rank = next->first;
      const auto first = std::exchange(next, callers_.upper_bound(rank));
      if (std::ranges::binary_search(members, rank) && !peers_.link(rank).broken()) continue;
      peers_.enter(std::prev(next)->second);  // the latest
      callers_.erase(first, next);
      admitted.push_back(rank);
    }
    // Only now, so that those who come together learn of each other.
    for (const int rank : admitted) greet(peers_.link(rank), kind::admission, true);
  }

  /// Nobody can tell which callers belong together, so all fail.
  [[noreturn]] void end_in_clash(const ucx_card& rival) {
    const int rank = rival.head.rank;
    const std::string bytes = ucx_greeting::encode(kind::clash, peers_, false) + rival.encode();
    for (const auto& [word, line] : lines_) worker_.post(line, tag(), bytes);
    poll_for(hang_up_wait, [&] {
      worker_.progress();
      forget_the_gone();
      return callers_.empty();
    });
    fail_in_clash(rank);
  }

  [[noreturn]] void fail_in_clash(int rank) const {
    fail(errc::disagreement, "two processes claim rank ", rank, " at ", address_.description(),
         ". Start each rank once, and give each job its own port or job_name.");
  }

  [[noreturn]] void fail_as_stray(const ucx_card& host) const {
    if (host.head.name_hash != peers_.own_card().head.name_hash) {
      fail(errc::disagreement, "rank 0 at ", address_.description(), " has another job_name than rank ",
           peers_.rank(), ". Give all ranks of a job one name, and each job its own port.");
    }
    fail(errc::disagreement, "ranks disagree on the size of the job at ", address_.description(), ": ",
         host.head.size, " on rank 0, ", peers_.size(), " on rank ", peers_.rank(), ".");
  }

  [[noreturn]] void give_up(time_span timeout) const {
    std::vector<int> missing;
    for (int peer = 1; peers_.rank() == 0 && peer < peers_.size(); ++peer) {
      if (!callers_.contains(peer)) missing.push_back(peer);
    }
    std::string remedy = "Start every rank with that address, and the same size and job_name.";
    if (peers_.rank() != 0) {
      missing = {0};
      const ucs_status_t trouble = call_->broken() ? call_->status() : last_trouble_;
      remedy =
          trouble != UCS_OK ? text("The last call that ended gave: ", ucs_status_string(trouble), ". ") : "";
      remedy +=
          "Rank 0 answers once all ranks have called, or under recovery once this rank's place is free.";
    }
    throw error(errc::timeout,
                text("rank ", peers_.rank(), " waited ", timeout.count(), " s for ", name_ranks(missing),
                     " at ", address_.description(), " to construct a ucx_transport. ", remedy,
                     address_.advice(peers_.rank())),
                0, missing);
  }

  ucx_worker& worker_;
  ucx_directory& peers_;
  ucx_address address_;
  bool joined_late_ = false;
  std::vector<ucx_greeting> early_arrivals_;
  // On rank 0.
  std::multimap<int, ucx_card> callers_;     // by rank, the oldest first
  std::map<std::uint64_t, ucx_link> lines_;  // by the word on the caller's card
  std::optional<wait_clock> since_clash_;
  ucx_owner<ucp_listener, ucp_listener_destroy> listener_;
  // On the others.
  std::optional<ucx_link> call_;
  ucs_status_t last_trouble_ = UCS_OK;
  stopwatch since_call_;
  time_span pause_ = between_first_calls / 2;
};

}  // namespace hmoe::detail
