// A dispatcher's life, and its placement.
#include <vector>

#include "handles.hpp"

struct hmoe_placement {
  hmoe::placement table;
};

namespace hmoe::c {
namespace {

dispatcher_options read_layer(const hmoe_dispatcher_options& options, int ranks) {
  const dispatcher_options usual;
  return {.experts = options.experts,
          .top_k = options.top_k,
          .hidden = options.hidden,
          .max_tokens = options.max_tokens,
          .summation = read_enum("summation", options.summation, summation::by_choice),
          .sizing = read_enum("sizing", options.sizing, sizing::fixed),
          .weighting = read_enum("weighting", options.weighting, weighting::expert),
          .row_alignment = or_default(options.row_alignment, usual.row_alignment),
          .rows_per_expert = options.rows_per_expert,
          .max_inbox_rows = options.max_inbox_rows,
          .max_row_bytes = options.max_row_bytes,
          .inboxes = or_default(options.inboxes, usual.inboxes),
          .spare_slots = options.spare_slots,
          .max_multiprocessors = options.max_multiprocessors,
          .exchange = read_exchange(options.exchange, ranks),
          .zero_spare_rows = options.leave_spare_rows == 0};
}

hmoe_status move_slots(hmoe_dispatcher* dispatcher, const hmoe_placement* from, const hmoe_matrix* from_rows,
                       const hmoe_placement* to, const hmoe_matrix* to_rows, bool summed) {
  return with_engine(dispatcher, [&](const auto& on) {
    const auto [source, target] = read_or_refuse(*on.engine, [&] {
      given("from", from);
      given("to", to);
      const hmoe_type type = given("to_rows", to_rows).type;
      if (summed) check_floating("to_rows", type);
      return std::pair(read_view("from_rows", given("from_rows", from_rows), type),
                       read_view("to_rows", *to_rows, type));
    });
    on.engine->move_experts(from->table, source, to->table, target, summed);
  });
}

}  // namespace
}  // namespace hmoe::c

using namespace hmoe::c;

hmoe_status hmoe_dispatcher_create(hmoe_executor* executor, hmoe_transport* transport,
                                   const hmoe_dispatcher_options* options, hmoe_dispatcher** made) {
  return create(made, [&] {
    const hmoe_dispatcher_options layer = read_struct("the dispatcher's options", &given("options", options));
    check_floating("a token", layer.type);
    const bool alone = transport == nullptr;
    return std::visit(
        [&]<class Executor>(const Executor& exec) -> hmoe_dispatcher {
          return {engine_on<Executor>{make_holding<typename engine_on<Executor>::engine_type>(
                      alone ? nullptr : transport->owner, share_backend(exec),
                      alone ? hmoe::detail::make_single_rank_transport() : transport->erase(),
                      read_layer(layer, alone ? 1 : transport->size),
                      static_cast<hmoe::detail::element_type>(layer.type))},
                  layer.type};
        },
        given("the executor", executor).any);
  });
}

hmoe_status hmoe_dispatcher_status(hmoe_dispatcher* dispatcher) {
  return with_engine(dispatcher, [](const auto& on) {
    if (const auto failure = on.engine->status()) throw hmoe::error(*failure);
  });
}

hmoe_status hmoe_dispatcher_synchronize(hmoe_dispatcher* dispatcher) {
  return with_engine(dispatcher, [](const auto& on) { on.engine->synchronize(); });
}

void hmoe_dispatcher_destroy(hmoe_dispatcher* dispatcher) { delete dispatcher; }

hmoe_status hmoe_placement_create(int64_t experts, int32_t ranks, const int32_t* slot_counts,
                                  const int32_t* slot_experts, hmoe_placement** made) {
  return create(made, [&] {
    hmoe::detail::require_in_range("the number of ranks", ranks, 1, hmoe::limits::ranks);
    given("slot_counts", slot_counts);
    const int32_t* next = &given("slot_experts", slot_experts);
    std::vector<std::vector<int32_t>> table(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      hmoe::detail::require_in_range("a rank's slots", slot_counts[rank], 0,
                                     hmoe::limits::experts - (next - slot_experts));
      table[rank].assign(next, next + slot_counts[rank]);
      next += slot_counts[rank];
    }
    return hmoe::placement(experts, table);
  });
}

hmoe_status hmoe_placement_create_current(hmoe_dispatcher* dispatcher, hmoe_placement** made) {
  return create(made, [&] {
    return std::visit([](const auto& on) { return on.engine->placement(); },
                      given("the dispatcher", dispatcher).any);
  });
}

hmoe_status hmoe_placement_create_balanced(hmoe_dispatcher* dispatcher, const double* loads, int64_t experts,
                                           const hmoe_balance_options* options, hmoe_placement** made) {
  return create(made, [&] {
    const hmoe_balance_options asked = read_struct("the balance's options", options);
    const hmoe::balance_options usual;
    const hmoe::balance_options balance{.slots = asked.slots,
                                        .groups = or_default(asked.groups, usual.groups),
                                        .min_replicas = or_default(asked.min_replicas, usual.min_replicas),
                                        .tolerance = or_default(asked.tolerance, usual.tolerance),
                                        .planned_only = asked.planned_only != 0};
    return std::visit(
        [&](const auto& on) {
          const hmoe::placement& current = on.engine->placement();
          require(experts == current.experts(), "there are ", experts, " loads, but the dispatcher has ",
                  current.experts(), " experts.");
          const std::span each(&given("loads", loads), experts);
          return asked.from_scratch != 0
                     ? hmoe::balanced_placement(each, on.engine->nodes(), balance)
                     : hmoe::rebalanced_placement(each, on.engine->nodes(), current, balance);
        },
        given("the dispatcher", dispatcher).any);
  });
}

hmoe_status hmoe_placement_experts_of(const hmoe_placement* placement, int32_t rank,
                                      const int32_t** slot_experts, int64_t* slots) {
  return guarded([&] {
    const hmoe::placement& table = given("the placement", placement).table;
    hmoe::detail::require_in_range("rank", rank, 0, table.ranks() - 1);
    given("slot_experts", slot_experts) = table.experts_of(rank).data();
    given("slots", slots) = std::ssize(table.experts_of(rank));
  });
}

void hmoe_placement_destroy(hmoe_placement* placement) { delete placement; }

hmoe_status hmoe_set_placement(hmoe_dispatcher* dispatcher, const hmoe_placement* placement) {
  return with_engine(dispatcher, [&](const auto& on) {
    read_or_refuse(*on.engine, [&] { given("the placement", placement); });
    on.engine->set_placement(placement->table);
  });
}

hmoe_status hmoe_move_experts(hmoe_dispatcher* dispatcher, const hmoe_placement* from,
                              const hmoe_matrix* from_rows, const hmoe_placement* to,
                              const hmoe_matrix* to_rows) {
  return move_slots(dispatcher, from, from_rows, to, to_rows, false);
}

hmoe_status hmoe_sum_replicas(hmoe_dispatcher* dispatcher, const hmoe_placement* from,
                              const hmoe_matrix* from_rows, const hmoe_placement* to,
                              const hmoe_matrix* to_rows) {
  return move_slots(dispatcher, from, from_rows, to, to_rows, true);
}
