// The module that connects ranks through UCX. ops/ucx.py decides whether they do.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hmoe/transport/ucx.hpp>

#include "network.hpp"

namespace hmoe_torch {

namespace nb = nanobind;

class ucx_network final : public network {
 public:
  ucx_network(const hmoe::ucx_transport::all_gather_function& all_gather, int rank, int size,
              const hmoe::ucx_options& options)
      : ucx_(std::in_place, all_gather, rank, size, options) {}
  /// Closing waits a little for the peers.
  ~ucx_network() override {
    const nb::gil_scoped_release others_may_run;
    ucx_.reset();
  }

  int rank() const override { return ucx_->rank(); }
  int size() const override { return ucx_->size(); }
  hmoe::transport_features features() const override { return ucx_->features(); }
  void start(const hmoe::batch& messages) override { ucx_->start(messages); }
  bool test() override { return ucx_->test(); }
  void waiting_for(std::vector<int>& peers) override { ucx_->waiting_for(peers); }
  bool abandon() override { return ucx_->abandon(); }
  bool notify(std::string_view notice) override { return ucx_->notify(notice); }
  bool notify_one(int peer, std::string_view notice) override { return ucx_->notify_one(peer, notice); }
  std::optional<std::string> poll_notice() override { return ucx_->poll_notice(); }

 private:
  std::optional<hmoe::ucx_transport> ucx_;
};

/// `gather(bytes)` joins all ranks' bytes. What it raises passes through; UCX's own failures are
/// ConnectionError.
std::unique_ptr<network> connect(nb::handle gather, int rank, int size, double timeout,
                                 const std::string& devices) try {
  const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
    const nb::gil_scoped_acquire gil;
    const auto joined = nb::cast<nb::bytes>(gather(nb::bytes(mine.data(), mine.size())));
    if (joined.size() != all.size()) throw std::length_error("hmoe: the ranks' bytes differ in length.");
    std::copy_n(static_cast<const std::byte*>(joined.data()), all.size(), all.begin());
  };
  const nb::gil_scoped_release others_may_run;
  // With copies, no message touches a tensor after its call has failed.
  return std::make_unique<ucx_network>(
      all_gather, rank, size,
      hmoe::ucx_options{
          .timeout = std::chrono::duration<double>(timeout), .zero_copy = false, .devices = devices});
} catch (const hmoe::error& failure) {
  PyErr_SetString(PyExc_ConnectionError, failure.what());
  throw nb::python_error();
}

}  // namespace hmoe_torch

NB_MODULE(_ucx, scope) {
  nanobind::set_leak_warnings(false);
  const nanobind::class_<hmoe_torch::network> opaque(scope, "Network");
  scope.def("connect", &hmoe_torch::connect);
}
