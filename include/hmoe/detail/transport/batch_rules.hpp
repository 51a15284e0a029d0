// The part of the conformance suite that drives a transport directly, with batches of host memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <future>
#include <memory>
#include <memory_resource>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/comm/guarded_memory.hpp>
#include <hmoe/detail/comm/notice.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/transport/marked_batch.hpp>

namespace hmoe::detail {

[[noreturn]] inline void break_rule(const char* rule, const std::string& evidence) {
  throw error(errc::backend, text("the transport breaks the rule that ", rule, ": ", evidence));
}

class batch_rules {
  using items = std::vector<marked_batch::item>;

 public:
  batch_rules(any_transport& world, time_span timeout)
      : world_(world), timeout_(timeout), rank_(world.rank()), size_(world.size()) {
    if (size_ < 1 || rank_ < 0 || rank_ >= size_)
      break_rule("ranks run from 0 to size - 1", text("this is rank ", rank_, " of ", size_, "."));
  }

  /// The rules that leave the transport usable.
  void check_traffic(std::int64_t large_bytes) {
    if (size_ == 1) return;
    check("a message reaches every peer intact", [&] { return with_all({1}); });
    check("all ranks report the same features, and each a steady node name",
          [&] { return describe_itself(); });
    check("messages between two ranks match in order",
          [&] { return with_all(std::vector(few, small_bytes)); });
    check("a batch may hold many messages, of any size and alignment", [&] {
      std::vector<std::int64_t> sizes(std::max(few, many / size_));
      for (std::size_t i = 0; i < sizes.size(); ++i) sizes[i] = 1 + static_cast<std::int64_t>(i * i % many);
      return with_all(sizes);
    });
    check("large messages progress together, even head to head", [&] {
      const items both{{next(), large_bytes}, {previous(), large_bytes}};
      return move(both, both);
    });
    check("a batch may only send or only receive, and its memory is free once it is done", [&] {
      std::string wrong;
      for (std::uint64_t label = 0; label < few; ++label) {
        if (!sender()) std::this_thread::sleep_for(pause / few);
        wrong += move_one_way(label % 2 == 0 ? small_bytes : large_bytes / few + 1, label);
      }
      return wrong;
    });
    check("start and test never wait for a peer", [&] { return poll_a_late_peer(); });
    check("waiting_for names the peers whose messages are unfinished", [&] { return misnamed_; });
    if (world_.features().any_thread) {
      check("with any_thread, another thread may move a batch",
            [&] { return std::async(std::launch::async, [&] { return with_all({small_bytes}); }).get(); });
    }
    if (world_.features().short_receives) {
      check("with short_receives, a message may be shorter than its receive", [&] {
        // Less than a piece, whole pieces, and a little more.
        const items list = to_all({1, small_bytes, 2 * small_bytes, 2 * small_bytes + 1, 3});
        marked_batch messages(&memory_, rank_, list, list);
        finish(messages.with_open_sizes(tag_, small_bytes), [] {});
        return messages.inspect();
      });
    }
    check("a notice reaches every other rank once, intact", [&] { return pass_notices(); });
    check("notify_one reaches that rank alone", [&] { return pass_one_notice(); });
  }

