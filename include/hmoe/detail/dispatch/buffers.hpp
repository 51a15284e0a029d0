// A dispatcher's memory: inboxes, workspace and plans. Where no bound is given, the ranks replace it together
// by a larger set whenever a plan does not fit.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/dispatch/growth.hpp>
#include <hmoe/detail/dispatch/hop_tables.hpp>
#include <hmoe/detail/dispatch/inbox_pool.hpp>
#include <hmoe/detail/dispatch/workspace.hpp>

namespace hmoe::detail {

/// All that planning and moving rows use at one size, with or without windows.
template <class Backend>
struct buffer_set {
  dispatch_shape shape;
  std::shared_ptr<const inbox_pool<Backend>> inboxes;
  std::shared_ptr<const memory_block> own_space;  // null if the caller's workspace serves
  workspace space;
  hop_tables hops;
  memory_block read_back;
};

template <class Backend>
class buffers {
  using shared_set = std::shared_ptr<const buffer_set<Backend>>;
  using shared_pool = std::shared_ptr<const inbox_pool<Backend>>;
  using plan_list = std::vector<std::shared_ptr<plan_storage>>;

 public:
  /// Collective. `given` is the part of the caller's workspace that this dispatcher may use.
  buffers(rank_context<Backend>& ranks, const dispatcher_options& options, element_type type,
          vector_view<std::byte> given)
      : context_(ranks), type_(type), given_(given) {
    const inbox_layout layout = starting_layout(inbox_shape(options, type, ranks.size()));
    std::unique_ptr<window<Backend>> shared = ranks.open_window(layout.bytes(options.inboxes));
    why_no_windows_ = ranks.why_no_windows();
    succeed_together(ranks.peers(), [&] {
      const dispatch_shape shape =
          starting_shape({options, type, ranks.nodes(), ranks.rank(), shared != nullptr});
      const std::int64_t needed = workspace(nullptr, shape).bytes;
      require(options.workspace.data == nullptr || options.workspace.size >= needed,
              "the workspace is too small: it has ", options.workspace.size,
              " bytes, and these options need ", needed, "; see workspace_bytes.");
      current_ = make_set(
          shape, std::make_shared<inbox_pool<Backend>>(ranks, layout, options.inboxes, std::move(shared)));
      free_plan();
    });
  }

  const buffer_set<Backend>& current() const { return *current_; }
  /// Any plan fits the latest set, but one made for windows needs them.
  const buffer_set<Backend>& of(const plan_storage& plan) const { return *set_of(plan); }
  const std::string& why_no_windows() const { return why_no_windows_; }

  /// A plan that nobody holds. It allocates when more are alive than ever before.
  std::shared_ptr<plan_storage> free_plan() {
    // Live plans that were outgrown count too, so that repeating this step allocates nothing.
    const std::int64_t successors = count_alive(outgrown_plans_);
    if (successors > 0 || std::ranges::none_of(plans_, is_unused)) {
      for (std::int64_t unused = std::ranges::count_if(plans_, is_unused); unused <= successors; ++unused)
        plans_.push_back(new_plan(current_->shape));
    }
    return *std::ranges::find_if(plans_, is_unused);
  }

  /// A graph that is being captured will use the plan's set, however the buffers grow later.
  void keep_for_graph(const plan_storage& plan) {
    if (std::ranges::count(captured_, set_of(plan)) == 0) captured_.push_back(set_of(plan));
  }

  /// Frees what growth left behind, once nothing uses it. No call may be in flight.
  void release_outgrown() {
    std::erase_if(outgrown_plans_, is_unused);
    if (with_windows_ && std::ranges::none_of(outgrown_plans_, &plan_storage::windows))
      held_inboxes_.push_back(std::exchange(with_windows_, nullptr)->inboxes);
    std::erase_if(held_inboxes_, [](const shared_pool& pool) { return !pool->in_use(); });
  }

  /// Part of a collective call, with the stream idle. On failure all ranks get the same error, and nothing
  /// has changed.
  std::optional<error> grow(const row_counts& needed) {
    const std::vector<room_request> all =
        gather(context_.peers(), room_request{current_->shape.room(), needed});
    std::optional<error> failure;
    std::string why_not = why_no_windows_;
    const auto attempt = [&](bool windows) {
      for (const bool spare : {true, false}) {
        if (try_size(grow_room(all, context_.rank(), spare), windows, why_not, failure)) return true;
      }
      return false;
    };
    // Messages need more memory than windows, so they help only if it was the window that failed.
    const bool grown = (current_->shape.windows && attempt(true)) || (!failure && attempt(false));
    if (grown && !current_->shape.windows) why_no_windows_ = why_not;
    release_outgrown();
    // Freeing waits for the whole GPU, so no rank may yet start a kernel that waits for another.
    if constexpr (Backend::freeing_waits) gather(context_.peers(), context_.rank());
    if (grown) return std::nullopt;
    const auto most =
        std::ranges::max_element(all, {}, [](const room_request& one) { return one.needed.inbox; });
    return error(failure->code(),
                 text("the buffers cannot grow for a plan that brings ", most->needed.inbox, " rows to ",
                      name_ranks({static_cast<int>(most - all.begin())}, context_.nodes()), ": ",
                      cause_of(*failure), " Nothing has moved, and smaller plans still work."),
                 failure->native_code());
  }

