// The one order of calls that all users of a transport share, and the failure that ends it for them all.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/comm/node_barrier.hpp>
#include <hmoe/detail/core/process.hpp>

namespace hmoe::detail {

class call_order {
 public:
  /// Waits for the transport's split calls. After a failure it gives a new order, because a new transport may
  /// have taken the old one's address.
  static std::shared_ptr<call_order> of(const any_transport& transport) {
    if (transport.size() == 1) return make();
    // With the rank, since one object may serve a rank on each thread.
    const key name{transport.address(), transport.rank()};
    registry& known = process_wide<registry>();
    std::shared_ptr<call_order> order;
    {
      const std::lock_guard lock(known.mutex);
      order = known.orders[name].lock();
    }
    if (order) order->await_all();
    if (order && !order->failed()) return order;
    order = make();
    const std::lock_guard lock(known.mutex);
    known.orders[name] = order;
    return order;
  }

  /// Whether this process is a forked child of the one that made it.
  bool inherited() const { return process_.inherited(); }

  /// @name Split calls on the host
  /// Each takes a turn when it begins, and runs on its own thread once the earlier turns have ended.
  /// @{
  std::uint64_t take_turn() { return taken_++; }
  void await_turn(std::uint64_t turn) {
    if (ended_ >= turn) return;
    require(!inherited(), "a split call was in flight when this process was forked, so it cannot end here.");
    std::unique_lock lock(mutex_);
    turn_ended_.wait(lock, [&] { return ended_ >= turn; });
  }
  void end_turn() {
    const std::lock_guard lock(mutex_);
    ++ended_;
    turn_ended_.notify_all();
  }
  /// Their own waits have the deadline.
  void await_all() { await_turn(taken_); }
  /// @}

  /// Where the latest call on a GPU ended.
  struct stream_position {
    std::shared_ptr<const void> event;
    void* stream = nullptr;
    std::uint64_t capture = 0;  // 0 outside a graph
  };
  /// A graph cannot wait for work outside it, so calls that are being captured have their own.
  stream_position& latest_on_gpu(bool captured) { return positions_[captured ? 1 : 0]; }

  bool failed() const { return failed_; }
  /// Only once it has failed.
  const std::string& cause() const { return cause_; }
  const std::vector<int>& suspects() const { return suspects_; }
  /// Whether the suspects are those that did not answer a roll call.
  bool suspects_were_silent() const { return suspects_were_silent_; }
  void fail(const std::string& cause, const std::vector<int>& suspects, bool were_silent) {
    suspects_ = suspects;
    suspects_were_silent_ = were_silent;
    cause_ = cause.empty() ? "unknown" : cause;
    failed_ = true;
    stop_kernels();
  }

  /// Set before any object is made on the transport, if the job is meant to go on after a rank has died.
  bool outlives_ranks = false;

  /// Set before a batch on a GPU is interrupted for missing its deadline, to explain the errors that follow.
  std::atomic<bool> batch_overdue = false;

  /// A user's kernels give up once their word is set. All do before the transport's batches are cut short.
  void add_stop_word(std::uint64_t* word) {
    const std::lock_guard lock(mutex_);
    stop_words_.push_back(word);
  }
  void remove_stop_word(std::uint64_t* word) {
    const std::lock_guard lock(mutex_);
    std::erase(stop_words_, word);
  }
  void stop_kernels() {
    const std::lock_guard lock(mutex_);
    for (std::uint64_t* const word : stop_words_) store_release(word, 1);
  }

 private:
  using key = std::pair<const void*, int>;
  struct registry {
    std::mutex mutex;
    std::map<key, std::weak_ptr<call_order>> orders;
  };

  static std::shared_ptr<call_order> make() {
    return {new call_order, [](const call_order* order) {
              // A child's copy of the condition variable would wait for the parent's threads.
              if (order->inherited()) return;
              delete order;
              registry& known = process_wide<registry>();
              const std::lock_guard lock(known.mutex);
              std::erase_if(known.orders, [](const auto& entry) { return entry.second.expired(); });
            }};
  }

  process_mark process_;
  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::atomic<std::uint64_t> taken_ = 0;
  std::atomic<std::uint64_t> ended_ = 0;
  std::array<stream_position, 2> positions_;
  std::atomic<bool> failed_ = false;
  std::string cause_;
  std::vector<int> suspects_;
  bool suspects_were_silent_ = false;
  std::vector<std::uint64_t*> stop_words_;
};

}  // namespace hmoe::detail
