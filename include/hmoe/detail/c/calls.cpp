// The dispatcher's calls that move rows.
#include <optional>
#include <string>

#include "handles.hpp"

namespace hmoe::c {
namespace {

using detail::row_call;
using detail::row_operation;

/// The fields of `hmoe_call_options` that a call takes, beside `split`.
enum call_fields : std::uint8_t { no_fields = 0, own_rows = 1, addend = 2, format = 4, coding = 8, tag = 16 };

/// A call as the engine takes it, and where its result goes.
struct call {
  row_call asked{};
  hmoe_call_options options{};
  hmoe_inbox* inbox = nullptr;
  std::optional<hmoe_type> brings{};

  void read_options(const hmoe_call_options* from, int allowed) {
    options = read_struct("the call's options", from);
    const auto check = [&](call_fields field, bool set, const char* name) {
      require(!set || (allowed & field) != 0, "this call takes no ", name, " among its options.");
    };
    check(own_rows, !absent(options.rows), "rows");
    check(addend, !absent(options.addend), "addend");
    check(format, options.format != HMOE_NO_FORMAT, "format");
    check(coding, !absent(options.scales) || !absent(options.row_scales) || options.largest_magnitude != 0,
          "scales, row_scales or largest_magnitude");
    check(tag, options.tag != 0, "tag");
    require(options.tag <= UINT32_MAX, "tag is ", options.tag, "; it must fit in 32 bits.");
    asked.coded.format = read_enum("format", options.format, row_format::int8);
  }

  void bring(hmoe_type type, hmoe_inbox* to) {
    brings = type;
    inbox = split() ? nullptr : &given("the inbox", to);
    if (!absent(options.rows)) asked.rows = read_view("rows", options.rows, type);
  }

  /// What the peers expect of this rank, even if it refuses its arguments: the kind of rows, and their
  /// widths.
  void expect_dispatch(hmoe_type type, const hmoe_matrix* tokens, const hmoe_call_options* from) {
    const bool coded = tokens != nullptr && tokens->type == HMOE_BYTE;
    asked.what = coded ? row_operation::dispatch_quantized : row_operation::dispatch;
    if (coded)
      asked.coded.codes.columns = tokens->columns;
    else
      asked.tokens = read_view("tokens", {}, type);
    options = known_fields("the call's options", from);
    asked.coded.scales.columns = options.scales.columns;
    asked.coded.row_scales.columns = options.row_scales.columns;
    asked.coded.format = read_enum("format", options.format, row_format::int8);
    if (!coded && asked.coded.format != row_format::none) asked.what = row_operation::dispatch_quantizing;
  }

  void read_dispatch(hmoe_type type, const hmoe_matrix* tokens, const hmoe_call_options* from, int allowed,
                     hmoe_inbox* to) {
    expect_dispatch(type, tokens, from);
    read_options(from, own_rows | format | coding | allowed);
    asked.largest_magnitude = options.largest_magnitude;
    if (given("tokens", tokens).type == HMOE_BYTE) {
      asked.coded.codes = read_matrix<const std::byte>("tokens", *tokens);
      asked.coded.scales = read_matrix<const std::byte>("scales", options.scales);
      asked.coded.row_scales = read_matrix<const float>("row_scales", options.row_scales);
    } else {
      require(absent(options.scales) && absent(options.row_scales), "only tokens of HMOE_BYTE have scales.");
      asked.tokens = read_view("tokens", *tokens, type);
    }
    require(asked.largest_magnitude == 0 || asked.what == row_operation::dispatch_quantizing,
            "only a dispatch that quantises takes a largest_magnitude.");
    bring(asked.what == row_operation::dispatch ? type : hmoe_type{HMOE_BYTE}, to);
  }

  bool split() const { return options.split != nullptr; }

  template <class On>
  auto coder() const {
    const bool codes =
        asked.what != row_operation::dispatch_quantized && asked.coded.format != row_format::none;
    return codes ? On::engine_type::coder() : nullptr;
  }

  template <class On>
  void deliver(const On& on, detail::call_result result) const {
    using Executor = typename On::executor_type;
    if (!split()) {
      if (brings) inbox->hold(std::move(result).arrivals<std::byte>(), *brings);
    } else if (brings) {
      *options.split = {split_call<Executor>(pending<Executor, std::byte>(on.engine, std::move(result))),
                        *brings};
    } else {
      *options.split = {split_call<Executor>(pending<Executor>(on.engine, std::move(result)))};
    }
  }
};

/// Gives what `run(routed)` does. If `read()` or the routing is refused, this rank still takes part, so that
/// all ranks fail at once.
template <class Read, class Run>
auto planning(const hmoe_routing* choices, const Read& read, const Run& run) {
  detail::plan_call routed{
      .ids = {}, .weights = {}, .max_tokens = choices == nullptr ? 0 : choices->max_tokens};
  std::string refusal;
  try {
    routed.tag = read();
    const hmoe_routing& views = given("the routing", choices);
    routed.ids = read_view("ids", views.ids, views.ids.type == HMOE_INT64 ? HMOE_INT64 : HMOE_INT32);
    routed.weights = read_view("weights", views.weights, HMOE_FLOAT32);
    routed.live_tokens = views.live_tokens;
  } catch (const error& failure) {
    refusal = detail::cause_of(failure);
    routed.refusal = &refusal;
  }
  return run(routed);
}

/// `read(next, has_rows_by_token)` fills in a call along the plan.
template <class Read>
hmoe_status move_along(hmoe_dispatcher* dispatcher, const hmoe_plan* plan, const Read& read) {
  return with_engine(dispatcher, [&]<class On>(const On& on) {
    call next;
    read_or_refuse(*on.engine,
                   [&] { read(next, summary_of(given("the plan", plan).made).token_slots != nullptr); });
    next.deliver(on, next.asked.is_backward()
                         ? on.engine->move_gradients(plan->made, next.asked, next.split())
                         : on.engine->move(plan->made, next.asked, next.split(), next.coder<On>()));
  });
}

matrix_view<float> read_weights_gradient(const hmoe_matrix* view) {
  return read_matrix<float>("weights_gradient", given("weights_gradient", view));
}

any_view read_given(const char* name, const hmoe_matrix* view, hmoe_type type) {
  return read_view(name, given(name, view), type);
}

}  // namespace
}  // namespace hmoe::c