 private:
  static bool is_unused(const std::shared_ptr<plan_storage>& plan) { return plan.use_count() == 1; }

  static std::int64_t count_alive(const plan_list& plans) {
    return std::ssize(plans) - std::ranges::count_if(plans, is_unused);
  }

  const shared_set& set_of(const plan_storage& plan) const {
    return plan.windows == current_->shape.windows ? current_ : with_windows_;
  }

  std::shared_ptr<plan_storage> new_plan(const dispatch_shape& shape) const {
    return std::make_shared<plan_storage>(shape, context_.memory(), context_.keep_memory());
  }

  /// A workspace holds nothing between calls, so sets can share one.
  shared_set make_set(const dispatch_shape& shape, shared_pool inboxes) const {
    const std::int64_t bytes = workspace(nullptr, shape).bytes;
    std::shared_ptr<const memory_block> own = current_ ? current_->own_space : nullptr;
    if (bytes <= given_.size) {
      own = nullptr;
    } else if (!own || own->bytes() < bytes) {
      own = std::make_shared<memory_block>(context_.memory(), bytes,
                                           "the workspace; lower max_tokens or max_inbox_rows");
    }
    const workspace space(own ? own->data() : given_.data, shape);
    shared_set made = std::make_shared<buffer_set<Backend>>(buffer_set<Backend>{
        shape, std::move(inboxes), std::move(own), space, hop_tables(context_, shape),
        memory_block(context_.host_memory(), plan_tables(nullptr, shape).head_bytes, "a plan's counts")});
    context_.wait_for_stream(context_.backend());
    return made;
  }

  /// Collective. If it gives false, it has set `why_not` for a window, or `failure` for other memory.
  bool try_size(grown_room grown, bool windows, std::string& why_not, std::optional<error>& failure) {
    const dispatch_shape& old = current_->shape;
    const dispatcher_options& options = old.options;
    const bool falls_back = windows != old.windows;
    const inbox_layout layout{std::min(grown.own.inbox, old.inbox.rows),
                              std::min(grown.largest_inbox, old.inbox.rows), old.inbox.row_bytes};
    std::unique_ptr<window<Backend>> shared;
    if (windows && grown.inboxes_grow) {
      shared =
          window<Backend>::open(context_.backend(), context_.peers(), layout.bytes(options.inboxes), why_not);
      if (!shared) return false;
    }
    shared_set larger;
    plan_list plans;
    failure = try_together(context_.peers(), [&] {
      const dispatch_shape bounds(options, type_, context_.nodes(), context_.rank(), windows);
      // The hops change with a fall-back, and only planning again tells what the new ones carry.
      row_counts room = falls_back ? starting_shape(bounds).room() : grown.own;
      room.inbox = layout.rows;
      const dispatch_shape shape = bounds.within(room);
      larger = make_set(shape, grown.inboxes_grow ? std::make_shared<inbox_pool<Backend>>(
                                                        context_, layout, options.inboxes, std::move(shared))
                                                  : current_->inboxes);
      if (falls_back || plan_tables(nullptr, shape).bytes != plan_tables(nullptr, old).bytes) {
        const std::int64_t alive = count_alive(outgrown_plans_) + count_alive(plans_);
        std::generate_n(std::back_inserter(plans), std::max(std::ssize(plans_), alive + 1),
                        [&] { return new_plan(shape); });
      }
    });
    if (failure) return false;
    if (!plans.empty()) {
      outgrown_plans_.insert(outgrown_plans_.end(), plans_.begin(), plans_.end());
      plans_ = std::move(plans);
    }
    if (falls_back)
      with_windows_ = current_;
    else if (grown.inboxes_grow)
      held_inboxes_.push_back(current_->inboxes);
    current_ = std::move(larger);
    return true;
  }

  rank_context<Backend>& context_;
  element_type type_;
  vector_view<std::byte> given_;
  std::string why_no_windows_;
  shared_set current_;
  plan_list plans_;
  // What growth has left behind. It is freed in a plan, not wherever the caller lets go of it.
  shared_set with_windows_;  // the last set before a fall-back to messages
  plan_list outgrown_plans_;
  std::vector<shared_pool> held_inboxes_;
  std::vector<shared_set> captured_;
};

}  // namespace hmoe::detail
