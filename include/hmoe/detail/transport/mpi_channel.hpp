// A private MPI communicator, and what a failure leaves on it.
//
// MPI cannot cancel a send, or a receive that has begun. Their requests are kept and tested now and then, so
// that their memory can be freed when they end. A send ends only once it is received, so each rank also
// receives, and drops, the messages that no batch will ever ask for.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/transport/mpi_calls.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// How the transport of a whole communicator, and those of its members, share its tags.
struct mpi_tags {
  /// The largest tag that every MPI allows.
  static constexpr int least_largest = 32767;
  /// A tag tells this many generations of members apart. The key keeps those with equal bits from matching.
  static constexpr int generations = 8;

  int largest = least_largest;

  int notices(bool of_members) const { return largest - (of_members ? 1 : 0); }
  bool is_notice(int tag) const { return tag >= notices(true); }

  /// From the lowest bit: `callers_memory`, the generation if there are members, and the call. A message of
  /// another call then never matches, and so cannot overrun a buffer.
  int of(const batch& messages, const member_list* members) const {
    const int kinds = members == nullptr ? 2 : 2 * generations;
    const std::uint64_t call = members == nullptr ? messages.tag : mix(members->key, messages.tag);
    const int generation = members == nullptr ? 0 : static_cast<int>(members->generation % generations);
    return static_cast<int>(call % (notices(true) / kinds)) * kinds + 2 * generation +
           (messages.callers_memory ? 1 : 0);
  }
  static bool in_callers_memory(int tag) { return tag % 2 == 1; }
  static bool of_generation(int tag, std::int64_t generation) {
    return tag / 2 % generations == generation % generations;
  }
};

/// Its users hold the MPI lock.
class mpi_channel {
 public:
  explicit mpi_channel(MPI_Comm comm) : comm_(comm) {
    int* largest = nullptr;
    int found = 0;
    check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest), &found),
              "MPI_Comm_get_attr");
    if (found != 0) tags_.largest = *largest;
  }

  MPI_Comm comm() const { return comm_; }
  const mpi_tags& tags() const { return tags_; }

  /// Keeps a request that nobody waits for, and `held` until it has ended.
  void keep(MPI_Request request, std::shared_ptr<const void> held) {
    strays_.push_back({request, std::move(held)});
    if (ended(strays_.back())) strays_.pop_back();
  }
  bool has_strays() const { return !strays_.empty(); }

  /// From now on messages may arrive at any time, so the communicator is never freed. MPI would reuse its
  /// context, and a late message would then match on the new one, or crash Open MPI.
  void mark_failed() { failed_ = true; }
  bool failed() const { return failed_; }

  /// Counts the transports on it. While some are of members, the messages of other generations are dropped.
  void add_user(const member_list* members) {
    ++users_;
    if (members == nullptr) return;
    ++member_users_;
    generation_ = members->generation;
  }
  void remove_user(const member_list* members) {
    --users_;
    if (members != nullptr) --member_users_;
  }
  bool in_use() const { return users_ > 0; }

  std::optional<std::string> next_notice(bool of_members) {
    std::deque<std::string>& waiting = notices_[of_members ? 1 : 0];
    if (waiting.empty()) {
      if (const auto message = probe(tags_.notices(of_members))) take_notice(*message);
    }
    if (waiting.empty()) return std::nullopt;
    std::string notice = std::move(waiting.front());
    waiting.pop_front();
    return notice;
  }

  /// Does what can be done without waiting. Gives whether more will need doing.
  bool tidy() {
    if (comm_ == MPI_COMM_NULL) return false;
    if (users_ == 0 || member_users_ > 0) drop_stale_messages();
    strays_.remove_if(ended);
    if (users_ == 0) return !close();
    return member_users_ > 0 || !strays_.empty();
  }

 private:
  /// A notice that has begun to arrive is a few kilobytes at most.
  static constexpr time_span notice_wait{0.2};
  /// After a failure, how long a stalled peer's messages are still taken off its hands.
  static constexpr time_span longest_closing{600};

  struct stray {
    MPI_Request request;
    std::shared_ptr<const void> held;
  };
  struct arrival {
    int source;
    int tag;
    int bytes;
  };

  /// A request that fails has ended too, if MPI has let go of it.
  static bool ended(stray& one) {
    int done = 0;
    MPI_Test(&one.request, &done, MPI_STATUS_IGNORE);
    return one.request == MPI_REQUEST_NULL;
  }

  std::optional<arrival> probe(int tag) const {
    int arrived = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag, comm_, &arrived, &status), "MPI_Iprobe");
    if (arrived == 0) return std::nullopt;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    return arrival{status.MPI_SOURCE, status.MPI_TAG, bytes};
  }

  MPI_Request receive(const arrival& message, void* into) const {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(into, message.bytes, MPI_BYTE, message.source, message.tag, comm_, &request),
              "MPI_Irecv");
    return request;
  }

  void take_notice(const arrival& message) {
    const auto notice = std::make_shared<std::string>(message.bytes, '\0');
    mpi_request pending{.handle = receive(message, notice->data()), .peer = -1};
    if (poll_for(notice_wait, [&] { return request_done(pending); }))
      notices_[message.tag == tags_.notices(true) ? 1 : 0].push_back(std::move(*notice));
    else
      keep(pending.handle, notice);  // its sender stopped halfway, and may yet go on
  }

  void drop_stale_messages() {
    while (const std::optional<arrival> message = probe(MPI_ANY_TAG)) {
      if (users_ > 0 && tags_.is_notice(message->tag)) {
        take_notice(*message);
      } else if (users_ > 0 && mpi_tags::of_generation(message->tag, generation_)) {
        return;
      } else if (!tags_.is_notice(message->tag) && mpi_tags::in_callers_memory(message->tag)) {
        // Receiving it would read memory that may have been freed, so it is only taken out of the queue.
        int found = 0;
        MPI_Message never_received{};
        check_mpi(
            MPI_Improbe(message->source, message->tag, comm_, &found, &never_received, MPI_STATUS_IGNORE),
            "MPI_Improbe");
      } else {
        const std::shared_ptr<std::byte[]> room(new std::byte[message->bytes]);
        keep(receive(*message, room.get()), room);
      }
    }
  }

  /// Frees the communicator once every rank has let go of it unharmed, and has had its notices received.
  /// Gives whether nothing is left to do.
  bool close() {
    if (!strays_.empty()) return false;
    if (!closing_) {
      closing_.emplace();
      if (!failed_) check_mpi(MPI_Ibarrier(comm_, &all_closed_.handle), "MPI_Ibarrier");
    }
    if (failed_ || !request_done(all_closed_)) return closing_->elapsed() > longest_closing;
    MPI_Comm_free(&comm_);
    return true;
  }

  MPI_Comm comm_;
  mpi_tags tags_;
  std::list<stray> strays_;
  std::array<std::deque<std::string>, 2> notices_;  // of the whole communicator, and of members
  int users_ = 0;
  int member_users_ = 0;
  std::int64_t generation_ = 0;
  bool failed_ = false;
  std::optional<stopwatch> closing_;
  mpi_request all_closed_{.peer = -1};
};

