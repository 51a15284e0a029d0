// The part of the conformance suite that drives a transport through a communicator and a dispatcher.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <memory_resource>
#include <numeric>
#include <vector>

#include <hmoe/core/routing.hpp>
#include <hmoe/core/view.hpp>
#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/comm/guarded_memory.hpp>
#include <hmoe/detail/core/executor_handle.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/transport/batch_rules.hpp>

namespace hmoe::detail {

/// Floats in the executor's memory.
template <class Backend>
class float_buffer {
 public:
  float_buffer(Backend& backend, std::pmr::memory_resource* memory, const std::vector<float>& values)
      : backend_(backend),
        block_(memory, std::ssize(values) * std::int64_t{sizeof(float)}, "the conformance suite") {
    backend.copy(block_.data(), values.data(), block_.bytes());
    backend.synchronize();
  }

  vector_view<float> view() const {
    return {block_.data<float>(), block_.bytes() / std::int64_t{sizeof(float)}};
  }
  matrix_view<float> matrix(std::int64_t columns) const {
    return {view().data, view().size / columns, columns};
  }

  void expect(const std::vector<float>& expected) const {
    std::vector<float> values(expected.size());
    backend_.copy(values.data(), block_.data(), block_.bytes());
    backend_.synchronize();
    const auto wrong = std::ranges::mismatch(values, expected).in1;
    if (wrong != values.end()) fail(errc::backend, "element ", wrong - values.begin(), " is wrong.");
  }

 private:
  Backend& backend_;
  memory_block block_;
};

template <class Executor>
class library_rules {
  using floats = float_buffer<typename Executor::backend_type>;

 public:
  library_rules(const Executor& exec, const any_transport& world)
      : exec_(exec), rank_(world.rank()), size_(world.size()) {}

  /// `make()` returns a communicator.
  template <class Make>
  void check_all_to_all(const Make& make) {
    check("an all-to-all delivers every block", make, [&](auto& comm) { all_to_all(comm); });
  }

  /// `make()` returns a dispatcher of floats: an expert for each rank, one choice, and tokens of `width`.
  template <class Make>
  void check_dispatch(const Make& make) {
    check("tokens reach their experts and come back", make, [&](auto& moe) { round_trip(moe); });
  }

  /// Of a block or a token, in floats: several pieces, and a short last one.
  static constexpr std::int64_t width = 101;
  static constexpr std::int64_t piece_bytes = 128;

 private:
  template <class Make, class Use>
  void check(const char* rule, const Make& make, const Use& use) {
    try {
      auto object = make();
      in_flight_->late_messages = true;
      use(object);
      in_flight_->late_messages = false;
      buffers_.clear();
    } catch (const error& failure) {
      break_rule(rule, cause_of(failure));
    }
  }

  /// A row for each rank; `value(peer)` is its first element.
  template <class Value>
  std::vector<float> rows(const Value& value) const {
    std::vector<float> all(size_ * width);
    for (std::int64_t i = 0; i < std::ssize(all); ++i)
      all[i] = static_cast<float>(value(static_cast<int>(i / width)) + i % width);
    return all;
  }
  std::vector<float> outgoing() const {
    return rows([&](int peer) { return rank_ * size_ + peer; });
  }
  std::vector<float> incoming() const {
    return rows([&](int peer) { return peer * size_ + rank_; });
  }
  std::vector<float> blank() const { return std::vector<float>(size_ * width, -1); }

  const floats& keep(const std::vector<float>& values) {
    return buffers_.emplace_back(backend_of(exec_), &memory_, values);
  }

  template <class Communicator>
  void all_to_all(Communicator& comm) {
    const floats& from = keep(outgoing());
    const floats& to = keep(blank());
    comm.all_to_all(from.view(), to.view());
    comm.synchronize();
    to.expect(incoming());
  }

  /// Token t goes to the one expert of rank t.
  template <class Dispatcher>
  void round_trip(Dispatcher& moe) {
    std::vector<std::int32_t> experts(size_);
    std::iota(experts.begin(), experts.end(), 0);
    const matrix_view<std::int32_t> ids{reinterpret_cast<std::int32_t*>(keep(blank()).view().data), size_, 1};
    backend_of(exec_).copy(ids.data, experts.data(), size_ * std::int64_t{sizeof(std::int32_t)});
    const floats& weights = keep(std::vector<float>(size_, 1));
    const floats& tokens = keep(outgoing());
    const floats& arrived = keep(blank());
    const floats& output = keep(blank());
    const auto made = moe.plan(routing{ids, weights.matrix(1)});
    moe.dispatch(made, tokens.matrix(width), arrived.matrix(width));
    moe.begin_combine(made, arrived.matrix(width), output.matrix(width)).wait();
    moe.synchronize();
    arrived.expect(incoming());
    output.expect(outgoing());
  }

  Executor exec_;
  int rank_;
  int size_;
  std::shared_ptr<in_flight_work> in_flight_ = std::make_shared<in_flight_work>();
  guarded_memory memory_{backend_of(exec_).memory(), in_flight_, false};
  std::deque<floats> buffers_;
};

}  // namespace hmoe::detail
