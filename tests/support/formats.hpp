// Narrow floating-point formats from their definitions, by search rather than by bit tricks.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace hmoe::test {

class float_format {
 public:
  /// `finite` is how many codes, from 0 up, are finite.
  float_format(int mantissa_bits, int bias, int finite) {
    for (int code = 0; code < finite; ++code) {
      const int exponent = code >> mantissa_bits;
      const int mantissa = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
      values_.push_back(std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits));
    }
  }
  static float_format e4m3() { return {3, 7, 0x7f}; }
  static float_format e2m1() { return {1, 1, 8}; }

  const std::vector<double>& values() const { return values_; }

  /// The code nearest to a magnitude, the even one on a tie, and the largest for anything above it.
  int nearest(double magnitude) const {
    const int above = static_cast<int>(std::ranges::lower_bound(values_, magnitude) - values_.begin());
    if (above == 0 || above == std::ssize(values_)) return std::max(above - 1, 0);
    const double middle = (values_[above - 1] + values_[above]) / 2;
    return magnitude < middle || (magnitude == middle && above % 2 == 1) ? above - 1 : above;
  }

 private:
  std::vector<double> values_;
};

}  // namespace hmoe::test
