// What every kernel needs, on the host and on the GPU.
#pragma once

#include <cstdint>
#include <cstring>

// Forced inlining has a sanitizer's checks compiled again at each call, which takes minutes.
#ifdef __SANITIZE_ADDRESS__
#define SLIM_INLINED
#else
#define SLIM_INLINED __attribute__((always_inline))  // also for a lambda
#endif

#ifdef __CUDACC__
#define SLIM_INLINE __host__ __device__ __forceinline__
#define SLIM_LANE __device__ __forceinline__
#define SLIM_UNROLL _Pragma("unroll")
#define SLIM_UNROLL_GPU SLIM_UNROLL  // keeps a whole group in registers
#define SLIM_ROLLED _Pragma("unroll 1")
#else
#define SLIM_INLINE inline SLIM_INLINED
#define SLIM_LANE SLIM_INLINE
#define SLIM_UNROLL _Pragma("GCC unroll 16")
#define SLIM_ROLLED _Pragma("GCC unroll 1")
#define SLIM_UNROLL_GPU SLIM_ROLLED
#endif

namespace slimtorch {

template <class T>
SLIM_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

SLIM_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Division {
  int64_t quotient, remainder;
};

// Division of non-negative 64-bit numbers by one multiplication and one correction.
struct Divisor {
  int64_t value;
  uint64_t reciprocal;

  Divisor(int64_t divisor = 1) : value(divisor > 0 ? divisor : 1), reciprocal(~0ull / value) {}

  SLIM_INLINE Division divide(int64_t n) const {
#ifdef __CUDA_ARCH__
    int64_t quotient = __umul64hi(n, reciprocal);
#else
    int64_t quotient = (static_cast<unsigned __int128>(n) * reciprocal) >> 64;
#endif
    int64_t remainder = n - quotient * value;
    bool short_by_one = remainder >= value;
    return {quotient + short_by_one, short_by_one ? remainder - value : remainder};
  }
};

}  // namespace slimtorch
