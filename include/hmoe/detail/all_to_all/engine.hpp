// A communicator's calls, free of the element type and the transport, so that they are compiled once for each
// backend. engine_impl.hpp defines them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/values/any_view.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe::detail {

/// Each call is its namesake in `communicator`. A view is one row.
template <class Backend>
class exchange_engine {
 public:
  exchange_engine(std::shared_ptr<Backend> backend, std::unique_ptr<any_transport> world,
                  const exchange_options& options);
  exchange_engine(const exchange_engine&) = delete;
  exchange_engine& operator=(const exchange_engine&) = delete;
  ~exchange_engine();

  void all_to_all(const any_view& send, const any_view& receive);
  void all_to_all_v(const any_view& send, std::span<const std::int64_t> send_counts, const any_view& receive,
                    std::span<std::int64_t> receive_counts);
  void all_gather(const any_view& mine, const any_view& all);
  void barrier();
  void count_refusal();
  void synchronize();
  link_costs calibrate();

  int rank() const;
  int size() const;
  const topology& nodes() const;
  const std::string& why_no_windows() const;
  std::vector<peer_counters> counters() const;

 private:
  struct parts;
  std::unique_ptr<parts> parts_;
};

}  // namespace hmoe::detail
