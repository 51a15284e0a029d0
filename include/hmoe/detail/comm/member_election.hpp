// Agrees on the ranks that go on together, with nothing but notices, so that no lost rank can hold it up.
//
// One rank invites all the job's ranks, collects their answers, and sends all the list. Each rank waits for
// an invitation, and sends its own if none comes; the higher its place, the longer it waits. So there are a
// few notices for each rank, and if the inviter is lost, the next takes over. A rank answers every member's
// invitation, since an inviter may die halfway through sending. Of two inviters, the one that precedes goes
// on: a member before an outsider, then a later generation, then a lower rank. An outsider, such as a
// restarted process, asks to join by inviting too.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/election_notice.hpp>
#include <hmoe/detail/comm/roll_call.hpp>
#include <hmoe/detail/core/random_word.hpp>

namespace hmoe::detail {

class member_election {
  using kind = election_notice::kind;

 public:
  /// A healthy rank may be a timeout and a roll call behind another, and must then destroy its objects.
  member_election(std::unique_ptr<any_transport> job, time_span timeout)
      : job_(std::move(job)), self_(job_->rank()), patience_(timeout + 2 * roll_call::longest_wait) {
    for (int rank = 0; rank < job_->size(); ++rank) expected_.insert(rank);
  }

  /// The latest list, which need not have this rank.
  const member_list& members() const { return members_; }

