// Both executors are held to each format's definition, bit for bit, and so to each other.
#include "dispatch/plain_case.hpp"
#include "support/format_oracle.hpp"

namespace hmoe::test {
namespace {

using Formats = on_device;

/// Blocks of very different sizes, some all zero, with ties, and with values too small for any code.
template <class T>
std::vector<float> varied_row(int rank, int token, std::int64_t width) {
  constexpr int reach = std::is_same_v<T, float16> ? 3 : 40;
  const int row_exponent = (token % 7 - 3) * reach * (token % 2);
  return as_floats(tabulate<T>(1, width, [&](int, int c) {
    const int run = token + c / 48;
    const float value = token % 3 == 0 ? std::round(noise(rank, token, c) * 24) / 4 : noise(rank, token, c);
    return run % 5 == 4 || token == 5
               ? 0
               : std::ldexp(value, row_exponent - run % 5 * 3 - c % 7 * (token % 3) * 2);
  }));
}

template <class Part>
std::vector<std::uint8_t> bytes_of_part(const executor& exec, Part part) {
  return download(exec, matrix_view{reinterpret_cast<const std::uint8_t*>(part.data), part.rows, part.columns,
                                    part.stride});
}

/// Calls `inspect(coded_rows)` with what arrives on the layer's path.
template <class T, class Coded, class Inspect>
void send_coded(dispatcher<T, executor>& moe, const layer_case& layer, const routing& chosen,
                const Coded& tokens, const Inspect& inspect) {
  if (layer.way == path::tokens) {
    inspect(
        (layer.split ? moe.begin_dispatch_tokens(chosen, tokens).wait() : moe.dispatch_tokens(chosen, tokens))
            .coded());
  } else if (layer.way == path::shared) {
    inspect(
        (layer.split ? moe.begin_dispatch_shared(chosen, tokens).wait() : moe.dispatch_shared(chosen, tokens))
            .coded());
  } else if (layer.way == path::direct) {
    inspect((layer.split ? moe.begin_dispatch(chosen, tokens).wait() : moe.dispatch(chosen, tokens)).coded());
  } else {
    const plan made = moe.plan(chosen);
    inspect((layer.split ? moe.begin_dispatch(made, tokens).wait() : moe.dispatch(made, tokens)).coded());
  }
}

template <class T>
void check_format(const executor& exec, thread_transport& world, const layer_case& layer, row_format format) {
  auto moe = make_dispatcher<T>(exec, world, layer.options);
  const int tokens = layer.tokens[world.rank()];
  const std::int64_t width = layer.options.hidden;
  const float given = format == row_format::nvfp4 && layer.seed % 5 < 2 ? 0.7F : 0;
  defined_rows own{format, given}, expected{format, given};
  std::vector<std::vector<float>> rows;
  for (int token = 0; token < tokens; ++token)
    own.append(rows.emplace_back(varied_row<T>(world.rank() % layer.sources(), token, width)));
  const auto origins = layer.way == path::tokens ? layer.tokens_of(moe.local_experts())
                                                 : layer.inbox_of(moe.local_experts()).rows;
  for (const layer_case::origin from : origins) {
    if (from.rank < 0)
      expected.append_padding(width);
    else
      expected.append(varied_row<T>(from.rank, from.token, width));
  }
  coded_rows shape;
  const auto inspect = [&](const coded_rows& all) {
    moe.synchronize();
    shape = all;
    const coded_rows live = all.slice(0, std::ssize(origins));
    EXPECT_EQ(bytes_of_part(exec, live.codes), expected.codes);
    EXPECT_TRUE(live.scales.columns == 0 ? expected.scales.empty()
                                         : bytes_of_part(exec, live.scales) == expected.scales);
    EXPECT_EQ(live.row_scales.columns == 0 ? std::vector<float>() : download(exec, live.row_scales),
              expected.row_scales);
    if (all.format == row_format::none) return;
    const strided<float> values(exec, live.codes.rows, width, unwritten, layer.gap);
    moe.decode(live, values.view());
    EXPECT_EQ(values.read(), expected.decoded);
  };
  const layer_inputs<T> inputs(exec, layer, world.rank());
  const strided<T> x(exec, tokens, width, [&](int t, int c) { return rows[t][c]; }, layer.gap, layer.shift);
  send_coded(moe, layer, inputs.chosen(), quantize(x.view(), format, given), inspect);

  // The same rows from the user's own quantiser, with or without a name.
  const array<std::uint8_t> codes(exec, own.codes), scales(exec, own.scales);
  const array<float> row_scales(exec, own.row_scales);
  const coded_rows made{as_bytes(matrix_view{codes.data(), tokens, shape.codes.columns}),
                        as_bytes(matrix_view{scales.data(), tokens, shape.scales.columns}),
                        {row_scales.data(), tokens, shape.row_scales.columns},
                        layer.wide_ids ? format : row_format::none};
  send_coded(moe, layer, inputs.chosen(), made, inspect);
}

TEST_F(Formats, RowsOfAnyWidthArriveWithTheDefinitionsBitsOnEveryPath) {
  std::uint64_t seed = 0;
  for (const int width :
       on_gpu ? std::vector{1, 47, 272, 2201} : std::vector{1, 15, 33, 128, 257, 1000, 8192, 8401}) {
    for (const row_format format : quantized_formats) {
      ++seed;
      layer_case layer =
          random_layer(seed, width > 1000 ? 2 : 0).on(static_cast<path>((seed + seed / 6) % 4));
      layer.options.hidden = width;
      layer.options.weighting = weighting::output;
      SCOPED_TRACE(detail::text(name_of(format), " of ", width, ", ", layer.describe()));
      on_ranks(layer.ranks(), [&](const executor& exec, thread_transport& world) {
        detail::with_element(static_cast<detail::element_type>((seed + seed / 6) % 3),
                             [&]<class T>(T) { check_format<T>(exec, world, layer, format); });
      });
    }
  }
}

/// One rank whose one expert gets every token.
template <class T>
class lone_expert {
 public:
  lone_expert(const executor& exec, std::int64_t width, const std::vector<T>& values)
      : moe(make_dispatcher<T>(
            exec, {.experts = 1, .top_k = 1, .hidden = width, .max_tokens = std::ssize(values) / width})),
        x(exec, values),
        ids_(exec, moe.options().max_tokens),
        weights_(exec, moe.options().max_tokens),
        made(moe.plan(routing{ids_.matrix(1), weights_.matrix(1)})) {}

