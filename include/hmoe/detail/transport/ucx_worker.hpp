// A UCX worker, and the messages that no batch waits for.
#pragma once

#include <ucp/api/ucp.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <utility>

#include <hmoe/detail/core/random_word.hpp>
#include <hmoe/detail/transport/ucx_handles.hpp>
#include <hmoe/detail/transport/ucx_message.hpp>

namespace hmoe::detail {

/// One thread at a time may use it. Its links must be destroyed first.
class ucx_worker {
 public:
  /// Left empty, `zero_copy` is whether UCX takes CUDA memory.
  ucx_worker(std::optional<bool> zero_copy, bool only_loopback)
      : context_(zero_copy.value_or(false), only_loopback),
        zero_copy_(zero_copy.value_or(context_.takes_cuda())) {
    if (zero_copy_ && !zero_copy) context_ = ucx_context(true, only_loopback);
    ucp_worker_params_t wanted{};
    wanted.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_CLIENT_ID;
    wanted.client_id = word_;
    wanted.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h made = nullptr;
    check_ucx(ucp_worker_create(context_.handle(), &wanted, &made), "make a worker");
    handle_.reset(made);
    check_ucx(ucp_dt_create_generic(&ucx_message::copying(), nullptr, &copying_), "make a datatype");
  }
  ucx_worker(const ucx_worker&) = delete;
  ucx_worker& operator=(const ucx_worker&) = delete;
  ~ucx_worker() {
    progress();
    discard(0, 0);  // UCX would warn of them
    handle_.reset();
    ucp_dt_destroy(copying_);
  }

  ucp_worker_h handle() const { return handle_.get(); }
  /// Random, and never 0. A listener learns it from each call.
  std::uint64_t word() const { return word_; }
  bool takes_cuda() const { return context_.takes_cuda(); }
  bool zero_copy() const { return zero_copy_; }

  std::string address() const {
    ucp_address_t* packed = nullptr;
    std::size_t bytes = 0;
    check_ucx(ucp_worker_get_address(handle(), &packed, &bytes), "give its address");
    std::string copy(reinterpret_cast<const char*>(packed), bytes);
    ucp_worker_release_address(handle(), packed);
    return copy;
  }

  /// Gives whether anything happened.
  bool progress_once() { return ucp_worker_progress(handle()) != 0; }
  void progress() {
    for (int round = 0; round < most_rounds && progress_once();) ++round;
    for (auto next = strays_.begin(); next != strays_.end();) {
      if (const auto one = next++; one->ended()) recycle(strays_, one);
    }
  }

  /// Appends a message to `list`. It allocates only if more are in use than ever before.
  ucx_message& add(ucx_messages& list, ucp_tag_t tag, int peer = 0, const void* data = nullptr,
                   std::size_t bytes = 0) {
    if (spare_.empty())
      spare_.emplace_back().request_room.resize(
          context_.request_bytes() / sizeof(ucx_message::aligned_bytes) + 1);
    list.splice(list.end(), spare_, spare_.begin());
    ucx_message& message = list.back();
    message.peer = peer;
    message.tag = tag;
    message.data = static_cast<std::byte*>(const_cast<void*>(data));
    message.bytes = bytes;
    message.status = UCS_INPROGRESS;
    return message;
  }

  /// For a message that has ended.
  void recycle(ucx_messages& list, ucx_messages::iterator message) {
    std::string().swap(message->own);
    message->held.reset();
    spare_.splice(spare_.begin(), list, message);
  }

  /// Keeps messages that nobody waits for, until they end.
  void adopt(ucx_messages& list) { strays_.splice(strays_.end(), list); }
  const ucx_messages& strays() const { return strays_; }

  void send(const ucx_link& link, ucx_message& message, bool copied) {
    message.receives = false;
    if (link.broken()) {
      message.status = link.status();
      return;
    }
    ucp_request_param_t how = parameters(message, copied);
    how.cb.send = [](void*, ucs_status_t status, void* self) {
      static_cast<ucx_message*>(self)->status = status;
    };
    note(message, ucp_tag_send_nbx(link.handle(), buffer(message, copied), message.bytes, message.tag, &how));
  }

