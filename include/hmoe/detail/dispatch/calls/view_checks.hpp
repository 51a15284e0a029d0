// Checks the views and plans that a dispatcher is given. Nothing here communicates or writes.
#pragma once

#include <cstddef>
#include <cstdint>

#include <hmoe/detail/core/check.hpp>
#include <hmoe/detail/dispatch/calls/arguments.hpp>
#include <hmoe/detail/dispatch/calls/part_cuts.hpp>
#include <hmoe/detail/dispatch/memory/inbox_ranges.hpp>
#include <hmoe/detail/dispatch/plan/choices.hpp>
#include <hmoe/detail/dispatch/plan/plan.hpp>

namespace hmoe::detail {

inline void check_apart(const char* name, const any_view& output, const coded_rows& rows) {
  check_apart(name, output, "codes", rows.codes);
  check_apart(name, output, "scales", rows.scales);
  check_apart(name, output, "row_scales", rows.row_scales);
}

template <class Backend>
struct view_checks {
  Backend& backend;
  const dispatch_shape& shape;
  vector_view<std::byte> workspace;  // the caller's, if the dispatcher uses it
  std::uint64_t identity;

  const plan_storage& own(const plan& made) const {
    const auto& stored = static_cast<const plan_storage&>(summary_of(made));
    require(stored.owner == identity, "the plan is stale: another dispatcher made it.");
    return stored;
  }

  /// The step's bound on every rank's tokens. A bad one counts as none, so that its rank can still take part.
  std::int64_t most_tokens(const plan_call& asked) const {
    const bool applies =
        !shape.exact() && 0 < asked.max_tokens && asked.max_tokens <= shape.options.max_tokens;
    return applies ? asked.max_tokens : shape.options.max_tokens;
  }

  plan_input routing(plan_call asked) const {
    if (asked.refusal != nullptr) throw error(errc::invalid_argument, *asked.refusal);
    require_in_range("the routing's max_tokens", asked.max_tokens, 0, shape.options.max_tokens);
    const std::int64_t most = asked.max_tokens != 0 ? asked.max_tokens : shape.options.max_tokens;
    std::int64_t first_token = 0;
    if (asked.parts > 0) {
      require(asked.weights.rows == asked.ids.rows, "weights has ", asked.weights.rows,
              " tokens, but ids has ", asked.ids.rows, ".");
      const part_cuts cuts{asked.ids.rows, asked.parts, most};
      first_token = cuts.start(asked.part);
      asked.ids = cuts.of(asked.ids, asked.part);
      asked.weights = cuts.of(asked.weights, asked.part);
    }
    require(asked.ids.rows <= most, "ids has ", asked.ids.rows, " tokens, but max_tokens is ", most, ".");
    check_view(backend, "ids", asked.ids, asked.ids.rows, shape.k);
    check_view(backend, "weights", asked.weights, asked.ids.rows, shape.k);
    outside_workspace("ids", asked.ids.bytes());
    outside_workspace("weights", asked.weights.bytes());
    if (asked.live_tokens != nullptr) backend.check_pointer("live_tokens", asked.live_tokens);
    plan_input choices{choice_ids::of(asked.ids, asked.live_tokens, shape.options.experts),
                       static_cast<const float*>(asked.weights.data), asked.weights.stride,
                       static_cast<std::int32_t>(asked.tag), static_cast<std::int32_t>(most_tokens(asked))};
    choices.first_token = first_token;
    return choices;
  }

  void width(const char* name, std::int64_t elements, std::int64_t element_bytes) const {
    require(1 <= elements && elements <= shape.row_bytes / element_bytes, name, " has rows of ", elements,
            " elements of ", element_bytes, " bytes, but a row must have from 1 element to ", shape.row_bytes,
            " bytes; raise max_row_bytes.");
  }

  void outside_workspace(const char* name, matrix_view<std::byte> view) const {
    check_apart(name, view, "the workspace", as_row(workspace));
  }

  /// Refuses a view that a dispatcher may overwrite. Gives the inbox that it lies in, if any.
  lease memory(const char* name, matrix_view<std::byte> view) const {
    outside_workspace(name, view);
    return live_inbox_at(name, view.data, view.rows == 0);
  }

  void token_order(const char* name, const any_view& view, std::int64_t tokens, std::int64_t columns) const {
    check_view(backend, name, view, tokens, columns);
    memory(name, view.bytes());
  }

  /// Gives the inbox that the rows lie in, if any. `made` is null for a plan that is yet to be made.
  lease inbox_order(const char* name, const any_view& view, const plan_storage* made, std::int64_t rows,
                    std::int64_t columns) const {
    // This comes before the shape, which it would explain.
    lease held = live_inbox_at(name, view.data, view.rows == 0 || view.columns == 0);
    require(!held || held->plan == made, name,
            " lies in another plan's inbox, whose rows are in another order; pass that inbox's own plan.");
    check_view(backend, name, view, rows, columns);
    outside_workspace(name, view.bytes());
    return held;
  }

  /// Gives the inbox that the codes lie in, if any.
  lease coded(const coded_rows& given, std::int64_t rows, const coded_layout& layout) const {
    const auto check = [&](const char* name, const any_view& part, std::int64_t columns) {
      if (columns == 0 && part.columns == 0) return lease();
      check_view(backend, name, part, rows, columns);
      return memory(name, part.bytes());
    };
    lease held = check("codes", given.codes, layout.code_bytes);
    const rows_origin& origin = given.origin;
    require(rows == 0 || origin.use == 0 || !origin.holds(given.codes.data) ||
                (held && held->use == origin.use && held->plan.load()->name == origin.plan),
            "codes is stale: its inbox was let go. Keep the inbox alive while its rows are in use.");
    check("scales", given.scales, layout.scale_bytes);
    check("row_scales", given.row_scales, layout.row_scales);
    return held;
  }
};

}  // namespace hmoe::detail
