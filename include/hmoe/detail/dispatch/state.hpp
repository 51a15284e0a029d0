// A dispatcher's parts, and the collective calls that join them, with their arguments already checked.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/dispatch/address_ranges.hpp>
#include <hmoe/detail/dispatch/planner.hpp>
#include <hmoe/detail/dispatch/transfer_runner.hpp>
#include <hmoe/detail/placement/expert_mover.hpp>
#include <hmoe/dispatch/plan.hpp>

namespace hmoe::detail {

inline option_list list_options(const dispatcher_options& options, element_type type) {
  const auto one_of = [](auto value, std::initializer_list<const char*> names) {
    const auto index = static_cast<std::size_t>(value);
    return index < names.size() ? std::data(names)[index] : "an unknown value";
  };
  return {{"what to construct", "a dispatcher"},
          {"the element type", name_of(type)},
          {"experts", text(options.experts)},
          {"top_k", text(options.top_k)},
          {"hidden", text(options.hidden)},
          {"max_tokens", text(options.max_tokens)},
          {"summation", one_of(options.summation, {"by_node", "by_choice"})},
          {"sizing", one_of(options.sizing, {"exact", "fixed"})},
          {"weighting", one_of(options.weighting, {"output", "input", "expert"})},
          {"row_alignment", text(options.row_alignment)},
          {"rows_per_expert", text(options.rows_per_expert)},
          {"max_inbox_rows", text(options.max_inbox_rows)},
          {"max_row_bytes", text(options.max_row_bytes)},
          {"inboxes", text(options.inboxes)},
          {"spare_slots", text(options.spare_slots)}};
}

template <class Backend>
class dispatch_state {
  static_assert(dispatch_backend<Backend>, "for a cuda_executor, include <hmoe/cuda.cuh>");

 public:
  dispatch_state(std::shared_ptr<Backend> backend, std::unique_ptr<any_transport> world,
                 const dispatcher_options& options, element_type type)
      : context_(std::move(backend), std::move(world), options.exchange, list_options(options, type)),
        experts_(context_) {
    succeed_together(context_.peers(), [&] {
      // Only what does not depend on windows or on growth is read from it.
      shape_.emplace(options, type, context_.nodes(), context_.rank(), options.exchange.windows);
      claim_workspace();
    });
    dense_.emplace(context_, options.exchange, shape_->inbox.largest_count_block_bytes());
    buffers_.emplace(context_, options, type,
                     workspace_claim_ ? options.workspace : vector_view<std::byte>{});
    succeed_together(context_.peers(), [&] {
      planner_.emplace(context_, *shape_, *dense_, *buffers_);
      runner_.emplace(context_, *shape_, type, *buffers_, *planner_);
      queue_.emplace(context_, *runner_, options.max_multiprocessors);
    });
    identity_ = context_.peers().current().object;
  }
  dispatch_state(const dispatch_state&) = delete;
  dispatch_state& operator=(const dispatch_state&) = delete;
  ~dispatch_state() {
    queue_->close();
    context_.io().drain();
    if (!workspace_claim_) return;
    // While a failed call's work can still reach the workspace, no other dispatcher may have it.
    const vector_view<std::byte> given = shape_->options.workspace;
    if (auto later =
            context_.peers().in_flight()->deferral_for({given.begin(), given.end()}, Backend::asynchronous)) {
      later->held = std::move(workspace_claim_);
      deferred_releases::add(*std::move(later));
    }
  }

  /// The context, once no split call is using it.
  rank_context<Backend>& ranks() {
    queue_->join();
    return context_;
  }
  /// Only for what split calls leave alone.
  rank_context<Backend>& context() { return context_; }
  Backend& backend() const { return context_.backend(); }
  const dispatch_shape& shape() const { return *shape_; }
  const inbox_pool<Backend>& inboxes() const { return *buffers_->current().inboxes; }
  /// Of a plan that `plan` made.
  const inbox_pool<Backend>& inboxes(const plan_base& made) const { return *set_of(made).inboxes; }
  /// As `inbox_pool::take`, with room for the rows of `made`, or with none for a direct plan yet to be made.
  lease take_inbox(const plan_base* made, const plan_summary* holder) {
    const bool planned = made != nullptr && made->path == dispatch_path::planned;
    return planned ? inboxes(*made).take(holder) : runner_->inboxes().take(holder);
  }
  const std::string& why_no_windows() {
    if (!buffers_->why_no_windows().empty()) return buffers_->why_no_windows();
    queue_->join_host_work();
    return runner_->direct().why_no_windows();
  }
  planner<Backend>& plans() { return *planner_; }
  typename Backend::async_queue& queue() { return *queue_; }

