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
#include <hmoe/detail/dispatch/engine.hpp>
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

  /// @name Forward
  /// @{

  /// Agrees on where each choice goes. With exact sizes it blocks for one small read-back, and bad input or
  /// an overflow on any rank throws on all, leaving the object usable. With fixed sizes, bad ids and
  /// overflows go to `status()`; on a GPU, so do a peer's bad arguments and unequal tags.
  /// `tag` tells apart the layers that share a dispatcher: ranks that give different tags fail together.
  template <detail::expert_id Id>
  hmoe::plan plan(const basic_routing<Id>& chosen, std::uint32_t tag = 0) {
    return engine()->plan({chosen.ids, chosen.weights, chosen.live_tokens, tag});
  }

  /// Stands in for `plan` on a rank whose own checks found its input bad. It throws `cause` as
  /// `errc::invalid_argument`, and the other ranks' `plan` fails as for a bad argument, with no wait for the
  /// deadline.
  void refuse_plan(const std::string& cause) { engine()->refuse_plan(cause); }

  /// Sends `[tokens, hidden]` to the experts, and gives the rows that arrive here. It needs a free inbox.
  inbox<T> dispatch(const hmoe::plan& made, input_rows<T> tokens) {
    return deliver<T>(made, {operation::dispatch, tokens});
  }

  /// As above, into the caller's `[inbox_rows, hidden]`, which a backward pass can keep. With windows it
  /// costs one more copy.
  void dispatch(const hmoe::plan& made, input_rows<T> tokens, matrix_view<T> rows) {
    engine()->perform(made, {operation::dispatch, tokens, rows});
  }

  /// As `dispatch`, for `quantize(tokens, format)`, which is done on the way out, or for `coded_rows`, which
  /// travel as they are. The inbox's `coded()` gives what arrives. It refuses `weighting::input`.
  template <detail::coded_tokens<T> Coded>
  coded_inbox dispatch(const hmoe::plan& made, const Coded& tokens) {
    return deliver<std::byte>(made, detail::dispatch_of(tokens));
  }

  /// As above, in `row_format::fp8`, and with typed views of the codes and scales.
  inbox<float8_e4m3> dispatch_fp8(const hmoe::plan& made, input_rows<T> tokens) {
    return deliver<float8_e4m3>(made, detail::dispatch_of(quantize(tokens, row_format::fp8)));
  }

  /// Sends rows that are already quantised, with their `[tokens, fp8_scales(hidden)]` scales.
  inbox<float8_e4m3> dispatch_fp8(const hmoe::plan& made, matrix_view<const float8_e4m3> codes,
                                  matrix_view<const float> scales) {
    return deliver<float8_e4m3>(made, detail::dispatch_of(codes, scales));
  }

  /// `output[t]` becomes the weighted sum of token t's `rows`, plus `addend[t]` if given, which may be
  /// `output` itself. `rows` are in the inbox's order, of any type and width up to `max_row_bytes`. With
  /// windows, rows that are not an inbox's cost one more copy. Another plan's inbox is refused, as is one
  /// that was let go. With a format for `between_nodes`, the partial sums that cross the network are
  /// quantised.
  template <element U>
  void combine(const hmoe::plan& made, input_rows<U> rows, matrix_view<U> output, input_rows<U> addend = {},
               row_format between_nodes = row_format::none) {
    engine()->perform(made, {operation::combine, output, rows, addend, {}, {.format = between_nodes}});
  }

  /// Local. An inbox whose rows are not yet written, for experts' output that combine should read in place.
  template <element U = T>
  inbox<U> lease(const hmoe::plan& made, std::int64_t width) {
    return engine()->lease(made, width, sizeof(U)).template arrivals<U>();
  }

  /// @}
  /// @name Decoding
  /// These make their plan on the way, which suits a few tokens a step. The plan serves every other call. The
  /// first call of a kind allocates its buffers, so it cannot be captured in a graph. docs/decoding.md
  /// compares them.
  /// @{

  /// Plans and dispatches in one trip. The inbox is that of the planned path, and has the plan. Bad input and
  /// unequal tags fail as in `plan`. Only the receiver knows of an overflow, so that comes with the next call
  /// that brings rows back.
  template <detail::expert_id Id>
  inbox<T> dispatch(const basic_routing<Id>& chosen, input_rows<T> tokens, std::uint32_t tag = 0) {
    return start(path::direct, chosen, tag, {operation::dispatch, tokens}, false).template arrivals<T>();
  }

  /// As above, for `quantize(...)` or `coded_rows`.
  template <detail::expert_id Id, detail::coded_tokens<T> Coded>
  coded_inbox dispatch(const basic_routing<Id>& chosen, const Coded& tokens, std::uint32_t tag = 0) {
    return start(path::direct, chosen, tag, detail::dispatch_of(tokens), false)
        .template arrivals<std::byte>();
  }

  /// As the planned `dispatch_fp8`, with a routing.
  template <detail::expert_id Id>
  inbox<float8_e4m3> dispatch_fp8(const basic_routing<Id>& chosen, input_rows<T> tokens,
                                  std::uint32_t tag = 0) {
    return start(path::direct, chosen, tag, detail::dispatch_of(quantize(tokens, row_format::fp8)), false)
        .template arrivals<float8_e4m3>();
  }

  /// As above, for rows that are already quantised.
  template <detail::expert_id Id>
  inbox<float8_e4m3> dispatch_fp8(const basic_routing<Id>& chosen, matrix_view<const float8_e4m3> codes,
                                  matrix_view<const float> scales, std::uint32_t tag = 0) {
    return start(path::direct, chosen, tag, detail::dispatch_of(codes, scales), false)
        .template arrivals<float8_e4m3>();
  }

  /// As `refuse_plan`, where the other ranks make the unquantised call of the path `which`: `direct` or
  /// `tokens`.
  void refuse_dispatch(const std::string& cause, dispatch_path which = dispatch_path::direct) {
    engine()->refuse_dispatch(which, cause, {operation::dispatch, matrix_view<const T>{}});
  }

  /// As above, where they send rows of the format, or the widths, of `like`. Its rows are not read.
  template <detail::coded_tokens<T> Coded>
  void refuse_dispatch(const std::string& cause, const Coded& like,
                       dispatch_path which = dispatch_path::direct) {
    engine()->refuse_dispatch(which, cause, detail::dispatch_of(like));
  }

  /// As the `dispatch` that takes a routing, but gives a row for each token, with its choices beside it. The
  /// experts apply the weights, so it refuses `weighting::input`.
  template <detail::expert_id Id>
  token_inbox<T> dispatch_tokens(const basic_routing<Id>& chosen, input_rows<T> tokens,
                                 std::uint32_t tag = 0) {
    return token_inbox<T>(
        start(path::tokens, chosen, tag, {operation::dispatch, tokens}, false).template arrivals<T>());
  }

  /// As above, for `quantize(...)` or `coded_rows`.
  template <detail::expert_id Id, detail::coded_tokens<T> Coded>
  token_inbox<std::byte> dispatch_tokens(const basic_routing<Id>& chosen, const Coded& tokens,
                                         std::uint32_t tag = 0) {
    return token_inbox<std::byte>(
        start(path::tokens, chosen, tag, detail::dispatch_of(tokens), false).template arrivals<std::byte>());
  }

  /// `output[t]` becomes the sum of token t's rows of `sums` on all ranks, plus `addend[t]` if given. `sums`
  /// has the order of `token_inbox::rows()`, and the weights already applied. It refuses
  /// `summation::by_choice`.
  template <element U>
  void combine_tokens(const hmoe::plan& made, input_rows<U> sums, matrix_view<U> output,
                      input_rows<U> addend = {}, row_format between_nodes = row_format::none) {
    engine()->perform(made, {operation::combine_tokens, output, sums, addend, {}, {.format = between_nodes}});
  }

  /// For ranks that all hold the same tokens and routing: each takes the rows of its own experts, and nothing
  /// is sent. `combine` then gives every rank the whole output, with the same bits. A bad argument throws at
  /// once, on its own rank. Bad ids, an overflow, and routings or tags that differ fail that `combine`, on
  /// all ranks.
  template <detail::expert_id Id>
  inbox<T> dispatch_shared(const basic_routing<Id>& chosen, input_rows<T> tokens, std::uint32_t tag = 0) {
    return start(path::shared, chosen, tag, {operation::dispatch, tokens}, false).template arrivals<T>();
  }

  /// As above, for `quantize(...)` or `coded_rows`.
  template <detail::expert_id Id, detail::coded_tokens<T> Coded>
  coded_inbox dispatch_shared(const basic_routing<Id>& chosen, const Coded& tokens, std::uint32_t tag = 0) {
    return start(path::shared, chosen, tag, detail::dispatch_of(tokens), false)
        .template arrivals<std::byte>();
  }

  /// @}
  /// @name Backward
  /// @{

  /// The gradient of combine's `rows`, from that of its output. It needs a free inbox.
  template <element U>
  inbox<std::remove_const_t<U>> combine_backward(const hmoe::plan& made, matrix_view<U> output_gradient) {
    return deliver<std::remove_const_t<U>>(made, {operation::combine_backward, output_gradient});
  }

  /// As above, and the `[tokens, k]` gradient of the weights, from the `rows` that combine was given. For
  /// `weighting::output`.
  template <element U>
  inbox<std::remove_const_t<U>> combine_backward(const hmoe::plan& made, matrix_view<U> output_gradient,
                                                 input_rows<U> rows, matrix_view<float> weights_gradient) {
    return deliver<std::remove_const_t<U>>(
        made, {operation::combine_backward, output_gradient, std::nullopt, rows, weights_gradient});
  }

  /// The gradient of combine's `rows`, into the caller's `[inbox_rows, width]`, which an autograd engine can
  /// keep. With windows it costs one more copy.
  template <element U>
  void combine_backward(const hmoe::plan& made, input_rows<U> output_gradient, matrix_view<U> rows_gradient) {
    engine()->perform(made, {operation::combine_backward, output_gradient, rows_gradient});
  }

  /// As above, and the `[tokens, k]` gradient of the weights, from the `rows` that combine was given. For
  /// `weighting::output`.
  template <element U>
  void combine_backward(const hmoe::plan& made, input_rows<U> output_gradient, input_rows<U> rows,
                        matrix_view<float> weights_gradient, matrix_view<U> rows_gradient) {
    engine()->perform(made,
                      {operation::combine_backward, output_gradient, rows_gradient, rows, weights_gradient});
  }

  /// The gradient of dispatch's tokens, from that of the inbox's rows.
  void dispatch_backward(const hmoe::plan& made, input_rows<T> rows_gradient,
                         matrix_view<T> tokens_gradient) {
    engine()->perform(made, {operation::dispatch_backward, tokens_gradient, rows_gradient});
  }

  /// For `weighting::input`: the weights' gradient, from the `tokens` that dispatch was given. It sends them
  /// again.
  void weights_backward(const hmoe::plan& made, input_rows<T> tokens, input_rows<T> rows_gradient,
                        matrix_view<float> weights_gradient) {
    engine()->perform(
        made, {operation::input_weights_backward, tokens, std::nullopt, rows_gradient, weights_gradient});
  }

  /// For `weighting::expert`: the weights' gradient, from that of `inbox::weights()`.
  void weights_backward(const hmoe::plan& made, vector_view<const float> row_gradients,
                        matrix_view<float> weights_gradient) {
    engine()->perform(made, {operation::expert_weights_backward,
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
    engine()->perform(
        made, {operation::token_weights_backward, {}, std::nullopt, choice_gradients, weights_gradient});
  }

  /// @}
  /// @name Split calls
  /// Each begins its namesake on a thread or stream of the dispatcher's own, and returns at once. They run in
  /// order, and any other collective call on the same transport first waits for them. They block if the
  /// transport allows no other thread, or on a GPU if its messages need the host.
  /// @{

  /// Begins `dispatch`. The result's `wait` gives the inbox.
  [[nodiscard]] pending<Executor, T> begin_dispatch(const hmoe::plan& made, input_rows<T> tokens) {
    return {engine(), made, {operation::dispatch, tokens}};
  }

  /// As above, for `quantize(...)` or `coded_rows`.
  template <detail::coded_tokens<T> Coded>
  [[nodiscard]] pending<Executor, std::byte> begin_dispatch(const hmoe::plan& made, const Coded& tokens) {
    return {engine(), made, detail::dispatch_of(tokens)};
  }

  /// Begins the `dispatch_fp8` that quantises. The result's `wait` gives the inbox.
  [[nodiscard]] pending<Executor, float8_e4m3> begin_dispatch_fp8(const hmoe::plan& made,
                                                                  input_rows<T> tokens) {
    return {engine(), made, detail::dispatch_of(quantize(tokens, row_format::fp8))};
  }

  /// Begins the `dispatch` that takes a routing. The result's `wait` gives the inbox.
  template <detail::expert_id Id>
  [[nodiscard]] pending<Executor, T> begin_dispatch(const basic_routing<Id>& chosen, input_rows<T> tokens,
                                                    std::uint32_t tag = 0) {
    return {engine(), start(path::direct, chosen, tag, {operation::dispatch, tokens}, true)};
  }

  /// As above, for `quantize(...)` or `coded_rows`.
  template <detail::expert_id Id, detail::coded_tokens<T> Coded>
  [[nodiscard]] pending<Executor, std::byte> begin_dispatch(const basic_routing<Id>& chosen,
                                                            const Coded& tokens, std::uint32_t tag = 0) {
    return {engine(), start(path::direct, chosen, tag, detail::dispatch_of(tokens), true)};
  }

  /// Begins the `dispatch_fp8` that takes a routing and quantises. The result's `wait` gives the inbox.
  template <detail::expert_id Id>
  [[nodiscard]] pending<Executor, float8_e4m3> begin_dispatch_fp8(const basic_routing<Id>& chosen,
                                                                  input_rows<T> tokens,
                                                                  std::uint32_t tag = 0) {
    return {engine(),
            start(path::direct, chosen, tag, detail::dispatch_of(quantize(tokens, row_format::fp8)), true)};
  }

  /// Begins the `dispatch_tokens` that takes a routing. The result's `wait` gives the inbox.
  template <detail::expert_id Id>
  [[nodiscard]] pending<Executor, T, token_inbox<T>> begin_dispatch_tokens(const basic_routing<Id>& chosen,
                                                                           input_rows<T> tokens,
                                                                           std::uint32_t tag = 0) {
    return {engine(), start(path::tokens, chosen, tag, {operation::dispatch, tokens}, true)};
  }

  /// As above, for `quantize(...)` or `coded_rows`.
  template <detail::expert_id Id, detail::coded_tokens<T> Coded>
  [[nodiscard]] pending<Executor, std::byte, token_inbox<std::byte>> begin_dispatch_tokens(
      const basic_routing<Id>& chosen, const Coded& tokens, std::uint32_t tag = 0) {
    return {engine(), start(path::tokens, chosen, tag, detail::dispatch_of(tokens), true)};
  }

  /// Begins the `dispatch_shared` that takes a routing. The result's `wait` gives the inbox.
  template <detail::expert_id Id>
  [[nodiscard]] pending<Executor, T> begin_dispatch_shared(const basic_routing<Id>& chosen,
                                                           input_rows<T> tokens, std::uint32_t tag = 0) {
    return {engine(), start(path::shared, chosen, tag, {operation::dispatch, tokens}, true)};
  }

  /// As above, for `quantize(...)` or `coded_rows`.
  template <detail::expert_id Id, detail::coded_tokens<T> Coded>
  [[nodiscard]] pending<Executor, std::byte> begin_dispatch_shared(const basic_routing<Id>& chosen,
                                                                   const Coded& tokens,
                                                                   std::uint32_t tag = 0) {
    return {engine(), start(path::shared, chosen, tag, detail::dispatch_of(tokens), true)};
  }

  /// Begins `combine_tokens`. If `sums` lie in an inbox, the call keeps it alive.
  template <element U>
  [[nodiscard]] pending<Executor> begin_combine_tokens(const hmoe::plan& made, input_rows<U> sums,
                                                       matrix_view<U> output, input_rows<U> addend = {},
                                                       row_format between_nodes = row_format::none) {
    return {engine(), made, {operation::combine_tokens, output, sums, addend, {}, {.format = between_nodes}}};
  }

  /// Begins `combine`. If `rows` lie in an inbox, the call keeps it alive.
  template <element U>
  [[nodiscard]] pending<Executor> begin_combine(const hmoe::plan& made, input_rows<U> rows,
                                                matrix_view<U> output, input_rows<U> addend = {},
                                                row_format between_nodes = row_format::none) {
    return {engine(), made, {operation::combine, output, rows, addend, {}, {.format = between_nodes}}};
  }

  /// Begins `combine_backward`. The result's `wait` gives the inbox of gradients.
  template <element U>
  [[nodiscard]] pending<Executor, std::remove_const_t<U>> begin_combine_backward(
      const hmoe::plan& made, matrix_view<U> output_gradient) {
    return {engine(), made, {operation::combine_backward, output_gradient}};
  }

  /// As above, with the weights' gradient.
  template <element U>
  [[nodiscard]] pending<Executor, std::remove_const_t<U>> begin_combine_backward(
      const hmoe::plan& made, matrix_view<U> output_gradient, input_rows<U> rows,
      matrix_view<float> weights_gradient) {
    return {
        engine(), made, {operation::combine_backward, output_gradient, std::nullopt, rows, weights_gradient}};
  }

  /// Begins `dispatch_backward`. If `rows_gradient` lies in an inbox, the call keeps it alive.
  [[nodiscard]] pending<Executor> begin_dispatch_backward(const hmoe::plan& made, input_rows<T> rows_gradient,
                                                          matrix_view<T> tokens_gradient) {
    return {engine(), made, {operation::dispatch_backward, tokens_gradient, rows_gradient}};
  }

  /// @}
  /// @name Quantised rows
  /// All local, and ordered on the executor's stream. The rows have `hidden` values, and one of hmoe's
  /// formats.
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

  /// Writes the rows' scales in the order that a matrix product reads.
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

  /// As above, with the sum of the expert's rows over all its slots in `from`: the backward of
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
  int size() const { return engine()->size(); }

  /// The node of each rank, as it was given or discovered.
  const hmoe::topology& topology() const { return engine()->nodes(); }

  /// The options that it was made with.
  const dispatcher_options& options() const { return engine()->options(); }

  /// The algorithm that tokens follow, and why.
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

  template <class U>
  inbox<U> deliver(const hmoe::plan& made, const detail::row_call& asked) {
    return engine()->perform(made, asked).template arrivals<U>();
  }

  template <class Id>
  detail::call_result start(path which, const basic_routing<Id>& chosen, std::uint32_t tag,
                            const detail::row_call& asked, bool split) {
    return engine()->dispatch(which, {chosen.ids, chosen.weights, chosen.live_tokens, tag}, asked, split);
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
