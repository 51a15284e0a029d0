/// @file
/// Moves tokens to their experts and back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>

#include <hmoe/core/executor.hpp>
#include <hmoe/core/routing.hpp>
#include <hmoe/core/transport.hpp>
#include <hmoe/dispatch/call_options.hpp>
#include <hmoe/dispatch/inbox.hpp>
#include <hmoe/dispatch/options.hpp>
#include <hmoe/dispatch/pending.hpp>
#include <hmoe/dispatch/placement.hpp>
#include <hmoe/dispatch/reports.hpp>
#include <hmoe/dispatch/token_inbox.hpp>

namespace hmoe {

/// A read-only matrix of `T`, as a parameter that takes no part in deducing `T`.
template <class T>
using input_rows = std::type_identity_t<matrix_view<const T>>;

/// A matrix that a call writes, in the type of one that it reads.
template <class T>
using output_rows = matrix_view<std::remove_const_t<T>>;

/// Plans, dispatches and combines tokens of type `T`, forward and backward.
///
/// Unless marked local, a call is collective: all ranks make the same calls in the same order, each from one
/// thread at a time. Views are in the executor's memory, and work is ordered on its stream. Misuse throws
/// before anything is written. Nothing allocates once the largest plans and messages have been seen. A
/// timeout or a backend failure poisons the object, and leaves NaN in the call's outputs.
template <element T, hmoe::executor Executor>
class dispatcher {
  using engine_type = detail::dispatch_engine<typename Executor::backend_type>;
  using operation = detail::row_operation;
  using path = dispatch_path;
  using plain_tokens = matrix_view<const T>;
  template <class Tokens>
  using row_of = detail::arriving<Tokens, T>;
  template <class Tokens>
  using extras = dispatch_extras<row_of<Tokens>>;

 public:
  /// Blocking. The transport must outlive every call on the dispatcher.
  template <hmoe::transport Transport>
  dispatcher(const Executor& exec, Transport& world, const dispatcher_options& options)
      : engine_(std::make_shared<engine_type>(share_backend(exec), detail::erase(world), options,
                                              detail::type_of<T>)) {}

  /// For one rank, which holds every expert and needs no transport.
  dispatcher(const Executor& exec, const dispatcher_options& options)
      : engine_(std::make_shared<engine_type>(share_backend(exec), detail::make_single_rank_transport(),
                                              options, detail::type_of<T>)) {}

  /// Local. Every later call on the moved-from object throws `errc::invalid_argument`.
  dispatcher(dispatcher&&) noexcept = default;

  /// Local. Ends this dispatcher as the destructor does, and then takes over the other.
  dispatcher& operator=(dispatcher&&) noexcept = default;

  /// Local. Waits, with the deadline, for its work on a GPU. Plans, inboxes and split calls may outlive it.
  ~dispatcher() = default;

  /// @name Dispatch
  /// `tokens` are `[tokens, hidden]`; or `quantize(tokens, format)`, which is done on the way out; or
  /// `coded_rows`, which travel as they are. The last two give an inbox of bytes, whose `coded()` has the
  /// parts, and refuse `weighting::input`. Each dispatch needs a free inbox.
  /// @{

  /// Sends each token to its experts, and gives the rows that arrive here, with the plan that brings them
  /// back.
  ///
  /// A small step takes one trip. With exact sizes the ranks first count a large one, and the call blocks for
  /// one small read-back. Bad input or unequal tags on any rank throw on all, and leave the object usable. So
  /// does an overflow, here or in the next call that brings rows back. With fixed sizes, bad ids and
  /// overflows go to `status()`; on a GPU, so do a peer's bad arguments and unequal tags. The first call may
  /// allocate, so it cannot be captured in a graph.
  template <detail::expert_id Id, detail::tokens_of<T> Tokens = plain_tokens>
  inbox<row_of<Tokens>> dispatch(const basic_routing<Id>& chosen, const Tokens& tokens,
                                 const extras<Tokens>& also = {}) {
    return send<path::direct>(chosen, tokens, also, false).template arrivals<row_of<Tokens>>();
  }

  /// Gives a row for each token, with its choices beside it, and otherwise works as `dispatch`. The experts
  /// apply the weights and sum each row's choices, so it refuses `weighting::input` and
  /// `summation::by_choice`.
  template <detail::expert_id Id, detail::tokens_of<T> Tokens = plain_tokens>
  token_inbox<row_of<Tokens>> dispatch_tokens(const basic_routing<Id>& chosen, const Tokens& tokens,
                                              const extras<Tokens>& also = {}) {
    return token_inbox(send<path::tokens>(chosen, tokens, also, false).template arrivals<row_of<Tokens>>());
  }

