// The ways of moving a batch to its experts and back that hmoe-dispatch compares.
#pragma once

#include <numeric>
#include <optional>
#include <vector>

#include "common/native.hpp"
#include "dispatch/batch.hpp"
#include "dispatch/byte_run.hpp"

namespace hmoe::bench {

struct token_choices {
  matrix_view<const std::int32_t> slots;
  matrix_view<const float> weights;
};

template <class T>
class token_exchange {
 public:
  token_exchange(const token_exchange&) = delete;
  token_exchange& operator=(const token_exchange&) = delete;
  virtual ~token_exchange() = default;

  /// Plans and dispatches.
  virtual void dispatch() = 0;
  /// Of `outputs()`.
  virtual void combine() = 0;
  virtual void synchronize() = 0;

  /// What arrived. If quantised, only room for as many rows.
  virtual matrix_view<T> rows() const = 0;
  /// Where the experts write: over `rows()`, or with `--own-rows` a buffer that no other rank can reach.
  matrix_view<T> outputs() const {
    const matrix_view<T> arrived = rows();
    return own_rows_.view().size == 0 ? arrived : own_rows_.matrix(arrived.columns).slice(0, arrived.rows);
  }
  /// Packed rows, if quantised.
  virtual const std::byte* quantized_rows() const = 0;
  /// The experts of `offsets()`, which is on the host and ends with the number of rows.
  virtual std::span<const std::int32_t> experts() const = 0;
  virtual std::span<const std::int32_t> offsets() = 0;
  /// Only where a row stands for a token: then the rows are not by expert, and the experts apply the weights.
  virtual std::optional<token_choices> choices_of_rows() const { return std::nullopt; }

  /// Gives the gradient of `rows()`, which the experts overwrite before `dispatch_backward`.
  virtual matrix_view<T> combine_backward() = 0;
  virtual void dispatch_backward() = 0;

 protected:
  template <class Executor>
  token_exchange(const token_batch<T, Executor>& batch, std::int64_t most_rows)
      : own_rows_(batch.exec, batch.settings.own_rows ? most_rows * batch.settings.hidden : 0) {}

 private:
  buffer<T> own_rows_;
};

/// hmoe's dispatcher. On one rank and with its plan made once, it is `copy`, the limit.
template <class T, class Executor>
class library_exchange final : public token_exchange<T> {
 public:
  /// With `most_rows` of 0, the outputs are always in the inbox.
  library_exchange(const token_batch<T, Executor>& batch, dispatcher<T, Executor> moe, std::int64_t most_rows,
                   dispatch_path path, bool plans_once)
      : token_exchange<T>(batch, most_rows),
        batch_(batch),
        moe_(std::move(moe)),
        path_(path),
        plans_once_(plans_once) {
    if (plans_once) plan_ = moe_.plan(batch.chosen());
  }

  void dispatch() override {
    arrived_ = {};
    quantized_ = {};
    tokens_ = {};
    quantized_tokens_ = {};
    if (!plans_once_) {
      plan_ = {};
      if (path_ == dispatch_path::planned) plan_ = moe_.plan(batch_.chosen());
    }
    if (quantizes())
      send_quantized(batch_.chosen(), quantize(batch_.live(batch_.rows(batch_.x)), format_));
    else
      send(batch_.chosen(), batch_.live(batch_.rows(batch_.x)));
  }
  void combine() override {
    if (path_ == dispatch_path::tokens)
      moe_.combine_tokens(plan_, this->outputs(), batch_.live(batch_.rows(batch_.y)), {}, combine_format_);
    else
      moe_.combine(plan_, this->outputs(), batch_.live(batch_.rows(batch_.y)), {}, combine_format_);
  }
  void synchronize() override { moe_.synchronize(); }

  matrix_view<T> rows() const override {
    return path_ == dispatch_path::tokens && !quantizes() ? tokens_.rows() : arrived_.rows();
  }
  const std::byte* quantized_rows() const override {
    const matrix_view<std::byte> codes =
        path_ == dispatch_path::tokens ? quantized_tokens_.rows() : quantized_.rows();
    return codes.data;
  }
  std::span<const std::int32_t> experts() const override { return moe_.local_experts(); }
  std::span<const std::int32_t> offsets() override {
    if (moe_.options().sizing == sizing::exact) return plan_.host_offsets();
    return fixed_offsets_ = download(batch_.exec, plan_.offsets());
  }

  std::optional<token_choices> choices_of_rows() const override {
    if (path_ != dispatch_path::tokens) return std::nullopt;
    if (quantizes()) return token_choices{quantized_tokens_.slots(), quantized_tokens_.weights()};
    return token_choices{tokens_.slots(), tokens_.weights()};
  }

