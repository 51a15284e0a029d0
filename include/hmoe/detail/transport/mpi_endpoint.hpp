// The MPI transport's machinery: nonblocking messages on a private duplicate of a communicator.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/transport/mpi_calls.hpp>
#include <hmoe/detail/transport/mpi_open_receives.hpp>

namespace hmoe::detail {

/// `mpi_transport` has the contracts.
class mpi_endpoint {
 public:
  mpi_endpoint(MPI_Comm comm, time_span timeout, std::optional<bool> cuda_aware = {}) {
    check_timeout(timeout);
    require(mpi_running(), "MPI is not running; call MPI_Init first, and MPI_Finalize last.");
    require(comm != MPI_COMM_NULL, "the MPI communicator is MPI_COMM_NULL.");
    auto lock = lock_mpi();
    int two_groups = 0;
    check_mpi(MPI_Comm_test_inter(comm, &two_groups), "MPI_Comm_test_inter");
    require(two_groups == 0, "the MPI communicator joins two groups; call MPI_Intercomm_merge first.");
    check_mpi(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(comm, &size_), "MPI_Comm_size");
    comm_ = duplicate_communicator(lock, comm, rank_, timeout);
    check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    int* largest_tag = nullptr;
    int found = 0;
    check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found),
              "MPI_Comm_get_attr");
    if (found != 0) notice_tag_ = *largest_tag;
    int level = MPI_THREAD_SINGLE;
    check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
    features_ = {.matches_tags = true,
                 .device_memory = cuda_aware.value_or(mpi_surely_cuda_aware()),
                 .any_thread = level >= MPI_THREAD_SERIALIZED,
                 .network_message_bytes = eager_bytes,
                 .short_receives = true};
  }
  mpi_endpoint(const mpi_endpoint&) = delete;
  mpi_endpoint& operator=(const mpi_endpoint&) = delete;
  ~mpi_endpoint() {
    if (!process_.inherited() && mpi_running() && !abandoned_ && idle()) free_when_unused(comm_);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  transport_features features() const { return features_; }

  void start(const batch& messages) {
    if (abandoned_)
      fail(errc::poisoned, "the transport was abandoned after an earlier failure; make a new one.");
    require(mpi_running(), "MPI was finalised before this call.");
    const auto lock = lock_mpi();
    // A message of another call then never matches, and so cannot overrun a buffer.
    const int tag = static_cast<int>(messages.tag % notice_tag_);
    if (messages.open_sizes) return start_open(messages, tag);
    for (const incoming_message& message : messages.receives) {
      in_pieces(message, [&](std::int64_t start, int bytes, MPI_Request* request) {
        check_mpi(MPI_Irecv(static_cast<char*>(message.data) + start, bytes, MPI_BYTE, message.peer, tag,
                            comm_, request),
                  "MPI_Irecv", message.peer);
      });
    }
    receives_ = requests_.size();
    for (const outgoing_message& message : messages.sends) {
      in_pieces(message, [&](std::int64_t start, int bytes, MPI_Request* request) {
        check_mpi(MPI_Isend(static_cast<const char*>(message.data) + start, bytes, MPI_BYTE, message.peer,
                            tag, comm_, request),
                  "MPI_Isend", message.peer);
      });
    }
  }

  bool test() {
    const auto lock = lock_mpi();
    if (!open_receives_.test()) return false;
    // Testing one request advances them all, and keeps a poll cheap however long the batch is.
    while (finished_ < requests_.size()) {
      if (!request_done(requests_[finished_])) return false;
      ++finished_;
    }
    requests_.clear();
    finished_ = 0;
    return true;
  }

  void waiting_for(std::vector<int>& peers) {
    const auto lock = lock_mpi();
    open_receives_.waiting_for(peers);
    // A peer's pieces finish in order, so its last one tells.
    for (std::size_t i = finished_; i < requests_.size(); ++i) {
      const bool last =
          i + 1 == requests_.size() || i + 1 == receives_ || requests_[i + 1].peer != requests_[i].peer;
      if (last && !request_done(requests_[i])) peers.push_back(requests_[i].peer);
    }
  }

  bool abandon() {
    const auto lock = lock_mpi();
    abandoned_ = true;
    const bool nothing_in_flight = idle();
    open_receives_.abandon();
    for (std::size_t i = finished_; i < requests_.size() && mpi_running(); ++i) {
      if (requests_[i].handle == MPI_REQUEST_NULL) continue;
      if (i < receives_) MPI_Cancel(&requests_[i].handle);
      MPI_Request_free(&requests_[i].handle);
    }
    requests_.clear();
    finished_ = 0;
    return nothing_in_flight;
  }

  bool notify(std::string_view notice) {
    if (!mpi_running()) return false;
    const auto lock = lock_mpi();
    const auto kept = std::make_shared<std::string>(notice);
    deferred_releases::add({.held = kept});  // a send to a dead rank never ends
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      if (peer != rank_ && MPI_Isend(kept->data(), static_cast<int>(kept->size()), MPI_BYTE, peer,
                                     notice_tag_, comm_, &request) == MPI_SUCCESS) {
        MPI_Request_free(&request);
      }
    }
    return true;
  }

  std::optional<std::string> poll_notice() {
    const auto lock = lock_mpi();
    int arrived = 0;
    MPI_Status status;
    if (mpi_running())
      check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, notice_tag_, comm_, &arrived, &status), "MPI_Iprobe");
    if (arrived == 0) return std::nullopt;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    const auto notice = std::make_shared<std::string>(bytes, '\0');
    mpi_request pending{.peer = status.MPI_SOURCE};
    check_mpi(MPI_Irecv(notice->data(), bytes, MPI_BYTE, pending.peer, notice_tag_, comm_, &pending.handle),
              "MPI_Irecv", pending.peer);
    if (poll_for(notice_wait, [&] { return request_done(pending); })) return *notice;
    deferred_releases::add({.held = notice});  // its sender stopped halfway, and may yet go on
    return std::nullopt;
  }

 private:
  /// Just under Open MPI's 64 KiB eager limit for TCP. Longer messages wait for an acknowledgement, which
  /// queues behind the data going the other way.
  static constexpr std::int64_t eager_bytes = std::int64_t{63} << 10;
  /// MPI's counts are `int`.
  static constexpr std::int64_t largest_piece = std::int64_t{1} << 30;
  /// The largest tag that every MPI allows.
  static constexpr int least_largest_tag = 32767;
  /// A notice that has begun to arrive is a few kilobytes at most.
  static constexpr time_span notice_wait{0.2};

  bool idle() const { return requests_.empty() && open_receives_.empty(); }

  void start_open(const batch& messages, int tag) {
    const std::int64_t piece =
        messages.piece_bytes > 0 ? std::min(messages.piece_bytes, largest_piece) : largest_piece;
    open_receives_.start(messages.receives, piece, tag, comm_);
    receives_ = 0;
    for (const auto& [peer, data, bytes] : messages.sends) {
      for (std::int64_t start = 0; start <= bytes; start += piece) {
        requests_.push_back({.peer = peer});
        check_mpi(MPI_Isend(static_cast<const char*>(data) + start,
                            static_cast<int>(std::min(piece, bytes - start)), MPI_BYTE, peer, tag, comm_,
                            &requests_.back().handle),
                  "MPI_Isend", peer);
      }
    }
  }

  template <class Message, class Post>
  void in_pieces(const Message& message, const Post& post) {
    for (std::int64_t start = 0; start < message.bytes; start += largest_piece) {
      requests_.push_back({.peer = message.peer});
      post(start, static_cast<int>(std::min(largest_piece, message.bytes - start)), &requests_.back().handle);
    }
  }

  process_mark process_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  int notice_tag_ = least_largest_tag;
  transport_features features_;
  bool abandoned_ = false;
  std::vector<mpi_request> requests_;  // the receives, then the sends
  std::size_t receives_ = 0;
  std::size_t finished_ = 0;
  mpi_open_receives open_receives_;
};

}  // namespace hmoe::detail
