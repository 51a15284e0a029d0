// A dispatcher's memory: its workspace, its window, its inboxes and its plans. Each is replaced by a larger
// one when a plan does not fit. A plan's addresses are row numbers, so it works in any buffers that are large
// enough.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/memory/growth.hpp>
#include <hmoe/detail/dispatch/memory/inbox_pool.hpp>
#include <hmoe/detail/dispatch/memory/workspace.hpp>

namespace hmoe::detail {

/// Only the members that give inboxes may be called while a split call is at work.
template <class Backend>
class buffers {
  using pool = inbox_pool<Backend>;

 public:
  /// Collective. `given` is the part of the caller's workspace that this dispatcher may use.
  buffers(rank_context<Backend>& ranks, const dispatch_shape& shape, const rank_routes& routes,
          vector_view<std::byte> given)
      : context_(ranks),
        bounds_{shape, routes, Backend::windows_cross_links},
        given_(given),
        why_no_windows_(ranks.why_no_windows()),
        most_(bounds_.at_most(windows())),
        space_(nullptr, shape, routes, room_) {
    if (const auto failure = provide([&] { return bounds_.at_first(windows()); })) throw error(*failure);
    if (shape.exact() && shape.bounded) decoding_windows_.fill(windows());
    succeed_together(ranks.peers(), [&] {
      require(shape.options.workspace.data == nullptr || shape.options.workspace.size >= space_.bytes,
              "the workspace is too small: it has ", shape.options.workspace.size,
              " bytes, and these options need ", space_.bytes, "; see workspace_bytes.");
      free_plan();
    });
  }

  const room_bounds& bounds() const { return bounds_; }
  const room& held() const { return room_; }
  const workspace& space() const { return space_; }
  /// Whether new plans use windows.
  bool windows() const { return why_no_windows_.empty(); }
  const std::string& why_no_windows() const { return why_no_windows_; }
  /// `[half][neighbour]`.
  std::byte* const* window_starts(window_layout::area which) const {
    return window_->starts.data() + std::int64_t{2} * which * context_.neighbours();
  }

  /// Those that the neighbours write for a straight plan, or else the largest.
  std::shared_ptr<const pool> inboxes(const plan_storage* plan) const {
    const std::lock_guard lock(mutex_);
    return plan != nullptr && plan->layout.straight() ? window_inboxes_ : inboxes_;
  }

  std::int64_t free_inboxes() const {
    const std::lock_guard lock(mutex_);
    return std::min(inboxes_->free_count(), (window_inboxes_ ? window_inboxes_ : inboxes_)->free_count());
  }

  /// A plan that nobody holds. It allocates when more are alive than ever before.
  std::shared_ptr<plan_storage> free_plan() {
    // Live plans that were outgrown count too, so that repeating this step allocates nothing.
    while (std::ranges::count_if(plans_, is_free) <=
           std::ranges::count_if(outgrown_plans_, std::not_fn(is_free)))
      plans_.push_back(new_plan(room_));
    return *std::ranges::find_if(plans_, is_free);
  }

  /// The plan of this name, if the caller still holds it.
  const plan_storage* live_plan(std::uint64_t name) const {
    for (const auto* const list : {&plans_, &outgrown_plans_}) {
      for (const std::shared_ptr<plan_storage>& plan : *list) {
        if (plan->name == name && !is_free(plan)) return plan.get();
      }
    }
    return nullptr;
  }

  /// Whether the room that `path` takes without counting has windows. Unset before the path's first call.
  std::optional<bool>& decoding_windows(dispatch_path path) {
    return decoding_windows_[path == dispatch_path::shared ? 1 : 0];
  }

  /// Part of a collective call, with the stream idle: makes just the room that `needed()` gives, with windows
  /// or else without.
  template <class Needed>
  std::optional<error> provide(const Needed& needed) {
    const bool had_windows = windows();
    const std::optional<error> failure = grow_together(needed(), false);
    return failure || windows() == had_windows ? failure : grow_together(needed(), false);
  }

  /// Part of a collective call, with the stream idle. On failure all ranks get the same error, and no buffer
  /// has changed. If a window cannot grow, none has either, and `windows` becomes false.
  std::optional<error> grow_together(const room& needed, bool spare) {
    const std::vector<room_request> all = gather(context_.peers(), room_request{room_, needed, most_});
    std::optional<error> failure;
    std::string why_not;
    const bool grown =
        (spare && try_rooms(all, true, why_not, failure)) || try_rooms(all, false, why_not, failure);
    if (!grown && !why_not.empty()) why_no_windows_ = why_not;
    release_outgrown();
    // Freeing waits for the whole GPU, so no rank may yet start a kernel that waits for another.
    if constexpr (Backend::freeing_waits) gather(context_.peers(), context_.rank());
    return failure;
  }

