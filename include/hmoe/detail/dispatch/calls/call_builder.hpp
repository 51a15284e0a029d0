// Turns a call's arguments into a transfer, and takes hold of what must stay alive until it is over.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <hmoe/detail/dispatch/calls/state.hpp>

namespace hmoe::detail {

template <class Backend>
class call_builder {
 public:
  using performer = decltype(transfer<Backend>::perform);

  call_builder(dispatch_state<Backend>& state, performer perform, const row_coder<Backend>* coder)
      : state_(state), checks_(state.checks()), options_(checks_.shape.options), job_{perform, coder} {
    result_.outcome = state.runner().free_outcome();
    job_.outcome = result_.outcome.get();
  }

  call_result along(const plan& made, const row_call& asked, bool split) && {
    result_.made = made;
    state_.parts().ranks.peers().counting_refusal([&] {
      job_.plan = &checks_.own(made);
      job_.path = job_.plan->path;
      tokens_ = job_.plan->tokens;
      read(asked);
      find_buffer();
    });
    return run(split);
  }

  /// For a call that makes its plan, and perhaps sends rows. If anything is wrong, the rank still takes part,
  /// with no tokens, so that all fail.
  call_result planning(dispatch_path path, const plan_call& routed, const row_call* asked, bool split) && {
    job_.path = path;
    result_.makes_plan = true;
    try {
      job_.choices = checks_.routing(routed);
      tokens_ = job_.choices.tokens;
      if (asked != nullptr) read(*asked);
      if (asked != nullptr) job_.outcome->buffer = state_.parts().memory.take_inbox(nullptr, nullptr);
    } catch (const error& failure) {
      if (checks_.shape.ranks == 1) throw;
      job_.outcome->refusal = failure;
      job_.choices = no_choices(checks_.shape, checks_.most_tokens(routed));
      if (asked != nullptr) expect_rows_of(*asked);
    }
    constexpr std::array of_path{operation::plan, operation::direct_dispatch, operation::dispatch_tokens,
                                 operation::dispatch_shared};
    job_.what = of_path.at(static_cast<std::size_t>(path));
    return run(split);
  }

 private:
  call_result run(bool split) {
    result_.width = job_.form == coding::plain ? job_.tokens.width : job_.layout.code_bytes;
    result_.layout = job_.layout;
    result_.format = job_.coded.format;
    result_.own_rows = job_.into_own_rows() ? job_.rows.data : nullptr;
    result_.stride = job_.into_own_rows() ? job_.rows.stride : job_.wire_bytes();
    return state_.runner().run(job_, std::move(result_), split);
  }

  /// Of the rows of a dispatch that is not plain.
  coded_layout layout_of(const row_call& asked) const {
    const coded_rows& given = asked.coded;
    if (asked.what == row_operation::dispatch_quantizing || given.format != row_format::none)
      return coded_layout::of(given.format, options_.hidden);
    return {given.codes.columns, given.scales.columns, given.row_scales.columns};
  }

