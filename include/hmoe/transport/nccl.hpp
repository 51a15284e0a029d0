/// @file
/// The NCCL transport. It needs the CUDA runtime and NCCL 2.18 or newer, but not nvcc.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <chrono>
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

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/cuda/event.hpp>
#include <hmoe/detail/cuda/rank_threads.hpp>
#include <hmoe/detail/transport/nccl_communicator.hpp>

namespace hmoe {

struct nccl_options {
  /// The deadline for making the communicator.
  std::chrono::duration<double> timeout = detail::default_timeout;
  /// The most multiprocessors that NCCL's kernels may use; 0 leaves it to NCCL. NCCL works with powers of
  /// two, so it gets the largest that is not above this.
  int max_multiprocessors = 0;
};

/// Moves bytes over a private, nonblocking NCCL communicator, which it may abort after a failure. Device
/// memory moves on the caller's stream, and can be captured. Destroy graphs that captured it before the
/// transport.
class nccl_transport {
 public:
  /// Collective and blocking. Makes a communicator among the ranks of `comm`, whose GPU must be current.
  /// `comm` carries one broadcast, which has the deadline unless `comm` is blocking and has yet to connect.
  explicit nccl_transport(ncclComm_t comm, const nccl_options& options = {}) : timeout_(options.timeout) {
    detail::require(comm != nullptr, "the NCCL communicator is null.");
    const ncclConfig_t config = configure(options);
    detail::check_nccl(ncclCommUserRank(comm, &rank_), "to query the communicator");
    detail::check_nccl(ncclCommCount(comm, &size_), "to query the communicator");
    // Not ncclCommSplit: under the user's splitShare, aborting the child would abort `comm` too.
    connect(broadcast_new_id(comm), config);
  }

  /// Collective and blocking. Makes a communicator for the current GPU, from an id that all ranks share.
  nccl_transport(const ncclUniqueId& id, int rank, int size, const nccl_options& options = {})
      : timeout_(options.timeout), rank_(rank), size_(size) {
    connect(id, configure(options));
  }

  nccl_transport(const nccl_transport&) = delete;
  nccl_transport& operator=(const nccl_transport&) = delete;
  ~nccl_transport() {
    if (process_.inherited()) return;
    // A send's kernel ends before its last bytes leave, and an abort would drop them.
    if (!comm_->ending() && !launching_ &&
        detail::poll_for(timeout_, [&] { return !gpu_->latest.pending(); }))
      comm_->end(ncclCommDestroy, std::min(timeout_, destroy_patience));
    else if (!comm_->ending())
      abandon();
    release_gpu_state();
  }