  /// Leaves a batch unfinished, and abandons the transport.
  void check_failure() {
    if (size_ == 1) return;
    check("a message reaches every peer intact", [&] { return with_all({1}); });
    if (partner() == size_) return;
    const bool tags = world_.features().matches_tags;
    const marked_batch messages = one_way(small_bytes, 0);
    if (sender() && !tags) std::this_thread::sleep_for(2 * pause);
    bool done = false;
    try {
      world_.start(messages.tagged(tags && sender() ? tag_ + 1 : tag_));
      done = poll_for(pause, [&] { return world_.test(); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a refusal keeps both rules
    }
    const bool promised = abandon();
    if (world_.features().withdraws_batches && !promised && !world_.can_enqueue())
      break_rule("with withdraws_batches, abandon returns true", "it returned false.");
    if (sender()) return;
    if (tags && done)
      break_rule("with matches_tags, only equal tags match", "a message of another tag arrived.");
    const std::vector<std::byte> before = messages.snapshot();
    std::this_thread::sleep_for(3 * pause);
    if (promised && messages.snapshot() != before)
      break_rule("once abandon returns true, the batch's memory is left alone", "a message landed later.");
  }

 private:
  static constexpr int few = 4;
  /// About as many pieces as a large layer's batch has.
  static constexpr int many = 1000;
  /// Odd, so that the next message is misaligned.
  static constexpr std::int64_t small_bytes = 37;
  /// How long a rank sleeps, for its peer to be seen waiting.
  static constexpr time_span pause{0.05};
  /// In pauses: longer than a busy machine keeps a thread waiting.
  static constexpr int longest_delay = 16;

  int next() const { return (rank_ + 1) % size_; }
  int previous() const { return (rank_ + size_ - 1) % size_; }
  /// One-way rules pair each odd rank, which sends, with the rank before it. The last rank may have no
  /// partner.
  int partner() const { return rank_ ^ 1; }
  bool sender() const { return rank_ % 2 == 1; }

  bool abandon() {
    in_flight_->late_messages = true;
    in_flight_->late_messages = !world_.abandon();
    return !in_flight_->late_messages;
  }

  /// `body` returns what it found wrong, and throws if the transport is stuck. All ranks then name one rule.
  template <class Body>
  void check(const char* rule, const Body& body) {
    std::string wrong;
    std::vector<std::uint8_t> faults;
    try {
      wrong = body();
      faults = share(wrong.empty() ? 0 : 1);
    } catch (const std::exception& failure) {
      if (wrong.empty()) wrong = cause_of(failure);
    }
    if (!wrong.empty()) break_rule(rule, text("on rank ", rank_, ", ", wrong));
    const auto first = std::ranges::find_if(faults, [](std::uint8_t fault) { return fault != 0; });
    if (first != faults.end()) break_rule(rule, text("rank ", first - faults.begin(), " has the details."));
  }

  /// `unfinished()` is called after each test that fails. Memory in flight is given up before it is freed.
  template <class Unfinished>
  void finish(const batch& messages, const Unfinished& unfinished) {
    if (messages.sends.empty() && messages.receives.empty()) return;
    try {
      world_.start(messages);
      const auto done = [&] { return world_.test() || (unfinished(), false); };
      if (!poll_for(timeout_, done))
        fail(errc::timeout, "a batch was not done after ", timeout_.count(), " s.");
    } catch (...) {
      abandon();
      throw;
    }
  }

  std::vector<std::uint8_t> share(std::uint8_t mine) {
    std::pmr::vector<std::uint8_t> all(size_, mine, &memory_);
    std::vector<outgoing_message> sends;
    std::vector<incoming_message> receives;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      sends.push_back({peer, &all[rank_], 1});
      receives.push_back({peer, &all[peer], 1});
    }
    tag_ = mix(tag_, 1);
    finish({sends, receives, tag_}, [] {});
    return {all.begin(), all.end()};
  }

  bool all_share(std::uint8_t mine) { return std::ranges::count(share(mine), mine) == size_; }

  std::string move(const items& sends, const items& receives) {
    const marked_batch messages(&memory_, rank_, sends, receives);
    finish(messages.tagged(tag_), [] {});
    return messages.inspect();
  }

  /// Each size in turn, to and from every peer, so that a peer's messages are not adjacent.
  items to_all(const std::vector<std::int64_t>& sizes) const {
    items list;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      for (int peer = 0; peer < size_; ++peer) {
        if (peer != rank_) list.push_back({peer, sizes[i], i});
      }
    }
    return list;
  }
  std::string with_all(const std::vector<std::int64_t>& sizes) { return move(to_all(sizes), to_all(sizes)); }

  marked_batch one_way(std::int64_t bytes, std::uint64_t label) {
    const items list(partner() < size_ ? 1 : 0, {partner(), bytes, label});
    return {&memory_, rank_, sender() ? list : items{}, sender() ? items{} : list};
  }

