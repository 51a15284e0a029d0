// A rank's connection to its peers on one executor: messages, meetings and the memory that they use.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <hmoe/core/block_copy.hpp>
#include <hmoe/exchange/agreement.hpp>
#include <hmoe/exchange/courier.hpp>
#include <hmoe/exchange/window.hpp>
#include <hmoe/exchange/window_probe.hpp>

namespace hmoe::detail {

/// A copy of a host table in the executor's memory. The copy is only sure to be complete after a `settle`.
template <class T>
class table {
 public:
  table() = default;
  template <class Link>
  table(Link& owner, const std::vector<T>& values)
      : host_(owner.host_memory(), std::ssize(values) * std::int64_t{sizeof(T)}, "a table") {
    std::ranges::copy(values, host_.data<T>());
    if constexpr (!Link::backend_type::is_host) {
      device_ = memory_block(owner.memory(), host_.bytes(), "a table");
      owner.backend().copy(device_.data(), host_.data(), host_.bytes());
    }
  }
  T* data() const { return device_.bytes() > 0 ? device_.data<T>() : host_.data<T>(); }

 private:
  memory_block host_;
  memory_block device_;
};

template <class Backend>
class link {
 public:
  using backend_type = Backend;

  /// Collective. `agreed` must be the same on every rank.
  link(std::shared_ptr<Backend> backend, std::unique_ptr<any_transport> transport,
       const exchange_options& options, option_list agreed)
      : backend_(std::move(backend)),
        peers_(std::move(transport), options.timeout),
        memory_(std::make_shared<guarded_memory>(backend_->memory(), peers_.danger(), !Backend::is_host,
                                                 courier<Backend>::lender(backend_))),
        host_memory_(
            std::make_shared<guarded_memory>(Backend::host_memory(), peers_.danger(), !Backend::is_host)),
        scratch_(memory_.get(), [this] { return courier_->ready_to_free(); }) {
    agreed.emplace_back("the executor", Backend::is_host ? "host" : "CUDA");
    introduce(peers_, options, std::move(agreed));
    succeed_together(peers_,
                     [&] { courier_ = std::make_unique<courier<Backend>>(backend_, peers_, memory_.get()); });
    if (!options.windows)
      why_no_windows_ = "the windows option is off.";
    else if (nodes().nodes() == size())
      why_no_windows_ = "no two ranks share a node.";
  }
  link(const link&) = delete;
  link& operator=(const link&) = delete;

  Backend& backend() const { return *backend_; }
  channel& peers() { return peers_; }
  int rank() const { return peers_.rank(); }
  int size() const { return peers_.size(); }
  const topology& nodes() const { return peers_.nodes(); }
  int neighbours() const { return static_cast<int>(nodes().ranks_of(nodes().node_of(rank())).size()); }
  int local_index() const { return nodes().local_index(rank()); }
  guarded_memory* memory() const { return memory_.get(); }
  guarded_memory* host_memory() const { return host_memory_.get(); }
  /// For whatever may outlive the link, and still has memory to give back.
  std::array<std::shared_ptr<void>, 2> keep_memory() const { return {memory_, host_memory_}; }
  scratch_stack& scratch() { return scratch_; }
  courier<Backend>& carrier() const { return *courier_; }

  /// Empty if windows are in use.
  const std::string& why_no_windows() const { return why_no_windows_; }

  /// Collective. Null, on all ranks, if windows are not in use or this one cannot be had.
  std::unique_ptr<window<Backend>> open_window(std::int64_t bytes) {
    return why_no_windows_.empty() ? window<Backend>::open(*backend_, peers_, bytes, why_no_windows_)
                                   : nullptr;
  }