  /// NCCL cannot reach some ranks while another is stuck, so roll calls need a second transport among the
  /// same ranks, which must outlive this one. Without it, a timeout names every peer of the stuck batch.
  template <transport Transport>
  void use_for_roll_calls(Transport& other) {
    auto erased = detail::erase(other);
    detail::require(erased->rank() == rank_ && erased->size() == size_, "the roll-call transport is rank ",
                    erased->rank(), " of ", erased->size(), ", but NCCL's is rank ", rank_, " of ", size_,
                    ".");
    side_ = std::move(erased);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  void enqueue(const batch& messages, void* stream) {
    stream_in_use_ = static_cast<cudaStream_t>(stream);
    // NCCL may launch from a thread of its own, where this handle would name another stream.
    on_behalf_of_thread_ = is_per_thread(stream_in_use_);
    if (on_behalf_of_thread_) {
      stream_in_use_ = gpu_->stand_in.get();
      gpu_->handover.record(cudaStreamPerThread);
      gpu_->handover.hold(stream_in_use_);
    }
    comm_->use([&](ncclComm_t comm) {
      detail::check_nccl(ncclGroupStart(), "to start a group");
      ncclResult_t first_failure = ncclSuccess;
      const auto note = [&](ncclResult_t status) {
        if (first_failure == ncclSuccess && status != ncclInProgress) first_failure = status;
      };
      for (const auto& [peer, data, bytes] : messages.sends)
        note(ncclSend(data, bytes, ncclUint8, peer, comm, stream_in_use_));
      for (const auto& [peer, data, bytes] : messages.receives)
        note(ncclRecv(data, bytes, ncclUint8, peer, comm, stream_in_use_));
      note(ncclGroupEnd());
      detail::check_nccl(first_failure, "to enqueue messages");
    });
    launching_ = true;
  }

  /// Host memory goes through pinned and device staging, on a private stream.
  void start(const batch& messages) {
    comm_->use([](ncclComm_t /*usable*/) {});
    std::int64_t sent = 0;
    for (const outgoing_message& message : messages.sends) sent += message.bytes;
    std::int64_t total = sent;
    for (const incoming_message& message : messages.receives) total += message.bytes;
    take_staging(total);
    staged_sends_.clear();
    staged_receives_.clear();
    std::int64_t at = 0;
    for (const auto& [peer, data, bytes] : messages.sends) {
      std::memcpy(pinned_.data + at, data, bytes);
      staged_sends_.push_back({peer, device_.data + std::exchange(at, at + bytes), bytes});
    }
    for (const auto& [peer, data, bytes] : messages.receives) {
      staged_receives_.push_back({peer, device_.data + std::exchange(at, at + bytes), bytes});
    }
    copy(device_.data, pinned_.data, sent);
    enqueue({staged_sends_, staged_receives_, messages.tag}, gpu_->stream.get());
    host_receives_ = messages.receives;
    sent_bytes_ = sent;
    staging_ = true;
  }

  bool test() {
    if (!comm_->use(detail::nccl_ready)) return false;
    if (std::exchange(launching_, false)) {
      if (staging_) copy(pinned_.data + sent_bytes_, device_.data + sent_bytes_, pinned_.size - sent_bytes_);
      if (detail::capture_of(stream_in_use_) == 0) gpu_->latest.record(stream_in_use_);
      if (on_behalf_of_thread_) {
        gpu_->handover.record(stream_in_use_);
        gpu_->handover.hold(cudaStreamPerThread);
      }
    }
    if (!staging_) return true;
    if (!detail::stream_idle(gpu_->stream.get())) return false;
    const std::byte* next = pinned_.data + sent_bytes_;
    for (const auto& [peer, data, bytes] : host_receives_)
      std::memcpy(data, std::exchange(next, next + bytes), bytes);
    staging_ = false;
    return true;
  }

  bool abandon() {
    comm_->end(ncclCommAbort, abort_patience);
    if (side_) side_->abandon();
    return staging_;  // only `test` touches a host batch's memory
  }

  std::function<void()> interrupter() const {
    return [comm = comm_] { comm->end(ncclCommAbort, detail::time_span::zero()); };
  }

  /// @private
  friend const void* transport_address(const nccl_transport& self) { return &self; }

  bool notify(std::string_view notice) { return side_ && side_->notify(notice); }
  std::optional<std::string> poll_notice() { return side_ ? side_->poll_notice() : std::nullopt; }

 private:
  /// An abort waits for every graph that captured the communicator. If it takes longer than this, it goes on
  /// alone.
  static constexpr detail::time_span abort_patience{0.5};
  /// Destroying also waits for the node's other ranks, and takes about a second on a large communicator.
  static constexpr detail::time_span destroy_patience{2};

  /// What work on the GPU uses, and so may have to outlive the transport.
  struct gpu_state {
    int device = detail::current_device();
    detail::cuda_stream stream;    // for host memory
    detail::cuda_stream stand_in;  // for a thread's own stream
    detail::cuda_event handover;
    detail::cuda_event latest;
    detail::scratch_stack pinned{detail::pinned_memory(), detail::gpu_rank_thread::alone_in_process};
    detail::scratch_stack staged{detail::device_memory(), detail::gpu_rank_thread::alone_in_process};

    bool drained() const noexcept {
      const detail::relaxed_capture relaxed;
      return !latest.pending() && cudaStreamQuery(stream.get()) != cudaErrorNotReady;
    }
  };

  static ncclConfig_t configure(const nccl_options& options) {
    detail::check_timeout(options.timeout);
    int version = 0;
    detail::check_nccl(ncclGetVersion(&version), "to give its version");
    detail::check_nccl_version(version);
    return detail::nccl_config(options.max_multiprocessors);
  }

  static bool is_per_thread(cudaStream_t stream) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    if (stream == nullptr) return true;
#endif
    return stream == cudaStreamPerThread;
  }