  /// For ranks that all hold the same tokens and routing: each takes the rows of its own experts, and nothing
  /// is sent. `combine` then gives every rank the whole output, with the same bits.
  ///
  /// That `combine` fails on all ranks after bad ids or an overflow, and if their tags, routings, numbers of
  /// tokens or samples of each token differ. A rank with a bad argument takes part in it from here, and then
  /// throws.
  template <detail::expert_id Id, detail::tokens_of<T> Tokens = plain_tokens>
  inbox<row_of<Tokens>> dispatch_shared(const basic_routing<Id>& chosen, const Tokens& tokens,
                                        const extras<Tokens>& also = {}) {
    return send<path::shared>(chosen, tokens, also, false).template arrivals<row_of<Tokens>>();
  }

  /// Counts the step and agrees on where each choice goes, before any row moves. It fails as `dispatch` does,
  /// but an overflow always comes here. On the host, the ranks of a node then write and read each other's
  /// inboxes directly, which is fastest if the experts write over theirs.
  template <detail::expert_id Id>
  hmoe::plan plan(const basic_routing<Id>& chosen, std::uint32_t tag = 0) {
    return engine()->plan(detail::plan_call_of(chosen, tag));
  }

  /// Sends tokens along a plan from any path, and gives the rows that arrive here.
  template <detail::tokens_of<T> Tokens = plain_tokens>
  inbox<row_of<Tokens>> dispatch(const hmoe::plan& made, const Tokens& tokens,
                                 const extras<Tokens>& also = {}) {
    return send(made, tokens, also, false).template arrivals<row_of<Tokens>>();
  }

  /// Stands in for `plan` on a rank whose own checks found its input bad. It throws `cause` as
  /// `errc::invalid_argument`, and the other ranks fail as for a bad argument, with no wait for the deadline.
  /// `max_tokens` is that of their routings.
  void refuse_plan(const std::string& cause, std::int64_t max_tokens = 0) {
    engine()->plan(refusal(cause, max_tokens));
  }

  /// Stands in for the call of path `which`, as `refuse_plan` does for `plan`, where the others send plain
  /// rows.
  void refuse_dispatch(const std::string& cause, dispatch_path which = dispatch_path::direct,
                       std::int64_t max_tokens = 0) {
    refuse_dispatch(cause, plain_tokens{}, which, max_tokens);
  }

  /// Refuses a dispatch in which the others send rows of the format, or the widths, of `like`. Its rows are
  /// not read.
  template <detail::tokens_of<T> Tokens>
  void refuse_dispatch(const std::string& cause, const Tokens& like,
                       dispatch_path which = dispatch_path::direct, std::int64_t max_tokens = 0) {
    const detail::row_call asked = detail::dispatch_of<T>(like);
    if (which == path::planned) return refuse_plan(cause, max_tokens);
    if (which == path::shared)
      engine()->dispatch_shared(refusal(cause, max_tokens), asked, false, nullptr);
    else
      engine()->dispatch(which, refusal(cause, max_tokens), asked, false, nullptr);
  }

  /// @}
  /// @name Combine
  /// @{

  /// `output[t]` becomes the weighted sum of token t's `rows`, plus `addend[t]` if given, which may be
  /// `output` itself.
  ///
  /// `rows` are in the inbox's order, of any type and width up to `max_row_bytes`. Rows in another plan's
  /// inbox are refused, as are those of one that was let go, unless its memory has been freed or has become
  /// another inbox of the same plan. On the host, with a plan from `plan`, rows that are not an inbox's cost
  /// one more copy.
  template <element U>
  void combine(const hmoe::plan& made, input_rows<U> rows, matrix_view<U> output, input_rows<U> addend = {},
               const sum_format<Executor>& between_nodes = {}) {
    sum(operation::combine, made, rows, output, addend, between_nodes, false);
  }

  /// For a plan of `dispatch_tokens`: `output[t]` becomes the sum of token t's rows of `sums` on all ranks,
  /// plus `addend[t]` if given. `sums` has the order of `token_inbox::rows()`, and the weights already
  /// applied.
  template <element U>
  void combine_tokens(const hmoe::plan& made, input_rows<U> sums, matrix_view<U> output,
                      input_rows<U> addend = {}, const sum_format<Executor>& between_nodes = {}) {
    sum(operation::combine_tokens, made, sums, output, addend, between_nodes, false);
  }

