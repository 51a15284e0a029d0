// Runs a layer case forward and backward on one rank, and compares everything with the oracle.
#pragma once

#include <functional>

#include "support/layer_case.hpp"

namespace hmoe::test {

/// One rank's routing and tokens, in the executor's memory.
template <class T>
struct layer_inputs {
  layer_inputs(const executor& exec, const layer_case& layer, int rank)
      : ids(
            exec, layer.tokens[rank], layer.k(), [&](int t, int j) { return layer.id(rank, t, j); },
            layer.gap),
        wide_ids(
            exec, layer.tokens[rank], layer.k(), [&](int t, int j) { return layer.id(rank, t, j); },
            layer.gap),
        weights(
            exec, layer.tokens[rank], layer.k(), [&](int t, int j) { return layer.weight(rank, t, j); },
            layer.shift),
        x(
            exec, layer.tokens[rank], layer.options.hidden, [&](int t, int c) { return layer.x(rank, t, c); },
            layer.gap, layer.shift) {}

  routing chosen() const { return {ids.view(), weights.view()}; }

  strided<std::int32_t> ids;
  strided<std::int64_t> wide_ids;
  strided<float> weights;
  strided<T> x;
};

/// Plans and dispatches a row for each choice, on the layer's path.
template <class T, class Routing>
inbox<T> dispatch_on(dispatcher<T, executor>& moe, const layer_case& layer, const Routing& chosen,
                     input_rows<T> x, std::uint32_t tag = 0) {
  if (layer.way == path::shared)
    return layer.split ? moe.begin_dispatch_shared(chosen, x, tag).wait()
                       : moe.dispatch_shared(chosen, x, tag);
  if (layer.way == path::direct)
    return layer.split ? moe.begin_dispatch(chosen, x, tag).wait() : moe.dispatch(chosen, x, tag);
  const plan made = moe.plan(chosen, tag);
  return layer.split ? moe.begin_dispatch(made, x).wait() : moe.dispatch(made, x);
}

template <class T>
class layer_check {
  using origin = layer_case::origin;

 public:
  layer_check(const executor& exec, dispatcher<T, executor>& moe, const layer_case& layer)
      : exec_(exec),
        moe_(moe),
        layer_(layer),
        rank_(moe.rank()),
        tokens_(layer.tokens[rank_]),
        hidden_(layer.options.hidden),
        inputs_(exec, layer, rank_),
        expected_(layer.inbox_of(moe.placement().experts_of(rank_))),
        live_(std::ssize(expected_.rows)) {}

  void run() {
    if (layer_.wide_ids)
      make_plan(basic_routing<const std::int64_t>{inputs_.wide_ids.view(), inputs_.weights.view()});
    else
      make_plan(inputs_.chosen());
    moe_.synchronize();
    EXPECT_EQ(download(exec_, plan_.offsets()), expected_.offsets);
    EXPECT_EQ(download(exec_, plan_.counts()), expected_.counts);
    forward();
    backward();
  }

 private:
  template <class Routing>
  void make_plan(const Routing& chosen) {
    if (layer_.way == path::planned) {
      plan_ = moe_.plan(chosen);
      return;
    }
    const inbox<T> arrived = dispatch_on(moe_, layer_, chosen, inputs_.x.view());
    plan_ = arrived.plan();
    expect_arrivals(arrived);
  }

  void expect_arrivals(const inbox<T>& arrived) {
    expect_rows("inbox", arrived.rows(), arrivals());
    expect_rows("weights", matrix_view{arrived.weights().data, live_, 1},
                by_row([this](origin o, int) { return layer_.weight(o.rank, o.token, o.choice); }));
  }

  float factor(weighting where, origin from) const {
    return layer_.options.weighting == where ? layer_.weight(from.rank, from.token, from.choice) : 1;
  }

  /// `value(origin, column)` as a function of the inbox's row; padding gives `padding`.
  template <class Value>
  auto by_row(const Value& value, float padding = 0) const {
    return [this, value, padding](int row, int column) {
      return row < live_ && expected_.rows[row].rank >= 0 ? value(expected_.rows[row], column) : padding;
    };
  }
  std::function<float(int, int)> arrivals() const {
    return by_row(
        [this](origin o, int c) { return factor(weighting::input, o) * layer_.x(o.rank, o.token, c); });
  }
  auto results(int what) const {
    return by_row([this, what](origin o, int c) { return layer_.result(what, o.rank, o.token, o.choice, c); },
                  NAN);
  }
  /// The sum over a token's choices.
  auto summed(int what, weighting where) const {
    return [=, this](int t, int c) {
      float sum = 0;
      for (int j = 0; j < layer_.k(); ++j)
        sum += layer_.id(rank_, t, j) < 0
                   ? 0
                   : factor(where, {rank_, t, j}) * layer_.result(what, rank_, t, j, c);
      return sum;
    };
  }

