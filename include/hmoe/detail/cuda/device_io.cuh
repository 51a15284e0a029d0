// CUDA's `device_io`: moves device memory over a transport, holds barriers on the stream, and watches for
// their failures.
#pragma once

#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include <hmoe/detail/comm/checked_transport.hpp>
#include <hmoe/detail/comm/staged_batch.hpp>
#include <hmoe/detail/cuda/backend.hpp>
#include <hmoe/detail/cuda/event.hpp>
#include <hmoe/detail/cuda/rank_threads.hpp>
#include <hmoe/detail/cuda/steps.cuh>
#include <hmoe/detail/cuda/stream_deadline.cuh>
#include <hmoe/detail/kernels/watch.cuh>

namespace hmoe::detail {

class cuda_io {
 public:
  struct profiler_range {
    explicit profiler_range(const char* name) { nvtxRangePushA(name); }
    profiler_range(const profiler_range&) = delete;
    profiler_range& operator=(const profiler_range&) = delete;
    ~profiler_range() { nvtxRangePop(); }
  };

  cuda_io(const std::shared_ptr<cuda_backend>& backend, checked_transport& peers,
          std::pmr::memory_resource* memory)
      : backend_(backend),
        calling_(backend.get()),
        peers_(peers),
        neighbours_(peers.nodes().ranks_of(peers.nodes().node_of(peers.rank()))),
        pinned_(pinned_memory(), peers.in_flight(), true),
        staging_(&pinned_, [this] { return gpu_rank_thread::alone_in_process() && stream_drained(); }),
        reports_(&pinned_,
                 std::int64_t{sizeof(kernels::fault_report)} +
                     std::ssize(neighbours_) * std::int64_t{sizeof(kernels::neighbour_report)},
                 "a status"),
        words_(memory, (first_tag + 1 + peers.size()) * std::int64_t{sizeof(std::uint64_t)},
               "a word per rank"),
        unconfirmed_(peers.size()),
        captured_(peers.size()) {
    std::memset(reports_.data(), 0, reports_.bytes());
    backend->zero(words_.data(), words_.bytes());
    deferred_releases::sweep(backend->device(), backend);
    peers.in_flight()->watch_gpu(backend->device(), [latest = latest_, last = last_on_executor_] {
      return !latest->pending() && !last->pending();
    });
    if (peers.size() > 1) {
      load_kernels();
      rank_thread_.emplace();
      deadline_.emplace(peers, *report(), std::span(neighbour_reports(), neighbours_.size()));
    }
    peers.after_failure([this] {
      note_work(*calling_);
      note_work(*backend_);
    });
  }

  /// The `resource_owner` of the executor's memory: none for our own resource, which is never destroyed.
  static std::optional<std::weak_ptr<void>> resource_owner(const std::shared_ptr<cuda_backend>& backend) {
    if (backend->memory() == device_memory()) return std::nullopt;
    return backend;
  }

  /// Whether messages need no help from the host.
  bool can_capture() const { return peers_.transport().can_enqueue(); }
  const std::int32_t* halted() const { return words_.data<std::int32_t>(); }

  void exchange(cuda_backend& on, const message_list& messages) {
    if (messages.empty()) return;
    if (can_capture()) {
      enqueue(on, messages);
    } else if (peers_.features().device_memory) {
      wait_for_stream(on);
      peers_.exchange(messages);
    } else {
      stage(on, messages);
    }
  }

  std::tuple<few_step<kernels::meet_neighbour>> barrier_steps(const node_barrier& where) const {
    const auto timeout =
        std::chrono::duration_cast<std::chrono::duration<std::uint64_t, std::nano>>(peers_.timeout());
    return {few(where.neighbours,
                kernels::meet_neighbour{where, reporter(), neighbour_reports(), timeout.count()})};
  }

  void barrier(cuda_backend& on, const node_barrier& where) const { run_all(on, barrier_steps(where)); }

