// UCX's errors, its settings, and owners of its handles.
#pragma once

#include <ucp/api/ucp.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>

#include <hmoe/detail/transport/ucx_signals.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

inline void check_ucx(ucs_status_t status, const std::string& aim) {
  if (status == UCS_OK) return;
  throw error(errc::backend,
              text("UCX failed to ", aim, ": ", ucs_status_string(status),
                   ". Check UCX_NET_DEVICES and UCX_TLS; UCX_LOG_LEVEL=info shows more."),
              status);
}

template <auto Destroy>
struct ucx_deleter {
  template <class Handle>
  void operator()(Handle* handle) const {
    Destroy(handle);
  }
};
template <class Handle, auto Destroy>
using ucx_owner = std::unique_ptr<Handle, ucx_deleter<Destroy>>;

class ucx_context {
 public:
  ucx_context(bool zero_copy, const std::string& devices) {
    ucp_config_t* read = nullptr;
    check_ucx(ucp_config_read(nullptr, nullptr, &read), "read its settings");
    const ucx_owner<ucp_config_t, ucp_config_release> config(read);
    const auto set = [&](const std::string& name, const char* value) {
      check_ucx(ucp_config_modify(read, name.c_str(), value), "set " + name);
    };
    // A rendezvous would save no copy, and its answer queues behind the data going the other way.
    if (!zero_copy) set("RNDV_THRESH", "inf");
    // Each segment costs a system call. This is the most that a receiver takes by default.
    set(of_tcp("TX_SEG_SIZE"), "64k");
    // Or else a machine that is down holds up its callers for minutes.
    set(of_tcp("CONN_NB"), "y");
    // So that a new rank 0 can listen at once where an earlier one did.
    set("CM_REUSEADDR", "y");
    // UCX opens a port on each device that it may use.
    const char* const named = std::getenv("UCX_NET_DEVICES");
    if (!devices.empty() && (named == nullptr || *named == 0)) set("NET_DEVICES", devices.c_str());

    ucp_params_t wanted{};
    wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
    wanted.features = UCP_FEATURE_TAG;
    ucp_context_h made = nullptr;
    check_ucx(ucp_init(&wanted, read, &made), "start");
    handle_.reset(made);
    facts_.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE | UCP_ATTR_FIELD_MEMORY_TYPES;
    check_ucx(ucp_context_query(made, &facts_), "describe itself");
  }

  ucp_context_h handle() const { return handle_.get(); }
  std::size_t request_bytes() const { return facts_.request_size; }
  bool takes_cuda() const { return (facts_.memory_types >> UCS_MEMORY_TYPE_CUDA & 1) != 0; }

 private:
  /// From this minor version on, a setting's name starts with its transport's.
  static constexpr unsigned first_with_prefixes = 17;

  static std::string of_tcp(const std::string& name) {
    unsigned major = 0, minor = 0, release = 0;
    ucp_get_version(&major, &minor, &release);
    return major > 1 || minor >= first_with_prefixes ? "TCP_" + name : name;
  }

  ucx_owner<ucp_context, ucp_cleanup> handle_;
  ucp_context_attr_t facts_{};
};

/// A connection. Once it has broken, it stays so.
class ucx_link {
 public:
  /// `where` says what to connect to. It does not wait.
  ucx_link(ucp_worker_h worker, ucp_ep_params_t where) {
    where.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    where.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    where.err_handler = {
        [](void* self, ucp_ep_h, ucs_status_t status) { static_cast<ucx_link*>(self)->status_ = status; },
        this};
    if (const ucs_status_t made = ucp_ep_create(worker, &where, &handle_); made != UCS_OK) {
      status_ = made;
      handle_ = nullptr;
    }
  }
  /// One that is broken from the start.
  explicit ucx_link(ucs_status_t cause) : status_(cause) {}
  ucx_link(const ucx_link&) = delete;
  ucx_link& operator=(const ucx_link&) = delete;
  /// Its unfinished sends fail.
  ~ucx_link() {
    if (handle_ == nullptr) return;
    ucp_request_param_t at_once{};
    at_once.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    at_once.flags = UCP_EP_CLOSE_FLAG_FORCE;
    void* const closing = ucp_ep_close_nbx(handle_, &at_once);
    if (UCS_PTR_IS_PTR(closing)) ucp_request_free(closing);
  }

  static ucp_ep_params_t to_worker(const std::string& address) {
    ucp_ep_params_t where{};
    where.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    where.address = reinterpret_cast<const ucp_address_t*>(address.data());
    return where;
  }

  ucp_ep_h handle() const { return handle_; }
  ucs_status_t status() const { return status_; }
  bool broken() const { return status_ != UCS_OK; }

 private:
  ucp_ep_h handle_ = nullptr;
  ucs_status_t status_ = UCS_OK;
};

}  // namespace hmoe::detail