  /// Local. An inbox whose rows are not yet written, for experts' output that combine should read in place.
  template <element U = T>
  inbox<U> lease(const hmoe::plan& made, std::int64_t width) {
    return engine()->lease(made, width, sizeof(U)).template arrivals<U>();
  }

  /// @}
  /// @name Backward
  /// With a shared batch, every rank gives the same gradient of the output.
  /// @{

  /// The gradient of combine's `rows`, from that of its output. It needs a free inbox. If `rows_gradient` is
  /// given, they arrive in that `[inbox_rows, width]` matrix of the caller's, which an autograd engine can
  /// keep.
  template <element U>
  inbox<std::remove_const_t<U>> combine_backward(const hmoe::plan& made, matrix_view<U> output_gradient,
                                                 std::optional<output_rows<U>> rows_gradient = {}) {
    return backward(made, {operation::combine_backward, output_gradient, rows_gradient})
        .template arrivals<std::remove_const_t<U>>();
  }

  /// For `weighting::output`: the gradient of combine's `rows`, and from those same rows the `[tokens, k]`
  /// gradient of the weights.
  template <element U>
  inbox<std::remove_const_t<U>> combine_backward(const hmoe::plan& made, matrix_view<U> output_gradient,
                                                 input_rows<U> rows, matrix_view<float> weights_gradient,
                                                 std::optional<output_rows<U>> rows_gradient = {}) {
    return backward(made,
                    {operation::combine_backward, output_gradient, rows_gradient, rows, weights_gradient})
        .template arrivals<std::remove_const_t<U>>();
  }

  /// The gradient of dispatch's tokens, from that of the inbox's rows.
  void dispatch_backward(const hmoe::plan& made, input_rows<T> rows_gradient,
                         matrix_view<T> tokens_gradient) {
    backward(made, {operation::dispatch_backward, tokens_gradient, rows_gradient});
  }

  /// For `weighting::input`: the weights' gradient, from the `tokens` that dispatch was given. It sends them
  /// again.
  void weights_backward(const hmoe::plan& made, input_rows<T> tokens, input_rows<T> rows_gradient,
                        matrix_view<float> weights_gradient) {
    backward(made,
             {operation::input_weights_backward, tokens, std::nullopt, rows_gradient, weights_gradient});
  }

  /// For `weighting::expert`: the weights' gradient, from that of `inbox::weights()`.
  void weights_backward(const hmoe::plan& made, vector_view<const float> row_gradients,
                        matrix_view<float> weights_gradient) {
    backward(made, {operation::expert_weights_backward,
                    {},
                    std::nullopt,
                    detail::as_row(row_gradients),
                    weights_gradient});
  }

  /// For a plan of `dispatch_tokens`: the weights' gradient, from the `[n, k]` one of
  /// `token_inbox::weights()`.
  template <class Float = const float>
    requires std::is_same_v<const Float, const float>
  void weights_backward(const hmoe::plan& made, matrix_view<Float> choice_gradients,
                        matrix_view<float> weights_gradient) {
    backward(made, {operation::token_weights_backward, {}, std::nullopt, choice_gradients, weights_gradient});
  }

  /// @}
  /// @name Split calls
  /// Each begins its namesake on a thread or stream of the dispatcher's own, and returns at once. The
  /// result's `wait` gives what the namesake would. They run in order, and any other collective call on the
  /// same transport first waits for them. They block if the transport allows no other thread, or on a GPU if
  /// they need the host. A call keeps alive the inbox that its rows lie in. On the host it may allocate on
  /// its own thread, so a memory resource of yours must be thread-safe.
  /// @{

  /// Begins the `dispatch` that takes a routing.
  template <detail::expert_id Id, detail::tokens_of<T> Tokens = plain_tokens>
  [[nodiscard]] pending<Executor, row_of<Tokens>> begin_dispatch(const basic_routing<Id>& chosen,
                                                                 const Tokens& tokens,
                                                                 const extras<Tokens>& also = {}) {
    return {engine(), send<path::direct>(chosen, tokens, also, true)};
  }

  /// Begins `dispatch_tokens`.
  template <detail::expert_id Id, detail::tokens_of<T> Tokens = plain_tokens>
  [[nodiscard]] pending<Executor, row_of<Tokens>, token_inbox<row_of<Tokens>>> begin_dispatch_tokens(
      const basic_routing<Id>& chosen, const Tokens& tokens, const extras<Tokens>& also = {}) {
    return {engine(), send<path::tokens>(chosen, tokens, also, true)};
  }

