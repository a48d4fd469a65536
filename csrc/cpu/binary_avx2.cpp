#ifdef __x86_64__
#include <immintrin.h>

#include "binary/cpu_args.h"

#pragma GCC push_options
#pragma GCC target("avx2,f16c,bmi2")
#define SLIM_TARGET avx2
#define SLIM_LANES 8
#include "binary/cpu_kernels.h"
#pragma GCC pop_options

constexpr slimtorch::cpu::BinaryKernels slimtorch::cpu::avx2_binary =
    slimtorch::avx2::binary_kernels;
#endif
