// After a failed wait, finds out who is to blame.
//
// A rank that gives up tells every other rank which call it was in and whom it was waiting for. Any rank that
// hears this while waiting does the same. Healthy relays therefore answer, and those that are awaited but
// silent are the cause.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/comm/notice.hpp>
#include <hmoe/detail/comm/rank_text.hpp>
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
      : nodes_(nodes), size_(peers.size()), self_(mine.from.rank), held_(peers.notify(mine.encode())) {
    answers_[self_] = std::move(mine);
    if (first_heard) hear(*first_heard);
    if (!held_) return;
    poll_for(longest_wait, [&] {
      while (const auto bytes = peers.poll_notice()) hear(*bytes);
      return std::ssize(answers_) == peers.size() || first_with(stop_reason::failure) != nullptr;
    });
  }

  error verdict() const {
    if (const notice* failed = first_with(stop_reason::failure)) {
      return {errc::backend,
              text(name(failed->from.rank), " failed in ", name_of(failed->from.during.what), ": ",
                   failed->cause),
              0, failed->awaited.empty() ? std::vector{failed->from.rank} : failed->awaited};
    }
    if (calls_differ()) return {errc::out_of_order, disagreement(), 0, suspects()};
    return {errc::timeout, silence() + trouble(), 0, suspects()};
  }

 private:
  void hear(const std::string& bytes) {
    notice heard = notice::decode(bytes);
    const int rank = heard.from.rank;
    answers_.try_emplace(rank, std::move(heard));
  }

  std::string name(int rank) const { return name_ranks({rank}, nodes_); }
  const notice& mine() const { return answers_.at(self_); }

  /// This rank's notice if it gives that reason, or else the lowest rank's.
  const notice* first_with(stop_reason why) const {
    if (mine().from.why == why) return &mine();
    for (const auto& [rank, answer] : answers_) {
      if (answer.from.why == why) return &answer;
    }
    return nullptr;
  }

  template <class Test>
  std::vector<int> awaited_ranks(const Test& passes) const {
    std::set<int> found;
    for (const auto& [rank, answer] : answers_) {
      for (const int peer : answer.awaited) {
        if (passes(peer)) found.insert(peer);
      }
    }
    return {found.begin(), found.end()};
  }

  std::vector<int> silent_ranks() const {
    return awaited_ranks([&](int peer) { return !answers_.contains(peer); });
  }

  /// Also those that nobody was waiting for yet, such as the ranks behind a lost node's leader.
  std::vector<int> suspects() const {
    if (!held_) return silent_ranks();
    std::vector<int> absent;
    for (int rank = 0; rank < size_; ++rank) {
      if (!answers_.contains(rank)) absent.push_back(rank);
    }
    return absent;
  }

  std::vector<int> late_ranks() const {
    return awaited_ranks(
        [&](int peer) { return answers_.contains(peer) && answers_.at(peer).from.arrived_late; });
  }

  /// Where the work stalled, if every awaited rank answered: the first two that wait for each other.
  std::string stalled_pair() const {
    for (const auto& [rank, answer] : answers_) {
      for (const int peer : answer.awaited) {
        if (std::ranges::count(answers_.at(peer).awaited, rank) > 0)
          return text(" between ", name(rank), " and ", name(peer));
      }
    }
    return "";
  }

  bool calls_differ() const {
    if (first_with(stop_reason::mismatch) != nullptr) return true;
    // A rank may be ahead of another without fault, but one number of one object is one call.
    std::map<std::uint64_t, std::uint64_t> tag_of_number;
    std::set<std::uint64_t> objects;
    for (const auto& [rank, answer] : answers_) objects.insert(answer.from.during.object);
    if (objects.size() > 1) return silent_ranks().empty() && late_ranks().empty();
    return std::ranges::any_of(answers_, [&](const auto& entry) {
      const call& during = entry.second.from.during;
      return tag_of_number.try_emplace(during.number, during.tag()).first->second != during.tag();
    });
  }

  std::string disagreement() const {
    std::map<int, std::string> calls;
    std::map<std::string, call> first_alike;
    for (const auto& [rank, answer] : answers_) {
      const call& during = answer.from.during;
      calls[rank] = text(describe(during), " (call ", during.number, ")");
      const call& first = first_alike.try_emplace(calls[rank], during).first->second;
      if (first.object != during.object)
        calls[rank] += " of another object";
      else if (first.form != during.form)
        calls[rank] += " with other types or tables";
    }
    std::string said = "ranks disagree on which call comes next: " + name_differences(calls);
    if (const auto silent = silent_ranks(); !silent.empty())
      said += ", something else on " + name_ranks(silent);
    return said + ". All ranks must make the same calls on the same objects, with the same types and sizes.";
  }

  std::string silence() const {
    const notice* expired = first_with(stop_reason::deadline);
    const notice::fixed_part& waiter = (expired != nullptr ? *expired : mine()).from;
    std::string said;
    if (waiter.rank != self_)
      said = text(name(self_), " stopped in ", name_of(mine().from.during.what), " because ");
    said += text(name(waiter.rank), " waited ", waiter.timeout, " s");
    const std::vector<int> silent = silent_ranks();
    const std::vector<int> blamed = silent.empty() ? late_ranks() : silent;
    if (!blamed.empty()) said += " for " + name_ranks(blamed, nodes_);
    said += text(" in ", name_of(waiter.during.what), "; ");
    if (!held_)
      return said + "this transport cannot hold a roll call, so they may only be waiting for others.";
    std::vector<int> answered;
    answered.reserve(answers_.size());
    for (const auto& [rank, answer] : answers_) answered.push_back(rank);
    said += name_ranks(answered) + " answered.";
    if (!silent.empty()) return said + " See why the silent ranks died, stopped or never made this call.";
    if (!blamed.empty()) return said + " The awaited ranks came late: see why, or raise the timeout.";
    return text(said, " No awaited rank is silent, so the work itself stalled", stalled_pair(),
                ": check the network with hmoe-doctor, or raise the timeout.");
  }

  std::string trouble() const {
    for (const auto& [rank, answer] : answers_) {
      if (!answer.cause.empty()) return text(" Note that ", name(rank), " ", answer.cause);
    }
    return "";
  }

  const topology& nodes_;
  int size_;
  int self_;
  bool held_;
  std::map<int, notice> answers_;
};

}  // namespace hmoe::detail
