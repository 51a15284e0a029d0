/// @file
/// Moves tokens to their experts and back.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <hmoe/core/executor.hpp>
#include <hmoe/dispatch/pending.hpp>

namespace hmoe {

/// A read-only matrix of `T`, as a parameter that takes no part in deducing `T`.
template <class T>
using input_rows = std::type_identity_t<matrix_view<const T>>;

/// What a dispatcher has done on one rank since construction.
struct dispatch_counters {
  std::int64_t choices = 0;                   ///< Of this rank's live tokens.
  std::int64_t dropped = 0;                   ///< Those among them with no expert.
  std::vector<std::int64_t> rows_received{};  ///< By source rank, over all plans.
  std::vector<peer_counters> peers{};
};

/// Plans, dispatches and combines tokens of type `T`, forward and backward.
///
/// Unless marked local, a call is collective: all ranks make the same calls in the same order, each from one
/// thread at a time. Views are in the executor's memory, and work is ordered on its stream. Misuse throws
/// before anything is written. Nothing allocates once the largest plans and messages have been seen. A
/// timeout or a backend failure poisons the object, and leaves NaN in the call's outputs.
template <element T, hmoe::executor Executor>
class dispatcher {
  using backend_type = typename Executor::backend_type;
  using request = detail::request<backend_type>;
  using motion = detail::transfer::motion;
  using operation = detail::operation;

 public:
  /// Blocking. The transport must outlive every call on the dispatcher.
  template <hmoe::transport Transport>
  dispatcher(const Executor& exec, Transport& world, const dispatcher_options& options)
      : core_(std::make_shared<detail::engine<backend_type>>(share_backend(exec), detail::erase(world),
                                                             options, detail::type_of<T>)) {}
  dispatcher(dispatcher&&) noexcept = default;
  dispatcher& operator=(dispatcher&&) noexcept = default;
  ~dispatcher() = default;

  /// @name Forward
  /// @{

  /// Agrees on where each choice goes. With exact sizes it blocks for one small read-back, and bad input or
  /// an overflow on any rank throws on all, leaving the object usable. With fixed sizes, bad ids and
  /// overflows go to `status()`; on a GPU, so do a peer's bad arguments and unequal tags.
  /// `tag` tells apart the layers that share a dispatcher: ranks that give different tags fail together.
  template <detail::expert_id Id>
  hmoe::plan plan(const basic_routing<Id>& chosen, std::uint32_t tag = 0) {
    return core()->make_plan([&] {
      detail::plan_input choices = detail::read_routing(*core(), chosen, 0);
      choices.tag = static_cast<std::int32_t>(tag);
      return choices;
    });
  }

  /// Stands in for `plan` on a rank whose own checks found its input bad. It throws `cause` as
  /// `errc::invalid_argument`, and the other ranks' `plan` fails as for a bad argument, with no wait for the
  /// deadline.
  void refuse_plan(const std::string& cause) {
    core()->make_plan([&]() -> detail::plan_input { throw error(errc::invalid_argument, cause); });
  }

  /// Sends `[tokens, hidden]` to the experts.
  inbox<T> dispatch(const hmoe::plan& made, input_rows<T> tokens) {
    return deliver<T>(outward(made, tokens));
  }

  /// As above, into the caller's `[inbox_rows, hidden]`, which a backward pass can keep. With windows it
  /// costs one more copy.
  void dispatch(const hmoe::plan& made, input_rows<T> tokens, matrix_view<T> rows) {
    perform(outward(made, tokens).rows("rows", rows));
  }

  /// Quantises to FP8 on the way out.
  inbox<float8_e4m3> dispatch_fp8(const hmoe::plan& made, input_rows<T> tokens) {
    return deliver<float8_e4m3>(outward(made, tokens).quantize());
  }

  /// Sends rows that are already quantised, with their `[tokens, fp8_scales(hidden)]` scales.
  inbox<float8_e4m3> dispatch_fp8(const hmoe::plan& made, matrix_view<const float8_e4m3> codes,
                                  matrix_view<const float> scales) {
    return deliver<float8_e4m3>(ask(operation::dispatch, motion::outward, made).quantized(codes, scales));
  }

