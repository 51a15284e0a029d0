// Both executors are held to one definition, bit for bit, and so to each other.
#include "dispatch/plain_case.hpp"
#include "support/formats.hpp"

namespace hmoe::test {
namespace {

using Fp8 = on_device;

struct quantized_rows {
  std::vector<std::uint8_t> codes;
  std::vector<float> scales;

  void append(const std::vector<float>& row) {
    static const float_format e4m3 = float_format::e4m3();
    for (std::size_t first = 0; first < row.size(); first += fp8_group) {
      const std::span run =
          std::span(row).subspan(first, std::min<std::size_t>(fp8_group, row.size() - first));
      float largest = 0x1p-100F;
      for (const float value : run) largest = std::max(largest, std::abs(value));
      scales.push_back(largest / 448);
      for (const float value : run)
        codes.push_back(e4m3.nearest(std::abs(value * (448 / largest))) + (std::signbit(value) ? 0x80 : 0));
    }
  }
};

/// Runs of very different sizes, one of them all zero, and values small enough to become subnormal.
template <class T>
std::vector<float> wide_ranging_row(int rank, int token, std::int64_t width) {
  return as_floats(tabulate<T>(1, width, [&](int, int c) {
    const int run = token + c / static_cast<int>(fp8_group);
    return run % 5 == 4 ? 0 : std::ldexp(noise(rank, token, c), run % 5 * 4 - 4 - c % 7 * 3);
  }));
}

template <class T>
void check_fp8(const executor& exec, thread_transport& world, const layer_case& layer) {
  auto moe = make_dispatcher<T>(exec, world, layer.options);
  const int rank = world.rank();
  const std::int64_t width = layer.options.hidden;
  const layer_inputs<T> inputs(exec, layer, rank);
  std::vector<std::vector<float>> rows;
  quantized_rows own, expected;
  for (int token = 0; token < layer.tokens[rank]; ++token)
    own.append(rows.emplace_back(wide_ranging_row<T>(rank, token, width)));
  const auto origins = layer.inbox_of(moe.local_experts()).rows;
  for (const layer_case::origin from : origins) {
    if (from.rank >= 0) expected.append(wide_ranging_row<T>(from.rank, from.token, width));
    if (from.rank >= 0) continue;
    expected.codes.resize(expected.codes.size() + width);
    expected.scales.resize(expected.scales.size() + fp8_scales(width));
  }
  const strided<T> x(
      exec, layer.tokens[rank], width, [&](int t, int c) { return rows[t][c]; }, layer.gap, layer.shift);
  const array<std::uint8_t> codes(exec, own.codes);
  const array<float> scales(exec, own.scales);

  const auto expect_inbox = [&](const auto& arrived) {
    moe.synchronize();
    const matrix_view<float8_e4m3> got = arrived.rows();
    EXPECT_EQ(download(exec, matrix_view{reinterpret_cast<std::uint8_t*>(got.data), std::ssize(origins),
                                         width, got.stride}),
              expected.codes);
    EXPECT_EQ(download(exec, arrived.scales().slice(0, std::ssize(origins))), expected.scales);
  };
  const matrix_view<float8_e4m3> given{reinterpret_cast<float8_e4m3*>(codes.data()), layer.tokens[rank],
                                       width};
  const matrix_view<float> given_scales = scales.matrix(fp8_scales(width));
  const routing chosen = inputs.chosen();
  if (layer.way == path::direct) {
    expect_inbox(layer.split ? moe.begin_dispatch_fp8(chosen, x.view()).wait()
                             : moe.dispatch_fp8(chosen, x.view()));
    expect_inbox(moe.dispatch_fp8(chosen, given, given_scales));
  } else {
    const plan made = moe.plan(chosen);
    expect_inbox(layer.split ? moe.begin_dispatch_fp8(made, x.view()).wait()
                             : moe.dispatch_fp8(made, x.view()));
    expect_inbox(moe.dispatch_fp8(made, given, given_scales));
  }
}

TEST_F(Fp8, RowsOfAnyWidthArriveWithTheDefinitionsBits) {
  std::uint64_t seed = 0;
  for (const int width : {1, 15, 127, 128, 129, 256, 520, 1000, 1024, on_gpu ? 1032 : 8400}) {
    for (int repeat = 0; repeat < (on_gpu ? 1 : 4); ++repeat) {
      ++seed;
      layer_case layer = random_layer(seed).on(seed % 2 == 0 ? path::planned : path::direct);
      layer.options.hidden = width;
      layer.options.weighting = weighting::output;
      SCOPED_TRACE(layer.describe());
      on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
        detail::with_element(static_cast<detail::element_type>(seed % 3),
                             [&]<class T>(T) { check_fp8<T>(exec, world, layer); });
      });
    }
  }
}

}  // namespace
}  // namespace hmoe::test
