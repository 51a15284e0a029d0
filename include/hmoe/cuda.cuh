/// @file
/// All of hmoe, with the CUDA executor. Compile what includes it with nvcc.
#pragma once

#include <hmoe/cuda/executor.hpp>
#include <hmoe/cuda/routing.cuh>
#include <hmoe/detail/cuda/async_queue.cuh>
#include <hmoe/detail/cuda/block_copy.cuh>
#include <hmoe/detail/cuda/device_io.cuh>
#include <hmoe/detail/cuda/rows.cuh>
#include <hmoe/detail/cuda/sharing.hpp>
#include <hmoe/hmoe.hpp>
