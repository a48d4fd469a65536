// Lanes on the GPU: a lane is a thread and a warp is one vector. simd/lanes.h has the interface.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/dtypes.h"
#include "cuda/runtime.cuh"

#define SLIM_TARGET cuda

namespace slimtorch::cuda {

constexpr int kLanes = 32, kParts = 1;
constexpr uint32_t kAllLanes = ~0u;

using F = float;
using U = uint32_t;
using Mask = bool;

SLIM_LANE U splat(uint32_t x) { return x; }
SLIM_LANE F splat(float x) { return x; }
SLIM_LANE F as_float(U x) { return __uint_as_float(x); }
SLIM_LANE U as_uint(F x) { return __float_as_uint(x); }
SLIM_LANE F to_float(U x) { return static_cast<int32_t>(x); }
// A denormal's bits are its whole number of 2^-149, which spares the slower conversion unit.
SLIM_LANE U whole(F x, uint32_t less = 0) {
  return as_uint(__fmaf_rz(x, 0x1p-149f, less * -0x1p-149f));
}
SLIM_LANE U shift_in(U word, U width, U code) { return multiply_add(word, 1u << width, code); }
SLIM_LANE U byte_popcount(U x) { return __popc(x); }
SLIM_LANE F minimum(F a, F b) { return fminf(a, b); }
SLIM_LANE F maximum(F a, F b) { return fmaxf(a, b); }
SLIM_LANE U popcount(U x) { return __popc(x); }

SLIM_LANE U lane_index() { return threadIdx.x % kLanes; }
SLIM_LANE uint32_t ballot(Mask m) { return __ballot_sync(kAllLanes, m); }
SLIM_LANE bool any(Mask m) { return __any_sync(kAllLanes, m); }

SLIM_LANE U allot(U length, uint32_t& end) {
  U sum = length;
  SLIM_UNROLL
  for (uint32_t distance = 1; distance < kLanes; distance *= 2) {
    const U before = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += before;
  }
  const U start = sum - length + end;
  end += __shfl_sync(kAllLanes, sum, kLanes - 1);
  return start;
}

SLIM_LANE U read_bits(const uint32_t* p, U word, U shift) {
  return __funnelshift_r(__ldg(p + word), __ldg(p + word + 1), shift);
}

template <class Bits>
SLIM_LANE U load(const Bits* p) {
  return __ldg(p + lane_index());
}
template <class Bits>
SLIM_LANE void store(Bits* p, U x) {
  p[lane_index()] = x;
}

SLIM_LANE bool is_uniform(U) { return false; }  // `gather` has no use for it
SLIM_LANE F gather(const float* p, U index, bool = false) { return __ldg(p + index); }
SLIM_LANE F absolute(F x) { return fabsf(x); }
SLIM_LANE F square_root(F x) { return sqrtf(x); }
SLIM_LANE F sigmoid(F x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

SLIM_LANE F widen(Float32, U bits) { return as_float(bits); }
SLIM_LANE F widen(BFloat16, U bits) { return as_float(bits << 16); }
SLIM_LANE F widen(Float16, U bits) { return __half2float(__ushort_as_half(bits)); }
SLIM_LANE F widen(Bool, U bits) { return to_float(bits); }

// The paired conversions run at full rate; the single ones go through the slow conversion unit.
SLIM_LANE U narrow(Float32, F x) { return as_uint(x); }
SLIM_LANE U narrow(BFloat16, F x) { return __bfloat16_as_ushort(__floats2bfloat162_rn(x, 0).x); }
SLIM_LANE U narrow(Float16, F x) { return __half_as_ushort(__floats2half2_rn(x, 0).x); }

// `kCount` values that move in one access.
template <class Bits, int kCount>
struct alignas(sizeof(Bits) * kCount) Piece {
  Bits values[kCount];
};

template <class Bits>
constexpr int kWidestPiece = 16 / sizeof(Bits);

SLIM_INLINE bool is_aligned(const void* p, size_t bytes) {
  return reinterpret_cast<uintptr_t>(p) % bytes == 0;
}

}  // namespace slimtorch::cuda
