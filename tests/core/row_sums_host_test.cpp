// The host's sums of rows, against their definition, in the portable and the vector code.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <span>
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
  constexpr std::array weights{1.0F, 0.5F, -1.5F, 1.0F, 0.3F, 2.0F, 1.0F};
  std::mt19937 random(1);
  std::vector<std::vector<T>> rows(weights.size(), std::vector<T>(width));
  std::vector<detail::term> terms;
  for (std::vector<T>& row : rows) {
    // Sums of small integers often fall on a tie.
    for (T& value : row)
      value = T(random() % 40 == 0 ? rare[random() % rare.size()] : static_cast<float>(random() % 512) - 256);
    terms.push_back(detail::term::of(row.data(), weights[terms.size()]));
  }
  // 0 + ((((1) + 2) + 3) + 4) + (5) + 6
  terms[1].opens = 4;
  terms[5].opens = 1;
  for (detail::term& last : std::span(terms).subspan(1, 5)) last.closes = 1;
  // Partial sums of float16 arrive as float32.
  const std::vector<float> wide(rows[6].begin(), rows[6].end());
  if (std::is_same_v<T, float16>) terms[6] = detail::term::of(wide.data(), weights[6], true);

  const auto sent = [](float sum) {
    return std::is_same_v<T, bfloat16> ? static_cast<float>(bfloat16(sum)) : sum;
  };
  const auto check = [&](const char* code, const auto& sum) {
    std::vector<T> output(width);
    sum(output.data());
    for (int i = 0; i < width; ++i) {
      const auto plus = [&](float so_far, int row) {
        return std::fma(weights[row], static_cast<float>(rows[row][i]), so_far);
      };
      float deep = -0.0F;
      for (int row = 1; row <= 4; ++row) deep = sent(plus(deep, row));
      const float total = plus(plus(-0.0F, 0) + deep + sent(plus(-0.0F, 5)), 6);
      const T expected(std::isnan(total) ? std::bit_cast<float>(INT32_MAX) : total);
      ASSERT_EQ(std::bit_cast<std::uint32_t>(static_cast<float>(output[i])),
                std::bit_cast<std::uint32_t>(static_cast<float>(expected)))
          << "column " << i << ", " << code;
    }
  };
  for (const bool vectorize : {false, true}) {
    check(vectorize ? "the widest vectors" : "portable", [&](T* output) {
      detail::row_math(detail::host_backend(1, vectorize, nullptr)).sum<T>(terms, width, output);
    });
  }
#ifdef HMOE_DETAIL_AVX2
  if (detail::cpu_has_avx2())
    check("AVX2", [&](T* output) { detail::avx2_rows::sum_rows<T>(terms, 0, width, output); });
#endif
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
