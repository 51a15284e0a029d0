// The memory of the direct paths. It is first allocated by the first direct call, and the ranks replace it
// together when one has more tokens than a packet holds.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/comm/rank_context.hpp>
#include <hmoe/detail/dispatch/direct/inboxes.hpp>
#include <hmoe/detail/dispatch/direct/plan.hpp>
#include <hmoe/detail/dispatch/direct/route_builder.hpp>
#include <hmoe/detail/dispatch/growth.hpp>

namespace hmoe::detail {

/// By token.
struct place_in_packet {
  address* places;
  std::int32_t region;

  HMOE_HOST_DEVICE void operator()(std::int64_t token) const {
    places[token] = region_address(region, static_cast<std::int32_t>(token));
  }
};

/// All that direct calls use at one size.
template <class Backend>
class direct_buffers {
 public:
  /// Local. `shared` has two halves, or is null.
  direct_buffers(rank_context<Backend>& ranks, const dispatch_shape& shape, direct_routes given,
                 std::unique_ptr<window<Backend>> shared)
      : routes(std::move(given)),
        most(shape, routes),
        context_(ranks),
        window_(std::move(shared)),
        messages_(ranks.memory(), routes.private_bytes, "the direct path's messages"),
        scratch_block_(ranks.memory(), direct_scratch(nullptr, most).bytes, "the direct path's planning"),
        scratch_(scratch_block_.data(), most),
        read_back_(ranks.host_memory(),
                   std::max(direct_tables(nullptr, most).head_bytes,
                            std::ssize(routes.regions) * packet_header_bytes),
                   "a plan's counts") {
    require(most.items * most.k <= limits::rows, "a direct call of ", routes.room, " tokens a rank has ",
            most.items * most.k, " choices in all, past the limit of ", limits::rows, "; use plan.");
    for (const std::int64_t half : {0, 1}) {
      for (const auto& [owner, offset] : routes.regions) {
        starts_.push_back(owner == region_place::no_window
                              ? messages_.data() + offset
                              : window_->bases()[owner] + half * routes.half_bytes + offset);
      }
    }
    regions_ = {ranks, starts_};
    sources_ = {ranks, routes.sources};
    destinations_ = {ranks, routes.destinations};
    Backend& on = ranks.backend();
    on.zero(scratch_.state, sizeof(direct_state));
    run(on, each(most.tokens, place_in_packet{scratch_.each_token, routes.groups.first}));
    free_plan();
    ranks.wait_for_stream(on);
  }

  const direct_routes routes;
  const direct_sizes most;
  /// Whether a graph may use these buffers, whatever becomes of its plan.
  mutable bool captured = false;

  const direct_scratch& scratch() const { return scratch_; }
  const source_route* sources() const { return sources_.data(); }
  const destination_route* destinations() const { return destinations_.data(); }
  /// Host memory with room for a plan's head, or for the header of each region.
  std::byte* read_back() const { return read_back_.data(); }

  /// As work sees them before the call's barrier, and after it.
  region_table before_barrier() const { return table_with(1); }
  region_table after_barrier() const { return table_with(0); }
  /// Of a message. A GPU has none in its window.
  std::byte* message(std::int32_t region) const {
    if constexpr (Backend::host_can_read) return before_barrier().start(region);
    return starts_[region];
  }
  header_list headers(region_range messages) const {
    return {regions_.data() + messages.first, messages.count};
  }

  /// The steps of the call's barrier, which do nothing without windows.
  auto barrier_steps() const { return context_.barrier_steps(context_.extras(), 0, routes.windows); }

  /// A plan that nobody holds. It allocates when more are alive than ever before.
  std::shared_ptr<direct_plan> free_plan() {
    const auto found = std::ranges::find(plans_, 1, &std::shared_ptr<direct_plan>::use_count);
    return found != plans_.end() ? *found : add_plan();
  }
  std::shared_ptr<direct_plan> add_plan() {
    return plans_.emplace_back(std::make_shared<direct_plan>(this, most, Backend::host_can_read,
                                                             context_.memory(), context_.keep_memory()));
  }
  std::int64_t plans() const { return std::ssize(plans_); }
  bool in_use() const {
    return captured || std::ranges::any_of(plans_, [](const auto& plan) { return plan.use_count() > 1; });
  }

  static const direct_buffers& of(const direct_plan& plan) {
    return *static_cast<const direct_buffers*>(plan.buffers);
  }

 private:
  region_table table_with(std::int32_t barriers_ahead) const {
    return {regions_.data(), static_cast<std::int32_t>(routes.regions.size()), barriers_ahead,
            routes.windows ? context_.barriers_entered() : nullptr};
  }

