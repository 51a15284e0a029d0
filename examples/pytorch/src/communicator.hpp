// All-to-all exchanges of a tensor's bytes.
#pragma once

#include <cstdint>
#include <vector>

#include "context.hpp"
#include "options.hpp"

namespace hmoe_torch {

template <class Device>
class communicator {
 public:
  communicator(nb::handle place, nb::handle peers, nb::handle options)
      : context_(place), ranks_(context_.connect(peers, [this, chosen = read_exchange(options)](auto& group) {
          return hmoe::make_communicator(context_.executor(), group, chosen);
        })) {}

  void all_to_all(const tensor& send, const tensor& receive) {
    context_.run([&] { ranks_.all_to_all(bytes("send", send), bytes("receive", receive)); });
  }

  /// Returns the bytes that came from each rank.
  std::vector<std::int64_t> all_to_all_v(const tensor& send, const std::vector<std::int64_t>& send_bytes,
                                         const tensor& receive) {
    std::vector<std::int64_t> arrived(ranks_.size());
    context_.run(
        [&] { ranks_.all_to_all_v(bytes("send", send), send_bytes, bytes("receive", receive), arrived); });
    return arrived;
  }

  /// Calls `work` with the library's communicator, as `context::run` would.
  template <class Work>
  void run(const Work& work) {
    context_.run([&] { work(ranks_); });
  }

 private:
  static hmoe::vector_view<std::uint8_t> bytes(const char* name, const tensor& given) {
    return vector<std::uint8_t>(name, given);
  }

  context<Device> context_;
  hmoe::communicator<typename Device::executor_type> ranks_;
};

}  // namespace hmoe_torch
