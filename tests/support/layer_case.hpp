// A random layer, and a plain oracle for it. Every rank can work out every other's inputs from the seed.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <sstream>

#include "support/ranks.hpp"

namespace hmoe::test {

using path = dispatch_path;
inline constexpr std::array direct_paths{path::direct, path::tokens, path::shared};

struct layer_case {
  std::uint64_t seed = 0;
  dispatcher_options options;
  std::vector<int> tokens;  // by rank
  int output_width = 0;
  int gap = 0;    // between rows of the user's matrices
  int shift = 0;  // of their first element from an aligned address
  bool wide_ids = false;
  bool in_place = false;
  bool split = false;
  path way = path::planned;

  /// The same layer on another path, as far as that takes its options.
  layer_case on(path other) const {
    layer_case made = *this;
    made.way = other;
    if (other == path::tokens) {
      made.options.summation = summation::by_node;
      if (options.weighting == weighting::input) made.options.weighting = weighting::expert;
    }
    if (other == path::shared) made.tokens.assign(tokens.size(), tokens.front());
    return made;
  }

  int ranks() const { return static_cast<int>(tokens.size()); }
  int sources() const { return way == path::shared ? 1 : ranks(); }
  int k() const { return static_cast<int>(options.top_k); }
  std::uint64_t draw(int what, int rank, int token, int column) const {
    return detail::mix(
        detail::mix(detail::mix(detail::mix(seed, what), way == path::shared ? 0 : rank), token), column);
  }

  /// Skewed, with repeats and some -1.
  int id(int rank, int token, int choice) const {
    const std::uint64_t bits = draw(0, rank, token, choice);
    if (bits % 8 == 0) return no_expert;
    return static_cast<int>(std::min((bits >> 8) % options.experts, (bits >> 32) % options.experts));
  }
  // Small integers and halves: every product and sum is exact in any element type, in any order.
  float weight(int rank, int token, int choice) const {
    return static_cast<float>(draw(1, rank, token, choice) % 2 + 1) / 2;
  }
  float x(int rank, int token, int column) const {
    return static_cast<float>(draw(2, rank, token, column) % 7) - 3;
  }
  float dy(int rank, int token, int column) const {
    return static_cast<float>(draw(3, rank, token, column) % 5) - 2;
  }
  /// What the experts and their backward give for a row: it names the choice, so a misplaced row shows.
  float result(int what, int rank, int token, int choice, int column) const {
    return static_cast<float>(draw(4 + what + 2 * choice, rank, token, column) % 7) - 3;
  }

  struct origin {
    int rank = -1;  // padding
    int token = 0;
    int choice = 0;
  };
  struct expected_inbox {
    std::vector<origin> rows;
    std::vector<std::int32_t> offsets{0}, counts;
  };

  /// By expert, then source rank, then token.
  expected_inbox inbox_of(std::span<const std::int32_t> experts) const {
    expected_inbox made;
    for (const int expert : experts) {
      for (int rank = 0; rank < sources(); ++rank) {
        for (int i = 0; i < tokens[rank] * k(); ++i) {
          if (id(rank, i / k(), i % k()) == expert) made.rows.push_back({rank, i / k(), i % k()});
        }
      }
      made.counts.push_back(static_cast<int>(made.rows.size()) - made.offsets.back());
      if (options.rows_per_expert != 0) made.rows.resize(made.offsets.back() + options.rows_per_expert);
      while (made.rows.size() % options.row_alignment != 0) made.rows.emplace_back();
      made.offsets.push_back(static_cast<int>(made.rows.size()));
    }
    return made;
  }

  /// For `dispatch_tokens`: by source rank, then token.
  std::vector<origin> tokens_of(std::span<const std::int32_t> experts) const {
    std::vector<origin> rows;
    for (int rank = 0; rank < ranks(); ++rank) {
      for (int token = 0; token < tokens[rank]; ++token) {
        int choice = 0;
        while (choice < k() && std::ranges::count(experts, id(rank, token, choice)) == 0) ++choice;
        if (choice < k()) rows.push_back({rank, token, choice});
      }
    }
    return rows;
  }