  /// Inside a call, for what is in no window. It throws if there is no memory.
  void grow_alone(const room& needed) {
    if (room_.holds(needed)) return;
    try {
      replace(allocate(room_request{room_, needed, most_}.ample({})));
    } catch (const error& failure) {
      if (failure.code() != errc::out_of_memory) throw;
      replace(allocate(room_.with(needed)));
    }
    if (!Backend::freeing_waits || context_.io().ready_to_free()) release_outgrown();
  }

  /// Calls `grow()`. Where memory is freed only while growing, the call's own inbox, which is still empty,
  /// must not keep the old ones alive meanwhile.
  template <class Grow>
  void growing(lease& held, const Grow& grow) {
    if (!Backend::freeing_waits || !held) return grow();
    held = {};
    try {
      grow();
    } catch (...) {
      held = take_inbox(nullptr, nullptr);
      throw;
    }
    held = take_inbox(nullptr, nullptr);
  }

  /// Inside a call: exchanges `held` for an inbox of at least `rows`, which the buffers have room for.
  void enlarge(lease& held, std::int64_t rows) {
    if (rows <= held->room) return;
    std::unique_lock lock(mutex_);
    if (inboxes_->free_count() > 0) {
      held = inboxes_->take(nullptr);
      return;
    }
    // Calls that were begun after this one have taken all of the larger inboxes.
    lock.unlock();
    const std::shared_ptr<const pool> more = new_pool(room_[room::inbox]);
    held = more->take(nullptr);
    replace({.rows = room_, .inboxes = more});
  }

  /// As `inbox_pool::take`, with room for any plan that has been made.
  lease take_inbox(const plan_storage* plan, const plan_summary* holder) const {
    const std::lock_guard lock(mutex_);
    return (plan != nullptr && plan->layout.straight() ? window_inboxes_ : inboxes_)->take(holder);
  }

  /// A graph that is being captured will use today's buffers, however they grow later.
  void keep_for_graph() {
    for (const std::shared_ptr<const void>& part :
         {std::shared_ptr<const void>(own_space_), {window_}, {inboxes_}}) {
      if (std::ranges::count(captured_, part) == 0) captured_.push_back(part);
    }
  }

  /// Frees what growth left behind, once nothing uses it. Where freeing waits for the GPU, only while
  /// growing.
  void release_outgrown() {
    outgrown_.clear();
    std::erase_if(outgrown_plans_, is_free);
    std::erase_if(outgrown_inboxes_, [](const auto& old) { return !old->in_use(); });
  }

 private:
  struct hop_window {
    std::unique_ptr<window<Backend>> memory;
    table<std::byte*> starts;  // [area][half][neighbour]
  };

  /// The parts that are to be replaced.
  struct larger_parts {
    room rows;
    std::shared_ptr<memory_block> space{};
    std::shared_ptr<hop_window> window{};
    std::shared_ptr<const pool> inboxes{};
    std::shared_ptr<const pool> window_inboxes{};
    std::vector<std::shared_ptr<plan_storage>> plans{};
  };

  static bool is_free(const std::shared_ptr<plan_storage>& plan) {
    return plan.use_count() == 1 && !plan->captured;
  }
  const dispatch_shape& shape() const { return bounds_.shape; }
  std::shared_ptr<plan_storage> new_plan(const room& rows) const {
    return std::make_shared<plan_storage>(context_, shape(), bounds_.routes, rows);
  }
  std::shared_ptr<const pool> new_pool(std::int64_t rows) const {
    return std::make_shared<pool>(context_, inbox_layout{rows, rows, shape().row_bytes},
                                  shape().options.inboxes, nullptr);
  }

  /// Local. It makes no inboxes if those in a window will do.
  larger_parts allocate(const room& rows, bool has_inboxes = false) const {
    require(rows[room::items] * shape().k <= limits::rows, "a rank may be sent ", rows[room::items],
            " tokens of ", shape().k, " choices, past the limit of ", limits::rows,
            " choices; lower max_tokens or max_inbox_rows.");
    larger_parts made{rows};
    const std::int64_t bytes = workspace(nullptr, shape(), bounds_.routes, rows).bytes;
    if (bytes > (own_space_ ? own_space_->bytes() : given_.size))
      made.space = std::make_shared<memory_block>(context_.memory(), bytes,
                                                  "the workspace; lower max_tokens or max_inbox_rows");
    if (!has_inboxes && (!inboxes_ || rows[room::inbox] > room_[room::inbox]))
      made.inboxes = new_pool(rows[room::inbox]);
    while (!room_.holds(rows, room::tokens, room::staged) && made.plans.size() < plans_.size())
      made.plans.push_back(new_plan(rows));
    return made;
  }

