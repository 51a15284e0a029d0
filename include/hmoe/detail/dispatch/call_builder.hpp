// Checks the arguments of a dispatcher's calls, and turns them into transfers. Nothing here communicates or
// writes.
#pragma once

#include <concepts>
#include <cstdint>

#include <hmoe/detail/dispatch/engine.hpp>
#include <hmoe/dispatch/inbox.hpp>

namespace hmoe::detail {

template <class Id>
concept expert_id =
    std::signed_integral<Id> && (sizeof(Id) == sizeof(std::int32_t) || sizeof(Id) == sizeof(std::int64_t));

template <class Backend, class Id>
plan_input read_routing(engine<Backend>& core, const basic_routing<Id>& chosen, std::int64_t first_token) {
  const dispatcher_options& options = core.shape().options;
  require(chosen.ids.rows <= options.max_tokens, "ids has ", chosen.ids.rows, " tokens, but max_tokens is ",
          options.max_tokens, ".");
  check_view(core.backend(), "ids", chosen.ids, chosen.ids.rows, options.top_k);
  check_view(core.backend(), "weights", chosen.weights, chosen.ids.rows, options.top_k);
  core.check_outside_workspace("ids", bytes_of(chosen.ids));
  core.check_outside_workspace("weights", bytes_of(chosen.weights));
  if (chosen.live_tokens != nullptr) core.backend().check_pointer("live_tokens", chosen.live_tokens);
  return {chosen.ids.data,    chosen.ids.stride, sizeof(Id) == sizeof(std::int64_t),        chosen.weights,
          chosen.live_tokens, first_token,       static_cast<std::int32_t>(options.experts)};
}

/// A transfer, and what must stay alive until it is over.
template <class Backend>
class request {
 public:
  request(engine<Backend>& core, operation what, transfer::motion way, const plan& made)
      : core_(&core), plan_(made), job_{.what = what, .way = way, .plan = &core.own(made)} {}

  const transfer& job() const { return job_; }

  /// The side with a row per token.
  template <element T>
  request& tokens(const char* name, matrix_view<T> view, std::int64_t width) {
    check_width(name, width, sizeof(T));
    check_token_order(name, view, width);
    job_.tokens = erase(view);
    tokens_name_ = name;
    return *this;
  }

  /// The side with a row per inbox row, if it is the caller's.
  template <element T>
  request& rows(const char* name, matrix_view<T> view) {
    source_ = check_inbox_order(name, view);
    job_.rows = erase(view);
    check_apart(name, job_.rows.bytes(), tokens_name_, job_.tokens.bytes());
    check_apart(name, job_.rows.bytes(), "rows", job_.saved_rows.bytes());
    check_apart(name, job_.rows.bytes(), "weights_gradient", bytes_of(job_.weights_gradient));
    return *this;
  }

  request& weighted_if(weighting mode) {
    job_.weighted = core_->shape().options.weighting == mode;
    return *this;
  }

  request& quantize() {
    require(core_->shape().options.weighting != weighting::input,
            "FP8 dispatch cannot apply weighting::input; use weighting::expert.");
    job_.form = transfer::coding::quantize;
    return *this;
  }

  request& quantized(matrix_view<const float8_e4m3> codes, matrix_view<const float> scales) {
    job_.tokens.width = core_->shape().options.hidden;
    check_token_order("codes", codes, job_.tokens.width);
    check_token_order("scales", scales, fp8_scales(job_.tokens.width));
    quantize();
    job_.form = transfer::coding::quantized;
    job_.codes = bytes_of(codes);
    job_.scales = bytes_of(scales);
    return *this;
  }

  template <element T>
  request& addend(matrix_view<T> view) {
    if (view.data == nullptr && view.rows == 0) return *this;
    check_token_order("addend", view, job_.tokens.width);
    job_.addend = erase(view);
    if (job_.addend.data != job_.tokens.data || job_.addend.stride != job_.tokens.stride) {
      check_apart("addend", job_.addend.bytes(), tokens_name_, job_.tokens.bytes());
    }
    return *this;
  }

