// How processes that know only rank 0's address find each other, at the start and after a restart.
//
// Each calls at that address with its card, and rank 0 answers with everyone's. A process that is let into a
// running job shows its card to all, ahead of any notice. If rank 0 is lost, the survivors call at its
// address until a new one listens there, and give that one the cards.
#pragma once

#include <netdb.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/rank_text.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/transport/ucx_directory.hpp>

namespace hmoe::detail {

using resolved_address = ucx_owner<addrinfo, freeaddrinfo>;

inline resolved_address resolve_address(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  const std::string port = colon == std::string::npos ? "" : address.substr(colon + 1);
  std::uint16_t number = 0;
  const char* const end = std::from_chars(port.data(), port.data() + port.size(), number).ptr;
  require(number > 0 && end == port.data() + port.size() && colon > 0, "the address is \"", address,
          "\"; it must be HOST:PORT, with a port from 1 to 65535.");
  std::string host = address.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  addrinfo wanted{};
  wanted.ai_family = bracketed ? AF_INET6 : AF_INET;  // so that all ranks take the same of a name's addresses
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(host.c_str(), port.c_str(), &wanted, &found); status != 0)
    fail(errc::invalid_argument, "the host of \"", address, "\" was not found: ", gai_strerror(status), ".");
  return resolved_address(found);
}

struct ucx_greeting {
  enum class kind : std::int64_t { call, refusal, start, admission, arrival };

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
  ucx_meeting(ucx_worker& worker, ucx_directory& peers, std::string address)
      : worker_(worker), peers_(peers), address_(std::move(address)), resolved_(resolve_address(address_)) {
    if (peers.rank() == 0 && peers.size() > 1) listen();
  }
  ucx_meeting(const ucx_meeting&) = delete;
  ucx_meeting& operator=(const ucx_meeting&) = delete;

  /// Blocks until every card is known. Gives whether the job was already running.
  bool await(time_span timeout) {
    const auto met = [&] {
      worker_.progress();
      tend({});
      return has_job();
    };
    if (!poll_for(timeout, met)) give_up(timeout);
    return joined_late_;
  }

  /// Does what can be done without waiting. Until recovery has given `members`, no rank is replaced.
  void tend(std::span<const int> members) {
    while (const std::optional<std::string> bytes = worker_.take(tag())) {
      if (const std::optional<ucx_greeting> heard = ucx_greeting::decode(*bytes)) hear(*heard);
    }
    if (peers_.rank() == 0) {
      visitors_.remove_if([](const ucx_link& link) { return link.broken(); });
      if (has_job())
        admit(members);
      else if (std::ssize(callers_) == peers_.size() - 1)
        start();
    } else if (!has_job() || (!members.empty() && peers_.is_lost(0))) {
      call();
    } else {
      call_.reset();
    }
  }

 private:
  /// A call that nobody takes costs little, but UCX may log it.
  static constexpr time_span between_first_calls{0.05};
  static constexpr time_span between_later_calls{0.5};

  static ucp_tag_t tag() { return ucx_tags::of(ucx_tags::greeting); }
  bool has_job() const { return peers_.job_key() != 0; }
  ucs_sock_addr_t socket_address() const { return {resolved_->ai_addr, resolved_->ai_addrlen}; }

  void greet(const ucx_link& link, kind what, bool with_all_cards) {
    worker_.post(link, tag(), ucx_greeting::encode(what, peers_, with_all_cards));
  }

  void listen() {
    ucp_listener_params_t wanted{};
    wanted.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    wanted.sockaddr = socket_address();
    wanted.conn_handler = {[](ucp_conn_request_h request, void* self) noexcept {
                             static_cast<ucx_meeting*>(self)->accept(request);
                           },
                           this};
    ucp_listener_h made = nullptr;
    const ucs_status_t status = ucp_listener_create(worker_.handle(), &wanted, &made);
    if (status != UCS_OK) {
      throw error(errc::backend,
                  text("rank 0 cannot listen at ", address_, ": ", ucs_status_string(status),
                       ". It must be an address of this machine, with a port that is free."),
                  status);
    }
    listener_.reset(made);
  }

