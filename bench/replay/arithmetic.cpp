#include "replay/arithmetic.hpp"

#include <algorithm>
#include <cmath>

namespace hmoe::replay {
namespace {

// Sums are in double, so that what a comparison shows is the library's rounding, not ours.
using wide_row = std::vector<double>;
using matrix = matrix_view<const float>;

wide_row widen(const float* values, std::int64_t count) { return {values, values + count}; }

wide_row product(matrix weights, const wide_row& row) {
  wide_row result(weights.rows);
  for (std::int64_t i = 0; i < weights.rows; ++i) {
    double sum = 0;
    for (std::int64_t j = 0; j < weights.columns; ++j) sum += weights(i, j) * row[j];
    result[i] = sum;
  }
  return result;
}

/// Given the gradient of `product(weights, row)`, adds to those of the row and the weights.
void product_backward(matrix weights, const wide_row& row, const wide_row& gradient, wide_row& row_gradient,
                      wide_row& weights_gradient) {
  for (std::int64_t i = 0; i < weights.rows; ++i) {
    if (gradient[i] == 0) continue;  // padding passes nothing on, even if its row is NaN
    for (std::int64_t j = 0; j < weights.columns; ++j) {
      row_gradient[j] += gradient[i] * weights(i, j);
      weights_gradient[i * weights.columns + j] += gradient[i] * row[j];
    }
  }
}

matrix router_of(const layer_inputs& layer) {
  return {layer.router.data(), std::ssize(layer.router) / layer.hidden, layer.hidden};
}

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

struct expert_matrices {
  expert_matrices(const layer_inputs& layer, std::int64_t expert)
      : size(layer.inner * layer.hidden),
        gate{layer.experts.gate.data() + expert * size, layer.inner, layer.hidden},
        up{layer.experts.up.data() + expert * size, layer.inner, layer.hidden},
        down{layer.experts.down.data() + expert * size, layer.hidden, layer.inner} {}

  std::int64_t size;
  matrix gate, up, down;
};

struct activations {
  activations(const expert_matrices& weights, const wide_row& row)
      : gate(product(weights.gate, row)), up(product(weights.up, row)), inner(gate.size()) {
    for (std::size_t i = 0; i < inner.size(); ++i) inner[i] = gate[i] * sigmoid(gate[i]) * up[i];
  }

  wide_row gate, up, inner;
};

void append(std::vector<float>& to, const wide_row& values) {
  to.insert(to.end(), values.begin(), values.end());
}

/// The choices of one slot, in token order, with their tokens and the expert's results.
struct slot_rows {
  slot_rows(const layer_inputs& layer, const arrived_tokens& tokens, std::int64_t slot)
      : hidden(layer.hidden) {
    for (std::int64_t choice = 0; choice < std::ssize(tokens.slots); ++choice) {
      if (tokens.slots[choice] != slot) continue;
      choices.push_back(choice);
      const float* const token = &tokens.rows[choice / tokens.top_k * hidden];
      x.insert(x.end(), token, token + hidden);
    }
    results.resize(x.size());
    swiglu_forward(layer, tokens.experts[slot], as_rows(x), as_rows(results));
  }

  matrix_view<float> as_rows(std::vector<float>& values) const {
    return {values.data(), std::ssize(choices), hidden};
  }

