// Vector code is compiled for AVX2 function by function, and chosen when the program runs.
#pragma once

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
#define HMOE_DETAIL_AVX2 __attribute__((target("avx2,fma,f16c,prfchw")))
#include <immintrin.h>
#endif
