// One rank's inputs and outputs in the executor's memory, which all algorithms share.
#pragma once

#include <vector>

#include "common/buffer.hpp"
#include "dispatch/workload.hpp"

namespace hmoe::bench {

template <class T, class Value>
std::vector<T> tabulate(std::int64_t rows, std::int64_t columns, const Value& value) {
  std::vector<T> values(rows * columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column)
      values[row * columns + column] = T(value(row, column));
  }
  return values;
}

template <class Executor, class T>
std::vector<float> download_floats(const Executor& exec, vector_view<T> view) {
  const auto values = download(exec, view);
  return tabulate<float>(1, view.size,
                         [&](std::int64_t, std::int64_t i) { return static_cast<float>(values[i]); });
}

template <class T, class Executor>
struct token_batch {
  token_batch(rank_context& rank, const layer_settings& asked, const workload& values, const Executor& where)
      : context(rank),
        settings(asked),
        work(values),
        exec(where),
        ids(where, values.own_ids()),
        weights(where, tabulate<float>(asked.tokens, asked.top_k,
                                       [&](auto t, auto j) { return values.weight(t, j); })),
        x(where,
          tabulate<T>(asked.tokens, asked.hidden, [&](auto t, auto c) { return values.token_value(t, c); })),
        y(where, asked.tokens * asked.hidden),
        dy(where, tabulate<T>(asked.backward ? asked.tokens : 0, asked.hidden,
                              [&](auto t, auto c) { return values.output_gradient(t, c); })),
        dx(where, dy.view().size),
        dweights(where, asked.backward ? asked.tokens * asked.top_k : 0) {}

  /// The rows of this rank's tokens.
  template <class U>
  matrix_view<U> live(matrix_view<U> all) const {
    return all.slice(0, settings.tokens_of(context.rank()));
  }
  routing chosen() const {
    return {live(ids.matrix(settings.top_k)), live(weights.matrix(settings.top_k)), nullptr,
            settings.step_bound ? settings.tokens : 0};
  }
  matrix_view<T> rows(const buffer<T>& of) const { return of.matrix(settings.hidden); }

  /// Of a token on its way out.
  std::int64_t wire_bytes() const {
    return settings.quantizes() ? work.packed_rows().bytes : settings.hidden * std::int64_t{sizeof(T)};
  }

  /// For this layer on one rank; `exchange` is left to the caller.
  dispatcher_options options() const {
    return {.experts = settings.experts,
            .top_k = settings.top_k,
            .hidden = settings.hidden,
            .max_tokens = settings.max_tokens,
            .summation = settings.combine == "by-choice" ? summation::by_choice : summation::by_node,
            .sizing = settings.fixed ? sizing::fixed : sizing::exact,
            // `combine` copies the experts' own rows into an inbox.
            .inboxes = (settings.quantizes() || settings.backward ? 2 : 1) + (settings.own_rows ? 1 : 0)};
  }

  rank_context& context;
  const layer_settings& settings;
  const workload& work;
  Executor exec;
  buffer<std::int32_t> ids;
  buffer<float> weights;
  buffer<T> x;
  buffer<T> y;
  buffer<T> dy;
  buffer<T> dx;
  buffer<float> dweights;
};

}  // namespace hmoe::bench