  std::int64_t hidden;
  std::vector<std::int64_t> choices;  // indices into the `[n, k]` arrays
  std::vector<float> x, results;
};

void add_scaled(double* sum, double factor, const float* row, std::int64_t width) {
  for (std::int64_t i = 0; i < width; ++i) sum[i] += factor * row[i];
}

}  // namespace

std::vector<float> router_logits(const layer_inputs& layer, matrix_view<const float> x) {
  std::vector<float> logits;
  for (std::int64_t token = 0; token < x.rows; ++token) {
    append(logits, product(router_of(layer), widen(x.row(token), x.columns)));
  }
  return logits;
}

std::vector<float> router_backward(const layer_inputs& layer, const std::vector<float>& logits_gradient,
                                   std::vector<float>& dx) {
  const matrix router = router_of(layer);
  wide_row router_gradient(layer.router.size());
  for (std::int64_t token = 0; token * layer.hidden < std::ssize(dx); ++token) {
    float* const own_dx = &dx[token * layer.hidden];
    wide_row sum = widen(own_dx, layer.hidden);
    product_backward(router, widen(&layer.x[token * layer.hidden], layer.hidden),
                     widen(&logits_gradient[token * router.rows], router.rows), sum, router_gradient);
    std::ranges::copy(sum, own_dx);
  }
  return {router_gradient.begin(), router_gradient.end()};
}

void swiglu_forward(const layer_inputs& layer, std::int64_t expert, matrix_view<const float> x,
                    matrix_view<float> out) {
  const expert_matrices weights(layer, expert);
  for (std::int64_t i = 0; i < x.rows; ++i) {
    std::ranges::copy(product(weights.down, activations(weights, widen(x.row(i), x.columns)).inner),
                      out.row(i));
  }
}

void swiglu_backward(const layer_inputs& layer, std::int64_t expert, matrix_view<const float> x,
                     matrix_view<float> gradient, swiglu_weights& weight_gradients) {
  const expert_matrices weights(layer, expert);
  wide_row dw_gate(weights.size), dw_up(weights.size), dw_down(weights.size);
  for (std::int64_t i = 0; i < x.rows; ++i) {
    const wide_row row = widen(x.row(i), x.columns);
    const activations forward(weights, row);
    wide_row d_inner(layer.inner), d_gate(layer.inner), d_up(layer.inner), d_row(layer.hidden);
    product_backward(weights.down, forward.inner, widen(gradient.row(i), x.columns), d_inner, dw_down);
    for (std::int64_t f = 0; f < layer.inner; ++f) {
      const double s = sigmoid(forward.gate[f]);
      d_gate[f] = d_inner[f] * forward.up[f] * s * (1 + forward.gate[f] * (1 - s));
      d_up[f] = d_inner[f] * forward.gate[f] * s;
    }
    product_backward(weights.gate, row, d_gate, d_row, dw_gate);
    product_backward(weights.up, row, d_up, d_row, dw_up);
    std::ranges::copy(d_row, gradient.row(i));
  }
  append(weight_gradients.gate, dw_gate);
  append(weight_gradients.up, dw_up);
  append(weight_gradients.down, dw_down);
}

std::vector<float> weighted_swiglu_forward(const layer_inputs& layer, const arrived_tokens& tokens) {
  const std::int64_t hidden = layer.hidden;
  wide_row sums(tokens.rows.size());
  for (std::int64_t slot = 0; slot < std::ssize(tokens.experts); ++slot) {
    const slot_rows own(layer, tokens, slot);
    for (std::int64_t i = 0; i < std::ssize(own.choices); ++i) {
      const std::int64_t choice = own.choices[i];
      add_scaled(&sums[choice / tokens.top_k * hidden], tokens.weights[choice], &own.results[i * hidden],
                 hidden);
    }
  }
  return {sums.begin(), sums.end()};
}

token_gradients weighted_swiglu_backward(const layer_inputs& layer, const arrived_tokens& tokens,
                                         const std::vector<float>& sums_gradient,
                                         swiglu_weights& weight_gradients) {
  const std::int64_t hidden = layer.hidden;
  wide_row d_rows(tokens.rows.size()), d_weights(tokens.weights.size());
  for (std::int64_t slot = 0; slot < std::ssize(tokens.experts); ++slot) {
    slot_rows own(layer, tokens, slot);
    std::vector<float> gradient(own.x.size());
    for (std::int64_t i = 0; i < std::ssize(own.choices); ++i) {
      const std::int64_t choice = own.choices[i];
      const float* const d_sum = &sums_gradient[choice / tokens.top_k * hidden];
      for (std::int64_t j = 0; j < hidden; ++j) {
        d_weights[choice] += double{d_sum[j]} * own.results[i * hidden + j];
        gradient[i * hidden + j] = tokens.weights[choice] * d_sum[j];
      }
    }
    swiglu_backward(layer, tokens.experts[slot], own.as_rows(own.x), own.as_rows(gradient), weight_gradients);
    for (std::int64_t i = 0; i < std::ssize(own.choices); ++i)
      add_scaled(&d_rows[own.choices[i] / tokens.top_k * hidden], 1, &gradient[i * hidden], hidden);
  }
  return {{d_rows.begin(), d_rows.end()}, {d_weights.begin(), d_weights.end()}};
}

}  // namespace hmoe::replay
