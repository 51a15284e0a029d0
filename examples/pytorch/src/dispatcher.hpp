// Plans, dispatch and combine, with the element type chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "arrival.hpp"
#include "context.hpp"
#include "counters.hpp"
#include "named_tensors.hpp"
#include "options.hpp"
#include "placement.hpp"

namespace hmoe_torch {

/// Calls `visitor` with a routing of the ids' own type.
template <class Visitor>
auto with_routing(const named_tensors& given, const Visitor& visitor) {
  const auto from = [&]<class Id>(Id) {
    return visitor(hmoe::basic_routing<Id>{given.matrix<Id>("ids"), given.matrix<float>("weights"),
                                           given.vector<std::int32_t>("live_tokens").data});
  };
  return given["ids"].dtype() == dtype_of<std::int64_t>() ? from(std::int64_t{}) : from(std::int32_t{});
}

/// Calls `visitor` with "tokens", quantised if there is a format, or else with "codes" and their scales.
template <class T, class Visitor>
auto with_sent(const named_tensors& given, hmoe::row_format format, float largest, const Visitor& visitor) {
  if (!given["tokens"].is_valid()) return visitor(read_coded(format, given));
  const hmoe::matrix_view<const T> tokens = given.matrix<T>("tokens");
  if (format == hmoe::row_format::none) return visitor(tokens);
  return visitor(hmoe::quantize(tokens, format, largest));
}

template <class Device>
class dispatcher {
  template <class T>
  using typed = hmoe::dispatcher<T, typename Device::executor_type>;
  using any_dispatcher = std::variant<typed<float>, typed<hmoe::bfloat16>, typed<hmoe::float16>>;
  using path = hmoe::dispatch_path;

 public:
  /// Tokens will have the dtype of `sample`.
  dispatcher(nb::handle place, nb::handle peers, nb::handle options, const tensor& sample)
      : context_(place), moe_(context_.connect(peers, [&, chosen = read_dispatcher(options)](auto& group) {
          return with_element("dtype", sample, [&]<class T>(T) {
            return any_dispatcher(hmoe::make_dispatcher<T>(context_.executor(), group, chosen));
          });
        })) {}

  std::vector<int> nodes() {
    const hmoe::topology all = run([](auto& moe) { return moe.topology(); });
    std::vector<int> labels(all.ranks());
    for (int rank = 0; rank < all.ranks(); ++rank) labels[rank] = all.node_of(rank);
    return labels;
  }

  nb::dict counters() {
    return as_dict(run([](auto& moe) { return moe.counters(); }));
  }

  std::string why_no_windows() {
    return run([](auto& moe) { return moe.why_no_windows(); });
  }

  void synchronize() {
    run([](auto& moe) { moe.synchronize(); });
  }

  /// Throws what `status()` holds, without waiting for the stream.
  void check() {
    run([](auto& moe) {
      if (const auto problem = moe.status()) throw hmoe::error(*problem);
    });
  }

  void set_placement(nb::handle table) {
    run([where = read_placement(table)](auto& moe) { moe.set_placement(where); });
  }

  void move_experts(const tensor_map& tensors, nb::handle from, nb::handle to) {
    const named_tensors given(tensors);
    run([&, before = read_placement(from), after = read_placement(to)](auto& moe) {
      moe.move_experts(before, given.matrix<std::uint8_t>("rows"), after,
                       given.matrix<std::uint8_t>("moved"));
    });
  }

  void sum_replicas(const tensor_map& tensors, nb::handle from, nb::handle to) {
    const named_tensors given(tensors);
    const hmoe::placement before = read_placement(from), after = read_placement(to);
    with_element("rows", given["rows"], [&]<class U>(U) {
      run([&](auto& moe) {
        moe.sum_replicas(before, given.matrix<U>("rows"), after, given.matrix<U>("moved"));
      });
    });
  }

  plan<Device> make_plan(const tensor_map& tensors, std::uint32_t tag) {
    return bound(run([&](auto& moe) {
      return with_routing(named_tensors(tensors), [&](const auto& chosen) { return moe.plan(chosen, tag); });
    }));
  }

  /// Fails the call of the other ranks. Their rows have this format, or else these widths, or are tokens.
  void refuse(const std::string& which, const std::string& cause, const std::string& format,
              const std::vector<std::int64_t>& widths) {
    const path taken = read_path(which);
    const hmoe::coded_rows like{{nullptr, 0, widths.at(0)},
                                {nullptr, 0, widths.at(1)},
                                {nullptr, 0, widths.at(2)},
                                read_format(format)};
    run([&](auto& moe) {
      if (like.format == hmoe::row_format::none && like.codes.columns == 0)
        return moe.refuse_dispatch(cause, taken);
      moe.refuse_dispatch(cause, like, taken);
    });
  }

