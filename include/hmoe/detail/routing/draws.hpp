// Counter-based random numbers: pure functions of seed, step, global token and the draw's number.
#pragma once

#include <cstdint>

#include <hmoe/detail/routing/math.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// One token's draws. `I` is a 32-bit integer, or a pack of them.
class token_draws {
 public:
  HMOE_DETAIL_LANES token_draws(std::uint64_t seed, std::uint64_t step, std::uint64_t token)
      : key_(mix(mix(mix(0, seed), step), token)) {}

  /// Strictly between 0 and 1.
  template <class I>
  HMOE_DETAIL_LANES auto uniform(const I& number) const {
    return unit_interval(bits(number));
  }

  template <class I>
  HMOE_DETAIL_LANES auto gumbel(const I& number) const {
    return minus_log(minus_log(uniform(number)));
  }

  template <class I>
  HMOE_DETAIL_LANES auto normal(const I& number) const {
    const auto x = symmetric(number);
    return normal_quantile(x, tail_depth(x));
  }

  /// Uniform, strictly between -1 and 1.
  template <class I>
  HMOE_DETAIL_LANES auto symmetric(const I& number) const {
    return fused(uniform(number), 2.0F, -1.0F);
  }

  // The two halves of `normal`, for rows to compute in separate passes.
  template <class F>
  HMOE_DETAIL_LANES static F tail_depth(const F& x) {
    return minus_log(fused(x, 0.0F - x, 1.0F));
  }
  /// sqrt(2) erfinv(x) is close to linear in the root of the depth. This minimax fit is within 1.2e-4 (1 +
  /// depth).
  template <class F>
  HMOE_DETAIL_LANES static F normal_quantile(const F& x, const F& depth) {
    const F root = square_root(depth);
    const auto sign = lane_bits<std::uint32_t>(x) & ~float_magnitude_mask;
    return times(lane_bits<float>(lane_bits<std::uint32_t>(root) ^ sign),
                 polynomial(root, 1.2551929F, -9.3557167e-3F, 2.8317530e-2F, -7.0237423e-3F, 5.3288357e-4F));
  }

 private:
  /// The two products of MurmurHash3's finaliser, with half of the key entering before each. The high bits
  /// are the well-mixed ones.
  template <class I>
  HMOE_DETAIL_LANES auto bits(const I& number) const {
    auto x = lane_bits<std::uint32_t>(number) + static_cast<std::uint32_t>(key_);
    x = (x ^ (x >> 16)) * 0x85ebca6bU + static_cast<std::uint32_t>(key_ >> 32);
    return (x ^ (x >> 13)) * 0xc2b2ae35U;
  }

  /// The top 23 bits make a float from 1 to 2; the shift down leaves it in the middle of its cell.
  template <class U>
  HMOE_DETAIL_LANES static auto unit_interval(const U& random) {
    constexpr std::uint32_t one_bits = 0x3f800000U;
    constexpr float just_below_one = 1.0F - 0x1p-24F;
    return lane_bits<float>((random >> (32 - float_mantissa_bits)) | one_bits) - just_below_one;
  }

  std::uint64_t key_;
};

}  // namespace hmoe::detail
