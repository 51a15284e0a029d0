// Notices among the ranks of an MPI communicator, or among some of them.
#pragma once

#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/notice.hpp>
#include <hmoe/detail/transport/mpi_channel.hpp>

namespace hmoe::detail {

/// It takes the MPI lock.
class mpi_notices {
 public:
  /// `ranks` are those in the channel's communicator. A key other than 0 marks the notices of members.
  mpi_notices(std::shared_ptr<mpi_channel> channel, std::vector<int> ranks, int rank, std::uint64_t key)
      : channel_(std::move(channel)),
        ranks_(std::move(ranks)),
        rank_(rank),
        prefix_(reinterpret_cast<const char*>(&key), key == 0 ? 0 : sizeof key) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  const std::vector<int>& ranks() const { return ranks_; }

  bool notify(std::string_view notice) { return send(0, size(), notice); }
  bool notify_one(int peer, std::string_view notice) {
    require_in_range("the peer", peer, 0, size() - 1);
    return send(peer, peer + 1, notice);
  }

  std::optional<std::string> poll_notice() {
    if (!mpi_running()) return std::nullopt;
    auto lock = lock_mpi();
    untidy_channels::tidy_if_due(lock);
    while (const std::optional<std::string> notice = channel_->next_notice(!prefix_.empty())) {
      if (notice->starts_with(prefix_)) return notice->substr(prefix_.size());
    }
    return std::nullopt;
  }

 private:
  bool send(int first_peer, int last_peer, std::string_view bytes) {
    if (!mpi_running()) return false;
    const auto kept = std::make_shared<const std::string>(prefix_ + std::string(bytes));
    const auto lock = lock_mpi();
    // Nobody may ever receive a notice. But a job goes on after an inquiry, so the channel awaits its
    // receipt.
    const bool healthy = notice::is_inquiry(bytes);
    if (!healthy) channel_->mark_failed();
    const auto post = healthy ? MPI_Issend : MPI_Isend;
    for (int peer = first_peer; peer < last_peer; ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      if (peer != rank_ &&
          post(kept->data(), static_cast<int>(kept->size()), MPI_BYTE, ranks_[peer],
               channel_->tags().notices(!prefix_.empty()), channel_->comm(), &request) == MPI_SUCCESS) {
        channel_->keep(request, kept);
      }
    }
    if (channel_->has_strays()) untidy_channels::add(channel_);
    return true;
  }

  std::shared_ptr<mpi_channel> channel_;
  std::vector<int> ranks_;
  int rank_;
  std::string prefix_;
};

/// The notices of all the ranks of a channel's communicator.
inline mpi_notices notices_of_all(const std::shared_ptr<mpi_channel>& channel) {
  int rank = 0;
  int size = 0;
  const auto lock = lock_mpi();
  check_mpi(MPI_Comm_rank(channel->comm(), &rank), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(channel->comm(), &size), "MPI_Comm_size");
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return {channel, std::move(ranks), rank, 0};
}

}  // namespace hmoe::detail
