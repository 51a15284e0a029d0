// A layer whose buffers have room for a few rows at first, and steps of any size through it.
#pragma once

#include <hmoe/detail/dispatch/memory/growth.hpp>

#include "support/small_layer.hpp"

namespace hmoe::test {

/// A `max_row_bytes` so long that buffers start with this many rows. Only the rows' first bytes are touched.
inline std::int64_t row_bytes_for_room(int rows) { return detail::ceil_div(detail::starting_bytes, rows); }

inline dispatcher_options growing_options(int ranks, const exchange_options& exchange) {
  return {.experts = ranks,
          .top_k = 2,
          .hidden = 1,
          .max_tokens = 1000,
          .max_row_bytes = row_bytes_for_room(16),
          .exchange = exchange};
}

/// Plans on construction. Every token goes to the next two ranks, whose experts change nothing.
class growing_step {
 public:
  growing_step(const executor& exec, float_dispatcher& moe, int tokens)
      : moe_(moe),
        ids_(exec, tokens, 2, [&](int, int j) { return (moe.rank() + 1 + j) % moe.size(); }),
        weights_(exec, tokens, 2, [](int, int j) { return 1 + j; }),
        x_(exec, tokens, 1, [&](int t, int) { return value(t); }),
        y_(exec, tokens, 1, unwritten),
        plan_(moe.plan(routing{ids_.view(), weights_.view()})) {}

  void send() { arrived_ = moe_.dispatch(plan_, x_.view()); }
  void bring_back() { moe_.combine(plan_, std::exchange(arrived_, {}).rows(), y_.view()); }
  void expect_output() const {
    moe_.synchronize();
    EXPECT_EQ(y_.read(), tabulate<float>(plan_.tokens(), 1, [&](int t, int) { return 3 * value(t); }));
  }
  void expect_return() {
    bring_back();
    expect_output();
  }

 private:
  float value(int token) const {
    return static_cast<float>(1000 * ids_.view().rows + 10 * token + moe_.rank());
  }

  float_dispatcher& moe_;
  strided<std::int32_t> ids_;
  strided<float> weights_, x_, y_;
  plan plan_;
  inbox<float> arrived_;
};

}  // namespace hmoe::test