  std::string move_one_way(std::int64_t bytes, std::uint64_t label) {
    const marked_batch messages = one_way(bytes, label);
    finish(messages.tagged(tag_), [] {});
    return messages.inspect();
  }

  std::string describe_itself() {
    const transport_features mine = world_.features();
    bool same = true;
    for (const bool feature : {mine.matches_tags, mine.device_memory, mine.short_receives,
                               mine.withdraws_batches, world_.can_enqueue()})
      same = all_share(feature ? 1 : 0) && same;
    if (!same)
      return "matches_tags, device_memory, short_receives, withdraws_batches or enqueue differs from a "
             "peer's.";
    if (mine.network_message_bytes < 0) return "network_message_bytes is negative.";
    const std::string name = world_.node_name();
    return name == world_.node_name() ? "" : "node_name changed.";
  }

  /// A busy machine may hide a receiver's polls, so the sender is ever later until they are seen.
  std::string poll_a_late_peer() {
    bool polled = sender() || partner() == size_;
    std::string wrong;
    for (time_span delay = pause; true; delay *= 2) {
      const marked_batch messages = one_way(small_bytes, 0);
      if (sender()) std::this_thread::sleep_for(delay);
      std::optional<std::vector<int>> named;
      const stopwatch watch;
      finish(messages.tagged(tag_), [&] {
        if (sender()) return;
        polled = polled || watch.elapsed() < delay / 2;
        // Only a test that fails afterwards proves that the message was unfinished when it was named.
        if (named && std::set(named->begin(), named->end()) != std::set{partner()})
          misnamed_ = text("it did not name rank ", partner(), ", and that rank alone.");
        if (!world_.waiting_for(named.emplace())) named.reset();
      });
      wrong += messages.inspect();
      const std::vector<std::uint8_t> votes = share(polled ? 1 : 0);
      const bool last_try = pause * longest_delay <= delay;
      if (std::ranges::count(votes, 0) == 0 || last_try)
        return polled ? wrong : text("they returned only once rank ", partner(), " had sent.");
    }
  }

  /// An inquiry may be left from a long wait of the transport's earlier users.
  std::optional<std::string> next_notice() {
    std::optional<std::string> heard = world_.poll_notice();
    while (heard && notice::is_inquiry(*heard)) heard = world_.poll_notice();
    return heard;
  }

  std::string pass_notices() {
    const auto notice_of = [](int rank) { return text("from", '\0', rank, std::string(many, '\xFF')); };
    const bool sent = world_.notify(notice_of(rank_));
    std::set<std::string> missing;
    for (int peer = 0; peer < size_ && sent; ++peer) {
      if (peer != rank_) missing.insert(notice_of(peer));
    }
    std::string wrong;
    const auto listen = [&] {
      const std::optional<std::string> heard = next_notice();
      if (heard && missing.erase(*heard) == 0)
        wrong = "a notice came twice, changed, or from the rank itself.";
      return missing.empty() || !wrong.empty();
    };
    if (!poll_for(timeout_, listen)) wrong = text(missing.size(), " notices never came.");
    if (!all_share(sent ? 1 : 0)) return "notify succeeded on some ranks only.";
    listen();
    return wrong;
  }

  std::string pass_one_notice() {
    const bool sent = world_.notify_one(next(), text("for ", next()));
    std::optional<std::string> heard;
    if (sent) poll_for(timeout_, [&] { return (heard = next_notice()).has_value(); });
    if (!all_share(sent ? 1 : 0)) return "notify_one succeeded on some ranks only.";
    if (sent && heard != text("for ", rank_)) return "its notice never came, or another rank's did.";
    return next_notice() ? "a second notice came." : "";
  }

  any_transport& world_;
  time_span timeout_;
  int rank_;
  int size_;
  std::uint64_t tag_ = 0;
  std::string misnamed_;
  std::shared_ptr<in_flight_work> in_flight_ = std::make_shared<in_flight_work>();
  guarded_memory memory_{std::pmr::new_delete_resource(), in_flight_, false};
};

}  // namespace hmoe::detail
