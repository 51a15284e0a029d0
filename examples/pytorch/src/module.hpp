// The Python names of the bound classes. The host and CUDA modules are both made from this.
#pragma once

#include <exception>

#include "communicator.hpp"
#include "dispatcher.hpp"
#include "routing.hpp"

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
      raised.attr("out_of_order") = failure.code() == hmoe::errc::out_of_order;
      PyErr_SetObject(type.ptr(), raised.ptr());
    }
  });
  define_communicator<Device>(scope);
  define_routing<Device>(scope);
  define_dispatcher<Device>(scope);
}

}  // namespace hmoe_torch