  void read(const row_call& asked) {
    check_path(asked);
    switch (asked.what) {
      case row_operation::dispatch:
      case row_operation::dispatch_quantizing:
        start(operation::dispatch, motion::outward, weighting::input);
        read_tokens("tokens", asked.tokens, options_.hidden);
        if (asked.what == row_operation::dispatch_quantizing) read_format(asked);
        if (asked.rows) read_rows("rows", *asked.rows);
        break;
      case row_operation::dispatch_quantized:
        start(operation::dispatch, motion::outward, weighting::input);
        read_quantized(asked);
        if (asked.rows) read_rows("rows", *asked.rows);
        break;
      case row_operation::combine:
      case row_operation::combine_tokens:
        start(operation::combine, motion::back, weighting::output);
        read_tokens("output", asked.tokens, asked.tokens.columns);
        read_rows("rows", *asked.rows);
        read_addend(*asked.extra);
        check_sum_format(options_, asked.coded.format);
        job_.coded.format = asked.coded.format;
        break;
      case row_operation::combine_backward:
        start(operation::combine_backward, motion::outward, weighting::output);
        read_tokens("output_gradient", asked.tokens, asked.tokens.columns);
        if (asked.extra) {
          read_weights_gradient(asked.weights_gradient, weighting::output,
                                "combine_backward gives the weights' gradient only for weighting::output; "
                                "use weights_backward.");
          read_saved_rows("rows", *asked.extra);
        }
        if (asked.rows) read_rows("rows_gradient", *asked.rows);
        break;
      case row_operation::dispatch_backward:
        start(operation::dispatch_backward, motion::back, weighting::input);
        read_tokens("tokens_gradient", asked.tokens, options_.hidden);
        read_rows("rows_gradient", *asked.rows);
        break;
      case row_operation::input_weights_backward:
        start(operation::dispatch_backward, motion::outward, weighting::input);
        read_tokens("tokens", asked.tokens, options_.hidden);
        read_weights_gradient(asked.weights_gradient, weighting::input,
                              "this form of weights_backward is for weighting::input.");
        read_saved_rows("rows_gradient", *asked.extra);
        break;
      case row_operation::expert_weights_backward:
        start(operation::dispatch_backward, motion::values_back, weighting::expert);
        checks_.inbox_order("row_gradients", *asked.extra, job_.plan, 1, asked.extra->columns);
        check_vector(checks_.backend, "row_gradients", *asked.extra, job_.plan->inbox_rows);
        job_.row_gradients =
            matrix_view{static_cast<const float*>(asked.extra->data), job_.plan->inbox_rows, 1};
        read_weights_gradient(asked.weights_gradient, weighting::expert,
                              "this form of weights_backward is for weighting::expert.");
        break;
      case row_operation::token_weights_backward:
        start(operation::dispatch_backward, motion::values_back, weighting::expert);
        checks_.inbox_order("choice_gradients", *asked.extra, job_.plan, job_.plan->inbox_rows,
                            options_.top_k);
        job_.row_gradients = matrix_view{static_cast<const float*>(asked.extra->data), asked.extra->rows,
                                         options_.top_k, asked.extra->stride};
        read_weights_gradient(asked.weights_gradient, options_.weighting, "");
        break;
    }
  }

  /// `weighs` is the option under which this call applies the routing's weights. The experts always apply
  /// those of an inbox of tokens.
  void start(operation what, motion way, weighting weighs) {
    job_.what = what;
    job_.way = way;
    job_.weighted = options_.weighting == weighs && job_.path != dispatch_path::tokens;
  }

  /// The side with a row per token.
  void read_tokens(const char* name, const any_view& view, std::int64_t width) {
    checks_.width(name, width, view.element_bytes);
    checks_.token_order(name, view, tokens_, width);
    job_.tokens = rows_of(view);
    tokens_name_ = name;
  }

  /// The side with a row per inbox row, if it is the caller's.
  void read_rows(const char* name, const any_view& view) {
    // How many rows come is not known before the plan is made, unless the sizes are fixed.
    const std::int64_t least =
        options_.sizing == sizing::exact ? 0 : checks_.shape.capacity(job_.path, job_.choices.most_tokens);
    const std::int64_t rows = job_.plan != nullptr ? job_.plan->inbox_rows : std::max(view.rows, least);
    const bool coded = job_.form != coding::plain;
    result_.source =
        checks_.inbox_order(name, view, job_.plan, rows, coded ? job_.layout.bytes() : job_.tokens.width);
    require(!coded || (view.stride == view.columns &&
                       reinterpret_cast<std::uintptr_t>(view.data) % coded_layout::alignment == 0),
            name, " is for quantised rows, so it must have no gaps, and be aligned to ",
            coded_layout::alignment, " bytes.");
    job_.rows = rows_of(view);
    check_apart(name, view, job_.coded);
    check_apart(name, view, tokens_name_, job_.tokens.bytes());
    check_apart(name, view, "rows", job_.saved_rows.bytes());
    check_apart(name, view, "weights_gradient", job_.weights_gradient);
  }

  void read_format(const row_call& asked) {
    require(options_.weighting != weighting::input,
            "a quantised dispatch cannot apply weighting::input; use weighting::expert.");
    job_.form = asked.what == row_operation::dispatch_quantizing ? coding::quantize : coding::quantized;
    job_.coded = asked.coded;
    job_.layout = layout_of(asked);
    job_.largest_magnitude = asked.largest_magnitude;
    require(asked.largest_magnitude == 0 || asked.coded.format == row_format::nvfp4,
            "only nvfp4 takes a largest_magnitude.");
    require(asked.largest_magnitude >= 0 && formats::is_finite(asked.largest_magnitude),
            "largest_magnitude is ", asked.largest_magnitude,
            "; it must be finite, and above 0 or left out.");
  }

