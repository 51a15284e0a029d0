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

/// Calls `visitor` with a routing of the ids' own type.
template <class Visitor>
auto with_routing(const tensor& ids, const tensor& weights, const tensor& live_tokens,
                  const Visitor& visitor) {
  const auto from = [&]<class Id>(Id) {
    return visitor(hmoe::basic_routing<Id>{matrix<Id>("ids", ids), matrix<float>("weights", weights),
                                           vector<std::int32_t>("live_tokens", live_tokens).data});
  };
  return ids.dtype() == dtype_of<std::int64_t>() ? from(std::int64_t{}) : from(std::int32_t{});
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
    return bound(run([&]<class T>(typed<T>& moe) {
      return with_routing(ids, weights, live_tokens,
                          [&](const auto& chosen) { return moe.plan(chosen, tag); });
    }));
  }

  void refuse_dispatch(const std::string& cause) {
    run([&]<class T>(typed<T>& moe) { moe.refuse_dispatch(cause); });
  }

  void refuse_dispatch_tokens(const std::string& cause) {
    run([&]<class T>(typed<T>& moe) { moe.refuse_dispatch(cause, hmoe::dispatch_path::tokens); });
  }

  /// Returns the plan and a list: the rows of an inbox, and with `weighting::expert` their weights.
  nb::tuple dispatch_direct(const tensor& ids, const tensor& weights, const tensor& live_tokens,
                            const tensor& tokens, std::uint32_t tag) {
    return decode(ids, weights, live_tokens, tokens,
                  [&](auto& moe, const auto& chosen, auto rows) { return moe.dispatch(chosen, rows, tag); });
  }

  /// As `dispatch_direct`.
  nb::tuple dispatch_shared(const tensor& ids, const tensor& weights, const tensor& live_tokens,
                            const tensor& tokens, std::uint32_t tag) {
    return decode(ids, weights, live_tokens, tokens, [&](auto& moe, const auto& chosen, auto rows) {
      return moe.dispatch_shared(chosen, rows, tag);
    });
  }

  /// Returns the plan and a list: the rows of an inbox, and their slots and weights.
  nb::tuple dispatch_tokens(const tensor& ids, const tensor& weights, const tensor& live_tokens,
                            const tensor& tokens, std::uint32_t tag) {
    return decode(ids, weights, live_tokens, tokens, [&](auto& moe, const auto& chosen, auto rows) {
      return moe.dispatch_tokens(chosen, rows, tag);
    });
  }

  void combine_tokens(const plan<Device>& made, const tensor& sums, const tensor& addend,
                      const tensor& output) {
    with_element("sums", sums, [&]<class U>(U) {
      run([&]<class T>(typed<T>& moe) {
        moe.combine_tokens(made.value, matrix<U>("sums", sums), matrix<U>("output", output),
                           matrix<U>("addend", addend));
      });
    });
  }

  /// For rows to which the experts applied the weights.
  void unweighted_combine_backward(const plan<Device>& made, const tensor& output_gradient,
                                   const tensor& rows_gradient) {
    with_element("the output's gradient", output_gradient, [&]<class U>(U) {
      run([&]<class T>(typed<T>& moe) {
        moe.combine_backward(made.value, matrix<U>("the output's gradient", output_gradient),
                             matrix<U>("the rows' gradient", rows_gradient));
      });
    });
  }

  /// From the gradient of the weights that arrived: a vector for rows, or a matrix for `dispatch_tokens`.
  void weights_backward(const plan<Device>& made, const tensor& arrived, const tensor& weights_gradient) {
    run([&]<class T>(typed<T>& moe) {
      const char* const name = "the arrived weights' gradient";
      const auto gradient = matrix<float>("the weights' gradient", weights_gradient);
      if (arrived.ndim() == 1)
        moe.weights_backward(made.value, vector<float>(name, arrived), gradient);
      else
        moe.weights_backward(made.value, matrix<float>(name, arrived), gradient);
    });
  }

  /// Returns the list that `dispatch_direct` does. The inbox is free again once the tensors are gone.
  nb::list dispatch(const plan<Device>& made, const tensor& tokens) {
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

  plan<Device> bound(const hmoe::plan& made) const { return {{context_.memory(), made}, context_.device()}; }

  template <class T>
  nb::list lend_inbox(const hmoe::inbox<T>& inbox) const {
    const nb::capsule owner = keep(with_memory<hmoe::inbox<T>>{context_.memory(), inbox});
    nb::list lent;
    lent.append(lend(inbox.rows(), context_.device(), owner));
    if (experts_weigh_) {
      const hmoe::vector_view<const float> weights = inbox.weights();
      lent.append(lend(hmoe::matrix_view{weights.data, weights.size, 1}, context_.device(), owner));
    }
    return lent;
  }

  /// The slots and weights lie in the plan, so they do not hold the inbox.
  template <class T>
  nb::list lend_inbox(const hmoe::token_inbox<T>& inbox) const {
    const nb::capsule made = keep(bound(inbox.plan()));
    nb::list lent;
    lent.append(lend(inbox.rows(), context_.device(),
                     keep(with_memory<hmoe::token_inbox<T>>{context_.memory(), inbox})));
    lent.append(lend(inbox.slots(), context_.device(), made));
    lent.append(lend(inbox.weights(), context_.device(), made));
    return lent;
  }

  /// `call(moe, routing, tokens)` is a dispatch that makes its own plan.
  template <class Call>
  nb::tuple decode(const tensor& ids, const tensor& weights, const tensor& live_tokens, const tensor& tokens,
                   const Call& call) {
    return std::visit(
        [&]<class T>(typed<T>& moe) {
          const hmoe::matrix_view<const T> rows = matrix<T>("tokens", tokens);
          const auto inbox = context_.run([&] {
            return with_routing(ids, weights, live_tokens,
                                [&](const auto& chosen) { return call(moe, chosen, rows); });
          });
          return nb::make_tuple(bound(inbox.plan()), lend_inbox(inbox));
        },
        moe_);
  }

  context<Device> context_;
  any_dispatcher moe_;
  bool experts_weigh_ =
      std::visit([](const auto& moe) { return moe.options().weighting == hmoe::weighting::expert; }, moe_);
};

}  // namespace hmoe_torch
