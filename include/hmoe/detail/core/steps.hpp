// The three kinds of step from which routing and planning are written once for both executors.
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

/// A step whose items from `*live` on have no effect, so that an executor may leave them out. A scan then
/// leaves its sums past `*live` unspecified.
template <class Step>
struct limited_step {
  std::int64_t size;
  Step whole;
  const std::int32_t* live;

  HMOE_HOST_DEVICE Step live_part() const {
    Step part = whole;
    part.size = smaller<std::int64_t>(size, *live);
    return part;
  }
};

template <class Step>
limited_step<Step> limited(const Step& step, const std::int32_t* live) {
  return {step.size, step, live};
}

/// Runs tuples of steps, one after another. `small` says that they have few live items, whatever their sizes.
template <class Backend, class... Tuples>
void run_all(Backend& on, bool small, const Tuples&... tuples) {
  std::apply(
      [&](const auto&... steps) {
        if (small)
          run_in_one_block(on, steps...);
        else
          run(on, steps...);
      },
      std::tuple_cat(tuples...));
}

template <class Body>
each_step<Body> each(std::int64_t size, const Body& body) {
  return {size, body};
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

struct saturating_add {
  HMOE_HOST_DEVICE std::int32_t operator()(std::int32_t a, std::int32_t b) const {
    return static_cast<std::int32_t>(smaller<std::int64_t>(std::int64_t{a} + b, INT32_MAX));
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
