// Plans, dispatch and combine, with the element type chosen at run time.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "context.hpp"
#include "counters.hpp"
#include "options.hpp"
#include "placement.hpp"

namespace hmoe_torch {

/// Something of hmoe's, and the memory resource that must outlive it.
template <class T>
struct with_memory {
  std::shared_ptr<torch_memory> memory;
  T value;
};

inline std::vector<std::int32_t> listed(std::span<const std::int32_t> values) {
  return {values.begin(), values.end()};
}

template <class Device>
struct plan : with_memory<hmoe::plan> {
  nb::dlpack::device device;

  std::int64_t tokens() const { return value.tokens(); }
  std::int64_t inbox_rows() const { return value.inbox_rows(); }
  std::vector<std::int32_t> host_offsets() const { return listed(value.host_offsets()); }
  std::vector<std::int32_t> host_counts() const { return listed(value.host_counts()); }
  nb::object offsets() const { return as_row(value.offsets()); }
  nb::object counts() const { return as_row(value.counts()); }

 private:
  nb::object as_row(hmoe::vector_view<const std::int32_t> table) const {
    return lend(hmoe::matrix_view{table.data, 1, table.size}, device, keep(*this));
  }
};

template <class Device>
class dispatcher {
  template <class T>
  using typed = hmoe::dispatcher<T, typename Device::executor_type>;
  using any_dispatcher = std::variant<typed<float>, typed<hmoe::bfloat16>, typed<hmoe::float16>>;

 public:
  /// Tokens will have the dtype of `sample`.
  dispatcher(nb::handle place, nb::handle peers, nb::handle options, const tensor& sample)
      : context_(place), moe_(context_.connect(peers, [&, chosen = read_dispatcher(options)](auto& group) {
          return with_element("dtype", sample, [&]<class T>(T) {
            return any_dispatcher(hmoe::make_dispatcher<T>(context_.executor(), group, chosen));
          });
        })) {}

  std::vector<std::int32_t> local_experts() {
    return run([]<class T>(typed<T>& moe) { return listed(moe.local_experts()); });
  }

  std::vector<int> nodes() {
    const hmoe::topology all = run([]<class T>(typed<T>& moe) { return moe.topology(); });
    std::vector<int> labels(all.ranks());
    for (int rank = 0; rank < all.ranks(); ++rank) labels[rank] = all.node_of(rank);
    return labels;
  }

  nb::dict counters() {
    return as_dict(run([]<class T>(typed<T>& moe) { return moe.counters(); }));
  }

  void set_placement(nb::handle table) {
    run([where = read_placement(table)]<class T>(typed<T>& moe) { moe.set_placement(where); });
  }

  void move_experts(nb::handle from, nb::handle to, const tensor& rows, const tensor& moved) {
    run([&, before = read_placement(from), after = read_placement(to)]<class T>(typed<T>& moe) {
      moe.move_experts(before, matrix<std::uint8_t>("rows", rows), after,
                       matrix<std::uint8_t>("the result", moved));
    });
  }

  void sum_replicas(nb::handle from, nb::handle to, const tensor& rows, const tensor& summed) {
    const hmoe::placement before = read_placement(from), after = read_placement(to);
    with_element("rows", rows, [&]<class U>(U) {
      run([&]<class T>(typed<T>& moe) {
        moe.sum_replicas(before, matrix<U>("rows", rows), after, matrix<U>("the result", summed));
      });
    });
  }

  std::string why_no_windows() {
    return run([]<class T>(typed<T>& moe) { return moe.why_no_windows(); });
  }

  void synchronize() {
    run([]<class T>(typed<T>& moe) { moe.synchronize(); });
  }

  /// Throws what `status()` holds, without waiting for the stream.
  void check() {
    run([]<class T>(typed<T>& moe) {
      if (const auto problem = moe.status()) throw hmoe::error(*problem);
    });
  }

  void refuse_plan(const std::string& cause) {
    run([&]<class T>(typed<T>& moe) { moe.refuse_plan(cause); });
  }

  plan<Device> make_plan(const tensor& ids, const tensor& weights, const tensor& live_tokens,
                         std::uint32_t tag) {
    const hmoe::plan made = run([&]<class T>(typed<T>& moe) {
      const auto from = [&]<class Id>(Id) {
        return moe.plan(hmoe::basic_routing<Id>{matrix<Id>("ids", ids), matrix<float>("weights", weights),
                                                vector<std::int32_t>("live_tokens", live_tokens).data},
                        tag);
      };
      return ids.dtype() == dtype_of<std::int64_t>() ? from(std::int64_t{}) : from(std::int32_t{});
    });
    return {{context_.memory(), made}, context_.device()};
  }

  /// Returns the rows of an inbox, which is free again once the tensor is gone.
  nb::object dispatch(const plan<Device>& made, const tensor& tokens) {
    return std::visit(
        [&]<class T>(typed<T>& moe) {
          return lend_inbox(
              context_.run([&] { return moe.dispatch(made.value, matrix<T>("tokens", tokens)); }));
        },
        moe_);
  }

  void dispatch_into(const plan<Device>& made, const tensor& tokens, const tensor& rows) {
    run([&]<class T>(typed<T>& moe) {
      const auto source = matrix<T>("tokens", tokens);  // first, so that a wrong dtype is blamed on it
      moe.dispatch(made.value, source, matrix<T>("rows", rows));
    });
  }

  void dispatch_backward(const plan<Device>& made, const tensor& rows_gradient,
                         const tensor& tokens_gradient) {
    run([&]<class T>(typed<T>& moe) {
      moe.dispatch_backward(made.value, matrix<T>("the rows' gradient", rows_gradient),
                            matrix<T>("the tokens' gradient", tokens_gradient));
    });
  }

  void combine(const plan<Device>& made, const tensor& rows, const tensor& addend, const tensor& output) {
    with_element("rows", rows, [&]<class U>(U) {
      run([&]<class T>(typed<T>& moe) {
        moe.combine(made.value, matrix<U>("rows", rows), matrix<U>("output", output),
                    matrix<U>("addend", addend));
      });
    });
  }

  void combine_backward(const plan<Device>& made, const tensor& output_gradient, const tensor& rows,
                        const tensor& weights_gradient, const tensor& rows_gradient) {
    with_element("rows", rows, [&]<class U>(U) {
      run([&]<class T>(typed<T>& moe) {
        moe.combine_backward(made.value, matrix<U>("the output's gradient", output_gradient),
                             matrix<U>("rows", rows),
                             matrix<float>("the weights' gradient", weights_gradient),
                             matrix<U>("the rows' gradient", rows_gradient));
      });
    });
  }

 private:
  template <class Work>
  auto run(const Work& work) {
    return context_.run([&] { return std::visit(work, moe_); });
  }

  template <class T>
  nb::object lend_inbox(const hmoe::inbox<T>& inbox) const {
    return lend(inbox.rows(), context_.device(), keep(with_memory<hmoe::inbox<T>>{context_.memory(), inbox}));
  }

  context<Device> context_;
  any_dispatcher moe_;
};

}  // namespace hmoe_torch