  std::vector<int> outsiders() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < job_->size(); ++rank) {
      if (!has(members_.ranks, rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  /// Whether others have gone on without this rank since this was last asked.
  bool take_left_out() { return std::exchange(left_out_, false); }

  /// Between elections: whether another rank has begun one, or wants to join.
  bool is_wanted() {
    listen();
    return wanted_;
  }

  /// Blocks until this rank is on a new list, or gives false if the others have finished without it. Ranks in
  /// `silent` are taken if they answer in time, but are not waited for.
  bool elect(const std::vector<int>& silent) {
    for (const int rank : silent) expected_.erase(rank);
    elected_ = false;
    restart_clock();
    const auto settled = [&] {
      listen();
      if (!elected_ && !job_done_) take_part();
      return elected_ || job_done_;
    };
    while (!poll_for(outsiders_patience * patience_, settled)) {
      if (!is_member()) give_up();
    }
    return elected_;
  }

  void announce_leaving() { send(mine(kind::leaving)); }

  /// So that an outsider does not wait for members that have gone.
  void announce_job_done() {
    if (members_.ranks.front() == self_ && std::ssize(members_.ranks) < job_->size())
      send(mine(kind::job_done));
  }

 private:
  /// Longer than a notice takes, so that few ranks invite at once. Each doubling of a rank's place adds this.
  static constexpr time_span turn{0.05};
  /// In patiences: how long an outsider waits for the members.
  static constexpr int outsiders_patience = 5;

  static bool has(const std::vector<int>& ranks, int rank) { return std::ranges::binary_search(ranks, rank); }
  bool is_member() const { return has(members_.ranks, self_); }
  bool is_inviter() const { return inviter_ && inviter_->head.from == self_; }
  void restart_clock() { clock_ = wait_clock(patience_); }

  election_notice mine(kind what, std::uint64_t key = 0) const {
    return {{.what = what,
             .from = self_,
             .from_member = is_member() ? 1 : 0,
             .generation = members_.generation,
             .key = key}};
  }

  void send(const election_notice& said) {
    const std::string bytes = said.encode();
    if (said.head.to != election_notice::everyone && job_->notify_one(said.head.to, bytes)) return;
    require(job_->size() == 1 || job_->notify(bytes),
            "the job's transport cannot send notices, which recovery needs.");
  }

  /// It stops at a list that has this rank, since what follows belongs to the next election.
  void listen() {
    for (const bool was_elected = elected_; elected_ == was_elected;) {
      const std::optional<std::string> bytes = job_->poll_notice();
      if (!bytes) return;
      const std::optional<election_notice> heard = election_notice::decode(*bytes);
      if (heard && (heard->head.to == election_notice::everyone || heard->head.to == self_)) hear(*heard);
    }
  }

  void hear(const election_notice& heard) {
    const int from = heard.head.from;
    latest_generation_ = std::max(latest_generation_, heard.head.generation);
    switch (heard.head.what) {
      case kind::invitation:
        return hear_invitation(heard);
      case kind::answer:
        if (is_inviter() && heard.head.key == inviter_->head.key) answered_.insert(from);
        return;
      case kind::list:
        if (has(heard.ranks, self_) ? accepted_.contains(heard.head.key)
                                    : heard.head.generation > members_.generation)
          adopt({heard.ranks, heard.head.generation, heard.head.key});
        return;
      case kind::leaving:
        answered_.erase(from);
        return forget(from);
      case kind::job_done:
        job_done_ = !is_member();
        return;
    }
  }

  void hear_invitation(const election_notice& heard) {
    const int from = heard.head.from;
    // It crossed the list that took its sender in.
    if (has(members_.ranks, from) && heard.head.generation < members_.generation) return;
    wanted_ = true;
    expected_.insert(from);
    unanswered_.insert_or_assign(from, heard);
  }

  void forget(int rank) {
    expected_.erase(rank);
    unanswered_.erase(rank);
    if (!inviter_ || inviter_->head.from != rank) return;
    inviter_.reset();
    restart_clock();
  }

  void adopt(member_list list) {
    members_ = std::move(list);
    elected_ = is_member();
    left_out_ = left_out_ || !elected_;
    expected_ = {members_.ranks.begin(), members_.ranks.end()};
    // An invitation that follows this list may have overtaken it.
    std::erase_if(unanswered_,
                  [&](const auto& entry) { return entry.second.head.generation < members_.generation; });
    for (const auto& [rank, invitation] : unanswered_) expected_.insert(rank);
    wanted_ = !elected_ || !unanswered_.empty();
    accepted_.clear();
    inviter_.reset();
    restart_clock();
  }

  void take_part() {
    for (const auto& [rank, invitation] : std::exchange(unanswered_, {})) consider(invitation);
    if (!inviter_) {
      const auto place =
          static_cast<unsigned>(std::distance(expected_.begin(), expected_.lower_bound(self_)));
      if (clock_.elapsed() >= turn * static_cast<int>(std::bit_width(place))) invite();
    } else if (is_inviter()) {
      decide_when_ready();
    } else if (clock_.elapsed() > patience_ + roll_call::longest_wait) {
      forget(inviter_->head.from);
    }
  }

  void consider(const election_notice& invitation) {
    const bool precedes = invitation.precedence() > mine(kind::invitation).precedence();
    if (!precedes && (is_inviter() || invitation.head.from_member == 0)) return;
    election_notice answer = mine(kind::answer, invitation.head.key);
    answer.head.to = invitation.head.from;
    accepted_.insert(answer.head.key);
    send(answer);
    inviter_ = invitation;
    restart_clock();
  }

  void invite() {
    inviter_ = mine(kind::invitation, random_word() | 1);
    answered_ = {self_};
    send(*inviter_);
    restart_clock();
  }

  void decide_when_ready() {
    const bool overdue = clock_.elapsed() > patience_;
    if (!overdue && !std::ranges::includes(answered_, expected_)) return;
    // Outsiders may start a job if they are most of it, but must not start a second beside its members.
    if (!is_member() && (members_.generation > 0 || 2 * std::ssize(answered_) <= job_->size())) {
      if (!overdue) return;
      send(*inviter_);
      return restart_clock();
    }
    election_notice list = mine(kind::list, inviter_->head.key);
    list.ranks.assign(answered_.begin(), answered_.end());
    list.head.generation = ++latest_generation_;
    send(list);
    adopt({list.ranks, list.head.generation, list.head.key});
  }

  [[noreturn]] void give_up() const {
    std::vector<int> missing;
    std::ranges::copy_if(expected_, std::back_inserter(missing), [&](int rank) {
      return rank != self_ &&
             !(is_inviter() ? answered_.contains(rank) : inviter_ && inviter_->head.from == rank);
    });
    throw error(errc::timeout,
                text("rank ", self_, " waited ", (outsiders_patience * patience_).count(), " s for ",
                     missing.empty() ? "the others" : name_ranks(missing),
                     members_.generation > 0 ? " to take it in again, after they had gone on without it."
                                             : " to start the job or to take it in."),
                0, missing);
  }

  std::unique_ptr<any_transport> job_;
  int self_;
  time_span patience_;
  member_list members_;
  std::int64_t latest_generation_ = 0;         // that any rank has spoken of
  std::set<int> expected_;                     // the ranks that an inviter waits for
  std::map<int, election_notice> unanswered_;  // invitations, by rank
  std::optional<election_notice> inviter_;     // the latest that this rank has sent or answered
  std::set<int> answered_;                     // this rank's invitation
  std::set<std::uint64_t> accepted_;           // the keys of those that this rank has answered
  wait_clock clock_{patience_};
  bool elected_ = false;
  bool wanted_ = false;
  bool left_out_ = false;
  bool job_done_ = false;
};

}  // namespace hmoe::detail
