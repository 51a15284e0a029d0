// Moves rows along a plan: out to the experts hop by hop, and back along the same hops in reverse.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>

#include <hmoe/detail/dispatch/buffers.hpp>
#include <hmoe/detail/dispatch/hop_messages.hpp>
#include <hmoe/detail/dispatch/inbox_rows.hpp>

namespace hmoe::detail {

struct live_row {
  const std::int32_t* live_rows;
  matrix_view<const std::byte> from;
  matrix_view<std::byte> to;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t row) const {
    return row < *live_rows ? block_copy{to.row(row), from.row(row), from.columns} : block_copy{};
  }
};

/// By choice. Between relays, an item's values travel as one row of k floats.
struct fetch_value {
  item_addresses where;
  row_places places;
  matrix_view<float> values;

  HMOE_HOST_DEVICE void operator()(std::int64_t i) const {
    if (where.halted != nullptr && *where.halted != 0) return;
    const address at = where.all[i];
    const std::int64_t choice = i % where.per_item;
    float value = at.target == address::failed ? failed_value() : 0;
    if (at.in_inbox())
      value = *places.value(at);
    else if (at.target == address::staged || at.target == address::staged_again)
      value = reinterpret_cast<const float*>(places.row(at))[choice];
    values(i / where.per_item, choice) = value;
  }
};

template <class Backend>
class row_mover {
 public:
  row_mover(rank_context<Backend>& ranks, const buffers<Backend>& memory)
      : context_(ranks), buffers_(memory) {}

  /// A whole collective call, in the buffers that its plan needs.
  void perform(Backend& on, const transfer& job) {
    memory_ = &buffers_.of(plan_of(job));
    collective_or_throw_with_nan(context_, on, job.identity(), job.outputs(), [&] {
      if (job.way == transfer::motion::outward) send_out(on, job);
      if (job.way == transfer::motion::back) bring_back(on, job);
      if (job.way == transfer::motion::values_back)
        on.copy(job.buffer->gradients, job.row_gradients, job.plan->inbox_rows * float_bytes);
      if (job.wants_weights_gradient) bring_values_back(on, job);
    });
  }

 private:
  static constexpr std::int64_t float_bytes = sizeof(float);

  const dispatch_shape& shape() const { return memory_->shape; }
  const workspace& space() const { return memory_->space; }
  const inbox_pool<Backend>& inboxes() const { return *memory_->inboxes; }

  static const plan_storage& plan_of(const transfer& job) {
    return static_cast<const plan_storage&>(*job.plan);
  }
  static const std::int32_t* live_rows(const plan_storage& plan) {
    return plan.tables.head.offsets + plan.experts.size();
  }

  /// A barrier among the ranks that share inboxes. Before their rows move, it says "my buffer is ready, and
  /// is this one"; after, "I have finished with yours".
  std::byte* const* barrier(Backend& on, const transfer& job) {
    return inboxes().shared() ? context_.barrier(on, inboxes().bases(), job.buffer->offset) : nullptr;
  }

  /// The last barrier, if there is to be one, and NaN in the outputs after a failure: one launch on a GPU.
  void end_call(Backend& on, const transfer& job, bool with_barrier) {
    // A failed inbox receives nothing. The tokens that it lacks have failed addresses.
    const bool may_fail = !shape().exact() && job.way == transfer::motion::outward;
    const auto fill =
        nan_if_failed(context_, job.outputs(), may_fail ? plan_of(job).tables.head.inbox_failed : nullptr);
    if (with_barrier && inboxes().shared())
      run_all(on, true, context_.barrier_steps(inboxes().bases(), job.buffer->offset), std::tuple(fill));
    else
      run(on, fill);
  }

  item_addresses addresses(const plan_storage& plan, int set, int level) const {
    return {plan.tables.addresses[set][level], plan.items[set][level], shape().choices_per_item(set, level),
            context_.halted()};
  }

  row_places places(std::byte* const* buffers, matrix_view<std::byte> own) const {
    return {.buffers = buffers,
            .rows_offset = inboxes().layout().rows_offset(),
            .stride = own.columns,
            .staging_stride = own.columns,
            .self = context_.local_index(),
            .own_rows = own.data,
            .own_stride = own.stride};
  }

  std::byte* staging(int level) const { return level < shape().hops() ? space().sent_rows[level] : nullptr; }

  void hop_back(Backend& on, const plan_storage& plan, int set, int hop, const message_rows& form) {
    exchange_rows(context_, on, space().received_rows[hop], plan.received(shape(), set, hop),
                  space().sent_rows[hop], plan.sent(shape(), set, hop), form.row_bytes(), form);
  }

  void copy_live_rows(Backend& on, const plan_storage& plan, matrix_view<const std::byte> from,
                      matrix_view<std::byte> to) {
    copy_blocks(on, plan.inbox_rows, from.columns, live_row{live_rows(plan), from, to});
  }

