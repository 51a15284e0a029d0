// Ranks on UCX, as threads or as processes that meet on loopback.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <span>
#include <string>

#include <hmoe/transport/ucx.hpp>

#include "support/ranks.hpp"

namespace hmoe::test {

/// Or else a start by all-gather would listen on every network device.
inline const int only_loopback = setenv("UCX_NET_DEVICES", "lo", 1);

/// Bound but not listening, which keeps the port from all but a rank 0.
class reserved_port {
 public:
  reserved_port() {
    const int yes = 1;
    sockaddr_in where{};
    where.sin_family = AF_INET;
    where.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t length = sizeof where;
    setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    EXPECT_EQ(bind(socket_, reinterpret_cast<sockaddr*>(&where), length), 0);
    getsockname(socket_, reinterpret_cast<sockaddr*>(&where), &length);
    address_ = detail::text("127.0.0.1:", ntohs(where.sin_port));
  }
  reserved_port(const reserved_port&) = delete;
  reserved_port& operator=(const reserved_port&) = delete;
  ~reserved_port() { close(socket_); }

  const std::string& address() const { return address_; }
  std::string on(const char* host) const { return host + address_.substr(address_.find(':')); }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  std::string address_;
};

inline ucx_transport::all_gather_function all_gather_on(communicator<executor>& threads) {
  return [&threads](std::span<const std::byte> mine, std::span<std::byte> all) {
    threads.all_gather(vector_view{mine.data(), std::ssize(mine)}, vector_view{all.data(), std::ssize(all)});
  };
}

/// Calls `body(world, line_up)` on a thread for each rank. `line_up()` is a barrier that does not poll UCX.
template <class Body>
void on_ucx_ranks(int ranks, const ucx_options& options, const Body& body) {
  on_ranks(ranks, [&](const executor& exec, thread_transport& inner) {
    auto threads = make_communicator(exec, inner, {.timeout = 2 * detail::default_timeout});
    ucx_transport world(all_gather_on(threads), inner.rank(), ranks, options);
    body(world, [&] { threads.barrier(); });
  });
}

inline topology node_each(int ranks) { return topology::from_sizes(std::vector(ranks, 1)); }

/// Its parameter is `ucx_options::zero_copy`.
class UcxEitherWay : public testing::TestWithParam<bool> {
 protected:
  ucx_options options{.zero_copy = GetParam()};
  executor exec;
};

}  // namespace hmoe::test
