// The row kernels on one rank and the layout transforms, each beside a copy that moves as many bytes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "kernels/plans.hpp"

namespace hmoe::bench {

/// Its reads and writes add up to `pair.bytes`.
template <class Device>
paired_benchmark beside_a_copy(const Device& device, paired_benchmark pair) {
  const std::int64_t size = pair.bytes / 2;
  const auto both = std::make_shared<buffer<std::byte>>(device.exec, 2 * size);
  pair.reference = device.time([=] { copy_bytes(device.exec, both->data() + size, both->data(), size); });
  return pair;
}

/// A planned layer with its tokens.
template <class Executor>
struct loaded_layer : single_rank_layer<Executor> {
  loaded_layer(const Executor& exec, const gate_shape& shape, std::int64_t width)
      : single_rank_layer<Executor>(exec, shape, width), hidden(width), values(shape.tokens * hidden) {
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = bfloat16(1 + static_cast<float>(mix(0, i) % 128) / 128);
    tokens = {exec, values};
    this->route_and_plan({});
  }

  /// Of the tokens, and of an inbox with rows of this size.
  std::int64_t bytes_with(std::int64_t row_bytes) const {
    return this->batch.shape.tokens *
           (hidden * std::int64_t{sizeof(bfloat16)} + this->batch.shape.k * row_bytes);
  }
  std::int64_t bytes() const { return bytes_with(hidden * std::int64_t{sizeof(bfloat16)}); }
  float value(std::int64_t token, std::int64_t column) const {
    return static_cast<float>(values[token * hidden + column]);
  }