  /// Begins `dispatch_shared`.
  template <detail::expert_id Id, detail::tokens_of<T> Tokens = plain_tokens>
  [[nodiscard]] pending<Executor, row_of<Tokens>> begin_dispatch_shared(const basic_routing<Id>& chosen,
                                                                        const Tokens& tokens,
                                                                        const extras<Tokens>& also = {}) {
    return {engine(), send<path::shared>(chosen, tokens, also, true)};
  }

  /// Begins the `dispatch` that takes a plan.
  template <detail::tokens_of<T> Tokens = plain_tokens>
  [[nodiscard]] pending<Executor, row_of<Tokens>> begin_dispatch(const hmoe::plan& made, const Tokens& tokens,
                                                                 const extras<Tokens>& also = {}) {
    return {engine(), send(made, tokens, also, true)};
  }

  /// Begins `combine`.
  template <element U>
  [[nodiscard]] pending<Executor> begin_combine(const hmoe::plan& made, input_rows<U> rows,
                                                matrix_view<U> output, input_rows<U> addend = {},
                                                const sum_format<Executor>& between_nodes = {}) {
    return {engine(), sum(operation::combine, made, rows, output, addend, between_nodes, true)};
  }

  /// Begins `combine_tokens`.
  template <element U>
  [[nodiscard]] pending<Executor> begin_combine_tokens(const hmoe::plan& made, input_rows<U> sums,
                                                       matrix_view<U> output, input_rows<U> addend = {},
                                                       const sum_format<Executor>& between_nodes = {}) {
    return {engine(), sum(operation::combine_tokens, made, sums, output, addend, between_nodes, true)};
  }

  /// Begins the `combine_backward` that gives only the rows' gradient.
  template <element U>
  [[nodiscard]] pending<Executor, std::remove_const_t<U>> begin_combine_backward(
      const hmoe::plan& made, matrix_view<U> output_gradient,
      std::optional<output_rows<U>> rows_gradient = {}) {
    return {engine(), backward(made, {operation::combine_backward, output_gradient, rows_gradient}, true)};
  }

  /// Begins the `combine_backward` that gives the weights' gradient too.
  template <element U>
  [[nodiscard]] pending<Executor, std::remove_const_t<U>> begin_combine_backward(
      const hmoe::plan& made, matrix_view<U> output_gradient, input_rows<U> rows,
      matrix_view<float> weights_gradient, std::optional<output_rows<U>> rows_gradient = {}) {
    return {
        engine(),
        backward(made, {operation::combine_backward, output_gradient, rows_gradient, rows, weights_gradient},
                 true)};
  }

  /// Begins `dispatch_backward`.
  [[nodiscard]] pending<Executor> begin_dispatch_backward(const hmoe::plan& made, input_rows<T> rows_gradient,
                                                          matrix_view<T> tokens_gradient) {
    return {engine(), backward(made, {operation::dispatch_backward, tokens_gradient, rows_gradient}, true)};
  }

  /// @}
  /// @name Quantised rows
  /// All local, and ordered on the executor's stream. The rows have `hidden` values, and one of hmoe's
  /// formats. Rows of an inbox that was let go are refused.
  /// @{

  /// Writes each code times its scale to `[rows, hidden]`.
  template <element U>
  void decode(const coded_rows& rows, matrix_view<U> output) {
    engine()->decode(rows, output);
  }

  /// The size of `arrange_scales`' output. It refuses a layout that cannot hold the format's scales.
  std::int64_t arranged_bytes(const coded_rows& rows, scale_layout layout) const {
    return engine()->arranged_bytes(rows, layout);
  }

  /// Writes the rows' scales in the order that a matrix product reads. An inbox's rows that hold no token get
  /// 0.
  void arrange_scales(const coded_rows& rows, scale_layout layout, vector_view<std::byte> output) {
    engine()->arrange_scales(rows, layout, output);
  }

  /// @}
  /// @name Placement
  /// @{

  /// Local. The table that new plans use: `placement::even` at first.
  const hmoe::placement& placement() const { return engine()->placement(); }

  /// Local. The expert in each of this rank's slots.
  std::span<const std::int32_t> local_experts() const { return placement().experts_of(rank()); }

  /// Blocking. Later plans use this table; earlier ones keep theirs. A graph that plans with
  /// another table gives NaN, and `status()` says so.
  void set_placement(const hmoe::placement& where) { engine()->set_placement(where); }

  /// Fills each slot of `to` with its expert's row in `from`. The matrices have a row per slot of this rank,
  /// of any type and width. They may be the same memory if one table only adds slots after the other's.
  template <class U>
    requires std::is_trivially_copyable_v<U>
  void move_experts(const hmoe::placement& from, input_rows<U> from_rows, const hmoe::placement& to,
                    matrix_view<U> to_rows) {
    engine()->move_experts(from, from_rows, to, to_rows, false);
  }

