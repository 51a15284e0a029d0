// The MPI transport's machinery: nonblocking messages on a private duplicate of a communicator.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/transport/late_messages.hpp>
#include <hmoe/detail/transport/mpi_duplicate.hpp>
#include <hmoe/detail/transport/mpi_open_sizes.hpp>
#include <hmoe/detail/values/members.hpp>

namespace hmoe::detail {

/// `mpi_transport` has the contracts.
class mpi_endpoint {
 public:
  mpi_endpoint(MPI_Comm comm, time_span timeout, std::optional<bool> cuda_aware = {})
      : channel_(duplicate_communicator(comm, timeout)), notices_(notices_of_all(channel_)) {
    const auto lock = lock_mpi();
    int level = MPI_THREAD_SINGLE;
    check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
    features_ = {.matches_tags = true,
                 .device_memory = cuda_aware.value_or(mpi_surely_cuda_aware()),
                 .any_thread = level >= MPI_THREAD_SERIALIZED,
                 .network_message_bytes = eager_bytes,
                 .short_receives = true};
    channel_->add_user(nullptr);
  }

  /// It shares the job's communicator. MPI's ways to make a smaller one have no deadline, and hang if another
  /// rank is lost meanwhile.
  mpi_endpoint(const mpi_endpoint& job, const member_list& members)
      : channel_(job.channel_),
        members_(members),
        notices_(channel_, members.ranks, rank_among(members, job.rank(), job.size()), members.key),
        features_(job.features_) {
    require(!job.members_,
            "members are chosen from the transport of the whole job, not from other members'.");
    const auto lock = lock_mpi();
    channel_->add_user(&members);
    untidy_channels::add(channel_);
  }

  mpi_endpoint(const mpi_endpoint&) = delete;
  mpi_endpoint& operator=(const mpi_endpoint&) = delete;
  ~mpi_endpoint() {
    if (process_.inherited() || !mpi_running()) return;
    auto lock = lock_mpi();
    if (!abandoned_) give_up_requests();
    channel_->remove_user(members());
    if (channel_->in_use()) return;
    const auto closed = [&] { return !untidy_channels::tidy(*channel_); };
    if (!poll_mpi_for(lock, channel_->failed() ? time_span::zero() : closing_wait, closed))
      untidy_channels::add(channel_);
    untidy_channels::tidy_if_due(lock);
  }

  int rank() const { return notices_.rank(); }
  int size() const { return notices_.size(); }

  transport_features features() const { return features_; }

  void start(const batch& messages) {
    if (abandoned_)
      fail(errc::poisoned, "the transport was abandoned after an earlier failure; make a new one.");
    require(mpi_running(), "MPI was finalised before this call.");
    auto lock = lock_mpi();
    untidy_channels::tidy_if_due(lock);
    mpi_route route{channel_->comm(), notices_.ranks(), channel_->tags().of(messages, members())};
    if (messages.open_sizes) {
      if (messages.piece_bytes > 0) route.piece_bytes = std::min(messages.piece_bytes, route.piece_bytes);
      return open_sizes_.start(messages, route, requests_);
    }
    for (const auto& [peer, data, bytes] : messages.receives)
      requests_.post_in_pieces(route, peer, true, memory_at(data, bytes));
    for (const auto& [peer, data, bytes] : messages.sends)
      requests_.post_in_pieces(route, peer, false, memory_at(data, bytes));
  }

  bool test() {
    const auto lock = lock_mpi();
    return open_sizes_.test(requests_) && requests_.test();
  }

  void waiting_for(std::vector<int>& peers) {
    const auto lock = lock_mpi();
    open_sizes_.waiting_for(peers);
    requests_.waiting_for(peers);
  }

  bool abandon() {
    const auto lock = lock_mpi();
    abandoned_ = true;
    channel_->mark_failed();
    give_up_requests();
    return late_.empty();
  }

  std::function<byte_spans()> late_memory() const { return list_late_memory(late_); }

  bool notify(std::string_view notice) { return notices_.notify(notice); }
  bool notify_one(int peer, std::string_view notice) { return notices_.notify_one(peer, notice); }
  std::optional<std::string> poll_notice() { return notices_.poll_notice(); }

 private:
  /// Just under Open MPI's 64 KiB eager limit for TCP. Longer messages wait for an acknowledgement, which
  /// queues behind the data going the other way.
  static constexpr std::int64_t eager_bytes = std::int64_t{63} << 10;
  /// Ranks that destroy together are within this of each other.
  static constexpr time_span closing_wait{0.1};

  const member_list* members() const { return members_ ? &*members_ : nullptr; }

  /// Cancels what it can, and leaves the rest to the channel.
  void give_up_requests() {
    std::vector<mpi_request> unfinished;
    const std::shared_ptr<const void> lengths = open_sizes_.give_up(unfinished);
    requests_.give_up(unfinished);
    std::erase_if(unfinished, [](const mpi_request& one) { return one.handle == MPI_REQUEST_NULL; });
    if (unfinished.empty() || !mpi_running()) return;
    channel_->mark_failed();
    // All before any test, whose progress could begin a receive.
    for (mpi_request& one : unfinished) {
      if (one.receives) MPI_Cancel(&one.handle);
    }
    for (const mpi_request& one : unfinished) {
      auto held = std::make_shared<std::shared_ptr<const void>>(lengths);
      late_.push_back({one.memory, held});
      channel_->keep(one.handle, std::move(held));
    }
    std::erase_if(late_, [](const late_message& message) { return message.request.expired(); });
    untidy_channels::add(channel_);
  }

  process_mark process_;
  std::shared_ptr<mpi_channel> channel_;
  std::optional<member_list> members_;
  mpi_notices notices_;
  transport_features features_;
  bool abandoned_ = false;
  mpi_requests requests_;
  mpi_open_sizes open_sizes_{size()};
  std::vector<late_message> late_;
};

}  // namespace hmoe::detail