  /// Collective. Opens the window that meetings use, with `extra_bytes` after the mailboxes.
  void open_meetings(std::int64_t extra_bytes) {
    const std::int64_t mailbox_bytes = round_up(meeting::mailbox_bytes(neighbours()), block_alignment);
    hall_ = open_window(mailbox_bytes + extra_bytes);
    if (!hall_) return;
    succeed_together(peers_, [&] {
      std::vector<std::byte*> extras = hall_->bases();
      for (std::byte*& base : extras) base += mailbox_bytes;
      mailboxes_ = {*this, hall_->bases()};
      extras_ = {*this, extras};
      places_ = {*this, extras};
      held_ = {*this, std::vector<std::uint64_t>(neighbours())};
      backend_->zero(hall_->data(), mailbox_bytes);
      settle(*backend_);
    });
    if constexpr (!Backend::is_host) {
      if (const auto lost = probe_window(*this, next_meeting(extras_.data(), 0))) {
        why_no_windows_ = cause_of(*lost);
        hall_.reset();
      }
    }
  }

  bool has_meetings() const { return hall_ != nullptr; }
  /// Each neighbour's extra bytes.
  std::byte* const* extras() const { return extras_.data(); }
  /// How many meetings this rank has entered, in the executor's memory.
  const std::uint64_t* meetings_held() const { return held_.data(); }

  /// A barrier in the node. Returns a table of each neighbour's window plus the offset that it gave.
  std::byte* const* meet(Backend& on, std::byte* const* windows, std::int64_t offset) {
    courier_->meet(on, next_meeting(windows, offset));
    return places_.data();
  }

  /// A cleared list to fill before `exchange`.
  message_list& messages() {
    messages_.clear();
    return messages_;
  }

  /// Moves the list's messages, which are in the executor's memory. Those to this rank itself are copied.
  void exchange(Backend& on) {
    auto receive = messages_.receives.begin();
    for (const outgoing_message& send : messages_.sends) {
      if (send.peer != rank()) continue;
      while (receive->peer != rank()) ++receive;
      on.copy((receive++)->data, send.data, send.bytes);
    }
    std::erase_if(messages_.sends, [&](const outgoing_message& message) { return message.peer == rank(); });
    std::erase_if(messages_.receives,
                  [&](const incoming_message& message) { return message.peer == rank(); });
    courier_->exchange(on, messages_);
  }

  void settle(Backend& on) {
    peers_.join();
    courier_->settle(on);
  }

  void check_usable() {
    peers_.check_usable();
    courier_->check();
  }

  /// Refuses a call that would need the host while a graph is being captured.
  void check_capture(const Backend& on, const char* name, bool sends_messages) const {
    require(!sends_messages || courier_->can_capture() || !on.capturing(), name,
            " cannot be captured in a graph: it sends messages, and this transport needs the host for that. "
            "Use NCCL, or one node with windows.");
  }

  /// Runs `body` as the next collective call. If it throws, the object is poisoned and the peers are told.
  template <class Body>
  void collective(Backend& on, const call& which, const Body& body) {
    peers_.join();
    check_usable();
    [[maybe_unused]] const typename courier<Backend>::range marked(name_of(which.what));
    peers_.begin(which);
    peers_.guarded([&] {
      courier_->begin_call(on);
      body();
      courier_->finish_call(on);
    });
  }

  std::vector<peer_counters> counters() {
    std::vector<peer_counters> all = peers_.counters();
    courier_->add_waits(all);
    return all;
  }

 private:
  meeting next_meeting(std::byte* const* windows, std::int64_t offset) const {
    return {.neighbours = neighbours(),
            .self = local_index(),
            .mailboxes = mailboxes_.data(),
            .held = held_.data(),
            .tag = peers_.current().tag(),
            .offset = offset,
            .windows = windows,
            .places = places_.data()};
  }

  std::shared_ptr<Backend> backend_;
  channel peers_;
  std::shared_ptr<guarded_memory> memory_;
  std::shared_ptr<guarded_memory> host_memory_;
  scratch_stack scratch_;
  std::unique_ptr<courier<Backend>> courier_;
  std::string why_no_windows_;
  std::unique_ptr<window<Backend>> hall_;
  table<std::byte*> mailboxes_;
  table<std::byte*> extras_;
  table<std::byte*> places_;
  table<std::uint64_t> held_;
  message_list messages_;
};

}  // namespace hmoe::detail
