// The host's `async_queue`: a thread runs the split calls, in their transport's order, beside the caller's
// own work.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/move/transfer.hpp>

namespace hmoe::detail {

template <class Backend>
class thread_queue {
 public:
  thread_queue(dispatch_parts<Backend>& parts, int /*max_multiprocessors*/)
      : context_(parts.ranks),
        parts_(parts),
        backend_(1, context_.backend().avx2(), context_.backend().memory()),
        threaded_(context_.size() == 1 || context_.peers().features().any_thread) {}
  thread_queue(const thread_queue&) = delete;
  thread_queue& operator=(const thread_queue&) = delete;
  ~thread_queue() { close(); }

  /// Finishes the calls that are queued, and ends the thread.
  void close() {
    if (!worker_) return;
    if (order().inherited()) {
      // A forked child has no thread to end, and the thread's locks may be held for good.
      deferred_releases::add({.held = std::move(worker_)});
      return;
    }
    {
      const std::lock_guard lock(worker_->mutex);
      worker_->closing = true;
    }
    worker_->changed.notify_one();
    worker_->thread.join();
    worker_.reset();
  }

  /// Returns a ticket to wait for. If the transport allows no other thread, the work is done here and now.
  std::uint64_t submit(const transfer<Backend>& job) {
    if (!threaded_ || order().inherited()) {
      job.perform(parts_, context_.backend(), job);
      return 0;
    }
    if (!worker_) start_worker();
    {
      const std::lock_guard lock(worker_->mutex);
      // The turn comes last, because one that is taken must be ended.
      worker_->queue.push_back({job, 0});
      worker_->queue.back().turn = order().take_turn();
      submitted_ = worker_->queue.back().turn + 1;
    }
    worker_->changed.notify_one();
    return submitted_;
  }

  /// The worker's own waits have the deadline.
  void wait(std::uint64_t ticket) {
    order().await_turn(ticket);
    if (ticket >= first_failed_) {
      reported_ = true;
      std::rethrow_exception(failure_);
    }
  }

  /// Throws a failure that no `wait` has thrown yet.
  void report_failure() {
    if (!reported_) wait(submitted_);
  }

  /// Before the caller's thread uses the context again. A failure shows there as poison.
  void join() { order().await_turn(submitted_); }
  void join_host_work() { join(); }

 private:
  /// More than a pipeline keeps in flight, so that timing never decides whether the queue allocates.
  static constexpr std::size_t usual_depth = 8;
  static constexpr std::uint64_t no_ticket = UINT64_MAX;

  /// Its ticket is the next turn, which comes when it has ended.
  struct queued {
    transfer<Backend> job;
    std::uint64_t turn;
  };

  struct worker {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<queued> queue;
    bool closing = false;
    std::thread thread;
  };

  call_order& order() const { return context_.peers().order(); }

  void start_worker() {
    auto made = std::make_unique<worker>();
    made->queue.reserve(usual_depth);
    made->thread = std::thread([this, own = made.get()] { work(*own); });
    worker_ = std::move(made);
  }

  void work(worker& own) {
    while (true) {
      std::unique_lock lock(own.mutex);
      own.changed.wait(lock, [&] { return own.closing || !own.queue.empty(); });
      if (own.queue.empty()) return;
      const queued next = own.queue.front();
      own.queue.erase(own.queue.begin());
      lock.unlock();
      order().await_turn(next.turn);
      context_.peers().set_background(true);
      try {
        next.job.perform(parts_, backend_, next.job);
      } catch (...) {
        if (first_failed_ == no_ticket) {
          failure_ = std::current_exception();
          first_failed_ = next.turn + 1;
        }
      }
      context_.peers().set_background(false);
      order().end_turn();
    }
  }

  rank_context<Backend>& context_;
  dispatch_parts<Backend>& parts_;
  Backend backend_;
  bool threaded_;
  std::uint64_t submitted_ = 0;
  bool reported_ = false;
  std::exception_ptr failure_;
  std::atomic<std::uint64_t> first_failed_ = no_ticket;  // set after `failure_`
  std::unique_ptr<worker> worker_;
};

}  // namespace hmoe::detail
