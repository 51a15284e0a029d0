/// @file
/// Lets gates, capacity and losses run on a `cuda_executor`. Compile what includes it with nvcc. With
/// `hmoe::compiled_cuda`, only a file that runs a custom gate needs nvcc.
#pragma once

#include <hmoe/cuda/executor.hpp>
#include <hmoe/detail/cuda/routing_instances.cuh>
#include <hmoe/routing/routing.hpp>