  /// Fills each slot of `to` with the sum of its expert's rows over all its slots in `from`: the backward of
  /// `move_experts`.
  template <element U>
  void sum_replicas(const hmoe::placement& from, input_rows<U> from_rows, const hmoe::placement& to,
                    matrix_view<U> to_rows) {
    engine()->move_experts(from, from_rows, to, to_rows, true);
  }

  /// @}
  /// @name State
  /// All local.
  /// @{

  /// This rank's number, from 0.
  int rank() const { return engine()->rank(); }

  /// The number of ranks.
  int size() const { return topology().ranks(); }

  /// The node of each rank, as it was given or discovered.
  const hmoe::topology& topology() const { return engine()->nodes(); }

  /// The options that it was made with.
  const dispatcher_options& options() const { return engine()->options(); }

  /// The algorithm that each rank's own tokens follow on every path, and why.
  const algorithm_choice& chosen_algorithm() const { return engine()->chosen_algorithm(); }

  /// Why ranks of a node use messages rather than each other's memory; empty if they do not.
  const std::string& why_no_windows() const { return engine()->why_no_windows(); }

  /// The first bad id or overflow that fixed-size plans have met since the last call. It does not wait for
  /// the stream. Throws if the object is poisoned, or work on the GPU has timed out.
  std::optional<error> status() { return engine()->status(); }

  /// Blocks, with the deadline, until the stream is idle, and throws what `status()` then holds.
  void synchronize() { engine()->synchronize(); }

  /// Totals since construction. It allocates, and on a GPU waits for the stream. After a failure there, only
  /// `peers` is filled.
  dispatch_counters counters() { return engine()->counters(); }

  /// @}

  /// @private
  friend engine_type& engine_of(const dispatcher& moe) { return *moe.engine(); }

 private:
  const std::shared_ptr<engine_type>& engine() const {
    detail::require(engine_ != nullptr, "this dispatcher was moved from.");
    return engine_;
  }

  static detail::plan_call refusal(const std::string& cause, std::int64_t max_tokens) {
    return {.ids = {}, .weights = {}, .max_tokens = max_tokens, .refusal = &cause};
  }

  template <class Tokens>
  static auto coder_for() {
    if constexpr (std::is_same_v<Tokens, tokens_to_quantize<T>>)
      return engine_type::coder();
    else
      return nullptr;
  }

  template <path Which, class Id, class Tokens>
  detail::call_result send(const basic_routing<Id>& chosen, const Tokens& tokens, const extras<Tokens>& also,
                           bool split) {
    const detail::plan_call routed = detail::plan_call_of(chosen, also.tag_);
    const detail::row_call asked = detail::dispatch_of<T>(tokens, also.rows_);
    if constexpr (Which == path::shared)
      return engine()->dispatch_shared(routed, asked, split, coder_for<Tokens>());
    else
      return engine()->dispatch(Which, routed, asked, split, coder_for<Tokens>());
  }

  template <class Tokens>
  detail::call_result send(const hmoe::plan& made, const Tokens& tokens, const extras<Tokens>& also,
                           bool split) {
    return engine()->move(made, detail::dispatch_of<T>(tokens, also.rows_), split, coder_for<Tokens>());
  }

  detail::call_result backward(const hmoe::plan& made, const detail::row_call& asked, bool split = false) {
    return engine()->move_gradients(made, asked, split);
  }

  detail::call_result sum(operation what, const hmoe::plan& made, const detail::any_view& rows,
                          const detail::any_view& output, const detail::any_view& addend,
                          const sum_format<Executor>& between_nodes, bool split) {
    return engine()->move(made, {what, output, rows, addend, {}, {.format = between_nodes.format()}}, split,
                          between_nodes.coder_);
  }

  std::shared_ptr<engine_type> engine_;
};

/// Collective and blocking. Throws the same error on every rank if they disagree, or if any cannot allocate.
template <element T, executor Executor, transport Transport>
dispatcher<T, Executor> make_dispatcher(const Executor& exec, Transport& world,
                                        const dispatcher_options& options) {
  return {exec, world, options};
}

/// For one rank, which holds every expert and needs no transport.
template <element T, executor Executor>
dispatcher<T, Executor> make_dispatcher(const Executor& exec, const dispatcher_options& options) {
  return {exec, options};
}

}  // namespace hmoe

#ifndef HMOE_COMPILED
#include <hmoe/detail/host/dispatch_backend.hpp>
#endif
