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

}  // namespace slimtorch::cuda
