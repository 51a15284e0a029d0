// Values at the end of their type's range, through each row format.
#include <cfloat>
#include <cmath>

#include "support/format_oracle.hpp"
#include "support/ranks.hpp"

namespace hmoe::test {
namespace {

using LargestValues = on_device;

/// Two blocks of any format, and a tail that the vector code leaves to the portable code.
constexpr std::int64_t extreme_width = 259;

template <class T>
void expect_finite_decoding(float largest) {
  const executor exec = make_executor();
  std::vector<T> values;
  values.reserve(extreme_width);
  for (std::int64_t i = 0; i < extreme_width; ++i)
    values.emplace_back((i % 2 == 0 ? largest : -largest) / static_cast<float>(1 + i % 3));
  const std::vector<float> exact(values.begin(), values.end());
  const array<T> x(exec, values), y(exec, extreme_width);
  const array<std::int32_t> ids(exec, 1);
  const array<float> weights(exec, 1);
  auto moe = make_dispatcher<T>(exec, {.experts = 1, .top_k = 1, .hidden = extreme_width, .max_tokens = 1});
  const plan made = moe.plan(routing{ids.matrix(1), weights.matrix(1)});
  for (const row_format format : quantized_formats) {
    defined_rows defined{format};
    defined.append(exact);
    moe.decode(moe.dispatch(made, quantize(x.matrix(extreme_width), format)).coded(),
               y.matrix(extreme_width));
    const std::vector<T> decoded = y.read();
    for (std::int64_t i = 0; i < extreme_width; ++i) {
      ASSERT_EQ(static_cast<float>(decoded[i]),
                static_cast<float>(T(std::clamp(defined.decoded[i], -largest, largest))))
          << name_of(format) << ", column " << i;
    }
  }
}

TEST_F(LargestValues, StayFiniteInEveryFormatAndType) {
  expect_finite_decoding<float16>(65504);
  expect_finite_decoding<bfloat16>(std::ldexp(255.0F, 120));
  expect_finite_decoding<float>(FLT_MAX);
}

template <class T>
void expect_finite_sums(float largest) {
  on_ranks(2, [&](const executor& exec, thread_transport& world) {
    auto moe = make_dispatcher<T>(exec, world,
                                  {.experts = 2,
                                   .top_k = 1,
                                   .hidden = extreme_width,
                                   .max_tokens = 1,
                                   .exchange = {.topology = topology::from_sizes({1, 1})}});
    const array<T> x(exec, std::vector(extreme_width, T(largest))), y(exec, extreme_width);
    const array<std::int32_t> ids(exec, std::vector{1 - world.rank()});
    const array<float> weights(exec, std::vector{1.0F});
    const plan made = moe.plan(routing{ids.matrix(1), weights.matrix(1)});
    for (const row_format format : quantized_formats) {
      moe.combine(made, moe.dispatch(made, x.matrix(extreme_width)).rows(), y.matrix(extreme_width), {},
                  format);
      for (const T value : y.read()) EXPECT_EQ(static_cast<float>(value), largest) << name_of(format);
    }
  });
}

TEST_F(LargestValues, StayFiniteThroughAQuantisedCombine) {
  expect_finite_sums<float16>(65504);
  expect_finite_sums<bfloat16>(std::ldexp(255.0F, 120));
}

}  // namespace
}  // namespace hmoe::test
