/// @file
/// All of hmoe, with the CUDA executor. Compile what includes it with nvcc, unless the program links
/// `hmoe::compiled_cuda`: then only the files that run a custom gate on a GPU need nvcc.
#pragma once

#include <hmoe/cuda/executor.hpp>
#include <hmoe/cuda/routing.cuh>
#include <hmoe/hmoe.hpp>

#ifndef HMOE_COMPILED_CUDA
// With the engines' definitions in sight, this source instantiates the host's too, even under hmoe::compiled.
#include <hmoe/detail/cuda/engines.cuh>
#include <hmoe/detail/host/dispatch_backend.hpp>
#include <hmoe/detail/host/exchange_backend.hpp>
#endif
