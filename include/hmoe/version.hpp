/// @file
/// The library's version, which CMake reads from here, and the oldest nvcc that compiles it.
#pragma once

/// The first number of the version.
#define HMOE_VERSION_MAJOR 0
/// The second number of the version.
#define HMOE_VERSION_MINOR 3
/// The third number of the version.
#define HMOE_VERSION_PATCH 0

/// One comparable number: 1.2.3 is 10203.
#define HMOE_VERSION (HMOE_VERSION_MAJOR * 10000 + HMOE_VERSION_MINOR * 100 + HMOE_VERSION_PATCH)

#if defined(__NVCC__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204
#error "hmoe needs nvcc 12.4 or newer. Without one, include <hmoe/hmoe.hpp> in .cpp files only."
#endif