  /// An empty list gives a step that does nothing.
  few_step<kernels::tag_headers> open_batch(const header_list& sent) const {
    return few(sent.count == 0 ? 0 : sent.count + 1,
               kernels::tag_headers{sent, words_.data<std::uint64_t>() + batch_count, reporter()});
  }
  few_step<kernels::check_headers> close_batch(const header_list& received) const {
    return few(received.count == 0 ? 0 : received.count + 1, kernels::check_headers{received, reporter()});
  }

  /// Waits for the stream, with the deadline, and throws if its work failed.
  void wait_for_stream(cuda_backend& on) {
    if (peers_.size() == 1) {
      on.synchronize();
      return;
    }
    peers_.wait(
        [&] {
          check();  // first, since it knows why a batch was interrupted
          const bool idle =
              peers_.guarded([&] { return (!can_capture() || peers_.transport().test()) && on.idle(); });
          check();
          return idle;
        },
        [&](std::vector<int>& awaited) { suspects(awaited); });
    unconfirmed_ = captured_;
  }

  /// Throws if a kernel has reported a failure. It does not touch the stream.
  void check() {
    const auto found = static_cast<kernels::fault>(load_acquire(&report()->found));
    if (found == kernels::fault::none || peers_.poisoned()) return;
    peers_.join();
    peers_.check_usable();
    std::vector<int> awaited;
    suspects(awaited);
    peers_.give_up(found == kernels::fault::deadline ? stop_reason::deadline : stop_reason::mismatch, awaited,
                   report()->during);
  }

  /// Puts the call after the latest one of any user of the transport, if that was on another stream.
  void begin_call(cuda_backend& on) {
    calling_ = &on;
    if (peers_.size() == 1) return;
    capture_ = capture_of(on.stream());
    ever_captured_ = ever_captured_ || capture_ != 0;
    const call_order::stream_position& previous = peers_.order().latest_on_gpu(capture_ != 0);
    // One handle of the per-thread stream names a stream on each thread.
    if (previous.event && previous.capture == capture_ &&
        (previous.stream != on.stream() || on.stream() == cudaStreamPerThread)) {
      static_cast<const cuda_event*>(previous.event.get())->hold(on.stream());
    }
  }

  void finish_call(cuda_backend& on) {
    calling_ = backend_.get();
    if (peers_.size() == 1) return;
    const std::shared_ptr<const cuda_event>& end = capture_ != 0 ? latest_captured_ : latest_;
    end->record(on.stream());
    peers_.order().latest_on_gpu(capture_ != 0) = {end, on.stream(), capture_};
  }

  /// After a failure: the object's memory is not to be freed before what is now on this stream has ended.
  void note_work(cuda_backend& on) noexcept {
    try {
      if (!on.capturing()) (&on == backend_.get() ? last_on_executor_ : latest_)->record(on.stream());
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed runs nothing more
    }
  }

  /// Inside a call: whether scratch space of earlier calls may be freed. It may wait for the stream.
  bool ready_to_free() {
    return peers_.size() > 1 && !ever_captured_ && gpu_rank_thread::alone_in_process() && stream_drained();
  }

  /// Before the memory is freed: waits for the latest call, or else leaves the memory to the deferred list.
  void drain() noexcept {
    if (peers_.order().inherited()) return;
    if (peers_.poisoned() || !poll_for(peers_.timeout(), [&] { return !latest_->pending(); })) {
      store_release(&report()->stop, 1);
      peers_.in_flight()->poisoned = true;
    } else {
      deferred_releases::sweep(current_device(), backend_);
    }
  }

  void add_waits(std::vector<peer_counters>& counters) const {
    for (std::size_t i = 0; i < neighbours_.size(); ++i) {
      const std::chrono::nanoseconds waited(load_acquire(&neighbour_reports()[i].waited_nanoseconds));
      // The host has counted the same waits, whenever it was watching.
      double& seconds = counters[neighbours_[i]].wait_seconds;
      seconds = std::max(seconds, time_span(waited).count());
    }
  }

 private:
  // Indices in `words_`, after the halted flag.
  static constexpr std::int64_t batch_count = 1;
  static constexpr std::int64_t first_tag = 2;

