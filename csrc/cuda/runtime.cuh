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

}  // namespace slimtorch::cuda
