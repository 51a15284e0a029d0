// Moves rows along a plan: out to the experts hop by hop, and back along the same hops in reverse.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hmoe/detail/comm/failed_outputs.hpp>
#include <hmoe/detail/dispatch/buffers.hpp>
#include <hmoe/detail/dispatch/hop_messages.hpp>

namespace hmoe::detail {

/// One call's work, already checked. It is plain data, so that it can wait in a queue.
struct transfer {
  enum class motion : std::uint8_t { outward, back, values_back };
  enum class coding : std::uint8_t { plain, quantize, quantized };

  operation what = operation::dispatch;
  motion way = motion::outward;
  const plan_storage* plan = nullptr;
  const inbox_buffer* buffer = nullptr;  // null on the way back if no peer reads this rank's rows
  any_rows tokens{};                     // read on the way out, written on the way back
  any_rows rows{};  // the user's, in inbox order; on the way out, null unless they are the target
  bool weighted = false;

  coding form = coding::plain;
  matrix_view<const std::byte> codes{};  // already quantised, in place of the tokens
  matrix_view<const std::byte> scales{};

  any_rows addend{};
  bool wants_weights_gradient = false;
  any_rows saved_rows{};                 // what the weights' gradient is the dot product with
  const float* row_gradients = nullptr;  // or the gradient itself
  matrix_view<float> weights_gradient{};

  std::int64_t wire_bytes() const {
    return form == coding::plain ? tokens.row_bytes() : fp8_row{tokens.width}.bytes();
  }

  call_outputs outputs() const {
    call_outputs all{.weights_gradient = bytes_of(weights_gradient)};
    if (way == motion::back) all.rows = tokens.bytes();
    if (way != motion::outward) return all;
    all.rows =
        rows.data != nullptr ? rows.bytes() : matrix_view{buffer->rows, plan->inbox_rows, wire_bytes()};
    all.row_weights = bytes_of(matrix_view{buffer->weights, 1, plan->inbox_rows});
    return all;
  }

  call identity() const {
    // Quantised rows look alike on the wire, whoever quantised them.
    const std::uint64_t kind = form == coding::plain ? static_cast<std::uint64_t>(tokens.type) + 1 : 0;
    return {.what = what,
            .bytes = wire_bytes(),
            .form = mix(mix(kind, static_cast<std::uint64_t>(way)), wants_weights_gradient ? 1 : 0),
            .plan = plan->number};
  }
};

/// By slot and row of padding.
struct padding_row {
  const std::int32_t* offsets;
  const std::int32_t* counts;
  std::int64_t most_padding;
  matrix_view<std::byte> rows;

  HMOE_HOST_DEVICE block_copy operator()(std::int64_t i) const {
    const std::int64_t slot = i / most_padding;
    const std::int64_t row = std::int64_t{offsets[slot]} + counts[slot] + i % most_padding;
    return row < offsets[slot + 1] ? block_copy{rows.row(row), nullptr, rows.columns} : block_copy{};
  }
};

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

/// Moves rows through one set of buffers.
template <class Backend>
class row_mover {
 public:
  row_mover(rank_context<Backend>& ranks, const buffer_set<Backend>& memory)
      : context_(ranks), shape_(memory.shape), space_(memory.space), inboxes_(*memory.inboxes) {}

  /// A whole collective call.
  void perform(Backend& on, const transfer& job) {
    // A failed inbox receives nothing. The tokens that it lacks have failed addresses.
    const bool may_fail = !shape_.exact() && job.way == transfer::motion::outward;
    const std::int32_t* const inbox_failed = may_fail ? job.plan->tables.head.inbox_failed : nullptr;
    collective_or_nan(context_, on, job.identity(), job.outputs(), inbox_failed, [&] {
      if (job.way == transfer::motion::outward) send_out(on, job);
      if (job.way == transfer::motion::back) bring_back(on, job);
      if (job.way == transfer::motion::values_back)
        on.copy(job.buffer->gradients, job.row_gradients, job.plan->inbox_rows * float_bytes);
      if (job.wants_weights_gradient) bring_values_back(on, job);
    });
  }

