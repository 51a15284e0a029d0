// Real experts, `second(relu(first(x)))`, forward and backward, on a device's matrix product.
#pragma once

#include <span>
#include <vector>

#include "dispatch/batch.hpp"

namespace hmoe::bench {

/// `c = op(a) op(b)`, or `c += ...`, on dense row-major matrices.
template <class T>
struct matrix_product {
  const T* a;
  bool transpose_a;
  const T* b;
  bool transpose_b;
  T* c;
  int rows;
  int columns;
  int inner;
  bool accumulate = false;

  int a_stride() const { return transpose_a ? rows : inner; }
  int b_stride() const { return transpose_b ? inner : columns; }
};

template <class T, class Device>
class expert_networks {
 public:
  /// What the products run in.
  using number = typename Device::template number<T>;

  /// `most_rows` is over all parts of a step; the first slots hold `experts`.
  expert_networks(const Device& device, const layer_settings& settings, const workload& work,
                  std::span<const std::int32_t> experts, std::int64_t slots, std::int64_t most_rows)
      : device_(device),
        hidden_(static_cast<int>(settings.hidden)),
        width_(static_cast<int>(settings.expert_width)),
        training_(settings.backward),
        parameters_(device.exec, slots * size()),
        gradients_(device.exec, training_ ? slots * size() : 0),
        inputs_(device.exec, most_rows * hidden_),
        inner_(device.exec, most_rows * width_),
        outer_(device.exec, most_rows * hidden_),
        inner_gradient_(device.exec, training_ ? most_rows * width_ : 0) {
    upload(device.exec, parameters_.data(),
           tabulate<number>(std::ssize(experts), size(),
                            [&](auto slot, auto i) { return work.parameter(experts[slot], i); }));
  }

  std::int64_t size() const { return std::int64_t{2} * hidden_ * width_; }
  matrix_view<number> parameters(std::int64_t slots) const {
    return parameters_.matrix(size()).slice(0, slots);
  }
  matrix_view<number> gradients(std::int64_t slots) const {
    return gradients_.matrix(size()).slice(0, slots);
  }
  void clear_gradients() {
    zero_bytes(device_.exec, gradients_.data(), gradients_.view().size * std::int64_t{sizeof(number)});
  }

  /// `first_row` is where this part's activations are kept for the backward pass.
  void forward(std::span<const std::int32_t> offsets, std::int64_t first_row, const T* input, T* output) {
    for_each_slot(offsets, first_row, [&](const run_of_rows& at) {
      convert(input + at.start * hidden_, at.inputs, at.rows);
      device_.multiply(
          matrix_product<number>{at.inputs, false, at.first, false, at.inner, at.rows, width_, hidden_});
      device_.keep_where_positive(at.inner, at.inner, std::int64_t{at.rows} * width_);
      device_.multiply(
          matrix_product<number>{at.inner, false, at.second, false, outer_.data(), at.rows, hidden_, width_});
      convert(outer_.data(), output + at.start * hidden_, at.rows);
    });
  }

  void backward(std::span<const std::int32_t> offsets, std::int64_t first_row, const T* output_gradient,
                T* input_gradient) {
    number* const inner_gradient = inner_gradient_.data();
    for_each_slot(offsets, first_row, [&](const run_of_rows& at) {
      number* const first_gradient = gradients_.data() + at.slot * size();
      convert(output_gradient + at.start * hidden_, outer_.data(), at.rows);
      device_.multiply(matrix_product<number>{at.inner, true, outer_.data(), false,
                                              first_gradient + size() / 2, width_, hidden_, at.rows, true});
      device_.multiply(matrix_product<number>{outer_.data(), false, at.second, true, inner_gradient, at.rows,
                                              width_, hidden_});
      device_.keep_where_positive(at.inner, inner_gradient, std::int64_t{at.rows} * width_);
      device_.multiply(matrix_product<number>{at.inputs, true, inner_gradient, false, first_gradient, hidden_,
                                              width_, at.rows, true});
      device_.multiply(matrix_product<number>{inner_gradient, false, at.first, true, outer_.data(), at.rows,
                                              hidden_, width_});
      convert(outer_.data(), input_gradient + at.start * hidden_, at.rows);
    });
  }

  /// The rate of the first product on this many rows.
  double measure_flops(std::int64_t rows) {
    const matrix_product<number> product{inputs_.data(), false,         parameters_.data(),
                                         false,          inner_.data(), static_cast<int>(rows),
                                         width_,         hidden_};
    double seconds = 0;
    for (int pass = 0; pass < 2; ++pass) {  // the first warms up
      const stopwatch watch;
      device_.multiply(product);
      wait_for(device_.exec);
      seconds = watch.elapsed().count();
    }
    return static_cast<double>(rows * size()) / seconds;
  }

 private:
  struct run_of_rows {
    std::int64_t slot;
    std::int64_t start;
    int rows;
    const number* first;
    const number* second;
    number* inputs;
    number* inner;
  };

  template <class Body>
  void for_each_slot(std::span<const std::int32_t> offsets, std::int64_t first_row, const Body& body) const {
    for (std::int64_t slot = 0; slot + 1 < std::ssize(offsets); ++slot) {
      const number* const first = parameters_.data() + slot * size();
      const std::int64_t kept = first_row + offsets[slot];
      const int rows = offsets[slot + 1] - offsets[slot];
      if (rows > 0)
        body({slot, offsets[slot], rows, first, first + size() / 2, inputs_.data() + kept * hidden_,
              inner_.data() + kept * width_});
    }
  }

  template <class From, class To>
  void convert(const From* from, To* to, std::int64_t rows) const {
    device_.convert(from, to, rows * hidden_);
  }

  const Device& device_;
  int hidden_;
  int width_;
  bool training_;
  buffer<number> parameters_;
  buffer<number> gradients_;
  buffer<number> inputs_;
  buffer<number> inner_;
  buffer<number> outer_;
  buffer<number> inner_gradient_;
};

}  // namespace hmoe::bench