  /// `output[t]` becomes the weighted sum of token t's `rows`, plus `addend[t]` if given, which may be
  /// `output` itself. `rows` are in the inbox's order, of any type and width up to `max_row_bytes`. With
  /// windows, rows that are not an inbox's cost one more copy. Another plan's inbox is refused, as is one
  /// that was let go.
  template <element U>
  void combine(const hmoe::plan& made, input_rows<U> rows, matrix_view<U> output, input_rows<U> addend = {}) {
    perform(back(made, rows, output).addend(addend));
  }

  /// Local. An inbox whose rows are not yet written, for experts' output that combine should read in place.
  template <element U = T>
  inbox<U> lease(const hmoe::plan& made, std::int64_t width) {
    ask(operation::combine, motion::back, made).check_width("the lease", width, sizeof(U));
    const detail::lease buffer = core()->inboxes(storage_of(made)).take(&storage_of(made));
    return {made, buffer, {reinterpret_cast<U*>(buffer->rows), made.inbox_rows(), width}};
  }

  /// @}
  /// @name Backward
  /// @{

  /// The gradient of combine's `rows`, from that of its output.
  template <element U>
  inbox<std::remove_const_t<U>> combine_backward(const hmoe::plan& made, matrix_view<U> output_gradient) {
    return deliver<std::remove_const_t<U>>(gradient_out(made, output_gradient));
  }

  /// As above, and the `[tokens, k]` gradient of the weights, from the `rows` that combine was given. For
  /// `weighting::output`.
  template <element U>
  inbox<std::remove_const_t<U>> combine_backward(const hmoe::plan& made, matrix_view<U> output_gradient,
                                                 input_rows<U> rows, matrix_view<float> weights_gradient) {
    return deliver<std::remove_const_t<U>>(gradient_out(made, output_gradient, rows, weights_gradient));
  }

  /// As the two above, into the caller's `[inbox_rows, width]`, which an autograd engine can keep. With
  /// windows it costs one more copy.
  template <element U>
  void combine_backward(const hmoe::plan& made, input_rows<U> output_gradient, matrix_view<U> rows_gradient) {
    perform(gradient_out(made, output_gradient).rows("rows_gradient", rows_gradient));
  }

  template <element U>
  void combine_backward(const hmoe::plan& made, input_rows<U> output_gradient, input_rows<U> rows,
                        matrix_view<float> weights_gradient, matrix_view<U> rows_gradient) {
    perform(gradient_out(made, output_gradient, rows, weights_gradient).rows("rows_gradient", rows_gradient));
  }

  /// The gradient of dispatch's tokens, from that of the inbox's rows.
  void dispatch_backward(const hmoe::plan& made, input_rows<T> rows_gradient,
                         matrix_view<T> tokens_gradient) {
    perform(gradient_back(made, rows_gradient, tokens_gradient));
  }

  /// For `weighting::input`: the weights' gradient, from the `tokens` that dispatch was given. It sends them
  /// again.
  void weights_backward(const hmoe::plan& made, input_rows<T> tokens, input_rows<T> rows_gradient,
                        matrix_view<float> weights_gradient) {
    perform(ask(operation::dispatch_backward, motion::outward, made)
                .tokens("tokens", tokens, options().hidden)
                .weighted_if(weighting::input)
                .weights_gradient(weights_gradient, weighting::input,
                                  "this form of weights_backward is for weighting::input.")
                .saved_rows("rows_gradient", rows_gradient));
  }

  /// For `weighting::expert`: the weights' gradient, from that of `inbox::weights()`.
  void weights_backward(const hmoe::plan& made, vector_view<const float> row_gradients,
                        matrix_view<float> weights_gradient) {
    perform(ask(operation::dispatch_backward, motion::values_back, made)
                .row_gradients(row_gradients)
                .weights_gradient(weights_gradient, weighting::expert,
                                  "this form of weights_backward is for weighting::expert."));
  }