  request& weights_gradient(matrix_view<float> view, weighting needed, const char* otherwise) {
    require(core_->shape().options.weighting == needed, otherwise);
    check_token_order("weights_gradient", view, core_->shape().top_k());
    check_apart("weights_gradient", bytes_of(view), tokens_name_, job_.tokens.bytes());
    job_.wants_weights_gradient = true;
    job_.weights_gradient = view;
    return *this;
  }

  template <element T>
  request& saved_rows(const char* name, matrix_view<T> view) {
    check_inbox_order(name, view);
    job_.saved_rows = erase(view);
    check_apart(name, job_.saved_rows.bytes(), "weights_gradient", bytes_of(job_.weights_gradient));
    return *this;
  }

  request& row_gradients(vector_view<const float> view) {
    check_own_inbox("row_gradients", view.data, view.size);
    check_view(core_->backend(), "row_gradients", view, plan_.inbox_rows());
    core_->check_outside_workspace("row_gradients", bytes_of(as_row(view)));
    job_.row_gradients = view.data;
    return *this;
  }

  /// The last step: finds the buffer that the call needs.
  request& with_buffer() {
    const inbox_pool<Backend>& pool = core_->inboxes(*job_.plan);
    const bool back = job_.way == transfer::motion::back;
    if (back && !pool.shared()) return *this;
    if (back && plan_.inbox_rows() == 0) {
      // No peer reads an empty inbox, so such a rank needs no more buffers than the others.
      job_.buffer = pool.any();
      return *this;
    }
    if (back && pool.owns(source_) && job_.rows.data == source_->rows &&
        job_.rows.stride == job_.wire_bytes()) {
      buffer_ = source_;
    } else {
      const bool delivered = job_.way == transfer::motion::outward && job_.rows.data == nullptr;
      buffer_ = pool.take(delivered ? job_.plan : nullptr);
    }
    job_.buffer = buffer_.get();
    return *this;
  }

  /// What an outward transfer delivers.
  template <class T>
  inbox<T> arrivals() const {
    return {plan_,
            buffer_,
            {reinterpret_cast<T*>(buffer_->rows), plan_.inbox_rows(), job_.tokens.width,
             job_.wire_bytes() / std::int64_t{sizeof(T)}}};
  }

  void check_width(const char* name, std::int64_t width, std::int64_t element_bytes) const {
    const std::int64_t room = core_->shape().inbox.row_bytes;
    require(1 <= width && width <= room / element_bytes, name, " has rows of ", width, " elements of ",
            element_bytes, " bytes, but a row must have from 1 element to ", room,
            " bytes; raise max_row_bytes.");
  }

 private:
  template <class T>
  void check_token_order(const char* name, matrix_view<T> view, std::int64_t width) const {
    check_view(core_->backend(), name, view, plan_.tokens(), width);
    core_->check_memory(name, bytes_of(view));
  }

  /// Gives the inbox that the rows lie in, if any.
  template <class T>
  lease check_inbox_order(const char* name, matrix_view<T> view) const {
    lease held = check_own_inbox(name, view.data, view.rows);  // before the shape, which it would explain
    check_view(core_->backend(), name, view, plan_.inbox_rows(), job_.tokens.width);
    core_->check_outside_workspace(name, bytes_of(view));
    return held;
  }

  lease check_own_inbox(const char* name, const void* data, std::int64_t rows) const {
    lease held = live_inbox_at(name, data, rows == 0);
    require(!held || held->plan == job_.plan, name,
            " lies in another plan's inbox, whose rows are in another order; pass that inbox's own plan.");
    return held;
  }

  engine<Backend>* core_;
  plan plan_;
  lease buffer_;
  lease source_;  // the inbox that `rows` lie in, which a split call keeps
  transfer job_;
  const char* tokens_name_ = "tokens";
};

}  // namespace hmoe::detail