  void accept(ucp_conn_request_h request) {
    ucp_ep_params_t where{};
    where.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
    where.conn_request = request;
    visitors_.emplace_back(worker_.handle(), where);
  }

  /// The line stays open until it is answered, so that a caller notices if rank 0 goes meanwhile.
  void call() {
    if (call_ && (!call_->broken() || since_call_.elapsed() < pause_)) return;
    ucp_ep_params_t where{};
    where.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
    where.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
    where.sockaddr = socket_address();
    if (call_) last_trouble_ = call_->status();
    greet(call_.emplace(worker_.handle(), where), kind::call, has_job());
    since_call_ = {};
    pause_ = std::min(2 * pause_, between_later_calls);
  }

  void hear(const ucx_greeting& heard) {
    const ucx_card& sender = heard.cards.front();
    const kind what = heard.head.what;
    if (sender.head.size != peers_.size()) {
      // A stray process must not end the job, so only the caller fails.
      if (what == kind::call)
        greet(visitors_.emplace_back(worker_.handle(), ucx_link::to_worker(sender.address)), kind::refusal,
              false);
      if (what == kind::refusal && !has_job()) {
        fail(errc::disagreement, "ranks disagree on the size of the job at ", address_, ": ",
             sender.head.size, " on rank 0, ", peers_.size(), " on rank ", peers_.rank(), ".");
      }
    } else if (what == kind::call && heard.head.job_key == 0) {
      if (sender.head.rank != 0) callers_.insert_or_assign(sender.head.rank, sender);
    } else if (what == kind::arrival) {
      if (heard.head.job_key == peers_.job_key()) peers_.enter(sender);
    } else if (!has_job() && std::ssize(heard.cards) == 1 + peers_.size()) {
      join(heard);
    }
  }

  void join(const ucx_greeting& heard) {
    for (const ucx_card& card : heard.cards) peers_.enter(card);
    peers_.set_job_key(heard.head.job_key);
    joined_late_ = heard.head.what != kind::start;
    for (int peer = 0; joined_late_ && peer < peers_.size(); ++peer) {
      if (peer != peers_.rank()) greet(peers_.link(peer), kind::arrival, false);
    }
  }

  void start() {
    for (const auto& [rank, card] : std::exchange(callers_, {})) peers_.enter(card);
    peers_.set_job_key(peers_.own_card().head.word);
    for (int peer = 1; peer < peers_.size(); ++peer) greet(peers_.link(peer), kind::start, true);
  }

  /// A caller waits while its rank is a member that can be reached, since it may be of another job.
  void admit(std::span<const int> members) {
    if (members.empty()) return;
    std::erase_if(callers_, [&](const auto& caller) {
      const auto& [rank, card] = caller;
      if (std::ranges::binary_search(members, rank) && !peers_.link(rank).broken()) return false;
      peers_.enter(card);
      greet(peers_.link(rank), kind::admission, true);
      return true;
    });
  }

  [[noreturn]] void give_up(time_span timeout) const {
    std::vector<int> missing;
    for (int peer = 1; peers_.rank() == 0 && peer < peers_.size(); ++peer) {
      if (!callers_.contains(peer)) missing.push_back(peer);
    }
    std::string remedy = "Start every rank with that address and the same size.";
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
                     " at ", address_, " to construct a ucx_transport. ", remedy),
                0, missing);
  }

  ucx_worker& worker_;
  ucx_directory& peers_;
  std::string address_;
  resolved_address resolved_;
  bool joined_late_ = false;
  // On rank 0.
  std::map<int, ucx_card> callers_;
  std::list<ucx_link> visitors_;
  ucx_owner<ucp_listener, ucp_listener_destroy> listener_;
  // On the others.
  std::optional<ucx_link> call_;
  ucs_status_t last_trouble_ = UCS_OK;
  stopwatch since_call_;
  time_span pause_ = between_first_calls / 2;
};

}  // namespace hmoe::detail
