// The kinds of step from which routing and planning are written once for both executors.
//
// `run(backend, steps...)` does the steps in order, and each sees what the earlier ones wrote. A GPU does a
// chain of small steps in one launch. Bodies are copyable structs with a HMOE_HOST_DEVICE call operator.
#pragma once

#include <cstdint>
#include <tuple>

#include <hmoe/detail/core/atomics.hpp>
#include <hmoe/detail/values/integer_math.hpp>

namespace hmoe::detail {

/// Calls `body(i)` for every i below `size`, in any order or all at once.
template <class Body>
struct each_step {
  std::int64_t size;
  Body body;
};

/// An `each_step` that a GPU always leaves to one block, because it is short or because it waits for peers.
template <class Body>
struct few_step {
  std::int64_t size;
  Body body;
};

/// The first of the steps after a row job, if it does not depend on that job. A GPU does it meanwhile.
template <class Body>
struct meanwhile : few_step<Body> {
  explicit meanwhile(const few_step<Body>& step) : few_step<Body>(step) {}
};

/// `sums[i]` becomes the sum of `value(j)` over j < i, for i up to and including `size`.
/// Values are not negative, and sums saturate.
template <class Value>
struct scan_step {
  std::int64_t size;
  Value value;
  std::int32_t* sums;
};

/// Stable ranking: `ordinals[i]` becomes the number of j < i with the same `key(j)`, and `counts[b]` the
/// number of keys equal to b. Keys are below `bins`; a negative key is left out, and its ordinal unspecified.
template <class Key>
struct rank_step {
  std::int64_t size;
  std::int32_t bins;
  Key key;
  std::int32_t* ordinals;
  std::int32_t* counts;
};

/// Rounds of `phases` phases, until `most_rounds` or a round in which no `body(phase, i)` gives true. Each
/// phase is a `few_step`.
template <class Body>
struct settle_step {
  std::int64_t size;
  Body body;
  std::int32_t phases;
  std::int32_t most_rounds;
};

/// A step that ends at `*live * scale` items, if `live` is given and that is before its size.
template <class Step>
struct limited_step {
  std::int64_t size;
  Step whole;
  const std::int32_t* live;
  std::int64_t scale;

  HMOE_HOST_DEVICE std::int64_t live_size() const {
    return live == nullptr ? size : smaller<std::int64_t>(size, *live * scale);
  }
};

template <class Step>
limited_step<Step> limited(const Step& step, const std::int32_t* live, std::int64_t scale = 1) {
  return {step.size, step, live, scale};
}

/// Runs tuples of steps, one after another.
template <class Backend, class... Tuples>
void run_all(Backend& on, const Tuples&... tuples) {
  std::apply([&](const auto&... steps) { run(on, steps...); }, std::tuple_cat(tuples...));
}

template <class Body>
each_step<Body> each(std::int64_t size, const Body& body) {
  return {size, body};
}

template <class Body>
few_step<Body> few(std::int64_t size, const Body& body) {
  return {size, body};
}

/// A body or a value by cell of a table. `row_body(row)` gives what to call with each column, and with
/// whether it is the last. So the host does a row's common work once, and has a simple loop for the other
/// columns.
template <class RowBody>
struct by_cell {
  RowBody row_body;
  divisor rows;
  divisor columns;
  bool column_major;

  std::int64_t size() const { return std::int64_t{rows} * columns; }
  HMOE_HOST_DEVICE auto operator()(std::int64_t cell) const {
    const auto [outer, inner] = split_index(cell, column_major ? rows : columns);
    const auto other = static_cast<std::int32_t>(outer);
    const std::int32_t column = column_major ? other : inner;
    return row_body(column_major ? inner : other)(column, column == columns - 1);
  }
};

template <class RowBody>
few_step<by_cell<RowBody>> few(const by_cell<RowBody>& body) {
  return {body.size(), body};
}

template <class First, class Second>
struct both_bodies {
  /// The second step starts in a warp of its own.
  static constexpr std::int64_t alignment = 32;

  few_step<First> first;
  std::int64_t second_start;
  Second second;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (i < first.size) first.body(i);
    if (i >= second_start) second(i - second_start);
  }
};

/// Two steps that do not depend on each other, so that a GPU waits for their loads together.
template <class First, class Second>
few_step<both_bodies<First, Second>> both(const few_step<First>& first, const few_step<Second>& second) {
  const std::int64_t start = round_up(first.size, both_bodies<First, Second>::alignment);
  return {second.size == 0 ? first.size : start + second.size, {first, start, second.body}};
}

template <class Value>
scan_step<Value> scan(std::int64_t size, const Value& value, std::int32_t* sums) {
  return {size, value, sums};
}

template <class Key>
rank_step<Key> rank_keys(std::int64_t size, std::int32_t bins, const Key& key, std::int32_t* ordinals,
                         std::int32_t* counts) {
  return {size, bins, key, ordinals, counts};
}

/// For values that are not negative.
struct saturating_add {
  HMOE_HOST_DEVICE std::int32_t operator()(std::int32_t a, std::int32_t b) const {
    return static_cast<std::int32_t>(
        smaller<std::uint32_t>(static_cast<std::uint32_t>(a) + static_cast<std::uint32_t>(b), INT32_MAX));
  }
};

/// The body that sets an array to one value.
template <class T>
struct fill_with {
  T* values;
  T value;
  HMOE_HOST_DEVICE void operator()(std::int64_t i) const { values[i] = value; }
};

/// The value or key that is read from an array.
struct read_from {
  const std::int32_t* values;
  HMOE_HOST_DEVICE std::int32_t operator()(std::int64_t i) const { return values[i]; }
};

}  // namespace hmoe::detail
