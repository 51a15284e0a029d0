// A transport with deadlines, call checking and poisoning. Every message and every wait goes through here.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/comm/call.hpp>
#include <hmoe/detail/comm/call_order.hpp>
#include <hmoe/detail/comm/guarded_memory.hpp>
#include <hmoe/detail/comm/message_list.hpp>
#include <hmoe/detail/comm/open_files.hpp>
#include <hmoe/detail/comm/roll_call.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe::detail {

/// Where a transport that ignores tags carries them: one word sent ahead to each peer, and one received.
struct tag_words {
  const std::uint64_t* sent = nullptr;
  std::uint64_t* received = nullptr;
};

class checked_transport {
 public:
  checked_transport(std::unique_ptr<any_transport> transport, time_span timeout)
      : transport_(std::move(transport)),
        order_(call_order::of(*transport_)),
        rank_(transport_->rank()),
        size_(transport_->size()),
        features_(transport_->features()),
        timeout_(timeout) {
    check_timeout(timeout);
    require_in_range("the transport's size", size_, 1, limits::ranks);
    require_in_range("the transport's rank", rank_, 0, size_ - 1);
    counters_.resize(size_);
    last_listed_.resize(size_);
    awaited_.reserve(size_);
    tags_ = memory_block(&heap_, (size_ + 1) * std::int64_t{sizeof(std::uint64_t)}, "a word per rank");
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  time_span timeout() const { return timeout_; }
  const topology& nodes() const { return nodes_; }
  const transport_features& features() const { return features_; }
  any_transport& transport() const { return *transport_; }
  const call& current() const { return current_; }
  std::uint64_t tag() const { return tag_; }
  bool on_background_thread() const { return background_; }
  std::vector<peer_counters>& counters() { return counters_; }
  const std::shared_ptr<in_flight_work>& in_flight() const { return in_flight_; }
  /// Host memory that is safe to receive into.
  std::pmr::memory_resource* heap() { return &heap_; }
  call_order& order() const { return *order_; }
  /// Whether this or any other user of the transport has failed.
  bool poisoned() const { return order_->failed(); }

  /// Takes on what the ranks agreed at construction.
  void adopt(topology nodes, std::uint64_t object, std::int64_t network_message_bytes) {
    nodes_ = std::move(nodes);
    current_.object = object;
    tag_ = current_.tag();
    features_.network_message_bytes = network_message_bytes;
  }

  /// Whether a split call's thread, which has its turn, is the caller. It sleeps between polls, to leave the
  /// core to the work that it hides behind.
  void set_background(bool background) { background_ = background; }

  /// For waits that are meant to be long: their deadline, which may be infinite, and how they sleep.
  void set_waits(time_span timeout, const backoff& pace) {
    timeout_ = timeout;
    pace_ = pace;
  }

  /// Waits for the split calls that any user of the transport has begun on the host.
  void join() {
    if (!background_) order_->await_all();
  }

  /// `then` runs after a failure of this checked transport's, once the transport has been abandoned.
  void after_failure(std::function<void()> then) { after_failure_ = std::move(then); }

  void check_usable() const {
    require(size_ == 1 || !order_->inherited(),
            "this object belongs to the process that made it; a forked child may only destroy it.");
    if (poisoned()) {
      throw error(errc::poisoned,
                  "this object cannot be used after an earlier failure; build a new one on a new transport. "
                  "The failure: " +
                      order_->cause(),
                  0, order_->suspects());
    }
  }

  /// Starts the next collective call.
  void begin(call next) {
    check_usable();
    next.object = current_.object;
    next.number = current_.number + 1;
    next.refused = refused_;
    current_ = next;
    tag_ = next.tag();
    latest_.add(next);
    // A rank that is always the last never waits, so its peers' inquiries would pile up.
    if (size_ > 1 && next.number % calls_between_polls == 0) listen({}, true);
  }

  /// This rank is leaving a collective call without having taken part. Unless all do, its next call must not
  /// pass for the one that the others are in.
  void count_refusal() {
    if (size_ == 1 || order_->inherited()) return;
    join();
    ++refused_;
  }

  /// Runs a collective call with its checks, and counts it as refused if it throws.
  template <class Call>
  void counting_refusal(const Call& checked_call) {
    try {
      checked_call();
    } catch (...) {
      count_refusal();
      throw;
    }
  }

  /// Moves a batch of host memory, and waits for it.
  void exchange(const message_list& messages) {
    if (messages.empty()) return;
    auto* const words = tags_.data<std::uint64_t>();
    words[0] = tag_;
    const int tags = prepare(messages, {words, words + 1}, !features_.matches_tags);
    batch_in_flight_ = true;
    guarded([&] { transport_->start(prepared()); });
    wait([&] { return guarded([&] { return transport_->test(); }); },
         [&](std::vector<int>& peers) {
           if (!transport_->waiting_for(peers)) peers_of_batch(peers);
         });
    batch_in_flight_ = false;
    for (int i = 0; i < tags; ++i) {
      if (words[1 + i] != words[0]) give_up(stop_reason::mismatch, {tag_sender(words + 1 + i)}, current_);
    }
  }

  /// Whether a peer may read or write an executor's memory after a failed call has returned. A GPU's memory
  /// is safe if it is staged, or moves on its stream.
  bool may_touch_after_failure(bool host_memory) const {
    return size_ > 1 && !features_.withdraws_batches &&
           (host_memory || (features_.device_memory && !transport_->can_enqueue()));
  }

  /// Marks the batches from now on. See `batch::callers_memory`.
  void set_in_callers_memory(bool in_callers_memory) { in_callers_memory_ = in_callers_memory; }

  /// Puts a batch of device memory on a stream. Returns how many tags will be received. They travel whatever
  /// the transport, unless they are in the headers, since they also tell of a rank that has halted.
  int enqueue(const message_list& messages, tag_words words, void* stream) {
    const int tags = prepare(messages, words, !messages.tags_in_headers);
    guarded([&] { transport_->enqueue(prepared(), stream); });
    wait([&] { return guarded([&] { return transport_->test(); }); },
         [&](std::vector<int>& peers) { peers_of_batch(peers); });
    return tags;
  }

  /// A message of open size is counted once its reader knows the size.
  void count_received(int peer, std::int64_t bytes) {
    counters_[peer].messages_received += ceil_div(bytes, piece_for(peer, bytes));
    counters_[peer].bytes_received += bytes;
  }

  /// Polls `done` until the deadline. `awaited(peers)` appends the ranks that are holding it up.
  template <class Done, class Awaited>
  void wait(const Done& done, const Awaited& awaited) {
    for (int poll = 0; poll < eager_polls; ++poll) {
      if (done()) return;
    }
    time_span charged{0};
    int inquiries = 0;
    const bool in_time =
        poll_until(timeout_, background_ ? in_background : pace_, done, [&](time_span waited) {
          if (waited - charged < accounting_period && waited <= timeout_) return;
          awaited_.clear();
          awaited(awaited_);
          std::ranges::sort(awaited_);
          awaited_.erase(std::unique(awaited_.begin(), awaited_.end()), awaited_.end());
          for (const int peer : awaited_) counters_[peer].wait_seconds += (waited - charged).count();
          // Judged by the previous period, since the process may have been stopped in between.
          const bool arrived_late = std::exchange(charged, waited) < timeout_ / 2;
          // Polling for notices also lets MPI flush sends that it has buffered, while we wait on a window.
          listen(awaited_, arrived_late);
          if (waited > std::exp2(inquiries) * first_inquiry) inquire(inquiries++);
        });
    if (!in_time) give_up(stop_reason::deadline, awaited_, current_);
  }

  /// Holds a roll call, poisons the object and throws the verdict.
  [[noreturn]] void give_up(stop_reason why, const std::vector<int>& awaited, const call& during,
                            const std::optional<std::string>& heard = std::nullopt,
                            bool arrived_late = false) {
    const notice mine{.from = {.rank = rank_,
                               .why = why,
                               .during = during,
                               .latest = latest_,
                               .timeout = timeout_.count(),
                               .arrived_late = arrived_late},
                      .awaited = awaited,
                      .cause = open_file_problem()};
    const roll_call held = guarded([&] { return roll_call(*transport_, nodes_, mine, heard); });
    const error verdict = held.verdict();
    poison(cause_of(verdict), verdict.suspects(), held.suspects_were_silent());
    throw error(verdict);
  }

  /// Leaves in the middle of a collective call: tells the peers, so that they need not wait for their
  /// deadline.
  void abort_call(const std::string& cause, const std::vector<int>& suspects = {}) noexcept {
    if (order_->inherited()) return;
    join();
    if (poisoned()) return;
    try {
      roll_call::report(*transport_,
                        {.from = {.rank = rank_, .why = stop_reason::failure, .during = current_},
                         .awaited = suspects,
                         .cause = cause});
    } catch (...) {  // NOLINT(bugprone-empty-catch): the peers still have their deadline
    }
    poison(cause, suspects, false);
  }

  /// Runs part of a collective call. If it throws, the ranks are out of step for good.
  template <class Body>
  auto guarded(const Body& body) -> decltype(body()) {
    try {
      return body();
    } catch (const std::exception& failure) {
      if (poisoned()) throw;
      const auto* const ours = dynamic_cast<const error*>(&failure);
      if (ours != nullptr && ours->code() == errc::out_of_order) give_up(stop_reason::mismatch, {}, current_);
      if (order_->batch_overdue.exchange(false)) {
        awaited_.clear();
        peers_of_batch(awaited_);
        give_up(stop_reason::deadline, awaited_, current_);
      }
      const error named = as_error(failure);
      std::string cause = cause_of(named);
      if (const std::string trouble = open_file_problem(); !trouble.empty()) cause += " It " + trouble;
      abort_call(cause, named.suspects());
      throw error(named.code(),
                  text(name_ranks({rank_}, nodes_), " failed in ", name_of(current_.what), ": ", cause),
                  named.native_code(), named.suspects());
    } catch (...) {
      abort_call("an exception of unknown type.");
      throw;
    }
  }

  /// Appends the peers of the latest batch.
  void peers_of_batch(std::vector<int>& peers) const {
    for (const outgoing_message& message : wire_.sends) peers.push_back(message.peer);
    for (const incoming_message& message : wire_.receives) peers.push_back(message.peer);
  }

 private:
  /// Polls before the first yield. Few, because a spinning rank may be holding the core that its peer needs.
  static constexpr int eager_polls = 8;
  /// How often a wait charges its time to peers and listens for a roll call.
  static constexpr time_span accounting_period{200e-6};
  /// Ranks in different calls may send each other nothing that either can match. So one that has waited this
  /// long, which is far longer than a step, shows an awaited peer its calls, and again at doubling times.
  static constexpr time_span first_inquiry{0.25};
  /// A poll then costs under a hundredth of the calls.
  static constexpr int calls_between_polls = 64;
  /// After two seconds a sleep's delay no longer matters. Each waking takes the core from the experts, so
  /// sleeps grow with the wait, but never so far that a socket's buffer runs dry.
  static constexpr backoff in_foreground{
      .yielding = time_span{2}, .sleep_share = 0.25, .longest_sleep = time_span{1e-3}};
  static constexpr backoff in_background{time_span{0}, in_foreground.sleep_share,
                                         in_foreground.longest_sleep};

  void inquire(int earlier) {
    // An idle server's waits are meant to be long.
    if (awaited_.empty() || current_.number == 0 || current_.what == operation::wait_for_work) return;
    notice mine{
        .from = {.rank = rank_, .why = stop_reason::inquiry, .latest = latest_}, .awaited = {}, .cause = {}};
    guarded([&] { transport_->notify_one(awaited_[(rank_ + earlier) % awaited_.size()], mine.encode()); });
  }

  /// Gives up if a peer has, or shows that it has made other calls.
  void listen(const std::vector<int>& awaited, bool arrived_late) {
    while (const auto heard = guarded([&] { return transport_->poll_notice(); })) {
      if (!notice::is_inquiry(*heard))
        give_up(stop_reason::heard_another, awaited, current_, heard, arrived_late);
      if (latest_.first_unlike(notice::decode(*heard).from.latest) != nullptr)
        give_up(stop_reason::mismatch, awaited, current_);
    }
  }

  batch prepared() const {
    return {wire_.sends,
            wire_.receives,
            tag_,
            wire_.open_sizes,
            wire_.open_sizes ? features_.network_message_bytes : 0,
            in_callers_memory_};
  }

  void poison(const std::string& cause, const std::vector<int>& suspects, bool were_silent) noexcept {
    if (poisoned()) return;
    order_->fail(cause, suspects, were_silent);
    // An enqueued batch ends with its stream, so only one that was started can land later.
    if (!abandon_transport() && batch_in_flight_) note_late_messages();
    if (after_failure_) after_failure_();
    in_flight_->poisoned = true;
  }

  bool abandon_transport() noexcept {
    try {
      return transport_->abandon();
    } catch (...) {
      return false;
    }
  }

  void note_late_messages() noexcept {
    try {
      in_flight_->late_memory = transport_->late_memory();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the whole batch is kept instead
    }
    in_flight_->late_messages_end = in_flight_->late_memory != nullptr;
    if (!in_flight_->late_messages_end) {
      byte_spans all;
      for (const auto& [peer, data, bytes] : wire_.sends)
        all.emplace_back(static_cast<const std::byte*>(data), bytes);
      for (const auto& [peer, data, bytes] : wire_.receives)
        all.emplace_back(static_cast<const std::byte*>(data), bytes);
      in_flight_->late_memory = [all] { return all; };
    }
    in_flight_->late_messages = true;
  }

  int tag_sender(const std::uint64_t* word) const {
    return std::ranges::find(wire_.receives, static_cast<const void*>(word), &incoming_message::data)->peer;
  }

  /// Whether this is the peer's first message in the list being prepared, which a tag goes ahead of.
  bool first_of(int peer) { return std::exchange(last_listed_[peer], lists_) != lists_; }

  std::int64_t piece_for(int peer, std::int64_t bytes) const {
    const bool cut = features_.network_message_bytes > 0 && nodes_.ranks() > 0 &&
                     nodes_.node_of(peer) != nodes_.node_of(rank_);
    return cut ? features_.network_message_bytes : bytes;
  }

  /// Returns the number of pieces, counting those that the transport may cut.
  template <class Message, class Byte>
  std::int64_t append_pieces(std::vector<Message>& to, int peer, Byte* data, std::int64_t bytes,
                             bool whole) const {
    const std::int64_t piece = whole ? bytes : piece_for(peer, bytes);
    const std::int64_t listed = wire_.open_sizes ? bytes : piece;
    for (std::int64_t start = 0; start < bytes; start += listed)
      to.push_back({peer, data + start, std::min(listed, bytes - start)});
    return ceil_div(bytes, piece);
  }

  /// Turns the caller's list into the one for the wire. Returns how many tags will be received.
  int prepare(const message_list& messages, tag_words words, bool with_tags) {
    constexpr std::int64_t word_bytes = sizeof(std::uint64_t);
    wire_.clear();
    wire_.open_sizes = messages.open_sizes;
    ++lists_;
    for (const auto& [peer, data, bytes] : messages.sends) {
      if (with_tags && first_of(peer)) wire_.send(peer, words.sent, word_bytes);
      counters_[peer].messages_sent +=
          append_pieces(wire_.sends, peer, static_cast<const std::byte*>(data), bytes, messages.left_whole);
      counters_[peer].bytes_sent += bytes;
    }
    ++lists_;
    int tags = 0;
    for (const auto& [peer, data, bytes] : messages.receives) {
      if (with_tags && first_of(peer)) wire_.receive(peer, words.received + tags++, word_bytes);
      const std::int64_t pieces =
          append_pieces(wire_.receives, peer, static_cast<std::byte*>(data), bytes, messages.left_whole);
      if (messages.open_sizes) continue;
      counters_[peer].messages_received += pieces;
      counters_[peer].bytes_received += bytes;
    }
    // Or else the first slow peer, long after the warm-up, would cause an allocation.
    awaited_.reserve(wire_.sends.capacity() + wire_.receives.capacity());
    return tags;
  }

  std::unique_ptr<any_transport> transport_;
  std::shared_ptr<call_order> order_;
  int rank_;
  int size_;
  transport_features features_;
  time_span timeout_;
  backoff pace_ = in_foreground;
  topology nodes_;
  call current_;
  std::uint64_t tag_ = current_.tag();
  recent_calls latest_;
  std::uint64_t refused_ = 0;
  bool background_ = false;
  bool batch_in_flight_ = false;
  bool in_callers_memory_ = false;
  std::function<void()> after_failure_;
  std::shared_ptr<in_flight_work> in_flight_ = std::make_shared<in_flight_work>();
  guarded_memory heap_{std::pmr::new_delete_resource(), in_flight_, false};
  memory_block tags_;
  message_list wire_;
  std::vector<int> awaited_;
  std::vector<peer_counters> counters_;
  std::uint64_t lists_ = 0;
  std::vector<std::uint64_t> last_listed_;
};

}  // namespace hmoe::detail
