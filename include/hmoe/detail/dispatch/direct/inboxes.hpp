// The inboxes of direct plans. No peer touches them, so where they grow with use, each rank grows its own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include <hmoe/detail/dispatch/buffers.hpp>

namespace hmoe::detail {

/// A split call's thread may grow them while the caller takes one.
template <class Backend>
class direct_inboxes {
 public:
  direct_inboxes(rank_context<Backend>& ranks, const dispatch_shape& shape, const buffers<Backend>& planned)
      : context_(ranks), shape_(shape), planned_(planned) {}

  /// As `inbox_pool::take`. It has room for every plan that has been made.
  lease take(const plan_summary* plan) {
    if (!shape_.inbox.grows) return planned_.current().inboxes->take(plan);
    const std::lock_guard lock(mutex_);
    if (!pool_) pool_ = make_pool(starting_layout(shape_.inbox).rows);
    return pool_->take(plan);
  }

  /// Inside a call, with its stream idle: exchanges `held` for an inbox of at least `rows`, if it must. Gives
  /// false if there is no memory for that.
  bool make_room(lease& held, std::int64_t rows) {
    if (rows <= held->room) return true;
    const std::lock_guard lock(mutex_);
    if (const std::int64_t room = pool_->layout().rows; rows > room) {
      if (!try_rows(std::min(with_spare_room(room, rows), shape_.inbox.rows)) && !try_rows(rows))
        return false;
    }
    // The calls that were begun before the growth held the old inboxes, and may have been overtaken for
    // these.
    if (pool_->free_count() == 0 && !try_rows(pool_->layout().rows)) return false;
    held = pool_->take(nullptr);
    if (!Backend::freeing_waits || context_.size() == 1 || context_.io().ready_to_free()) release_unused();
    return true;
  }

  /// Frees what growth left behind, once nothing uses it. Where freeing waits for the GPU, only while all
  /// ranks grow.
  void release_outgrown() {
    if (outgrown_.empty()) return;
    const std::lock_guard lock(mutex_);
    release_unused();
  }

  void keep_for_graph() { captured_ = true; }

 private:
  std::unique_ptr<inbox_pool<Backend>> make_pool(std::int64_t rows) const {
    return std::make_unique<inbox_pool<Backend>>(context_, inbox_layout{rows, rows, shape_.inbox.row_bytes},
                                                 shape_.options.inboxes, nullptr);
  }

  bool try_rows(std::int64_t rows) {
    try {
      std::unique_ptr<inbox_pool<Backend>> larger = make_pool(rows);
      outgrown_.push_back(std::exchange(pool_, std::move(larger)));
      return true;
    } catch (const error& failure) {
      if (failure.code() != errc::out_of_memory) throw;
      return false;
    }
  }

  void release_unused() {
    if (captured_) return;
    std::erase_if(outgrown_, [](const auto& old) { return !old->in_use(); });
  }

  rank_context<Backend>& context_;
  const dispatch_shape& shape_;
  const buffers<Backend>& planned_;
  std::mutex mutex_;
  std::unique_ptr<inbox_pool<Backend>> pool_;
  std::vector<std::unique_ptr<inbox_pool<Backend>>> outgrown_;  // only collective calls touch it
  bool captured_ = false;
};

}  // namespace hmoe::detail