  /// Returns what `wait` does. `made` is for the planned path, and the other paths take a routing.
  nb::object dispatch(const tensor_map& tensors, const std::string& which, const plan<Device>* made,
                      const std::string& format, float largest, std::uint32_t tag) {
    return lend_arrival(send(tensors, format, largest, [&, taken = read_path(which)](auto& moe, auto& sent) {
      if (made != nullptr) return arrival(moe.dispatch(made->value, sent));
      return with_routing(named_tensors(tensors), [&](const auto& chosen) {
        if (taken == path::tokens) return arrival(moe.dispatch_tokens(chosen, sent, tag));
        if (taken == path::shared) return arrival(moe.dispatch_shared(chosen, sent, tag));
        return arrival(moe.dispatch(chosen, sent, tag));
      });
    }));
  }

  pending<Device> begin_dispatch(const tensor_map& tensors, const std::string& which,
                                 const plan<Device>* made, const std::string& format, float largest,
                                 std::uint32_t tag) {
    return bound(send(tensors, format, largest, [&, taken = read_path(which)](auto& moe, auto& sent) {
      if (made != nullptr) return ending_of(moe.begin_dispatch(made->value, sent));
      return with_routing(named_tensors(tensors), [&](const auto& chosen) {
        if (taken == path::tokens) return ending_of(moe.begin_dispatch_tokens(chosen, sent, tag));
        if (taken == path::shared) return ending_of(moe.begin_dispatch_shared(chosen, sent, tag));
        return ending_of(moe.begin_dispatch(chosen, sent, tag));
      });
    }));
  }

  /// Takes "rows", or the "sums" of `combine_tokens`.
  void combine(const tensor_map& tensors, const plan<Device>& made, const std::string& between_nodes) {
    bring_back(tensors, between_nodes, [&](auto& moe, bool by_token, const auto&... arguments) {
      if (by_token) return moe.combine_tokens(made.value, arguments...);
      return moe.combine(made.value, arguments...);
    });
  }

  pending<Device> begin_combine(const tensor_map& tensors, const plan<Device>& made,
                                const std::string& between_nodes) {
    return bound(bring_back(tensors, between_nodes, [&](auto& moe, bool by_token, const auto&... arguments) {
      if (by_token) return ending_of(moe.begin_combine_tokens(made.value, arguments...));
      return ending_of(moe.begin_combine(made.value, arguments...));
    }));
  }

  /// After a dispatch, returns the plan, the rows or a tuple of their parts, their weights, and their slots
  /// or None. The inbox is free again once those three are gone. After a combine, returns None.
  nb::object wait(const pending<Device>& begun) { return lend_arrival(context_.run(begun.value)); }

  /// With the "rows" that combine was given, it also writes "weights_gradient".
  void combine_backward(const tensor_map& tensors, const plan<Device>& made) {
    const named_tensors given(tensors);
    with_element("gradient", given["gradient"], [&]<class U>(U) {
      const hmoe::matrix_view<U> gradient = given.matrix<U>("gradient"),
                                 of_rows = given.matrix<U>("rows_gradient");
      run([&](auto& moe) {
        if (given["rows"].is_valid()) {
          moe.combine_backward(made.value, gradient, given.matrix<U>("rows"),
                               given.matrix<float>("weights_gradient"), of_rows);
        } else {
          moe.combine_backward(made.value, gradient, of_rows);
        }
      });
    });
  }

  void dispatch_backward(const tensor_map& tensors, const plan<Device>& made) {
    const named_tensors given(tensors);
    run([&]<class T>(typed<T>& moe) {
      moe.dispatch_backward(made.value, given.matrix<T>("gradient"), given.matrix<T>("tokens_gradient"));
    });
  }

  /// "gradient" is that of the rows if "tokens" are given, and otherwise that of the weights that arrived.
  void weights_backward(const tensor_map& tensors, const plan<Device>& made) {
    const named_tensors given(tensors);
    const hmoe::matrix_view<float> of_weights = given.matrix<float>("weights_gradient");
    run([&]<class T>(typed<T>& moe) {
      if (given["tokens"].is_valid()) {
        moe.weights_backward(made.value, given.matrix<T>("tokens"), given.matrix<T>("gradient"), of_weights);
      } else if (given["gradient"].ndim() == 1) {
        moe.weights_backward(made.value, given.vector<float>("gradient"), of_weights);
      } else {
        moe.weights_backward(made.value, given.matrix<float>("gradient"), of_weights);
      }
    });
  }

