// The Python names of the bound classes. The host and CUDA modules are both made from this.
#pragma once

#include <exception>

#include "balancing.hpp"
#include "communicator.hpp"
#include "dispatcher.hpp"
#include "gates.hpp"
#include "router.hpp"

namespace hmoe_torch {

inline PyObject* exception_for(hmoe::errc code) {
  if (code == hmoe::errc::invalid_argument || code == hmoe::errc::disagreement) return PyExc_ValueError;
  if (code == hmoe::errc::out_of_memory) return PyExc_MemoryError;
  return code == hmoe::errc::timeout ? PyExc_TimeoutError : PyExc_RuntimeError;
}

template <class Device>
void define_module(nb::module_& scope) {
  // Autograd graphs and the thread that waits for Gloo may hold our objects until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const hmoe::error& failure) {
      const nb::handle type = exception_for(failure.code());
      const nb::object raised = type(failure.what());
      raised.attr("suspects") = failure.suspects();
      PyErr_SetObject(type.ptr(), raised.ptr());
    }
  });
  constexpr auto given = nb::arg();
  const auto optional = nb::arg().none();

  nb::class_<router<Device>>(scope, "Router")
      .def(nb::init<nb::handle>())
      .def("route", &router<Device>::route, given, optional, given, given, given)
      .def("route_backward", &router<Device>::route_backward, given, optional, given, given, given, given,
           given);

  nb::class_<communicator<Device>>(scope, "Communicator")
      .def(nb::init<nb::handle, nb::handle, nb::handle>())
      .def("all_to_all", &communicator<Device>::all_to_all)
      .def("all_to_all_v", &communicator<Device>::all_to_all_v);

  define_gates<Device>(scope);
  define_balancing<Device>(scope);

  nb::class_<plan<Device>>(scope, "Plan")
      .def("tokens", &plan<Device>::tokens)
      .def("inbox_rows", &plan<Device>::inbox_rows)
      .def("host_offsets", &plan<Device>::host_offsets)
      .def("host_counts", &plan<Device>::host_counts)
      .def("offsets", &plan<Device>::offsets)
      .def("counts", &plan<Device>::counts);

  using moe = dispatcher<Device>;
  nb::class_<moe>(scope, "Dispatcher")
      .def(nb::init<nb::handle, nb::handle, nb::handle, const tensor&>())
      .def("local_experts", &moe::local_experts)
      .def("nodes", &moe::nodes)
      .def("counters", &moe::counters)
      .def("set_placement", &moe::set_placement)
      .def("move_experts", &moe::move_experts)
      .def("sum_replicas", &moe::sum_replicas)
      .def("why_no_windows", &moe::why_no_windows)
      .def("synchronize", &moe::synchronize)
      .def("check", &moe::check)
      .def("refuse_plan", &moe::refuse_plan)
      .def("plan", &moe::make_plan, given, given, optional, given)
      .def("refuse_dispatch", &moe::refuse_dispatch)
      .def("refuse_dispatch_tokens", &moe::refuse_dispatch_tokens)
      .def("dispatch_direct", &moe::dispatch_direct, given, given, optional, given, given)
      .def("dispatch_shared", &moe::dispatch_shared, given, given, optional, given, given)
      .def("dispatch_tokens", &moe::dispatch_tokens, given, given, optional, given, given)
      .def("combine_tokens", &moe::combine_tokens, given, given, optional, given)
      .def("unweighted_combine_backward", &moe::unweighted_combine_backward)
      .def("weights_backward", &moe::weights_backward)
      .def("dispatch", &moe::dispatch)
      .def("dispatch_into", &moe::dispatch_into)
      .def("dispatch_backward", &moe::dispatch_backward)
      .def("combine", &moe::combine, given, given, optional, given)
      .def("combine_backward", &moe::combine_backward);
}

}  // namespace hmoe_torch