  coded_inbox send(row_format format, float largest = 0) {
    return moe.dispatch(made, quantize(x.matrix(moe.options().hidden), format, largest));
  }

  dispatcher<T, executor> moe;
  array<T> x;

 private:
  array<std::int32_t> ids_;
  array<float> weights_;

 public:
  plan made;
};

TEST_F(Formats, EveryBfloat16HasItsDefinedCode) {
  // Each row holds a binade's values and their neighbours', so every rounding and every scale comes up.
  constexpr int width = 512, rows = 0x7f80 / width + 1;
  const auto values = tabulate<bfloat16>(rows, width, [](int row, int c) {
    const auto bits = static_cast<std::uint32_t>(std::min(row * width + c * 17 % width, 0x7f7f));
    return std::bit_cast<float>(bits << 16) * (c % 3 == 0 ? -1.0F : 1.0F);
  });
  const std::vector<float> floats = as_floats(values);
  std::vector<executor> executors{make_executor()};
#if !HMOE_TEST_CUDA
  executors.emplace_back(host_options{.vectorize = false});
#endif
  for (const row_format format : quantized_formats) {
    defined_rows expected{format};
    for (int row = 0; row < rows; ++row)
      expected.append(std::span(floats).subspan(std::size_t{1} * row * width, width));
    for (const executor& exec : executors)
      EXPECT_TRUE(bytes_of_part(exec, lone_expert(exec, width, values).send(format).coded().codes) ==
                  expected.codes)
          << name_of(format);
  }
}

TEST_F(Formats, ANanOrAnInfinityShowsAfterDecoding) {
  constexpr int width = 300;
  const executor exec = make_executor();
  const std::vector<float> bad{NAN, INFINITY, -INFINITY, NAN, INFINITY, 1};
  const std::vector<int> columns{0, 77, 130, 299, 290, 5};
  lone_expert layer(exec, width, tabulate<float>(std::ssize(bad), width, [&](int t, int c) {
                      return c == columns[t] ? bad[t] : noise(0, t, c);
                    }));
  const array<float> decoded(exec, std::ssize(bad) * width);
  for (const row_format format : quantized_formats) {
    for (const float largest : {0.0F, format == row_format::nvfp4 ? 2.0F : 0.0F}) {
      layer.moe.decode(layer.send(format, largest).coded(), decoded.matrix(width));
      const std::vector<float> got = decoded.read();
      for (std::size_t t = 0; t < bad.size(); ++t)
        EXPECT_EQ(std::isfinite(got[t * width + columns[t]]), std::isfinite(bad[t])) << name_of(format) << t;
      EXPECT_TRUE(
          std::all_of(got.end() - width, got.end(), [](float value) { return std::isfinite(value); }));
    }
  }
}

TEST_F(Formats, ScalesComeInTheLayoutsOfMatrixProducts) {
  constexpr int rows = 133, width = 160, blocks = 5;
  const executor exec = make_executor();
  // MXFP8's scale for this block is the byte below.
  const auto byte = [](int row, int block) { return 1 + (7 * row + 31 * block) % 200; };
  lone_expert layer(exec, width, tabulate<float>(rows, width, [&](int t, int c) {
                      return std::ldexp(448.0F, byte(t, c / 32) - 127);
                    }));
  const coded_inbox arrived = layer.send(row_format::mxfp8);
  const auto arranged = [&]<class Word>(scale_layout layout, Word) {
    const std::int64_t bytes = layer.moe.arranged_bytes(arrived.coded(), layout);
    const array<Word> output(exec, std::vector<Word>(bytes / sizeof(Word), 9));
    layer.moe.arrange_scales(arrived.coded(), layout, {reinterpret_cast<std::byte*>(output.data()), bytes});
    return output.read();
  };
  std::vector<float> by_block(std::size_t{blocks} * 136);
  std::vector<std::uint32_t> packed(std::size_t{2} * 136);
  std::vector<std::uint8_t> tiled(std::size_t{2} * 2 * 512);
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < blocks; ++c) {
      by_block[c * 136 + r] = std::ldexp(1.0F, byte(r, c) - 127);
      packed[c / 4 * 136 + r] |= static_cast<std::uint32_t>(byte(r, c)) << (c % 4 * 8);
      tiled[(r / 128 * 2 + c / 4) * 512 + 16 * (r % 32) + 4 * (r % 128 / 32) + c % 4] = byte(r, c);
    }
  }
  EXPECT_EQ(arranged(scale_layout::by_block, float{}), by_block);
  EXPECT_EQ(arranged(scale_layout::packed_by_block, std::uint32_t{}), packed);
  EXPECT_EQ(arranged(scale_layout::tiled, std::uint8_t{}), tiled);
  EXPECT_TRUE(refuses({"E8M0", "nvfp4"}, [&] {
    layer.moe.arranged_bytes(layer.send(row_format::nvfp4).coded(), scale_layout::packed_by_block);
  }));
}

