// The wait for work, which Ctrl-C can end.
#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "options.hpp"
#include "process_group.hpp"

namespace hmoe_torch {

/// Runs Python's signal handlers as it polls.
struct interruptible_group : gloo_group {
  std::exception_ptr interruption{};
};

}  // namespace hmoe_torch

template <>
struct hmoe::transport_traits<hmoe_torch::interruptible_group> : transport_traits<hmoe_torch::gloo_group> {
  static bool test(hmoe_torch::interruptible_group& g) {
    if (transport_traits<hmoe_torch::gloo_group>::test(g)) return true;
    const nanobind::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() == 0) return false;
    g.interruption = std::make_exception_ptr(nanobind::python_error());
    throw std::runtime_error("a signal ended the wait.");
  }
};

namespace hmoe_torch {

class work_signal {
 public:
  work_signal(nb::handle peers, nb::handle options) : group_{{nb::borrow(peers), cpu}} {
    run([this, chosen = read_exchange(options)] { signal_.emplace(group_, chosen); });
  }

  std::int64_t wait(std::int64_t work, double longest_idle) {
    run([&] { work = signal_->wait(work, std::chrono::duration<double>(longest_idle)); });
    return work;
  }

 private:
  template <class Work>
  void run(const Work& work) {
    try {
      const nb::gil_scoped_release others_may_run;
      const std::lock_guard alone(mutex_);
      work();
    } catch (const hmoe::error&) {
      if (group_.interruption) std::rethrow_exception(std::exchange(group_.interruption, nullptr));
      throw;
    }
  }

  interruptible_group group_;
  std::optional<hmoe::work_signal> signal_;
  std::mutex mutex_;
};

inline void define_work_signal(nb::module_& scope) {
  nb::class_<work_signal>(scope, "WorkSignal")
      .def(nb::init<nb::handle, nb::handle>())
      .def("wait", &work_signal::wait);
}

}  // namespace hmoe_torch