  void decode(const tensor_map& tensors, const std::string& format) {
    const named_tensors given(tensors);
    with_element("dtype", given["output"], [&]<class U>(U) {
      run([&](auto& moe) { moe.decode(read_coded(read_format(format), given), given.matrix<U>("output")); });
    });
  }

  void arrange_scales(const tensor_map& tensors, const std::string& format, const std::string& layout) {
    const named_tensors given(tensors);
    const hmoe::vector_view<std::uint8_t> bytes = given.vector<std::uint8_t>("output");
    run([&](auto& moe) {
      moe.arrange_scales(read_coded(read_format(format), given), read_layout(layout),
                         {reinterpret_cast<std::byte*>(bytes.data), bytes.size});
    });
  }

 private:
  template <class Work>
  auto run(const Work& work) {
    return context_.run([&] { return std::visit(work, moe_); });
  }

  /// Returns `call(moe, what_is_sent)`.
  template <class Call>
  auto send(const tensor_map& tensors, const std::string& format, float largest, const Call& call) {
    return run([&]<class T>(typed<T>& moe) {
      return with_sent<T>(named_tensors(tensors), read_format(format), largest,
                          [&](const auto& sent) { return call(moe, sent); });
    });
  }

  /// Returns `call(moe, by_token, rows, output, addend, format)`.
  template <class Call>
  auto bring_back(const tensor_map& tensors, const std::string& between_nodes, const Call& call) {
    const named_tensors given(tensors);
    const bool by_token = given["sums"].is_valid();
    const char* const name = by_token ? "sums" : "rows";
    return with_element(name, given[name], [&]<class U>(U) {
      return run([&](auto& moe) {
        return call(moe, by_token, given.matrix<U>(name), given.matrix<U>("output"),
                    given.matrix<U>("addend"), read_format(between_nodes));
      });
    });
  }

  plan<Device> bound(const hmoe::plan& made) const { return {{context_.memory(), made}, context_.device()}; }
  pending<Device> bound(const ending& end) const { return {{context_.memory(), end}}; }

  nb::object lend_arrival(const arrival& got) const {
    if (!got.inbox) return nb::none();
    const nb::dlpack::device device = context_.device();
    const nb::capsule owner = keep<owned<std::shared_ptr<void>>>(context_.memory(), got.inbox);
    return nb::make_tuple(bound(got.made), got.rows(device, owner), got.weights(device, owner),
                          got.slots ? got.slots(device, owner) : nb::none());
  }

  context<Device> context_;
  any_dispatcher moe_;
};

template <class Device>
void define_dispatcher(nb::module_& scope) {
  constexpr auto given = nb::arg();
  const auto optional = nb::arg().none();
  constexpr nb::keep_alive<0, 1> outlives_result;  // a split call needs its dispatcher's transport

  nb::class_<plan<Device>>(scope, "Plan")
      .def("tokens", &plan<Device>::tokens)
      .def("inbox_rows", &plan<Device>::inbox_rows)
      .def("host_offsets", &plan<Device>::host_offsets)
      .def("host_counts", &plan<Device>::host_counts)
      .def("offsets", &plan<Device>::offsets)
      .def("counts", &plan<Device>::counts);
  const nb::class_<pending<Device>> opaque(scope, "Pending");

  using self = dispatcher<Device>;
  nb::class_<self>(scope, "Dispatcher")
      .def(nb::init<nb::handle, nb::handle, nb::handle, const tensor&>())
      .def("nodes", &self::nodes)
      .def("counters", &self::counters)
      .def("why_no_windows", &self::why_no_windows)
      .def("synchronize", &self::synchronize)
      .def("check", &self::check)
      .def("set_placement", &self::set_placement)
      .def("move_experts", &self::move_experts)
      .def("sum_replicas", &self::sum_replicas)
      .def("plan", &self::make_plan)
      .def("refuse", &self::refuse)
      .def("dispatch", &self::dispatch, given, given, optional, given, given, given)
      .def("begin_dispatch", &self::begin_dispatch, given, given, optional, given, given, given,
           outlives_result)
      .def("combine", &self::combine)
      .def("begin_combine", &self::begin_combine, outlives_result)
      .def("wait", &self::wait)
      .def("combine_backward", &self::combine_backward)
      .def("dispatch_backward", &self::dispatch_backward)
      .def("weights_backward", &self::weights_backward)
      .def("decode", &self::decode)
      .def("arrange_scales", &self::arrange_scales);
}

}  // namespace hmoe_torch