TEST_F(Formats, MisuseIsRefused) {
  const executor exec = make_executor();
  lone_expert layer(exec, 64, std::vector<float>(128));
  const matrix_view<const std::byte> bytes = as_bytes(layer.x.matrix(64));
  EXPECT_TRUE(refuses({"format is none"}, [&] { layer.send(row_format::none); }));
  EXPECT_TRUE(refuses({"only nvfp4"}, [&] { layer.send(row_format::mxfp4, 1); }));
  EXPECT_TRUE(refuses({"largest_magnitude is -1"}, [&] { layer.send(row_format::nvfp4, -1); }));
  EXPECT_TRUE(refuses({"codes has the shape [2, 256]; it must be [2, 32]"}, [&] {
    layer.moe.dispatch(layer.made, coded_rows{.codes = bytes, .format = row_format::mxfp4});
  }));
  EXPECT_TRUE(refuses({"max_row_bytes"}, [&] { layer.moe.dispatch(layer.made, coded_rows{bytes, bytes}); }));
}

TEST_F(Formats, ACombineQuantisesEachOtherNodesSumOnce) {
  constexpr int tokens = 3, width = 150;
  int turn = 0;
  for (const path way : {path::planned, path::direct, path::tokens, path::shared}) {
    for (const bool windows : {true, false}) {
      const row_format format = quantized_formats[turn++ % quantized_formats.size()];
      SCOPED_TRACE(detail::text(name_of(format), ", path ", static_cast<int>(way)));
      const dispatcher_options options{
          .experts = 3,
          .top_k = 3,
          .hidden = width,
          .max_tokens = tokens,
          .sizing = turn % 3 == 0 ? sizing::fixed : sizing::exact,
          .exchange = {
              .algorithm = algorithm::rail, .topology = topology::from_sizes({2, 1}), .windows = windows}};
      on_ranks(3, [&](const executor& exec, thread_transport& world) {
        auto moe = make_dispatcher<float>(exec, world, options);
        const int batch = way == path::shared ? 0 : world.rank();
        const auto value = [&](int t, int c) { return noise(batch, t, c); };
        const strided<std::int32_t> ids(exec, tokens, 3, [](int, int j) { return j; });
        const strided<float> weights(exec, tokens, 3, [](int, int) { return 1; }),
            x(exec, tokens, width, value), y(exec, tokens, width, unwritten);
        const routing chosen{ids.view(), weights.view()};
        layer_case layer;
        layer.way = way;
        if (way == path::tokens) {
          const token_inbox<float> got = moe.dispatch_tokens(chosen, x.view());
          moe.combine_tokens(got.plan(), got.rows(), y.view(), {}, format);
        } else {
          const inbox<float> arrived = dispatch_on(moe, layer, chosen, x.view());
          moe.begin_combine(arrived.plan(), arrived.rows(), y.view(), {}, format).wait();
        }
        moe.synchronize();
        // The first node's sum is twice the token, and the second's is the token.
        const auto sum_of = [&](int node) {
          auto exact = tabulate<float>(
              tokens, width, [&](int t, int c) { return static_cast<float>(2 - node) * value(t, c); });
          if (way != path::shared && node == world.rank() / 2) return exact;
          defined_rows coded{format};
          for (int t = 0; t < tokens; ++t)
            coded.append(std::span(exact).subspan(std::size_t{1} * t * width, width));
          return coded.decoded;
        };
        std::vector<float> expected = sum_of(0);
        std::ranges::transform(expected, sum_of(1), expected.begin(), std::plus{});
        EXPECT_EQ(y.read(), expected);
      });
    }
  }
}

}  // namespace
}  // namespace hmoe::test