/// The process's channels that need tidying. Any MPI transport's calls see to them, ever more seldom.
class untidy_channels {
 public:
  /// With the MPI lock.
  static void add(const std::shared_ptr<mpi_channel>& channel) {
    untidy_channels& all = process_wide<untidy_channels>();
    if (std::ranges::count(all.channels_, channel) == 0) all.channels_.push_back(channel);
    all.pause_ = shortest_pause;
    all.due_ = {};
  }

  /// `lock` is the MPI lock, which is let go meanwhile.
  static void tidy_if_due(std::unique_lock<std::mutex>& lock) {
    untidy_channels& all = process_wide<untidy_channels>();
    if (all.channels_.empty()) return;
    const auto now = std::chrono::steady_clock::now();
    if (now < all.due_) return;
    all.due_ = now + all.pause_;
    all.pause_ = std::min(2 * all.pause_, longest_pause);
    all.channels_.remove_if([](const std::shared_ptr<mpi_channel>& channel) { return !tidy(*channel); });
    lock.unlock();
    deferred_releases::sweep(deferred_release::any_device);
    lock.lock();
  }

  /// As `mpi_channel::tidy`. What goes wrong with the remains of an old failure must not fail a new call.
  static bool tidy(mpi_channel& channel) noexcept {
    try {
      return channel.tidy();
    } catch (const std::exception&) {
      return true;
    }
  }

 private:
  static constexpr std::chrono::milliseconds shortest_pause{1};
  /// A request to a dead rank never ends, and must cost next to nothing.
  static constexpr std::chrono::milliseconds longest_pause{250};

  std::list<std::shared_ptr<mpi_channel>> channels_;
  std::chrono::milliseconds pause_ = shortest_pause;
  std::chrono::steady_clock::time_point due_;
};

}  // namespace hmoe::detail
