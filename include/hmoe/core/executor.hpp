/// @file
/// An executor says where work runs: `host_executor` or `cuda_executor`.
#pragma once

#include <concepts>

#include <hmoe/detail/core/executor_handle.hpp>

namespace hmoe {

/// Copies of an executor share its stream. Any number of threads may use an executor and its copies at once:
/// each has its own scratch space.
template <class E>
concept executor = std::derived_from<E, detail::executor_handle<typename E::backend_type>>;

}  // namespace hmoe
