// Stands in for csrc/cuda/runtime.cuh and for CUDA's built-ins, so that g++ compiles the kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "fibers.h"

#undef __global__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__ static
#define __launch_bounds__(...)
#define __grid_constant__
#define threadIdx (uint3{emulator::block.thread, 0, 0})
#define blockIdx (uint3{emulator::block.index, 0, 0})

namespace emulator {

template <class To, class From>
To cast_bits(From x) {
  To result{};
  std::memcpy(&result, &x, sizeof x < sizeof result ? sizeof x : sizeof result);
  return result;
}

// Waits for the whole warp, then returns the value of lane `source`, or its own if there is none.
template <class T>
T exchange(unsigned mask, T value, int source, const void* site) {
  require(mask == ~0u, "only whole-warp operations are emulated");
  block.yield(Stop::kWarp, site, cast_bits<uint64_t>(value));
  return 0 <= source && source < kWarp ? cast_bits<T>(block.exchanged[source]) : value;
}

inline int lane() { return block.thread % kWarp; }

inline unsigned vote(unsigned mask, bool value, const void* site) {
  exchange(mask, value, 0, site);
  unsigned votes = 0;
  for (int l = 0; l < kWarp; ++l) votes |= unsigned(block.exchanged[l]) << l;
  return votes;
}

// A warp's matrix product, in which `dot` multiplies one register of each operand.
template <class Dot>
void multiply(int (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], Dot dot) {
  // A lane can be one product ahead of the others, so two sets of operands take turns.
  static uint32_t operands[2][kWarp][6];
  static bool turns[kWarp];
  auto& lanes = operands[turns[lane()] ^= true];
  std::memcpy(lanes[lane()], a, sizeof a);
  std::memcpy(lanes[lane()] + 4, b, sizeof b);
  exchange(~0u, 0, 0, __func__);
  for (int i = 0; i < 4; ++i) {
    const int row = lane() / 4, column = lane() % 4 * 2 + i % 2;
    for (int part = 0; part < 8; ++part)
      sums[i] += dot(lanes[4 * row + part % 4][part / 4 * 2 + i / 2],
                     lanes[4 * column + part % 4][4 + part / 4]);
  }
}

}  // namespace emulator

// A site is the kind of operation: the compiler may copy one call into several branches.
template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::exchange(mask, value, lane % 32, __func__);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int by) {
  return emulator::exchange(mask, value, emulator::lane() - by, __func__);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int by) {
  return emulator::exchange(mask, value, emulator::lane() + by, __func__);
}
inline unsigned __ballot_sync(unsigned mask, bool value) {
  return emulator::vote(mask, value, __func__);
}
inline bool __any_sync(unsigned mask, bool value) { return emulator::vote(mask, value, __func__); }
inline void __syncwarp() { emulator::exchange(~0u, 0, 0, __func__); }
inline void __syncthreads() { emulator::block.yield(emulator::Stop::kBlock); }

inline float __uint_as_float(uint32_t x) { return emulator::cast_bits<float>(x); }
inline uint32_t __float_as_uint(float x) { return emulator::cast_bits<uint32_t>(x); }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t by) {
  return (uint64_t{high} << 32 | low) >> (by & 31);
}
inline float __fmaf_rz(float a, float b, float c) {
  const double exact = double{a} * b + c;
  const float nearest = exact;
  return std::abs(nearest) > std::abs(exact) ? std::nextafter(nearest, 0.0f) : nearest;
}
inline float __fdividef(float a, float b) { return a / b; }
#define __expf(x) std::exp(x)
template <class T>
T __ldg(const T* p) {
  return *p;
}
inline void __stwb(uint4* p, uint4 x) { *p = x; }
template <class T>
T atomicAdd(T* p, T x) {
  return (*p += x) - x;
}
inline void atomicOr(uint32_t* p, uint32_t x) { *p |= x; }

namespace slimtorch::cuda {

inline unsigned launches = 0;

// Shared memory is a heap block of the exact size, full of junk. Every other block runs its threads
// backwards, and every third launch its blocks.
template <class... Args>
void launch(void (*kernel)(Args...), unsigned blocks, int threads, int shared_bytes, void*,
            Args... args) {
  emulator::require(threads % 32 == 0 && threads <= 1024, "bad block size");
  emulator::require(shared_bytes <= 48 << 10, "more shared memory than a block has by default");
  ++launches;
  for (unsigned b = 0; b < blocks; ++b) {
    std::vector<char> shared(shared_bytes, '\xa5');
    emulator::block.shared = shared.data();
    emulator::block.index = launches % 3 == 0 ? blocks - 1 - b : b;
    emulator::block.run(threads, (launches / 3 + b) % 2, [&] { kernel(args...); });
  }
}

inline void clear(void* p, size_t bytes, void*) { std::memset(p, 0, bytes); }
inline char* shared_memory() { return emulator::block.shared; }
inline void prefetch(const void* p) { *static_cast<const volatile char*>(p); }

inline uint32_t splice(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }
inline uint32_t multiply_add(uint32_t x, uint32_t scale, uint32_t addend) {
  return x * scale + addend;
}
inline bool overlap(uint32_t a, uint32_t b) { return (a & b) != 0; }

constexpr int kBusyWarps = 4;

// Blocks take the two paths in turn.
inline bool has_bit_mma() { return (emulator::block.index + launches) % 2; }

inline void mma_and_popc(int (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::multiply(sums, a, b, [](uint32_t x, uint32_t y) { return __popc(x & y); });
}

inline void mma_int8(int (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::multiply(sums, a, b, [](uint32_t x, uint32_t y) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(x >> shift) * int8_t(y >> shift);
    return sum;
  });
}

}  // namespace slimtorch::cuda