  std::int64_t hidden;
  std::vector<bfloat16> values;  ///< From 1 to 2, so that a relative error means something.
  buffer<bfloat16> tokens;
  inbox<bfloat16> plain;
  coded_inbox coded;
};

template <class Device, class Layer>
paired_benchmark dispatch_benchmark(const Device& device, const std::shared_ptr<Layer>& layer) {
  const auto work = [=] {
    layer->plain = {};
    layer->plain = layer->moe.dispatch(layer->made, layer->tokens.matrix(layer->hidden));
  };
  const auto is_right = [=] {
    const matrix_view<bfloat16> rows = layer->plain.rows();
    const auto got = download(device.exec, vector_view{rows.data, rows.rows * rows.stride});
    return layer->every_row([&](std::int64_t token, std::int64_t row) {
      return std::memcmp(&got[row * rows.stride], &layer->values[token * layer->hidden],
                         layer->hidden * sizeof(bfloat16)) == 0;
    });
  };
  return {.work = device.time(work), .reference = {}, .is_right = is_right, .bytes = layer->bytes()};
}

/// The experts return their input, so a token comes back times the sum of its weights.
template <class Layer>
bool is_combined(const Layer& layer, const buffer<bfloat16>& output) {
  constexpr float tolerance = 0x1.01p-8F;  // half a step of bfloat16, and a little
  const std::int64_t k = layer.batch.shape.k;
  const std::vector<float> weights = layer.batch.chosen().weights;
  const std::vector<bfloat16> got = download(layer.batch.exec, output.view());
  for (std::int64_t token = 0; token < layer.batch.shape.tokens; ++token) {
    const float weight = std::accumulate(&weights[token * k], &weights[token * k] + k, 0.0F);
    for (std::int64_t column = 0; column < layer.hidden; ++column) {
      const auto sum = static_cast<float>(got[token * layer.hidden + column]);
      if (!(std::abs(sum / (weight * layer.value(token, column)) - 1) <= tolerance)) return false;
    }
  }
  return true;
}

template <class Device, class Layer>
paired_benchmark combine_benchmark(const Device& device, const std::shared_ptr<Layer>& layer) {
  layer->plain = layer->moe.dispatch(layer->made, layer->tokens.matrix(layer->hidden));
  const auto output = std::make_shared<buffer<bfloat16>>(device.exec, std::ssize(layer->values));
  const auto work = [=] {
    layer->moe.combine(layer->made, layer->plain.rows(), output->matrix(layer->hidden));
  };
  const auto is_right = [=] { return is_combined(*layer, *output); };
  return {.work = device.time(work), .reference = {}, .is_right = is_right, .bytes = layer->bytes()};
}

/// DeepSeek-V3's gate, direct dispatch and combine, as a decoding step runs them.
template <class Device>
void add_step_benchmark(const suite_settings& settings, const Device& device) {
  const model_shape model = deepseek_shape;
  const gate_shape shape{settings.tokens(128), model.experts, model.top_k};
  add_benchmark(
      settings, text("step/", device.name, "/", model.name, "/", shape.tokens), share_of_copy_rate, [=] {
        const auto layer =
            std::make_shared<loaded_layer<decltype(device.exec)>>(device.exec, shape, model.hidden);
        const auto output = std::make_shared<buffer<bfloat16>>(device.exec, std::ssize(layer->values));
        const auto work = [=] {
          layer->plain = {};
          layer->batch.route_with(gates::deepseek_v3);
          layer->plain = layer->moe.dispatch(layer->batch.choices(), layer->tokens.matrix(layer->hidden));
          layer->moe.combine(layer->plain.plan(), layer->plain.rows(), output->matrix(layer->hidden));
        };
        const auto is_right = [=] { return is_combined(*layer, *output); };
        return beside_a_copy(
            device,
            {.work = device.time(work), .reference = {}, .is_right = is_right, .bytes = 2 * layer->bytes()});
      });
}

/// A quantising dispatch beside the plain one.
template <class Device, class Layer>
paired_benchmark format_benchmark(const Device& device, const std::shared_ptr<Layer>& layer,
                                  row_format format) {
  const auto work = [=] {
    layer->plain = {};
    layer->coded = {};
    layer->coded = layer->moe.dispatch(layer->made, quantize(layer->tokens.matrix(layer->hidden), format));
  };
  const auto is_right = [=] {
    work();  // the reference uses the same inbox
    // Half a step of the codes, for values from 1 to 2.
    const float tolerance = format == row_format::mxfp4 || format == row_format::nvfp4 ? 0.25F : 0x1.01p-4F;
    const buffer<bfloat16> values(device.exec, layer->made.inbox_rows() * layer->hidden);
    layer->moe.decode(layer->coded.coded(), values.matrix(layer->hidden));
    const std::vector<bfloat16> got = download(device.exec, values.view());
    return layer->every_row([&](std::int64_t token, std::int64_t row) {
      for (std::int64_t column = 0; column < layer->hidden; ++column) {
        const auto value = static_cast<float>(got[row * layer->hidden + column]);
        if (!(std::abs(value / layer->value(token, column) - 1) <= tolerance)) return false;
      }
      return true;
    });
  };
  return {.work = device.time(work),
          .reference = device.time([=] {
            layer->plain = {};
            layer->coded = {};
            layer->plain = layer->moe.dispatch(layer->made, layer->tokens.matrix(layer->hidden));
          }),
          .is_right = is_right,
          .bytes = layer->bytes_with(coded_row_bytes(format, layer->hidden))};
}

template <class Device>
void add_row_benchmarks(const suite_settings& settings, const Device& device, std::int64_t tokens) {
  using layer_type = loaded_layer<decltype(device.exec)>;
  const auto add = [&](const char* kernel,
                       paired_benchmark (*make)(const Device&, const std::shared_ptr<layer_type>&)) {
    for (const model_shape& model : {switch_shape, mixtral_shape, qwen3_shape, deepseek_shape}) {
      const gate_shape shape{settings.tokens(tokens), model.experts, model.top_k};
      add_benchmark(settings, text(kernel, "/", device.name, "/", model.name, "/", shape.tokens),
                    share_of_copy_rate, [=] {
                      const auto layer = std::make_shared<layer_type>(device.exec, shape, model.hidden);
                      return beside_a_copy(device, make(device, layer));
                    });
    }
  };
  add("dispatch", dispatch_benchmark);
  add("dispatch_fp8", [](const Device& on, const std::shared_ptr<layer_type>& layer) {
    return format_benchmark(on, layer, row_format::fp8);
  });
  add("combine", combine_benchmark);
  const gate_shape shape{settings.tokens(tokens), deepseek_shape.experts, deepseek_shape.top_k};
  for (const row_format format : quantized_formats) {
    add_benchmark(
        settings, text("format/", device.name, "/", name_of(format), "/", shape.tokens), speedup, [=] {
          return format_benchmark(
              device, std::make_shared<layer_type>(device.exec, shape, deepseek_shape.hidden), format);
        });
  }
}

template <class Device>
paired_benchmark transpose_benchmark(const Device& device, block_transpose shape, std::int64_t bytes) {
  std::vector<std::int32_t> places(bytes / sizeof(std::int32_t));
  std::iota(places.begin(), places.end(), 0);
  const auto input = std::make_shared<buffer<std::int32_t>>(device.exec, places);
  const auto output = std::make_shared<buffer<std::int32_t>>(device.exec, std::ssize(places));
  const auto is_right = [=] {
    const std::vector<std::int32_t> got = download(device.exec, output->view());
    const std::int64_t cell = std::ssize(got) / (shape.rows * shape.columns);
    auto next = got.begin();
    for (std::int64_t column = 0; column < shape.columns; ++column) {
      for (std::int64_t row = 0; row < shape.rows; ++row) {
        for (std::int64_t i = 0; i < cell; ++i) {
          if (*next++ != (row * shape.columns + column) * cell + i) return false;
        }
      }
    }
    return true;
  };
  return {.work = device.time([=] { transpose_blocks(device.exec, shape, input->view(), output->view()); }),
          .reference = {},
          .is_right = is_right,
          .bytes = 2 * bytes};
}

/// What a leader reorders, on nodes of 8 ranks.
template <class Device>
void add_layout_benchmarks(const suite_settings& settings, const Device& device) {
  constexpr int ranks_per_node = 8;
  const std::int64_t kibibytes = settings.quick ? 64 : 128 * 1024;
  for (const int nodes : {2, 32}) {
    const auto add = [&](const char* which, block_transpose shape) {
      add_benchmark(
          settings,
          text("layout/", device.name, "/", which, "/", nodes, "x", ranks_per_node, "/", kibibytes, "KiB"),
          share_of_copy_rate,
          [=] { return beside_a_copy(device, transpose_benchmark(device, shape, kibibytes * 1024)); });
    };
    add("before_exchange", before_leader_exchange(nodes, ranks_per_node));
    add("after_exchange", after_leader_exchange(nodes, ranks_per_node));
  }
}

}  // namespace hmoe::bench
