// Says who is to blame for a failed wait, from the notices of a roll call. Healthy relays answer, so those
// that are awaited but silent are the cause.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <hmoe/detail/comm/notice.hpp>
#include <hmoe/detail/comm/rank_text.hpp>

namespace hmoe::detail {

class verdict_builder {
 public:
  /// `answers` is by rank, and has this rank's own. `held` says whether the others could be asked.
  verdict_builder(const std::map<int, notice>& answers, const topology& nodes, int size, int self, bool held)
      : answers_(answers), nodes_(nodes), size_(size), self_(self), held_(held) {}

  /// A notice with `stop_reason::verdict`.
  notice build() const {
    notice made{.from = {.rank = first_to_expire().from.rank, .why = stop_reason::verdict},
                .awaited = {},
                .cause = {}};
    if (const notice* failed = first_with(stop_reason::failure)) {
      made.from.code = errc::backend;
      made.awaited = failed->awaited.empty() ? std::vector{failed->from.rank} : failed->awaited;
      made.cause = text(name(failed->from.rank), " failed in ", name_of(failed->from.during.what), ": ",
                        failed->cause);
      return made;
    }
    const bool differ = calls_differ();
    made.from.code = differ ? errc::out_of_order : errc::timeout;
    made.from.suspects_were_silent = held_;
    made.awaited = suspects();
    made.cause = differ ? disagreement() : silence() + trouble();
    return made;
  }

 private:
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

  const notice& first_to_expire() const {
    const notice* expired = first_with(stop_reason::deadline);
    return expired != nullptr ? *expired : mine();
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
    if (first_with(stop_reason::mismatch) != nullptr || first_difference() != nullptr) return true;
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

  /// This rank's call at which another parted ways with it, if both remember that.
  const call* first_difference() const {
    const call* first = nullptr;
    for (const auto& [rank, answer] : answers_) {
      const call* const unlike = mine().from.latest.first_unlike(answer.from.latest);
      if (unlike != nullptr && (first == nullptr || unlike->number < first->number)) first = unlike;
    }
    return first;
  }

  std::string disagreement() const {
    std::map<int, std::string> calls;
    std::map<std::string, call> first_alike;
    const call* const parting = first_difference();
    for (const auto& [rank, answer] : answers_) {
      const call* const made = parting == nullptr ? nullptr : answer.from.latest.counterpart(*parting);
      const call& during = made == nullptr ? answer.from.during : *made;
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
    const notice::fixed_part& waiter = first_to_expire().from;
    std::string said = text(name(waiter.rank), " waited ", waiter.timeout, " s");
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

  const std::map<int, notice>& answers_;
  const topology& nodes_;
  int size_;
  int self_;
  bool held_;
};

}  // namespace hmoe::detail
