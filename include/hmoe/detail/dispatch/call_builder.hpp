// Checks the arguments of a dispatcher's calls, and turns them into transfers. Nothing here communicates or
// writes.
#pragma once

#include <cstdint>
#include <utility>

#include <hmoe/detail/dispatch/calls.hpp>
#include <hmoe/detail/dispatch/part_cuts.hpp>
#include <hmoe/detail/dispatch/state.hpp>

namespace hmoe::detail {

template <class Backend>
plan_input read_routing(dispatch_state<Backend>& state, plan_call asked) {
  const dispatcher_options& options = state.shape().options;
  std::int64_t first_token = 0;
  if (asked.parts > 0) {
    require(asked.weights.rows == asked.ids.rows, "weights has ", asked.weights.rows, " tokens, but ids has ",
            asked.ids.rows, ".");
    const part_cuts cuts{asked.ids.rows, asked.parts, options.max_tokens};
    first_token = cuts.start(asked.part);
    asked.ids = cuts.of(asked.ids, asked.part);
    asked.weights = cuts.of(asked.weights, asked.part);
  }
  require(asked.ids.rows <= options.max_tokens, "ids has ", asked.ids.rows, " tokens, but max_tokens is ",
          options.max_tokens, ".");
  check_view(state.backend(), "ids", asked.ids, asked.ids.rows, options.top_k);
  check_view(state.backend(), "weights", asked.weights, asked.ids.rows, options.top_k);
  state.check_outside_workspace("ids", asked.ids.bytes());
  state.check_outside_workspace("weights", asked.weights.bytes());
  if (asked.live_tokens != nullptr) state.backend().check_pointer("live_tokens", asked.live_tokens);
  plan_input choices{choice_ids::of(asked.ids, asked.live_tokens, options.experts),
                     static_cast<const float*>(asked.weights.data), asked.weights.stride,
                     static_cast<std::int32_t>(asked.tag)};
  choices.first_token = first_token;
  return choices;
}

inline void check_width(const dispatch_shape& shape, const char* name, std::int64_t width,
                        std::int64_t element_bytes) {
  const std::int64_t room = shape.inbox.row_bytes;
  require(1 <= width && width <= room / element_bytes, name, " has rows of ", width, " elements of ",
          element_bytes, " bytes, but a row must have from 1 element to ", room,
          " bytes; raise max_row_bytes.");
}

/// Of the rows of a dispatch that is not plain.
inline coded_layout layout_of(const row_call& asked, std::int64_t hidden) {
  const coded_rows& given = asked.coded;
  if (asked.what == row_operation::dispatch_quantizing || given.format != row_format::none)
    return coded_layout::of(given.format, hidden);
  return {given.codes.columns, given.scales.columns, given.row_scales.columns};
}

template <class Backend>
void check_parts(Backend& backend, const coded_rows& given, std::int64_t rows, const coded_layout& layout) {
  const auto check = [&](const char* name, const any_view& part, std::int64_t columns) {
    if (columns != 0 || part.columns != 0) check_view(backend, name, part, rows, columns);
  };
  check("codes", given.codes, layout.code_bytes);
  check("scales", given.scales, layout.scale_bytes);
  check("row_scales", given.row_scales, layout.row_scales);
}

/// Makes a transfer, and takes hold of what must stay alive until it is over.
template <class Backend>
class call_builder {
  using motion = transfer::motion;

 public:
  call_builder(dispatch_state<Backend>& state, const plan& made, const row_call& asked)
      : state_(state), options_(state.shape().options), result_{made} {
    job_.plan = &state.own(made);
    job_.path = job_.plan->path;
    tokens_ = job_.plan->tokens;
    read(asked);
    find_buffer();
    if (job_.path != dispatch_path::planned) take_outcome();
    note_shape();
  }

  /// For a dispatch that makes its plan. `read_choices()` checks the routing. If anything is wrong, the rank
  /// still takes part, with no tokens, so that all fail.
  template <class ReadChoices>
  call_builder(dispatch_state<Backend>& state, dispatch_path path, const ReadChoices& read_choices,
               const row_call& asked)
      : state_(state), options_(state.shape().options) {
    job_.path = path;
    take_outcome();
    try {
      job_.choices = read_choices();
      tokens_ = job_.choices.tokens;
      require(path != dispatch_path::tokens || options_.weighting != weighting::input,
              "dispatch_tokens cannot apply weighting::input, since a row serves several choices; use "
              "weighting::expert.");
      read(asked);
      job_.outcome->buffer = state.take_inbox(nullptr, nullptr);
    } catch (const error& failure) {
      // A shared dispatch sends nothing that could tell the others.
      if (path == dispatch_path::shared) throw;
      job_.outcome->refusal = failure;
      job_.choices = no_choices(state.shape());
      expect_rows_of(asked);
    }
    job_.what = path == dispatch_path::tokens   ? operation::dispatch_tokens
                : path == dispatch_path::shared ? operation::dispatch_shared
                                                : operation::direct_dispatch;
    note_shape();
  }