  void read_quantized(const row_call& asked) {
    read_format(asked);
    checks_.width("codes", job_.layout.code_bytes, 1);
    checks_.coded(asked.coded, tokens_, job_.layout);
    checks_.width("codes with their scales", job_.layout.bytes(), 1);
  }

  /// A rank that refuses its input must still send what its peers expect, as far as it can tell.
  void expect_rows_of(const row_call& asked) {
    job_.tokens = any_rows{.width = options_.hidden, .type = asked.tokens.type};
    job_.rows = any_rows{};
    job_.form = asked.what == row_operation::dispatch ? coding::plain : coding::quantized;
    job_.coded = coded_rows{.format = asked.coded.format};
    job_.layout = {};
    try {
      const coded_layout layout = layout_of(asked);
      for (const std::int64_t part :
           {layout.code_bytes, layout.scale_bytes, layout.row_scales, layout.bytes()})
        require_in_range("a part", part, 0, checks_.shape.row_bytes);
      job_.layout = layout;
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): ranks that all ask for such rows agree on none
    }
  }

  void read_addend(const any_view& view) {
    if (view.data == nullptr && view.rows == 0) return;
    checks_.token_order("addend", view, tokens_, job_.tokens.width);
    job_.addend = rows_of(view);
    if (job_.addend.data != job_.tokens.data || job_.addend.stride != job_.tokens.stride) {
      check_apart("addend", view, tokens_name_, job_.tokens.bytes());
    }
  }

  void read_weights_gradient(matrix_view<float> view, weighting needed, const char* otherwise) {
    require(options_.weighting == needed, otherwise);
    checks_.token_order("weights_gradient", view, tokens_, options_.top_k);
    check_apart("weights_gradient", view, tokens_name_, job_.tokens.bytes());
    job_.wants_weights_gradient = true;
    job_.weights_gradient = view;
  }

  void read_saved_rows(const char* name, const any_view& view) {
    checks_.inbox_order(name, view, job_.plan, job_.plan->inbox_rows, job_.tokens.width);
    job_.saved_rows = rows_of(view);
    check_apart(name, view, "weights_gradient", job_.weights_gradient);
  }

  /// Refuses a call that is not for this kind of inbox.
  void check_path(const row_call& asked) const {
    const row_operation what = asked.what;
    const bool for_tokens =
        what == row_operation::combine_tokens || what == row_operation::token_weights_backward;
    if (job_.path != dispatch_path::tokens) {
      require(!for_tokens,
              "this call is for a plan that dispatch_tokens made; this plan has a row for each choice.");
      return;
    }
    require(what != row_operation::combine,
            "dispatch_tokens made this plan, so its rows return by combine_tokens.");
    require(what != row_operation::expert_weights_backward && what != row_operation::input_weights_backward &&
                (what != row_operation::combine_backward || !asked.extra),
            "dispatch_tokens made this plan, so weights_backward takes the [n, k] gradient of its weights.");
    require(options_.weighting != weighting::input,
            "dispatch_tokens cannot apply weighting::input, since a row serves several choices; use "
            "weighting::expert.");
    require(options_.summation != summation::by_choice,
            "the experts sum a rank's choices of each row of dispatch_tokens, so those cannot return with "
            "summation::by_choice; use by_node, or dispatch.");
  }

  void find_buffer() {
    buffers<Backend>& memory = state_.parts().memory;
    const bool outward = job_.way == motion::outward;
    if (!outward && !job_.plan->layout.straight()) return;
    if (job_.way == motion::back && job_.plan->inbox_rows == 0) {
      // No peer reads an empty inbox, so such a rank needs no more buffers than the others.
      job_.buffer = memory.inboxes(job_.plan)->any();
      return;
    }
    const lease& source = result_.source;
    const bool in_place = job_.way == motion::back && memory.inboxes(job_.plan)->owns(source) &&
                          job_.rows.data == source->rows && job_.rows.stride == job_.wire_bytes();
    result_.buffer = in_place ? source : memory.take_inbox(job_.plan, outward ? job_.plan : nullptr);
    job_.buffer = result_.buffer.get();
  }

  dispatch_state<Backend>& state_;
  view_checks<Backend> checks_;
  const dispatcher_options& options_;
  transfer<Backend> job_;
  call_result result_;
  std::int64_t tokens_ = 0;
  const char* tokens_name_ = "tokens";
};

}  // namespace hmoe::detail
