// All that plain C++ cannot express. The tests replace this file to run the kernels on the CPU.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace slimtorch::cuda {

inline void check(cudaError_t error) {
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("slimtorch: CUDA error: ") + cudaGetErrorString(error));
}

template <class... Args>
void launch(void (*kernel)(Args...), unsigned blocks, int threads, int shared_bytes, void* stream,
            Args... args) {
  if (blocks == 0) return;
  kernel<<<blocks, threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(args...);
  check(cudaGetLastError());
}

inline void clear(void* p, size_t bytes, void* stream) {
  check(cudaMemsetAsync(p, 0, bytes, static_cast<cudaStream_t>(stream)));
}

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

__device__ __forceinline__ void prefetch(const void* p) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(p));
}

// (x & mask) | bits. In C++ this takes two instructions, and a test of one bit takes three.
__device__ __forceinline__ uint32_t splice(uint32_t x, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// x * scale + addend, kept from becoming a shift: the integer unit is the one that runs short.
__device__ __forceinline__ uint32_t multiply_add(uint32_t x, uint32_t scale, uint32_t addend) {
  uint32_t result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(scale), "r"(addend));
  return result;
}

__device__ __forceinline__ bool overlap(uint32_t a, uint32_t b) {
  uint32_t both;
  asm("and.b32 %0, %1, %2;" : "=r"(both) : "r"(a), "r"(b));
  return both != 0;
}

constexpr int kBusyWarps = 8192;  // enough to fill the largest GPUs several times

// Turing has no 1-bit AND, and GPUs after Hopper only emulate it.
__device__ __forceinline__ constexpr bool has_bit_mma() {
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 1000
  return true;
#else
  return false;
#endif
}

// A warp's (16 x k) by (k x 8) product. Lane 4g + t holds parts t and t + 4 of eight parts of k:
// for rows g and g + 8 in `a`, and for column g in `b`. It adds to columns 2t and 2t + 1 of those
// rows.
#define SLIM_MMA(instruction)                                                       \
  asm volatile(instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

__device__ __forceinline__ void mma_and_popc(int (&sums)[4], const uint32_t (&a)[4],
                                             const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  SLIM_MMA("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc");
#endif
}

__device__ __forceinline__ void mma_int8(int (&sums)[4], const uint32_t (&a)[4],
                                         const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  SLIM_MMA("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                 : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
                 : "r"(a[i]), "r"(b[i / 2]));
#endif
}

}  // namespace slimtorch::cuda