  template <class Value>
  strided<T> matrix(std::int64_t rows, std::int64_t columns, const Value& value) const {
    return {exec_, rows, columns, value, layer_.gap, layer_.shift};
  }

  template <class U, class Value>
  void expect_rows(const char* name, matrix_view<U> rows, const Value& value) {
    moe_.synchronize();
    EXPECT_EQ(as_floats(download(exec_, rows.slice(0, live_))), tabulate<float>(live_, rows.columns, value))
        << name;
  }
  template <class U, class Value>
  void expect_tokens(const char* name, const strided<U>& got, const Value& value) {
    moe_.synchronize();
    EXPECT_EQ(got.read(), tabulate<float>(tokens_, got.view().columns, value)) << name;
  }

  void forward() {
    if (!layer_.in_place) {
      const strided<T> own = matrix(plan_.inbox_rows(), hidden_, unwritten);
      moe_.dispatch(plan_, inputs_.x.view(), own.view());
      expect_rows("own rows", own.view(), arrivals());
    }
    const inbox<T> arrived = layer_.split ? moe_.begin_dispatch(plan_, inputs_.x.view()).wait()
                                          : moe_.dispatch(plan_, inputs_.x.view());
    expect_arrivals(arrived);

    const strided<T> outside = matrix(plan_.inbox_rows(), layer_.output_width, results(0));
    if (layer_.in_place) upload(exec_, arrived.rows().data, tabulate<T>(live_, hidden_, results(0)));
    const matrix_view<T> rows = layer_.in_place ? arrived.rows() : outside.view();
    const auto residual = [this](int t, int c) { return layer_.wide_ids ? layer_.dy(rank_, t, c) : 0; };
    const strided<T> y = layer_.wide_ids ? matrix(tokens_, layer_.output_width, residual)
                                         : matrix(tokens_, layer_.output_width, unwritten);
    const matrix_view<T> addend = layer_.wide_ids ? y.view() : matrix_view<T>{};
    if (layer_.split)
      moe_.begin_combine(plan_, rows, y.view(), addend).wait();
    else
      moe_.combine(plan_, rows, y.view(), addend);
    expect_tokens("output", y,
                  [&](int t, int c) { return summed(0, weighting::output)(t, c) + residual(t, c); });
  }

  void backward() {
    const weighting mode = layer_.options.weighting;
    const strided<T> dy =
        matrix(tokens_, layer_.output_width, [this](int t, int c) { return layer_.dy(rank_, t, c); });
    const strided<T> outputs = matrix(plan_.inbox_rows(), layer_.output_width, results(0));
    const strided<T> rows_gradient = matrix(plan_.inbox_rows(), hidden_, results(1));
    const strided<T> dx = matrix(tokens_, hidden_, unwritten);
    const strided<float> dw(exec_, tokens_, layer_.k(), unwritten, layer_.gap);
    {
      const inbox<T> arrived = mode == weighting::output
                                   ? moe_.combine_backward(plan_, dy.view(), outputs.view(), dw.view())
                                   : moe_.combine_backward(plan_, dy.view());
      expect_rows("rows' gradient", arrived.rows(), by_row([this](origin o, int c) {
                    return factor(weighting::output, o) * layer_.dy(o.rank, o.token, c);
                  }));
    }
    moe_.dispatch_backward(plan_, rows_gradient.view(), dx.view());
    expect_tokens("tokens' gradient", dx, summed(1, weighting::input));

    const array<float> row_gradients(exec_, tabulate<float>(plan_.inbox_rows(), 1, results(1)));
    if (mode == weighting::input)
      moe_.weights_backward(plan_, inputs_.x.view(), rows_gradient.view(), dw.view());
    if (mode == weighting::expert) moe_.weights_backward(plan_, row_gradients.view(), dw.view());
    expect_tokens("weights' gradient", dw, [&](int t, int j) {
      float sum = mode == weighting::expert ? layer_.result(1, rank_, t, j, 0) : 0;
      for (int c = 0; mode == weighting::output && c < layer_.output_width; ++c)
        sum += layer_.dy(rank_, t, c) * layer_.result(0, rank_, t, j, c);
      for (int c = 0; mode == weighting::input && c < hidden_; ++c)
        sum += layer_.x(rank_, t, c) * layer_.result(1, rank_, t, j, c);
      return layer_.id(rank_, t, j) < 0 ? 0 : sum;
    });
  }

