// The definitions of communicators and dispatchers, and all that they need of CUDA.
#pragma once

#include <hmoe/detail/all_to_all/engine_impl.hpp>
#include <hmoe/detail/all_to_all/transpose_impl.hpp>
#include <hmoe/detail/cuda/async_queue.cuh>
#include <hmoe/detail/cuda/block_copy.cuh>
#include <hmoe/detail/cuda/device_io.cuh>
#include <hmoe/detail/cuda/rows.cuh>
#include <hmoe/detail/cuda/sharing.hpp>
#include <hmoe/detail/dispatch/calls/engine_impl.hpp>