  void send_out(Backend& on, const transfer& job) {
    const plan_storage& plan = plan_of(job);
    const std::int64_t bytes = job.wire_bytes();
    const matrix_view<std::byte> buffer{job.buffer->rows, plan.inbox_rows, bytes};
    const bool to_user = job.rows.data != nullptr;
    const matrix_view<std::byte> own = to_user && !inboxes().shared() ? job.rows.bytes() : buffer;
    row_places to = places(barrier(on, job), own);
    to.own_values = job.buffer->weights;
    for (int level = 0; level <= shape().hops(); ++level) {
      to.staging = staging(level);
      const item_addresses where = addresses(plan, merged_paths, level);
      if (level == 0)
        scatter_tokens(on, job, where, to);
      else
        scatter_rows(on, scatter_job{where, to, {space().received_rows[level - 1], where.items, bytes}});
      if (level == shape().hops()) break;
      exchange_rows(context_, on, space().sent_rows[level], plan.sent(shape(), merged_paths, level),
                    space().received_rows[level], plan.received(shape(), merged_paths, level), bytes);
    }
    clear_padding(on, shape().options, plan, own, job.buffer->weights);
    const bool copies = to_user && inboxes().shared();
    if (!job.weighted && !copies) return end_call(on, job, true);
    barrier(on, job);
    if (job.weighted) weigh_inbox(on, job, own);
    if (copies) copy_live_rows(on, plan, buffer, job.rows.bytes());
    if (!job.wants_weights_gradient) end_call(on, job, false);
  }

  void bring_back(Backend& on, const transfer& job) {
    const plan_storage& plan = plan_of(job);
    const std::int64_t bytes = job.wire_bytes();
    if (inboxes().shared() && (job.rows.data != job.buffer->rows || job.rows.stride != bytes)) {
      copy_live_rows(on, plan, job.rows.bytes(), {job.buffer->rows, plan.inbox_rows, bytes});
    }
    const row_places from = places(barrier(on, job), job.rows.bytes());
    const element_type staged = shape().returning_type(job.tokens.type);
    const std::int64_t at_once = shape().returning_columns(job.tokens.width, staged);
    for (std::int64_t first = 0; first < job.tokens.width; first += at_once)
      sum_columns(on, job, from, first, std::min(at_once, job.tokens.width - first), staged);
    end_call(on, job, true);
  }

  void sum_columns(Backend& on, const transfer& job, row_places from, std::int64_t first, std::int64_t width,
                   element_type staged) {
    const plan_storage& plan = plan_of(job);
    const int set = shape().sets - 1;
    const bool wide = staged != job.tokens.type;
    const std::int64_t bytes = width * size_of(staged);
    from.rows_offset += first * size_of(job.tokens.type);
    from.own_rows = job.rows.columns(first, width).data;
    from.staging_stride = bytes;
    for (int level = shape().hops(); level > 0; --level) {
      from.staging = staging(level);
      const item_addresses where = addresses(plan, set, level);
      const any_rows sums{space().received_rows[level - 1], where.items, width, bytes, staged};
      gather_rows(on, gather_job{where, from, sums, {}, job.weighted, wide});
      hop_back(on, plan, set, level - 1, {width, staged, job.coded.format});
    }
    from.staging = staging(0);
    gather_rows(on, gather_job{addresses(plan, set, 0), from, job.tokens.columns(first, width),
                               job.addend.columns(first, width), job.weighted, wide});
  }

  /// Returns the buffer's gradient of each row to the choice that the row came from.
  void bring_values_back(Backend& on, const transfer& job) {
    const plan_storage& plan = plan_of(job);
    const std::int64_t bytes = shape().top_k() * float_bytes;
    row_places from = places(barrier(on, job), {nullptr, 0, bytes});
    from.values_offset = inboxes().layout().gradients_offset();
    from.own_values = job.buffer->gradients;
    for (int level = shape().hops(); level >= 0; --level) {
      from.staging = staging(level);
      const item_addresses where = addresses(plan, merged_paths, level);
      const matrix_view<float> values =
          level == 0 ? job.weights_gradient
                     : matrix_view<float>{reinterpret_cast<float*>(space().received_rows[level - 1]),
                                          where.items, where.per_item};
      run(on, each(where.items * where.per_item, fetch_value{where, from, values}));
      if (level > 0) hop_back(on, plan, merged_paths, level - 1, {shape().top_k()});
    }
    end_call(on, job, true);
  }

  rank_context<Backend>& context_;
  const buffers<Backend>& buffers_;
  const buffer_set<Backend>* memory_ = nullptr;  // of the transfer that is under way
};

}  // namespace hmoe::detail