  const transfer& job() const { return job_; }
  call_result take_result() { return std::move(result_); }

 private:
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
        break;
      case row_operation::combine:
      case row_operation::combine_tokens:
        start(operation::combine, motion::back, weighting::output);
        read_tokens("output", asked.tokens, asked.tokens.columns);
        read_rows("rows", *asked.rows);
        read_addend(*asked.extra);
        read_return_format(asked.coded.format);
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
        read_row_gradients(*asked.extra);
        read_weights_gradient(asked.weights_gradient, weighting::expert,
                              "this form of weights_backward is for weighting::expert.");
        break;
      case row_operation::token_weights_backward:
        start(operation::dispatch_backward, motion::values_back, weighting::expert);
        read_choice_gradients(*asked.extra);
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
    check_width(state_.shape(), name, width, view.element_bytes);
    check_token_order(name, view, width);
    job_.tokens = rows_of(view);
    tokens_name_ = name;
  }

  /// The side with a row per inbox row, if it is the caller's.
  void read_rows(const char* name, const any_view& view) {
    result_.source = check_inbox_order(name, view);
    job_.rows = rows_of(view);
    check_apart(name, view, tokens_name_, job_.tokens.bytes());
    check_apart(name, view, "rows", job_.saved_rows.bytes());
    check_apart(name, view, "weights_gradient", job_.weights_gradient);
  }

  void read_format(const row_call& asked) {
    require(options_.weighting != weighting::input,
            "a quantised dispatch cannot apply weighting::input; use weighting::expert.");
    job_.form = asked.what == row_operation::dispatch_quantizing ? transfer::coding::quantize
                                                                 : transfer::coding::quantized;
    job_.coded = asked.coded;
    job_.layout = layout_of(asked, options_.hidden);
    job_.largest_magnitude = asked.largest_magnitude;
    require(asked.largest_magnitude == 0 || asked.coded.format == row_format::nvfp4,
            "only nvfp4 takes a largest_magnitude.");
    require(asked.largest_magnitude >= 0 && formats::is_finite(asked.largest_magnitude),
            "largest_magnitude is ", asked.largest_magnitude,
            "; it must be finite, and above 0 or left out.");
  }

  void read_quantized(const row_call& asked) {
    if (asked.extra) check_token_order("scales", *asked.extra, fp8_scales(options_.hidden));
    read_format(asked);
    const coded_layout& layout = job_.layout;
    check_width(state_.shape(), "codes", layout.code_bytes, 1);
    check_parts(state_.backend(), asked.coded, tokens_, layout);
    check_width(state_.shape(), "codes with their scales", layout.bytes(), 1);
    state_.check_memory("codes", bytes_of(asked.coded.codes));
    state_.check_memory("scales", bytes_of(asked.coded.scales));
    state_.check_memory("row_scales", bytes_of(asked.coded.row_scales));
  }

  void read_return_format(row_format format) {
    if (format == row_format::none) return;
    require(options_.summation == summation::by_node, "a combine in ", name_of(format),
            " rounds only what crosses nodes, so it cannot keep the promise of summation::by_choice; use "
            "by_node.");
    job_.coded.format = format;
  }

