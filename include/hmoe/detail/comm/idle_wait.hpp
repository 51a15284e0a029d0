// The insides of a `work_signal`, free of the transport's type. idle_wait_impl.hpp defines them.
#pragma once

#include <cstdint>
#include <memory>

#include <hmoe/detail/comm/any_transport.hpp>
#include <hmoe/detail/values/definitions.hpp>
#include <hmoe/exchange/options.hpp>

namespace hmoe::detail {

struct idle_wait;

HMOE_DETAIL_INLINE std::shared_ptr<idle_wait> make_idle_wait(std::unique_ptr<any_transport> world,
                                                             const exchange_options& options);

HMOE_DETAIL_INLINE std::int64_t wait_for_work(idle_wait& state, std::int64_t work, time_span longest_idle);

}  // namespace hmoe::detail
