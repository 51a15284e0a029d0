// One rank's tokens to their experts and back, forward and backward. The library moves and sums the rows on
// the executor; the experts' own arithmetic is on the host.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "replay/rank_router.hpp"

namespace hmoe::replay {

template <class Executor>
class rank_layer {
 public:
  rank_layer(const Executor& exec, bench::rank_context& context, const routing_case& input, share tokens,
             const dispatcher_options& options, dispatch_path path)
      : exec_(exec),
        context_(context),
        layer_(*input.layer),
        top_k_(input.top_k),
        path_(path),
        own_(tokens),
        held_(dispatched_by(context.rank(), context.size(), input.tokens, path)),
        x_(exec, rows_of(layer_.x, held_, layer_.hidden)),
        dy_(exec, layer_.dy ? rows_of(*layer_.dy, held_, layer_.hidden) : std::vector<float>()),
        sums_(exec, held_.size * layer_.hidden),
        weight_gradient_(exec, held_.size * top_k_),
        moe_(context.make_dispatcher<float>(exec, options)) {}

  void forward(const routing& choices, batch_results& results) {
    if (path_ == dispatch_path::tokens)
      forward_by_token(choices);
    else
      forward_by_choice(dispatch(choices, results));
    results.y = context_.gather(read(own_part(sums_, layer_.hidden)));
  }

  void backward(rank_router<Executor>& router, batch_results& results) {
    const swiglu_weights own = path_ == dispatch_path::tokens ? backward_by_token() : backward_by_choice();
    results.dx = context_.gather(read(own_part(sums_, layer_.hidden)));
    results.expert_gradients = {context_.gather(own.gate), context_.gather(own.up),
                                context_.gather(own.down)};
    // Summed over the whole batch in token order, so that its bits do not depend on the ranks.
    const std::vector<float> logits_gradient =
        context_.gather(router.backward(own_part(weight_gradient_, top_k_)));
    results.drouter = router_backward(layer_, logits_gradient, results.dx);
  }

 private:
  inbox<float> dispatch(const routing& choices, const batch_results& routed) {
    const matrix_view<const float> x = x_.matrix(layer_.hidden);
    if (path_ == dispatch_path::planned) return moe_.dispatch(moe_.plan(choices), x);
    if (path_ == dispatch_path::direct) return moe_.dispatch(choices, x);
    all_ids_ = {exec_, routed.ids};
    all_weights_ = {exec_, routed.weights};
    return moe_.dispatch_shared(routing{all_ids_.matrix(top_k_), all_weights_.matrix(top_k_)}, x);
  }

  void forward_by_choice(inbox<float> arrivals) {
    inbox_ = std::move(arrivals);
    plan_ = inbox_.plan();
    expert_inputs_ = read(inbox_.rows());
    run_experts(inbox_, [&](std::int32_t expert, matrix_view<const float> x, matrix_view<float> rows) {
      swiglu_forward(layer_, expert, x, rows);
    });
    moe_.combine(plan_, inbox_.rows(), sums_.matrix(layer_.hidden));
  }

  swiglu_weights backward_by_choice() {
    const inbox<float> gradient = moe_.combine_backward(plan_, dy_.matrix(layer_.hidden), inbox_.rows(),
                                                        weight_gradient_.matrix(top_k_));
    swiglu_weights own;
    run_experts(gradient, [&](std::int32_t expert, matrix_view<const float> x, matrix_view<float> rows) {
      swiglu_backward(layer_, expert, x, rows, own);
    });
    moe_.dispatch_backward(plan_, gradient.rows(), sums_.matrix(layer_.hidden));
    return own;
  }

  void forward_by_token(const routing& choices) {
    const token_inbox<float> got = moe_.dispatch_tokens(choices, x_.matrix(layer_.hidden));
    plan_ = got.plan();
    arrived_ = arrived_tokens{.experts = {plan_.local_experts().begin(), plan_.local_experts().end()},
                              .top_k = top_k_,
                              .rows = read(got.rows()),
                              .slots = read(got.slots()),
                              .weights = read(got.weights())};
    bench::upload(exec_, got.rows().data, weighted_swiglu_forward(layer_, arrived_));
    moe_.combine_tokens(plan_, got.rows(), sums_.matrix(layer_.hidden));
  }

  swiglu_weights backward_by_token() {
    const inbox<float> gradient = moe_.combine_backward(plan_, dy_.matrix(layer_.hidden));
    swiglu_weights own;
    const token_gradients found = weighted_swiglu_backward(layer_, arrived_, read(gradient.rows()), own);
    bench::upload(exec_, gradient.rows().data, found.rows);
    const bench::buffer<float> choice_gradients(exec_, found.weights);
    moe_.dispatch_backward(plan_, gradient.rows(), sums_.matrix(layer_.hidden));
    moe_.weights_backward(plan_, choice_gradients.matrix(top_k_), weight_gradient_.matrix(top_k_));
    moe_.synchronize();  // before `choice_gradients` goes
    return own;
  }

  matrix_view<float> own_part(const bench::buffer<float>& held, std::int64_t width) const {
    return held.matrix(width).slice(own_.first - held_.first, own_.size);
  }

  template <class T>
  std::vector<std::remove_const_t<T>> read(matrix_view<T> rows) {
    moe_.synchronize();
    return bench::download(exec_, vector_view{rows.data, rows.rows * rows.stride});
  }

  /// Lets `work(expert, its inputs, its rows)` overwrite the rows.
  template <class Work>
  void run_experts(const inbox<float>& arrivals, const Work& work) {
    std::vector<float> values = read(arrivals.rows());
    const rows_by_expert rows(plan_, matrix_view{values.data(), plan_.inbox_rows(), layer_.hidden});
    const rows_by_expert inputs(plan_, matrix_view{expert_inputs_.data(), plan_.inbox_rows(), layer_.hidden});
    for (std::int64_t slot = 0; slot < rows.size(); ++slot)
      work(rows[slot].expert, inputs[slot].rows, rows[slot].rows);
    bench::upload(exec_, arrivals.rows().data, values);
  }

  Executor exec_;
  bench::rank_context& context_;
  const layer_inputs& layer_;
  std::int64_t top_k_;
  dispatch_path path_;
  share own_;   // the tokens that this rank routes, and reports
  share held_;  // those that it gives the dispatcher
  bench::buffer<float> x_, dy_, sums_, weight_gradient_, all_weights_;
  bench::buffer<std::int32_t> all_ids_;
  dispatcher<float, Executor> moe_;
  plan plan_;
  inbox<float> inbox_;
  std::vector<float> expert_inputs_;
  arrived_tokens arrived_;
};

template <class Executor>
batch_results run_case(const Executor& exec, bench::rank_context& context, const routing_case& input,
                       summation order, dispatch_path path) {
  context.calibrate(exec);
  batch_results results;
  rank_router router(exec, context, input);
  try {
    router.forward(results);
  } catch (const error& mistake) {
    // The arrays were checked as they were read, so what the library refuses is a setting.
    if (mistake.code() != errc::invalid_argument) throw;
    bench::refuse(input.settings_file, ": ", bench::cause_of(mistake));
  }
  if (!input.layer) return results;

  const algorithm scheme = bench::algorithm_named(context.settings().algorithms.front());
  rank_layer layer(
      exec, context, input, router.tokens(),
      dispatcher_options_for(input, results, input.layer->hidden, order, path, context.exchange(scheme)),
      path);
  layer.forward(router.choices(), results);
  if (input.layer->dy) layer.backward(router, results);
  add_identity_experts(*input.layer, results);
  return results;
}

}  // namespace hmoe::replay