  void replace(larger_parts made) {
    const std::lock_guard lock(mutex_);
    if (made.space) outgrown_.push_back(std::exchange(own_space_, made.space));
    if (made.window) outgrown_.push_back(std::exchange(window_, made.window));
    for (const auto& [held, larger] :
         {std::pair(&inboxes_, made.inboxes), std::pair(&window_inboxes_, made.window_inboxes)}) {
      if (larger && *held) outgrown_inboxes_.push_back(*held);
      if (larger) *held = larger;
    }
    if (!made.plans.empty()) {
      outgrown_plans_.insert(outgrown_plans_.end(), plans_.begin(), plans_.end());
      plans_ = std::move(made.plans);
    }
    room_ = made.rows;
    space_ = workspace(own_space_ ? own_space_->data() : given_.data, shape(), bounds_.routes, room_);
  }

  /// Collective. If it gives false, it has set `why_not` for a window, or `failure` for other memory.
  bool try_rooms(std::span<const room_request> all, bool spare, std::string& why_not,
                 std::optional<error>& failure) {
    const auto any_lacks = [&](int first, int end) {
      return std::ranges::any_of(
          all, [&](const room_request& one) { return !one.held.holds(one.needed, first, end); });
    };
    const bool straight = windows() && !Backend::windows_cross_links && bounds_.routes.node_hop() != nullptr;
    const bool window_grows = windows() && (!window_ || any_lacks(room::window_items, room::window_inbox));
    const bool inboxes_grow = straight && (!window_inboxes_ || any_lacks(room::window_inbox, room::kinds));
    const bool own_inboxes_grow = inboxes_grow || any_lacks(room::inbox, room::window_items);
    const room usual = room_request::usual_of(all);
    std::vector<room> rooms;
    for (const room_request& one : all) {
      room& rows = rooms.emplace_back(spare ? one.ample(usual) : one.held.with(one.needed));
      for (int which = room::window_items; which < room::kinds; ++which) {
        if (!(which == room::window_inbox ? inboxes_grow : window_grows)) rows[which] = one.held[which];
      }
      rows[room::inbox] =
          own_inboxes_grow ? std::max(rows[room::inbox], rows[room::window_inbox]) : one.held[room::inbox];
    }
    const room& own = rooms[context_.rank()];
    const inbox_layout layout{
        own[room::window_inbox],
        std::ranges::max(rooms, {},
                         [](const room& rows) { return rows[room::window_inbox]; })[room::window_inbox],
        shape().row_bytes};
    why_not.clear();
    failure.reset();
    const auto open = [&](bool grows, std::int64_t bytes) {
      return grows && why_not.empty()
                 ? window<Backend>::open(context_.backend(), context_.peers(), bytes, why_not)
                 : nullptr;
    };
    auto for_inboxes = open(inboxes_grow, layout.bytes(shape().options.inboxes));
    auto for_hops = open(window_grows, window_layout(shape(), bounds_.routes, own).bytes());
    if (!why_not.empty()) return false;
    larger_parts made;
    failure = try_together(context_.peers(), [&] {
      const bool one_pool = inboxes_grow && own[room::inbox] == layout.rows;
      made = allocate(own, one_pool);
      if (inboxes_grow)
        made.window_inboxes =
            std::make_shared<pool>(context_, layout, shape().options.inboxes, std::move(for_inboxes));
      if (one_pool) made.inboxes = made.window_inboxes;
      if (window_grows) made.window = index_window(std::move(for_hops), rooms);
      context_.wait_for_stream(context_.backend());
    });
    if (!failure) replace(std::move(made));
    return !failure;
  }

  std::shared_ptr<hop_window> index_window(std::unique_ptr<window<Backend>> memory,
                                           std::span<const room> rooms) const {
    const std::span<const int> neighbours = context_.nodes().ranks_of(bounds_.routes.roles.node);
    std::vector<std::byte*> starts;
    for (int part = 0; part < 2 * window_layout::areas; ++part) {
      for (std::size_t i = 0; i < neighbours.size(); ++i) {
        const window_layout layout(shape(), bounds_.routes, rooms[neighbours[i]]);
        starts.push_back(memory->bases()[i] + part % 2 * layout.half_bytes + layout.offsets[part / 2]);
      }
    }
    return std::make_shared<hop_window>(hop_window{std::move(memory), {context_, starts}});
  }

  rank_context<Backend>& context_;
  room_bounds bounds_;
  vector_view<std::byte> given_;
  std::string why_no_windows_;
  room most_;
  room room_;
  std::array<std::optional<bool>, 2> decoding_windows_;
  workspace space_;
  std::shared_ptr<memory_block> own_space_;  // null while the caller's workspace serves
  std::shared_ptr<hop_window> window_;
  mutable std::mutex mutex_;  // for the next two
  std::shared_ptr<const pool> inboxes_;
  std::shared_ptr<const pool> window_inboxes_;
  std::vector<std::shared_ptr<plan_storage>> plans_;
  // What growth has left behind. It is freed in a call, not wherever the caller lets go of it.
  std::vector<std::shared_ptr<void>> outgrown_;
  std::vector<std::shared_ptr<plan_storage>> outgrown_plans_;
  std::vector<std::shared_ptr<const pool>> outgrown_inboxes_;
  std::vector<std::shared_ptr<const void>> captured_;
};

}  // namespace hmoe::detail
