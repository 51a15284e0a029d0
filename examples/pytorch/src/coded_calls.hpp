// A dispatcher's calls for quantised rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "coded_rows.hpp"
#include "dispatcher.hpp"

namespace hmoe_torch {

/// A dispatch quantises `tokens` if it is given those, and sends `codes` and their scales otherwise.
template <class Device>
struct coded_calls {
  using self = dispatcher<Device>;

  /// Returns the list that `dispatcher::dispatch` does, with a tuple of parts in place of the rows.
  static nb::list dispatch(self& owner, const plan<Device>& made, const std::string& format, float largest,
                           const tensor& tokens, const tensor& codes, const tensor& scales,
                           const tensor& row_scales) {
    const hmoe::coded_rows given = read_coded(format, codes, scales, row_scales);
    return owner.lend_inbox(send(owner, tokens, given, largest, [&](auto& moe, const auto& sent) {
      return moe.dispatch(made.value, sent);
    }));
  }

  /// Returns what `dispatch_direct`, `dispatch_tokens` or `dispatch_shared` does, as `path` says.
  static nb::tuple start(self& owner, const std::string& path, const tensor& ids, const tensor& weights,
                         const tensor& live_tokens, const std::string& format, float largest,
                         const tensor& tokens, const tensor& codes, const tensor& scales,
                         const tensor& row_scales, std::uint32_t tag) {
    const hmoe::coded_rows given = read_coded(format, codes, scales, row_scales);
    const auto by = [&](const auto& call) {
      const auto inbox = send(owner, tokens, given, largest, [&](auto& moe, const auto& sent) {
        return with_routing(ids, weights, live_tokens,
                            [&](const auto& chosen) { return call(moe, chosen, sent); });
      });
      return nb::make_tuple(owner.bound(inbox.plan()), owner.lend_inbox(inbox));
    };
    if (path == "tokens")
      return by([&](auto& moe, auto& chosen, auto& sent) { return moe.dispatch_tokens(chosen, sent, tag); });
    if (path == "shared")
      return by([&](auto& moe, auto& chosen, auto& sent) { return moe.dispatch_shared(chosen, sent, tag); });
    return by([&](auto& moe, auto& chosen, auto& sent) { return moe.dispatch(chosen, sent, tag); });
  }

  /// Fails the `start` of ranks whose rows have this format, or else these widths.
  static void refuse(self& owner, const std::string& path, const std::string& cause,
                     const std::string& format, std::int64_t code_bytes, std::int64_t scale_bytes,
                     std::int64_t row_scales) {
    const hmoe::coded_rows like{
        {nullptr, 0, code_bytes}, {nullptr, 0, scale_bytes}, {nullptr, 0, row_scales}, read_format(format)};
    const auto which = path == "tokens" ? hmoe::dispatch_path::tokens : hmoe::dispatch_path::direct;
    owner.run([&](auto& moe) { moe.refuse_dispatch(cause, like, which); });
  }

  static void decode(self& owner, const std::string& format, const tensor& codes, const tensor& scales,
                     const tensor& row_scales, const tensor& output) {
    const hmoe::coded_rows rows = read_coded(format, codes, scales, row_scales);
    with_element("dtype", output, [&]<class U>(U) {
      owner.run([&](auto& moe) { moe.decode(rows, matrix<U>("output", output)); });
    });
  }

  static std::int64_t arranged_bytes(self& owner, const std::string& layout, const std::string& format,
                                     const tensor& codes, const tensor& scales, const tensor& row_scales) {
    const hmoe::coded_rows rows = read_coded(format, codes, scales, row_scales);
    return owner.run([&](auto& moe) { return moe.arranged_bytes(rows, read_layout(layout)); });
  }

  static void arrange_scales(self& owner, const std::string& layout, const std::string& format,
                             const tensor& codes, const tensor& scales, const tensor& row_scales,
                             const tensor& output) {
    const hmoe::coded_rows rows = read_coded(format, codes, scales, row_scales);
    const hmoe::vector_view<std::uint8_t> bytes = vector<std::uint8_t>("output", output);
    owner.run([&](auto& moe) {
      moe.arrange_scales(rows, read_layout(layout), {reinterpret_cast<std::byte*>(bytes.data), bytes.size});
    });
  }

 private:
  /// Returns `call(moe, what_is_sent)`.
  template <class Call>
  static auto send(self& owner, const tensor& tokens, const hmoe::coded_rows& given, float largest,
                   const Call& call) {
    return owner.run([&]<class T>(hmoe::dispatcher<T, typename Device::executor_type>& moe) {
      if (!tokens.is_valid()) return call(moe, given);
      return call(moe, hmoe::quantize(matrix<T>("tokens", tokens), given.format, largest));
    });
  }
};

template <class Device>
void define_coded_calls(nb::class_<dispatcher<Device>>& bound) {
  using calls = coded_calls<Device>;
  constexpr auto given = nb::arg();
  const auto optional = nb::arg().none();
  bound.def("dispatch_coded", &calls::dispatch, given, given, given, optional, optional, optional, optional)
      .def("start_coded", &calls::start, given, given, given, optional, given, given, optional, optional,
           optional, optional, given)
      .def("refuse_coded", &calls::refuse)
      .def("decode", &calls::decode, given, given, optional, optional, given)
      .def("arranged_bytes", &calls::arranged_bytes, given, given, given, optional, optional)
      .def("arrange_scales", &calls::arrange_scales, given, given, given, optional, optional, given);
}

}  // namespace hmoe_torch