  const executor& exec_;
  dispatcher<T, executor>& moe_;
  const layer_case& layer_;
  int rank_;
  int tokens_;
  std::int64_t hidden_;
  layer_inputs<T> inputs_;
  layer_case::expected_inbox expected_;
  std::int64_t live_;
  plan plan_;
};

/// As `layer_check`, for `dispatch_tokens` with the even placement.
template <class T>
void check_token_layer(const executor& exec, dispatcher<T, executor>& moe, const layer_case& layer) {
  const int rank = moe.rank();
  const int tokens = layer.tokens[rank];
  const std::int64_t hidden = layer.options.hidden;
  const std::span<const std::int32_t> experts = moe.local_experts();
  const std::vector<layer_case::origin> from = layer.tokens_of(experts);
  const std::int64_t live = std::ssize(from);
  const layer_inputs<T> inputs(exec, layer, rank);
  const token_inbox<T> got = layer.split ? moe.begin_dispatch_tokens(inputs.chosen(), inputs.x.view()).wait()
                                         : moe.dispatch_tokens(inputs.chosen(), inputs.x.view());
  moe.synchronize();
  const std::int64_t rows = got.rows().rows;
  const auto slot = [&](int row, int j) {
    if (row >= live) return -1;
    const auto found = std::ranges::find(experts, layer.id(from[row].rank, from[row].token, j));
    return found == experts.end() ? -1 : static_cast<int>(found - experts.begin());
  };
  const auto expect_rows = [&](matrix_view<T> arrived, float (layer_case::*value)(int, int, int) const) {
    moe.synchronize();
    EXPECT_EQ(as_floats(download(exec, arrived.slice(0, live))),
              tabulate<float>(live, arrived.columns, [&](int row, int c) {
                return (layer.*value)(from[row].rank, from[row].token, c);
              }));
  };
  EXPECT_EQ(download(exec, got.live_rows()), std::vector{static_cast<std::int32_t>(live)});
  expect_rows(got.rows(), &layer_case::x);
  EXPECT_EQ(download(exec, got.slots()), tabulate<std::int32_t>(rows, layer.k(), slot));
  EXPECT_EQ(download(exec, got.weights()), tabulate<float>(rows, layer.k(), [&](int row, int j) {
              return slot(row, j) < 0 ? 0 : layer.weight(from[row].rank, from[row].token, j);
            }));
  EXPECT_EQ(download(exec, got.plan().counts()), layer.inbox_of(experts).counts);

  const auto sums = [&](int row, int c) {
    float sum = row < live ? 0 : NAN;
    for (int j = 0; j < layer.k(); ++j)
      sum += slot(row, j) < 0 ? 0 : layer.result(0, from[row].rank, from[row].token, j, c);
    return sum;
  };
  const auto totals = [&](int t, int c) {
    float sum = 0;
    for (int j = 0; j < layer.k(); ++j) sum += layer.id(rank, t, j) < 0 ? 0 : layer.result(0, rank, t, j, c);
    return sum;
  };
  const strided<T> outputs(exec, rows, layer.output_width, sums, layer.gap, layer.shift);
  const strided<T> y(exec, tokens, layer.output_width, unwritten, layer.gap, layer.shift);
  if (layer.split)
    moe.begin_combine_tokens(got.plan(), outputs.view(), y.view()).wait();
  else
    moe.combine_tokens(got.plan(), outputs.view(), y.view());
  moe.synchronize();
  EXPECT_EQ(y.read(), tabulate<float>(tokens, layer.output_width, totals));

  const strided<T> dy(exec, tokens, layer.output_width, [&](int t, int c) { return layer.dy(rank, t, c); });
  expect_rows(moe.combine_backward(got.plan(), dy.view()).rows(), &layer_case::dy);
  const strided<T> rows_gradient(exec, rows, hidden, sums, layer.gap), dx(exec, tokens, hidden, unwritten);
  const strided<float> choice_gradients(
      exec, rows, layer.k(),
      [&](int row, int j) {
        return slot(row, j) < 0 ? NAN : layer.result(1, from[row].rank, from[row].token, j, 0);
      },
      layer.gap);
  const strided<float> dw(exec, tokens, layer.k(), unwritten, layer.shift);
  moe.dispatch_backward(got.plan(), rows_gradient.view(), dx.view());
  moe.weights_backward(got.plan(), choice_gradients.view(), dw.view());
  moe.synchronize();
  EXPECT_EQ(dx.read(), tabulate<float>(tokens, hidden, totals));
  EXPECT_EQ(dw.read(), tabulate<float>(tokens, layer.k(), [&](int t, int j) {
              return layer.id(rank, t, j) < 0 ? 0 : layer.result(1, rank, t, j, 0);
            }));
}

template <class T>
void check_on_its_path(const executor& exec, dispatcher<T, executor>& moe, const layer_case& layer) {
  if (layer.way == path::tokens)
    check_token_layer(exec, moe, layer);
  else
    layer_check<T>(exec, moe, layer).run();
}

/// The seed also picks the element type.
template <class Transport>
void check_layer(const executor& exec, Transport& world, const layer_case& layer) {
  SCOPED_TRACE(layer.describe());
  detail::with_element(static_cast<detail::element_type>(layer.seed % 3), [&]<class T>(T) {
    auto moe = make_dispatcher<T>(exec, world, layer.options);
    check_on_its_path(exec, moe, layer);
  });
}

}  // namespace hmoe::test
