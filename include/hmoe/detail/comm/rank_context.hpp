// A rank's connection to its peers on one executor: messages, barriers and the memory that they use.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/agreement.hpp>
#include <hmoe/detail/comm/table.hpp>
#include <hmoe/detail/comm/window.hpp>
#include <hmoe/detail/comm/window_probe.hpp>
#include <hmoe/detail/core/backend.hpp>
#include <hmoe/detail/core/block_copy.hpp>

namespace hmoe::detail {

template <class Backend>
class rank_context {
 public:
  using backend_type = Backend;
  using device_io = typename Backend::device_io;

  /// Collective. `agreed` must be the same on every rank.
  rank_context(std::shared_ptr<Backend> backend, std::unique_ptr<any_transport> transport,
               const exchange_options& options, option_list agreed)
      : backend_(std::move(backend)),
        peers_(std::move(transport), options.timeout),
        memory_(std::make_shared<guarded_memory>(backend_->memory(), peers_.in_flight(),
                                                 Backend::asynchronous, device_io::resource_owner(backend_))),
        host_memory_(std::make_shared<guarded_memory>(Backend::host_memory(), peers_.in_flight(),
                                                      Backend::asynchronous)),
        scratch_(memory_.get(), [this] { return io_->ready_to_free(); }) {
    agreed.emplace_back("the executor", Backend::name);
    agree_on_options(peers_, options, std::move(agreed));
    succeed_together(peers_, [&] { io_ = std::make_unique<device_io>(backend_, peers_, memory_.get()); });
    if (!options.windows)
      why_no_windows_ = "the windows option is off.";
    else if (nodes().nodes() == size())
      why_no_windows_ = "no two ranks share a node.";
  }
  rank_context(const rank_context&) = delete;
  rank_context& operator=(const rank_context&) = delete;

  Backend& backend() const { return *backend_; }
  checked_transport& peers() { return peers_; }
  int rank() const { return peers_.rank(); }
  int size() const { return peers_.size(); }
  const topology& nodes() const { return peers_.nodes(); }
  int neighbours() const { return static_cast<int>(nodes().ranks_of(nodes().node_of(rank())).size()); }
  int local_index() const { return nodes().local_index(rank()); }
  guarded_memory* memory() const { return memory_.get(); }
  guarded_memory* host_memory() const { return host_memory_.get(); }
  /// For whatever may outlive this object, and still has memory to give back.
  std::array<std::shared_ptr<void>, 2> keep_memory() const { return {memory_, host_memory_}; }
  scratch_stack& scratch() { return scratch_; }
  device_io& io() const { return *io_; }

  /// Empty if windows are in use.
  const std::string& why_no_windows() const { return why_no_windows_; }

  /// Collective. Null, on all ranks, if windows are not in use or this one cannot be had.
  std::unique_ptr<window<Backend>> open_window(std::int64_t bytes) {
    return why_no_windows_.empty() ? window<Backend>::open(*backend_, peers_, bytes, why_no_windows_)
                                   : nullptr;
  }

  /// Collective. Opens the window that barriers use, with `extra_bytes` after the mailboxes.
  void open_barriers(std::int64_t extra_bytes) {
    const std::int64_t mailbox_bytes = round_up(node_barrier::mailbox_bytes(neighbours()), block_alignment);
    barrier_window_ = open_window(mailbox_bytes + extra_bytes);
    if (!barrier_window_) return;
    succeed_together(peers_, [&] {
      std::vector<std::byte*> extras = barrier_window_->bases();
      for (std::byte*& base : extras) base += mailbox_bytes;
      mailboxes_ = {*this, barrier_window_->bases()};
      extras_ = {*this, extras};
      places_ = {*this, extras};
      entered_ = {*this, std::vector<std::uint64_t>(neighbours())};
      backend_->zero(barrier_window_->data(), mailbox_bytes);
      wait_for_stream(*backend_);
    });
    if constexpr (Backend::sharing::needs_probe) {
      if (const auto lost = probe_window(*this, next_barrier(extras_.data(), 0))) {
        why_no_windows_ = cause_of(*lost);
        barrier_window_.reset();
      }
    }
  }

  bool has_barriers() const { return barrier_window_ != nullptr; }
  /// Each neighbour's extra bytes.
  std::byte* const* extras() const { return extras_.data(); }
  /// How many barriers this rank has entered, in the executor's memory.
  const std::uint64_t* barriers_entered() const { return entered_.data(); }

  /// A barrier in the node. Returns a table of each neighbour's window plus the offset that it gave.
  std::byte* const* barrier(Backend& on, std::byte* const* windows, std::int64_t offset) {
    io_->barrier(on, next_barrier(windows, offset));
    return places_.data();
  }

  /// The same barrier as a tuple of steps. Unless `held`, they do nothing.
  auto barrier_steps(std::byte* const* windows, std::int64_t offset, bool held = true) {
    node_barrier where = next_barrier(windows, offset);
    if (!held) where.neighbours = 0;
    return io_->barrier_steps(where);
  }

  /// The flag that a failure on the GPU sets for later work, or null if nothing can set it.
  const std::int32_t* halted() const { return size() > 1 ? io_->halted() : nullptr; }

  /// A cleared list to fill before `exchange`.
  message_list& messages() {
    messages_.clear();
    return messages_;
  }

  /// Moves the list's messages, which are in the executor's memory. Those to this rank itself are copied.
  void exchange(Backend& on) {
    messages_.copy_own(rank(),
                       [&](void* to, const void* from, std::int64_t bytes) { on.copy(to, from, bytes); });
    io_->exchange(on, messages_);
  }

  void wait_for_stream(Backend& on) {
    peers_.join();
    io_->wait_for_stream(on);
  }

  void check_usable() {
    peers_.check_usable();
    io_->check();
  }

  /// Refuses a call that would need the host while a graph is being captured.
  void check_capture(const Backend& on, const char* name, bool sends_messages) const {
    require(!sends_messages || io_->can_capture() || !on.capturing(), name,
            " cannot be captured in a graph: it sends messages, and this transport needs the host for that. "
            "Use NCCL, or one node with windows.");
  }

  /// Runs `body` as the next collective call. If it throws, the object is poisoned and the peers are told.
  template <class Body>
  void collective(Backend& on, const call& which, const Body& body) {
    peers_.join();
    check_usable();
    [[maybe_unused]] const typename device_io::profiler_range marked(name_of(which.what));
    peers_.begin(which);
    peers_.guarded([&] {
      io_->begin_call(on);
      body();
      io_->finish_call(on);
    });
  }

  std::vector<peer_counters> counters() {
    std::vector<peer_counters> all = peers_.counters();
    io_->add_waits(all);
    return all;
  }

 private:
  node_barrier next_barrier(std::byte* const* windows, std::int64_t offset) const {
    return {.neighbours = neighbours(),
            .self = local_index(),
            .mailboxes = mailboxes_.data(),
            .entered = entered_.data(),
            .tag = peers_.tag(),
            .offset = offset,
            .windows = windows,
            .places = places_.data()};
  }

  std::shared_ptr<Backend> backend_;
  checked_transport peers_;
  std::shared_ptr<guarded_memory> memory_;
  std::shared_ptr<guarded_memory> host_memory_;
  scratch_stack scratch_;
  std::unique_ptr<device_io> io_;
  std::string why_no_windows_;
  std::unique_ptr<window<Backend>> barrier_window_;
  table<std::byte*> mailboxes_;
  table<std::byte*> extras_;
  table<std::byte*> places_;
  table<std::uint64_t> entered_;
  message_list messages_;
};

}  // namespace hmoe::detail
