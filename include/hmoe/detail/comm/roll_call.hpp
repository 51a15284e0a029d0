// After a failed wait, finds out which ranks are still there.
//
// A rank that gives up says which call it was in and whom it was waiting for. Any rank that hears this while
// waiting does the same. In a small job all tell all, and each draws its own conclusion. In a large one a few
// collectors ask all, and then send them the verdict, so that the notices grow only with the ranks.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/comm/verdict.hpp>
#include <hmoe/detail/core/deadline.hpp>

namespace hmoe::detail {

class roll_call {
 public:
  /// Ample for a rank that is polling, and within two seconds of the deadline.
  static constexpr time_span longest_wait{1};

  /// Announces `mine`, and listens for the others. `first_heard` is the notice that prompted this, if one
  /// did.
  roll_call(any_transport& peers, const topology& nodes, notice mine,
            const std::optional<std::string>& first_heard)
      : peers_(peers), nodes_(nodes), self_(mine.from.rank), during_(mine.from.during.what) {
    answers_[self_] = std::move(mine);
    if (first_heard) hear(*first_heard);
    if (!is_large(peers)) {
      collect();
    } else if (is_collector(peers, self_)) {
      collect_for_all();
    } else if (!is_settled() && !await_collectors()) {
      // The collectors are lost or busy, or else the transport cannot address them and all tell all.
      if (reached_collectors_)
        collect_for_all();
      else
        collect();
    }
    if (!verdict_) verdict_ = conclude();
  }

  /// Tells of this rank's own failure, and does not wait.
  static void report(any_transport& peers, notice failure) {
    // Many ranks may be blaming the same peer.
    const bool through_collectors =
        is_large(peers) && !failure.awaited.empty() && !is_collector(peers, failure.from.rank);
    if (!through_collectors || !tell_collectors(peers, failure.encode())) peers.notify(failure.encode());
  }

  error verdict() const {
    const bool another_expired = verdict_->from.code == errc::timeout && verdict_->from.rank != self_;
    const std::string own_part =
        another_expired ? text(name_ranks({self_}, nodes_), " stopped in ", name_of(during_), " because ")
                        : "";
    return {verdict_->from.code, own_part + verdict_->cause, 0, verdict_->awaited};
  }

  bool suspects_were_silent() const { return verdict_->from.suspects_were_silent; }

 private:
  /// Up to here, all telling all is hardly more than the collectors' three rounds.
  static constexpr int largest_small_job = 16;
  /// Spread over the ranks, so that a lost node seldom has them all.
  static constexpr int collector_count = 3;

  static bool is_large(const any_transport& peers) { return peers.size() > largest_small_job; }

  static std::array<int, collector_count> collectors(const any_transport& peers) {
    std::array<int, collector_count> ranks{};
    for (int i = 0; i < collector_count; ++i) ranks[i] = i * peers.size() / collector_count;
    return ranks;
  }
  static bool is_collector(const any_transport& peers, int rank) {
    return std::ranges::count(collectors(peers), rank) > 0;
  }
  /// False if the transport cannot address one rank.
  static bool tell_collectors(any_transport& peers, const std::string& bytes) {
    return std::ranges::all_of(collectors(peers), [&](int rank) { return peers.notify_one(rank, bytes); });
  }

  bool is_settled() const { return verdict_ || heard_failure_; }
  bool announce(notice said) { return peers_.notify(said.encode()); }
  notice conclude() const { return verdict_builder(answers_, nodes_, peers_.size(), self_, held_).build(); }

  void hear(const std::string& bytes) {
    if (notice::is_inquiry(bytes)) return;
    notice heard = notice::decode(bytes);
    if (heard.from.why == stop_reason::verdict) {
      if (!verdict_) verdict_ = std::move(heard);
      return;
    }
    const int rank = heard.from.rank;
    heard_failure_ = heard_failure_ || heard.from.why == stop_reason::failure;
    if (heard.from.wants_answers) askers_.push_back(rank);
    answers_.try_emplace(rank, std::move(heard));
  }

  void listen() {
    while (const auto bytes = peers_.poll_notice()) hear(*bytes);
  }

  /// Asks every rank.
  void collect() {
    notice mine = answers_.at(self_);
    mine.from.wants_answers = true;
    held_ = announce(std::move(mine));
    if (!held_) return;
    poll_for(longest_wait, [&] {
      listen();
      return std::ssize(answers_) == peers_.size() || is_settled();
    });
  }

  void collect_for_all() {
    collect();
    if (!verdict_) announce(verdict_.emplace(conclude()));
  }

  /// Answers whoever asks, until the verdict comes. False if this rank must ask for itself.
  bool await_collectors() {
    const std::string mine = answers_.at(self_).encode();
    reached_collectors_ = tell_collectors(peers_, mine);
    if (!reached_collectors_) return false;
    bool asked = false;
    const auto answered_and_settled = [&] {
      listen();
      for (const int rank : std::exchange(askers_, {})) {
        asked = true;
        if (!is_collector(peers_, rank)) peers_.notify_one(rank, mine);
      }
      return is_settled();
    };
    if (!poll_for(longest_wait / 2, [&] { return answered_and_settled() || asked; })) return false;
    // With no verdict even then, whoever asked is lost too, and this rank names those that it awaited.
    poll_for(longest_wait * 3 / 2, answered_and_settled);
    return true;
  }

  any_transport& peers_;
  const topology& nodes_;
  int self_;
  operation during_;
  bool held_ = false;
  bool reached_collectors_ = false;
  bool heard_failure_ = false;
  std::map<int, notice> answers_;
  std::vector<int> askers_;
  std::optional<notice> verdict_;
};

}  // namespace hmoe::detail