  rank_context<Backend>& context_;
  std::unique_ptr<window<Backend>> window_;
  memory_block messages_;
  memory_block scratch_block_;
  direct_scratch scratch_;
  memory_block read_back_;
  std::vector<std::byte*> starts_;
  table<std::byte*> regions_;
  table<source_route> sources_;
  table<destination_route> destinations_;
  std::vector<std::shared_ptr<direct_plan>> plans_;
};

/// The buffers of one path: the latest, and those that older plans still use.
template <class Backend>
class growing_direct_buffers {
 public:
  growing_direct_buffers(rank_context<Backend>& ranks, const dispatch_shape& shape, element_type type,
                         bool shared_tokens, direct_inboxes<Backend>& inboxes)
      : context_(ranks), shape_(shape), type_(type), shared_tokens_(shared_tokens), inboxes_(inboxes) {}

  /// Null before the first call.
  direct_buffers<Backend>* current() const { return current_.get(); }
  /// Empty unless these buffers, unlike the dispatcher's others, could not have a window.
  const std::string& why_no_windows() const { return why_no_windows_; }

  /// Frees what growth left behind, once nothing uses it. No call may be in flight.
  void release_outgrown() {
    std::erase_if(outgrown_, [](const auto& old) { return !old->in_use(); });
    inboxes_.release_outgrown();
  }

  /// Part of a collective call; `tokens` is the same on every rank. On failure all get the same error, and
  /// nothing has changed.
  std::optional<error> grow(Backend& on, std::int64_t tokens) {
    context_.wait_for_stream(on);
    const std::int64_t most = std::max<std::int64_t>(shape_.options.max_tokens, 1);
    const std::int64_t needed = shape_.exact() ? std::max<std::int64_t>(tokens, 1) : most;
    const std::int64_t ample =
        std::min(most, std::max(with_spare_room(current_ ? current_->routes.room : 0, needed), least_room));
    std::optional<error> failure;
    std::string why_not;
    const auto attempt = [&](bool windows) {
      return try_room(ample, windows, why_not, failure) ||
             (needed < ample && try_room(needed, windows, why_not, failure));
    };
    const bool had_windows = context_.has_barriers() && why_no_windows_.empty();
    bool grown = had_windows && attempt(true);
    if (!grown && !failure && (grown = attempt(false)) && had_windows) why_no_windows_ = why_not;
    release_outgrown();
    // Freeing waits for the whole GPU, so no rank may yet start a kernel that waits for another.
    if constexpr (Backend::freeing_waits) gather(context_.peers(), context_.rank());
    if (grown) return std::nullopt;
    return error(failure->code(),
                 text("the buffers cannot grow for a direct call of ", needed, " tokens a rank: ",
                      cause_of(*failure), " Nothing has moved, and smaller calls still work."),
                 failure->native_code());
  }

 private:
  /// Spares a server the first several growths, and is a few hundred kilobytes for each source.
  static constexpr std::int64_t least_room = 16;

  /// Collective. If it gives false, it has set `why_not` for a window, or `failure` for other memory.
  bool try_room(std::int64_t room, bool windows, std::string& why_not, std::optional<error>& failure) {
    route_builder builder(shape_, context_.nodes(), context_.rank(),
                          {type_, room, windows, !Backend::host_can_read});
    direct_routes routes =
        shared_tokens_ ? std::move(builder).for_shared_tokens() : std::move(builder).for_own_tokens();
    std::unique_ptr<window<Backend>> shared;
    if (windows) {
      shared = window<Backend>::open(context_.backend(), context_.peers(),
                                     bounded_product(routes.half_bytes, 2), why_not);
      if (!shared) return false;
    }
    std::unique_ptr<direct_buffers<Backend>> larger;
    failure = try_together(context_.peers(), [&] {
      larger =
          std::make_unique<direct_buffers<Backend>>(context_, shape_, std::move(routes), std::move(shared));
      // As many as before, so that repeating this step allocates nothing.
      while (current_ && larger->plans() < current_->plans()) larger->add_plan();
    });
    if (failure) return false;
    if (current_) outgrown_.push_back(std::move(current_));
    current_ = std::move(larger);
    return true;
  }

  rank_context<Backend>& context_;
  const dispatch_shape& shape_;
  element_type type_;
  bool shared_tokens_;
  direct_inboxes<Backend>& inboxes_;
  std::string why_no_windows_;
  std::unique_ptr<direct_buffers<Backend>> current_;
  std::vector<std::unique_ptr<direct_buffers<Backend>>> outgrown_;
};

}  // namespace hmoe::detail
