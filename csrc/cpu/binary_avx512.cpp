#ifdef __x86_64__
#include <immintrin.h>

#include "binary/cpu_args.h"

#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vpopcntdq,bmi2")
#define SLIM_TARGET vpopcnt
#define SLIM_LANES 16
#include "binary/cpu_kernels.h"
#pragma GCC pop_options

constexpr slimtorch::cpu::BinaryKernels slimtorch::cpu::avx512_binary =
    slimtorch::vpopcnt::binary_kernels;
#endif