  static void load_kernels() {
    for (const void* kernel : linked_kernels()) {
      cudaFuncAttributes unused{};
      check_cuda(cudaFuncGetAttributes(&unused, kernel), "to load the kernels");
    }
  }

  bool stream_drained() {
    wait_for_stream(*calling_);
    return true;
  }

  kernels::fault_report* report() const { return reports_.data<kernels::fault_report>(); }
  kernels::neighbour_report* neighbour_reports() const {
    return reinterpret_cast<kernels::neighbour_report*>(report() + 1);
  }
  kernels::fault_reporter reporter() const {
    return {words_.data<std::int32_t>(), report(), peers_.current()};
  }

  /// The neighbours that a barrier is waiting for; failing that, the peers of batches not known to be over.
  void suspects(std::vector<int>& awaited) const {
    for (std::size_t i = 0; i < neighbours_.size(); ++i) {
      if (load_acquire(&neighbour_reports()[i].awaited) != 0) awaited.push_back(neighbours_[i]);
    }
    if (!awaited.empty()) return;
    for (int peer = 0; peer < peers_.size(); ++peer) {
      if (unconfirmed_[peer]) awaited.push_back(peer);
    }
  }

  void enqueue(cuda_backend& on, const message_list& messages) {
    for (const outgoing_message& message : messages.sends) unconfirmed_[message.peer] = true;
    for (const incoming_message& message : messages.receives) unconfirmed_[message.peer] = true;
    if (on.capturing()) captured_ = unconfirmed_;
    if (messages.tags_in_headers) {
      peers_.enqueue(messages, {}, on.stream());
      return;
    }
    std::uint64_t* const sent = words_.data<std::uint64_t>() + first_tag;
    run(on, each(1, kernels::write_tag{sent, words_.data<std::uint64_t>() + batch_count, reporter()}));
    const int tags = peers_.enqueue(messages, {sent, sent + 1}, on.stream());
    run(on, few(1, kernels::close_batch{reporter()}), few(tags, kernels::check_tag{sent + 1, reporter()}));
  }

  void stage(cuda_backend& on, const message_list& messages) {
    const batch original{messages.sends, messages.receives};
    scratch_frame frame(staging_);
    std::byte* const block =
        frame
            .take<std::byte>(total_bytes(original),
                             "pinned staging, because the transport takes only host memory")
            .data;
    staged_.left_whole = messages.left_whole;
    staged_.open_sizes = messages.open_sizes;
    stage_batch(original, block, staged_.sends, staged_.receives,
                [&](std::int64_t offset, const outgoing_message& message) {
                  on.copy(block + offset, message.data, message.bytes);
                });
    wait_for_stream(on);
    peers_.exchange(staged_);
    for (std::size_t i = 0; i < messages.receives.size(); ++i) {
      message_header header{.tag = 0, .bytes = messages.receives[i].bytes};
      if (messages.open_sizes) std::memcpy(&header, staged_.receives[i].data, sizeof header);
      on.copy(messages.receives[i].data, staged_.receives[i].data,
              std::min(header.bytes, messages.receives[i].bytes));
    }
  }

  std::shared_ptr<cuda_backend> backend_;
  cuda_backend* calling_;  // in a split call, the second stream's
  checked_transport& peers_;
  std::span<const int> neighbours_;
  guarded_memory pinned_;
  scratch_stack staging_;
  memory_block reports_;
  memory_block words_;  // the halted flag, the count of batches, the tag sent, and the tags received
  std::vector<bool> unconfirmed_;
  std::vector<bool> captured_;  // never confirmed, since a graph may be replayed at any time
  message_list staged_;
  std::shared_ptr<const cuda_event> latest_ = std::make_shared<cuda_event>();
  std::shared_ptr<const cuda_event> latest_captured_ = std::make_shared<cuda_event>();
  std::shared_ptr<const cuda_event> last_on_executor_ = std::make_shared<cuda_event>();  // after a failure
  std::uint64_t capture_ = 0;  // that of the current call
  bool ever_captured_ = false;
  std::optional<gpu_rank_thread> rank_thread_;
  std::optional<stream_deadline> deadline_;
};

}  // namespace hmoe::detail
