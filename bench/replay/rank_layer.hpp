// One rank's tokens to their experts and back, forward and backward. The library moves and sums the rows on
// the executor; the experts' own arithmetic is on the host.
#pragma once

#include <cstdint>
#include <vector>

#include "replay/rank_router.hpp"

namespace hmoe::replay {

template <class Executor>
class rank_layer {
 public:
  rank_layer(const Executor& exec, bench::rank_context& context, const routing_case& input, share tokens,
             const dispatcher_options& options)
      : exec_(exec),
        context_(context),
        layer_(*input.layer),
        top_k_(input.top_k),
        x_(exec, rows_of(layer_.x, tokens, layer_.hidden)),
        dy_(exec, layer_.dy ? rows_of(*layer_.dy, tokens, layer_.hidden) : std::vector<float>()),
        sums_(exec, tokens.size * layer_.hidden),
        weight_gradient_(exec, tokens.size * top_k_),
        moe_(context.make_dispatcher<float>(exec, options)) {}

  void forward(const routing& choices, batch_results& results) {
    plan_ = moe_.plan(choices);
    inbox_ = moe_.dispatch(plan_, x_.matrix(layer_.hidden));
    expert_inputs_ = read(inbox_.rows());
    run_experts(inbox_, [&](std::int32_t expert, matrix_view<const float> x, matrix_view<float> rows) {
      swiglu_forward(layer_, expert, x, rows);
    });
    moe_.combine(plan_, inbox_.rows(), sums_.matrix(layer_.hidden));
    results.y = context_.gather(read(sums_.matrix(layer_.hidden)));
  }

  void backward(rank_router<Executor>& router, batch_results& results) {
    const inbox<float> gradient = moe_.combine_backward(plan_, dy_.matrix(layer_.hidden), inbox_.rows(),
                                                        weight_gradient_.matrix(top_k_));
    swiglu_weights own;
    run_experts(gradient, [&](std::int32_t expert, matrix_view<const float> x, matrix_view<float> rows) {
      swiglu_backward(layer_, expert, x, rows, own);
    });
    moe_.dispatch_backward(plan_, gradient.rows(), sums_.matrix(layer_.hidden));
    results.dx = context_.gather(read(sums_.matrix(layer_.hidden)));
    results.expert_gradients = {context_.gather(own.gate), context_.gather(own.up),
                                context_.gather(own.down)};
    // Summed over the whole batch in token order, so that its bits do not depend on the ranks.
    const std::vector<float> logits_gradient =
        context_.gather(router.backward(weight_gradient_.matrix(top_k_)));
    results.drouter = router_backward(layer_, logits_gradient, results.dx);
  }

 private:
  std::vector<float> read(matrix_view<float> rows) {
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
  bench::buffer<float> x_, dy_, sums_, weight_gradient_;
  dispatcher<float, Executor> moe_;
  plan plan_;
  inbox<float> inbox_;
  std::vector<float> expert_inputs_;
};

template <class Executor>
batch_results run_case(const Executor& exec, bench::rank_context& context, const routing_case& input,
                       summation order) {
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
      dispatcher_options_for(input, results, input.layer->hidden, order, context.exchange(scheme)));
  layer.forward(router.choices(), results);
  if (input.layer->dy) layer.backward(router, results);
  add_identity_experts(*input.layer, results);
  return results;
}

}  // namespace hmoe::replay
