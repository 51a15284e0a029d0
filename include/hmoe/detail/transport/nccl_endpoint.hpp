// The NCCL transport's machinery: grouped sends and receives on a private, nonblocking communicator.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/core/transport.hpp>
#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/comm/staged_batch.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/cuda/event.hpp>
#include <hmoe/detail/cuda/rank_threads.hpp>
#include <hmoe/detail/transport/nccl_communicator.hpp>

namespace hmoe::detail {

/// `nccl_transport` has the contracts.
class nccl_endpoint {
 public:
  nccl_endpoint(ncclComm_t comm, time_span timeout, int max_multiprocessors) : timeout_(timeout) {
    require(comm != nullptr, "the NCCL communicator is null.");
    const ncclConfig_t config = configure(max_multiprocessors);
    check_nccl(ncclCommUserRank(comm, &rank_), "to query the communicator");
    check_nccl(ncclCommCount(comm, &size_), "to query the communicator");
    // Not ncclCommSplit: under the user's splitShare, aborting the child would abort `comm` too.
    connect(broadcast_new_id(comm), config);
  }

  nccl_endpoint(const ncclUniqueId& id, int rank, int size, time_span timeout, int max_multiprocessors)
      : timeout_(timeout), rank_(rank), size_(size) {
    connect(id, configure(max_multiprocessors));
  }

  nccl_endpoint(const nccl_endpoint&) = delete;
  nccl_endpoint& operator=(const nccl_endpoint&) = delete;
  ~nccl_endpoint() {
    if (process_.inherited()) return;
    // A send's kernel ends before its last bytes leave, and an abort would drop them.
    if (!comm_->ending() && !launching_ && poll_for(timeout_, [&] { return !gpu_->latest.pending(); }))
      comm_->end(ncclCommDestroy, std::min(timeout_, destroy_wait));
    else if (!comm_->ending())
      abandon();
    release_gpu_state();
  }

  void use_for_roll_calls(std::unique_ptr<any_transport> other) {
    require(other->rank() == rank_ && other->size() == size_, "the roll-call transport is rank ",
            other->rank(), " of ", other->size(), ", but NCCL's is rank ", rank_, " of ", size_, ".");
    roll_call_transport_ = std::move(other);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  void enqueue(const batch& messages, void* stream) {
    stream_in_use_ = static_cast<cudaStream_t>(stream);
    // NCCL may launch from a thread of its own, where this handle would name another stream.
    uses_proxy_stream_ = is_per_thread(stream_in_use_);
    if (uses_proxy_stream_) {
      stream_in_use_ = gpu_->proxy_stream.get();
      gpu_->proxy_order.record(cudaStreamPerThread);
      gpu_->proxy_order.hold(stream_in_use_);
    }
    comm_->use([&](ncclComm_t comm) {
      check_nccl(ncclGroupStart(), "to start a group");
      ncclResult_t first_failure = ncclSuccess;
      const auto note = [&](ncclResult_t status) {
        if (first_failure == ncclSuccess && status != ncclInProgress) first_failure = status;
      };
      for (const auto& [peer, data, bytes] : messages.sends)
        note(ncclSend(data, bytes, ncclUint8, peer, comm, stream_in_use_));
      for (const auto& [peer, data, bytes] : messages.receives)
        note(ncclRecv(data, bytes, ncclUint8, peer, comm, stream_in_use_));
      note(ncclGroupEnd());
      check_nccl(first_failure, "to enqueue messages");
    });
    launching_ = true;
  }

  /// Host memory goes through pinned and device staging, on a private stream.
  void start(const batch& messages) {
    comm_->use([](ncclComm_t /*usable*/) {});
    take_staging(total_bytes(messages));
    const std::int64_t sent = stage_batch(messages, device_.data, staged_sends_, staged_receives_,
                                          [&](std::int64_t offset, const outgoing_message& message) {
                                            std::memcpy(pinned_.data + offset, message.data, message.bytes);
                                          });
    copy(device_.data, pinned_.data, sent);
    enqueue({staged_sends_, staged_receives_, messages.tag}, gpu_->stream.get());
    host_receives_ = messages.receives;
    sent_bytes_ = sent;
    staging_ = true;
  }

  bool test() {
    if (!comm_->use(nccl_ready)) return false;
    if (std::exchange(launching_, false)) {
      if (staging_) copy(pinned_.data + sent_bytes_, device_.data + sent_bytes_, pinned_.size - sent_bytes_);
      if (capture_of(stream_in_use_) == 0) gpu_->latest.record(stream_in_use_);
      if (uses_proxy_stream_) {
        gpu_->proxy_order.record(stream_in_use_);
        gpu_->proxy_order.hold(cudaStreamPerThread);
      }
    }
    if (!staging_) return true;
    if (!stream_idle(gpu_->stream.get())) return false;
    const std::byte* next = pinned_.data + sent_bytes_;
    for (const auto& [peer, data, bytes] : host_receives_)
      std::memcpy(data, std::exchange(next, next + bytes), bytes);
    staging_ = false;
    return true;
  }

  bool abandon() {
    comm_->end(ncclCommAbort, abort_wait);
    if (roll_call_transport_) roll_call_transport_->abandon();
    return staging_;  // only `test` touches a host batch's memory
  }

  std::function<void()> interrupter() const {
    return [comm = comm_] { comm->end(ncclCommAbort, time_span::zero()); };
  }

  bool notify(std::string_view notice) {
    return roll_call_transport_ && roll_call_transport_->notify(notice);
  }
  bool notify_one(int peer, std::string_view notice) {
    return roll_call_transport_ && roll_call_transport_->notify_one(peer, notice);
  }
  std::optional<std::string> poll_notice() {
    return roll_call_transport_ ? roll_call_transport_->poll_notice() : std::nullopt;
  }

 private:
  /// An abort waits for every graph that captured the communicator. If it takes longer than this, it goes on
  /// in the background.
  static constexpr time_span abort_wait{0.5};
  /// Destroying also waits for the node's other ranks, and takes about a second on a large communicator.
  static constexpr time_span destroy_wait{2};

  /// What work on the GPU uses, and so may have to outlive the transport.
  struct gpu_state {
    int device = current_device();
    cuda_stream stream;        // for host memory
    cuda_stream proxy_stream;  // carries the batches of `cudaStreamPerThread`
    cuda_event proxy_order;    // orders it with the caller's stream
    cuda_event latest;
    scratch_stack pinned{pinned_memory(), gpu_rank_thread::alone_in_process};
    scratch_stack staged{device_memory(), gpu_rank_thread::alone_in_process};

    bool drained() const noexcept {
      const relaxed_capture relaxed;
      return !latest.pending() && cudaStreamQuery(stream.get()) != cudaErrorNotReady;
    }
  };

  ncclConfig_t configure(int max_multiprocessors) const {
    check_timeout(timeout_);
    int version = 0;
    check_nccl(ncclGetVersion(&version), "to give its version");
    check_nccl_version(version);
    return nccl_config(max_multiprocessors);
  }

  static bool is_per_thread(cudaStream_t stream) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    if (stream == nullptr) return true;
#endif
    return stream == cudaStreamPerThread;
  }

