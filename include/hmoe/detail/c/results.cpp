// Plans, inboxes and split calls, and the local calls on them.
#include "handles.hpp"

namespace hmoe::c {
namespace {

std::int64_t element_bytes(hmoe_type type) {
  return with_type("the inbox", type, [](auto value) { return std::int64_t{sizeof value}; });
}

coded_rows coded_part(const hmoe_inbox* inbox, std::int64_t first_row, std::int64_t rows) {
  const std::int64_t held = given("the inbox", inbox).plan.made.inbox_rows();
  require(inbox->type == HMOE_BYTE, "the inbox's rows are not quantised.");
  detail::require_in_range("first_row", first_row, 0, held);
  detail::require_in_range("the number of rows", rows, 0, held - first_row);
  return inbox->arrived.coded().slice(first_row, rows);
}

scale_layout read_layout(std::int32_t layout) { return read_enum("layout", layout, scale_layout::tiled); }

template <class Executor>
void end_call(pending<Executor>& begun, hmoe_inbox* /*inbox*/, hmoe_type /*type*/) {
  begun.wait();
}

template <class Executor>
void end_call(pending<Executor, std::byte>& begun, hmoe_inbox* inbox, hmoe_type type) {
  hmoe_inbox& to = given("the inbox", inbox);
  to.hold(begun.wait(), type);
}

}  // namespace
}  // namespace hmoe::c

using namespace hmoe::c;

hmoe_status hmoe_plan_create(hmoe_plan** made) {
  return create(made, [] { return hmoe_plan(); });
}

hmoe_status hmoe_plan_assign(hmoe_plan* to, const hmoe_plan* from) {
  return guarded([&] { given("the plan", to) = from == nullptr ? hmoe_plan() : *from; });
}

hmoe_status hmoe_plan_describe(const hmoe_plan* plan, hmoe_plan_info* info) {
  return guarded([&] {
    const hmoe::detail::plan_summary& made = summary_of(given("the plan", plan).made);
    const bool by_expert = made.token_slots == nullptr;
    write_struct("info",
                 {.struct_size = 0,
                  .tokens = made.tokens,
                  .inbox_rows = made.inbox_rows,
                  .slots = std::ssize(made.experts),
                  .local_experts = made.experts.data(),
                  .offsets = by_expert ? made.offsets : nullptr,
                  .counts = made.counts,
                  .host_offsets = by_expert && made.counts_on_host ? made.host_offsets : nullptr,
                  .host_counts = made.counts_on_host ? made.host_counts : nullptr},
                 info);
  });
}

void hmoe_plan_destroy(hmoe_plan* plan) { delete plan; }

hmoe_status hmoe_inbox_create(hmoe_inbox** made) {
  return create(made, [] { return hmoe_inbox(); });
}

hmoe_status hmoe_inbox_describe(const hmoe_inbox* inbox, hmoe_inbox_info* info) {
  return guarded([&] {
    const bool by_token = summary_of(given("the inbox", inbox).plan.made).token_slots != nullptr;
    const hmoe::matrix_view<std::byte> rows = inbox->arrived.rows();
    hmoe_inbox_info all{};
    all.plan = &inbox->plan;
    all.rows = {rows.data, rows.rows, rows.columns, inbox->type, rows.stride / element_bytes(inbox->type)};
    if (inbox->type == HMOE_BYTE) {
      const hmoe::coded_rows parts = inbox->arrived.coded();
      all.scales = to_c(parts.scales);
      all.row_scales = to_c(parts.row_scales);
    }
    if (by_token) {
      const hmoe::token_inbox<std::byte> tokens(inbox->arrived);
      all.weights = to_c(tokens.weights());
      all.slots = to_c(tokens.slots());
      all.live_rows = tokens.live_rows().data;
    } else {
      all.weights = {const_cast<float*>(inbox->arrived.weights().data), 1, rows.rows, HMOE_FLOAT32,
                     rows.rows};
    }
    write_struct("info", all, info);
  });
}

hmoe_status hmoe_inbox_release(hmoe_inbox* inbox) {
  return guarded([&] { given("the inbox", inbox) = {}; });
}

void hmoe_inbox_destroy(hmoe_inbox* inbox) { delete inbox; }

hmoe_status hmoe_pending_create(hmoe_pending** made) {
  return create(made, [] { return hmoe_pending(); });
}

hmoe_status hmoe_wait(hmoe_pending* pending, hmoe_inbox* inbox) {
  return guarded([&] {
    const auto end = [&](auto& begun) { end_call(begun, inbox, pending->type); };
    std::visit([&](auto& either) { std::visit(end, either); }, given("the pending call", pending).call);
  });
}

void hmoe_pending_destroy(hmoe_pending* pending) { delete pending; }

hmoe_status hmoe_lease(hmoe_dispatcher* dispatcher, const hmoe_plan* plan, int64_t width, hmoe_type type,
                       hmoe_inbox* inbox) {
  return with_engine(dispatcher, [&](const auto& on) {
    check_floating("a lease", type);
    hmoe_inbox& to = given("the inbox", inbox);
    to.hold(on.engine->lease(given("the plan", plan).made, width, element_bytes(type))
                .template arrivals<std::byte>(),
            type);
  });
}

hmoe_status hmoe_coded_row_bytes(hmoe_format format, int64_t width, int64_t* bytes) {
  return guarded([&] {
    hmoe::detail::require_in_range("width", width, 1, hmoe::limits::width);
    given("bytes", bytes) = hmoe::coded_row_bytes(read_enum("format", format, hmoe::row_format::int8), width);
  });
}

hmoe_status hmoe_decode(hmoe_dispatcher* dispatcher, const hmoe_inbox* inbox, int64_t first_row,
                        const hmoe_matrix* output) {
  return with_engine(dispatcher, [&](const auto& on) {
    const any_view values = read_floating("output", output);
    on.engine->decode(coded_part(inbox, first_row, values.rows), values);
  });
}

hmoe_status hmoe_arranged_bytes(hmoe_dispatcher* dispatcher, const hmoe_inbox* inbox, int64_t first_row,
                                int64_t rows, int32_t layout, int64_t* bytes) {
  return with_engine(dispatcher, [&](const auto& on) {
    given("bytes", bytes) =
        on.engine->arranged_bytes(coded_part(inbox, first_row, rows), read_layout(layout));
  });
}

hmoe_status hmoe_arrange_scales(hmoe_dispatcher* dispatcher, const hmoe_inbox* inbox, int64_t first_row,
                                int64_t rows, int32_t layout, void* output, int64_t bytes) {
  return with_engine(dispatcher, [&](const auto& on) {
    on.engine->arrange_scales(coded_part(inbox, first_row, rows), read_layout(layout),
                              {static_cast<std::byte*>(output), bytes});
  });
}
