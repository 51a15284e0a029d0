// For tests that run steps of their own. nvcc compiles those for CUDA.
#pragma once

#if HMOE_TEST_CUDA
#include <hmoe/detail/cuda/steps.cuh>
#else
#include <hmoe/detail/host/steps.hpp>
#endif

#include "support/device.hpp"