  void receive(ucx_message& message, bool copied) {
    const ucp_request_param_t how = receive_parameters(message, copied);
    note(message, ucp_tag_recv_nbx(handle(), buffer(message, copied), message.bytes, message.tag,
                                   ucx_tags::all_bits, &how));
  }

  /// Sends bytes that nobody waits for. They are lost if the link breaks.
  void post(const ucx_link& link, ucp_tag_t tag, std::string bytes) {
    ucx_message& message = add(strays_, tag);
    message.own = std::move(bytes);
    message.use_own_bytes();
    send(link, message, false);
  }

  /// The next of those with this tag that has arrived whole.
  std::optional<std::string> take(ucp_tag_t tag) {
    ucp_tag_recv_info_t facts{};
    while (auto* const found = ucp_tag_probe_nb(handle(), tag, ucx_tags::all_bits, 1, &facts)) {
      ucx_message& message = add(arriving_, tag);
      message.own.resize(facts.length);
      message.use_own_bytes();
      receive_found(message, found);
    }
    const auto whole = std::ranges::find_if(
        arriving_, [&](const ucx_message& one) { return one.tag == tag && one.status == UCS_OK; });
    if (whole == arriving_.end()) return std::nullopt;
    std::string bytes = std::move(whole->own);
    recycle(arriving_, whole);
    return bytes;
  }

  /// Drops what has arrived with these bits. A receive of no bytes ends the send without reading its memory.
  void discard(ucp_tag_t tag, ucp_tag_t mask) {
    ucp_tag_recv_info_t facts{};
    while (auto* const found = ucp_tag_probe_nb(handle(), tag, mask, 1, &facts)) {
      receive_found(add(strays_, tag), found);
      if (strays_.back().ended()) recycle(strays_, std::prev(strays_.end()));
    }
    for (auto next = arriving_.begin(); next != arriving_.end();) {
      if (const auto one = next++; (one->tag & mask) == tag) strays_.splice(strays_.end(), arriving_, one);
    }
  }

 private:
  /// So that a peer which keeps sending cannot keep a poll from returning.
  static constexpr int most_rounds = 64;

  static void* buffer(ucx_message& message, bool copied) {
    return copied ? static_cast<void*>(&message) : message.data;
  }

  ucp_request_param_t parameters(ucx_message& message, bool copied) const {
    ucp_request_param_t how{};
    how.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    how.request = message.request();
    how.user_data = &message;
    if (copied) {
      how.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
      how.datatype = copying_;
    }
    return how;
  }

  ucp_request_param_t receive_parameters(ucx_message& message, bool copied) const {
    message.receives = true;
    ucp_request_param_t how = parameters(message, copied);
    how.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;  // only the callback is always told the length
    how.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t* facts, void* self) {
      static_cast<ucx_message*>(self)->status = status;
      if (status == UCS_OK) static_cast<ucx_message*>(self)->received = facts->length;
    };
    return how;
  }

  void receive_found(ucx_message& message, ucp_tag_message_h found) {
    const ucp_request_param_t how = receive_parameters(message, false);
    note(message, ucp_tag_msg_recv_nbx(handle(), message.data, message.bytes, found, &how));
  }

  static void note(ucx_message& message, ucs_status_ptr_t result) {
    if (!UCS_PTR_IS_PTR(result)) message.status = UCS_PTR_STATUS(result);
  }

  ucx_context context_;
  bool zero_copy_;
  std::uint64_t word_ = random_word() | 1;
  ucx_messages spare_;
  ucx_messages strays_;
  ucx_messages arriving_;
  ucp_datatype_t copying_ = 0;
  ucx_owner<ucp_worker, ucp_worker_destroy> handle_;
};

}  // namespace hmoe::detail