  /// @}
  /// @name Split calls
  /// Each begins its namesake on a thread or stream of the dispatcher's own, and returns at once. They run in
  /// order, and any other collective call on the same transport first waits for them. They block if the
  /// transport allows no other thread, or on a GPU if its messages need the host.
  /// @{

  [[nodiscard]] pending<Executor, T> begin_dispatch(const hmoe::plan& made, input_rows<T> tokens) {
    return {core(), outward(made, tokens).with_buffer()};
  }

  [[nodiscard]] pending<Executor, float8_e4m3> begin_dispatch_fp8(const hmoe::plan& made,
                                                                  input_rows<T> tokens) {
    return {core(), outward(made, tokens).quantize().with_buffer()};
  }

  template <element U>
  [[nodiscard]] pending<Executor> begin_combine(const hmoe::plan& made, input_rows<U> rows,
                                                matrix_view<U> output, input_rows<U> addend = {}) {
    return {core(), back(made, rows, output).addend(addend).with_buffer()};
  }

  template <element U>
  [[nodiscard]] pending<Executor, std::remove_const_t<U>> begin_combine_backward(
      const hmoe::plan& made, matrix_view<U> output_gradient) {
    return {core(), gradient_out(made, output_gradient).with_buffer()};
  }

  template <element U>
  [[nodiscard]] pending<Executor, std::remove_const_t<U>> begin_combine_backward(
      const hmoe::plan& made, matrix_view<U> output_gradient, input_rows<U> rows,
      matrix_view<float> weights_gradient) {
    return {core(), gradient_out(made, output_gradient, rows, weights_gradient).with_buffer()};
  }

  [[nodiscard]] pending<Executor> begin_dispatch_backward(const hmoe::plan& made, input_rows<T> rows_gradient,
                                                          matrix_view<T> tokens_gradient) {
    return {core(), gradient_back(made, rows_gradient, tokens_gradient).with_buffer()};
  }

  /// @}
  /// @name Placement
  /// @{

  /// Local. `placement::even` at first.
  const hmoe::placement& placement() const { return core()->plans().current_placement(); }

  /// Local. The expert in each of this rank's slots.
  std::span<const std::int32_t> local_experts() const { return placement().experts_of(rank()); }

  /// Blocking. Later plans use this table; earlier ones keep theirs. A graph that plans with
  /// another table gives NaN, and `status()` says so.
  void set_placement(const hmoe::placement& where) { core()->set_placement(where); }

  /// Fills each slot of `to` with its expert's row in `from`. The matrices have a row per slot of this rank,
  /// of any type and width. They may be the same memory if one table only adds slots after the other's.
  template <class U>
    requires std::is_trivially_copyable_v<U>
  void move_experts(const hmoe::placement& from, input_rows<U> from_rows, const hmoe::placement& to,
                    matrix_view<U> to_rows) {
    core()->move_experts(slots("from_rows", from, from_rows, to_rows.columns),
                         slots("to_rows", to, to_rows, to_rows.columns), std::nullopt);
  }

  /// As above, with the sum of the expert's rows over all its slots in `from`: the backward of
  /// `move_experts`.
  template <element U>
  void sum_replicas(const hmoe::placement& from, input_rows<U> from_rows, const hmoe::placement& to,
                    matrix_view<U> to_rows) {
    core()->move_experts(slots("from_rows", from, from_rows, to_rows.columns),
                         slots("to_rows", to, to_rows, to_rows.columns), detail::type_of<U>);
  }

  /// @}
  /// @name State
  /// All local.
  /// @{

  int rank() const { return core()->context().rank(); }
  int size() const { return core()->context().size(); }
  const hmoe::topology& topology() const { return core()->context().nodes(); }
  const dispatcher_options& options() const { return core()->shape().options; }
  /// The algorithm that tokens follow, and why.
  const algorithm_choice& chosen_algorithm() const { return core()->shape().choice; }
  /// Why ranks of a node use messages rather than each other's memory; empty if they do not.
  const std::string& why_no_windows() const { return core()->why_no_windows(); }