using namespace hmoe::c;

hmoe_status hmoe_dispatch(hmoe_dispatcher* dispatcher, hmoe_path path, const hmoe_routing* choices,
                          const hmoe_matrix* tokens, const hmoe_call_options* options, hmoe_inbox* inbox) {
  return with_engine(dispatcher, [&]<class On>(const On& on) {
    read_or_refuse(*on.engine,
                   [&] { hmoe::detail::require_in_range("path", path, HMOE_PATH_DIRECT, HMOE_PATH_SHARED); });
    call next;
    const auto read = [&] {
      next.read_dispatch(dispatcher->type, tokens, options, tag, inbox);
      return static_cast<uint32_t>(next.options.tag);
    };
    next.deliver(on, planning(choices, read, [&](const hmoe::detail::plan_call& routed) {
                   const bool split = next.split();
                   return path == HMOE_PATH_SHARED
                              ? on.engine->dispatch_shared(routed, next.asked, split, next.coder<On>())
                              : on.engine->dispatch(static_cast<hmoe::dispatch_path>(path), routed,
                                                    next.asked, split, next.coder<On>());
                 }));
  });
}

hmoe_status hmoe_make_plan(hmoe_dispatcher* dispatcher, const hmoe_routing* choices, uint32_t tag,
                           hmoe_plan* plan) {
  return with_engine(dispatcher, [&](const auto& on) {
    const auto read = [&] {
      given("the plan", plan);
      return tag;
    };
    hmoe::plan made = planning(choices, read, [&](const auto& routed) { return on.engine->plan(routed); });
    plan->made = std::move(made);
  });
}

hmoe_status hmoe_dispatch_along(hmoe_dispatcher* dispatcher, const hmoe_plan* plan, const hmoe_matrix* tokens,
                                const hmoe_call_options* options, hmoe_inbox* inbox) {
  return move_along(dispatcher, plan, [&](call& next, bool /*by_token*/) {
    next.read_dispatch(dispatcher->type, tokens, options, no_fields, inbox);
  });
}

hmoe_status hmoe_combine(hmoe_dispatcher* dispatcher, const hmoe_plan* plan, const hmoe_matrix* rows,
                         const hmoe_matrix* output, const hmoe_call_options* options) {
  return move_along(dispatcher, plan, [&](call& next, bool by_token) {
    next.read_options(options, addend | format);
    next.asked.what = by_token ? row_operation::combine_tokens : row_operation::combine;
    next.asked.tokens = read_floating("output", output);
    next.asked.rows = read_given("rows", rows, output->type);
    next.asked.extra = read_view("addend", next.options.addend, output->type);
  });
}

hmoe_status hmoe_combine_backward(hmoe_dispatcher* dispatcher, const hmoe_plan* plan,
                                  const hmoe_matrix* output_gradient, const hmoe_matrix* rows,
                                  const hmoe_matrix* weights_gradient, const hmoe_call_options* options,
                                  hmoe_inbox* rows_gradient) {
  return move_along(dispatcher, plan, [&](call& next, bool /*by_token*/) {
    next.read_options(options, own_rows);
    next.asked.what = row_operation::combine_backward;
    next.asked.tokens = read_floating("output_gradient", output_gradient);
    next.bring(output_gradient->type, rows_gradient);
    if (rows == nullptr && weights_gradient == nullptr) return;
    next.asked.extra = read_given("rows", rows, output_gradient->type);
    next.asked.weights_gradient = read_weights_gradient(weights_gradient);
  });
}

hmoe_status hmoe_dispatch_backward(hmoe_dispatcher* dispatcher, const hmoe_plan* plan,
                                   const hmoe_matrix* rows_gradient, const hmoe_matrix* tokens_gradient,
                                   const hmoe_call_options* options) {
  return move_along(dispatcher, plan, [&](call& next, bool /*by_token*/) {
    next.read_options(options, no_fields);
    next.asked.what = row_operation::dispatch_backward;
    next.asked.tokens = read_given("tokens_gradient", tokens_gradient, dispatcher->type);
    next.asked.rows = read_given("rows_gradient", rows_gradient, dispatcher->type);
  });
}

hmoe_status hmoe_weights_backward(hmoe_dispatcher* dispatcher, const hmoe_plan* plan,
                                  const hmoe_matrix* tokens, const hmoe_matrix* gradient,
                                  const hmoe_matrix* weights_gradient) {
  return move_along(dispatcher, plan, [&](call& next, bool by_token) {
    next.asked.weights_gradient = read_weights_gradient(weights_gradient);
    if (tokens != nullptr) {
      next.asked.what = row_operation::input_weights_backward;
      next.asked.tokens = read_given("tokens", tokens, dispatcher->type);
      next.asked.extra = read_given("gradient", gradient, dispatcher->type);
    } else {
      next.asked.what =
          by_token ? row_operation::token_weights_backward : row_operation::expert_weights_backward;
      next.asked.extra = read_given("gradient", gradient, HMOE_FLOAT32);
    }
  });
}
