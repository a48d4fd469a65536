#ifdef __x86_64__
// Shared headers come before the pragma, so that their inline functions stay baseline code.
#include <immintrin.h>

#include "cpu/kernels.h"

#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,bmi2")
#define SLIM_TARGET avx512
#define SLIM_LANES 16
#include "cpu/instantiate.h"
#pragma GCC pop_options

constexpr slimtorch::cpu::Kernels slimtorch::cpu::avx512_kernels =
    slimtorch::avx512::kernels("avx512");
#endif