  /// A rank that refuses its input must still send what its peers expect, as far as it can tell.
  void expect_rows_of(const row_call& asked) {
    job_.tokens = {.width = options_.hidden, .type = asked.tokens.type};
    job_.form = asked.what == row_operation::dispatch ? transfer::coding::plain : transfer::coding::quantized;
    job_.coded = {.format = asked.coded.format};
    job_.layout = {};
    try {
      const coded_layout layout = layout_of(asked, options_.hidden);
      for (const std::int64_t part :
           {layout.code_bytes, layout.scale_bytes, layout.row_scales, layout.bytes()})
        require_in_range("a part", part, 0, state_.shape().inbox.row_bytes);
      job_.layout = layout;
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): ranks that all ask for such rows agree on none
    }
  }

  void read_addend(const any_view& view) {
    if (view.data == nullptr && view.rows == 0) return;
    check_token_order("addend", view, job_.tokens.width);
    job_.addend = rows_of(view);
    if (job_.addend.data != job_.tokens.data || job_.addend.stride != job_.tokens.stride) {
      check_apart("addend", view, tokens_name_, job_.tokens.bytes());
    }
  }

  void read_weights_gradient(matrix_view<float> view, weighting needed, const char* otherwise) {
    require(options_.weighting == needed, otherwise);
    check_token_order("weights_gradient", view, options_.top_k);
    check_apart("weights_gradient", view, tokens_name_, job_.tokens.bytes());
    job_.wants_weights_gradient = true;
    job_.weights_gradient = view;
  }

  void read_saved_rows(const char* name, const any_view& view) {
    check_inbox_order(name, view);
    job_.saved_rows = rows_of(view);
    check_apart(name, view, "weights_gradient", job_.weights_gradient);
  }

  void read_row_gradients(const any_view& row) {
    check_own_inbox("row_gradients", row.data, row.columns);
    check_vector(state_.backend(), "row_gradients", row, job_.plan->inbox_rows);
    state_.check_outside_workspace("row_gradients", row.bytes());
    job_.row_gradients = static_cast<const float*>(row.data);
  }

  void read_choice_gradients(const any_view& view) {
    check_view(state_.backend(), "choice_gradients", view, job_.plan->inbox_rows, options_.top_k);
    state_.check_outside_workspace("choice_gradients", view.bytes());
    job_.choice_gradients = {static_cast<const float*>(view.data), view.rows, view.columns, view.stride};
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
    require(options_.summation != summation::by_choice ||
                !(for_tokens || what == row_operation::dispatch_backward),
            "rows of dispatch_tokens are already summed over a rank's choices, so they cannot return with "
            "summation::by_choice; use by_node, or dispatch.");
  }

  void take_outcome() {
    result_.outcome = state_.free_outcome();
    job_.outcome = result_.outcome.get();
  }

  void note_shape() {
    result_.width = job_.form == transfer::coding::plain ? job_.tokens.width : job_.layout.code_bytes;
    result_.layout = job_.layout;
    result_.format = job_.coded.format;
    result_.row_bytes = job_.wire_bytes();
  }

  void find_buffer() {
    const bool delivered = job_.way == motion::outward && job_.rows.data == nullptr;
    if (job_.path != dispatch_path::planned) {
      // No peer reads this rank's rows.
      if (job_.way == motion::outward)
        result_.buffer = state_.take_inbox(job_.plan, delivered ? job_.plan : nullptr);
      job_.buffer = result_.buffer.get();
      return;
    }
    const inbox_pool<Backend>& pool = state_.inboxes(*job_.plan);
    const bool back = job_.way == motion::back;
    if (back && !pool.shared()) return;
    if (back && job_.plan->inbox_rows == 0) {
      // No peer reads an empty inbox, so such a rank needs no more buffers than the others.
      job_.buffer = pool.any();
      return;
    }
    const lease& source = result_.source;
    if (back && pool.owns(source) && job_.rows.data == source->rows &&
        job_.rows.stride == job_.wire_bytes()) {
      result_.buffer = source;
    } else {
      result_.buffer = pool.take(delivered ? job_.plan : nullptr);
    }
    job_.buffer = result_.buffer.get();
  }

  void check_token_order(const char* name, const any_view& view, std::int64_t width) const {
    check_view(state_.backend(), name, view, tokens_, width);
    state_.check_memory(name, view.bytes());
  }

  /// Gives the inbox that the rows lie in, if any.
  lease check_inbox_order(const char* name, const any_view& view) const {
    lease held = check_own_inbox(name, view.data, view.rows);  // before the shape, which it would explain
    check_view(state_.backend(), name, view, job_.plan->inbox_rows, job_.tokens.width);
    state_.check_outside_workspace(name, view.bytes());
    return held;
  }

  lease check_own_inbox(const char* name, const void* data, std::int64_t rows) const {
    lease held = live_inbox_at(name, data, rows == 0);
    require(!held || held->plan == job_.plan, name,
            " lies in another plan's inbox, whose rows are in another order; pass that inbox's own plan.");
    return held;
  }

  dispatch_state<Backend>& state_;
  const dispatcher_options& options_;
  transfer job_;
  call_result result_;
  std::int64_t tokens_ = 0;
  const char* tokens_name_ = "tokens";
};

}  // namespace hmoe::detail