 private:
  static constexpr std::int64_t float_bytes = sizeof(float);

  static const std::int32_t* live_rows(const plan_storage& plan) {
    return plan.tables.head.offsets + plan.experts.size();
  }

  /// A barrier among the ranks that share inboxes. Before their rows move, it says "my buffer is ready, and
  /// is this one"; after, "I have finished with yours".
  std::byte* const* barrier(Backend& on, const transfer& job) {
    return inboxes_.shared() ? context_.barrier(on, inboxes_.bases(), job.buffer->offset) : nullptr;
  }

  item_addresses addresses(const plan_storage& plan, int set, int level) const {
    return {plan.tables.addresses[set][level], plan.items[set][level], shape_.choices_per_item(set, level),
            context_.size() > 1 ? context_.io().halted() : nullptr};
  }

  row_places places(std::byte* const* buffers, matrix_view<std::byte> own) const {
    return {.buffers = buffers,
            .rows_offset = inboxes_.layout().rows_offset(),
            .stride = own.columns,
            .staging_stride = own.columns,
            .self = context_.local_index(),
            .own_rows = own.data,
            .own_stride = own.stride};
  }

  std::byte* staging(int level) const { return level < shape_.hops() ? space_.sent_rows[level] : nullptr; }

  void hop_back(Backend& on, const plan_storage& plan, int set, int hop, std::int64_t row_bytes) {
    exchange_rows(context_, on, space_.received_rows[hop], plan.received(shape_, set, hop),
                  space_.sent_rows[hop], plan.sent(shape_, set, hop), row_bytes);
  }

  void copy_live_rows(Backend& on, const plan_storage& plan, matrix_view<const std::byte> from,
                      matrix_view<std::byte> to) {
    copy_blocks(on, plan.inbox_rows, from.columns, live_row{live_rows(plan), from, to});
  }

  void send_out(Backend& on, const transfer& job) {
    const plan_storage& plan = *job.plan;
    const std::int64_t bytes = job.wire_bytes();
    const matrix_view<std::byte> buffer{job.buffer->rows, plan.inbox_rows, bytes};
    const bool to_user = job.rows.data != nullptr;
    const matrix_view<std::byte> own = to_user && !inboxes_.shared() ? job.rows.bytes() : buffer;
    row_places to = places(barrier(on, job), own);
    to.own_values = job.buffer->weights;
    for (int level = 0; level <= shape_.hops(); ++level) {
      to.staging = staging(level);
      const item_addresses where = addresses(plan, merged_paths, level);
      if (level == 0)
        scatter_tokens(on, job, where, to);
      else
        scatter_rows(on, scatter_job{where, to, {space_.received_rows[level - 1], where.items, bytes}});
      if (level == shape_.hops()) break;
      exchange_rows(context_, on, space_.sent_rows[level], plan.sent(shape_, merged_paths, level),
                    space_.received_rows[level], plan.received(shape_, merged_paths, level), bytes);
    }
    clear_padding(on, plan, own);
    clear_padding(on, plan,
                  {reinterpret_cast<std::byte*>(job.buffer->weights), plan.inbox_rows, float_bytes});
    barrier(on, job);
    if (job.weighted) {
      weigh_rows(on, weigh_job{{own.data, own.rows, job.tokens.width, own.stride, job.tokens.type},
                               live_rows(plan),
                               job.buffer->weights,
                               job.saved_rows,
                               job.wants_weights_gradient ? job.buffer->gradients : nullptr});
    }
    if (to_user && inboxes_.shared()) copy_live_rows(on, plan, buffer, job.rows.bytes());
  }

  static void scatter_tokens(Backend& on, const transfer& job, const item_addresses& where,
                             const row_places& to) {
    if (job.form == transfer::coding::plain) {
      scatter_rows(on, scatter_job{where, to, job.tokens.bytes()});
    } else if (job.form == transfer::coding::quantize) {
      scatter_rows(on, quantize_job{where, to, job.tokens});
    } else {
      scatter_rows(on, scatter_job{where, to, job.codes});
      scatter_rows(on, scatter_job{where, to, job.scales, fp8_row{job.tokens.width}.scales_offset()});
    }
  }