  /// One that no call holds. It allocates when more calls are in flight than ever before.
  std::shared_ptr<call_outcome> free_outcome() {
    const auto found = std::ranges::find(outcomes_, 1, &std::shared_ptr<call_outcome>::use_count);
    const std::shared_ptr<call_outcome> outcome =
        found != outcomes_.end() ? *found : outcomes_.emplace_back(std::make_shared<call_outcome>());
    *outcome = {};
    return outcome;
  }

  const plan_base& own(const plan& made) const {
    const auto& stored = static_cast<const plan_base&>(summary_of(made));
    require(stored.owner == identity_, "the plan is stale: another dispatcher made it.");
    return stored;
  }

  /// `read()` checks the routing and gives its choices. If it throws, this rank still takes part, so that all
  /// fail.
  template <class Read>
  plan make_plan(const Read& read) {
    rank_context<Backend>& peers = ranks();
    peers.check_usable();
    require(
        !shape_->exact() || !backend().capturing(),
        "plan cannot be captured in a graph with sizing::exact, which reads counts back; use sizing::fixed.");
    peers.check_capture(backend(), "plan", planner_->sends_messages());
    std::optional<error> refusal;
    plan_input choices = no_choices(*shape_);
    try {
      choices = read();
    } catch (const error& failure) {
      if (peers.size() == 1) throw;
      refusal = failure;
    }
    std::shared_ptr<plan_storage> made;
    peers.collective(backend(), {.what = operation::plan}, [&] {
      // Where freeing waits for every kernel, it is left to the next growth.
      if constexpr (!Backend::freeing_waits) buffers_->release_outgrown();
      for (bool again = false;; again = true) {
        made = buffers_->free_plan();
        if (planner_->make(*made, choices, refusal, again)) return;
        const row_counts needed = std::exchange(made, nullptr)->rows_needed(buffers_->current().shape);
        refusal = buffers_->grow(needed);
        if (refusal) return;
      }
    });
    if (refusal) throw error(*refusal);
    return plan(std::move(made));
  }

  void perform(const transfer& job) {
    ranks().check_usable();
    prepare(job);
    runner_->perform(backend(), job);
  }

  std::uint64_t submit(const transfer& job) {
    if (context_.peers().in_flight()->poisoned) {
      // Whether an earlier call fails before or after this one begins must not change the error.
      queue_->report_failure();
      ranks().check_usable();
    }
    prepare(job);
    return queue_->submit(job);
  }

  void set_placement(const placement& where) {
    rank_context<Backend>& peers = ranks();
    require(!backend().capturing(), "set_placement cannot be captured in a graph.");
    const std::uint64_t own_fingerprint = fingerprint(where);  // it may throw, which must not poison
    std::optional<error> refusal;
    peers.collective(backend(), {.what = operation::set_placement}, [&] {
      peers.wait_for_stream(backend());
      const std::vector<std::uint64_t> prints = gather(peers.peers(), own_fingerprint);
      if (std::ranges::count(prints, prints.front()) == peers.size()) return;
      std::map<int, std::string> tables;
      for (int rank = 0; rank < peers.size(); ++rank)
        tables[rank] = text("fingerprint ", static_cast<std::uint32_t>(prints[rank]));
      refusal.emplace(errc::disagreement,
                      text("ranks disagree on the placement: ", name_differences(tables), "."));
    });
    if (refusal) throw error(*refusal);
    check_placement("the placement", where);
    for (int rank = 0; rank < peers.size(); ++rank) {
      require(std::ssize(where.experts_of(rank)) <= shape_->inbox.slots, "the placement gives rank ", rank,
              " ", where.experts_of(rank).size(), " slots, but a rank has room for ", shape_->inbox.slots,
              "; raise spare_slots.");
    }
    planner_->use(where);
  }

  /// Sums if given a type; otherwise copies.
  void move_experts(const slot_rows& from, const slot_rows& to, std::optional<element_type> summed) {
    check_slot_rows(from, to);
    const operation what = summed ? operation::sum_replicas : operation::move_experts;
    rank_context<Backend>& peers = ranks();
    peers.check_usable();
    peers.check_capture(backend(), name_of(what), peers.size() > 1);
    const std::uint64_t form = mix(mix(fingerprint(from.where), fingerprint(to.where)),
                                   static_cast<std::uint64_t>(summed.value_or(element_type{})));
    // Rows that stay in place are the only copy of their weights.
    const std::int64_t kept =
        !summed && overlap(from.rows, to.rows) ? std::min(from.rows.rows, to.rows.rows) : 0;
    const call_outputs outputs{.rows = to.rows.slice(kept, to.rows.rows - kept)};
    collective_or_nan(peers, backend(), {.what = what, .bytes = to.rows.columns, .form = form}, outputs,
                      nullptr, [&] {
                        if (summed)
                          experts_.sum(backend(), from, to, *summed);
                        else
                          experts_.move(backend(), from, to);
                      });
  }

