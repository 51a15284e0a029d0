// All-to-all exchanges of a tensor's bytes.
#pragma once

#include <cstdint>
#include <vector>

#include "context.hpp"
#include "named_tensors.hpp"
#include "options.hpp"

namespace hmoe_torch {

template <class Device>
class communicator {
 public:
  communicator(nb::handle place, nb::handle peers, nb::handle options)
      : context_(place), ranks_(context_.connect(peers, [this, chosen = read_exchange(options)](auto& group) {
          return hmoe::make_communicator(context_.executor(), group, chosen);
        })) {}

  int nodes() const { return ranks_.topology().nodes(); }

  void all_to_all(const tensor_map& tensors) {
    run([&](auto& ranks) { ranks.all_to_all(bytes("send", tensors), bytes("receive", tensors)); });
  }

  /// Returns the bytes that came from each rank.
  std::vector<std::int64_t> all_to_all_v(const tensor_map& tensors,
                                         const std::vector<std::int64_t>& send_bytes) {
    std::vector<std::int64_t> arrived(ranks_.size());
    run([&](auto& ranks) {
      ranks.all_to_all_v(bytes("send", tensors), send_bytes, bytes("receive", tensors), arrived);
    });
    return arrived;
  }

  void all_gather(const tensor_map& tensors) {
    run([&](auto& ranks) { ranks.all_gather(bytes("send", tensors), bytes("receive", tensors)); });
  }

  /// Calls `work` with the library's communicator, as `context::run` would.
  template <class Work>
  void run(const Work& work) {
    context_.run([&] { work(ranks_); });
  }

 private:
  static hmoe::vector_view<std::uint8_t> bytes(const char* name, const tensor_map& tensors) {
    return named_tensors(tensors).vector<std::uint8_t>(name);
  }

  context<Device> context_;
  hmoe::communicator<typename Device::executor_type> ranks_;
};

template <class Device>
void define_communicator(nb::module_& scope) {
  using self = communicator<Device>;
  nb::class_<self>(scope, "Communicator")
      .def(nb::init<nb::handle, nb::handle, nb::handle>())
      .def("nodes", &self::nodes)
      .def("all_to_all", &self::all_to_all)
      .def("all_to_all_v", &self::all_to_all_v)
      .def("all_gather", &self::all_gather);
}

}  // namespace hmoe_torch
