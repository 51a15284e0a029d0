/// @file
/// What lets one definition serve the host and the GPU.
#pragma once

#ifdef __CUDACC__
#define HMOE_HOST_DEVICE __host__ __device__
#else
/// Marks a function that both executors call, such as a custom gate's.
#define HMOE_HOST_DEVICE
#endif