  ncclUniqueId broadcast_new_id(ncclComm_t users) {
    ncclUniqueId id{};
    if (rank_ == 0) detail::check_nccl(ncclGetUniqueId(&id), "to make an id");
    take_staging(sizeof id);
    std::memcpy(pinned_.data, &id, sizeof id);
    try {
      copy(device_.data, pinned_.data, sizeof id);
      detail::check_nccl(
          ncclBroadcast(device_.data, device_.data, sizeof id, ncclUint8, 0, users, gpu_->stream.get()),
          "to broadcast on your communicator");
      await_ranks([&] { return detail::nccl_ready(users); });
      copy(pinned_.data, device_.data, sizeof id);
      await_ranks([&] { return detail::stream_idle(gpu_->stream.get()); });
    } catch (const error&) {
      // The user's communicator is not ours to abort, and may yet launch the broadcast.
      detail::deferred_releases::add({.held = std::move(gpu_)});
      throw;
    }
    std::memcpy(&id, pinned_.data, sizeof id);
    return id;
  }

  void connect(const ncclUniqueId& id, const ncclConfig_t& config) {
    comm_ = std::make_shared<detail::nccl_communicator>(id, rank_, size_, config);
    try {
      await_ranks([&] { return comm_->use(detail::nccl_ready); });
    } catch (const error&) {
      comm_->end(ncclCommAbort, abort_patience);
      throw;
    }
  }

  template <class Done>
  void await_ranks(const Done& done) const {
    if (detail::poll_for(timeout_, done)) return;
    detail::fail(errc::timeout, "rank ", rank_, " waited ", timeout_.count(),
                 " s for the other ranks to construct an nccl_transport. "
                 "Every rank must; if all do, check NCCL_SOCKET_IFNAME and the firewall.");
  }

  /// It stays valid until the next batch, which is the stacks' only other user.
  void take_staging(std::int64_t bytes) {
    pinned_ = detail::scratch_frame(gpu_->pinned).take<std::byte>(bytes, "staging host memory for NCCL");
    device_ = detail::scratch_frame(gpu_->staged).take<std::byte>(bytes, "staging host memory for NCCL");
  }

  void copy(void* to, const void* from, std::int64_t bytes) const {
    if (bytes > 0)
      detail::check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu_->stream.get()),
                         "to stage a message");
  }

  /// Freeing would wait for a kernel that is stuck, and NCCL's thread may still be launching.
  void release_gpu_state() {
    const auto idle = [gpu = gpu_.get(), comm = comm_, launching = launching_] {
      return (!launching || comm->ended()) && gpu->drained();
    };
    const int device = gpu_->device;
    if (!idle()) detail::deferred_releases::add({.held = std::move(gpu_), .ready = idle, .device = device});
  }

  detail::process_mark process_;
  detail::time_span timeout_;
  int rank_ = 0;
  int size_ = 0;
  std::shared_ptr<gpu_state> gpu_ = std::make_shared<gpu_state>();
  detail::gpu_rank_thread rank_thread_;
  std::shared_ptr<detail::nccl_communicator> comm_;
  std::unique_ptr<detail::any_transport> side_;
  cudaStream_t stream_in_use_ = nullptr;
  bool on_behalf_of_thread_ = false;
  bool launching_ = false;

  bool staging_ = false;
  vector_view<std::byte> pinned_;
  vector_view<std::byte> device_;
  std::int64_t sent_bytes_ = 0;
  std::vector<outgoing_message> staged_sends_;
  std::vector<incoming_message> staged_receives_;
  std::span<const incoming_message> host_receives_;
};

}  // namespace hmoe