  /// The first bad id or overflow that fixed-size plans have met since the last call. It does not wait for
  /// the stream. Throws if the object is poisoned, or work on the GPU has timed out.
  std::optional<error> status() {
    (backend_type::is_host ? core()->ranks() : core()->context()).check_usable();
    return core()->plans().take_status();
  }

  /// Blocks, with the deadline, until the stream is idle, and throws what `status()` then holds.
  void synchronize() {
    core()->ranks().check_usable();
    core()->ranks().wait_for_stream(core()->backend());
    if (const std::optional<error> problem = status()) throw error(*problem);
  }

  /// Allocates, and on a GPU waits for the stream. After a failure there, only `peers` is filled.
  dispatch_counters counters() {
    dispatch_counters all{.rows_received = std::vector<std::int64_t>(size()),
                          .peers = core()->ranks().counters()};
    if (!backend_type::is_host && core()->ranks().peers().poisoned()) return all;
    detail::choice_tally tally;
    core()->ranks().wait_for_stream(core()->backend());
    core()->backend().copy(&tally, core()->plans().state().tally, sizeof tally);
    core()->backend().copy(all.rows_received.data(), core()->plans().state().rows_received,
                           size() * std::int64_t{sizeof(std::int64_t)});
    core()->backend().synchronize();
    all.choices = tally.choices;
    all.dropped = tally.dropped;
    return all;
  }

  /// @}

  /// @private
  friend detail::engine<backend_type>& engine_of(const dispatcher& moe) { return *moe.core(); }

 private:
  const std::shared_ptr<detail::engine<backend_type>>& core() const {
    detail::require(core_ != nullptr, "this dispatcher was moved from.");
    return core_;
  }

  request ask(operation what, motion way, const hmoe::plan& made) const { return {*core(), what, way, made}; }

  request outward(const hmoe::plan& made, matrix_view<const T> tokens) const {
    return ask(operation::dispatch, motion::outward, made)
        .tokens("tokens", tokens, options().hidden)
        .weighted_if(weighting::input);
  }
  template <class U>
  request back(const hmoe::plan& made, matrix_view<const U> rows, matrix_view<U> output) const {
    return ask(operation::combine, motion::back, made)
        .tokens("output", output, output.columns)
        .rows("rows", rows)
        .weighted_if(weighting::output);
  }
  template <class U>
  request gradient_out(const hmoe::plan& made, matrix_view<U> gradient) const {
    return ask(operation::combine_backward, motion::outward, made)
        .tokens("output_gradient", gradient, gradient.columns)
        .weighted_if(weighting::output);
  }
  template <class U>
  request gradient_out(const hmoe::plan& made, matrix_view<U> gradient, input_rows<U> rows,
                       matrix_view<float> weights_gradient) const {
    return gradient_out(made, gradient)
        .weights_gradient(
            weights_gradient, weighting::output,
            "combine_backward gives the weights' gradient only for weighting::output; use weights_backward.")
        .saved_rows("rows", rows);
  }
  request gradient_back(const hmoe::plan& made, matrix_view<const T> rows, matrix_view<T> tokens) const {
    return ask(operation::dispatch_backward, motion::back, made)
        .tokens("tokens_gradient", tokens, options().hidden)
        .rows("rows_gradient", rows)
        .weighted_if(weighting::input);
  }

  void perform(request asked) { core()->perform(asked.with_buffer().job()); }
  template <class U>
  inbox<U> deliver(request asked) {
    core()->perform(asked.with_buffer().job());
    return asked.template arrivals<U>();
  }

  template <class U>
  detail::slot_rows slots(const char* name, const hmoe::placement& where, matrix_view<U> rows,
                          std::int64_t width) const {
    core()->check_placement("a placement", where);
    detail::check_view(core()->backend(), name, rows, std::ssize(where.experts_of(rank())), width);
    core()->check_memory(name, detail::bytes_of(rows));
    return {where, detail::bytes_of(rows)};
  }

  std::shared_ptr<detail::engine<backend_type>> core_;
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
  return {exec, detail::single_rank_transport::get(), options};
}

}  // namespace hmoe
