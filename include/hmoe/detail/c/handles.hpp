// What is behind the handles that several files use.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <variant>

#if HMOE_WITH_CUDA
#include <hmoe/cuda.cuh>
#endif

#include "arguments.hpp"

namespace hmoe::c {

template <template <class> class Of>
using for_either_executor = std::variant<Of<host_executor>
#if HMOE_WITH_CUDA
                                         ,
                                         Of<cuda_executor>
#endif
                                         >;

template <class Executor>
using itself = Executor;

template <class Executor>
struct engine_on {
  using executor_type = Executor;
  using engine_type = detail::dispatch_engine<typename Executor::backend_type>;

  std::shared_ptr<engine_type> engine;
};

/// A split call, which either brings rows or does not.
template <class Executor>
using split_call = std::variant<pending<Executor>, pending<Executor, std::byte>>;

/// An object that keeps `needed` alive, so that C may destroy its handles in any order.
template <class T, class... Arguments>
std::shared_ptr<T> make_holding(std::shared_ptr<void> needed, Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [needed](const T* object) mutable {
            delete object;
            needed.reset();
          }};
}

}  // namespace hmoe::c

struct hmoe_executor {
  hmoe::c::for_either_executor<hmoe::c::itself> any;
};

struct hmoe_transport {
  std::shared_ptr<void> owner;
  std::function<std::unique_ptr<hmoe::detail::any_transport>()> erase;
  std::function<void()> check;
  int rank;
  int size;
};

struct hmoe_dispatcher {
  hmoe::c::for_either_executor<hmoe::c::engine_on> any;
  hmoe_type type;
};

struct hmoe_plan {
  hmoe::plan made;
};

struct hmoe_inbox {
  /// Its columns count elements of `type`, and its stride counts bytes.
  hmoe::coded_inbox arrived;
  hmoe_type type = HMOE_BYTE;
  hmoe_plan plan;

  void hold(hmoe::coded_inbox next, hmoe_type next_type) {
    arrived = std::move(next);
    type = next_type;
    plan.made = arrived.plan();
  }
};

struct hmoe_pending {
  hmoe::c::for_either_executor<hmoe::c::split_call> call;
  hmoe_type type = HMOE_BYTE;  // of the rows that it brings
};

namespace hmoe::c {

/// Calls `body` with the dispatcher's `engine_on`.
template <class Body>
hmoe_status with_engine(const hmoe_dispatcher* dispatcher, const Body& body) {
  return guarded([&] { std::visit(body, given("the dispatcher", dispatcher).any); });
}

/// Gives `read()`. If that refuses the arguments, the collective call counts as made, as in C++.
template <class Engine, class Read>
auto read_or_refuse(Engine& engine, const Read& read) {
  try {
    return read();
  } catch (const error&) {
    engine.count_refusal();
    throw;
  }
}

}  // namespace hmoe::c
