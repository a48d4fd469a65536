// Lanes on the CPU: GCC vectors of SLIM_LANES 32-bit elements, for 16 (AVX-512), 8 (AVX2) or 4
// (portable) lanes. simd/warp.cuh gives a CUDA warp the same interface.
#pragma once

#include "common/dtypes.h"

namespace slimtorch::SLIM_TARGET {

constexpr int kLanes = SLIM_LANES;
constexpr int kParts = 32 / kLanes;  // vectors that make up a warp's 32 lanes

typedef float F __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U __attribute__((vector_size(4 * kLanes)));
typedef int32_t Mask __attribute__((vector_size(4 * kLanes)));

SLIM_LANE U splat(uint32_t x) { return U{} + x; }
SLIM_LANE F splat(float x) { return x - F{}; }
SLIM_LANE F as_float(U x) { return (F)x; }
SLIM_LANE U as_uint(F x) { return (U)x; }
SLIM_LANE F to_float(U x) { return __builtin_convertvector((Mask)x, F); }
// The whole part of x - less, for less <= x < 2^23.
SLIM_LANE U whole(F x, uint32_t less = 0) { return (U) __builtin_convertvector(x, Mask) - less; }
SLIM_LANE U splice(U x, U mask, U bits) { return (x & mask) | bits; }
SLIM_LANE U shift_in(U word, U width, U code) { return (word << width) + code; }
SLIM_LANE Mask overlap(U a, U b) { return (a & b) != 0u; }

template <size_t... kIndex>
SLIM_LANE U lane_index(std::index_sequence<kIndex...>) {
  return U{kIndex...};
}
SLIM_LANE U lane_index() { return lane_index(std::make_index_sequence<kLanes>{}); }

// The number of ones in each byte.
SLIM_LANE U byte_popcount(U x) {
  x -= x >> 1 & 0x55555555u;
  x = (x & 0x33333333u) + (x >> 2 & 0x33333333u);
  return (x + (x >> 4)) & 0x0f0f0f0fu;
}
SLIM_LANE U popcount(U x) { return byte_popcount(x) * 0x01010101u >> 24; }

// Gives each lane `length` places from `end` on, in order, and moves `end` past them.
SLIM_LANE U allot(U length, uint32_t& end) {
  U sum = length;
  SLIM_UNROLL
  for (uint32_t distance = 1; distance < kLanes; distance *= 2) {
    const U lane = lane_index();
    sum +=
        __builtin_shuffle(sum, U{}, lane >= distance ? lane - distance : splat(uint32_t{kLanes}));
  }
  const U start = sum - length + end;
  end += sum[kLanes - 1];
  return start;
}

// Writes two vectors in which the elements of `a` and `b` alternate.
SLIM_LANE void interleave(U a, U b, U* out) {
  const U front = (lane_index() >> 1) + (lane_index() & 1u) * uint32_t{kLanes};
  out[0] = __builtin_shuffle(a, b, front);
  out[1] = __builtin_shuffle(a, b, front + kLanes / 2);
}

// Each round interleaves the first half of the rows with the second.
SLIM_LANE void transpose(U (&rows)[kLanes]) {
  SLIM_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    U next[kLanes];
    SLIM_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) interleave(rows[i], rows[i + kLanes / 2], next + 2 * i);
    SLIM_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

template <class Bits>
struct Stored {
  typedef Bits Vector __attribute__((vector_size(sizeof(Bits) * kLanes), aligned(1), may_alias));
};

template <class Bits>
SLIM_LANE U load(const Bits* p) {
  return __builtin_convertvector(*reinterpret_cast<const typename Stored<Bits>::Vector*>(p), U);
}

template <class Bits>
SLIM_LANE void store(Bits* p, U x) {
  using Vector = typename Stored<Bits>::Vector;
  *reinterpret_cast<Vector*>(p) = __builtin_convertvector(x, Vector);
}

// A store that may bypass the cache, to an address aligned to the vector.
template <class Bits>
SLIM_LANE void stream(Bits* p, U x) {
  store(p, x);
}

#if SLIM_LANES == 16
#include "simd/avx512.h"
#elif SLIM_LANES == 8
#include "simd/avx2.h"
#else
#include "simd/portable.h"
#endif

#if SLIM_LANES != 16
// Replaces lanes [first, first + count) of `x` with p[0, count).
template <class Bits>
SLIM_LANE void load_some(U& x, const Bits* p, int first, int count) {
  for (int i = 0; i < count; ++i) x[first + i] = p[i];
}

template <class Bits>
SLIM_LANE void store_some(Bits* p, const U& x, int first, int count) {
  for (int i = 0; i < count; ++i) p[i] = x[first + i];
}
#endif

// The 32 bits that start `shift` bits into p[word]. Scalar loads outrun the gather instructions.
SLIM_LANE U read_bits(const uint32_t* p, U word, U shift) {
  typedef uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
  uint32_t index[kLanes];
  store(index, word);
  asm("" : "+m"(index));
  Pairs halves[2] = {};
  SLIM_UNROLL
  for (int l = 0; l < kLanes; ++l) {
    uint64_t pair;
    std::memcpy(&pair, p + index[l], sizeof pair);
    halves[l / (kLanes / 2)][l % (kLanes / 2)] = pair;
  }
  const U low = __builtin_shuffle((U)halves[0], (U)halves[1], lane_index() * 2u);
  const U high = __builtin_shuffle((U)halves[0], (U)halves[1], lane_index() * 2u + 1u);
  return low >> shift | high << 1 << (31u - shift);
}

SLIM_LANE bool any(Mask m) { return ballot(m) != 0; }

SLIM_LANE bool is_uniform(U x) { return !any(x != x[0]); }

// p[index]. With `uniform` the caller knows that all lanes have one index.
SLIM_LANE F gather(const float* p, U index, bool uniform = false) {
  if (uniform) return splat(p[index[0]]);
  if (!any(index - lane_index() != index[0]))
    return as_float(load(reinterpret_cast<const uint32_t*>(p + index[0])));
  F values;
  for (int l = 0; l < kLanes; ++l) values[l] = p[index[l]];
  return values;
}

SLIM_LANE F absolute(F x) { return as_float(as_uint(x) & 0x7fffffffu); }

// To about 1e-5. The exponential is 2^n, put in the exponent, times a series for the rest.
SLIM_LANE F sigmoid(F x) {
  const F t = minimum(maximum(x * -1.442695f, splat(-60.0f)), splat(60.0f));
  const F shifted = t + 0x1.8p23f, f = t - (shifted - 0x1.8p23f);
  const F power = (((f * 0.00967f + 0.05587f) * f + 0.24022f) * f + 0.69313f) * f + 1.0f;
  return 1.0f / (as_float(as_uint(power) + (as_uint(shifted) << 23)) + 1.0f);
}

SLIM_LANE F widen(Float32, U bits) { return as_float(bits); }
SLIM_LANE F widen(BFloat16, U bits) { return as_float(bits << 16); }
SLIM_LANE F widen(Bool, U bits) { return to_float(bits); }

// Rounds a number, not a NaN, to the nearest even.
SLIM_LANE U narrow(Float32, F x) { return as_uint(x); }
SLIM_LANE U narrow(BFloat16, F x) { return (as_uint(x) + 0x7fffu + (as_uint(x) >> 16 & 1u)) >> 16; }

}  // namespace slimtorch::SLIM_TARGET