  matrix_view<T> combine_backward() override {
    gradient_ = moe_.combine_backward(plan_, batch_.rows(batch_.dy), this->outputs(),
                                      batch_.dweights.matrix(batch_.settings.top_k));
    return gradient_.rows();
  }
  void dispatch_backward() override {
    moe_.dispatch_backward(plan_, gradient_.rows(), batch_.rows(batch_.dx));
    gradient_ = {};
  }

 private:
  bool quantizes() const { return format_ != row_format::none; }

  void send(const routing& chosen, matrix_view<T> x) {
    if (path_ == dispatch_path::tokens) {
      plan_ = (tokens_ = moe_.dispatch_tokens(chosen, x)).plan();
    } else if (path_ == dispatch_path::planned) {
      arrived_ = moe_.dispatch(plan_, x);
    } else {
      arrived_ = path_ == dispatch_path::shared ? moe_.dispatch_shared(chosen, x) : moe_.dispatch(chosen, x);
      plan_ = arrived_.plan();
    }
  }

  void send_quantized(const routing& chosen, const tokens_to_quantize<T>& x) {
    if (path_ == dispatch_path::tokens) {
      plan_ = (quantized_tokens_ = moe_.dispatch_tokens(chosen, x)).plan();
    } else if (path_ == dispatch_path::planned) {
      quantized_ = moe_.dispatch(plan_, x);
    } else {
      quantized_ =
          path_ == dispatch_path::shared ? moe_.dispatch_shared(chosen, x) : moe_.dispatch(chosen, x);
      plan_ = quantized_.plan();
    }
    arrived_ = moe_.lease(plan_, batch_.settings.hidden);
  }

  const token_batch<T, Executor>& batch_;
  dispatcher<T, Executor> moe_;
  dispatch_path path_;
  row_format format_ = batch_.settings.format();
  row_format combine_format_ = batch_.settings.combine_format();
  bool plans_once_;
  plan plan_;
  inbox<T> arrived_;
  inbox<std::byte> quantized_;
  inbox<T> gradient_;
  token_inbox<T> tokens_;
  token_inbox<std::byte> quantized_tokens_;
  std::vector<std::int32_t> fixed_offsets_;
};

/// What FastMoE and Megatron-LM do: sort by expert, exchange counts, send a row per choice through the
/// transport's own all-to-all, regroup by expert, and the same way back. hmoe's own kernels sort the
/// rows and sum them.
template <class T, class Device>
class baseline_exchange final : public token_exchange<T> {
  using executor = typename Device::executor;

 public:
  baseline_exchange(const Device& device, const token_batch<T, executor>& batch, std::int64_t most_rows)
      : token_exchange<T>(batch, most_rows),
        device_(device),
        batch_(batch),
        sorted_(batch, make_dispatcher<T>(batch.exec, exact(batch.options())), 0, dispatch_path::planned,
                false),
        native_(batch.context, batch.exec),
        even_(placement::even(batch.settings.experts, batch.context.size())),
        ranks_(batch.context.size()),
        most_local_(std::ssize(even_.experts_of(0))),
        row_bytes_(batch.settings.hidden * std::int64_t{sizeof(T)}),
        packed_bytes_(batch.work.packed_rows().bytes),
        by_source_(batch.exec, most_rows * std::max(row_bytes_, packed_bytes_)),
        quantized_(batch.exec, most_rows * packed_bytes_),
        rows_(batch.exec, most_rows * batch.settings.hidden),
        gradient_(batch.exec, batch.settings.backward ? most_rows * batch.settings.hidden : 0),
        count_blocks_(batch.exec, 2 * ranks_ * most_local_),
        counts_(ranks_ * most_local_),
        sent_(ranks_),
        received_(ranks_),
        offsets_(experts().size() + 1),
        lists_(batch.exec, regroupings * ranks_ * most_local_, memory_kind::staging) {}

  void dispatch() override {
    sorted_.dispatch();
    exchange_counts();
    lists_used_ = 0;
    if (batch_.settings.quantizes())
      send_out(sorted_.quantized_rows(), quantized_.data(), packed_bytes_);
    else
      send_out(sorted_.rows().data, rows_.data(), row_bytes_);
  }
  void combine() override {
    bring_back(this->outputs().data, sorted_.rows().data);
    sorted_.combine();
  }
  void synchronize() override { native_.synchronize(); }

  matrix_view<T> rows() const override { return batch_.rows(rows_); }
  const std::byte* quantized_rows() const override { return quantized_.data(); }
  std::span<const std::int32_t> experts() const override { return even_.experts_of(batch_.context.rank()); }
  std::span<const std::int32_t> offsets() override { return offsets_; }