  std::string describe() const {
    return detail::text(
        "seed ", seed, ", ", ranks(), " ranks, ", options.exchange.topology.nodes(), " nodes, ",
        name_of(options.exchange.algorithm), options.exchange.windows ? ", windows" : ", messages",
        options.sizing == sizing::fixed ? ", fixed" : ", exact", ", path ", static_cast<int>(way));
  }
};

inline layer_case random_layer(std::uint64_t seed, int ranks = 0) {
  std::mt19937_64 random(seed);
  const auto pick = [&](int least, int most) {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  layer_case made;
  made.seed = seed;
  std::vector<int> labels(ranks > 0 ? ranks : pick(1, 6));
  const int nodes = pick(1, 3);
  for (int& label : labels) {
    label = pick(1, nodes);
    made.tokens.push_back(pick(0, 4) == 0 ? 0 : pick(1, 12));
  }
  const auto width = [&] { return pick(0, 1) == 0 ? pick(1, 70) : 8 * pick(1, 9); };
  dispatcher_options& options = made.options;
  options = {.experts = pick(1, 14),
             .top_k = pick(1, 5),
             .hidden = width(),
             .max_tokens = std::ranges::max(made.tokens) + pick(0, 2)};
  options.summation = static_cast<summation>(pick(0, 1));
  options.sizing = pick(0, 2) == 0 ? sizing::fixed : sizing::exact;
  options.weighting = static_cast<weighting>(pick(0, 2));
  options.row_alignment = pick(0, 1) == 0 ? 1 : pick(2, 8);
  options.exchange = {.algorithm = every_algorithm[pick(0, 3)],
                      .topology = topology::from_labels(labels),
                      .windows = pick(0, 2) != 0,
                      .network_message_bytes = pick(0, 1) * 200};
  made.in_place = pick(0, 1) == 0;
  made.output_width = made.in_place ? static_cast<int>(options.hidden) : width();
  options.max_row_bytes = made.output_width * std::int64_t{sizeof(float)};
  made.gap = pick(0, 1) * pick(1, 8);
  made.shift = pick(0, 1) * pick(1, 3);
  made.wide_ids = pick(0, 1) == 0;
  made.split = pick(0, 2) == 0;

  // Often the bound is met exactly, so that a staging buffer sized from it has no slack.
  const placement even = placement::even(options.experts, made.ranks());
  std::int64_t most_rows = 1, most_of_expert = 1;
  for (int rank = 0; rank < made.ranks(); ++rank) {
    const auto inbox = made.inbox_of(even.experts_of(rank));
    most_rows = std::max(most_rows, std::ssize(inbox.rows));
    for (const std::int64_t count : inbox.counts) most_of_expert = std::max(most_of_expert, count);
  }
  const int bound = pick(0, 3);
  if (bound == 0) options.rows_per_expert = detail::round_up(most_of_expert, options.row_alignment);
  if (bound >= 2) options.max_inbox_rows = most_rows;
  return made;
}

/// The values of `value(row, column)`, row after row.
template <class T, class Value>
std::vector<T> tabulate(std::int64_t rows, std::int64_t columns, const Value& value) {
  std::vector<T> values;
  values.reserve(rows * columns);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) values.push_back(T(value(row, column)));
  }
  return values;
}

template <class T>
std::vector<float> as_floats(const std::vector<T>& values) {
  std::vector<float> floats;
  floats.reserve(values.size());
  for (const T value : values) floats.push_back(static_cast<float>(value));
  return floats;
}

/// A matrix in the executor's memory with gaps between its rows, which must stay untouched.
template <class T>
class strided {
 public:
  template <class Value>
  strided(const executor& exec, std::int64_t rows, std::int64_t columns, const Value& value, int gap = 0,
          int shift = 0)
      : exec_(exec),
        shift_(shift),
        memory_(exec, tabulate<T>(1, shift + rows * (columns + gap),
                                  [&](int, int i) {
                                    const std::int64_t column = (i - shift) % (columns + gap);
                                    return i < shift || column >= columns
                                               ? T(guard)
                                               : T(value(static_cast<int>((i - shift) / (columns + gap)),
                                                         static_cast<int>(column)));
                                  })),
        view_{memory_.data() + shift, rows, columns, columns + gap} {}

  matrix_view<T> view() const { return view_; }
  std::vector<float> read() const {
    const std::vector<float> all = as_floats(memory_.read());
    for (std::int64_t i = 0; i < std::ssize(all); ++i) {
      if (i >= shift_ && (i - shift_) % view_.stride < view_.columns) continue;
      EXPECT_EQ(all[i], guard) << "a gap was written";
    }
    return as_floats(download(exec_, view_));
  }

 private:
  static constexpr float guard = 96;

  executor exec_;
  int shift_;
  array<T> memory_;
  matrix_view<T> view_;
};

/// For outputs: a value that no result has.
inline float unwritten(int /*row*/, int /*column*/) { return -112; }

}  // namespace hmoe::test
