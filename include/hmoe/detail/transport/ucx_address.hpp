// The address at which rank 0 listens.
#pragma once

#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>

#include <hmoe/detail/transport/ucx_handles.hpp>

namespace hmoe::detail {

class ucx_address {
 public:
  explicit ucx_address(const std::string& address) : description_(address) {
    const std::size_t colon = address.rfind(':');
    const std::string port = colon == std::string::npos ? "" : address.substr(colon + 1);
    std::uint16_t number = 0;
    const char* const end = std::from_chars(port.data(), port.data() + port.size(), number).ptr;
    require(number > 0 && end == port.data() + port.size() && colon > 0, "the address is \"", address,
            "\"; it must be HOST:PORT, with a port from 1 to 65535.");
    host_ = address.substr(0, colon);
    const bool bracketed = host_.starts_with('[') && host_.ends_with(']');
    if (bracketed) host_ = host_.substr(1, host_.size() - 2);
    addrinfo wanted{};
    wanted.ai_family =
        bracketed ? AF_INET6 : AF_INET;  // so that all ranks take the same of a name's addresses
    wanted.ai_socktype = SOCK_STREAM;
    addrinfo* found = nullptr;
    if (const int status = getaddrinfo(host_.c_str(), port.c_str(), &wanted, &found); status != 0)
      fail(errc::invalid_argument, "the host of \"", address, "\" was not found: ", gai_strerror(status),
           ".");
    resolved_.reset(found);
    std::array<char, NI_MAXHOST> digits{};
    getnameinfo(found->ai_addr, found->ai_addrlen, digits.data(), digits.size(), nullptr, 0, NI_NUMERICHOST);
    named_ = !bracketed && host_ != digits.data();
    if (named_) description_ += text(" (", digits.data(), ")");
    usual_loopback_.sin_family = AF_INET;
    usual_loopback_.sin_port = htons(number);
    usual_loopback_.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  }

  /// Every loopback address becomes 127.0.0.1, since UCX completes no call at 127.0.1.1 or ::1.
  ucs_sock_addr_t socket_address() const {
    if (is_loopback()) return {reinterpret_cast<const sockaddr*>(&usual_loopback_), sizeof usual_loopback_};
    return {resolved_->ai_addr, resolved_->ai_addrlen};
  }

  bool is_loopback() const {
    if (resolved_->ai_family == AF_INET6)
      return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(resolved_->ai_addr)->sin6_addr);
    const in_addr_t bits = ntohl(reinterpret_cast<const sockaddr_in*>(resolved_->ai_addr)->sin_addr.s_addr);
    return bits >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }

  /// As it was given, and what a host's name stands for here.
  const std::string& description() const { return description_; }

  /// For the end of an error. Debian gives a machine's own name the address 127.0.1.1.
  std::string advice(int rank) const {
    if (!named_ || (!is_loopback() && rank == 0)) return "";
    return text(" The name ", host_,
                is_loopback() ? " gives a loopback address here" : " may give a loopback address on rank 0",
                ", which other machines cannot reach; across machines, give rank 0's IP address.");
  }

 private:
  std::string description_;
  std::string host_;
  bool named_ = false;
  ucx_owner<addrinfo, freeaddrinfo> resolved_;
  sockaddr_in usual_loopback_{};
};

}  // namespace hmoe::detail
