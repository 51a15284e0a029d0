// A layer through the C API, on this build's executor and any transport.
#pragma once

#include <hmoe/hmoe.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "support/device.hpp"
#include "support/errors.hpp"

namespace hmoe::test {

/// It throws, so that the other ranks' waits end too.
inline void succeed(hmoe_status status) {
  if (status != HMOE_SUCCESS) throw std::runtime_error(hmoe_last_error());
}

inline testing::AssertionResult gives(hmoe_status expected, std::string_view phrase, hmoe_status status) {
  if (status != expected)
    return testing::AssertionFailure() << hmoe_status_name(status) << ": " << hmoe_last_error();
  return mentions(hmoe_last_error(), {phrase});
}

/// Owns what `create(arguments..., &handle)` makes.
template <class Handle>
class owned {
 public:
  template <class Create, class... Arguments>
  owned(void (*destroy)(Handle*), Create create, Arguments... arguments) : handle_(nullptr, destroy) {
    Handle* made = nullptr;
    succeed(create(arguments..., &made));
    handle_.reset(made);
  }
  Handle* get() const { return handle_.get(); }
  operator Handle*() const { return get(); }

 private:
  std::unique_ptr<Handle, void (*)(Handle*)> handle_;
};

inline owned<hmoe_executor> c_executor([[maybe_unused]] const executor& exec) {
#if HMOE_TEST_CUDA
  return {hmoe_executor_destroy, hmoe_executor_create_cuda, exec.stream()};
#else
  return {hmoe_executor_destroy, hmoe_executor_create_host, 0};
#endif
}

/// A struct that starts with its size, and is otherwise 0.
template <class Struct>
Struct sized() {
  Struct made{};
  made.struct_size = sizeof made;
  return made;
}

/// An array, and C's view of it.
template <class T>
struct c_array : array<T> {
  c_array(const executor& exec, const std::vector<T>& values, std::int64_t columns,
          hmoe_type type = HMOE_FLOAT32)
      : array<T>(exec, values), c{this->data(), std::ssize(values) / columns, columns, type, 0} {}

  hmoe_matrix c;
};

/// Values are small integers and weights are powers of two, so that every sum is exact.
class c_layer {
 public:
  static constexpr int experts = 4, k = 2, hidden = 128, tokens = 6;
  static constexpr float weight_of_choice[k] = {0.5F, 0.25F};

  static hmoe_dispatcher_options usual() {
    auto options = sized<hmoe_dispatcher_options>();
    options.experts = experts;
    options.top_k = k;
    options.hidden = hidden;
    options.max_tokens = tokens;
    return options;
  }

  template <class Value>
  static auto table(int columns, const Value& value) -> std::vector<decltype(value(0, 0))> {
    std::vector<decltype(value(0, 0))> all(tokens * columns);
    for (int i = 0; i < tokens * columns; ++i) all[i] = value(i / columns, i % columns);
    return all;
  }

  c_layer(const executor& on, hmoe_transport* world, int client,
          const hmoe_dispatcher_options& options = usual())
      : exec(on),
        rank(client),
        moe(hmoe_dispatcher_destroy, hmoe_dispatcher_create, c_executor(on).get(), world, &options) {}

  std::int32_t id(int token, int choice) const { return (rank + token + choice) % experts; }
  /// Each row's largest magnitude is 4, so that every format's scale is exact too.
  float value(int token, int column) const {
    constexpr float cycle[] = {4, 1, -2, 0, 2};
    return cycle[(rank + token + column) % std::size(cycle)];
  }
  /// Of experts that multiply by their id plus 1.
  std::vector<float> expected() const {
    return table(hidden, [&](int token, int column) {
      float factor = 0;
      for (int j = 0; j < k; ++j) factor += weight_of_choice[j] * static_cast<float>(id(token, j) + 1);
      return factor * value(token, column);
    });
  }

  hmoe_inbox_info arrived(const hmoe_inbox* in = nullptr) const {
    succeed(hmoe_dispatcher_synchronize(moe));
    auto info = sized<hmoe_inbox_info>();
    succeed(hmoe_inbox_describe(in == nullptr ? inbox : in, &info));
    return info;
  }
  hmoe_plan_info planned() const {
    auto info = sized<hmoe_plan_info>();
    succeed(hmoe_plan_describe(arrived().plan, &info));
    return info;
  }

  template <class T = float>
  std::vector<T> read(const hmoe_matrix& view) const {
    succeed(hmoe_dispatcher_synchronize(moe));
    return download(exec, matrix_view{static_cast<T*>(view.data), view.rows, view.columns,
                                      view.stride == 0 ? view.columns : view.stride});
  }

  /// On rows without gaps, in the inbox's order.
  void run_experts(const hmoe_matrix& rows) const {
    const hmoe_inbox_info info = arrived();
    const hmoe_plan_info plan = planned();
    std::vector<float> factors(rows.rows), values = read(rows);
    if (info.slots.data != nullptr) {
      const auto slots = read<std::int32_t>(info.slots);
      const auto shares = read(info.weights);
      for (std::size_t i = 0; i < slots.size(); ++i) {
        if (slots[i] != HMOE_NO_EXPERT)
          factors[i / k] += shares[i] * static_cast<float>(plan.local_experts[slots[i]] + 1);
      }
    } else {
      const auto offsets = download(exec, vector_view{plan.offsets, plan.slots + 1});
      for (int slot = 0; slot < plan.slots; ++slot)
        std::fill(factors.begin() + offsets[slot], factors.begin() + offsets[slot + 1],
                  plan.local_experts[slot] + 1);
    }
    for (std::size_t i = 0; i < values.size(); ++i) values[i] *= factors[i / hidden];
    upload(exec, static_cast<float*>(rows.data), values);
  }

  /// Runs the experts on these rows, brings them back, and checks the output.
  void finish(const hmoe_matrix& rows) const {
    upload(exec, y.data(), std::vector<float>(tokens * hidden, -1));
    run_experts(rows);
    succeed(hmoe_combine(moe, arrived().plan, &rows, &y.c, nullptr));
    EXPECT_EQ(read(y.c), expected());
  }

  void check(hmoe_path path = HMOE_PATH_DIRECT) const {
    succeed(hmoe_dispatch(moe, path, &choices, &x.c, nullptr, inbox));
    finish(arrived().rows);
  }

  executor exec;
  int rank;
  owned<hmoe_dispatcher> moe;
  owned<hmoe_inbox> inbox{hmoe_inbox_destroy, hmoe_inbox_create};
  c_array<std::int32_t> ids{exec, table(k, [&](int t, int j) { return id(t, j); }), k, HMOE_INT32};
  c_array<float> weights{exec, table(k, [](int, int j) { return weight_of_choice[j]; }), k};
  c_array<float> x{exec, table(hidden, [&](int t, int c) { return value(t, c); }), hidden};
  c_array<float> y{exec, std::vector<float>(tokens* hidden), hidden};
  hmoe_routing choices{ids.c, weights.c, nullptr, 0};
};

}  // namespace hmoe::test