  ncclUniqueId broadcast_new_id(ncclComm_t users) {
    ncclUniqueId id{};
    if (rank_ == 0) check_nccl(ncclGetUniqueId(&id), "to make an id");
    take_staging(sizeof id);
    std::memcpy(pinned_.data, &id, sizeof id);
    try {
      copy(device_.data, pinned_.data, sizeof id);
      check_nccl(
          ncclBroadcast(device_.data, device_.data, sizeof id, ncclUint8, 0, users, gpu_->stream.get()),
          "to broadcast on your communicator");
      await_ranks([&] { return nccl_ready(users); });
      copy(pinned_.data, device_.data, sizeof id);
      await_ranks([&] { return stream_idle(gpu_->stream.get()); });
    } catch (const error&) {
      // The user's communicator is not ours to abort, and may yet launch the broadcast.
      deferred_releases::add({.held = std::move(gpu_)});
      throw;
    }
    std::memcpy(&id, pinned_.data, sizeof id);
    return id;
  }

  void connect(const ncclUniqueId& id, const ncclConfig_t& config) {
    comm_ = std::make_shared<nccl_communicator>(id, rank_, size_, config);
    try {
      await_ranks([&] { return comm_->use(nccl_ready); });
    } catch (const error&) {
      comm_->end(ncclCommAbort, abort_wait);
      throw;
    }
  }

  template <class Done>
  void await_ranks(const Done& done) const {
    if (poll_for(timeout_, done)) return;
    fail(errc::timeout, "rank ", rank_, " waited ", timeout_.count(),
         " s for the other ranks to construct an nccl_transport. "
         "Every rank must; if all do, check NCCL_SOCKET_IFNAME and the firewall.");
  }

  /// It stays valid until the next batch, which is the stacks' only other user.
  void take_staging(std::int64_t bytes) {
    pinned_ = scratch_frame(gpu_->pinned).take<std::byte>(bytes, "staging host memory for NCCL");
    device_ = scratch_frame(gpu_->staged).take<std::byte>(bytes, "staging host memory for NCCL");
  }

  void copy(void* to, const void* from, std::int64_t bytes) const {
    if (bytes > 0)
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu_->stream.get()),
                 "to stage a message");
  }

  /// Freeing would wait for a kernel that is stuck, and NCCL's thread may still be launching.
  void release_gpu_state() {
    const auto idle = [gpu = gpu_.get(), comm = comm_, launching = launching_] {
      return (!launching || comm->ended()) && gpu->drained();
    };
    const int device = gpu_->device;
    if (!idle()) deferred_releases::add({.held = std::move(gpu_), .ready = idle, .device = device});
  }

  process_mark process_;
  time_span timeout_;
  int rank_ = 0;
  int size_ = 0;
  std::shared_ptr<gpu_state> gpu_ = std::make_shared<gpu_state>();
  gpu_rank_thread rank_thread_;
  std::shared_ptr<nccl_communicator> comm_;
  std::unique_ptr<any_transport> roll_call_transport_;
  cudaStream_t stream_in_use_ = nullptr;
  bool uses_proxy_stream_ = false;
  bool launching_ = false;

  bool staging_ = false;
  vector_view<std::byte> pinned_;
  vector_view<std::byte> device_;
  std::int64_t sent_bytes_ = 0;
  std::vector<outgoing_message> staged_sends_;
  std::vector<incoming_message> staged_receives_;
  std::span<const incoming_message> host_receives_;
};

}  // namespace hmoe::detail
