// The host's sums of rows, against their definition, in the portable and the vector code.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include <hmoe/detail/host/rows.hpp>

namespace hmoe::test {
namespace {

template <class T>
class RowSums : public testing::Test {};
using SummedTypes = testing::Types<bfloat16, float16, float>;
TYPED_TEST_SUITE(RowSums, SummedTypes);

TYPED_TEST(RowSums, PartialSumsAreRoundedAsInAMessage) {
  using T = TypeParam;
  constexpr int width = 31 * 128 + 64 + 37;  // blocks of every size
  constexpr float infinity = std::numeric_limits<float>::infinity();
  constexpr std::array rare{
      -0.0F, 0.0F, infinity, -infinity, -std::numeric_limits<float>::quiet_NaN(), 0x1.fep127F, 0x1p-130F};
  constexpr std::array weights{1.0F, 0.5F, -1.5F, 1.0F, 0.3F, 2.0F};
  std::mt19937 random(1);
  std::vector<std::vector<T>> rows(weights.size(), std::vector<T>(width));
  std::vector<detail::term> terms;
  for (std::vector<T>& row : rows) {
    // Sums of small integers often fall on a tie.
    for (T& value : row)
      value = T(random() % 40 == 0 ? rare[random() % rare.size()] : static_cast<float>(random() % 512) - 256);
    terms.push_back(detail::term::of(row.data(), weights[terms.size()]));
  }
  // 0 + ((1 + 2) + 3) + (4) + 5
  terms[1].opens = 2;
  terms[2].closes = terms[3].closes = terms[4].opens = terms[4].closes = 1;

  const auto sent = [](float sum) {
    return std::is_same_v<T, bfloat16> ? static_cast<float>(bfloat16(sum)) : sum;
  };
  for (const bool vectorize : {false, true}) {
    std::vector<T> output(width);
    detail::row_math(detail::host_backend(1, vectorize, nullptr)).sum<T>(terms, width, output.data());
    for (int i = 0; i < width; ++i) {
      const auto plus = [&](float sum, int row) {
        return std::fma(weights[row], static_cast<float>(rows[row][i]), sum);
      };
      const float middle = sent(plus(sent(plus(plus(-0.0F, 1), 2)), 3));
      const auto expected = static_cast<float>(T(plus(plus(-0.0F, 0) + middle + sent(plus(-0.0F, 4)), 5)));
      const auto got = static_cast<float>(output[i]);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(got)
                                       : got == expected && std::signbit(got) == std::signbit(expected))
          << "column " << i << ", vectorize " << vectorize << ": " << got << " for " << expected;
    }
  }
}

TYPED_TEST(RowSums, AnyNanWeightGivesNan) {
  using T = TypeParam;
  constexpr int width = 128 + 64 + 1;
  std::vector<T> row(width, T(1.0F));
  const detail::term weighed = detail::term::of(row.data(), detail::failed_value());
  detail::row_math(detail::host_backend(1, true, nullptr)).sum<T>(std::span(&weighed, 1), width, row.data());
  for (const T value : row) ASSERT_TRUE(std::isnan(static_cast<float>(value)));
}

}  // namespace
}  // namespace hmoe::test