  void check_outside_workspace(const char* name, matrix_view<std::byte> view) const {
    if (workspace_claim_) check_apart(name, view, "the workspace", as_row(shape_->options.workspace));
  }

  /// Refuses a view that a dispatcher may overwrite.
  void check_memory(const char* name, matrix_view<std::byte> view) const {
    check_outside_workspace(name, view);
    live_inbox_at(name, view.data, view.rows == 0);
  }

  void check_placement(const char* name, const placement& where) const {
    require(where.experts() == shape_->options.experts && where.ranks() == context_.size(), name, " has ",
            where.experts(), " experts on ", where.ranks(), " ranks, but the dispatcher has ",
            shape_->options.experts, " on ", context_.size(), ".");
  }

 private:
  /// Two dispatchers may be at work at once, on other threads or streams, so a workspace serves only the
  /// first.
  void claim_workspace() {
    const vector_view<std::byte> given = shape_->options.workspace;
    check_view(backend(), "the workspace", given, given.size);
    if (given.size == 0) return;
    constexpr std::uintptr_t widest_move = 16;
    require(reinterpret_cast<std::uintptr_t>(given.data) % widest_move == 0,
            "the workspace is not aligned to ", widest_move, " bytes.");
    // The user could free or reuse it while a late message of a failed call still reaches it.
    if (context_.peers().may_touch_after_failure(Backend::host_can_read)) return;
    workspace_claim_ = address_ranges<const void*>::claim(given.data, given.size, this);
  }

  /// Before a transfer is performed or submitted.
  void prepare(const transfer& job) {
    if (!backend().capturing()) return;
    const char* const name = name_of(job.what);
    if (job.plan == nullptr) {
      require(
          !shape_->exact(), name,
          " cannot be captured in a graph with sizing::exact, which reads counts back; use sizing::fixed.");
      require(runner_->direct().has_buffers(job.path), name,
              " allocates its buffers when it is first called; call it once before capturing it in a graph.");
      context_.check_capture(backend(), name, runner_->direct().sends_messages(job.path));
    } else if (job.path == dispatch_path::planned) {
      context_.check_capture(backend(), name, set_of(*job.plan).shape.hops() > 0);
      if (shape_->inbox.grows) buffers_->keep_for_graph(static_cast<const plan_storage&>(*job.plan));
    } else {
      const auto& memory = direct_buffers<Backend>::of(static_cast<const direct_plan&>(*job.plan));
      context_.check_capture(
          backend(), name,
          !memory.routes.back[with_source].empty() || !memory.routes.back[with_relay].empty());
      memory.captured = true;
      runner_->inboxes().keep_for_graph();
    }
  }

  const buffer_set<Backend>& set_of(const plan_base& made) const {
    return buffers_->of(static_cast<const plan_storage&>(made));
  }

  void check_slot_rows(const slot_rows& from, const slot_rows& to) const {
    if (!overlap(from.rows, to.rows)) return;
    const std::span<const std::int32_t> before = from.where.experts_of(context_.rank());
    const std::span<const std::int32_t> after = to.where.experts_of(context_.rank());
    const auto [old_slot, new_slot] = std::ranges::mismatch(before, after);
    require(from.rows.data == to.rows.data && from.rows.stride == to.rows.stride &&
                (old_slot == before.end() || new_slot == after.end()),
            "from_rows and to_rows overlap; they may share memory only where a row keeps its expert and its "
            "place.");
  }

  rank_context<Backend> context_;
  expert_mover<Backend> experts_;
  // Optional only because each is built in its turn, between the ranks' agreements.
  std::optional<dispatch_shape> shape_;
  std::shared_ptr<void> workspace_claim_;
  std::optional<dense_exchange<Backend>> dense_;
  std::optional<buffers<Backend>> buffers_;
  std::optional<planner<Backend>> planner_;
  std::optional<transfer_runner<Backend>> runner_;
  std::vector<std::shared_ptr<call_outcome>> outcomes_;
  std::optional<typename Backend::async_queue> queue_;
  std::uint64_t identity_ = 0;
};

}  // namespace hmoe::detail
