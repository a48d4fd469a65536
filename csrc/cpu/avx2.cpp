#ifdef __x86_64__
// Shared headers come before the pragma, so that their inline functions stay baseline code.
#include <immintrin.h>

#include "cpu/kernels.h"

#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,bmi2")
#define SLIM_TARGET avx2
#define SLIM_LANES 8
#include "cpu/instantiate.h"
#pragma GCC pop_options

constexpr slimtorch::cpu::Kernels slimtorch::cpu::avx2_kernels = slimtorch::avx2::kernels("avx2");
#endif