  void clear_padding(Backend& on, const plan_storage& plan, matrix_view<std::byte> rows) {
    const std::int64_t most =
        std::min(std::max(shape_.options.rows_per_expert, shape_.options.row_alignment - 1), plan.inbox_rows);
    copy_blocks(on, std::ssize(plan.experts) * most, rows.columns,
                padding_row{plan.tables.head.offsets, plan.tables.head.counts, most, rows});
  }

  void bring_back(Backend& on, const transfer& job) {
    const plan_storage& plan = *job.plan;
    const std::int64_t bytes = job.wire_bytes();
    if (inboxes_.shared() && (job.rows.data != job.buffer->rows || job.rows.stride != bytes)) {
      copy_live_rows(on, plan, job.rows.bytes(), {job.buffer->rows, plan.inbox_rows, bytes});
    }
    const row_places from = places(barrier(on, job), job.rows.bytes());
    const element_type staged = shape_.returning_type(job.tokens.type);
    const std::int64_t at_once = shape_.returning_columns(job.tokens.width, staged);
    for (std::int64_t first = 0; first < job.tokens.width; first += at_once)
      sum_columns(on, job, from, first, std::min(at_once, job.tokens.width - first), staged);
    barrier(on, job);
  }

  void sum_columns(Backend& on, const transfer& job, row_places from, std::int64_t first, std::int64_t width,
                   element_type staged) {
    const plan_storage& plan = *job.plan;
    const int set = shape_.sets - 1;
    const bool wide = staged != job.tokens.type;
    const std::int64_t bytes = width * size_of(staged);
    from.rows_offset += first * size_of(job.tokens.type);
    from.own_rows = job.rows.columns(first, width).data;
    from.staging_stride = bytes;
    for (int level = shape_.hops(); level > 0; --level) {
      from.staging = staging(level);
      const item_addresses where = addresses(plan, set, level);
      const any_rows sums{space_.received_rows[level - 1], where.items, width, bytes, staged};
      gather_rows(on, gather_job{where, from, sums, {}, job.weighted, wide});
      hop_back(on, plan, set, level - 1, bytes);
    }
    from.staging = staging(0);
    gather_rows(on, gather_job{addresses(plan, set, 0), from, job.tokens.columns(first, width),
                               job.addend.columns(first, width), job.weighted, wide});
  }

  /// Returns the buffer's gradient of each row to the choice that the row came from.
  void bring_values_back(Backend& on, const transfer& job) {
    const plan_storage& plan = *job.plan;
    const std::int64_t bytes = shape_.top_k() * float_bytes;
    row_places from = places(barrier(on, job), {nullptr, 0, bytes});
    from.values_offset = inboxes_.layout().gradients_offset();
    from.own_values = job.buffer->gradients;
    for (int level = shape_.hops(); level >= 0; --level) {
      from.staging = staging(level);
      const item_addresses where = addresses(plan, merged_paths, level);
      const matrix_view<float> values =
          level == 0 ? job.weights_gradient
                     : matrix_view<float>{reinterpret_cast<float*>(space_.received_rows[level - 1]),
                                          where.items, where.per_item};
      run(on, each(where.items * where.per_item, fetch_value{where, from, values}));
      if (level > 0) hop_back(on, plan, merged_paths, level - 1, bytes);
    }
    barrier(on, job);
  }

  rank_context<Backend>& context_;
  const dispatch_shape& shape_;
  const workspace& space_;
  const inbox_pool<Backend>& inboxes_;
};

/// Performs a transfer in the buffers that its plan needs.
template <class Backend>
class mover {
 public:
  mover(rank_context<Backend>& ranks, const buffers<Backend>& memory) : context_(ranks), buffers_(memory) {}

  void perform(Backend& on, const transfer& job) {
    row_mover(context_, buffers_.of(*job.plan)).perform(on, job);
  }

 private:
  rank_context<Backend>& context_;
  const buffers<Backend>& buffers_;
};

}  // namespace hmoe::detail