  matrix_view<T> combine_backward() override {
    sorted_gradient_ = sorted_.combine_backward().data;
    send_out(sorted_gradient_, gradient_.data(), row_bytes_);
    return batch_.rows(gradient_);
  }
  void dispatch_backward() override {
    bring_back(gradient_.data(), sorted_gradient_);
    sorted_.dispatch_backward();
  }

 private:
  /// Out and back, forward and backward. Each has its own list, because a GPU reads it later.
  static constexpr std::int64_t regroupings = 4;

  static dispatcher_options exact(dispatcher_options options) {
    options.sizing = sizing::exact;
    return options;
  }

  void exchange_counts() {
    const std::span<const std::int32_t> starts = sorted_.offsets();
    for (int peer = 0; peer < ranks_; ++peer) {
      const std::span<const std::int32_t> theirs =
          starts.subspan(even_.first_slot(peer), even_.experts_of(peer).size() + 1);
      for (std::size_t slot = 0; slot + 1 < theirs.size(); ++slot)
        counts_[peer * most_local_ + slot] = theirs[slot + 1] - theirs[slot];
      sent_[peer] = theirs.back() - theirs.front();
    }
    const std::int64_t block_bytes = most_local_ * std::int64_t{sizeof(std::int32_t)};
    std::int32_t* const arrived = count_blocks_.data() + counts_.size();
    copy_bytes(batch_.exec, count_blocks_.data(), counts_.data(), ranks_ * block_bytes);
    native_.all_to_all(count_blocks_.data(), arrived, block_bytes);
    native_.synchronize();
    copy_bytes(batch_.exec, counts_.data(), arrived, ranks_ * block_bytes);
    wait_for(batch_.exec);
    std::ranges::fill(received_, 0);
    for (std::size_t slot = 0; slot < experts().size(); ++slot) {
      offsets_[slot + 1] = offsets_[slot];
      for (int peer = 0; peer < ranks_; ++peer) {
        received_[peer] += counts_[peer * most_local_ + slot];
        offsets_[slot + 1] += counts_[peer * most_local_ + slot];
      }
    }
  }

  /// Between [source][expert] and [expert][source], a run of rows at a time.
  void regroup(void* by_expert, std::int64_t bytes, bool outward) {
    byte_run* const list = lists_.data() + lists_used_++ * ranks_ * most_local_;
    cursors_.assign(offsets_.begin(), offsets_.end());
    std::byte* in_source_order = by_source_.data();
    std::int64_t runs = 0;
    std::int64_t longest = 0;
    for (int peer = 0; peer < ranks_; ++peer) {
      for (std::size_t slot = 0; slot < experts().size(); ++slot) {
        const std::int32_t rows = counts_[peer * most_local_ + slot];
        std::byte* const in_expert_order = static_cast<std::byte*>(by_expert) + cursors_[slot] * bytes;
        list[runs++] = outward ? byte_run{in_expert_order, in_source_order, rows * bytes}
                               : byte_run{in_source_order, in_expert_order, rows * bytes};
        cursors_[slot] += rows;
        in_source_order += rows * bytes;
        longest = std::max(longest, rows * bytes);
      }
    }
    device_.copy_runs(list, runs, longest);
  }

  void send_out(const void* sorted, void* by_expert, std::int64_t bytes) {
    native_.all_to_all_v(sorted, sent_, by_source_.data(), received_, bytes);
    regroup(by_expert, bytes, true);
  }
  void bring_back(void* by_expert, void* sorted) {
    regroup(by_expert, row_bytes_, false);
    native_.all_to_all_v(by_source_.data(), received_, sorted, sent_, row_bytes_);
  }

  const Device& device_;
  const token_batch<T, executor>& batch_;
  library_exchange<T, executor> sorted_;
  native_exchange<executor> native_;
  placement even_;
  int ranks_;
  std::int64_t most_local_;
  std::int64_t row_bytes_;
  std::int64_t packed_bytes_;
  buffer<std::byte> by_source_;
  buffer<std::byte> quantized_;
  buffer<T> rows_;
  buffer<T> gradient_;
  buffer<std::int32_t> count_blocks_;
  std::vector<std::int32_t> counts_;  // [rank][its experts]; then [source][this rank's experts]
  std::vector<int> sent_;
  std::vector<int> received_;
  std::vector<std::int32_t> offsets_;
  std::vector<std::int32_t> cursors_;
  buffer<byte_run> lists_;
  std::int64_t lists_used_ = 0;
  T* sorted_gradient_ = nullptr;
};

}  // namespace hmoe::bench
